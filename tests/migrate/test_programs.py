"""Whole programs in old styles are migrated and run, and must compute what they used to."""

import shutil

import numpy as np
import pytest
import torch

import kerasish
from tests.migrate.support import run


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_keras_1_classifier():
    found = run("""
        import numpy as np
        from keras.models import Sequential, load_model
        from keras.layers.core import Dense, Flatten, MaxoutDense
        from keras.layers.convolutional import Convolution2D
        from keras.callbacks import ModelCheckpoint
        from keras.utils import np_utils

        def halves(shape, name=None):
            return np.full(shape, 0.5)

        x, y = np.random.rand(8, 6, 6, 1), np_utils.to_categorical(np.arange(8) % 3, nb_classes=3)
        model = Sequential()
        model.add(Convolution2D(2, 3, 2, subsample=(1, 2), init=halves, input_shape=(6, 6, 1)))
        first = model.get_weights()[0]
        model.add(Flatten())
        model.add(Dense(output_dim=3, init="normal", activation="softmax"))
        model.compile(loss="categorical_crossentropy", optimizer="adadelta", metrics=["accuracy"])
        pattern = "best-{epoch}-{val_acc:.0f}.hdf5"
        saver = ModelCheckpoint(pattern, monitor="val_acc", period=1)
        history = model.fit(x, y, nb_epoch=1, validation_data=(x, y), callbacks=[saver], verbose=0).history
        again = load_model(pattern.format(epoch=1, val_acc=history["val_acc"][0]), {"halves": halves})
        classes, probabilities = again.predict_classes(x, verbose=0), model.predict_proba(x)
        """)
    np.testing.assert_array_equal(found["first"], np.full((3, 2, 1, 2), 0.5))
    assert found["model"].layers[0].output.shape == (None, 4, 3, 2)
    np.testing.assert_array_equal(found["classes"], found["probabilities"].argmax(1))
    assert float(found["model"].optimizer.learning_rate) == 1


def test_decay_divides_the_rate_by_one_plus_decay_times_the_step():
    found = run("""
        import numpy as np
        import keras
        model = keras.Sequential([keras.layers.Dense(1, use_bias=False, init="zero", input_dim=1)])
        model.compile(keras.optimizers.SGD(lr=0.1, decay=0.5), lambda y, p: p)
        model.fit_generator(iter([(np.ones((1, 1)), np.ones(1))] * 3), steps_per_epoch=5 / 2, verbose=0)
        classes = model.predict_classes(np.array([[-100.0], [1.0]]))
        """)
    assert found["model"].get_weights()[0].item() == pytest.approx(-(0.1 + 0.1 / 1.5 + 0.1 / 2))
    assert found["classes"].tolist() == [[1], [0]]


def test_tensorflow_boilerplate_goes_and_its_seed_holds():
    source = """
        import tensorflow as tf
        assert tf.__version__ >= "2.0"
        tf.get_logger().setLevel("ERROR")
        config = tf.compat.v1.ConfigProto()
        config.gpu_options.allow_growth = True
        tf.compat.v1.keras.backend.set_session(tf.compat.v1.Session(config=config))
        for card in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(card, True)
        tf.random.set_seed(3)
        with tf.device("/gpu:0"):
            layer = tf.keras.layers.Dense(2, activation=tf.nn.relu, dtype=tf.float32)
            output = layer(tf.keras.backend.ones((1, 4))).numpy()
        import numpy as np
        model = tf.keras.Sequential([layer])
        once = model(np.ones((1, 4)))
        twice = np.stack([once, model(np.ones((1, 4)))])
        """
    found = run(source)
    np.testing.assert_array_equal(found["layer"].get_weights()[0], run(source)["layer"].get_weights()[0])
    np.testing.assert_array_equal(found["twice"], [found["output"]] * 2)


VAE = """
    import numpy as np
    from keras import backend as K
    from keras.layers import Dense, Input
    from keras.losses import mse
    from keras.models import Model, load_model
    inputs = Input((3,))
    z = Dense(2, name="z")(inputs)
    outputs = Dense(3)(z)
    vae = Model(inputs, outputs)
    x = np.random.rand(4, 3).astype("float32")
    {}
    expected = np.mean((vae.predict(x) - x) ** 2) + np.mean(Model(inputs, z).predict(x) ** 2)
    before = vae.get_weights()
    loss = vae.train_on_batch(x, {})
    """


@pytest.mark.parametrize(
    ("lines", "targets"),
    [
        (
            "vae.add_loss(mse(inputs, outputs) + K.mean(K.square(z), axis=-1)); vae.compile('sgd')\n"
            "    vae.save('vae.h5'); vae = load_model('vae.h5')",
            "None",
        ),
        (
            "def total(a, b): return mse(a, b) + K.mean(K.square(z), axis=-1)\n    vae.compile('sgd', total)",
            "x",
        ),
    ],
    ids=["add_loss", "a loss that reads a layer's output"],
)
def test_symbolic_losses_give_their_value_and_their_gradient(lines, targets):
    found = run(VAE.format(lines, targets))
    assert found["loss"] == pytest.approx(found["expected"], rel=1e-5)
    x, weights = torch.tensor(found["x"]), [torch.tensor(w, requires_grad=True) for w in found["before"]]
    z = x @ weights[0] + weights[1]
    (((z @ weights[2] + weights[3] - x) ** 2).mean() + (z**2).mean()).backward()
    stepped = (weights[0] - 0.01 * weights[0].grad).detach()
    np.testing.assert_allclose(found["vae"].get_weights()[0], stepped, atol=1e-6)


def test_stateful_layers_and_an_old_custom_layer():
    found = run("""
        import numpy as np
        from keras.engine import InputSpec, Layer
        from keras.layers import LSTM
        from keras.models import Sequential

        class Shift(Layer):
            def build(self, input_shape):
                self.input_spec = [InputSpec(ndim=3)]
                self.shift = self.add_weight("shift", (1,), initializer="ones")
            def call(self, x, mask=None):
                kept = x
                x -= self.shift + 1
                return kept - x
            def get_output_shape_for(self, input_shape):
                return input_shape

        model = Sequential()
        for _ in range(2):
            model.add(LSTM(2, batch_input_shape=(1, 3, 2), stateful=True, return_sequences=True))
        listed = Sequential([LSTM(2, batch_size=1, input_shape=(3, 2), stateful=True), Shift()])
        x = np.ones((1, 3, 2))
        first, second = model.predict(x), model.predict(x)
        model.reset_states()
        third, shifted = model.predict(x), listed.predict(x)
        """)
    assert not np.allclose(found["first"], found["second"])
    np.testing.assert_array_equal(found["first"], found["third"])
    np.testing.assert_allclose(found["shifted"], 2, rtol=1e-6)


def test_an_old_file_is_loaded_until_the_program_has_saved_a_new_one():
    model = kerasish.Sequential([kerasish.layers.Dense(1, input_dim=1, bias_initializer="ones")])
    model.save_weights("first.weights.h5")
    shutil.move("first.weights.h5", "run.h5")
    source = """
        import os
        import keras
        model = keras.Sequential([keras.layers.Dense(1, input_dim=1)])
        path = os.path.join(".", "run.h5")
        if os.path.exists(path):
            model.load_weights(path)
        model.set_weights([w + 1 for w in model.get_weights()])
        model.save_weights(path)
        """
    assert [run(source)["model"].get_weights()[1].item() for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("weights", ["run.h5", "new/folder/run", "run.keras"])
def test_files_of_like_names_stay_apart(weights):
    found = run(
        f"""
        from tensorflow import keras
        model = keras.Sequential([keras.layers.Dense(1, input_dim=1)])
        def holding(value):
            model.set_weights([w * 0 + value for w in model.get_weights()])
        holding(1); model.save("best.hdf5")
        holding(2); model.save("best.h5")
        holding(3); model.save_weights("best.hdf5")
        holding(4); model.save_weights({weights!r})
        holding(5); model.load_weights({weights!r})
        models = keras.models.load_model("best.hdf5"), keras.models.load_model("best.h5"), model
        """,
        "tf",
    )
    assert [model.get_weights()[1].item() for model in found["models"]] == [1, 2, 4]


def test_adagrad_starts_from_an_empty_sum_as_in_keras_2():
    found = run("""
        import numpy as np
        import keras
        model = keras.Sequential([keras.layers.Dense(1, use_bias=False, init="zero", input_dim=1)])
        model.compile("adagrad", lambda y, p: p)
        model.train_on_batch(np.full((1, 1), 0.1), np.ones(1))
        """)
    assert found["model"].get_weights()[0].item() == pytest.approx(-0.01, rel=1e-4)


def test_the_old_scikit_learn_wrappers_search_over_the_builders_arguments():
    found = run("""
        import numpy as np
        from keras.layers import Dense
        from keras.models import Sequential
        from keras.optimizers import SGD
        from keras.wrappers.scikit_learn import KerasClassifier, KerasRegressor
        from sklearn.model_selection import GridSearchCV

        def build(lr=1, units=2, activation="softmax", loss="categorical_crossentropy"):
            model = Sequential([Dense(units, activation=activation, input_dim=1, init="zero")])
            model.compile(SGD(lr=lr), loss, run_eagerly=True)
            return model

        x, y = np.array([[-1.0], [1.0]] * 4), np.array(["no", "yes"] * 4)
        search = GridSearchCV(KerasClassifier(build, epochs=2, verbose=0), {"lr": [0, 1]}, cv=2).fit(x, y)
        regressor = KerasRegressor(build, units=1, activation=None, loss="mse", lr=0, verbose=0)
        regressor.fit(x, 3 * x)
        """)
    assert found["search"].cv_results_["mean_test_score"].tolist() == [0.5, 1]
    assert found["search"].predict(found["x"]).tolist() == found["y"].tolist()
    assert found["regressor"].score(found["x"], 3 * found["x"]) == -9


def test_keras_1_merges_models_and_counts_samples():
    found = run("""
        import numpy as np
        from keras.layers import Dense, Flatten, Merge
        from keras.models import Sequential
        from keras.preprocessing.image import ImageDataGenerator
        left, right = Sequential([Dense(2, input_dim=1)]), Sequential([Dense(3, input_dim=1)])
        both = Sequential()
        both.add(Merge([left, right], mode="concat"))
        x = np.ones((2, 1))
        joined, parts = both.predict([x, x]), [left.predict(x), right.predict(x)]
        flow = ImageDataGenerator().flow(np.ones((12, 2, 2, 1)), np.ones(12), batch_size=4)
        model = Sequential([Flatten(), Dense(1)])
        model.compile("sgd", "mse")
        model.fit_generator(flow, samples_per_epoch=8, nb_epoch=3, verbose=0)
        """)
    np.testing.assert_array_equal(found["joined"], np.hstack(found["parts"]))
    assert int(found["model"].optimizer.iterations) == 6

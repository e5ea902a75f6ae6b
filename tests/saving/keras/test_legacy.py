import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import kerasish
from kerasish import layers
from kerasish.models import clone_model, load_model, model_from_json
from kerasish.saving import DamagedFileError
from tests.layers.contract import assert_close
from tests.saving.helpers import assert_equal, data, reloaded, small_model, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
    pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword"),
]
KERAS2 = Path(__file__).parents[1] / "files" / "keras2"


def recorded(name, key):
    with np.load(KERAS2 / "expected.npz") as expected:
        return [expected[path] for path in sorted(expected) if path.startswith(f"{name}/{key}/")]


@pytest.mark.filterwarnings("error:The state of")
@pytest.mark.parametrize("name", ["images", "sequences", "graph"])
def test_a_keras_2_model_predicts_and_trains_on_as_it_did(name, tmp_path):
    model, x, y = load_model(KERAS2 / f"{name}.h5"), recorded(name, "x"), recorded(name, "y")
    assert_close(model.predict(x), recorded(name, "outputs"))
    assert_close(model.evaluate(x, y, verbose=0)[0], recorded(name, "loss"))
    assert_equal(reloaded(model, tmp_path).predict(x), model.predict(x))
    model.train_on_batch(x, y)
    assert_close(model.predict(x), recorded(name, "outputs_after_a_step"), 1e-4)


def test_keras_2_json_and_weights_whatever_is_frozen_now():
    model = model_from_json((KERAS2 / "graph.json").read_text())
    model.trainable = True
    model.load_weights(KERAS2 / "graph_weights.h5")
    assert_close(model.predict(recorded("graph", "x")), recorded("graph", "outputs"))
    with pytest.raises(ValueError, match="holds only weights"):
        load_model(KERAS2 / "graph_weights.h5")


def edited(name, folder, edit):
    with h5py.File(shutil.copy(KERAS2 / name, folder), "r+") as file:
        edit(file)
    return folder / name


def in_config(edit):
    def edit_file(file):
        record = json.loads(file.attrs["model_config"])
        edit(record)
        file.attrs["model_config"] = np.bytes_(json.dumps(record))

    return edit_file


def test_the_spellings_of_early_keras_2(tmp_path):
    def age(record):
        record["config"] = record["config"]["layers"][1:]
        record["config"][0]["config"]["bias_initializer"] = {
            "class_name": "Zeros",
            "config": {"dtype": "float32"},
        }

    def edit(file):
        in_config(age)(file)
        names = file["model_weights"].attrs.pop("layer_names").astype("S")
        file["model_weights"].attrs.update(layer_names0=names[:3], layer_names1=names[3:])

    model = load_model(edited("images.h5", tmp_path, edit), compile=False)
    assert not model.compiled
    assert_close(model.predict(recorded("images", "x")), recorded("images", "outputs"))


def keras_3_graph(keras):
    L = keras.layers
    inner = keras.Input((3,))
    nested = keras.Model(inner, L.Dense(3)(L.BatchNormalization()(L.Dense(3, trainable=False)(inner))))
    words = keras.Input((4,), dtype="int32")
    x = L.Embedding(5, 2, mask_zero=True)(words)
    x, *states = L.Bidirectional(L.GRU(3, return_state=True), "sum")(L.MultiHeadAttention(1, 2)(x, x))
    stack = keras.Sequential([keras.Input((3,)), L.Dense(3, "hard_sigmoid", kernel_regularizer="l1")])
    total = keras.ops.sum(L.Add()([stack(nested(x)), states[0]])[:, 1:] * 2 + x[:, :1], axis=1)
    model = keras.Model(words, [total, nested(states[1])])
    model.compile(
        "adam", ["mse", keras.losses.Huber()], metrics=[["mae"], [keras.metrics.MeanSquaredError()]]
    )
    return model, np.array([[1, 2, 3, 4], [4, 2, 0, 0]]), [np.ones(2), np.ones((2, 3))]


@pytest.mark.filterwarnings("error:The state of")
@pytest.mark.parametrize("make", [keras_3_graph, lambda keras: (small_model(keras), *data())])
def test_keras_3_files(keras, tmp_path, make):
    theirs, x, y = make(keras)
    theirs.train_on_batch(x, y)
    theirs.save(tmp_path / "model.h5")
    ours = load_model(tmp_path / "model.h5")
    assert_close(ours.predict(x), theirs.predict(x, verbose=0))
    assert int(ours.optimizer.iterations) == 1
    assert_close(ours.optimizer.variables[2:], [v.numpy() for v in theirs.optimizer.variables[2:]])


def with_base(library, name, units=2):
    L = library.layers
    base = [library.Input((4,)), L.Dense(4, name=f"{name}_0"), L.BatchNormalization(name=f"{name}_1")]
    base = library.Sequential([*base, L.Dense(4, name=f"{name}_2")], name="base")
    return library.Sequential([library.Input((4,)), base, L.Dense(units, name=f"{name}_top")])


@pytest.mark.parametrize("was_trainable", [False, True])
def test_by_position_a_base_may_have_been_frozen_or_thawed_since(keras, tmp_path, was_trainable):
    theirs, ours = with_base(keras, "theirs"), with_base(kerasish, "ours")
    theirs.set_weights([np.random.uniform(0.1, 1, weight.shape) for weight in theirs.weights])
    theirs.layers[0].trainable, ours.layers[0].trainable = was_trainable, not was_trainable
    theirs.save(tmp_path / "model.h5")
    ours.load_weights(tmp_path / "model.h5")
    assert_equal(ours.get_weights(), theirs.get_weights())


def test_what_does_not_fit(keras, tmp_path):
    theirs, ours = with_base(keras, "theirs"), with_base(kerasish, "ours", units=3)
    theirs.save(path := tmp_path / "model.h5")
    before = ours.get_weights()
    with pytest.raises(ValueError, match=r"'ours_top' has weights of shapes \[\(4, 3\)"):
        ours.load_weights(path)
    assert_equal(ours.get_weights(), before)
    with pytest.warns(UserWarning, match="skipped"):
        clone_model(ours).load_weights(path, skip_mismatch=True)
    ours.add(layers.Dense(1))
    with pytest.raises(ValueError, match="2 layers with weights, but the model has 3"):
        ours.load_weights(path)
    ours.load_weights(path, by_name=True)
    assert_equal(ours.get_weights()[:-2], [*theirs.get_weights()[:-2], *before[-2:]])
    with pytest.raises(ValueError, match="None of its layers"):
        small_model().load_weights(path, by_name=True)
    trained(small_model()).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="Only legacy"):
        ours.load_weights(tmp_path / "model.keras", by_name=True)


def test_own_layers_come_from_custom_objects(keras, tmp_path):
    def scale_class(library):
        class Scale(library.Layer):
            def build(self, shape):
                self.fixed = self.add_weight(shape=(4,), initializer="random_normal", trainable=False)
                self.factor = self.add_weight(shape=(4,), initializer="random_normal")

            def call(self, x):
                return x * self.factor + self.fixed

        return Scale

    theirs = keras.Sequential([keras.Input((4,)), scale_class(keras)()])
    theirs.save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match="'Scale'.*custom_objects"):
        load_model(tmp_path / "model.h5")
    ours = load_model(tmp_path / "model.h5", {"Scale": scale_class(kerasish)})
    assert_close(ours.predict(data()[0]), theirs.predict(data()[0], verbose=0))


def layer_edit(**changes):
    return in_config(lambda record: record["config"]["layers"][-1]["config"].update(changes))


def replaced_by(class_name, **config):
    return in_config(
        lambda record: record["config"]["layers"][-1].update(class_name=class_name, config=config)
    )


def kernel_becomes(make):
    def edit(file):
        del file[path := "model_weights/dense/dense/kernel:0"]
        make(file, path)

    return edit


LAMBDA = {"output_shape": None, "output_shape_type": "raw", "module": "os"}
GUARDS = [
    (replaced_by("Lambda", function=["AAAA", None, None], function_type="lambda", **LAMBDA), "bytecode"),
    (replaced_by("Lambda", function="getcwd", function_type="function", **LAMBDA), "Unknown function"),
    (layer_edit(units=10**9), "numbers"),
    (layer_edit(name="renamed"), "lacks the weights"),
    (kernel_becomes(lambda file, path: None), "not there"),
    (
        kernel_becomes(lambda file, path: file.update({path: h5py.ExternalLink("other.h5", "/")})),
        "never followed",
    ),
    (
        kernel_becomes(lambda file, path: file.create_dataset(path, (8, 3), "f4", compression="gzip")),
        "compressed",
    ),
    (lambda file: file.attrs.update(model_config="[" * 5000), "nested"),
    (lambda file: file.attrs.update(keras_version="1.2.2"), "only Keras 2 and 3"),
    (lambda file: file["model_weights"].attrs.update(backend="theano"), "mirrored"),
]


@pytest.mark.parametrize("edit, message", GUARDS, ids=[message for _, message in GUARDS])
def test_guards(edit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(edited("images.h5", tmp_path, edit))


def test_a_file_that_is_cut_short(tmp_path):
    (tmp_path / "model.h5").write_bytes((KERAS2 / "images.h5").read_bytes()[:30000])
    with pytest.raises(DamagedFileError):
        load_model(tmp_path / "model.h5")


def test_rare_records_of_keras_2():
    def layer(kind, name, source, **config):
        return {"class_name": kind, "name": name, "config": {"name": name} | config, "inbound_nodes": source}

    shape = {"class_name": "__tuple__", "items": [None, 3]}
    records = [
        layer("InputLayer", "x", [], batch_input_shape=shape, dtype="float32"),
        layer("ThresholdedReLU", "cut", [[["x", 0, 0, {}]]], theta=1.5),
        layer(
            "TFOpLambda",
            "from",
            [["_CONSTANT_VALUE", -1, 9.0, {"y": ["cut", 0, 0]}]],
            function="math.subtract",
        ),
        layer(
            "SlicingOpLambda", "row", [["from", 0, 0, {"slice_spec": 1}]], function="__operators__.getitem"
        ),
    ]
    config = {"name": "m", "layers": records, "input_layers": [["x", 0, 0]], "output_layers": [["row", 0, 0]]}
    text = json.dumps({"class_name": "Functional", "config": config, "keras_version": "2.9.0"})
    assert_equal(model_from_json(text)(np.array([[0.0, 0, 0], [1, 2, 3]])), np.array([9, 7, 6]))
    with pytest.raises(ValueError, match=r"TensorFlow's `math.zeta`, which is not supported"):
        model_from_json(text.replace("math.subtract", "math.zeta"))

"""`load_weights` refuses a file whose layers compute something else, and takes one for ordinary transfer."""

import numpy as np
import pytest

import kerasish
from kerasish import layers
from tests.layers.contract import assert_close
from tests.saving.helpers import assert_equal
from tests.saving.keras.test_old_versions import write_keras_2

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")
STEPS = (6, 4)


def stack(library, text, shape=STEPS):
    return library.Sequential([library.Input(shape), *eval(f"[{text}]", vars(library.layers).copy())])


def files(keras, folder, make):
    """The model in each kind of file that describes it."""
    theirs = make(keras)
    theirs.save(folder / "theirs.keras")
    theirs.save(folder / "theirs.h5")
    ours = make(kerasish)
    ours.set_weights(theirs.get_weights())
    ours.save_weights(folder / "ours.weights.h5")
    return theirs, sorted(folder.iterdir())


CONTRADICTIONS = [
    (
        "LSTM(2, recurrent_activation='hard_sigmoid')",
        "LSTM(2)",
        "recurrent_activation='sigmoid'.*'hard_sigmoid'",
    ),
    ("GRU(2, use_bias=False, reset_after=False)", "GRU(2, use_bias=False)", "reset_after=True"),
    ("SimpleRNN(2, go_backwards=True)", "SimpleRNN(2)", "go_backwards=False"),
    ("Bidirectional(GRU(2), 'sum')", "Bidirectional(GRU(2), 'ave')", "merge_mode='ave'"),
    ("Bidirectional(GRU(2, 'relu'))", "Bidirectional(GRU(2))", "activation='tanh'"),
    ("RNN([GRUCell(2), GRUCell(2, 'relu')])", "RNN([GRUCell(2), GRUCell(2)])", "activation='tanh'"),
    ("Conv1D(2, 3, padding='causal')", "Conv1D(2, 3, padding='same')", "padding='same'"),
    ("Conv1D(2, 3, strides=2)", "Conv1D(2, 3)", "strides"),
    ("Conv1D(4, 3)", "Conv1DTranspose(4, 3)", "of class Conv1DTranspose"),
    ("BatchNormalization(epsilon=1e-5)", "BatchNormalization()", "epsilon=0.001"),
    ("Dense(2, 'relu'), Dense(2)", "Dense(2), Dropout(0.1), Dense(2)", "activation 'linear'.*'relu'"),
    ("Dense(2), LeakyReLU(0.1), Dense(2)", "Dense(2), LeakyReLU(), Dense(2)", r"'leaky_relu\(0.3\)'"),
    ("LayerNormalization(), Activation('gelu')", "LayerNormalization(), ReLU()", "'relu'.*'gelu'"),
    ("Dense(2)", "Dense(2, 'relu')", "activation 'relu'"),
    ("TimeDistributed(Dense(2, 'tanh'))", "Dense(2, 'sigmoid')", "activation 'sigmoid'"),
    ("Rescaling(0.5), Dense(2)", "Rescaling(0.1), Dense(2)", "scale=0.1"),
    ("Dense(2), MaxPooling1D()", "Dense(2), AveragePooling1D()", "of class AveragePooling1D"),
]


@pytest.mark.parametrize("written, built, message", CONTRADICTIONS)
def test_other_settings_are_refused_unless_they_are_meant(keras, tmp_path, written, built, message):
    theirs, paths = files(keras, tmp_path, lambda library: stack(library, written))
    # Only a legacy file pairs layers of different classes.
    for path in paths if written[:4] == built[:4] and "Transpose" not in built else paths[1:2]:
        model = stack(kerasish, built)
        before = model.get_weights()
        with pytest.raises(ValueError, match=f"{message}.*ignore_config"):
            model.load_weights(path)
        assert_equal(model.get_weights(), before)
        model.load_weights(path, ignore_config=True)
        assert_equal(model.get_weights(), theirs.get_weights())


TRANSFERS = [
    ("LSTM(2, dropout=0.5, kernel_regularizer='l2')", "LSTM(2, return_sequences=True, trainable=False)"),
    ("Dense(2, 'relu'), Dense(2, 'softmax')", "Dense(2), Dropout(0.5), ReLU(), Dense(2)"),
    ("Dense(2), ReLU(6), Dense(2)", "Dense(2, 'relu6'), Dense(2, 'softmax')"),
    ("Dense(2, 'swish'), Dense(2), Softmax()", "Dense(2, 'silu'), Dense(2), Lambda(abs)"),
    (
        "Rescaling(0.5), Conv1D(2, 1), AveragePooling1D(6)",
        "Conv1D(2, 1, padding='same'), AveragePooling1D(9)",
    ),
    ("BatchNormalization(axis=2, momentum=0.5)", "BatchNormalization(name='other')"),
]


@pytest.mark.parametrize("written, built", TRANSFERS)
def test_transfer_is_not_refused(keras, tmp_path, written, built):
    theirs, paths = files(keras, tmp_path, lambda library: stack(library, written))
    for path in paths:
        model = stack(kerasish, built, (9, 4))
        model.load_weights(path)
        assert_equal(model.get_weights(), theirs.get_weights())


def test_a_nested_model_and_a_subclass(keras, tmp_path):
    def nested(library, activation="tanh"):
        return library.Sequential(
            [library.Input(STEPS), stack(library, f"Dense(2, '{activation}'), Dense(2)")]
        )

    for path in files(keras, tmp_path, nested)[1]:
        with pytest.raises(ValueError, match="activation 'elu'"):
            nested(kerasish, "elu").load_weights(path)

    class Own(kerasish.Model):
        def __init__(self, strides):
            super().__init__()
            self.parts = [layers.Conv1D(2, 2, strides)]

        def call(self, x):
            return self.parts[0](x)

    (model := Own(1)).build((None, *STEPS))
    model.save_weights(tmp_path / "own.weights.h5")
    with pytest.raises(ValueError, match="strides"):
        Own(2).load_weights(tmp_path / "own.weights.h5")


def branches(library, has_dropout=True, names=(None, None)):
    L, inputs = library.layers, library.Input((3,))
    left, right = (L.Dense(2, name=name)(inputs) for name in names)
    return library.Model(inputs, L.Subtract()([left, L.Dropout(0.5)(right) if has_dropout else right]))


def test_layers_that_changed_places(keras, tmp_path):
    for path in files(keras, tmp_path, branches)[1]:
        branches(kerasish).load_weights(path)
        with pytest.raises(ValueError, match="By its position.*place in the graph"):
            branches(kerasish, has_dropout=False).load_weights(path)
    for path in files(keras, tmp_path, lambda library: branches(library, False, ("mean", "spread")))[1]:
        with pytest.raises(ValueError, match="'spread' would get the weights of 'mean'"):
            branches(kerasish, False, ("spread", "mean")).load_weights(path)


def lstm_file(path, version, has_config):
    rng = np.random.default_rng(0)
    shapes = {"kernel": (4, 8), "recurrent_kernel": (2, 8), "bias": (8,)}
    config = {
        "name": "l",
        "units": 2,
        "recurrent_activation": "hard_sigmoid",
        "batch_input_shape": [None, *STEPS],
    }
    weights = {"l": {f"l/{name}": rng.normal(size=shape) for name, shape in shapes.items()}}
    return write_keras_2(path, [("LSTM", config)] * has_config, weights, version)


@pytest.mark.parametrize("has_config", [True, False])
def test_the_gates_of_keras_2(tmp_path, has_config):
    path, x = lstm_file(tmp_path / "m.h5", "2.2.4", has_config), np.random.rand(3, *STEPS)
    for gate in ("sigmoid", "hard_sigmoid"):
        with pytest.raises(ValueError, match="legacy_hard_sigmoid"):
            stack(kerasish, f"LSTM(2, recurrent_activation='{gate}')").load_weights(path)
    model = stack(kerasish, "LSTM(2, recurrent_activation='legacy_hard_sigmoid')")
    model.load_weights(path)
    whole = kerasish.models.load_model(lstm_file(tmp_path / "whole.h5", "2.2.4", True))
    assert_close(model.predict(x), whole.predict(x))
    stack(kerasish, "LSTM(2)").load_weights(lstm_file(tmp_path / "later.h5", "2.3.1", False))


def test_default_names_that_count_from_1(tmp_path):
    weights = {f"dense_{number}": {f"dense_{number}/kernel": np.eye(4)} for number in (1, 2)}
    model = stack(
        kerasish, "Dense(4, use_bias=False, name='dense'), Dense(4, use_bias=False, name='dense_1')"
    )
    with pytest.raises(ValueError, match="count from 'dense_1'"):
        model.load_weights(write_keras_2(tmp_path / "m.h5", [], weights), by_name=True)


def test_another_merge_is_refused(tmp_path):
    def residual(merge):
        inputs = kerasish.Input((4,))
        return kerasish.Model(inputs, merge([layers.Dense(4)(inputs), inputs]))

    residual(layers.Add()).save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="class Average, but the file has Add"):
        residual(layers.Average()).load_weights(tmp_path / "a.weights.h5")


def test_skip_mismatch_leaves_out_a_layer_with_other_settings(tmp_path):
    old, new = (stack(kerasish, f"Dense(8, 'relu'), Dense(3, '{name}')") for name in ("softmax", "sigmoid"))
    old.save_weights(tmp_path / "a.weights.h5")
    head = new.layers[1].get_weights()
    with pytest.warns(UserWarning, match="skipped.*'sigmoid'"):
        new.load_weights(tmp_path / "a.weights.h5", skip_mismatch=True)
    assert_equal(new.get_weights(), old.layers[0].get_weights() + head)

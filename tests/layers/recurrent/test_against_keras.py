"""Odd settings of the recurrent layers, held to real Keras."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasish
from tests.layers.cases.recurrent import STEPS, holes
from tests.layers.contract import Case, assert_close, assert_matches_keras

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

flags = st.booleans()
directions = st.fixed_dictionaries({"return_sequences": flags, "return_state": flags, "go_backwards": flags})
STATE_COUNTS = {"SimpleRNN": 1, "GRU": 1, "LSTM": 2}


def case_of(make, state_count, is_masked):
    def call(layer, x, *rest):
        return layer(x, initial_state=list(rest[:state_count]) or None, mask=rest[-1] if is_masked else None)

    return Case(make, [STEPS, *[(4, 2)] * state_count, *[holes] * is_masked], call)


@pytest.mark.parametrize("kind", STATE_COUNTS)
@settings(max_examples=15)
@given(options=directions, data=st.data(), is_masked=flags, has_state=flags)
def test_one_direction(keras, kind, options, data, is_masked, has_state):
    options = options | {name: data.draw(flags) for name in ("use_bias", "zero_output_for_mask")}
    options["activation"] = data.draw(st.sampled_from(["tanh", "tanh", "relu"]))
    if kind != "SimpleRNN":
        options["recurrent_activation"] = data.draw(st.sampled_from(["sigmoid", "sigmoid", "hard_sigmoid"]))
    if kind == "GRU":
        options["reset_after"] = data.draw(flags)
    case = case_of(lambda L: getattr(L, kind)(2, **options), STATE_COUNTS[kind] * has_state, is_masked)
    assert_matches_keras(case, keras)


@pytest.mark.parametrize("merge_mode", ["concat", "sum", "mul", "ave", None])
@settings(max_examples=4)
@given(kind=st.sampled_from(list(STATE_COUNTS)), options=directions, is_masked=flags, has_state=flags)
def test_bidirectional(keras, merge_mode, kind, options, is_masked, has_state):
    def make(L):
        backward = getattr(L, kind)(2, "elu", **options | {"go_backwards": False})
        layer = getattr(L, kind)(2, **options)
        return L.Bidirectional(layer, merge_mode, backward_layer=backward if layer.go_backwards else None)

    assert_matches_keras(case_of(make, 2 * STATE_COUNTS[kind] * has_state, is_masked), keras)


@settings(max_examples=10)
@given(
    options=directions,
    size=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    spacing=st.sampled_from([{}, {"strides": (2, 1)}, {"dilation_rate": (1, 2)}]),
    padding=st.sampled_from(["valid", "same"]),
    data_format=st.sampled_from(["channels_last", "channels_first"]),
)
def test_conv_lstm(keras, options, size, spacing, padding, data_format):
    options = options | spacing | {"padding": padding, "data_format": data_format}
    assert_matches_keras(Case(lambda L: L.ConvLSTM2D(2, size, **options), [(2, 2, 5, 5, 5)]), keras)


def minimal_cell(L):
    class MinimalCell(L.Layer):
        state_size, output_size = [2, 1], 3

        def __init__(self):
            super().__init__()
            self.head = L.Dense(3)

        def build(self, input_shape):
            self.kernel = self.add_weight(shape=(input_shape[-1], 2))
            self.head.build((None, 2))

        def call(self, inputs, states):
            h = (inputs @ self.kernel + states[0] * states[1]).tanh()
            return self.head(h), [h, states[1] + 0.5]

    return MinimalCell()


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "cell",
    [minimal_cell, lambda L: [L.LSTMCell(3), minimal_cell(L), L.SimpleRNNCell(2)]],
    ids=["own", "stack"],
)
def test_cells(keras, cell, is_masked):
    def make(L):
        return L.RNN(cell(L), return_sequences=True, return_state=True)

    assert_matches_keras(case_of(make, 0, is_masked), keras)


def test_stateful_training_follows_keras(keras):
    x, y = (
        np.random.normal(size=(12, 5, 3)).astype("float32"),
        np.random.normal(size=(12, 4)).astype("float32"),
    )
    case = Case(lambda L: L.Bidirectional(L.LSTM(2, stateful=True)), [STEPS], label="stateful")
    results = []
    for model in (case.model(), case.model(keras)):
        model.set_weights(results[0][0] if results else model.get_weights())
        start = model.get_weights()
        model.compile("sgd", "mse")
        losses = [model.train_on_batch([x[i : i + 4]], y[i : i + 4]) for i in (0, 4, 8)]
        results.append((start, losses, model.get_weights(), [s.numpy() for s in model.layers[1].states]))
    assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda L: L.SimpleRNN(2, dropout=0.1),
        lambda L: L.LSTM(2, stateful=True, kernel_regularizer="l2"),
        lambda L: L.RNN([L.GRUCell(2), L.LSTMCell(2), L.SimpleRNNCell(2)]),
        lambda L: L.ConvLSTM2D(2, 3),
        lambda L: L.Bidirectional(L.GRU(2, return_sequences=True), "sum"),
        lambda L: L.Masking(-1.0),
    ],
)
def test_keras_configs_load(keras, make):
    def without_policies(value):
        if isinstance(value, list):
            return list(map(without_policies, value))
        if not isinstance(value, dict):
            return value
        return {key: without_policies(item) for key, item in value.items() if key not in ("dtype", "name")}

    ours = make(kerasish.layers)
    loaded = type(ours).from_config(without_policies(make(keras.layers).get_config()))
    assert without_policies(loaded.get_config()) == without_policies(ours.get_config())


def test_stacked_cells_know_their_paths_in_a_file(keras, tmp_path):
    case = Case(lambda L: L.RNN([L.GRUCell(2), minimal_cell(L), L.GRUCell(1)]), [STEPS])
    case.model(keras).save_weights(tmp_path / "model.weights.h5")
    groups = case.model().layers[1].cell.file_groups()
    assert len(groups) == 4
    with h5py.File(tmp_path / "model.weights.h5") as file:
        for path, weights in groups.items():
            assert [v.shape for v in file[f"layers/rnn/cell/{path}/vars"].values()] == [
                w.shape for w in weights
            ]

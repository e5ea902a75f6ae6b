import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt

from kerasish import initializers, layers
from kerasish.gradients import GradientFlowHistory, backpropagate, gradient_flow
from kerasish.layers import Activation, Dense
from tests.gradients.helpers import normal, stack

X, Y = normal(32, 4), np.arange(32) % 3


def deep(activation, initializer="glorot_uniform", depth=12):
    hidden = [Dense(32, activation, kernel_initializer=initializer) for _ in range(depth)]
    return stack(*hidden, Dense(3, "softmax"), loss="sparse_categorical_crossentropy")


@pytest.mark.parametrize(
    ("activation", "initializer", "verdict"),
    [
        ("sigmoid", "glorot_uniform", "vanishing"),
        ("relu", initializers.RandomNormal(stddev=0.02), "vanishing"),
        ("relu", "he_normal", "healthy"),
        ("tanh", "glorot_uniform", "healthy"),
        ("relu", initializers.RandomNormal(stddev=1.0), "exploding"),
        ("relu", initializers.RandomNormal(stddev=1e5), "exploding"),
    ],
)
def test_verdicts(activation, initializer, verdict):
    flow = gradient_flow(deep(activation, initializer), X, Y)
    assert flow.verdict == verdict and f"Gradients are {verdict}" in str(flow)


def test_sizes_are_those_of_the_delta_rule():
    model = stack(Dense(5), Activation("tanh"), Dense(3, "softmax")).double()
    first, _, last = gradient_flow(model, X, Y).layers
    for row, derived in zip((first, last), backpropagate(model, X, Y).layers, strict=True):
        assert row.delta == pytest.approx(np.linalg.norm(derived.delta))
        assert row.gradient == pytest.approx(
            np.linalg.norm([*derived.kernel_gradient, derived.bias_gradient])
        )


@pytest.mark.parametrize("rectifier", [lambda: Activation("relu"), layers.ReLU, torch.nn.ReLU])
def test_counts_dead_and_saturated_units(rectifier):
    model = stack(Dense(4), rectifier(), Dense(4, "sigmoid", kernel_initializer="zeros"), Dense(3))
    model.layers[0].bias.assign([-99, -99, -99, 0])
    model.layers[2].bias.assign([-4, 3, 0, 4])
    flow = gradient_flow(model, X, Y)
    assert [(row.saturated, row.dead) for row in flow.layers[1:3]] == [(None, 0.75), (0.5, None)]
    assert "Most units are dead" in str(flow)


def test_nested_recurrent_and_frozen_layers():
    inner = stack(layers.LSTM(3, name="lstm"), Dense(2, trainable=False, name="fixed"), shape=(4, 2))
    model = stack(layers.Embedding(3, 2, mask_zero=True), inner, Dense(3))
    flow = gradient_flow(model, np.arange(128).reshape(32, 4) % 3, Y)
    assert [row.gradient is None for row in flow.layers] == [False, False, True, False]
    assert flow.layers[1].name == f"{inner.name}/lstm" and flow.verdict == "healthy"


def test_the_callback_records_without_changing_the_run():
    results, history = [], GradientFlowHistory(X, Y, every=2)
    for hooks in ([], [history]):
        torch.manual_seed(0)
        model = stack(Dense(4, "relu"), layers.BatchNormalization(), layers.Dropout(0.3), Dense(3, "softmax"))
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(X, Y, batch_size=8, epochs=4, callbacks=hooks, verbose=0)
        results.append(model.get_weights())
    np.testing.assert_equal(*results)
    assert list(history.flows) == [0, 2, 4] and len(str(history).splitlines()) == 5
    assert list(history.plot().lines[0].get_ydata()) == [
        flow.layers[0].gradient for flow in history.flows.values()
    ]
    assert list(history.flows[4].plot().lines[0].get_ydata()) == [
        row.gradient for row in history.flows[4].layers
    ]
    plt.close("all")


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_a_first_layer_that_stops_the_gradient_itself_is_not_healthy(activation):
    flow = gradient_flow(
        stack(Dense(4, activation, bias_initializer=initializers.Constant(-99)), Dense(3)), X, Y
    )
    assert flow.verdict == "vanishing" and "lets next to nothing through" in str(flow)


def test_a_perfect_fit_is_healthy():
    assert gradient_flow(stack(Dense(4), Dense(1)), 0 * X, 0 * X[:, :1]).verdict == "healthy"


def test_dead_units_are_counted_by_channel_and_without_padding():
    first = layers.Conv1D(2, 1, activation="relu", data_format="channels_first")
    model = stack(first, layers.Flatten(), Dense(1), shape=(1, 3))
    first.set_weights([[[[1, -1]]], [0, 0]])
    assert gradient_flow(model, np.ones((4, 1, 3)), np.ones(4)).layers[0].dead == 0.5
    first = Dense(2, "relu")
    model = stack(layers.Masking(), first, layers.GlobalAveragePooling1D(), Dense(1), shape=(2, 1))
    first.set_weights([[[1, -2]], [1, 1]])  # The second unit fires only on padding.
    assert gradient_flow(model, np.array([[[1], [0]]] * 4), np.ones(4)).layers[0].dead == 0.5


def test_nothing_to_measure():
    x = np.zeros((3, 4))
    assert "the loss is zero" in str(gradient_flow(stack(Dense(4)), x, x))
    with pytest.raises(ValueError, match="no layer with trainable weights"):
        gradient_flow(stack(Dense(4, trainable=False)), x, x)
    with pytest.raises(ValueError, match="Nothing is recorded"):
        GradientFlowHistory(x, x).plot()

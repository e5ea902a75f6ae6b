import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kerasish import Input, Model, Sequential, activations, layers, losses, ops, regularizers
from kerasish.core import registry
from kerasish.gradients import SigmoidFunction, TanhFunction, backpropagate, input_gradients, weight_gradients
from kerasish.gradients.derivatives import backward_of
from kerasish.layers import Activation, Dense
from tests.gradients.helpers import check, images, normal, source_model, stack

KNOWN = [
    *(member for member in registry.members("activations") if backward_of(member)),
    *(activations.Sigmoid(2), activations.Tanh(0.5), activations.RadialBasis(0.3, 2)),
    *(SigmoidFunction.apply, TanhFunction.apply),
]


def assert_equals_autograd(model, x, y, **options):
    found = backpropagate(model.double(), x, y, **options)
    expected = [*weight_gradients(model, x, y, **options), input_gradients(model, x, y, **options)]
    for ours, theirs in zip([*found.gradients, found.input_gradient], expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12)


def test_the_textbooks_1_2_1_network(monkeypatch):
    model = stack(Dense(2), Activation("sigmoid"), Dense(1), shape=(1,), loss="mse").double()
    model.set_weights([[[-0.27, -0.41]], [-0.48, -0.13], [[0.09], [-0.17]], [0.48]])
    for name in ("grad", "backward"):
        monkeypatch.delattr(torch.autograd, name)
    found = backpropagate(model, [[1.0]], [1 + np.sin(np.pi / 4)])
    hidden, output = found.layers
    assert_allclose(hidden.z, [[-0.75, -0.54]])
    assert_allclose([output.a, output.delta], [[[0.446282]], [[-2.521650]]], atol=1e-6)
    assert_allclose(hidden.delta, [[-0.0495, 0.0997]], atol=1e-4)
    assert_allclose(output.kernel_gradient, hidden.a.T @ output.delta)
    assert found.loss == pytest.approx(1.260825**2, abs=1e-5)
    updated = [(w - 0.1 * g).ravel() for w, g in zip(model.get_weights(), found.gradients, strict=True)]
    expected = [-0.265055, -0.419972, -0.475055, -0.139972, 0.170900, -0.077156, 0.732165]
    assert_allclose(np.concatenate(updated), expected, atol=1e-6)


def test_the_source_model():
    assert_equals_autograd(source_model(), *images())


@pytest.mark.parametrize("activation", KNOWN)
def test_each_activation(activation):
    model = stack(
        Activation(activation), Dense(5, activation), Dense(3, use_bias=False), Activation(activation)
    )
    assert_equals_autograd(model, normal(6, 4).round(), normal(6, 3))


@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        (None, "mae"),
        ("softmax", losses.MeanSquaredError("sum")),
        (None, losses.BinaryCrossentropy(True, 0.1)),
        (activations.Sigmoid(3), "binary_crossentropy"),
        (SigmoidFunction.apply, "binary_crossentropy"),
        ("softmax", "binary_crossentropy"),
        ("softmax", losses.CategoricalCrossentropy(label_smoothing=0.2)),
        ("sigmoid", "categorical_crossentropy"),
        (None, losses.SparseCategoricalCrossentropy(True)),
    ],
)
def test_each_loss_on_sequences(activation, loss):
    labels = np.arange(10).reshape(5, 2) % 3
    y = labels if losses.as_loss(loss).target_kind == "sparse" else np.eye(3)[labels]
    assert_equals_autograd(stack(Dense(3, activation), shape=(2, 4)), normal(5, 2, 4), y, loss=loss)


def test_nested_shared_frozen_and_penalised_layers():
    inputs, shared = Input((4,)), Dense(4, "tanh", kernel_regularizer=regularizers.L1L2(0.1, 0.2))
    model = Model(inputs, Sequential([Dense(2, trainable=False), Dense(1)])(shared(shared(inputs))))
    model.compile(loss="mse", loss_weights=3)
    assert_equals_autograd(model, normal(6, 4), normal(6))


def branched():
    inputs = Input((4,))
    return Model(inputs, ops.add(Dense(4)(inputs), inputs))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: stack(Dense(4), layers.Dropout(0.1, name="noise")), r"'noise' \(Dropout\)"),
        (lambda: stack(Dense(4, torch.sin)), "activation 'sin'"),
        (lambda: stack(Dense(4, activity_regularizer="l2")), "activity regularizer"),
        (lambda: stack(Dense(4, kernel_regularizer=lambda w: w.sum())), "regularizer of"),
        (lambda: stack(Dense(4), loss="huber"), "loss 'huber"),
        (branched, "add"),
    ],
)
def test_refuses_the_rest_by_name(make, named):
    with pytest.raises(ValueError, match=named):
        backpropagate(make(), normal(3, 4), normal(3, 4))
    report = check(make(), normal(3, 4), normal(3, 4))
    assert report.ok and "By hand" not in str(report)


def test_hooks_and_further_outputs_are_refused():
    inputs = Input((4,))
    hidden, last = Dense(4)(inputs), Dense(4)
    output, x = last(hidden), normal(3, 4)
    with pytest.raises(ValueError, match="several outputs"):
        backpropagate(Model(inputs, [hidden, output]), x, [x, x])
    last.register_forward_hook(lambda layer, args, result: 2 * result)
    with pytest.raises(ValueError, match="hooks"):
        backpropagate(Model(inputs, output), x, x)

"""A weight among NumPy's functions and arrays."""

import numpy as np
import pytest
import torch

from kerasish import Sequential, Variable, layers

VALUES = np.array([[1, -2], [3, 5]], "float32")
OTHER = np.array([[2.0, 4.0], [1.0, 3.0]])


@pytest.mark.parametrize(
    "function",
    [
        *(np.mean, np.std, np.max, np.size, np.abs, np.transpose, np.argsort, np.linalg.norm, np.any),
        lambda w: np.sum(w, axis=0, keepdims=True),
        lambda w: np.mean(np.square(w)),
        lambda w: np.concatenate([w, OTHER]),
        lambda w: np.add.reduce(w),
        lambda w: np.clip(w, 0, 2),
        lambda w: np.less(OTHER, w),
        lambda w: np.max(np.abs(w - OTHER)),
    ],
)
def test_numpy_reads_a_weight_as_an_array(function):
    found = function(Variable(VALUES))
    assert not isinstance(found, torch.Tensor)
    np.testing.assert_array_equal(found, function(VALUES))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, other: w * other,
        lambda w, other: other * w,
        lambda w, other: other / w + (w - other),
        lambda w, other: (other @ w) * (w @ other),
        lambda w, other: other[0, 1] * w,
    ],
)
def test_arithmetic_with_an_array_keeps_the_gradient(function):
    weight, reference = Variable(VALUES), torch.tensor(VALUES, requires_grad=True)
    function(weight, OTHER).sum().backward()
    function(reference, torch.tensor(OTHER).float()).sum().backward()
    torch.testing.assert_close(weight.grad, reference.grad)


def test_numpy_may_not_write_into_a_copy_of_a_weight():
    with pytest.raises(TypeError, match="assign"):
        np.negative(VALUES, out=Variable(VALUES))


def test_a_variable_holds_a_copy_of_a_tensor():
    start = torch.zeros(2)
    Variable(start).assign([1, 2])
    assert start.tolist() == [0, 0]


def test_a_gradient_that_numpy_loses_is_refused():
    class Positive(layers.Dense):
        def call(self, inputs):
            return inputs @ torch.tensor(np.abs(self.kernel)) + self.bias

    penalized = layers.Dense(2, kernel_regularizer=lambda kernel: np.sum(np.square(kernel)))
    for layer, message in [(Positive(2), "kernel' is used only through NumPy"), (penalized, "regularizer")]:
        model = Sequential([layer])
        model.compile("sgd", "mse")
        with pytest.raises((TypeError, ValueError), match=message):
            model.fit(VALUES, OTHER, verbose=0)


def test_a_constraint_may_use_numpy():
    model = Sequential(
        [layers.Dense(2, kernel_initializer="ones", kernel_constraint=lambda w: np.clip(w, 0, 0.25))]
    )
    model.compile("sgd", "mse")
    model.fit(VALUES, OTHER, verbose=0)
    assert (model.get_weights()[0] == 0.25).all()

"""Symbolic shapes where some sizes are unknown, against Keras's."""

import numpy as np
import pytest
import torch

import kerasish
from kerasish import Input, Model, layers, ops


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((None, 4), lambda o, x: x + ones(50, 4)),
        ((None, 4), lambda o, x: x + ones(32, 4)),
        ((None, None, 3), lambda o, x: x * ones(20, 48, 3)),
        ((None, None, 3), lambda o, x: x * ones(20, 1, 3)),
        ((4,), lambda o, x: x + ones(8, 4)),
        ((None,), lambda o, x: o.reshape(x, (-1, 7, 11))),
        ((4,), lambda o, x: o.reshape(x, (-1, 5, 4))),
        ((None, None, 3), lambda o, x: o.reshape(x, (-1, 224, 224, 3))),
        ((None, 4), lambda o, x: o.reshape(x, (*o.shape(x)[:2], 2, 2))),
        ((1, 4), lambda o, x: o.broadcast_to(x, (o.shape(x)[0], 5, 4))),
        ((None, 4), lambda o, x: x[:, 100:]),
        ((None, 4), lambda o, x: x[:, ::100]),
        ((None, 4), lambda o, x: x[:, 300]),
        ((None, 4), lambda o, x: o.split(x, 7, 1)[0]),
        ((None, 4), lambda o, x: o.tile(x, (1, 2, 2))),
        ((None, 4), lambda o, x: o.matmul(ones(3, 50), x)),
        ((None, 4), lambda o, x: o.take(x, [0, 500], 1)),
        ((None, 4), lambda o, x: o.conv(x, ones(300, 4, 2))),
        ((None,), lambda o, x: o.top_k(x, 300)[0]),
    ],
)
def test_as_in_keras(keras, shape, function):
    ours, theirs = (function(library.ops, library.Input(shape)).shape for library in (kerasish, keras))
    assert ours == theirs


def test_a_size_that_only_the_code_of_a_layer_knows():
    assert layers.Lambda(lambda x: x + torch.ones(50, 4))(Input((None, 4))).shape == (None, 50, 4)


def test_unknown_sizes_in_a_new_shape_come_from_the_data():
    x, data = Input((None, 4)), np.arange(24, dtype="float32").reshape(2, 3, 4)
    batch, steps, width = ops.shape(x)
    shapes = (batch, steps, 2, width // 2), (batch, -1), (batch, width)
    outputs = Model(x, [ops.reshape(x, shape) for shape in shapes])(data)
    assert [output.shape for output in outputs] == [(2, 3, 2, 2), (2, 12), (6, 4)]


@pytest.mark.parametrize("shape", [(3,), (None, 4), (None, 1)])
def test_axes_that_line_up_only_by_chance_are_refused(shape):
    x = Input(shape)
    with pytest.raises(RuntimeError, match="must match"):
        x / ops.sum(x, -1)

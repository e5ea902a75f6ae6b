import numpy as np
import torch

from kerasish import Input, Sequential, gradients
from kerasish.layers import Activation, Dense

check = gradients.check_gradients


class Tamper(torch.autograd.Function):
    """Passes a tensor through, and hands its gradient to `change`."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient.clone()), None


def faulty(function, factor):
    return lambda x, *others: function(Tamper.apply(x, lambda gradient: gradient * factor), *others)


def source_model(activation="sigmoid", first=Dense):
    model = Sequential(
        [
            first(32, input_dim=784, name="hidden"),
            Activation(activation, name="squash"),
            Dense(10),
            Activation("softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def stack(*layers, shape=(4,), loss=None):
    model = Sequential([Input(shape), *layers])
    if loss is not None:
        model.compile("sgd", loss)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def images(rows=32):
    """Like the real ones: mostly background that is exactly zero."""
    rng = np.random.default_rng(0)
    x = np.zeros((rows, 28, 28), "float32")
    x[:, 6:22, 6:22] = rng.integers(0, 4, (rows, 16, 16)) / 3
    return x.reshape(rows, 784), rng.integers(0, 10, rows)

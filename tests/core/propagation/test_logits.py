"""A saturated unit keeps its true loss and gradient through whatever only moves or selects elements."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import kerasish
from kerasish import Input, Model, layers, losses, ops
from kerasish.core import tags
from tests.layers.contract import assert_close

L = layers
SCORES = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0)) * 40

# These keep whole rows of classes on the last axis.
OF_ROWS = {
    "reshape": lambda x: ops.reshape(x, (-1, 3)),
    "expand_dims": lambda x: ops.squeeze(ops.expand_dims(x, (1, 4)), 4),
    "step": lambda x: x[:, 1],
    "flip": lambda x: ops.flip(x, 1),
    "concatenate": lambda x: ops.concatenate([x, x[:, :1]], 1),
    "stack": lambda x: torch.stack(x.unbind(1), 2).transpose(1, 2).contiguous(),
    "cast": lambda x: ops.cast(ops.cast(x, "float64"), "float32"),
    "take": lambda x: ops.take(x, [1, 1, 0], 1),
    "there and back": lambda x: L.Permute((2, 1))(L.Permute((2, 1))(x)),
    "Reshape": lambda x: L.Reshape((1, 2, 3))(x),
    "Concatenate": lambda x: L.Concatenate(1)([x, L.Cropping1D((1, 0))(x)]),
    "UpSampling2D": lambda x: L.UpSampling2D()(x[:, None]),
    "TimeDistributed": lambda x: L.TimeDistributed(L.RepeatVector(2))(x),
    "torch module": lambda x: nn.Unflatten(1, (2, 1))(x),
}
OF_UNITS = OF_ROWS | {
    "ravel": ops.ravel,
    "class": lambda x: x[..., 1],
    "classes": lambda x: ops.concatenate([x[..., 2:], x], -1),
    "Flatten": lambda x: L.Flatten()(x),
    "view": lambda x: x.view(-1, 6),
}


class Ending(Model):
    def __init__(self, activation, move):
        super().__init__()
        self.last, self.move = L.Activation(activation), move

    def call(self, x):
        return self.move(self.last(x))


def outputs(activation, move, scores):
    x = Input((2, 3))
    p = L.Activation(activation)(x)
    return Model(x, move(p))(scores), Ending(activation, move)(scores)


def assert_same_loss(ours, theirs, scores):
    assert_close(ours, theirs)
    assert_close(*[torch.autograd.grad(loss, scores, retain_graph=True) for loss in (ours, theirs)])


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("name", OF_UNITS)
def test_binary(name, activation):
    scores, move = SCORES.clone().requires_grad_(), OF_UNITS[name]
    log_p = functional.logsigmoid(scores) if activation == "sigmoid" else scores.log_softmax(-1)
    for p in outputs(activation, move, scores):
        assert_same_loss(losses.BinaryCrossentropy()(torch.ones_like(p), p), -move(log_p).mean(), scores)


@pytest.mark.parametrize("name", OF_ROWS)
def test_categorical(name):
    scores, move = SCORES.clone().requires_grad_(), OF_ROWS[name]
    for p in outputs("softmax", move, scores):
        loss = losses.SparseCategoricalCrossentropy()(torch.zeros(p.shape[:-1]), p)
        assert_same_loss(loss, -move(scores.log_softmax(-1))[..., 0].mean(), scores)


def test_a_sure_class_that_is_wrong():
    p = L.Lambda(lambda x: ops.softmax(x)[:, 0])(torch.tensor([[60.0, 0.0, 0.0]]))
    assert losses.BinaryCrossentropy()(torch.zeros(1), p).item() == pytest.approx(60 - np.log(2))


def test_views_and_ops_outside_any_layer():
    scores = SCORES.clone().requires_grad_()
    for move in (lambda x: x[:, 1], lambda x: x.reshape(-1, 3)[2:], OF_ROWS["concatenate"], OF_ROWS["cast"]):
        for activation in (ops.sigmoid, ops.softmax):
            assert_close(tags.get_logits(move(activation(scores))).scores, move(scores), 0)
    assert tags.get_logits(ops.softmax(scores)[..., 1:]) is None


def test_a_change_in_place_ends_the_logits():
    assert tags.get_logits(L.Lambda(lambda x: ops.sigmoid(x).mul_(0.5).flatten())(SCORES)) is None


@pytest.mark.parametrize("run_eagerly", [True, False])
@pytest.mark.parametrize("case", ["squeeze", "permute", "channels first", "own loss"])
def test_fit_and_evaluate(case, run_eagerly):
    x, y = np.tile(SCORES.numpy(), (40, 1, 1)), np.zeros((160, 3))
    expected = -torch.tensor(x).log_softmax(1)[:, 0].mean()
    bias = L.PReLU("ones", shared_axes=[1, 2])
    if case == "squeeze":
        end, loss = Ending("sigmoid", lambda p: p[:, :1].squeeze(1)), "binary_crossentropy"
    elif case == "own loss":
        end, loss = L.Activation("sigmoid"), lambda y, p: losses.binary_crossentropy(y, p[:, 0])
    elif case == "permute":
        end, loss = kerasish.Sequential([L.Softmax(1), L.Permute((2, 1))]), "sparse_categorical_crossentropy"
    else:
        end, loss = L.Softmax(1), losses.SparseCategoricalCrossentropy(axis=1)
    if case in ("squeeze", "own loss"):
        expected = functional.softplus(torch.tensor(x[:, 0])).mean()
    model = kerasish.Sequential([bias, end])
    model.compile(kerasish.optimizers.SGD(0.0), loss, run_eagerly=run_eagerly)
    assert_close(np.array(model.fit(x, y, batch_size=2, verbose=0).history["loss"][0]), expected)
    assert_close(np.array(model.evaluate(x, y, batch_size=2, verbose=0)), expected)

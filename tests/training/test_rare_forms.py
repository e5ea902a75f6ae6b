"""Less usual forms of inputs, targets, losses and metrics, against their formulas."""

import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, layers, losses, metrics, optimizers
from tests.layers.contract import assert_close

X = np.random.default_rng(0).random((8, 4), "float32")
Y = np.arange(8) % 2


def evaluated(y_pred, y_true, loss, metric):
    model = Sequential([layers.Identity()])
    model.compile(None, loss, metrics=[metric])
    return model.test_on_batch(y_pred, y_true)[1]


def squared(y_true, y_pred):
    assert y_true.shape == y_pred.shape
    return (y_true - y_pred) ** 2


SHARES, ONE_HOT = X / X.sum(1, keepdims=True), np.eye(4)[Y]
COLUMN = (X[:, 0], Y[:, None], "mse")
SQUARES = (X[:, 0] - Y) ** 2


@pytest.mark.parametrize(
    "given, metric, expected",
    [
        (COLUMN, squared, SQUARES.mean()),
        (COLUMN, nn.MSELoss(), SQUARES.mean()),
        (COLUMN, losses.MeanSquaredError(reduction="sum"), SQUARES.sum()),
        ((SHARES, ONE_HOT, "categorical_crossentropy"), "ce", -np.log(SHARES[range(8), Y]).mean()),
        # One of three rows is taken for class 1, so the classes have 1/2, 1/2 and 1.
        ((np.eye(3)[[0, 1, 1, 2]], np.eye(3)[[0, 0, 1, 2]], "mse"), metrics.MeanIoU(3), 2 / 3),
        ((np.array([0.2, 0.6, 1.4, 1.9]), np.array([0, 0, 1, 2]), "mse"), metrics.MeanIoU(3), 2 / 3),
    ],
)
def test_metrics(given, metric, expected):
    assert evaluated(*given, metric) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    "loss, y_true, y_pred, expected",
    [
        ("mse", 1, X, ((X - 1) ** 2).mean()),
        (squared, Y[:, None], X[:, 0], SQUARES.mean()),
        (squared, np.ones((8, 4, 1)), X, ((X - 1) ** 2).mean()),
        (lambda true, pred: true["a"] * pred["b"], {"a": X}, {"b": X}, (X**2).mean()),
        (nn.MultiMarginLoss(), Y, X, nn.MultiMarginLoss()(torch.tensor(X), torch.tensor(Y))),
    ],
)
def test_losses(loss, y_true, y_pred, expected):
    assert_close(losses.as_loss(loss)(y_true, y_pred), expected)


def test_torchs_crossentropy_with_class_weights_and_soft_targets():
    loss, model = nn.CrossEntropyLoss(torch.arange(4.0)), Sequential([layers.Identity()])
    model.compile(None, loss)
    assert_close(model.evaluate(X - 1, SHARES, verbose=0), loss(torch.tensor(X - 1), torch.tensor(SHARES)))


def test_one_metric_object_serves_each_output_apart():
    model = Model(x := Input((4,)), {"a": x * 1, "b": x * 2})
    model.compile(None, "mse", metrics=[metrics.MeanAbsoluteError(name="mae")])
    logs = model.evaluate(X, {"a": X + 1, "b": X * 2 + 3}, verbose=0, return_dict=True)
    assert [logs["a_mae"], logs["b_mae"]] == pytest.approx([1, 3])


def test_nested_inputs_and_a_spare_last_axis():
    a, b, c = (Input((4,)) for _ in range(3))
    model = Model({"pair": [a, b], "other": c}, a - 2 * b + 4 * c)
    assert_close(model.predict({"other": X[..., None], "pair": [X**2, X**3]}), X**2 - 2 * X**3 + 4 * X)


def test_padded_steps_of_a_stream_may_have_any_label():
    ids, labels = np.array([[1, 2, 0], [2, 0, 0]]), np.array([[0, 1, -7], [1, 99, 99]])
    model = Sequential([layers.Embedding(3, 2, mask_zero=True), layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    expected = -np.log(model.predict(ids)[ids > 0][range(3), labels[ids > 0]]).mean()
    batches = [(ids[:1], labels[:1]), (ids[1:, :2], labels[1:, :2])]
    assert model.evaluate(iter(batches), verbose=0) == pytest.approx(expected)
    with pytest.raises(ValueError, match="99"):
        model.evaluate(iter([batches[0], (ids[:1, :2], labels[1:, :2])]), verbose=0)


def test_newton_on_a_compute_loss_of_your_own():
    class Squares(Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return ((y_pred[:, 0] - y) ** 2).sum()

    model = Squares([layers.Dense(1, use_bias=False)])
    model.compile(optimizers.Newton())
    model.fit(X, Y, epochs=3, verbose=0)
    assert_close(model.get_weights()[0][:, 0], np.linalg.lstsq(X, Y, rcond=None)[0], 1e-3)

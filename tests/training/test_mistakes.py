"""Mistakes that the values of a first batch do not give away, and correct programs that resemble them."""

import numpy as np
import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, layers, losses, ops

X = np.random.default_rng(0).random((8, 4), "float32") / 10
Y = np.arange(8) % 2


def compiled(stack, loss, kind=Sequential, **options):
    model = kind(stack)
    model.compile("sgd", loss, **options)
    return model


def assert_refused(model, x, y, message, **options):
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            model.fit(x, y, verbose=0, **options)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("activation", [None, "relu", "tanh"])
@pytest.mark.parametrize(
    "make, x",
    [
        (lambda **options: layers.Dense(1, **options), X),
        (lambda **options: layers.Dense(1, **options), X[:, None]),
        (lambda **options: layers.Conv1D(1, 4, **options), X[..., None]),
    ],
)
def test_raw_scores_that_start_between_0_and_1(activation, make, x):
    stack = [make(activation=activation, kernel_initializer="ones"), layers.Flatten()]
    assert_refused(compiled(stack, "bce"), x, Y, "End the model with a 'sigmoid'")


def test_probabilities_of_your_own_making_pass():
    for end in (lambda x: x.clamp(0, 1), lambda x: (x.tanh() + 1) / 2, torch.sigmoid):
        assert compiled([layers.Dense(1), layers.Lambda(end)], "bce").train_on_batch(X, Y) > 0
    mixture = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    assert compiled([mixture], "bce").train_on_batch(X, Y) > 0


def test_torchs_sigmoid_before_a_loss_on_logits():
    model = compiled([layers.Dense(1), nn.Sigmoid(), nn.Flatten(0)], losses.BinaryCrossentropy(True))
    assert_refused(model, X, Y, "through a sigmoid already")


def test_your_own_loss_may_not_broadcast_across_rows():
    def squared(y_true, y_pred):
        return ((y_true - y_pred) ** 2).mean(-1)

    class OwnLoss(Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return squared(y, y_pred).mean()

    assert_refused(compiled([layers.Dense(1)], squared), X[..., None], Y, r"\(8,\).*\(8, 4, 1\).*broadcasts")
    assert_refused(compiled([layers.Dense(8)], squared), X, Y, "broadcasts")
    assert_refused(compiled([layers.Dense(1)], None, OwnLoss), X, Y, "broadcasts")
    model = compiled([layers.Dense(1)], lambda y_true, y_pred: squared(y_true[:, None, None], y_pred))
    loss = model.evaluate(X[..., None], Y, verbose=0)
    assert loss == pytest.approx(((model.predict(X[..., None]) - Y[:, None, None]) ** 2).mean())


def test_a_metric_of_the_wrong_form_is_refused_before_the_first_step():
    stack = [layers.Dense(3, "softmax")]
    model = compiled(stack, "sparse_categorical_crossentropy", metrics=["categorical_accuracy"])
    assert_refused(model, X, Y, "'categorical_accuracy' needs targets")


def test_sorted_rows_under_a_loss_that_does_not_say_that_they_are_classes():
    stack, y = [layers.Dense(1, "sigmoid")], np.sort(Y)
    assert_refused(compiled(stack, "mse", metrics=["accuracy"]), X, y, "sorted", validation_split=0.5)
    assert_refused(compiled(stack, "mse"), X, y, "sorted", validation_split=0.5, class_weight={1: 2})
    assert "val_loss" in compiled(stack, "mse").fit(X, y, validation_split=0.5, verbose=0).history


def test_a_graph_may_fill_in_missing_values():
    inputs = Input((4,))
    model = Model(inputs, layers.Dense(1)(ops.where(ops.isnan(inputs), 0.0, inputs)))
    model.compile("sgd", "mse")
    holed = np.where(X > 0.05, np.nan, X)
    model.fit(holed, Y, verbose=0)
    np.testing.assert_allclose(model.predict(holed), model.predict(np.nan_to_num(holed)))


def test_a_sparse_matrix_that_is_a_dict():
    sparse = pytest.importorskip("scipy.sparse")
    model = Sequential([layers.Dense(1)])
    np.testing.assert_allclose(model.predict(sparse.dok_matrix(X)), model.predict(X))

"""Kinds of data that only a model shows the worth of."""

import array
import collections

import numpy as np
import pandas as pd
import pytest
import torch

from kerasish import Input, Model, Sequential, layers

X = np.random.default_rng(0).random((6, 3), "float32")
Y = X[:, :2].copy()
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


class Subclassed(Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2, kernel_initializer="ones")

    def call(self, inputs):
        return self.dense(inputs)


def loss_of(x, y):
    model = Subclassed()
    model.compile("sgd", "mse")
    return model.fit(x, y, batch_size=2, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize(
    "rows",
    [
        list,
        collections.deque,
        lambda values: list(torch.tensor(values)),
        lambda values: collections.deque(values.tolist()),
        lambda values: [collections.deque(row) for row in values],
        lambda values: [array.array("f", row) for row in values],
    ],
)
def test_rows_in_any_container_reach_a_model_without_an_input(rows):
    assert loss_of(rows(X), Y) == loss_of(X, rows(Y)) == loss_of(rows(X), Y.tolist()) == loss_of(X, Y)


def test_flat_containers_and_a_deque_of_batches():
    model = Sequential([Input(()), layers.Rescaling(2)])
    for flat in (array.array("d", [1, 2]), collections.deque([1, 2])):
        assert model.predict(flat, verbose=0).tolist() == [2, 4]
    batches = collections.deque((X[start:][:2], Y[start:][:2]) for start in (0, 2, 4))
    assert loss_of(batches, None) == pytest.approx(loss_of(X, Y))


def test_as_many_inputs_as_rows_stay_several():
    class Joining(Subclassed):
        def call(self, inputs):
            assert isinstance(inputs, list)
            return self.dense(sum(inputs))

    model = Joining()
    model.compile("sgd", "mse")
    assert model.evaluate([X[:2], X[:2]], Y[:2], verbose=0) > 0


def test_one_row_of_a_frame_is_not_a_column():
    model = Sequential([layers.Dense(2)])
    model.compile("sgd", "mse")
    model.fit(FRAME, Y, verbose=0)
    with pytest.raises(ValueError, match=r"frame of 3 columns.*iloc\[\[row\]\]"):
        model.predict(FRAME.iloc[0])
    assert np.array_equal(model.predict(pd.Series(list(X)), verbose=0), model.predict(FRAME, verbose=0))


@pytest.mark.parametrize(
    "texts, message",
    [
        (pd.Series(["a", "b", None]), "missing value at row 2"),
        ([["a", "b"], [np.nan, "c"]], "missing value at row 1"),
        ("a", "single value: 'a'. For one sample"),
    ],
)
def test_text_that_is_not_a_column(texts, message):
    with pytest.raises(ValueError, match=message):
        layers.StringLookup().adapt(texts)

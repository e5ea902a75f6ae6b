"""What ordinary programs do to `fit`, `evaluate` and `predict`, with the result that they must get."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import data

import kerasish
from kerasish import Input, Sequential, callbacks, layers, losses, metrics, optimizers

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X.sum(1, keepdims=True)
LABELS = np.arange(64) % 3


def line(loss="mse", units=1, rate=0.01, kind=Sequential, **options):
    model = kind(
        [Input((4,)), layers.Dense(units, kernel_initializer=kerasish.initializers.GlorotUniform(0))]
    )
    model.compile(optimizers.SGD(rate), loss, **options)
    return model


def halving(y_true, y_pred):
    y_true *= 0.5
    y_pred *= 0.5
    return abs(y_true - y_pred)


class HalvingLoss(losses.Loss):
    def call(self, y_true, y_pred):
        return halving(y_true, y_pred)


class HalvingModule(torch.nn.Module):
    def forward(self, outputs, targets):
        return halving(targets, outputs)


class HalvingMetric(metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        if sample_weight is not None:
            sample_weight *= 0.5
        super().update_state(halving(y_true, y_pred), sample_weight)


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("loss", [halving, HalvingLoss(), HalvingModule()])
def test_losses_and_metrics_that_work_in_place_change_nothing_for_others(loss, run_eagerly):
    y, weights = Y.copy(), np.ones(64, "float32")
    model = line(
        loss, rate=0.0, metrics=[halving], weighted_metrics=[HalvingMetric(), "mae"], run_eagerly=run_eagerly
    )
    error = abs(model.predict(X, verbose=0) - Y).mean()
    history = model.fit(X, y, 16, 2, 0, sample_weight=weights, shuffle=False, validation_data=(X, y, weights))
    for logs in ([values[-1] for values in history.history.values()], model.test_on_batch(X, y, weights) * 2):
        assert logs == pytest.approx([error / 2, error / 2, error / 2, error] * 2)
    assert np.array_equal(y, Y) and (weights == 1).all()


@pytest.mark.parametrize("function", [HalvingLoss(), HalvingMetric(), metrics.MeanMetricWrapper(halving)])
def test_a_direct_call_leaves_the_arrays_alone(function):
    y_true, y_pred = np.ones((2, 1), "float32"), np.zeros((2, 1), "float32") + 3
    assert float(function(y_true, y_pred)) == 1
    assert (y_true == 1).all() and (y_pred == 3).all()


def test_your_own_compute_methods_leave_the_arrays_alone():
    class Own(Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            y *= 0.5
            return (y - y_pred).square().mean()

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            x *= 0
            return {"largest": y.max()}

    x, y = X.copy(), Y.copy()
    assert line(kind=Own).test_on_batch(x, y) == Y.max()
    assert np.array_equal(x, X) and np.array_equal(y, Y)


@pytest.mark.parametrize(("shuffle", "is_in_order"), [({}, True), ({"shuffle": True}, False)])
def test_a_stateful_layer_gets_its_rows_in_order(shuffle, is_in_order):
    rnn = layers.SimpleRNN(1, None, False, "ones", kerasish.initializers.Constant(0.5), stateful=True)
    model = Sequential([Input((1, 1), batch_size=1), rnn])
    model.compile(optimizers.SGD(0.0), "mse")
    sums = np.convolve(X[:, 0], 0.5 ** np.arange(64))[:64]
    loss = model.fit(X[:, :1, None], sums, batch_size=1, verbose=0, **shuffle).history["loss"][0]
    assert (loss < 1e-10) == is_in_order


ROWS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
EVEN = list(range(0, 64, 2))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 10, "shuffle": True, "drop_last": True}, range(64)),
        ({"batch_size": 10, "sampler": data.SubsetRandomSampler(EVEN)}, EVEN),
        ({"batch_size": 10, "sampler": data.WeightedRandomSampler(np.ones(64), 20)}, range(64)),
        ({"batch_sampler": data.BatchSampler(data.RandomSampler(ROWS), 10, False)}, range(64)),
        ({"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(ROWS), 10, False)}, range(64)),
        ({"batch_size": 10, "sampler": [5, 3]}, [5, 3]),
    ],
)
def test_predict_reads_a_shuffling_loader_in_order(options, rows):
    model, loader = line(), data.DataLoader(ROWS, **options)
    samplers = loader.sampler, loader.batch_sampler
    np.testing.assert_allclose(model.predict(loader, verbose=0), model.predict(X[rows], verbose=0), atol=1e-6)
    assert (loader.sampler, loader.batch_sampler) == samplers


class Stopping(callbacks.Callback):
    def on_test_batch_end(self, batch, logs=None):
        self.model.stop_evaluating = batch == 2

    def on_predict_batch_end(self, batch, logs=None):
        self.model.stop_predicting = batch == 1


def test_a_callback_stops_evaluating_and_predicting():
    model, options = line(rate=0.0), {"batch_size": 8, "verbose": 0}
    first_rows = model.evaluate(X[:24], Y[:24], **options)
    assert model.evaluate(X, Y, callbacks=[Stopping()], **options) == pytest.approx(first_rows)
    history = model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[Stopping()], **options).history
    assert history["val_loss"] == pytest.approx([first_rows] * 2)
    assert len(model.predict(X, callbacks=[Stopping()], **options)) == 16
    outputs = model.predict(X, **options)
    assert model.evaluate(X, Y, **options) == pytest.approx(np.mean((outputs - Y) ** 2))


def test_negative_sample_weights_push_away():
    model, advantages = line(rate=0.1), X[:, 0]
    kernel, errors = model.get_weights()[0], model.predict(X, verbose=0) - Y
    assert model.train_on_batch(X, Y, advantages) == pytest.approx(np.mean(advantages * errors[:, 0] ** 2))
    gradient = X.T @ (2 * advantages[:, None] * errors) / 64
    np.testing.assert_allclose(model.get_weights()[0], kernel - 0.1 * gradient, atol=1e-6)


@pytest.mark.parametrize("step", [1, 0.5])
def test_class_weight_on_ratings(step):
    ratings, table = (LABELS + 3) * step, {3 * step: 2.0, 4 * step: 1.0, 5 * step: 7.0}
    expected = line().train_on_batch(X, ratings, np.vectorize(table.get)(ratings))
    assert line().train_on_batch(X, ratings, class_weight=table) == pytest.approx(expected)
    with pytest.raises(ValueError, match="No key"):
        line().fit(X, LABELS + 3, class_weight={0: 1, 1: 2})


def test_targets_may_be_soft_in_training_and_labels_in_validation():
    model = line(torch.nn.CrossEntropyLoss(), 3, rate=0.0, metrics=["accuracy", metrics.F1Score("micro")])
    history = model.fit(
        X, 0.7 * np.eye(3)[LABELS] + 0.1, epochs=2, validation_data=(X, LABELS), verbose=0
    ).history
    accuracy = (model.predict(X, verbose=0).argmax(1) == LABELS).mean()
    for name in ("accuracy", "val_accuracy", "f1_score", "val_f1_score"):
        assert history[name] == pytest.approx([accuracy] * 2)


def test_own_metrics_of_one_name_are_all_reported():
    class Watching(layers.Layer):
        def __init__(self, value):
            super().__init__()
            self.value, self.seen = value, metrics.Mean(name="seen")

        def call(self, inputs):
            self.seen.update_state(self.value)
            return inputs

    model = Sequential([Input((1,)), Watching(1.0), Watching(2.0)])
    model.compile("sgd", "mse")
    assert model.test_on_batch(Y, Y, return_dict=True) == {"loss": 0, "seen": 1, "seen_1": 2}


@pytest.mark.parametrize("cells", [["1.5", "2", "n/a", "4"], [1.5, 2, "n/a", 4], ["1.5", None, "n/a", "4"]])
def test_an_error_about_text_names_the_cell_at_fault(cells):
    frame = pd.DataFrame(X[:4, :3]).assign(price=cells)
    for x, y in [(frame, Y[:4]), (X[:4], frame["price"])]:
        with pytest.raises((TypeError, ValueError), match="'n/a' at row 2"):
            line().fit(x, y)

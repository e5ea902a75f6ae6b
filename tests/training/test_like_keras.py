"""Whole runs follow Keras's losses, metrics and weights."""

import numpy as np
import pytest
import torch

import kerasish
from tests.layers.contract import assert_close

# Keras's own conversion of a tensor.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")

rng = np.random.default_rng(0)
X = rng.normal(size=(50, 5)).astype("float32")
LABELS = rng.integers(0, 3, 50)
VALUES = rng.normal(size=(50, 1)).astype("float32")


def assert_same_run(keras, make, *data, **options):
    ours, theirs = make(kerasish), make(keras)
    theirs.set_weights(ours.get_weights())
    options = {"batch_size": 16, "epochs": 3, "shuffle": False, "verbose": 0} | options
    history, expected = (model.fit(*data, **options).history for model in (ours, theirs))
    assert history.keys() == expected.keys()
    assert_close(
        [np.array(history[key]) for key in expected], [np.array(value) for value in expected.values()], 2e-5
    )
    assert_close(ours.get_weights(), theirs.get_weights(), 2e-5)
    return ours, theirs


def classifier(library, optimizer="adam", **dense):
    L = library.layers
    model = library.Sequential(
        [L.Input((5,)), L.Dense(7, **dense), L.Activation("sigmoid"), L.Dense(3, "softmax")]
    )
    optimizer = getattr(library.optimizers, optimizer.replace("adam", "Adam"))(learning_rate=0.02)
    model.compile(
        optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], weighted_metrics=["acc"]
    )
    return model


@pytest.mark.parametrize(
    "name", ["SGD", "RMSprop", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "Nadam"]
)
def test_each_optimizer(keras, name):
    def make(library):
        model = classifier(library)
        model.compile(getattr(library.optimizers, name)(0.02), model.loss, metrics=["accuracy"])
        return model

    ours, theirs = assert_same_run(keras, make, X, LABELS, validation_split=0.2)
    assert_close(ours.evaluate(X, LABELS, verbose=0), theirs.evaluate(X, LABELS, verbose=0), 2e-5)
    assert_close(ours.predict(X), theirs.predict(X, verbose=0), 2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {
            "sample_weight": np.linspace(0, 2, 50),
            "validation_data": (X[:20], LABELS[:20], np.linspace(1, 2, 20)),
        },
        {"class_weight": {0: 2.0, 1: 0.5, 2: 1.0}, "validation_split": 0.3, "validation_freq": 2},
        {"validation_split": 0.2, "validation_freq": [1, 3]},
        {"initial_epoch": 1, "validation_data": (X, LABELS), "validation_batch_size": 7},
    ],
)
def test_fit_options(keras, options):
    assert_same_run(keras, classifier, X, LABELS, **options)


def test_penalties_and_constraints(keras):
    options = {
        "kernel_regularizer": "l2",
        "bias_regularizer": "l1",
        "activity_regularizer": "l2",
        "kernel_constraint": "unit_norm",
    }
    assert_same_run(keras, lambda library: classifier(library, **options), X, LABELS, validation_split=0.2)


@pytest.mark.parametrize("keyed", [False, True])
def test_several_inputs_and_outputs(keras, keyed):
    def make(library):
        L = library.layers
        left, right, shared = L.Input((5,), name="left"), L.Input((5,), name="right"), L.Dense(4, "tanh")
        both = shared(left) * 2 - library.ops.square(shared(right))
        kind, value = L.Dense(3, "softmax", name="kind")(both), L.Dense(1, name="value")(both)
        model = library.Model([left, right], {"kind": kind, "value": value} if keyed else [kind, value])
        each = (
            (lambda *pair: dict(zip(("kind", "value"), pair, strict=True)))
            if keyed
            else (lambda *pair: list(pair))
        )
        model.compile(
            "adam",
            each("sparse_categorical_crossentropy", "mse"),
            each(1.0, 0.3),
            each(["accuracy"], ["mae"]),
        )
        return model

    x, y = [X, X[::-1].copy()], {"kind": LABELS, "value": VALUES} if keyed else [LABELS, VALUES]
    ours, theirs = assert_same_run(keras, make, x, y, validation_split=0.2)
    assert_close(ours.evaluate(x, y, verbose=0), theirs.evaluate(x, y, verbose=0), 2e-5)


def test_batch_methods(keras):
    ours, theirs = classifier(kerasish), classifier(keras)
    theirs.set_weights(ours.get_weights())
    for method in ("train_on_batch", "train_on_batch", "test_on_batch"):
        theirs.reset_metrics()  # Keras would report the mean of all batches so far.
        assert_close(getattr(ours, method)(X, LABELS), getattr(theirs, method)(X, LABELS))
    assert_close(ours.predict_on_batch(X), theirs.predict_on_batch(X))


def test_the_train_step_of_the_guide_for_torch(keras):
    def make(library):
        class Custom(library.Model):
            def train_step(self, data):
                x, y = data
                self.zero_grad()
                y_pred = self(x, training=True)
                loss = self.compute_loss(y=y, y_pred=y_pred)
                loss.backward()
                weights = list(self.trainable_weights)
                with torch.no_grad():
                    self.optimizer.apply([weight.value.grad for weight in weights], weights)
                for metric in self.metrics:
                    metric.update_state(loss) if metric.name == "loss" else metric.update_state(y, y_pred)
                return {metric.name: metric.result() for metric in self.metrics}

        inputs = library.Input((5,))
        model = Custom(inputs, library.layers.Dense(1)(inputs))
        model.compile("adam", "mse", metrics=["mae"])
        return model

    assert_same_run(keras, make, X, VALUES, validation_split=0.2)


def test_subclassed_layers_losses_and_metrics(keras):
    def make(library):
        ops = library.ops

        class Scale(library.Layer):
            def build(self, input_shape):
                self.factor = self.add_weight(shape=input_shape[-1:], initializer="ones")
                self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

            def call(self, inputs, training=False):
                self.add_loss(0.1 * ops.mean(ops.square(inputs)))
                if training:
                    self.calls.assign_add(1.0)
                return inputs * self.factor

        class Quartic(library.Loss):
            def call(self, y_true, y_pred):
                return ops.mean((y_true - y_pred) ** 4, axis=-1)

        class Worst(library.Metric):
            def __init__(self):
                super().__init__(name="worst")
                self.value = self.add_variable(shape=(), initializer="zeros", name="value")

            def update_state(self, y_true, y_pred, sample_weight=None):
                self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y_true - y_pred))))

            def result(self):
                return self.value * 1

        class Net(library.Model):
            def __init__(self):
                super().__init__()
                self.blocks = []
                self.blocks.append(library.layers.Dense(4, "relu"))
                self.scale, self.head = Scale(), library.layers.Dense(1)

            def call(self, inputs, training=False):
                return self.head(self.scale(self.blocks[0](inputs)))

            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)

        model = Net()
        model(X)
        model.compile("sgd", Quartic(), metrics=[Worst()])
        return model

    assert_same_run(keras, make, X, VALUES / 2, validation_split=0.2)

"""Steps of a user's own that lean on the default ones do what they do in Keras."""

import numpy as np
import pytest

import kerasish
from tests.layers.contract import assert_close
from tests.training.test_like_keras import LABELS, VALUES, X, assert_same_run, pytestmark  # noqa: F401

WEIGHTS = np.linspace(0, 2, 50, dtype="float32")
Y = [LABELS, VALUES]


def two_headed(library, kind):
    L = library.layers
    inputs = L.Input((5,))
    hidden = L.BatchNormalization(momentum=0.5)(L.Dense(4, "tanh", kernel_regularizer="l2")(inputs))
    model = kind(inputs, [L.Dense(3, "softmax", name="kind")(hidden), L.Dense(1, name="value")(hidden)])
    model.compile(
        "sgd",
        ["sparse_categorical_crossentropy", "mse"],
        [1.0, 0.3],
        metrics={"kind": ["accuracy"]},
        weighted_metrics={"value": ["mae"]},
    )
    return model


def assert_same_everywhere(keras, subclass):
    ours, theirs = assert_same_run(
        keras,
        lambda library: two_headed(library, subclass(library)),
        X,
        Y,
        sample_weight=WEIGHTS,
        validation_split=0.2,
    )
    for method in ("train_on_batch", "test_on_batch"):
        theirs.reset_metrics()
        found, expected = (getattr(model, method)(X, Y, return_dict=True) for model in (ours, theirs))
        assert found == pytest.approx(expected, abs=2e-5)
    assert_close(ours.predict(X, 16), theirs.predict(X, 16, verbose=0), 2e-5)


def test_steps_that_change_the_data_and_call_the_default_ones(keras):
    def subclass(library):
        class Shifted(library.Model):
            def train_step(self, data):
                return super().train_step((data[0] + 1, *data[1:])) | {"rows": len(data[0])}

            def test_step(self, data):
                return super().test_step((data[0] - 1, *data[1:]))

            def predict_step(self, data):
                return super().predict_step(data)[1] * 2

        return Shifted

    assert_same_everywhere(keras, subclass)


@pytest.mark.parametrize("has_own_step", [False, True])
def test_what_compute_metrics_returns_is_logged(keras, has_own_step):
    def subclass(library):
        class Reporting(library.Model):
            def compute_metrics(self, x, y, y_pred, sample_weight=None):
                logs = super().compute_metrics(x, y, y_pred, sample_weight)
                return logs | {"error_rate": 1 - logs["kind_accuracy"]}

        class Stepping(Reporting):
            def train_step(self, data):
                return super().train_step(data)

            def test_step(self, data):
                return super().test_step(data)

        return Stepping if has_own_step else Reporting

    assert_same_everywhere(keras, subclass)


@pytest.mark.parametrize("mode", [False, True])
def test_a_default_step_sets_its_own_mode(keras, mode):
    ours, theirs = two_headed(kerasish, kerasish.Model), two_headed(keras, keras.Model)
    theirs.set_weights(ours.get_weights())
    ours.train(mode)
    data = X, Y, WEIGHTS
    for step in ("test_step", "train_step", "test_step"):
        found, expected = ({k: float(v) for k, v in getattr(m, step)(data).items()} for m in (ours, theirs))
        assert found == pytest.approx(expected, abs=2e-5)
    assert_close(ours.predict_step(data), theirs.predict_step(data), 2e-5)
    assert_close(ours.get_weights(), theirs.get_weights(), 2e-5)
    assert ours.training is mode


def test_a_layer_keeps_the_mode_that_your_step_gave_it():
    class FixedStatistics(kerasish.Model):
        def train_step(self, data):
            self.layers[2].eval()
            return super().train_step(data)

    model = two_headed(kerasish, FixedStatistics)
    model.fit(X, Y, verbose=0)
    assert not model.layers[2].moving_mean.any()


def test_evaluating_in_a_callback_leaves_what_compute_metrics_returned():
    class Counting(kerasish.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return {"rows": len(x)}

    model = two_headed(kerasish, Counting)
    probe = kerasish.callbacks.LambdaCallback(on_train_batch_end=lambda *_: model.test_on_batch(X, Y))
    assert model.fit(X, Y, callbacks=[probe], verbose=0).history == {"rows": [18]}
    assert model.metrics_names == ["rows"]


def test_batch_hooks_of_evaluate_and_predict(keras):
    def calls(library, model):
        seen = []

        def hook(name):
            return lambda batch, logs=None: seen.append((name, batch, logs or {}))

        names = [f"on_{phase}_batch_{end}" for phase in ("test", "predict") for end in ("begin", "end")]
        spy = library.callbacks.Callback()
        for name in names:
            setattr(spy, name, hook(name))
        model.evaluate(X, Y, 32, verbose=0, callbacks=[spy])
        model.predict(X, 32, verbose=0, callbacks=[spy])
        return sorted(seen, key=lambda call: call[:2])  # Keras calls some from another thread.

    ours, theirs = two_headed(kerasish, kerasish.Model), two_headed(keras, keras.Model)
    theirs.set_weights(ours.get_weights())
    found, expected = calls(kerasish, ours), calls(keras, theirs)
    assert [call[:2] for call in found] == [call[:2] for call in expected] and len(found) == 8
    for (*_, logs), (*_, wanted) in zip(found, expected, strict=True):
        assert logs.keys() == wanted.keys()
        assert_close([logs[key] for key in wanted], list(wanted.values()), 2e-5)

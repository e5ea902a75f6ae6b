from math import nan
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasish.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ReduceLROnPlateau,
    TerminateOnNaN,
)
from tests.callbacks.fakes import FakeModel

curves = st.lists(st.integers(0, 8).map(lambda n: n / 8), min_size=4, max_size=15)
shared = {
    "mode": st.sampled_from(["auto", "min", "max"]),
    "patience": st.integers(0, 3),
    "min_delta": st.sampled_from([0, 0.125, -0.25]),
}


def run_keras(callback, losses):
    model, logs = FakeModel(), []
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, loss in enumerate(losses):
        model.weight = epoch
        logs.append({"val_loss": loss})
        callback.on_epoch_end(epoch, logs[-1])
        if model.stop_training:
            break
    callback.on_train_end()
    return model, logs


@settings(max_examples=100)
@given(
    curves,
    st.fixed_dictionaries(
        shared
        | {
            "baseline": st.sampled_from([None, 0.25, 0.75]),
            "restore_best_weights": st.booleans(),
            "start_from_epoch": st.integers(0, 2),
        }
    ),
)
def test_early_stopping_decides_as_keras_in_each_fit(keras, losses, options):
    expected, logs = run_keras(keras.callbacks.EarlyStopping(**options), losses)
    callback = EarlyStopping(**options)
    for model in FakeModel(), FakeModel():
        assert len(model.fit(callback, losses).epoch) == len(logs)
        assert model.weight == expected.weight


@settings(max_examples=100)
@given(curves, st.fixed_dictionaries(shared | {"cooldown": st.integers(0, 3), "min_lr": st.floats(0, 0.25)}))
def test_plateau_decides_as_keras_in_each_fit(keras, losses, options):
    _, logs = run_keras(keras.callbacks.ReduceLROnPlateau(factor=0.5, **options), losses)
    callback = ReduceLROnPlateau(factor=0.5, **options)
    for model in FakeModel(), FakeModel():
        rates = model.fit(callback, losses).history["learning_rate"]
        assert rates == pytest.approx([row["learning_rate"] for row in logs])


def test_nan_is_never_the_best():
    model = FakeModel()
    history = model.fit(EarlyStopping(patience=2, restore_best_weights=True), [nan, 2, 1, nan, nan, 0])
    assert (len(history.epoch), model.weight) == (5, 2)


@pytest.mark.parametrize(
    "name, best",
    [("val_accuracy", 2), ("f1_score", 2), ("val_mae", 1), ("iou_loss", 1), ("val_gain", 2), ("error", 2)],
)
def test_direction_comes_from_the_metric_and_then_the_name(name, best):
    nested = [SimpleNamespace(name=name, higher_is_better=True) for name in ("gain", "error")]
    metrics = [
        SimpleNamespace(name="val", metrics=nested),
        SimpleNamespace(name="mae", higher_is_better=None),
    ]
    callback = EarlyStopping(name)
    FakeModel(metrics).fit(callback, [{name: 1}, {name: 2}])
    assert callback.best == best


@pytest.mark.parametrize("name", ["brier_score", "vaccines", "accuracy_error", "neg_mse"])
def test_direction_is_not_guessed(name):
    with pytest.raises(ValueError, match="mode='max'"):
        FakeModel().fit(EarlyStopping(name), [{name: 1}])


def test_a_wrong_name_is_refused_before_training_when_that_is_certain():
    logs = {"loss": 1, "val_accuracy": 1}
    for others, names, epoch_reached in [
        ([LearningRateScheduler(lambda epoch: 1)], list(logs), None),
        ([], None, 0),
        ([LambdaCallback()], list(logs), 0),
    ]:
        model = FakeModel()
        with pytest.raises(ValueError, match="Did you mean 'val_accuracy'"):
            model.fit([others, EarlyStopping("val_acc")], [logs] * 3, metrics=names)
        assert model.weight == epoch_reached
    with pytest.raises(ValueError, match="Pass `validation_data`"):
        FakeModel().fit(EarlyStopping(), [{"loss": 1}], metrics=["loss"])


def test_what_another_callback_logs_can_be_monitored():
    adds = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_f1=-epoch))
    assert FakeModel().fit([adds, EarlyStopping("val_f1")], [1] * 5, metrics=["val_loss"]).epoch == [0, 1]
    callbacks = [LearningRateScheduler(lambda epoch: 1), EarlyStopping("learning_rate", mode="min")]
    assert FakeModel().fit(callbacks, [1] * 5, metrics=["val_loss"]).epoch == [0, 1]


@pytest.mark.parametrize("frequency", [2, [2, 4, 6, 8]])
def test_epochs_without_validation_do_not_count(frequency):
    logs = [{"loss": 1}, {"val_loss": 1}] * 4
    assert len(FakeModel().fit(EarlyStopping(patience=2), logs, validation_freq=frequency).epoch) == 6


def test_a_per_class_metric_cannot_be_monitored():
    with pytest.raises(ValueError, match=r"has shape \(3,\)"):
        FakeModel().fit(EarlyStopping("f1"), [{"f1": np.ones(3)}])


@pytest.mark.parametrize(
    "schedule", [lambda epoch, rate: rate / 2, lambda epoch: 0.5 ** (epoch + 1), [0.5, 0.25].__getitem__]
)
def test_schedules(schedule):
    assert FakeModel().fit(LearningRateScheduler(schedule), [1, 1]).history["learning_rate"] == [0.5, 0.25]


def test_a_faulty_schedule_shows_its_own_error():
    with pytest.raises(TypeError, match="unsupported operand"):
        FakeModel().fit(LearningRateScheduler(lambda epoch, rate: rate + None), [1])
    with pytest.raises(ValueError, match=r"schedule\(0\).* got None"):
        FakeModel().fit(LearningRateScheduler(lambda epoch: None), [1])


def test_terminate_on_nan_prints_or_raises(capsys):
    TerminateOnNaN().on_non_finite_loss("The loss is NaN.")
    assert capsys.readouterr().out == "The loss is NaN.\n"
    with pytest.raises(RuntimeError, match="The loss is NaN"):
        TerminateOnNaN(raise_error=True).on_non_finite_loss("The loss is NaN.")

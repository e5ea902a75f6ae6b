import functools
from types import SimpleNamespace

import pytest

from kerasish.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    EarlyStopping,
    History,
    LambdaCallback,
    ModelCheckpoint,
    TerminateOnNaN,
)


class Forgetful(Callback):
    def __init__(self):
        self.seen = []

    def on_batch_end(self, batch, logs=None):
        self.seen.append((batch, logs, self.model, self.params))


class BusyCheckpoint(ModelCheckpoint):
    def on_train_batch_begin(self, batch, logs=None):
        pass


def test_every_hook_of_keras_is_passed_on(keras):
    for name in (name for name in vars(keras.callbacks.Callback) if name.startswith("on_")):
        calls = []
        hooks = CallbackList(LambdaCallback(**{name: lambda *given, calls=calls: calls.append(given)}))
        position = (3,) if "batch" in name or "epoch" in name else ()
        getattr(hooks, name)(*position)
        assert calls == [(*position, {})]


def test_a_subclass_need_not_call_our_constructor():
    callback = Forgetful()
    CallbackList([callback], "model", epochs=2).on_train_batch_end(1, {"loss": 2})
    assert callback.seen == [(1, {"loss": 2}, "model", {"epochs": 2})]
    assert callback.get_state() == {}


@pytest.mark.parametrize(
    "callback, phases",
    [
        ([History(), EarlyStopping(), TerminateOnNaN(), LambdaCallback(on_epoch_end=print)], []),
        ([ModelCheckpoint("m.keras"), BackupAndRestore("backup")], []),
        (ModelCheckpoint("m.keras", save_freq=5), ["train"]),
        (BackupAndRestore("backup", 5), ["train"]),
        (BusyCheckpoint("m.keras"), ["train"]),
        (Forgetful(), ["train"]),
        (LambdaCallback(on_batch_begin=print), ["train"]),
        (LambdaCallback(on_batch_end=History().on_epoch_end), ["train"]),
        (LambdaCallback(on_test_batch_end=functools.partial(print)), ["test"]),
        (LambdaCallback(on_predict_batch_begin=lambda batch, logs: None), ["predict"]),
    ],
)
def test_who_watches_batches(callback, phases):
    hooks = CallbackList(callback)
    assert [phase for phase in ("train", "test", "predict") if hooks.watches_batches(phase)] == phases


def test_history_and_then_the_backup_run_last():
    backup, history, first, second = BackupAndRestore("backup"), History(), Callback(), Callback()
    hooks = CallbackList([backup, history, first])
    hooks.append(second)
    assert list(hooks) == [first, second, history, backup]


@pytest.mark.parametrize(
    "given, message",
    [(EarlyStopping, r"EarlyStopping\(\)"), (print, "LambdaCallback"), (SimpleNamespace(), "instances of")],
)
def test_other_things_are_refused(given, message):
    with pytest.raises(TypeError, match=message):
        CallbackList([given])


def test_lambda_callback_refuses_what_would_never_run():
    with pytest.raises(TypeError, match="Did you mean 'on_epoch_end'"):
        LambdaCallback(on_epoch_ends=print)
    with pytest.raises(TypeError, match="must be a function"):
        LambdaCallback(on_epoch_end=3)


def test_a_list_for_a_loop_of_your_own_is_given_its_model_later():
    member, model = Callback(), object()
    hooks = CallbackList([member])
    hooks.set_model(model)
    hooks.set_params({"epochs": 2})
    hooks.append(late := Callback())
    assert [(one.model, one.params) for one in (member, late)] == [(model, {"epochs": 2})] * 2

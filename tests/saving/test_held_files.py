"""Files that another program holds, that we must not hold, and drives that refuse things."""

import contextlib
import errno
import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from kerasish import callbacks, classic
from kerasish.core import files
from kerasish.models import load_model
from tests.saving.helpers import assert_equal, data, small_model, trained


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.01)


@contextlib.contextmanager
def held(name):
    """As a reader holds a file on Windows: it can be neither replaced nor removed."""

    def refusing(function):
        def call(*paths, **options):
            if name in map(os.path.basename, paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return call

    if sys.platform == "win32":
        with open(name, "rb"):
            yield
    else:
        with mock.patch.multiple(os, replace=refusing(os.replace), unlink=refusing(os.unlink)):
            yield


def fit(model, *watchers, epochs=3):
    return model.fit(*data(), epochs=epochs, verbose=0, callbacks=watchers)


def at_epoch(number, action):
    return callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == number and action())


def assert_let_go(name):
    if sys.platform == "linux":
        assert os.path.abspath(name) not in Path("/proc/self/maps").read_text()
    Path("other").touch()
    os.replace("other", name)


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_loading_lets_go(no_collection):
    model, network = trained(small_model()), classic.Hopfield()
    network.fit([[1, -1, 1, -1] * 4], verbose=0)
    for saved in model, network:
        saved.save("m.keras")
        saved.save_weights("m.weights.h5")
        loaded = load_model("m.keras")
        loaded.load_weights("m.weights.h5")
        assert_let_go("m.keras")
        assert_let_go("m.weights.h5")
    backup = callbacks.BackupAndRestore(".", delete_checkpoint=False)
    fit(small_model(), backup, epochs=1)
    fit(
        small_model(),
        backup,
        callbacks.LambdaCallback(on_epoch_begin=lambda *_: assert_let_go(backup.path)),
        epochs=2,
    )


def test_a_failed_load_lets_go_where_that_matters(monkeypatch, no_collection):
    if sys.platform != "win32":
        monkeypatch.setattr(files, "MAY_MAP", False)
    small_model().save("m.keras")
    with pytest.raises(ValueError, match="do not fit") as traceback:
        small_model(units=3).load_weights("m.keras")
    assert_let_go("m.keras")
    del traceback


def test_a_brief_hold_is_outlasted(monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 60)
    (model := small_model()).save("m.keras")
    with contextlib.ExitStack() as stack:
        stack.enter_context(held("m.keras"))
        sleep = files.time.sleep
        monkeypatch.setattr(files.time, "sleep", lambda seconds: (stack.close(), sleep(seconds)))
        trained(model).save("m.keras")
    assert os.listdir() == ["m.keras"]
    assert_equal(load_model("m.keras").get_weights(), model.get_weights())


def test_a_lasting_hold_loses_neither_model():
    (model := small_model()).save("m.keras")
    old = Path("m.keras").read_bytes()
    with (
        held("m.keras"),
        pytest.warns(UserWarning, match="Training goes on"),
        pytest.raises(PermissionError, match="the new file is '.*kerasish-new.m.keras'"),
    ):
        fit(model, callbacks.ModelCheckpoint("m.keras"))
    assert len(model.history.epoch) == 3 and Path("m.keras").read_bytes() == old
    assert_equal(load_model("kerasish-new.m.keras").get_weights(), model.get_weights())
    model.save("m.keras")
    assert os.listdir() == ["m.keras"]


def test_the_best_model_takes_its_place_once_that_is_free():
    (model := small_model()).save("m.keras")
    first = []
    checkpoint = callbacks.ModelCheckpoint("m.keras", "loss", save_best_only=True, mode="max")
    with contextlib.ExitStack() as stack, pytest.warns(UserWarning, match="Training goes on"):
        stack.enter_context(held("m.keras"))
        fit(
            model,
            checkpoint,
            at_epoch(0, lambda: first.extend(model.get_weights())),
            at_epoch(2, stack.close),
        )
    assert os.listdir() == ["m.keras"]
    assert_equal(load_model("m.keras").get_weights(), first)


def test_a_held_backup_is_neither_resumed_from_too_early_nor_after_the_end():
    def backup():
        return callbacks.BackupAndRestore(".")

    with contextlib.ExitStack() as stack:
        hold, stop = (
            at_epoch(1, lambda: stack.enter_context(held("latest.backup"))),
            at_epoch(3, lambda: 1 / 0),
        )
        with pytest.raises(ZeroDivisionError):
            fit(small_model(), backup(), hold, stop, epochs=4)
        for epochs in [3], [0, 1, 2, 3]:
            begun = []
            watcher = callbacks.LambdaCallback(
                on_epoch_begin=lambda epoch, _, begun=begun: begun.append(epoch)
            )
            fit(small_model(), backup(), watcher, epochs=4)
            assert begun == epochs
    fit(small_model(), backup())
    assert not os.listdir()


@pytest.mark.parametrize("freed_at, name", [(1, "log.csv"), (2, "log.csv"), (9, "kerasish-new.log.csv")])
def test_a_held_log_loses_no_row(freed_at, name):
    Path("log.csv").write_text("epoch\n7\n")
    with contextlib.ExitStack() as stack, pytest.warns(UserWarning, match="kerasish-new.log.csv"):
        stack.enter_context(held("log.csv"))
        fit(small_model(), callbacks.CSVLogger("log.csv", append=True), at_epoch(freed_at, stack.close))
    assert [line[0] for line in Path(name).read_text().splitlines()] == list("e7012")
    assert set(os.listdir()) == {"log.csv", name}


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP])
def test_a_drive_that_refuses_all_but_reading_and_writing(code):
    refuse, model = mock.Mock(side_effect=OSError(code, "Refused")), small_model()
    writers = callbacks.ModelCheckpoint("m.keras"), callbacks.CSVLogger("log.csv", append=True)
    with (
        mock.patch.multiple(os, chmod=refuse, fsync=refuse, utime=refuse),
        mock.patch.object(files, "_lock", refuse),
    ):
        fit(model, *writers, callbacks.BackupAndRestore("."))
    with mock.patch("mmap.mmap", refuse):
        assert_equal(load_model("m.keras").get_weights(), model.get_weights())
    assert sorted(os.listdir()) == ["log.csv", "m.keras"]

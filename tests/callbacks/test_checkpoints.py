import os
from math import nan

import pytest

from kerasish.callbacks import (
    BackupAndRestore,
    CSVLogger,
    EarlyStopping,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)
from tests.callbacks.fakes import FakeModel


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saves(callback, logs, **options):
    model = FakeModel()
    model.fit(callback, logs, **options)
    return [path for _, path, _ in model.saved]


def test_names_and_folders():
    model = FakeModel()
    model.fit(ModelCheckpoint("a/{epoch:02d}/{val_loss:.1f}.weights.h5", save_weights_only=True), [3, 4])
    assert model.saved == [("weights", "a/01/3.0.weights.h5", 0), ("weights", "a/02/4.0.weights.h5", 1)]
    assert sorted(os.listdir("a")) == ["01", "02"]


def test_the_best_is_remembered_in_a_second_fit():
    callback = ModelCheckpoint("{epoch}.keras", save_best_only=True, initial_value_threshold=5)
    assert saves(callback, [nan, 6, 3, 3, nan, 2]) == ["3.keras", "6.keras"]
    assert saves(callback, [4, 1]) == ["2.keras"]


def test_another_file_has_a_best_of_its_own():
    callback = ModelCheckpoint("a.keras", save_best_only=True)
    saves(callback, [1])
    callback.filepath = "b.keras"
    assert saves(callback, [2, 3]) == ["b.keras"]


def test_a_failed_save_does_not_count_as_the_best():
    callback, model = ModelCheckpoint("m.keras", save_best_only=True), FakeModel()
    model.save = lambda path: open("absent/folder").close()
    with pytest.raises(OSError):
        model.fit(callback, [1])
    assert saves(callback, [2]) == ["m.keras"]


def test_batches_are_counted_across_epochs():
    callback = ModelCheckpoint("{epoch}-{batch}.keras", save_freq=4)
    assert (
        saves(callback, [1] * 3, steps=3) == saves(callback, [1] * 3, steps=3) == ["2-1.keras", "3-2.keras"]
    )


@pytest.mark.parametrize("options", [{"filepath": "{val_loss}.keras"}, {"save_best_only": True}])
def test_epochs_without_validation_are_skipped(options):
    callback = ModelCheckpoint(**{"filepath": "7.keras"} | options)
    assert saves(callback, [{"loss": 1}, 7, {"loss": 1}], validation_freq=2) == ["7.keras"]


@pytest.mark.parametrize("names", [None, ["val_loss"]])
def test_an_unknown_field(names):
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        saves(ModelCheckpoint("{val_los}.keras"), [1], metrics=names)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"filepath": "m.h5"}, "must end in '.keras'"),
        ({"save_weights_only": True}, "must end in '.weights.h5'"),
        ({"filepath": "{}.keras"}, "needs a name"),
        ({"filepath": "{epoch.keras"}, "not a format string"),
        ({"save_freq": 0}, "save_freq"),
        ({"save_freq": 9, "save_best_only": True}, "measured after an epoch"),
        ({"mode": "maximum"}, "Did you mean 'max'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ModelCheckpoint(**{"filepath": "m.keras"} | options)


@pytest.mark.parametrize("save_freq", ["epoch", 1, 5])
@pytest.mark.parametrize("interrupt_at", [(0, 1), (2, 0), (3, 1), (4, 1), (5, 1)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, save_freq, interrupt_at):
    def run(name, model, **options):
        callbacks = [
            BackupAndRestore(name, save_freq),
            LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            ReduceLROnPlateau(patience=2),
            EarlyStopping(patience=4, restore_best_weights=True),
            ModelCheckpoint("best.keras", save_best_only=True),
            CSVLogger(f"{name}/log.csv"),
        ]
        history = model.fit(callbacks, [3, 1, 2, 2, 1.5, 2, 0], **options)
        assert os.listdir(name) == ["log.csv"]
        return history.history, history.epoch, model.weight, (tmp_path / name / "log.csv").read_text()

    first, second = FakeModel(), FakeModel()
    with pytest.raises(KeyboardInterrupt):
        run("broken", first, interrupt_at=interrupt_at)
    assert run("broken", second) == run("whole", FakeModel())
    assert (first.saved + second.saved)[-1] == ("model", "best.keras", 1)


def test_a_checkpoint_younger_than_the_backup_is_not_replaced_by_a_worse_one():
    callbacks = [BackupAndRestore("backup", 3), ModelCheckpoint("m.keras", save_best_only=True)]
    with pytest.raises(KeyboardInterrupt):
        saves(callbacks, [3, 1, 1], interrupt_at=(2, 1))
    assert saves(callbacks, [3, 2, 2]) == []


def test_the_backup_can_be_kept():
    FakeModel().fit(BackupAndRestore("backup", delete_checkpoint=False), [1, 2])
    assert FakeModel().fit(BackupAndRestore("backup"), [7, 8, 9]).history == {"val_loss": [1, 2, 9]}


def test_names_hold_the_right_epoch_after_resuming_in_the_middle_of_one():
    def run(**options):
        callbacks = [BackupAndRestore("backup", 1), ModelCheckpoint("{epoch}-{batch}.keras", save_freq=2)]
        return saves(callbacks, [1] * 3, **options)

    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at=(1, 1))
    assert run() == ["2-2.keras", "3-2.keras"]


def test_a_backup_keeps_the_cooldown():
    def rates(**options):
        callbacks = [BackupAndRestore("backup"), ReduceLROnPlateau(factor=0.5, patience=1, cooldown=3)]
        return FakeModel().fit(callbacks, [1] * 6, **options).history["learning_rate"]

    with pytest.raises(KeyboardInterrupt):
        rates(interrupt_at=(2, 0))
    assert rates() == [1, 1, 0.5, 0.5, 0.5, 0.25]

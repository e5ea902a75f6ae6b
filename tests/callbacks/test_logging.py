import csv
import json
import os

import numpy as np
import pytest

from kerasish.callbacks import BackupAndRestore, CSVLogger, History, LambdaCallback
from tests.callbacks.fakes import FakeModel
from tests.saving.helpers import start_child


def test_csv_matches_that_of_keras(keras, tmp_path):
    logs = [{"loss": 1 / 3, "accuracy": -1e-9, "val_loss": 2.0}, {"loss": 0.25, "accuracy": 1.0}]
    FakeModel().fit(CSVLogger(tmp_path / "ours", ";"), logs)
    theirs = keras.callbacks.CSVLogger(tmp_path / "theirs", ";")
    theirs.on_train_begin()
    for epoch, row in enumerate(logs):
        theirs.on_epoch_end(epoch, row)
    theirs.on_train_end()
    theirs = (tmp_path / "theirs").read_bytes().replace(b"\r\r", b"\r")  # Keras doubles it on Windows.
    assert (tmp_path / "ours").read_bytes() == theirs


def test_csv_keeps_late_columns_and_is_whole_after_an_interrupt(tmp_path):
    path = tmp_path / "new/log.csv"
    with pytest.raises(KeyboardInterrupt):
        logs = [{"loss": 1}, {"loss": 2, "f1": np.array([0.5, 1])}, {"loss": 3}, {}]
        FakeModel().fit(CSVLogger(path), logs, interrupt_at=(3, 0))
    assert path.read_text() == 'epoch,loss,f1\n0,1,NA\n1,2,"[0.5, 1.0]"\n2,3,NA\n'


@pytest.mark.parametrize(
    "append, expected", [(True, "epoch,b,a\n0,1,NA\n0,2,3\n"), (False, "epoch,a,b\n0,3,2\n")]
)
def test_csv_in_a_second_fit(tmp_path, append, expected):
    logger = CSVLogger(tmp_path / "log", append=append)
    FakeModel().fit(logger, [{"b": 1}])
    FakeModel().fit(logger, [{"a": 3, "b": 2}])
    assert (tmp_path / "log").read_text() == expected


def test_csv_takes_the_rows_of_several_processes(tmp_path):
    def run(name):
        logs = [{"run": name, f"{name}{epoch // 10}": epoch} for epoch in range(40)]
        FakeModel().fit(CSVLogger(tmp_path / "log", append=True), logs)

    for child, pipe in [start_child(lambda name=name: run(name)) for name in "abc"]:
        with pipe:
            pipe.read()
        os.waitpid(child, 0)
    rows = list(csv.DictReader((tmp_path / "log").read_text().splitlines()))
    found = [{key: cell for key, cell in row.items() if cell != "NA"} for row in rows]
    assert sorted(found, key=lambda row: row["run"]) == [
        {"epoch": str(epoch), "run": name, f"{name}{epoch // 10}": str(epoch)}
        for name in "abc"
        for epoch in range(40)
    ]
    assert os.listdir(tmp_path) == ["log"]


@pytest.mark.parametrize("others", [0, 1, 4])
def test_csv_of_a_resumed_run_repeats_no_row_and_keeps_those_of_others(tmp_path, others):
    def run(*more):
        logs = [{"loss": epoch} for epoch in range(3)]
        FakeModel().fit([CSVLogger(path, append=True), BackupAndRestore(tmp_path), *more], logs)

    path = tmp_path / "log"
    with pytest.raises(ZeroDivisionError):  # After the second row, and before its backup.
        run(LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / (1 - epoch)))
    FakeModel().fit(CSVLogger(path, append=True), [{"loss": 9}] * others)
    run()
    theirs = [f"{epoch},9" for epoch in range(others)]
    assert path.read_text().split() == ["epoch,loss", "0,0", "1,1", *theirs, "2,2"]


def test_csv_ends_a_last_line_that_was_left_open(tmp_path):
    (tmp_path / "log").write_text("epoch,loss\n0,1")
    FakeModel().fit(CSVLogger(tmp_path / "log", append=True), [{"loss": 2}])
    assert (tmp_path / "log").read_text() == "epoch,loss\n0,1\n0,2\n"


def test_csv_text_is_never_a_formula(tmp_path):
    for _ in range(2):
        FakeModel().fit(CSVLogger(tmp_path / "log", append=True), [{"=1+1": -2, "note": "@SUM(A1)"}])
    assert (tmp_path / "log").read_text() == "epoch,'=1+1,note\n" + "0,-2,'@SUM(A1)\n" * 2


def test_csv_does_not_append_to_another_kind_of_file(tmp_path):
    (tmp_path / "log").write_text("epoch;loss\n0;1\n")
    with pytest.raises(ValueError, match="Check `separator`"):
        FakeModel().fit(CSVLogger(tmp_path / "log", append=True), [1])


def test_the_state_of_history_fits_in_json():
    history, twin = FakeModel().fit([], [{"loss": 0.1, "f1": np.float32([0.1, 1])}]), History()
    twin.set_state(json.loads(json.dumps(history.get_state())))
    np.testing.assert_equal(vars(twin), {name: vars(history)[name] for name in vars(twin)})
    assert twin.history["f1"][0].dtype == "float32"


def test_plot(tmp_path):
    odd = r"$\notmath$"
    logs = [{"loss": 3, odd: np.ones(2), "note": "text"}, {"loss": 2, odd: np.ones(2), "val_loss": 5}]
    figure = FakeModel().fit([], logs).plot(tmp_path / "history.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", odd]
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 3], [2, 2]], [[2, 5]]]
    assert len(figure.axes[1].lines) == 2
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="nothing to plot"):
        History().plot()

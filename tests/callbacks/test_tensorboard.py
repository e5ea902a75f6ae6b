import sys
import types

import pytest
import torch

from kerasish.callbacks import CallbackList, TensorBoard
from kerasish.core.variable import Variable
from tests.callbacks.fakes import FakeModel


@pytest.fixture(autouse=True)
def without_tensorflow(monkeypatch):
    """TensorBoard's own switch against importing TensorFlow, which takes seconds."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))


def read(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"histograms": 0}).Reload()
    scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return scalars | {
        tag: [(e.step, e.histogram_value.sum) for e in events.Histograms(tag)]
        for tag in events.Tags()["histograms"]
    }


def test_scalars_and_histograms(tmp_path):
    model = FakeModel()
    model.weights = [Variable([1.0, 2.0, torch.nan], name="kernel"), torch.ones(4)]
    model.state_dict = lambda keep_vars: {"foreign.weight": model.weights[1]}
    logs = [{"loss": 3, "f1": [0.5, 1], "note": "text"}, {"loss": 2, "val_loss": 4}, {"loss": 1}]
    model.fit(TensorBoard(tmp_path, histogram_freq=2, update_freq=4), logs)
    assert read(tmp_path / "validation") == {"epoch_loss": [(1, 4)]}
    assert read(tmp_path / "train") == {
        "epoch_loss": [(0, 3), (1, 2), (2, 1)],
        "epoch_f1/0": [(0, 0.5)],
        "epoch_f1/1": [(0, 1)],
        "epoch_learning_rate": [(0, 1), (1, 1), (2, 1)],
        "batch_loss": [(4, 0.25)],
        "kernel/histogram": [(0, 3), (2, 3)],
        "foreign.weight/histogram": [(0, 4), (2, 4)],
    }


def test_finished_epochs_survive_an_interrupt_and_the_callback_can_be_used_again(tmp_path):
    callback = TensorBoard(tmp_path)
    assert not callback.watches_batches("train")
    with pytest.raises(KeyboardInterrupt):
        FakeModel().fit(callback, [5, 6], interrupt_at=(1, 0))
    assert read(tmp_path / "validation") == {"epoch_loss": [(0, 5)]}
    FakeModel().fit(callback, [7])
    assert sorted(read(tmp_path / "validation")["epoch_loss"]) == [(0, 5), (0, 7)]


def test_evaluate(tmp_path):
    model = FakeModel()
    model.optimizer.iterations = torch.tensor(12)
    CallbackList(TensorBoard(tmp_path), model).on_test_end({"loss": 2})
    assert read(tmp_path / "validation") == {"evaluation_loss_vs_iterations": [(12, 2)]}

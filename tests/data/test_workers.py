"""A PyDataset's worker processes where they are spawned, as on Windows and macOS."""

import multiprocessing
import os
import sys

import numpy as np
import pytest

from kerasish.data.opening import open_source
from kerasish.utils import PyDataset


class Epochs(PyDataset):
    epoch = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.array([[self.epoch, index, os.getpid()]])

    def on_epoch_end(self):
        self.epoch += 1


class Counting(Epochs):
    def __getitem__(self, index):
        self.count.value += 1
        return super().__getitem__(index)


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def one_pass(source):
    source.start_pass(0)
    return [block.x[0].tolist() for block in iter(source.read, None)]


def test_spawned_workers_last_and_see_each_epoch(spawn, monkeypatch):
    source = open_source(dataset := Epochs(1, True))
    rows = one_pass(source) + one_pass(source)
    worker = rows[0][2]
    assert worker != os.getpid() and rows == [[epoch, i, worker] for epoch in range(2) for i in range(3)]
    # As a class of a notebook: this process has it, and the workers do not.
    monkeypatch.setattr(sys.modules[__name__], "Late", type("Late", (Epochs,), {}), raising=False)
    dataset.__class__ = sys.modules[__name__].Late
    with pytest.raises(TypeError, match="Late must be sent to new processes.*not in a notebook"):
        one_pass(source)
    source.close()
    assert not multiprocessing.active_children()


def test_a_dataset_that_cannot_be_pickled_is_explained(spawn):
    dataset = Epochs(1, True)
    dataset.augment = lambda x: x
    with pytest.raises(TypeError, match="Epochs must be sent to new processes.*lambda"):
        one_pass(open_source(dataset))


@pytest.mark.skipif(sys.platform == "linux", reason="It takes seconds, and Windows and macOS run it.")
def test_a_shared_value_reaches_the_workers(spawn):
    dataset = Counting(1, True)
    dataset.count = multiprocessing.Value("i")
    assert len(one_pass(open_source(dataset))) == dataset.count.value == 3

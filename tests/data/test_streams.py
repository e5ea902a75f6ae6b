import multiprocessing
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from kerasish.data import PyDataset, open_source
from tests.data.reading import joined, one_pass

X = np.arange(20.0).reshape(10, 2)
Y = np.arange(10, dtype="int32")
TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))


class Samples(torch.utils.data.Dataset):
    def __init__(self, make=lambda row: (X[row], int(Y[row]))):
        self.make = make

    def __len__(self):
        return 10

    def __getitem__(self, row):
        return self.make(row)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X.tolist(), Y, strict=True)


class Batches(PyDataset):
    def __init__(self):  # Without super().__init__().
        self.events = []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[4 * index :][:4], Y[4 * index :][:4]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


class Endless(PyDataset):
    num_batches = None

    def __getitem__(self, index):
        if index == 40:
            raise OSError("unreadable")
        return np.array([[index, np.random.rand()]])


STREAMS = {
    "map": Samples,
    "tensors": lambda: TENSORS,
    "subset": lambda: Subset(TENSORS, range(10)),
    "iterable": Stream,
    "loader": lambda: DataLoader(Samples(), 4),
    "iterable loader": lambda: DataLoader(
        Stream(), 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True))
    ),
    "list of batches": lambda: list(DataLoader(TENSORS, 4)),
    "generator": lambda: iter(Batches()),
    "py_dataset": Batches,
}


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("kind", STREAMS)
def test_streams_give_the_blocks_of_arrays(kind, batch_size):
    source = open_source(STREAMS[kind](), batch_size=batch_size, input_count=1, output_count=1)
    size = 4 if source.batch_size is None else batch_size or 32
    assert source.peek().x.equal(source.peek().x)
    for block, clean in zip(one_pass(source), one_pass(open_source(X, Y, batch_size=size)), strict=True):
        torch.testing.assert_close(block[:2], clean[:2], rtol=0, atol=0)
    assert source.read() is None
    assert source.steps in (None, -(-10 // size)) and source.rows in (None, 10)
    assert source.restartable == (kind != "generator")
    assert sum(block.rows for block in one_pass(source, skip=1)) == max(0, 10 - size) * source.restartable


@pytest.mark.parametrize("make", [Samples, Batches, lambda: DataLoader(TENSORS, 4, shuffle=True)])
def test_the_shuffle_depends_on_the_seed_alone(make):
    source = open_source(make(), shuffle=True, batch_size=4)
    state = torch.get_rng_state()
    source.peek()
    assert state.equal(torch.get_rng_state())
    blocks = one_pass(source, 7)
    torch.rand(3)
    assert joined(source, "y", seed=7, skip=1).equal(torch.cat([block.y for block in blocks[1:]]))
    orders = {tuple(joined(source, "y", seed=seed).tolist()) for seed in range(6)}
    assert len(orders) > 1 and all(sorted(order) == list(range(10)) for order in orders)


def test_a_generator_goes_on_and_does_not_repeat_its_draws():
    source = open_source(torch.rand(1) for _ in range(4))
    first = source.peek().x
    source.start_pass()
    assert source.read().x.equal(first)
    rest = joined(source).tolist()
    assert len({first.item(), *rest}) == 4
    with pytest.raises(ValueError, match="only once"):
        source.peek()


def test_peeking_loses_nothing_from_a_wrapped_generator():
    class Wrapped(IterableDataset):
        rows = iter(X)

        def __iter__(self):
            yield from self.rows

    source = open_source(DataLoader(Wrapped(), 3))
    source.peek()
    assert joined(source).tolist() == X.tolist()


def test_structured_samples_are_collated():
    def make(row):
        return {"pair": X[row], "word": f"w{row}"}, (row, X[row]), 0.5

    block = open_source(Samples(make), batch_size=2).read()
    assert block.x["pair"].tolist() == X[:2].tolist() and block.x["word"].tolist() == ["w0", "w1"]
    assert block.y[0].tolist() == [0, 1] and block.sample_weight.tolist() == [0.5, 0.5]
    assert open_source(Samples(lambda row: [row, 1.0])).read().x.shape == (10, 2)
    assert open_source(Samples(lambda row: ([X[row]], 0)), input_count=1).read().x.shape == (10, 2)
    assert open_source(DataLoader(["a", "b"], 2)).read().x.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="pad_sequences"):
        open_source(Samples(torch.ones)).read()


def test_frames_in_a_stream_follow_the_first():
    frame = pd.DataFrame({"a": [1], "b": [2]})
    assert joined(open_source(iter([frame, frame[["b", "a"]]]))).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("kind", ["loader", "generator", "py_dataset"])
@pytest.mark.parametrize("batch_size", [3, 32])
def test_a_contradicting_batch_size_is_refused(kind, batch_size):
    with pytest.raises(ValueError, match="own batches, of 4 rows"):
        one_pass(open_source(STREAMS[kind](), batch_size=batch_size))


def test_misuse():
    with pytest.raises(ValueError, match="`y` cannot be given"):
        open_source(Batches(), Y)
    with pytest.raises(TypeError, match="Call it"):
        open_source(lambda: iter(X))
    with pytest.raises(NotImplementedError, match="__len__"):
        open_source(PyDataset()).start_pass()


def test_epoch_hooks_run_once_a_pass():
    dataset = Batches()
    source = open_source(dataset)
    source.peek()
    one_pass(source)
    for _ in range(2):
        source.start_pass()
        source.read()
    source.close()
    source.close()
    assert dataset.events == ["begin", "end"] * 3


@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_workers_keep_the_order_report_errors_and_stop(use_multiprocessing):
    threads = threading.active_count()
    source = open_source(Endless(2, use_multiprocessing, 3), shuffle=True)
    source.start_pass(0, skip=2)
    rows = torch.cat([source.read().x for _ in range(8)])
    assert source.steps is None and rows[:, 0].tolist() == list(range(2, 10))
    assert len(rows[:, 1].unique()) == 8
    source.close()
    assert threading.active_count() <= threads and not multiprocessing.active_children()
    with pytest.raises(OSError, match="unreadable"):
        one_pass(source, skip=38)

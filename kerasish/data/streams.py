"""Sources for data that arrives bit by bit: datasets, loaders and generators."""

import abc
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from kerasish.core import threads
from kerasish.core.rollback import Rollback
from kerasish.core.tree import Tree
from kerasish.data.block import Block, unpack_x_y_sample_weight
from kerasish.data.convert import holds_arrays, stack_rows
from kerasish.data.labels import ClassWeights
from kerasish.data.py_dataset import PyDataset, RowDataset
from kerasish.data.samples import Expected, Samples
from kerasish.data.source import BatchSource, pass_seed, shuffled_order
from kerasish.data.workers import Workers

_END = object()
# Two threads that seed torch's generator for a while would each put back the other's seed.
_seeding = threads.Lock()


def _random_state_kept(*generators: torch.Generator) -> Rollback:
    """Undo the draws that are made for batches which are then thrown away."""
    rollback = Rollback()
    rollback.keep_generators(generators)
    rollback.keep_draws(torch.device("cpu"), of_python=True)
    return rollback


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _has_parts(item: Sequence[Tree]) -> bool:
    """Tell a group such as (label, vector) from a row of bare numbers or strings."""
    return any(holds_arrays([part]) for part in item[:8])


def _unpack(item: Tree) -> tuple[Tree, Tree, Tree]:
    """Split a batch or a sample into its parts. A list of bare numbers or strings is all x."""
    if isinstance(item, list) and not (_has_parts(item) or (item and isinstance(item[0], tuple))):
        return item, None, None
    return unpack_x_y_sample_weight(item)


def _collate(samples: Sequence[Tree], name: str, count: int | None) -> Tree:
    """Stack samples that are arranged alike into one batch."""
    first = samples[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: _collate([sample[key] for sample in samples], f"{name}[{key!r}]", 1) for key in first}
    if isinstance(first, (list, tuple)) and (
        len(first) == count != 1 or (_has_parts(first) and (count != 1 or len(first) == 1))
    ):
        parts = enumerate(zip(*samples, strict=True))
        return [_collate(part, f"{name}[{place}]", None) for place, part in parts]
    return stack_rows(samples, name)


class StreamSource(BatchSource):
    """Turns the batches of a stream into blocks, one at a time."""

    _claimed_size: int | None = None
    _short_batches = 0

    def __init__(self, data: Any, shuffle: bool, expected: Expected, weights: ClassWeights | None) -> None:
        self.data = data
        self.shuffle = shuffle
        self._expected = expected
        self.class_weights = weights

    @abc.abstractmethod
    def _start(self, seed: int | None, skip: int) -> None: ...

    @abc.abstractmethod
    def _next_batch(self) -> Tree:
        """Return the next batch as the stream gives it, or `_END`."""

    @abc.abstractmethod
    def _first_batch(self) -> Tree:
        """Return the first batch or `_END`, such that it is still to be read."""

    def start_pass(self, seed: int | None = None, skip: int = 0) -> None:
        self._short_batches = 0
        self._start(seed, skip)

    def read(self, max_batches: int = 1) -> Block | None:
        batch = self._next_batch()
        if batch is _END:
            return None
        block = self._block(batch)
        if self._claimed_size is not None and block.rows != self._claimed_size:
            self._short_batches += 1
            if self._short_batches > 1 or block.rows > self._claimed_size:
                raise self._contradiction(block.rows)
        return block

    def peek(self) -> Block:
        batch = self._first_batch()
        if batch is _END:
            hint = "" if self.restartable else " A generator can be used only once: make a new one."
            raise ValueError(f"There is no data: the {type(self.data).__name__} gave no batch.{hint}")
        return self._block(batch)

    def require_batch_size(self, batch_size: int) -> None:
        """Refuse, now or when it shows, a `batch_size` that the stream's own batches contradict."""
        self._claimed_size = batch_size
        rows = self.peek().rows
        if rows > batch_size or (rows < batch_size and (self.steps or 0) > 1):
            raise self._contradiction(rows)

    def _contradiction(self, rows: int) -> ValueError:
        return ValueError(
            f"`batch_size` is {self._claimed_size}, but the {type(self.data).__name__} makes its own "
            f"batches, of {rows} rows. Set the size there, and leave `batch_size` out here."
        )

    def _block(self, batch: Tree) -> Block:
        samples = Samples(*_unpack(batch), self._expected)
        if self.columns is None and samples.columns is not None:
            self.columns = samples.columns  # Later batches are matched against the first.
            self._expected = self._expected._replace(columns=samples.columns)
        return self._weighted(samples.block(slice(0, samples.rows)))

    def _batch_of(self, samples: Sequence[Tree]) -> Tree:
        if not samples:
            return _END
        x, y, weights = zip(*map(_unpack, samples), strict=True)
        inputs, outputs = self._expected.input_count, self._expected.output_count
        return (
            _collate(x, "x", inputs),
            _collate(y, "y", outputs),
            _collate(weights, "sample_weight", outputs),
        )


class IterableSource(StreamSource):
    """Any iterable of batches or, once `batch_size` is set, of single samples.

    Nothing says that iterating twice gives the same items, so what `peek` takes is kept for the next read.
    """

    def __init__(self, data: Any, shuffle: bool, expected: Expected, weights: ClassWeights | None) -> None:
        super().__init__(data, shuffle, expected, weights)
        self.restartable = not isinstance(data, Iterator)
        self.rows = _length(data) if isinstance(data, IterableDataset) else None
        self._iterator: Iterator[Tree] | None = None
        self._held: list[Tree] = []
        self._at_beginning = True

    @property
    def steps(self) -> int | None:
        if self.batch_size is not None or isinstance(self.data, DataLoader):
            return super().steps  # A loader's length is only an estimate when its dataset is iterable.
        return _length(self.data)

    def _hold(self) -> list[Tree]:
        """Have the items of the next batch ready, and return them."""
        if self._iterator is None:
            self._iterator = iter(self.data)
        count = self.batch_size or 1
        while len(self._held) < count and (item := next(self._iterator, _END)) is not _END:
            self._held.append(item)
        return self._held[:count]

    def _start(self, seed: int | None, skip: int) -> None:
        if not self._at_beginning and (self.restartable or not self._held):
            self._iterator, self._held, self._at_beginning = None, [], True
        if skip:
            with _random_state_kept():
                for _ in range(skip):
                    self._use_up()

    def _use_up(self) -> list[Tree]:
        items = self._hold()
        del self._held[: len(items)]
        self._at_beginning = False
        return items

    def _as_batch(self, items: list[Tree]) -> Tree:
        return items[0] if items and self.batch_size is None else self._batch_of(items)

    def _next_batch(self) -> Tree:
        return self._as_batch(self._use_up())

    def _first_batch(self) -> Tree:
        return self._as_batch(self._hold())

    def close(self) -> None:
        if self.restartable:  # Dropping a loader's iterator stops its workers.
            self._iterator, self._held, self._at_beginning = None, [], True


class LoaderSource(IterableSource):
    """A DataLoader over a dataset with random access, which can be started any number of times."""

    @property
    def steps(self) -> int | None:
        return _length(self.data)

    def _own_generators(self) -> dict[str, torch.Generator]:
        loader = self.data
        batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        owners = (loader, loader.sampler, getattr(batches, "sampler", None))
        found = enumerate(getattr(owner, "generator", None) for owner in owners)
        return {f"data_{i}_{g.initial_seed()}": g for i, g in found if isinstance(g, torch.Generator)}

    def _start(self, seed: int | None, skip: int) -> None:
        self.close()
        if seed is None:
            super()._start(seed, skip)
            return
        # A loader takes its order and its workers' seeds from torch's generator as it makes its first batch.
        with _seeding, threads.drawing(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(pass_seed(seed))
            if not skip:
                self._hold()
            super()._start(seed, skip)

    def _first_batch(self) -> Tree:
        if self._iterator is not None and self.data.persistent_workers:
            return super()._first_batch()  # A second iterator would reset the one that is running.
        with _random_state_kept(*self._own_generators().values()):
            return next(iter(self.data), _END)


class MapSource(StreamSource):
    """A torch Dataset with random access to single samples."""

    rows: int
    batch_size: int
    _position = 0

    def __init__(self, data: Any, shuffle: bool, expected: Expected, weights: ClassWeights | None) -> None:
        super().__init__(data, shuffle, expected, weights)
        self.rows = len(data)
        self._order = np.arange(self.rows)

    def _start(self, seed: int | None, skip: int) -> None:
        self._position = skip * self.batch_size
        if self.shuffle:
            self._order = shuffled_order(self.rows, seed)

    def _fetch(self, indices: list[int]) -> Tree:
        together = getattr(self.data, "__getitems__", None)
        return self._batch_of(together(indices) if together and indices else [self.data[i] for i in indices])

    def _next_batch(self) -> Tree:
        start = self._position
        self._position += self.batch_size
        return self._fetch(self._order[start : self._position].tolist())

    def _first_batch(self) -> Tree:
        with _random_state_kept():
            return self._fetch(list(range(min(self.batch_size, self.rows))))


class PyDatasetSource(StreamSource):
    """A PyDataset, whose `on_epoch_begin` and `on_epoch_end` run once around each pass."""

    data: PyDataset
    _batches: Generator[Tree, None, None] | None = None
    _begun = False
    _finished = False

    def __init__(self, data: Any, shuffle: bool, expected: Expected, weights: ClassWeights | None) -> None:
        super().__init__(data, shuffle, expected, weights)
        self.rows = len(data.order) if isinstance(data, RowDataset) else None
        self._workers = Workers()

    @property
    def steps(self) -> int | None:
        count = self.data.num_batches
        return None if count is None else int(count)

    def _begin(self) -> None:
        if not self._begun:
            self.data.on_epoch_begin()
            self._begun = True

    def _start(self, seed: int | None, skip: int) -> None:
        if self._batches is not None:
            self._end_pass()
        self._begin()
        dataset, count = self.data, self.steps
        indices: Iterable[int] = itertools.count(skip) if count is None else range(skip, count)
        if self.shuffle and isinstance(dataset, RowDataset):
            dataset = dataset.reshuffled(seed)
        elif self.shuffle and count is not None:
            indices = shuffled_order(count, seed)[skip:].tolist()
        self._batches, self._finished = self._workers.fetch(dataset, indices, seed), False

    def _next_batch(self) -> Tree:
        if self._batches is None and not self._finished:
            self._start(None, 0)
        batch = next(self._batches or iter(()), _END)
        if batch is _END:
            self._end_pass()
        return batch

    def _first_batch(self) -> Tree:
        self._begin()  # A dataset may need that before it can make a batch.
        with _random_state_kept():
            return _END if self.steps == 0 else self.data[0]

    def close(self) -> None:
        with contextlib.closing(self._workers):
            self._end_pass()

    def _end_pass(self) -> None:
        if self._batches is not None:
            self._batches.close()
        begun, self._batches, self._begun, self._finished = self._begun, None, False, True
        if begun:
            self.data.on_epoch_end()

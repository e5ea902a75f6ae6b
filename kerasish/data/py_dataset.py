"""Datasets that hand out a batch for an index."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np

from kerasish.core import arguments
from kerasish.core.tree import Tree, map_structure
from kerasish.data.source import shuffled_order

_INSTEAD = {
    "map": "put the function in the model, as a layer such as Rescaling or Lambda.",
    "take": "use dataset[0] for a batch, or itertools.islice(dataset, count).",
    "batch": "pass `batch_size` when you make it.",
    **dict.fromkeys(("cache", "prefetch", "repeat"), "leave the call out."),
}


class PyDataset:
    """A dataset whose `__getitem__(index)` returns a whole batch: x, (x, y) or (x, y, sample_weight).

    Subclasses also define `__len__` or `num_batches`. `fit` shuffles the order of the batches.

    Args:
        workers: With more than one, batches are fetched ahead of time in that many threads or processes.
        use_multiprocessing: Whether the workers are processes. They get a fresh copy of the dataset in
            each epoch, and other random numbers for each batch.
        max_queue_size: How many batches may be fetched ahead.
    """

    # Defaults for subclasses that do not call this constructor.
    workers = 1
    use_multiprocessing = False
    max_queue_size = 10

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        self.workers = arguments.integer("workers", workers, minimum=0)
        self.use_multiprocessing = use_multiprocessing
        self.max_queue_size = arguments.integer("max_queue_size", max_queue_size)

    def __getitem__(self, index: int) -> Tree:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(index) to return a batch.")

    def __iter__(self) -> Iterator[Tree]:
        count = self.num_batches
        return (self[index] for index in (itertools.count() if count is None else range(count)))

    @property
    def num_batches(self) -> int | None:
        """The number of batches in an epoch, or None if there is no end to them."""
        if isinstance(self, Sized):
            return len(self)
        raise NotImplementedError(
            f"{type(self).__name__} must define __len__, or a `num_batches` property (None for no end)."
        )

    @property
    def shuffles_rows(self) -> bool:
        """Internal. Whether its rows come in a random order even outside training."""
        return False

    def in_order(self) -> Self:
        """Internal. Return the dataset with its rows in the order of its files or arrays, as far as that is known."""
        return self

    @staticmethod
    def rows_of_batch(order: np.ndarray, index: int, batch_size: int) -> np.ndarray:
        """Internal. Return the part of `order` that makes up one batch."""
        count = -(-len(order) // batch_size)
        if not -count <= index < count:
            raise IndexError(f"There is no item {index} in a dataset of {count}.")
        return order[index % count * batch_size :][:batch_size]

    def on_epoch_begin(self) -> None:
        """Called before each pass over the dataset."""

    def on_epoch_end(self) -> None:
        """Called after each pass over the dataset."""


class RowDataset(PyDataset):
    """Batches of rows that are loaded on demand. With `batch_size=None` the items are single rows.

    Indexing, iteration, `evaluate` and `predict` all see one order, so that predictions line up with the
    labels. Only `fit` draws a new order for each epoch, and only if `shuffle` is set.
    """

    def __init__(self, order: np.ndarray, batch_size: int | None, shuffle: bool, workers: int = 1) -> None:
        super().__init__(workers, max_queue_size=workers)
        self.order = order
        self.batch_size = None if batch_size is None else arguments.integer("batch_size", batch_size)
        self.shuffle = shuffle

    def load(self, rows: np.ndarray) -> Tree:
        """Return the batch of these rows."""
        raise NotImplementedError

    def __len__(self) -> int:
        return -(-len(self.order) // (self.batch_size or 1))

    def __getitem__(self, index: int) -> Tree:
        batch = self.load(self.rows_of_batch(self.order, index, self.batch_size or 1))
        return batch if self.batch_size else map_structure(lambda part: part[0], batch)

    def reshuffled(self, seed: int | None) -> Self:
        """Return the dataset for one epoch of training."""
        twin = copy.copy(self)
        if self.shuffle:
            twin.order = self._unshuffled()[shuffled_order(len(self.order), seed)]
        return twin

    def in_order(self) -> Self:
        twin = copy.copy(self)
        if self.shuffle:
            twin.order, twin.shuffle = self._unshuffled(), False
        return twin

    def _unshuffled(self) -> np.ndarray:
        """The rows in an order that a resumed run has too, whatever its first shuffle drew."""
        return np.sort(self.order)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = (
                f" This is a PyDataset, not a tf.data dataset: {_INSTEAD[name]}" if name in _INSTEAD else ""
            )
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{hint}")

"""The source for data that is at hand."""

import copy
import functools
import math
from collections.abc import Iterator

import numpy as np

from kerasish.core import arguments
from kerasish.data.block import Block, named_leaves
from kerasish.data.labels import ClassWeights, looks_one_hot, require_every_class_trained
from kerasish.data.samples import Samples
from kerasish.data.source import BatchSource, shuffled_order

BLOCK_BYTES = 1 << 22  # Small enough to be still in a cache when the step reads it.


class ArraySource(BatchSource):
    """A range of rows of some arrays, read as views when in order and gathered when shuffled."""

    rows: int
    batch_size: int
    at_hand = True
    _first = 0
    _position = 0
    _order: np.ndarray | None = None

    def __init__(
        self, samples: Samples, batch_size: int, shuffle: bool, class_weights: ClassWeights | None
    ) -> None:
        self.rows = samples.rows
        self.batch_size = batch_size
        self.columns = samples.columns
        self._samples = samples
        self.shuffle = shuffle
        self.class_weights = class_weights
        if class_weights is not None:
            # Decided on all rows, since a few rows of labels for each time step can look one-hot.
            class_weights.one_hot = all(
                map(looks_one_hot, map(class_weights.targets, self._visible_targets()))
            )

    @functools.cached_property
    def _block_rows(self) -> int:
        return BLOCK_BYTES // max(1, sum(table.row_bytes for table in self._samples.tables))

    def start_pass(self, seed: int | None = None, skip: int = 0) -> None:
        self._position = skip * self.batch_size
        if self.shuffle:
            self._order = shuffled_order(self.rows, seed)
            for table in self._samples.tables:
                table.prepare_to_gather(self._samples.float_dtype)

    def read(self, max_batches: int = 1) -> Block | None:
        start, size = self._position, self.batch_size
        left = self.rows - start
        if left <= 0:
            return None
        batches = 1
        if max_batches > 1 and left >= 2 * size:
            batches = max(1, min(max_batches, left // size, self._block_rows // size))
        stop = self._position = start + (left if left < size else batches * size)
        first, order = self._first, self._order  # Only a source that starts at row 0 shuffles.
        rows = slice(first + start, first + stop) if order is None else order[start:stop]
        return self._weighted(self._samples.block(rows, batches))

    def peek(self) -> Block:
        rows = slice(self._first, self._first + min(self.batch_size, self.rows))
        return self._weighted(self._samples.block(rows))

    def scan(self, targets_only: bool = False) -> Iterator[tuple[int, Block]]:
        return self._scan(self._first, self._first + self.rows, targets_only)

    def _scan(self, start: int, stop: int, targets_only: bool) -> Iterator[tuple[int, Block]]:
        samples = self._samples
        tables = [table for table in samples.tables if not (targets_only and table.name[0] == "x")]
        for rows in samples.pieces(start, stop, tables):
            yield rows.start, samples.block(rows, 1, targets_only)

    def _visible_targets(self) -> Iterator[Block]:
        # The rows from before any split: a rare class may have fallen on the other side.
        return (block for _, block in self._scan(0, self._samples.rows, targets_only=True))

    def split(self, fraction: float, classification: bool = False) -> tuple[BatchSource, BatchSource]:
        fraction = arguments.number("validation_split", fraction, 0, 1, "()")
        cut = math.floor(self.rows * (1 - fraction))
        if not 0 < cut < self.rows:
            raise ValueError(
                f"`validation_split`={fraction:g} of {self.rows} rows leaves {cut} for training and "
                f"{self.rows - cut} for validation. Each needs at least one."
            )
        samples, first = self._samples, self._first
        for name, table in named_leaves(samples.y if classification else None, "y"):
            pieces = samples.pieces(first, first + self.rows, [table])
            require_every_class_trained((table.take(rows, samples.float_dtype) for rows in pieces), name, cut)
        training = copy.copy(self)
        training.rows, training._position, training._order = cut, 0, None
        validation = ArraySource(samples, self.batch_size, shuffle=False, class_weights=None)
        validation._first, validation.rows = first + cut, self.rows - cut
        return training, validation

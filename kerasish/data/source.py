"""The one interface through which the loop reads data."""

import abc
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Generator, Tensor

from kerasish.data.block import Block, named_leaves
from kerasish.data.frames import Columns
from kerasish.data.labels import ClassWeights

DEFAULT_BATCH_SIZE = 32


def pass_seed(seed: int | None) -> int:
    """Return a seed that NumPy and torch accept. None draws one from NumPy's global generator."""
    return int(np.random.randint(2**31)) if seed is None else seed % 2**64


def shuffled_order(count: int, seed: int | None) -> np.ndarray:
    """Return the permutation of `range(count)` that belongs to a seed."""
    return np.random.default_rng(pass_seed(seed)).permutation(count)


class BatchSource(abc.ABC):
    """Batches of data, read pass by pass.

    Attributes:
        rows: The rows in a pass, or None if unknown.
        batch_size: None if the data comes in batches already. Otherwise it may be assigned between reads.
        columns: The column names of the frames among the data, or None. A stream knows them once it has
            been peeked at or read.
        at_hand: Whether the data is arrays, which can be scanned and split.
        restartable: Whether `start_pass` goes back to the beginning.
        data: The dataset, loader or generator behind a stream.
    """

    rows: int | None = None
    batch_size: int | None = None
    columns: Columns | None = None
    at_hand = False
    restartable = True
    shuffle: bool | None = None
    data: Any = None
    class_weights: ClassWeights | None = None

    @property
    def steps(self) -> int | None:
        """The batches in a pass, or None if unknown."""
        return None if self.rows is None or self.batch_size is None else -(-self.rows // self.batch_size)

    @abc.abstractmethod
    def start_pass(self, seed: int | None = None, skip: int = 0) -> None:
        """Begin a pass whose order depends on `seed` alone, leaving out its first `skip` batches."""

    @abc.abstractmethod
    def read(self, max_batches: int = 1) -> Block | None:
        """Return up to `max_batches` batches of equal size, or None at the end of the pass."""

    @abc.abstractmethod
    def peek(self) -> Block:
        """Return the first batch, without using it up."""

    def close(self) -> None:  # noqa: B027
        """End the pass and stop any workers."""

    def _own_generators(self) -> dict[str, Generator]:
        return {}

    def random_state(self) -> dict[str, Tensor]:
        """Return the state of the user's generators that decide the order in place of a pass's seed."""
        return {key: generator.get_state() for key, generator in self._own_generators().items()}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `random_state` returned. A generator with another seed is left alone."""
        for key, generator in self._own_generators().items():
            if key in state:
                generator.set_state(state[key].cpu())

    def scan(self, targets_only: bool = False) -> Iterator[tuple[int, Block]]:
        """Yield all data in order, in large pieces, each with its first row's number in the user's arrays.

        Class weights are not applied. With `targets_only`, x is None.
        """
        raise TypeError("Only data that is at hand can be scanned.")

    def split(self, fraction: float, classification: bool = False) -> tuple["BatchSource", "BatchSource"]:
        """Return sources for training and for validation, which gets the last `fraction` of the rows.

        With `classification`, rows that are so sorted that a class would never be trained are refused.
        """
        raise ValueError(
            "`validation_split` needs arrays, tensors or frames, but x is a dataset or a generator. "
            "Pass `validation_data` instead."
        )

    def check_class_weight(self, class_count: int, one_batch: bool = False, classifies: bool = True) -> None:
        """Refuse class weights that do not fit the labels, or a model with `class_count` outputs.

        `one_batch` says that this data is a small part of the whole, and may well lack a class.
        """
        if self.class_weights is not None:
            is_complete = self.at_hand and not one_batch
            self.class_weights.check(class_count, self._visible_targets, is_complete, classifies)

    def _weighted(self, block: Block) -> Block:
        return block if self.class_weights is None else self.class_weights.apply(block)

    def _visible_targets(self) -> Iterator[Block]:
        yield self.peek()

    def find_non_finite(self, block: Block, part: str, first_row: int = 0) -> str | None:
        """Say where the first NaN or infinity in the block's "x" or "y" is, or return None."""
        tree = getattr(block, part)
        for name, leaf in ((part, tree),) if isinstance(tree, Tensor) else named_leaves(tree, part):
            is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
            if not is_float or math.isfinite(leaf.sum().item()):
                continue
            faulty = ~leaf.isfinite()
            if not faulty.any():  # Only the sum overflowed.
                continue
            row, *cell = map(int, np.unravel_index(int(faulty.flatten().byte().argmax()), leaf.shape))
            value = leaf[(row, *cell)].item()
            what = "NaN" if math.isnan(value) else "infinity" if value > 0 else "-infinity"
            where = f"{what} in {name} at row {first_row + row}"
            if len(cell) == 1:
                names = (self.columns or {}).get(name)
                return f"{where}, column {names[cell[0]] if names else cell[0]!r}"
            return f"{where}, index {tuple(cell)}" if cell else where
        return None

"""Padding, windows over a series, and skip-grams."""

import copy
import random
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from kerasish.core import arguments
from kerasish.core.tensors import to_numpy
from kerasish.data import PyDataset
from kerasish.data import pad_sequences as pad_sequences


class TimeseriesGenerator(PyDataset):
    """Batches of `(data[i - length : i : sampling_rate], targets[i])`, for every `stride`-th i.

    The steps from `start_index` to `end_index`, both included, are used. `reverse` turns each window round.
    With `shuffle`, each epoch has every window once, in a new order. Other keywords go to `PyDataset`.

    >>> TimeseriesGenerator([1, 2, 3, 4], [10, 20, 30, 40], length=2)[0]
    (array([[1, 2],
           [2, 3]]), array([30, 40]))
    """

    def __init__(
        self,
        data: npt.ArrayLike,
        targets: npt.ArrayLike,
        length: int,
        sampling_rate: int = 1,
        stride: int = 1,
        start_index: int = 0,
        end_index: int | None = None,
        shuffle: bool = False,
        reverse: bool = False,
        batch_size: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data, self.targets = to_numpy(data), to_numpy(targets)
        if len(self.data) != len(self.targets):
            raise ValueError(f"`data` has {len(self.data)} steps, but `targets` has {len(self.targets)}.")
        self.length = arguments.integer("length", length)
        self.sampling_rate = arguments.integer("sampling_rate", sampling_rate)
        self.stride = arguments.integer("stride", stride)
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.start_index = arguments.integer("start_index", start_index, minimum=0) + self.length
        last = len(self.data) - 1
        self.end_index = last if end_index is None else arguments.integer("end_index", end_index, minimum=0)
        if not self.start_index <= self.end_index <= last:
            raise ValueError(
                f"`end_index` must lie between the first target, `start_index` + `length` = "
                f"{self.start_index}, and the last step, {last}, but is {self.end_index}."
            )
        self.shuffle, self.reverse = shuffle, reverse
        self._ends = np.arange(self.start_index, self.end_index + 1, self.stride)
        self.on_epoch_end()

    @property
    def shuffles_rows(self) -> bool:
        return self.shuffle or bool((np.diff(self._ends) < 0).any())

    def in_order(self) -> Self:
        twin = copy.copy(self)
        twin.shuffle, twin._ends = False, np.sort(self._ends)
        return twin if self.shuffles_rows else self

    def on_epoch_end(self) -> None:
        if self.shuffle:
            self._ends = np.random.permutation(self._ends)

    def __len__(self) -> int:
        return -(-len(self._ends) // self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        ends = self.rows_of_batch(self._ends, index, self.batch_size)
        offsets = np.arange(-self.length, 0, self.sampling_rate)
        return self.data[ends[:, None] + (offsets[::-1] if self.reverse else offsets)], self.targets[ends]


def make_sampling_table(size: int, sampling_factor: float = 1e-5) -> np.ndarray:
    """Return the chance of keeping the word of each rank: min(1, sqrt(sampling_factor / frequency)).

    Frequencies follow Zipf's law: 1 / (rank (log rank + 0.577) + 1/2 - 1 / (12 rank)).
    """
    rank = np.arange(arguments.integer("size", size)).clip(1)
    return np.sqrt(sampling_factor * (rank * (np.log(rank) + 0.577) + 0.5 - 1 / (12 * rank))).clip(max=1)


def skipgrams(
    sequence: Sequence[int],
    vocabulary_size: int,
    window_size: int = 4,
    negative_samples: float = 1.0,
    shuffle: bool = True,
    categorical: bool = False,
    sampling_table: Sequence[float] | None = None,
    seed: int | None = None,
) -> tuple[list[list[int]], list[Any]]:
    """Return pairs of words and their labels: 1 for neighbours, 0 for a word beside a random one.

    Word 0 is skipped, and any other with the chance 1 - `sampling_table[word]`. There are `negative_samples`
    random pairs to each true one. `categorical` makes the labels one-hot.
    """
    chance = random.Random(random.getrandbits(64) if seed is None else seed)
    pairs = [
        [word, sequence[other]]
        for place, word in enumerate(sequence)
        if word and (sampling_table is None or chance.random() <= sampling_table[word])
        for other in range(max(0, place - window_size), min(len(sequence), place + window_size + 1))
        if other != place and sequence[other]
    ]
    words = chance.sample([word for word, _ in pairs], len(pairs))
    labelled = [(pair, 1) for pair in pairs] + [
        ([words[turn % len(words)], chance.randrange(1, vocabulary_size)], 0)
        for turn in range(int(len(pairs) * negative_samples))
    ]
    if shuffle:
        chance.shuffle(labelled)
    return [pair for pair, _ in labelled], [[1 - y, y] if categorical else y for _, y in labelled]

"""What the datasets of files and the flows share: classes that have names, and subsets."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np


class Listed:
    """A dataset that can tell which samples it holds, and what its labels stand for.

    Attributes:
        subset: "training" or "validation" for one side of a `validation_split`, otherwise None.
        infers_classes: Whether the classes were numbered by what was found, not by a list of the user's.
    """

    subset: str | None = None
    infers_classes = False

    def sample_keys(self) -> set[Any]:
        """Internal. Return what identifies each sample, also in another dataset over the same data."""
        raise NotImplementedError

    def named_classes(self) -> list[str] | None:
        """Internal. Return the name behind each label, or None unless the labels were made from names."""
        return None

    def used_labels(self) -> set[int]:
        """Internal. Return the labels that some sample has."""
        raise NotImplementedError

    def relabelled(self, names: list[str], numbers: np.ndarray) -> Self:
        """Internal. Return a copy with the classes `names`, in which label i has become `numbers[i]`."""
        raise NotImplementedError


def held_out(labels: Sequence[Any] | np.ndarray | None, count: int, fraction: float) -> np.ndarray:
    """Return a mask of the first `fraction` of the rows, or of each class's if they are sorted by class."""
    first = np.arange(count) < int(count * fraction)
    if labels is None:
        return first
    _, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    taken = np.bincount(numbers[first], minlength=len(counts))
    # How likely a random order is to put all of a class on the one side where it is.
    chances = np.select([taken == counts, taken == 0], [fraction**counts, (1 - fraction) ** counts], 1)
    is_grouped = np.count_nonzero(np.diff(numbers)) + 1 == len(counts) <= count / 2
    if not (is_grouped or (chances * len(counts) < 0.01).any()):
        return first
    ends = counts.cumsum()
    shares = np.diff((ends * fraction).astype(int), prepend=0)
    ranks = numbers.argsort(kind="stable").argsort() - (ends - counts)[numbers]
    return ranks < np.minimum(shares, counts - 1)[numbers]  # Every class keeps a row for training.

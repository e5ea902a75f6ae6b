"""Targets as class labels: class weights, and the check that a split trains every class."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.settings import FollowsVariables
from kerasish.core.tree import map_structure
from kerasish.data.block import Block, named_leaves


def looks_one_hot(y: Tensor) -> bool:
    """Tell whether the last axis holds one-hot or soft labels. Rows of zeros count as padding."""
    if y.ndim < 2 or y.shape[-1] < 2:
        return False
    totals = y.sum(-1, dtype=torch.float32)
    return not ((y < 0).any() or (((totals - 1).abs() > 0.02) & (totals > 0)).any())


def class_labels(y: Tensor, one_hot: bool) -> Tensor:
    """Return the label of each row or time step as a float. One-hot padding has NaN."""
    if one_hot:
        largest, labels = y.max(-1)
        return labels.float().where(largest > 0, torch.nan)
    return (y.squeeze(-1) if y.ndim > 1 else y).float()


class ClassWeights(FollowsVariables):
    """Turns the targets of each block into sample weights."""

    def __init__(self, class_weight: Mapping[Any, float], float_dtype: torch.dtype) -> None:
        if not hasattr(class_weight, "items"):
            raise TypeError(
                f"`class_weight` must be a dict from class number to weight, but got "
                f"{type(class_weight).__name__}. For weights in class order, pass dict(enumerate(weights))."
            )
        weights: dict[float, float] = {}
        for key, weight in class_weight.items():
            value = key.item() if hasattr(key, "item") else key
            if not isinstance(value, numbers.Real):
                raise ValueError(
                    f"The keys of `class_weight` must be class numbers such as 0 and 1, but {key!r} is a "
                    f"{type(key).__name__}, which matches no label. Use integer keys."
                )
            label = float(value)
            weight = arguments.number(f"class_weight[{key!r}]", weight, low=0)
            weights[int(label) if label.is_integer() else label] = weight
        self.keys = sorted(weights)
        # The last entry is where the search for a label above every key ends.
        self._keys = torch.tensor([*self.keys, torch.inf], dtype=torch.float32)
        self.values, self._float_dtype = [weights[key] for key in self.keys], float_dtype
        self.one_hot: bool | None = None

    @staticmethod
    def targets(block: Block) -> Tensor:
        """Return the one array of targets that class weights refer to."""
        leaves = [leaf for _, leaf in named_leaves(block.y, "y")]
        if len(leaves) != 1:
            raise ValueError(
                f"`class_weight` needs exactly one array of targets, but there are {len(leaves)}. "
                f"For several outputs, pass a `sample_weight` for each instead."
            )
        return leaves[0]

    def _labels(self, y: Tensor) -> Tensor:
        if self.one_hot is None:
            self.one_hot = looks_one_hot(y)
        labels = class_labels(y, self.one_hot)
        if not y.is_floating_point():
            return labels
        # A soft binary label counts as the nearer class, unless it is a key itself, as half a star may be.
        rounded = labels.where(torch.isin(labels, self._keys.to(labels.device)), labels.round())
        if (faulty := ((labels - rounded).abs() > 0) & (labels.abs() > 1)).any():
            raise ValueError(
                f"`class_weight` needs class labels, but y holds {labels[faulty][0].item():g}. Give that value a "
                f"key too or, to weigh the rows of a regression, pass `sample_weight`."
            )
        return rounded

    def apply(self, block: Block) -> Block:
        """Return the block with its sample weights multiplied by the weights of its classes."""
        labels = self._labels(self.targets(block)).contiguous()
        keys = self._keys.to(labels.device)
        weights = torch.tensor([*self.values, 1], dtype=self._float_dtype, device=labels.device)
        places = torch.searchsorted(keys, labels).clamp_(max=len(self.keys))
        weights = weights[places].where(keys[places] == labels, 1)
        if block.sample_weight is not None:
            weights = map_structure(functools.partial(_product, weights=weights), block.sample_weight)
        return block._replace(sample_weight=weights)

    def check(
        self, class_count: int, blocks: Callable[[], Iterable[Block]], complete: bool, classifies: bool
    ) -> None:
        """Settle how the targets are read, and refuse keys that cannot be meant.

        `blocks` gives the targets that can be seen, and `complete` says whether those are all there are.
        Unless the loss `classifies`, a single output's labels may be any numbers, such as ratings.
        """
        self.one_hot, zero_to_one = True, True
        for y in map(self.targets, blocks()):
            column_a_class = y.ndim > 1 and y.shape[-1] == class_count > 1
            self.one_hot &= column_a_class and looks_one_hot(y)
            zero_to_one &= column_a_class and not ((y < 0) | (y > 1)).any()
        if zero_to_one and not self.one_hot:
            raise ValueError(
                "`class_weight` needs one class for each row, but y has rows with several labels. "
                "Pass `sample_weight`, or use a loss that weighs the labels."
            )
        present: set[float] = set()
        for y in map(self.targets, blocks()):
            labels = self._labels(y)
            present.update(labels[labels.isfinite()].unique().tolist())
        known = range(max(class_count, 2))
        # Hinge losses call the negative class -1.
        negative = -1 in present or (class_count == 1 and not complete)
        strays = [key for key in self.keys if key not in known and not (key == -1 and negative)]
        if strays and (classifies or class_count > 1):
            raise ValueError(
                f"`class_weight` has the keys {strays}, but the model's classes are 0 to {known[-1]}. "
                f"Number the keys like the labels, from 0."
            )
        if complete and self.keys and present.isdisjoint(self.keys):
            raise ValueError(
                f"No key of `class_weight`, {self.keys}, matches a label in y, which holds "
                f"[{', '.join(f'{label:g}' for label in sorted(present)[:20])}]. Use the labels as keys."
            )


def _product(given: Tensor, weights: Tensor) -> Tensor:
    """Multiply weights whose leading axes agree: a row's weight holds for each of its time steps."""
    rank = max(given.ndim, weights.ndim)
    left, right = (part.reshape(part.shape + (1,) * (rank - part.ndim)) for part in (given, weights))
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(left.shape, right.shape, strict=True)):
        raise ValueError(
            f"sample_weight has rows of shape {tuple(given.shape[1:])}, which do not fit the labels that "
            f"`class_weight` weighs, of shape {tuple(weights.shape[1:])}."
        )
    return left * right.to(left.device)


def require_every_class_trained(pieces: Iterable[Tensor], name: str, training_rows: int) -> None:
    """Refuse targets that are so ordered that a common class lies wholly beyond `training_rows`."""
    found = []
    for y in pieces:
        labels = class_labels(y, looks_one_hot(y))
        if labels.ndim != 1 or not labels.equal(labels.round()):
            return
        found.append(labels)
    labels = torch.cat(found)
    if classes := untrained_classes(labels, training_rows):
        raise ValueError(
            f"The rows are sorted by class, at least in part. `validation_split` takes the last "
            f"{len(labels) - training_rows} rows, and with them every row of the classes {classes[:10]} in {name}, "
            "which would never be trained. Shuffle x and y together before `fit` (its `shuffle` comes after the "
            "split), or pass `validation_data`."
        )


def untrained_classes(labels: Tensor, training_rows: int) -> list[int]:
    """Return the classes that occur only beyond `training_rows`, unless they are so rare that this is chance."""
    validation = labels[training_rows:]
    untrained, counts = validation[~torch.isin(validation, labels[:training_rows])].unique(return_counts=True)
    if not len(untrained):
        return []
    runs, classes, largest = len(labels.unique_consecutive()), len(labels.unique()), int(counts.max())
    # Labels that hardly ever repeat, such as the words of a short text, form runs without being sorted.
    is_grouped = 2 * runs <= len(labels) and (runs == classes or counts.sum() >= len(validation) / 2)
    is_no_chance = classes * (len(validation) / len(labels)) ** largest < 1e-4
    is_common = is_no_chance and largest >= len(validation) / 100
    return untrained.long().tolist() if is_grouped or is_common else []

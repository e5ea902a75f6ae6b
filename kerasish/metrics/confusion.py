"""Metrics on the counts of true and false positives and negatives at given thresholds."""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry, tree
from kerasish.core.tensors import DType, to_numpy
from kerasish.core.variable import Variable
from kerasish.losses.weighting import divide_or_zero
from kerasish.metrics.metric import Metric
from kerasish.metrics.task import Task, weights_for

Thresholds: TypeAlias = float | Sequence[float] | None

# The buckets of all columns together. With positives and negatives, they take 64 MB.
_MOST_BUCKETS = 2**22


@functools.lru_cache(maxsize=4)
def fine_thresholds(columns: int) -> Tensor:
    """Return rising thresholds that are evenly spaced in the logit, and go on beyond 0 and 1 for raw scores.

    A rare class's scores crowd towards 0, and an untrained model's around ½, where they are closer still.
    """

    def steps(start: float, stop: float, step: float) -> Tensor:
        return torch.arange(start, stop, step, dtype=torch.float64, device="cpu")

    positive = torch.cat([steps(-16, -2, 1 / 64).exp(), steps(0.14, 12, 1 / 512), steps(12, 36, 1 / 128)])
    logits = torch.cat([steps(-104, -36, 1 / 8), -positive.flip(0), positive])
    beyond = steps(-6, 14, 1 / 64).exp()
    inner = torch.cat([-beyond.flip(0), beyond.new_zeros(1), logits.sigmoid(), 1 + beyond])
    inner = inner[:: min(1 + len(inner) * columns // _MOST_BUCKETS, 32)]
    return torch.cat([inner.new_tensor([-math.inf]), inner, inner.new_tensor([math.inf])])


class Confusion(Metric):
    """Counts at many thresholds for the price of one.

    An update adds each output to the bucket between two thresholds, by its label. The four counts, with one
    row for each threshold, are running sums over those buckets. A target above ½ is positive.
    """

    higher_is_better: bool | None = True
    has_threshold = True
    top_k: int | None = None
    class_id: int | None = None
    _ranks: list[int] | slice

    def __init__(
        self, cuts: Sequence[float] | None, name: str | None, dtype: DType | None, columns: int | None = 1
    ):
        """`cuts` are the thresholds. None stands for so many that they tell nearly all scores apart."""
        super().__init__(dtype, name)
        self._cuts = None if cuts is None else tuple(cuts)
        if cuts is None:
            self._sorted_cuts, self._ranks = fine_thresholds(1), slice(None)
        else:
            self._sorted_cuts, order = torch.tensor(cuts, dtype=torch.float64, device="cpu").sort()
            self._ranks = order.argsort().tolist()
        if columns is not None:
            self._histogram(columns)

    def _histogram(self, columns: int) -> Tensor:
        if self._cuts is None:
            if len(self._sorted_cuts) != len(thresholds := fine_thresholds(columns)):
                self._sorted_cuts = thresholds
            # A backup of format version 1 counted at 200 thresholds. Its epoch's value covers the remaining steps.
            self.own_variables = [v for v in self.own_variables if v.name != "histogram" or v.shape[1] != 201]
        return self._for_units("histogram", 2, len(self._sorted_cuts) + 1, columns)

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        self._task.refuse_raw_scores(y_pred, self._cuts or (), self.name)

    def _scores(self, y_pred: Tensor) -> Tensor:
        return (
            self._task.ranks(y_pred) if self._cuts is None else self._task.probabilities(y_pred, self._cuts)
        )

    def _columns(self, actual: Tensor, scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Arrange the three as matrices, with a column for each thing that is counted separately."""
        if self.top_k is not None:
            best = scores.topk(min(self.top_k, scores.shape[-1])).indices
            scores = torch.full_like(scores, -math.inf).scatter(-1, best, scores.gather(-1, best))
        if self.class_id is not None:
            if scores.ndim < 2 or self.class_id >= scores.shape[-1]:
                raise ValueError(
                    f"'{self.name}' has class_id={self.class_id}, but outputs of shape {tuple(scores.shape)} "
                    "have no such column. Classes count from 0; for a single unit leave `class_id` out."
                )
            actual, scores, weights = (values[..., self.class_id] for values in (actual, scores, weights))
        return actual.reshape(-1, 1), scores.reshape(-1, 1), weights.reshape(-1, 1)

    def update_state(
        self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        y_true, y_pred, weight = self._tensors(y_true, y_pred, sample_weight)
        actual, scores = self._task.positives(y_true, self._scores(y_pred), self.name)
        weights = weights_for(scores, weight, self._task.mask(y_true, y_pred))
        actual, scores, weights = self._columns(actual, scores, weights)
        histogram = self._histogram(scores.shape[1])
        self._sorted_cuts = self._sorted_cuts.to(scores.device)
        buckets = torch.bucketize(
            scores.nan_to_num(-math.inf).contiguous(), self._sorted_cuts.to(scores.dtype)
        )
        cells = buckets.add_(actual, alpha=histogram.shape[1])
        histogram.flatten(0, 1).scatter_add_(0, cells, weights)

    def _count(self, label: int, above: bool) -> Tensor:
        if not self.own_variables:
            return torch.zeros(len(self._sorted_cuts), dtype=torch.float64, device=self._sums_device)
        buckets = self.own_variables[0][label].squeeze(-1)
        sums = buckets.flip(0).cumsum(0).flip(0)[1:] if above else buckets.cumsum(0)[:-1]
        return sums[self._ranks]

    @property
    def true_positives(self) -> Tensor:
        return self._count(1, above=True)

    @property
    def false_positives(self) -> Tensor:
        return self._count(0, above=True)

    @property
    def true_negatives(self) -> Tensor:
        return self._count(0, above=False)

    @property
    def false_negatives(self) -> Tensor:
        return self._count(1, above=False)

    def _precision(self) -> Tensor:
        return _share(self.true_positives, self.false_positives)

    def _recall(self) -> Tensor:
        return _share(self.true_positives, self.false_negatives)

    def _specificity(self) -> Tensor:
        return _share(self.true_negatives, self.false_positives)


def _share(part: Tensor, rest: Tensor) -> Tensor:
    return divide_or_zero(part, part + rest)


def checked_thresholds(thresholds: Thresholds) -> list[float]:
    """Return one or several thresholds as a list."""
    if any(isinstance(value, Variable) for value in tree.flatten(thresholds)):
        raise TypeError(
            "`thresholds` cannot follow a Variable, since counts are kept for each. Pass numbers."
        )
    values = to_numpy(thresholds).reshape(-1).tolist()
    if not values:
        raise ValueError("`thresholds` must hold at least one number.")
    return [arguments.number("thresholds", value, 0, 1) for value in values]


class _Count(Confusion):
    _cell: str

    def __init__(self, thresholds: Thresholds = None, name: str | None = None, dtype: DType | None = None):
        super().__init__([0.5] if thresholds is None else checked_thresholds(thresholds), name, dtype)
        self.thresholds = thresholds

    def result(self) -> Tensor:
        return self._reported(getattr(self, self._cell).squeeze(0))


@registry.register("metrics")
class TruePositives(_Count):
    """The weighted number of positives whose output is above each threshold (by default ½)."""

    _cell = "true_positives"


@registry.register("metrics")
class TrueNegatives(_Count):
    """The weighted number of negatives whose output is not above each threshold (by default ½)."""

    _cell = "true_negatives"


@registry.register("metrics")
class FalsePositives(_Count):
    """The weighted number of negatives whose output is above each threshold (by default ½)."""

    higher_is_better = False
    _cell = "false_positives"


@registry.register("metrics")
class FalseNegatives(_Count):
    """The weighted number of positives whose output is not above each threshold (by default ½)."""

    higher_is_better = False
    _cell = "false_negatives"


class _Rate(Confusion):
    def __init__(
        self,
        thresholds: Thresholds = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        default = 0.5 if top_k is None else -1e30
        super().__init__([default] if thresholds is None else checked_thresholds(thresholds), name, dtype)
        self.thresholds = thresholds
        self.top_k = None if top_k is None else arguments.integer("top_k", top_k)
        self.class_id = None if class_id is None else arguments.integer("class_id", class_id, 0)


@registry.register("metrics")
class Precision(_Rate):
    """TP / (TP + FP) at each threshold (by default ½).

    With `top_k`, only a row's k highest outputs can be positive. With `class_id`, only that column counts.
    """

    def result(self) -> Tensor:
        return self._reported(self._precision().squeeze(0))


@registry.register("metrics")
class Recall(_Rate):
    """TP / (TP + FN) at each threshold (by default ½). `top_k` and `class_id` are as in `Precision`."""

    def result(self) -> Tensor:
        return self._reported(self._recall().squeeze(0))

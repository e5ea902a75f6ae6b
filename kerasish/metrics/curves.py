"""Metrics on the curves that the rates trace as the threshold goes from 0 to 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import arguments, registry
from kerasish.core.tensors import DType, constant, to_numpy
from kerasish.losses import checks
from kerasish.losses.weighting import divide_or_zero
from kerasish.metrics.confusion import Confusion, checked_thresholds
from kerasish.metrics.task import Task


def _evenly_spaced(count: int) -> list[float]:
    return [0.5] if count == 1 else [index / (count - 1) for index in range(count)]


class _Curve(Confusion):
    def get_config(self) -> dict[str, Any]:
        """Keras takes only a number for `num_thresholds`."""
        config = super().get_config()
        return {key: value for key, value in config.items() if key != "num_thresholds" or value is not None}


@registry.register("metrics")
class AUC(_Curve):
    """The area under the "ROC" or "PR" curve.

    By default it is the exact area to about three digits, however rare a class is. `num_thresholds` even
    thresholds, or the given `thresholds`, give Keras's approximation.

    `summation_method` is "interpolation", or "minoring" and "majoring" for a lower and an upper bound. With
    `multi_label` the result is the mean of the columns' areas; without, all outputs are pooled.
    `label_weights` weigh the columns either way.
    """

    def __init__(
        self,
        num_thresholds: int | None = None,
        curve: str = "ROC",
        summation_method: str = "interpolation",
        name: str | None = None,
        dtype: DType | None = None,
        thresholds: Sequence[float] | None = None,
        multi_label: bool = False,
        num_labels: int | None = None,
        label_weights: Sequence[float] | None = None,
        from_logits: bool = False,
    ):
        if num_labels and not multi_label:
            raise ValueError("`num_labels` has an effect only with `multi_label=True`.")
        self.thresholds = None if thresholds is None else sorted(checked_thresholds(thresholds))
        inner = self.thresholds
        if inner is None and num_thresholds is not None:
            inner = _evenly_spaced(arguments.integer("num_thresholds", num_thresholds, 2))[1:-1]
        cuts = None if inner is None else [-math.inf, *inner, math.inf]
        super().__init__(cuts, name, dtype, num_labels if multi_label else 1)
        self.num_thresholds = None if cuts is None else len(cuts)
        self.curve = arguments.one_of("curve", curve.upper(), ("ROC", "PR"))
        methods = ("interpolation", "minoring", "majoring")
        self.summation_method = arguments.one_of("summation_method", summation_method.lower(), methods)
        self.multi_label = multi_label
        self.num_labels = num_labels
        self.label_weights = None if label_weights is None else to_numpy(label_weights).tolist()
        self.from_logits = from_logits
        self._task = Task(logits=from_logits)

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        if self.from_logits:
            checks.check_raw_scores(y_pred, self.name, "pass `from_logits=False`")
        super().follow(task._replace(logits=task.logits or self.from_logits), y_true, y_pred)

    def _scores(self, y_pred: Tensor) -> Tensor:
        task = Task(logits=True) if self.from_logits else self._task
        return task.ranks(y_pred) if self._cuts is None else task.probabilities(y_pred)

    def _columns(self, actual: Tensor, scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        labels = scores.shape[-1] if scores.ndim > 1 else 1
        if self.label_weights is not None and len(self.label_weights) != labels:
            raise ValueError(
                f"'{self.name}' has {len(self.label_weights)} `label_weights` for {labels} outputs."
            )
        if self.multi_label:
            return actual.reshape(-1, labels), scores.reshape(-1, labels), weights.reshape(-1, labels)
        if self.label_weights is not None:
            weights = weights * constant(self.label_weights, weights)
        return super()._columns(actual, scores, weights)

    def result(self) -> Tensor:
        areas = self._strips().sum(0)
        if self.multi_label and self.label_weights is not None:
            weights = areas.new_tensor(self.label_weights)
            return self._reported(divide_or_zero((areas * weights).sum(), weights.sum()))
        return self._reported(areas.mean())

    def _strips(self) -> Tensor:
        """Return the area between each threshold and the next."""
        if (self.curve, self.summation_method) == ("ROC", "interpolation") and self.own_variables:
            # The share of pairs in which the positive has the higher score, with ties as half.
            negatives, positives = self.own_variables[0].squeeze(-1)
            below = negatives.cumsum(0)
            pairs = positives * below.sub(negatives, alpha=0.5)
            return divide_or_zero(pairs.sum(0, keepdim=True), below[-1] * positives.sum(0))
        if self.curve == "ROC":
            negatives = self.false_positives + self.true_negatives
            x, y = divide_or_zero(self.false_positives, negatives), self._recall()
        elif self.summation_method == "interpolation":
            return self._interpolated_precision_strips()
        else:
            x, y = self._recall(), self._precision()
        if self.summation_method == "interpolation":
            return -x.diff(dim=0) * (y[:-1] + y[1:]) / 2
        pick = torch.minimum if self.summation_method == "minoring" else torch.maximum
        return -x.diff(dim=0) * pick(y[:-1], y[1:])

    def _interpolated_precision_strips(self) -> Tensor:
        """Between thresholds it is the counts that are linear, not the precision (Davis and Goadrich, 2006).

        With TP = slope P + intercept for P predicted positives, the integral of TP / P over TP is
        slope (ΔTP + intercept Δlog P).
        """
        hits = self.true_positives
        predicted = hits + self.false_positives
        gain = -hits.diff(dim=0)
        slope = divide_or_zero(gain, -predicted.diff(dim=0))
        intercept = hits[1:] - slope * predicted[1:]
        log_ratio = torch.where(predicted[1:] > 0, (predicted[:-1] / predicted[1:]).log(), 0)
        return divide_or_zero(slope * (gain + intercept * log_ratio), hits[0])


class _BestUnderConstraint(_Curve):
    def __init__(self, count: int | None, class_id: int | None, name: str | None, dtype: DType | None):
        self.num_thresholds = None if count is None else arguments.integer("num_thresholds", count)
        super().__init__(None if count is None else _evenly_spaced(count), name, dtype)
        self.class_id = None if class_id is None else arguments.integer("class_id", class_id, 0)

    def _best(self, rate: Tensor, allowed: Tensor) -> Tensor:
        return self._reported((rate * allowed).max())


@registry.register("metrics")
class SensitivityAtSpecificity(_BestUnderConstraint):
    """The best sensitivity among the thresholds that reach the given specificity."""

    def __init__(
        self,
        specificity: float,
        num_thresholds: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(num_thresholds, class_id, name, dtype)
        self.specificity = arguments.number("specificity", specificity, 0, 1)

    def result(self) -> Tensor:
        return self._best(self._recall(), self._specificity() >= self.specificity)


@registry.register("metrics")
class SpecificityAtSensitivity(_BestUnderConstraint):
    """The best specificity among the thresholds that reach the given sensitivity."""

    def __init__(
        self,
        sensitivity: float,
        num_thresholds: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(num_thresholds, class_id, name, dtype)
        self.sensitivity = arguments.number("sensitivity", sensitivity, 0, 1)

    def result(self) -> Tensor:
        return self._best(self._specificity(), self._recall() >= self.sensitivity)


@registry.register("metrics")
class PrecisionAtRecall(_BestUnderConstraint):
    """The best precision among the thresholds that reach the given recall."""

    def __init__(
        self,
        recall: float,
        num_thresholds: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(num_thresholds, class_id, name, dtype)
        self.recall = arguments.number("recall", recall, 0, 1)

    def result(self) -> Tensor:
        return self._best(self._precision(), self._recall() >= self.recall)


@registry.register("metrics")
class RecallAtPrecision(_BestUnderConstraint):
    """The best recall among the thresholds that reach the given precision."""

    def __init__(
        self,
        precision: float,
        num_thresholds: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(num_thresholds, class_id, name, dtype)
        self.precision = arguments.number("precision", precision, 0, 1)

    def result(self) -> Tensor:
        return self._best(self._recall(), self._precision() >= self.precision)

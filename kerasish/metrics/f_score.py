"""Harmonic means of precision and recall."""

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry
from kerasish.core.tensors import DType
from kerasish.losses.weighting import divide_or_zero
from kerasish.metrics.metric import Metric
from kerasish.metrics.task import best_class, weights_for


@registry.register("metrics")
class FBetaScore(Metric):
    """(1 + beta²) TP / ((1 + beta²) TP + beta² FN + FP), for each class along the last axis.

    `average` is None, "micro" (pool the counts), "macro" or "weighted" (by each class's true samples).
    Without a `threshold` the highest score wins; a single unit, or a binary loss, means a threshold of ½.
    """

    higher_is_better = has_threshold = True

    def __init__(
        self,
        average: str | None = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str | None = "fbeta_score",
        dtype: DType | None = None,
    ):
        super().__init__(dtype, name)
        self.average = arguments.one_of("average", average, (None, "micro", "macro", "weighted"))
        self.beta = arguments.number("beta", beta, 0, bounds="()")
        self.threshold = None if threshold is None else arguments.number("threshold", threshold, 0, 1, "(]")

    def update_state(
        self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        y_true, y_pred, weight = self._tensors(y_true, y_pred, sample_weight)
        actual, scores = self._task.positives(y_true, self._task.probabilities(y_pred), self.name)
        classes = scores.shape[-1] if scores.ndim > 1 else 1
        if self.threshold is not None or classes == 1 or self._task.kind == "binary":
            predicted = scores > (self.threshold or 0.5)
        else:
            winner = best_class(scores).unsqueeze(-1) == torch.arange(classes, device=scores.device)
            predicted = winner & (scores != 0)
        weights = weights_for(scores, weight, self._task.mask(y_true, y_pred)).reshape(-1, classes)
        cells = predicted.long().add_(actual, alpha=2).reshape(-1, classes)
        self._for_units("counts", 4, classes).scatter_add_(0, cells, weights)

    def result(self) -> Tensor:
        if not self.own_variables:
            return self._reported(torch.zeros((), device=self._device))
        counts = self.own_variables[0]
        _, false_positives, false_negatives, hits = counts.sum(-1) if self.average == "micro" else counts
        gain = (1 + self.beta**2) * hits
        scores = divide_or_zero(gain, gain + self.beta**2 * false_negatives + false_positives)
        if self.average == "weighted":
            support = hits + false_negatives
            return self._reported(divide_or_zero((scores * support).sum(), support.sum()))
        return self._reported(scores if self.average is None else scores.mean())


@registry.register("metrics")
class F1Score(FBetaScore):
    """`FBetaScore` with beta 1: 2 TP / (2 TP + FN + FP)."""

    def __init__(
        self,
        average: str | None = None,
        threshold: float | None = None,
        name: str | None = "f1_score",
        dtype: DType | None = None,
    ):
        super().__init__(average, 1.0, threshold, name, dtype)

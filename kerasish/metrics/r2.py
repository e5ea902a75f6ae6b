"""The coefficient of determination."""

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry, tags
from kerasish.core.tensors import DType
from kerasish.losses.weighting import blanked, divide_or_zero, shaped_like
from kerasish.metrics.metric import Metric
from kerasish.metrics.task import weights_for


@registry.register("metrics")
class R2Score(Metric):
    """1 - sum((y_true - y_pred)²) / sum((y_true - mean)²), for each output along the last axis.

    `class_aggregation` is None, "uniform_average" or "variance_weighted_average". With `num_regressors` p,
    the result is the adjusted score 1 - (1 - R²)(n - 1)/(n - p - 1), once there are more than p + 1 samples.
    """

    higher_is_better = True
    adds_across_processes = False  # Each process would measure from an origin of its own.

    def __init__(
        self,
        class_aggregation: str | None = "uniform_average",
        num_regressors: int = 0,
        name: str | None = "r2_score",
        dtype: DType | None = None,
    ):
        super().__init__(dtype, name)
        choices = (None, "uniform_average", "variance_weighted_average")
        self.class_aggregation = arguments.one_of("class_aggregation", class_aggregation, choices)
        self.num_regressors = arguments.integer("num_regressors", num_regressors, 0)
        self.num_samples = self._accumulator("num_samples")

    def update_state(
        self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        y_true, y_pred, weight = self._tensors(y_true, y_pred, sample_weight)
        mask, y_true = tags.get_mask(y_pred), shaped_like(y_true, y_pred.shape, self.name)
        units = y_pred.shape[-1] if y_pred.ndim > 1 else 1
        weights = weights_for(y_pred, weight, mask).reshape(-1, units)
        y_true, y_pred = (blanked(values.double(), mask).reshape(-1, units) for values in (y_true, y_pred))
        origin, sums = self._for_units("origin", units), self._for_units("sums", 4, units)
        if len(y_true) == 0:
            return
        # Measured from one of the targets, their variance loses no digits to a large mean.
        heaviest = y_true.gather(0, weights.argmax(0, keepdim=True))[0]
        origin.copy_(torch.where(sums[0] == 0, heaviest, origin))
        offset, error = y_true - origin, y_true - y_pred
        weighted = weights * offset
        terms = weights, weighted, offset.mul_(weighted), error.square_().mul_(weights)
        sums.add_(torch.stack([term.sum(0) for term in terms]))
        self.num_samples.add_(weights.any(-1).sum())

    def result(self) -> Tensor:
        if len(self.own_variables) == 1:
            return self._reported(self.num_samples)
        count, total, squares, residual = self.own_variables[2]
        spread = (squares - divide_or_zero(total.square(), count)).clamp(min=0)
        score = torch.where(spread == 0, (residual == 0) & (count != 0), 1 - residual / spread)
        if self.class_aggregation == "uniform_average":
            score = score.mean()
        elif self.class_aggregation is not None:
            score = torch.where(spread.any(), (score * spread).sum() / spread.sum(), score.mean())
        freedom = self.num_samples - self.num_regressors - 1
        adjusted = 1 - (1 - score) * (self.num_samples - 1) / freedom
        return self._reported(torch.where(freedom > 0, adjusted, score))

"""Losses on quantities. Means and sums in the formulas run over the last axis."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kerasish import config
from kerasish.core import arguments, registry, tags
from kerasish.core.tensors import DType
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, function_of
from kerasish.losses.loss import MEAN
from kerasish.losses.weighting import blanked


class _Regression(BuiltinLoss):
    target_kind = "quantity"
    _elementwise = True


@registry.register("losses")
class MeanSquaredError(_Regression, name="mean_squared_error"):
    """mean((y_pred - y_true)²)"""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true, reduction="none").mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true)


@registry.register("losses")
class HalfSquaredError(_Regression, name="half_squared_error"):
    """½ sum((y_pred - y_true)²), the textbook error whose derivative is y_pred - y_true."""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true, reduction="none").sum(-1) * 0.5

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true) * (scores.shape[-1] / 2)


@registry.register("losses")
class MeanAbsoluteError(_Regression, name="mean_absolute_error"):
    """mean(|y_pred - y_true|)"""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (scores - y_true).abs().mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.l1_loss(scores, y_true)


@registry.register("losses")
class MeanAbsolutePercentageError(_Regression, name="mean_absolute_percentage_error"):
    """100 mean(|y_pred - y_true| / max(|y_true|, epsilon))"""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return ((scores - y_true).abs() / y_true.abs().clamp(min=config.epsilon())).mean(-1) * 100


@registry.register("losses")
class MeanSquaredLogarithmicError(_Regression, name="mean_squared_logarithmic_error"):
    """mean((log(1 + y_pred) - log(1 + y_true))²), with both raised to at least epsilon first."""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        floor = config.epsilon()
        return (scores.clamp(min=floor).log1p() - y_true.clamp(min=floor).log1p()).square().mean(-1)


@registry.register("losses")
class Huber(_Regression):
    """The mean of e²/2 for errors e up to `delta`, and of delta (|e| - delta/2) beyond."""

    def __init__(
        self,
        delta: float = 1.0,
        reduction: str | None = MEAN,
        name: str | None = "huber_loss",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)
        self.delta = arguments.number("delta", delta, 0, bounds="()")

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.huber_loss(scores, y_true, reduction="none", delta=self.delta).mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.huber_loss(scores, y_true, delta=self.delta)


@registry.register("losses")
class LogCosh(_Regression, name="log_cosh"):
    """mean(log(cosh(y_pred - y_true)))"""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        error = scores - y_true
        return (torch.logaddexp(error, -error) - math.log(2)).mean(-1)


@registry.register("losses")
class Poisson(_Regression, name="poisson"):
    """mean(y_pred - y_true log(y_pred + epsilon)), for counts and their predicted rates."""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (scores - y_true * (scores + config.epsilon()).log()).mean(-1)

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if found := checks.first_outside(y_true, 0, math.inf, first_row):
            raise ValueError(f"'{self.name}' needs counts of at least 0, but {found}. Use 'mse' for these.")

    def _check_outputs(self, y_pred: Tensor, axis: int | None) -> None:
        super()._check_outputs(y_pred, axis)
        if found := checks.first_outside(blanked(y_pred, tags.get_mask(y_pred)).nan_to_num(), 0, math.inf):
            raise ValueError(
                f"'{self.name}' expects rates of at least 0, but in the outputs {found}. "
                "End the model with an 'exponential' or 'softplus' activation."
            )


@registry.register("losses")
class CosineSimilarity(BuiltinLoss):
    """Minus the cosine of the angle between y_true and y_pred along `axis`, and 0 if either is zero."""

    target_kind = "quantity"

    def __init__(
        self,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "cosine_similarity",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)
        self.axis = axis

    @property
    def class_axis(self) -> int:
        return self.axis

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        floor = config.epsilon()
        return -(F.normalize(y_true, dim=-1, eps=floor) * F.normalize(scores, dim=-1, eps=floor)).sum(-1)


mean_squared_error = function_of(MeanSquaredError, "mse")
half_squared_error = function_of(HalfSquaredError)
mean_absolute_error = function_of(MeanAbsoluteError, "mae")
mean_absolute_percentage_error = function_of(MeanAbsolutePercentageError, "mape")
mean_squared_logarithmic_error = function_of(MeanSquaredLogarithmicError, "msle")
huber = function_of(Huber)
log_cosh = function_of(LogCosh)
poisson = function_of(Poisson)
# As a metric, the name means the cosine and not its negative.
cosine_similarity = function_of(CosineSimilarity, is_metric=False)

"""Losses on quantities. Means and sums in the formulas run over the last axis."""

import math

import numpy.typing as npt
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
class MeanSquaredError(_Regression):
    """mean((y_pred - y_true)²)"""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "mean_squared_error",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true, reduction="none").mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true)


@function_of(MeanSquaredError, "mse")
def mean_squared_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `MeanSquaredError` for each sample."""
    return MeanSquaredError().each(y_true, y_pred)


@registry.register("losses")
class HalfSquaredError(_Regression):
    """½ sum((y_pred - y_true)²), the textbook error whose derivative is y_pred - y_true."""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "half_squared_error",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true, reduction="none").sum(-1) * 0.5

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.mse_loss(scores, y_true) * (scores.shape[-1] / 2)


@function_of(HalfSquaredError)
def half_squared_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `HalfSquaredError` for each sample."""
    return HalfSquaredError().each(y_true, y_pred)


@registry.register("losses")
class MeanAbsoluteError(_Regression):
    """mean(|y_pred - y_true|)"""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "mean_absolute_error",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (scores - y_true).abs().mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.l1_loss(scores, y_true)


@function_of(MeanAbsoluteError, "mae")
def mean_absolute_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `MeanAbsoluteError` for each sample."""
    return MeanAbsoluteError().each(y_true, y_pred)


@registry.register("losses")
class MeanAbsolutePercentageError(_Regression):
    """100 mean(|y_pred - y_true| / max(|y_true|, epsilon))"""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "mean_absolute_percentage_error",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return ((scores - y_true).abs() / y_true.abs().clamp(min=config.epsilon())).mean(-1) * 100


@function_of(MeanAbsolutePercentageError, "mape")
def mean_absolute_percentage_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `MeanAbsolutePercentageError` for each sample."""
    return MeanAbsolutePercentageError().each(y_true, y_pred)


@registry.register("losses")
class MeanSquaredLogarithmicError(_Regression):
    """mean((log(1 + y_pred) - log(1 + y_true))²), with both raised to at least epsilon first."""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "mean_squared_logarithmic_error",
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        floor = config.epsilon()
        return (scores.clamp(min=floor).log1p() - y_true.clamp(min=floor).log1p()).square().mean(-1)


@function_of(MeanSquaredLogarithmicError, "msle")
def mean_squared_logarithmic_error(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `MeanSquaredLogarithmicError` for each sample."""
    return MeanSquaredLogarithmicError().each(y_true, y_pred)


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


@function_of(Huber)
def huber(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, delta: float = 1.0) -> Tensor:
    """Return `Huber` for each sample."""
    return Huber(delta).each(y_true, y_pred)


@registry.register("losses")
class LogCosh(_Regression):
    """mean(log(cosh(y_pred - y_true)))"""

    def __init__(
        self, reduction: str | None = MEAN, name: str | None = "log_cosh", dtype: DType | None = None
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        error = scores - y_true
        return (torch.logaddexp(error, -error) - math.log(2)).mean(-1)


@function_of(LogCosh)
def log_cosh(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `LogCosh` for each sample."""
    return LogCosh().each(y_true, y_pred)


@registry.register("losses")
class Poisson(_Regression):
    """mean(y_pred - y_true log(y_pred + epsilon)), for counts and their predicted rates."""

    def __init__(
        self, reduction: str | None = MEAN, name: str | None = "poisson", dtype: DType | None = None
    ):
        super().__init__(name, reduction, dtype)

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


@function_of(Poisson)
def poisson(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `Poisson` for each sample."""
    return Poisson().each(y_true, y_pred)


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


@function_of(
    CosineSimilarity, is_metric=False
)  # As a metric, the name means the cosine and not its negative.
def cosine_similarity(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, axis: int = -1) -> Tensor:
    """Return `CosineSimilarity` for each sample."""
    return CosineSimilarity(axis).each(y_true, y_pred)

"""Margin losses on raw scores. Means and sums in the formulas run over the last axis."""

import numpy.typing as npt
from torch import Tensor

from kerasish.core import registry
from kerasish.core.tensors import DType
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, function_of
from kerasish.losses.loss import MEAN


class _BinaryHinge(BuiltinLoss):
    target_kind = "binary"
    from_logits = True
    _elementwise = True

    def _shortfall(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (1 - y_true.masked_fill(y_true == 0, -1) * scores).relu()

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if found := checks.first_outside(y_true, -1, 1, first_row):
            raise ValueError(
                f"'{self.name}' needs labels -1 and 1, or 0 and 1, but {found}. "
                "For more than two classes use 'categorical_hinge' with one-hot targets."
            )


@registry.register("losses")
class Hinge(_BinaryHinge):
    """mean(max(1 - y_true y_pred, 0)), for labels -1 and 1. A label 0 is read as -1."""

    def __init__(self, reduction: str | None = MEAN, name: str | None = "hinge", dtype: DType | None = None):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return self._shortfall(y_true, scores).mean(-1)


@function_of(Hinge)
def hinge(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `Hinge` for each sample."""
    return Hinge().each(y_true, y_pred)


@registry.register("losses")
class SquaredHinge(_BinaryHinge):
    """mean(max(1 - y_true y_pred, 0)²), for labels -1 and 1. A label 0 is read as -1."""

    def __init__(
        self, reduction: str | None = MEAN, name: str | None = "squared_hinge", dtype: DType | None = None
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return self._shortfall(y_true, scores).square().mean(-1)


@function_of(SquaredHinge)
def squared_hinge(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `SquaredHinge` for each sample."""
    return SquaredHinge().each(y_true, y_pred)


@registry.register("losses")
class CategoricalHinge(BuiltinLoss):
    """max(1 + max((1 - y_true) y_pred) - sum(y_true y_pred), 0), for one-hot targets."""

    target_kind = "categorical"
    _shape_hint = "Turn integer labels into one-hot rows with `utils.to_categorical`."

    def __init__(
        self, reduction: str | None = MEAN, name: str | None = "categorical_hinge", dtype: DType | None = None
    ):
        super().__init__(name, reduction, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (1 + ((1 - y_true) * scores).amax(-1) - (y_true * scores).sum(-1)).relu()


@function_of(CategoricalHinge)
def categorical_hinge(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return `CategoricalHinge` for each sample."""
    return CategoricalHinge().each(y_true, y_pred)

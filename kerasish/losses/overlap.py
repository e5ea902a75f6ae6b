"""Losses on the overlap of two regions. Sums run over `axis`, by default over the whole batch."""

from collections.abc import Sequence

from torch import Tensor

from kerasish import config
from kerasish.core import arguments, registry
from kerasish.core.tensors import DType
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, function_of
from kerasish.losses.loss import MEAN


class Overlap(BuiltinLoss):
    """A loss that compares probabilities with a region marked by ones."""

    target_kind = "binary"
    averages_rows = False
    axis: int | Sequence[int] | None

    def _sum(self, values: Tensor) -> Tensor:
        return values.sum(self.axis if self.axis is None or isinstance(self.axis, int) else tuple(self.axis))

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if found := checks.first_outside(y_true, -1e-4, 1 + 1e-4, first_row):
            raise ValueError(
                f"'{self.name}' needs targets from 0 to 1, but {found}. "
                "Divide pixel values by 255, or give each class its own channel."
            )

    def _check_outputs(self, y_pred: Tensor, axis: int | None) -> None:
        super()._check_outputs(y_pred, axis)
        if found := checks.first_improbable(y_pred):
            raise ValueError(
                f"'{self.name}' expects probabilities from 0 to 1, but in the outputs {found}. "
                "End the model with a 'sigmoid' or 'softmax' activation."
            )


@registry.register("losses")
class Dice(Overlap):
    """1 - 2 sum(y_true y_pred) / (sum(y_true) + sum(y_pred))"""

    def __init__(
        self,
        reduction: str | None = MEAN,
        name: str | None = "dice",
        axis: int | Sequence[int] | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)
        self.axis = axis

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return 1 - 2 * self._sum(y_true * scores) / (self._sum(y_true + scores) + config.epsilon())


@registry.register("losses")
class Tversky(Overlap):
    """1 - TP / (TP + alpha FP + beta FN), with soft counts of true and false positives and negatives."""

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: str | None = MEAN,
        name: str | None = "tversky",
        axis: int | Sequence[int] | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(name, reduction, dtype)
        self.alpha = arguments.number("alpha", alpha, 0)
        self.beta = arguments.number("beta", beta, 0)
        self.axis = axis

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        hits = y_true * scores
        misses = self.alpha * (scores - hits) + self.beta * (y_true - hits)
        return 1 - self._sum(hits) / (self._sum(hits + misses) + config.epsilon())


dice = function_of(Dice)
tversky = function_of(Tversky)

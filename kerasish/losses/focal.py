"""Cross-entropies scaled by (1 - p)^gamma, so that samples which are already right count for little."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kerasish import config
from kerasish.core import arguments, registry
from kerasish.core.tensors import DType, constant, take, to_numpy
from kerasish.losses.builtin import function_of
from kerasish.losses.crossentropy import BinaryLoss, CategoricalLoss, SparseLoss
from kerasish.losses.loss import MEAN
from kerasish.ops.crossentropy import floored


def _focus(miss: Tensor, gamma: float) -> Tensor:
    # The floor keeps the derivative finite when gamma is below 1.
    return miss.clamp(min=config.epsilon()) ** gamma


def _class_factors(alpha: float | Sequence[float], scores: Tensor) -> Tensor:
    """Return `alpha` with one value for each class."""
    factors, classes = constant(alpha, scores), scores.shape[-1]
    if factors.shape not in ((), (classes,)):
        raise ValueError(f"`alpha` must be one number or one for each of {classes} classes, but got {alpha}.")
    return factors.expand(classes)


@registry.register("losses")
class BinaryFocalCrossentropy(BinaryLoss):
    """-mean((1 - p)^gamma log p), where p is the probability given to the true label.

    With `apply_class_balancing`, ones weigh `alpha` and zeros 1 - `alpha`.
    """

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "binary_focal_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.apply_class_balancing = apply_class_balancing
        self.alpha = arguments.number("alpha", alpha, 0, 1)
        self.gamma = arguments.number("gamma", gamma, 0)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        y_true = self._smoothed(y_true, 2)
        miss = torch.lerp(scores.sigmoid(), (-scores).sigmoid(), y_true)
        values = F.binary_cross_entropy_with_logits(scores, y_true, reduction="none")
        if self.apply_class_balancing:
            values = values * (y_true * (2 * self.alpha - 1) + (1 - self.alpha))
        return (_focus(miss, self.gamma) * values).mean(-1)


@registry.register("losses")
class CategoricalFocalCrossentropy(CategoricalLoss):
    """-sum(alpha y (1 - p)^gamma log p), for one-hot targets y. `alpha` may have a value for each class."""

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "categorical_focal_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.alpha = to_numpy(alpha).tolist()
        self.gamma = arguments.number("gamma", gamma, 0)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        weights = self._smoothed(y_true, scores.shape[-1]) * _class_factors(self.alpha, scores)
        scores = floored(scores)
        return -(weights * _focus(-scores.expm1(), self.gamma) * scores).sum(-1)


@registry.register("losses")
class SparseCategoricalFocalCrossentropy(SparseLoss):
    """`CategoricalFocalCrossentropy` for integer labels. Those equal to `ignore_class` count as padding."""

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "sparse_categorical_focal_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, 0.0, axis, reduction, name, dtype)
        self.alpha = to_numpy(alpha).tolist()
        self.gamma = arguments.number("gamma", gamma, 0)
        self.ignore_class = ignore_class

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        log_p = scores.gather(-1, y_true.unsqueeze(-1)).squeeze(-1)
        return -take(_class_factors(self.alpha, scores), y_true) * _focus(-log_p.expm1(), self.gamma) * log_p


binary_focal_crossentropy = function_of(BinaryFocalCrossentropy)
categorical_focal_crossentropy = function_of(CategoricalFocalCrossentropy)
sparse_categorical_focal_crossentropy = function_of(SparseCategoricalFocalCrossentropy)

"""Margin losses on raw scores. Means and sums in the formulas run over the last axis."""

from torch import Tensor

from kerasish.core import registry
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, function_of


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
class Hinge(_BinaryHinge, name="hinge"):
    """mean(max(1 - y_true y_pred, 0)), for labels -1 and 1. A label 0 is read as -1."""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return self._shortfall(y_true, scores).mean(-1)


@registry.register("losses")
class SquaredHinge(_BinaryHinge, name="squared_hinge"):
    """mean(max(1 - y_true y_pred, 0)²), for labels -1 and 1. A label 0 is read as -1."""

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return self._shortfall(y_true, scores).square().mean(-1)


@registry.register("losses")
class CategoricalHinge(BuiltinLoss, name="categorical_hinge"):
    """max(1 + max((1 - y_true) y_pred) - sum(y_true y_pred), 0), for one-hot targets."""

    target_kind = "categorical"
    _shape_hint = "Turn integer labels into one-hot rows with `utils.to_categorical`."

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return (1 + ((1 - y_true) * scores).amax(-1) - (y_true * scores).sum(-1)).relu()


hinge = function_of(Hinge)
squared_hinge = function_of(SquaredHinge)
categorical_hinge = function_of(CategoricalHinge)

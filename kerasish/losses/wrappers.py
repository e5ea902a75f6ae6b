"""Users' functions and torch's losses as `Loss` objects."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kerasish.core import registry, signatures, tags
from kerasish.core.names import snake_case
from kerasish.core.tags import copied
from kerasish.core.tensors import DType, Shape, take
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, complete_shape
from kerasish.losses.crossentropy import BinaryCrossentropy, SparseCategoricalCrossentropy
from kerasish.losses.loss import MEAN, Loss, reduce_values
from kerasish.losses.regression import MeanSquaredError
from kerasish.losses.weighting import (
    as_labels,
    blanked,
    both,
    divide_or_zero,
    mask_for,
    shaped_like,
    without_trailing_ones,
)


def name_of(function: Callable[..., Any]) -> str:
    """Return the name that a callable has in logs."""
    function = getattr(function, "func", function)
    name = getattr(function, "name", None) or getattr(function, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else snake_case(type(function).__name__)


@registry.register("losses")
class LossFunctionWrapper(Loss):
    """A function `fn(y_true, y_pred)` as a loss."""

    def __init__(
        self,
        fn: Callable[..., Tensor] | str,
        reduction: str | None = MEAN,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        self.fn = registry.lookup("losses", fn) if isinstance(fn, str) else fn
        super().__init__(name or name_of(self.fn), reduction, dtype)

    @property
    def is_custom(self) -> bool:
        return True

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self.fn(y_true, y_pred)


_MODULE_OF_FUNCTION: dict[Any, type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
}


def takes_outputs_first(function: Callable[..., Any]) -> bool:
    """Whether a callable follows torch's order, (input, target). A module does unless it says `y_true`."""
    if isinstance(function, nn.Module):
        return next(iter(signatures.of(function.forward).parameters), None) != "y_true"
    return getattr(getattr(function, "func", function), "__module__", None) == F.__name__


@registry.register("losses")
class TorchLoss(LossFunctionWrapper):
    """A torch loss, called as `fn(y_pred, y_true)`. Masks and sample weights apply before its reduction."""

    def __init__(self, fn: Callable[..., Tensor], name: str | None = None):
        super().__init__(fn, "sum" if getattr(fn, "reduction", None) == "sum" else MEAN, name)
        known = inspect.isfunction(fn) and fn in _MODULE_OF_FUNCTION
        self._module: Any = _MODULE_OF_FUNCTION[fn]() if known else fn
        self._twin = _builtin_twin(self._module, self.name)
        if self._twin is not None:
            self.target_kind, self.from_logits = self._twin.target_kind, self._twin.from_logits
            self.ignore_class = self._twin.ignore_class

    def _class_axis(self, y_true: Tensor, shape: tuple[int, ...]) -> int:
        """Classes are on the last axis, as everywhere here, unless only torch's axis 1 fits the labels."""
        labels = without_trailing_ones(y_true.shape)
        fits_torch = labels == without_trailing_ones((shape[0], *shape[2:]))
        return 1 if fits_torch and labels != without_trailing_ones(shape[:-1]) else -1

    def _operands(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the module's (input, target), and the mask of the values that count."""
        mask, outputs = tags.get_mask(y_pred), self._as_float(y_pred)
        matching = without_trailing_ones(y_true.shape) == without_trailing_ones(outputs.shape)
        if self.target_kind == "sparse" and matching:
            return outputs.movedim(-1, 1), blanked(y_true.to(outputs.dtype), mask).movedim(-1, 1), mask
        if self.target_kind == "sparse":
            axis = self._class_axis(y_true, outputs.shape)
            labels = as_labels(y_true, outputs.shape, axis, self.name).long()
            mask = both(mask, labels != self._module.ignore_index)
            return outputs.movedim(axis, 1), blanked(labels, mask), mask
        if matching or self._twin is not None:
            y_true = shaped_like(y_true, outputs.shape, self.name)
            return outputs, blanked(y_true.to(outputs.dtype), mask), mask
        return outputs, y_true if y_true.is_floating_point() else y_true.long(), mask

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self.sample_losses(y_true, y_pred)[0]

    def sample_losses(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        outputs, targets, mask = self._operands(y_true, y_pred)
        module = self._module
        if self._twin is None:  # It may be a user's, and change its arguments.
            outputs, targets = copied(outputs), copied(targets)
        if isinstance(module, nn.Module):
            module.to(outputs.device)
        reduction = getattr(module, "reduction", None)
        if reduction is not None and (mask is not None or sample_weight is not None):
            module = copy.copy(module)
            module.reduction = "none"
        values = module(outputs, targets)
        if reduction == "batchmean" and values.ndim > 1:
            values = values.sum(-1)
        return values, mask_for(values, mask)

    def _reduced(
        self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor | None]:
        if self.target_kind != "sparse" or self._module.weight is None or reduction != MEAN:
            return super()._reduced(y_true, y_pred, weight, reduction)
        values, mask = self.sample_losses(y_true, y_pred, weight)
        labels = self._operands(y_true, y_pred)[1]
        if labels.is_floating_point():
            return reduce_values(values, mask, weight, reduction)
        # torch divides by the sum of the labels' class weights.
        count = blanked(take(self._module.weight, labels), mask).sum()
        return divide_or_zero(reduce_values(values, mask, weight, "sum")[0], count), count

    def check_targets(
        self, y_true: Tensor, output_shape: Shape, mask: Tensor | None = None, first_row: int = 0
    ) -> None:
        twin, shape = self._twin, complete_shape(output_shape, y_true)
        if isinstance(twin, SparseCategoricalCrossentropy):
            if y_true.shape == shape:
                return
            twin = copy.copy(twin)
            twin.axis = self._class_axis(y_true, shape)
        if twin is not None:
            twin.check_targets(y_true, shape, mask, first_row)

    def check_outputs(self, y_pred: Tensor) -> None:
        checks.check_softmax_width(y_pred)
        if self.from_logits:
            checks.check_raw_scores(y_pred, self.name, "use a loss on probabilities", -1)
        elif self._twin is not None:
            self._twin.check_outputs(y_pred)


def _builtin_twin(module: Any, name: str) -> BuiltinLoss | None:
    """Return a built-in loss that asks the same of targets and outputs as one of torch's."""
    if isinstance(module, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return SparseCategoricalCrossentropy(True, module.ignore_index, name=name)
    if isinstance(module, (nn.BCELoss, nn.BCEWithLogitsLoss)):
        return BinaryCrossentropy(isinstance(module, nn.BCEWithLogitsLoss), name=name)
    if isinstance(module, (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)):
        return MeanSquaredError(name=name)
    return None

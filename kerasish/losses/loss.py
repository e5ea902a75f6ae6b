"""The base class of all losses: weighting, masking and reduction."""

from typing import Any, Literal, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry, tags, tree
from kerasish.core.names import unique_name
from kerasish.core.tags import copied
from kerasish.core.tensors import DType, Shape, dtype_name, to_tensor, torch_dtype
from kerasish.losses import checks
from kerasish.losses.weighting import blanked, both, divide_or_zero, leading, mask_for, paired

MEAN = "sum_over_batch_size"
REDUCTIONS = (MEAN, "mean", "mean_with_sample_weight", "sum", "none", None)

TargetKind: TypeAlias = Literal["binary", "categorical", "sparse", "quantity"]


class Loss(registry.Configurable):
    """Subclass this and define `call(y_true, y_pred)`, which returns one value for each sample.

    `reduction` says what becomes of the weighted values. "sum_over_batch_size" and "mean" divide their sum by
    their number, padding aside; "mean_with_sample_weight" divides by the sum of the weights; "sum" adds them
    up; None and "none" leave them. Without a `dtype`, the loss has the outputs' type, and at least float32.
    """

    # What metrics need to know in order to read targets and outputs as the loss does.
    target_kind: TargetKind | None = None
    from_logits = False
    ignore_class: int | None = None

    def __init__(self, name: str | None = None, reduction: str | None = MEAN, dtype: DType | None = None):
        self.name = name or unique_name(type(self).__name__)
        self.reduction = arguments.one_of("reduction", reduction, REDUCTIONS)
        self.dtype = None if dtype is None else dtype_name(dtype)

    @property
    def is_custom(self) -> bool:
        """Internal. Whether this loss runs code that is not ours."""
        return not registry.is_builtin(self)

    @property
    def averages_rows(self) -> bool:
        """Internal. Whether the mean over batches is known not to depend on their size."""
        return not self.is_custom and self.reduction != "sum"

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Return the loss of each sample."""
        raise NotImplementedError(f"{type(self).__name__} must define `call(self, y_true, y_pred)`.")

    def __call__(
        self, y_true: tree.Tree, y_pred: tree.Tree, sample_weight: npt.ArrayLike | None = None
    ) -> Tensor:
        """Check arrays, lists or tensors, and return their reduced loss."""
        y_true, y_pred = self._checked(y_true, y_pred)
        if sample_weight is not None:
            sample_weight = to_tensor(sample_weight, device=tree.flatten(y_pred)[0].device)
        return self._reduced(y_true, y_pred, sample_weight, self.reduction or "none")[0]

    def measure(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Internal. Return one number to minimise, and what it was averaged over: None stands for the number of rows.

        No value is read, so the call can be recorded. A loss without a reduction gives its mean.
        """
        if type(self).__call__ is not Loss.__call__:
            return self(*self._arguments(y_true, y_pred), copied(sample_weight)).mean(), None
        reduction = MEAN if self.reduction is None or self.reduction == "none" else self.reduction
        return self._reduced(y_true, y_pred, sample_weight, reduction)

    def sample_losses(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Internal. Return the unweighted losses, fine enough for `sample_weight`, and the mask of those that count."""
        values = to_tensor(self.call(*self._arguments(y_true, y_pred)))
        mask = both(mask_for(values, tags.get_mask(y_pred)), tags.get_mask(values))
        return self._as_float(values), mask

    def check_targets(
        self, y_true: Tensor, output_shape: Shape, mask: Tensor | None = None, first_row: int = 0
    ) -> None:
        """Internal. Refuse targets that cannot be right for outputs of this shape, whose first axis is not looked at.

        Where `mask` is False nothing is checked. Errors count rows from `first_row`.
        """

    def check_outputs(self, y_pred: Tensor) -> None:
        """Internal. Refuse a batch of outputs that shows the last layer to be wrong for this loss."""
        for output in tree.flatten(y_pred):
            checks.check_softmax_width(output)

    def _checked(self, y_true: tree.Tree, y_pred: tree.Tree) -> tuple[Any, Any]:
        """Turn what a user passed into tensors. A custom loss may take several."""
        y_pred = tree.map_structure(to_tensor, y_pred) if _is_nested(y_pred) else to_tensor(y_pred)
        device = tree.flatten(y_pred)[0].device
        if _is_nested(y_true):
            return tree.map_structure(lambda leaf: to_tensor(leaf, device=device), y_true), y_pred
        return None if y_true is None else to_tensor(y_true, device=device), y_pred

    def _as_float(self, tensor: Tensor) -> Tensor:
        natural = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        wanted = torch_dtype(self.dtype) if self.dtype else natural
        return tensor if tensor.dtype == wanted else tensor.to(wanted)

    def _arguments(self, y_true: tree.Tree, y_pred: tree.Tree) -> tuple[Any, Any]:
        """Return what a user's `call` is given: copies, since `y_true *= 0.9` changes a tensor in place."""
        y_true, y_pred = tree.map_structure(copied, (y_true, y_pred))
        if not isinstance(y_true, Tensor) or not isinstance(y_pred, Tensor):
            return tree.map_structure(lambda x: x if x is None else self._as_float(x), (y_true, y_pred))
        mask = tags.get_mask(y_pred)
        y_pred = tags.with_mask(tags.rearranged(self._as_float, y_pred), mask)
        if y_pred.ndim == 1 and y_true.shape == (len(y_pred), 1):
            y_pred = tags.with_mask(tags.rearranged(lambda x: x.unsqueeze(-1), y_pred), mask)
        y_true, y_pred = paired(y_true, y_pred)
        if mask is not None and y_true.shape[: mask.ndim] == mask.shape:
            # Finite padding labels stay, because the user's code may look for them.
            y_true = torch.where(y_true.isfinite(), y_true, blanked(y_true, mask))
        return y_true, y_pred

    def _reduced(
        self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor | None]:
        values, mask = self.sample_losses(y_true, y_pred, weight)
        return reduce_values(values, mask, weight, reduction)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}>"


def reduce_values(
    values: Tensor, mask: Tensor | None, weight: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor | None]:
    """Weigh, mask and reduce the losses of samples. Also return the divisor, if it is not set by shapes."""
    if weight is not None:
        weight = blanked(leading(weight.to(values.dtype), values.shape).expand_as(values), mask)
        values = values * weight
    values = blanked(values, mask)
    if reduction == "none":
        return values, None
    if reduction == "sum" or values.numel() == 0:
        return values.sum(), None
    if reduction == "mean_with_sample_weight" and weight is not None:
        count = weight.sum()
        return divide_or_zero(values.sum(), count), count
    if mask is None:
        return values.mean(), None
    count = leading(mask, values.shape).expand_as(values).sum(dtype=values.dtype)
    return values.sum() / count.clamp(min=1), count


def _is_nested(value: object) -> bool:
    """Whether `value` holds several whole arrays, as opposed to being one array written as a list."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(leaf, Tensor) and leaf.ndim > 0 for leaf in tree.flatten(value))
    return isinstance(value, dict)

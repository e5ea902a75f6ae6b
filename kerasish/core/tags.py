"""What travels with a tensor from layer to loss: its padding mask, and the logits that it came from."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerasish.core import torch_private


class Logits(NamedTuple):
    """The input of the sigmoid or softmax that produced a tensor."""

    scores: Tensor
    activation: Literal["sigmoid", "softmax"]


def get_mask(tensor: object) -> Tensor | None:
    """Return the boolean mask of the first axes that is False where `tensor` is padding, if it has one."""
    return getattr(tensor, "_keras_mask", None)


def get_fine_mask(tensor: object) -> Tensor | None:
    """Return a mask with all of `tensor`'s axes, if its first axes cannot tell, as after a transposition."""
    return getattr(tensor, "_fine_mask", None)


def is_padded(tensor: object) -> bool:
    """Whether `tensor` has a mask of either kind."""
    return getattr(tensor, "_keras_mask", None) is not None or getattr(tensor, "_fine_mask", None) is not None


def set_masks(tensor: Any, mask: Tensor | None, fine_mask: Tensor | None = None) -> None:
    """Put masks on `tensor` itself, for every layer that reads it from now on."""
    tensor._keras_mask, tensor._fine_mask = mask, fine_mask


def with_mask(tensor: Tensor, mask: Tensor | None, fine_mask: Tensor | None = None) -> Tensor:
    """Return `tensor` with this mask. The original keeps its own, since other layers may read it too."""
    if get_mask(tensor) is mask and get_fine_mask(tensor) is fine_mask:
        return tensor
    alias = tensor.view_as(tensor)
    set_masks(alias, mask, fine_mask)
    return _with_logits_of(tensor, alias, lambda scores: scores)


def drop_mask(tensor: Any) -> None:
    """Take the mask off `tensor` itself."""
    if is_padded(tensor):
        set_masks(tensor, None)


def get_logits(tensor: Any, axis: int | None = -1) -> Logits | None:
    """Return the logits that `tensor` came from, unless either has been changed in place since.

    Those of a softmax count only if it ran over `axis`. None stands for any.
    """
    logits, own_axis = _logits_and_axis(tensor)
    if logits is None or axis is None or logits.activation == "sigmoid":
        return logits
    return logits if axis in (own_axis, own_axis + tensor.ndim) else None


def class_axis(tensor: Tensor) -> int:
    """Return the axis of the softmax that `tensor` came from, counted from the end."""
    return _logits_and_axis(tensor)[1]


def has_own_logits(tensor: object) -> bool:
    """Whether logits were noted on this very tensor."""
    return getattr(tensor, "_logits", None) is not None


def may_have_logits(tensor: object) -> bool:
    """Whether logits were noted on this tensor, or on the one that it is a view of."""
    if type(tensor) is Tensor and not torch.compiler.is_compiling():
        return hasattr(tensor, "_logits") or hasattr(torch_private.view_base(tensor), "_logits")
    return has_own_logits(tensor)


def with_logits(probabilities: Tensor, logits: Logits, axis: int = -1) -> Tensor:
    """Note on a fresh tensor the logits that it came from, so that a cross-entropy can start from them."""
    tagged: Any = probabilities
    tagged._logits = logits, axis if axis < 0 else axis - tagged.ndim, _versions(probabilities, logits)
    return probabilities


def _logits_and_axis(tensor: Any) -> tuple[Logits | None, int]:
    if has_own_logits(tensor):
        logits, axis, versions = tensor._logits
        return logits if versions == _versions(tensor, logits) else None, axis
    return _of_view(tensor, torch_private.view_base(tensor)) if may_have_logits(tensor) else (None, -1)


def _of_view(view: Tensor, base: Tensor) -> tuple[Logits | None, int]:
    """A view that was taken outside any layer has the same view of the logits."""
    logits, axis = _logits_and_axis(base)
    if logits is None or logits.scores.stride() != base.stride() or view.dtype is not base.dtype:
        return None, -1
    if logits.activation == "softmax":
        classes = base.shape[axis], base.stride(axis)
        axes = [i for i in range(-view.ndim, 0) if (view.shape[i], view.stride(i)) == classes]
        if not axes:
            return None, -1
        axis = axes[-1]
    offset = logits.scores.storage_offset() + view.storage_offset()
    return logits._replace(scores=logits.scores.as_strided(view.shape, view.stride(), offset)), axis


def _with_logits_of(tensor: Tensor, result: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    logits, axis = _logits_and_axis(tensor)
    if logits is None or result is tensor:
        return result
    return with_logits(result, Logits(function(logits.scores), logits.activation), axis)


def rearranged(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply a function that only moves or selects elements, and keep the logits where they still hold."""
    result, (logits, axis) = function(tensor), _logits_and_axis(tensor)
    if logits is not None and logits.activation == "softmax" and not _keeps_axes(tensor, result, axis):
        return result
    return _with_logits_of(tensor, result, function)


def _keeps_axes(before: Tensor, after: Tensor, first: int) -> bool:
    """Whether `after` is a cast, or a view in which the axes from `first` on are whole."""
    if after.shape[first:] != before.shape[first:] or after.stride()[first:] != before.stride()[first:]:
        return False
    return after.dtype is not before.dtype or torch_private.view_base(after) is torch_private.view_base(
        before
    )


def _versions(probabilities: Tensor, logits: Logits) -> tuple[int, int]:
    if torch.compiler.is_compiling() or probabilities.is_inference() or logits.scores.is_inference():
        return 0, 0
    return torch_private.version(probabilities), torch_private.version(logits.scores)


def _mapped(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    result = function(tensor)
    if result is not tensor and is_padded(tensor):
        set_masks(result, get_mask(tensor), get_fine_mask(tensor))
    return _with_logits_of(tensor, result, function) if result.is_floating_point() else result


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(device, dtype)` with its mask and logits."""
    result = _mapped(tensor, lambda x: x.to(device, dtype))
    if is_padded(result) and result.device != tensor.device:
        set_masks(
            result, *(m if m is None else m.to(device) for m in (get_mask(result), get_fine_mask(result)))
        )
    return result


def copied(value: Any) -> Any:
    """Return an array, or a tensor with its mask and logits, in memory of its own. Anything else stays."""
    if isinstance(value, Tensor):
        return _mapped(value, Tensor.clone)
    return value.copy() if isinstance(value, np.ndarray) else value


def detached(value: Any) -> Any:
    """Return a tensor outside autograd's graph, with its mask and logits."""
    return _mapped(value, Tensor.detach) if isinstance(value, Tensor) and value.requires_grad else value

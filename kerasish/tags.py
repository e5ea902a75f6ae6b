"""What travels with a tensor from layer to loss: its padding mask, and the logits that it came from."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kerasish import torch_private


class Logits(NamedTuple):
    """The input of the sigmoid, or of the softmax over the last axis, that produced a tensor."""

    scores: Tensor
    activation: Literal["sigmoid", "softmax"]


def get_mask(tensor: object) -> Tensor | None:
    """Return the boolean mask that is False where `tensor` is padding, if it has one."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Return `tensor` with this mask. The original keeps its own, since other layers may read it too."""
    if get_mask(tensor) is mask:
        return tensor
    alias: Any = tensor.view_as(tensor)
    alias._keras_mask = mask
    logits = get_logits(tensor)
    return alias if logits is None else with_logits(alias, logits)


def drop_mask(tensor: Any) -> None:
    """Take the mask off `tensor` itself, for every layer that reads it from now on."""
    if get_mask(tensor) is not None:
        tensor._keras_mask = None


def get_logits(tensor: Any) -> Logits | None:
    """Return the logits that `tensor` came from, unless either has been changed in place since."""
    logits, versions = getattr(tensor, "_logits", (None, None))
    return logits if logits is not None and versions == _versions(tensor, logits) else None


def with_logits(probabilities: Tensor, logits: Logits) -> Tensor:
    """Note on a fresh tensor the logits that it came from, so that a cross-entropy can start from them."""
    tagged: Any = probabilities
    tagged._logits = logits, _versions(probabilities, logits)
    return probabilities


def rearranged(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply a function that only moves or selects elements, and keep the logits where they still hold."""
    result, logits = function(tensor), get_logits(tensor)
    if logits is None or result is tensor:
        return result
    if logits.activation == "softmax" and not _keeps_last_axis(tensor, result):
        return result
    return with_logits(result, Logits(function(logits.scores), logits.activation))


def _keeps_last_axis(before: Tensor, after: Tensor) -> bool:
    """Whether `after` is a view whose rows are whole rows of `before`."""
    same_rows = after.shape[-1:] == before.shape[-1:] and after.stride()[-1:] == before.stride()[-1:]
    return same_rows and torch_private.view_base(after) is torch_private.view_base(before)


def _versions(probabilities: Tensor, logits: Logits) -> tuple[int, int]:
    if torch.compiler.is_compiling() or probabilities.is_inference() or logits.scores.is_inference():
        return 0, 0
    return torch_private.version(probabilities), torch_private.version(logits.scores)


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(device, dtype)` with its logits."""
    result, logits = tensor.to(device, dtype), get_logits(tensor)
    if logits is None or result is tensor or not dtype.is_floating_point:
        return result
    return with_logits(result, Logits(logits.scores.to(device, dtype), logits.activation))


def detached(value: Any) -> Any:
    """Return a tensor outside autograd's graph, with its mask and logits."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return value
    return with_mask(rearranged(Tensor.detach, value), get_mask(value))

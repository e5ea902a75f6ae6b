"""Changes of order that spare work in the forward and in the backward pass, made before autograd sees them."""

from typing import Any

import torch
from torch import Tensor

from kerasish.core import torch_private


class PoolBeforeRelu(torch.overrides.TorchFunctionMode):
    """The largest of some ReLUs is the ReLU of the largest, which is a quarter of the work.

    The first ReLU stays in the recording only if something else reads it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_relu: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.max_pool2d and args and (scores := self._before_relu(args[0])) is not None:
            # A copy, since the caller may change it and the ReLU's backward pass reads it.
            return torch.relu(function(scores, *args[1:], **(kwargs or {}))).clone()
        result = function(*args, **(kwargs or {}))
        if function is torch.relu and args:
            self._last_relu = args[0], result, torch_private.version(args[0])
        return result

    def _before_relu(self, x: Tensor) -> Tensor | None:
        """Return the scores, if `x` is the last ReLU's result with its channels moved to the front."""
        if self._last_relu is None or x.ndim != 4:
            return None
        scores, result, version = self._last_relu
        is_unchanged = torch_private.version(scores) == version and torch_private.version(result) == 0
        if not (is_unchanged and result.ndim == 4 and torch_private.view_base(x) is result):
            return None
        moved = result.movedim(-1, 1)
        is_moved = _layout(x) == _layout(moved)
        is_tracked_alike = x.requires_grad == result.requires_grad == scores.requires_grad
        return scores.movedim(-1, 1) if is_moved and is_tracked_alike else None


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.storage_offset()

"""Weights that one kernel call can update together."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kerasish.core import gpu
from kerasish.core.torch_private import (
    foreach_add_,
    foreach_addcdiv_,
    foreach_addcmul_,
    foreach_copy_,
    foreach_mul,
    foreach_mul_,
)

# Tuples and lists both occur, and the kernels take either.
Tensors = list[Tensor] | tuple[Tensor, ...]
# A number that may differ at each step. It is a tensor where a recording would freeze a float.
Factor = float | Tensor


def describe(weight: Tensor) -> str:
    """Name a weight in an error."""
    name = f"'{weight.path}' " if hasattr(weight, "path") else ""
    return f"the weight {name}of shape {tuple(weight.shape)}"


def has_layout_of(tensor: Tensor, weight: Tensor) -> bool:
    """Whether a kernel can walk the memory of both side by side."""
    return (
        tensor.stride() == weight.stride() and tensor.dtype == weight.dtype and tensor.device == weight.device
    )


def in_layout_of(tensor: Tensor, weight: Tensor) -> Tensor:
    """Return the tensor with the weight's strides, type and device."""
    return tensor if has_layout_of(tensor, weight) else torch.empty_like(weight).copy_(tensor)


class _OnDemand(dict[str, list[Tensor]]):
    def __init__(self, make: Callable[[str], list[Tensor]]) -> None:
        self.make = make

    def __missing__(self, key: str) -> list[Tensor]:
        # What is made during a step outlives it, so it must not be an inference tensor.
        with torch.inference_mode(False):
            self[key] = self.make(key)
        return self[key]


class Group:
    """Weights of one type and device that began training at the same iteration, `joined`.

    `slots[name]` lists their slots, and `scratch[name]` work space of the same layout that is used again.
    """

    def __init__(self, weights: list[Tensor], joined: int, slot: Callable[[Tensor, str], Tensor]) -> None:
        self.weights, self.joined = weights, joined
        self.positions: list[int] = []
        self.decayed: list[Tensor] = []
        self.slots = _OnDemand(lambda name: [slot(weight, name) for weight in weights])
        self.scratch = _OnDemand(lambda name: [torch.empty_like(weight) for weight in weights])
        self.dtype, self.device = weights[0].dtype, weights[0].device
        self.on_cpu = self.device.type == "cpu"
        # Eager steps on a GPU take their factors as a graph does, so that both round alike.
        self.takes_tensors = self.dtype is torch.float32 and gpu.is_gpu(self.device)
        # A Python number costs a foreach kernel a conversion per tensor, which is most of a small update.
        self.constant = functools.lru_cache(16)(functools.partial(_scalar, self.dtype, self.device))
        self.ones = [self.constant(1.0)] * len(weights)
        # At this step count a fused kernel applies no bias correction, so the rate can carry Keras's.
        self.late_steps = [_scalar(torch.float32, self.device, 1e18)] * len(weights)

    def copy(self, tensors: Tensors, name: str = "work") -> list[Tensor]:
        """Return scratch space that holds these values."""
        foreach_copy_(self.scratch[name], tensors)
        return self.scratch[name]

    def factor(self, number: float) -> Factor:
        """Return a number in the form that this group's kernels take."""
        return _scalar(self.dtype, self.device, number) if self.takes_tensors else number

    def add(
        self, targets: Tensors, factor: Factor, values: Tensors, times: Tensors = (), over: Tensors = ()
    ) -> None:
        """Add `factor * values` in place, multiplied by `times` or divided by `over` if one is given."""
        if isinstance(factor, Tensor):
            values, factor = foreach_mul(values, factor), 1
        if times:
            foreach_addcmul_(targets, values, times, factor)
        elif over:
            foreach_addcdiv_(targets, values, over, factor)
        else:
            foreach_add_(targets, values, alpha=factor)

    def scale(self, tensors: Tensors, factor: float) -> None:
        """Multiply in place by a number that seldom changes."""
        foreach_mul_(tensors, self.constant(factor))

    def shift(self, tensors: Tensors, amount: float) -> None:
        """Add a number in place."""
        if self.on_cpu:
            foreach_add_(tensors, self.ones, alpha=amount)
        else:  # Elsewhere only tensors of equal shapes share one launch.
            foreach_add_(tensors, amount)


def _scalar(dtype: torch.dtype, device: torch.device, value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=torch.promote_types(dtype, torch.float32), device=device)

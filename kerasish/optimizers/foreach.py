"""Lists of tensors that stand in for one, so that a rule written for one weight updates many in each kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from kerasish.core import gpu
from kerasish.core import torch_private as kernels

# Tuples and lists both occur, and the kernels take either.
Tensors = list[Tensor] | tuple[Tensor, ...]
# A number that may differ at each step. It is a tensor where a recording would freeze a float.
Factor = float | Tensor


def in_layout_of(tensor: Tensor, weight: Tensor) -> Tensor:
    """Return the tensor with the weight's strides, type and device, so that a kernel can walk both side by side."""
    if tensor.stride() == weight.stride() and tensor.dtype == weight.dtype and tensor.device == weight.device:
        return tensor
    return torch.empty_like(weight).copy_(tensor)


class Group:
    """Weights of one type and device that began training at the same iteration, `joined`."""

    def __init__(self, weights: list[Tensor], joined: int, slot: Callable[[Tensor, str], Tensor]) -> None:
        self.weights, self.joined = weights, joined
        self.slots = functools.cache(lambda name: [slot(weight, name) for weight in weights])
        self.positions: list[int] = []
        self.decayed: list[Tensor] = []
        self.scratch: list[Tensors] = []
        self._gradients: list[Tensor] = []
        self.dtype, self.device = weights[0].dtype, weights[0].device
        self.on_cpu = self.device.type == "cpu"
        # Eager steps on a GPU take their factors as a graph does, so that both round alike.
        self.takes_tensors = self.dtype is torch.float32 and gpu.is_gpu(self.device)
        # A Python number costs a foreach kernel a conversion per tensor, which is most of a small update.
        self.constant = functools.lru_cache(16)(functools.partial(_scalar, self.dtype, self.device))
        self.ones = [self.constant(1.0)] * len(weights)
        # At this step count a fused kernel applies no bias correction, so the rate can carry Keras's.
        self.late_steps = [_scalar(torch.float32, self.device, 1e18)] * len(weights)

    def slot(self, name: str) -> TensorList:
        return TensorList(self.slots(name), self)

    def factor(self, number: Factor) -> Factor:
        """Return a number in the form that this group's kernels take."""
        if self.takes_tensors and not isinstance(number, Tensor):
            return _scalar(self.dtype, self.device, number)
        return number

    def empty(self) -> list[Tensor]:
        """Return tensors like the weights. They outlive the step, so they must not be inference tensors."""
        with torch.inference_mode(False):
            return [torch.empty_like(weight) for weight in self.weights]

    def temporary(self) -> Temporary:
        """Return scratch space. New memory at each step would cost more than the arithmetic."""
        return Temporary(self.scratch.pop() if self.scratch else self.empty(), self)

    def own_gradients(self, gradients: Tensors) -> list[Tensor]:
        """Return a copy that may be changed, in the same memory at each step."""
        self._gradients = self._gradients or self.empty()
        kernels.foreach_copy_(self._gradients, gradients)
        return self._gradients


def _scalar(dtype: torch.dtype, device: torch.device, value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=torch.promote_types(dtype, torch.float32), device=device)


@dataclasses.dataclass(slots=True)
class Product:
    """`factor * values`, perhaps times or over `others`. Adding it to a list takes a single kernel."""

    factor: Factor
    values: TensorList
    others: TensorList | None = None
    kernel: Any = kernels.foreach_addcmul_

    def __rmul__(self, factor: float) -> Product:
        return Product(factor * self.factor, self.values, self.others, self.kernel)

    def __mul__(self, others: TensorList) -> Product:
        return NotImplemented if self.others else Product(self.factor, self.values, others)

    def __truediv__(self, others: TensorList) -> Product:
        divide = kernels.foreach_addcdiv_
        return NotImplemented if self.others else Product(self.factor, self.values, others, divide)


@dataclasses.dataclass(slots=True, eq=False)
class TensorList:
    """A tensor for each weight of a group. It has those operators of `Tensor` that the rules use."""

    tensors: Tensors
    group: Group

    def __iadd__(self, term: Product | TensorList | float, sign: int = 1) -> Self:
        if isinstance(term, Product):
            factor, values = term.factor, term.values.tensors
            if isinstance(factor, Tensor):
                factor, values = 1, kernels.foreach_mul(values, factor)
            if term.others:
                term.kernel(self.tensors, values, term.others.tensors, sign * factor)
            else:
                kernels.foreach_add_(self.tensors, values, alpha=sign * factor)
        elif isinstance(term, TensorList):
            kernels.foreach_add_(self.tensors, term.tensors, alpha=sign)
        elif self.group.on_cpu:
            kernels.foreach_add_(self.tensors, self.group.ones, alpha=sign * term)
        else:  # Elsewhere only tensors of equal shapes share one launch.
            kernels.foreach_add_(self.tensors, sign * term)
        return self

    def __isub__(self, term: Product | TensorList) -> Self:
        return self.__iadd__(term, -1)

    def __imul__(self, other: TensorList | Factor) -> Self:
        if isinstance(other, (int, float)):
            other = self.group.constant(other)
        kernels.foreach_mul_(self.tensors, other.tensors if isinstance(other, TensorList) else other)
        return self

    def lerp_(self, ends: TensorList, share: float) -> None:
        kernels.foreach_lerp_(self.tensors, ends.tensors, share)

    def clamp_min_(self, least: TensorList | float) -> Self:
        if isinstance(least, TensorList):
            kernels.foreach_maximum_(self.tensors, least.tensors)
        else:
            kernels.foreach_clamp_min_(self.tensors, least)
        return self

    def __rmul__(self, factor: float) -> Product:
        return Product(factor, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`tensor * list`, which would reach `__rmul__` only by way of a slow exception."""
        return Product(*args) if function.__name__ in ("mul", "__mul__") else NotImplemented

    def __pow__(self, exponent: int) -> Product:
        return Product(1, self, self) if exponent == 2 else NotImplemented

    def __add__(self, number: float) -> TensorList:
        if self._is_worth_a_loop():
            return self._looped(torch.add, self.group.constant(number))
        return self._result().__iadd__(number)

    def __sub__(self, term: Product) -> TensorList:
        return self._result().__iadd__(term, -1)

    def __mul__(self, other: TensorList | Factor) -> TensorList:
        return self._result().__imul__(other)

    def __truediv__(self, divisors: TensorList) -> TensorList:
        return self._result(kernels.foreach_div_, divisors.tensors)

    def sqrt(self) -> TensorList:
        return self._looped(torch.sqrt) if self._is_worth_a_loop() else self._result(kernels.foreach_sqrt_)

    def rsqrt(self) -> TensorList:
        return self._result(kernels.foreach_rsqrt_)

    def abs(self) -> TensorList:
        return self._looped(torch.abs) if self._is_worth_a_loop() else self._result(kernels.foreach_abs_)

    def _result(self, kernel: Any = None, *args: Any) -> TensorList:
        """Run an in-place kernel on a copy in scratch space."""
        if not isinstance(result := self, Temporary):
            kernels.foreach_copy_((result := self.group.temporary()).tensors, self.tensors)
        if kernel:
            kernel(result.tensors, *args)
        return result

    def _is_worth_a_loop(self) -> bool:
        """A CPU's foreach kernels only loop. A loop of our own, with `out=`, saves the copy."""
        return self.group.on_cpu and not (self.group.takes_tensors or isinstance(self, Temporary))

    def _looped(self, function: Any, *args: Any) -> TensorList:
        result = self.group.temporary()
        for tensor, out in zip(self.tensors, result.tensors, strict=True):
            function(tensor, *args, out=out)
        return result


class Temporary(TensorList):
    """The result of an operator. The next one works on it in place, so a rule may name it only to read it."""

    def __del__(self) -> None:
        self.group.scratch.append(self.tensors)

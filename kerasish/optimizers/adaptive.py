"""Optimizers that divide by the root of the squared gradients, with epsilon inside the root."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.core.torch_private import (
    foreach_add_,
    foreach_addcmul_,
    foreach_clamp_min_,
    foreach_div_,
    foreach_lerp_,
    foreach_mul_,
    foreach_rsqrt_,
    fused_adagrad_,
)
from kerasish.optimizers.group import Factor, Group, Tensors
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.state import Rate


def _inverse_root(group: Group, squares: Tensors, epsilon: float, scratch: str = "work") -> list[Tensor]:
    """Return 1 / sqrt(squares + epsilon) in scratch space."""
    result = group.copy(squares, scratch)
    group.shift(result, epsilon)
    foreach_rsqrt_(result)
    return result


def _average_squares(group: Group, averages: Tensors, values: Tensors, rho: float) -> None:
    group.scale(averages, rho)
    foreach_addcmul_(averages, values, values, 1 - rho)


@registry.register("optimizers")
class RMSprop(Optimizer):
    """Steps scaled by a moving mean of the squared gradient. `Optimizer` describes the other arguments.

    v = rho * v + (1 - rho) * g²; `centered` then subtracts the square of a like mean of g
    m = momentum * m + rate * g / sqrt(v + epsilon)
    w -= m
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = number("rho", rho, 0, 1)
        self.momentum = number("momentum", momentum, 0, 1)
        self.epsilon = number("epsilon", epsilon, 0, bounds="()")
        self.centered = centered

    def _rule_slots(self) -> list[tuple[str, ...]]:
        used = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return [(name,) for name in used if used[name]]

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        plain = not (self.momentum or self.centered) and self.rho < 1
        if plain and group.on_cpu and not isinstance(factors[0], Tensor) and group.dtype.itemsize >= 4:
            return self._fused_rule(group, gradients, -factors[0])
        v = group.slots["velocity"]
        _average_squares(group, v, gradients, self.rho)
        if self.centered:
            means, v = group.slots["average_gradient"], group.copy(v)
            foreach_lerp_(means, gradients, 1 - self.rho)
            foreach_addcmul_(v, means, means, -1)
            foreach_clamp_min_(v, 0)  # Rounding takes the variance of a steady gradient below zero.
        scales = _inverse_root(group, v, self.epsilon)
        if self.momentum:
            m = group.slots["momentum"]
            group.scale(m, self.momentum)
            group.add(m, -factors[0], gradients, times=scales)
            foreach_add_(group.weights, m, alpha=-1)
        else:
            group.add(group.weights, factors[0], gradients, times=scales)

    def _fused_rule(self, group: Group, gradients: Tensors, rate: float) -> None:
        """The same step in three passes over memory and with no scratch space, by way of Adagrad's kernel.

        That kernel does s += g² and w -= rate * g / sqrt(s). It gets s = (rho * v + epsilon) / (1 - rho),
        which it turns into (new v + epsilon) / (1 - rho). Between steps the slot is plain v.
        """
        v, share = group.slots["velocity"], 1 - self.rho
        there, back = group.constant(self.epsilon / share), group.constant(-self.epsilon)
        for slot in v:
            torch.add(there, slot, alpha=self.rho / share, out=slot)
        fused_adagrad_(
            group.weights,
            gradients,
            v,
            group.late_steps,
            lr=rate / share**0.5,
            lr_decay=0.0,
            weight_decay=0.0,
            eps=0.0,
            maximize=False,
        )
        for slot in v:
            torch.add(back, slot, alpha=share, out=slot)


@registry.register("optimizers")
class Adagrad(Optimizer):
    """Steps scaled by the sum of all squared gradients. `Optimizer` describes the other arguments.

    s += g², starting from `initial_accumulator_value`
    w -= rate * g / sqrt(s + epsilon)
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.initial_accumulator_value = number("initial_accumulator_value", initial_accumulator_value, 0)
        self.epsilon = number("epsilon", epsilon, 0)

    def _rule_slots(self) -> list[tuple[str, ...]]:
        return [("accumulator",)]

    def _initial(self, weight: Tensor, name: str) -> Tensor:
        slot = super()._initial(weight, name)
        return slot.fill_(self.initial_accumulator_value) if name == "accumulator" else slot

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        s = group.slots["accumulator"]
        foreach_addcmul_(s, gradients, gradients)
        group.add(group.weights, factors[0], gradients, times=_inverse_root(group, s, self.epsilon))


@registry.register("optimizers")
class Adadelta(Optimizer):
    """Steps scaled by the size of recent steps. `Optimizer` describes the other arguments.

    v = rho * v + (1 - rho) * g²
    delta = g * sqrt(d + epsilon) / sqrt(v + epsilon)
    d = rho * d + (1 - rho) * delta²
    w -= rate * delta

    The paper has no rate. For its method, pass `learning_rate=1.0`.
    """

    def __init__(
        self, learning_rate: Rate = 0.001, rho: float = 0.95, epsilon: float = 1e-7, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho = number("rho", rho, 0, 1)
        self.epsilon = number("epsilon", epsilon, 0, bounds="()")

    def _rule_slots(self) -> list[tuple[str, ...]]:
        return [("accumulated_grad", "accumulated_delta_var")]

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        v, d = group.slots["accumulated_grad"], group.slots["accumulated_delta_var"]
        _average_squares(group, v, gradients, self.rho)
        deltas = _inverse_root(group, v, self.epsilon, "delta")
        foreach_div_(deltas, _inverse_root(group, d, self.epsilon))
        foreach_mul_(deltas, gradients)
        _average_squares(group, d, deltas, self.rho)
        group.add(group.weights, factors[0], deltas)

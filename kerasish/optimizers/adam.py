"""Adam and its relatives. Their t counts a weight's updates from 1."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.core.torch_private import fused_adam_
from kerasish.optimizers.foreach import Factor, Group, Tensors
from kerasish.optimizers.optimizer import Optimizer, Rate, Slot


class _Moments(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = number("beta_1", beta_1, 0, 1, "[)")
        self.beta_2 = number("beta_2", beta_2, 0, 1, "[)")
        self.epsilon = number("epsilon", epsilon, 0)


@registry.register("optimizers")
class Adam(_Moments):
    """Steps scaled by moving moments of the gradient. `Optimizer` describes the other arguments.

    m = beta_1 * m + (1 - beta_1) * g
    v = beta_2 * v + (1 - beta_2) * g²; `amsgrad` then divides by the largest v so far
    w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.amsgrad = amsgrad

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity"), ("velocity_hat",)] if self.amsgrad else [("momentum", "velocity")]

    def kerasish_factors(self, rate: float, t: int) -> Sequence[float]:
        return (rate * math.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t),)

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, step_size: Factor) -> None:
        m, v = slot("momentum"), slot("velocity")
        m *= self.beta_1
        m += (1 - self.beta_1) * g
        v *= self.beta_2
        v += (1 - self.beta_2) * g**2
        if self.amsgrad:
            v = slot("velocity_hat").clamp_min_(v)
        w -= step_size * m / (v.sqrt() + self.epsilon)

    def kerasish_fused(self, group: Group, gradients: Tensors, factor: Factor) -> bool:
        """The same in one pass over memory."""
        fused_adam_(
            group.weights,
            gradients,
            group.slots("momentum"),
            group.slots("velocity"),
            group.slots("velocity_hat") if self.amsgrad else (),
            group.late_steps,
            lr=factor,
            beta1=self.beta_1,
            beta2=self.beta_2,
            eps=self.epsilon,
            amsgrad=bool(self.amsgrad),
            weight_decay=0.0,
            maximize=False,
        )
        return True


@registry.register("optimizers")
class AdamW(Adam):
    """Adam with weight decay on by default."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        weight_decay = number("weight_decay", weight_decay, 0)
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay=weight_decay, **kwargs)


@registry.register("optimizers")
class Adamax(_Moments):
    """Adam with the infinity norm. `Optimizer` describes the other arguments.

    m = beta_1 * m + (1 - beta_1) * g
    u = max(beta_2 * u, |g|)
    w -= rate / (1 - beta_1^t) * m / (u + epsilon)
    """

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("momentum", "norm")]

    def kerasish_factors(self, rate: float, t: int) -> Sequence[float]:
        return (rate / (1 - self.beta_1**t),)

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, step_size: Factor) -> None:
        m, u = slot("momentum"), slot("norm")
        m.lerp_(g, 1 - self.beta_1)
        u *= self.beta_2
        u.clamp_min_(g.abs())
        w -= step_size * m / (u + self.epsilon)


@registry.register("optimizers")
class Nadam(_Moments):
    """Adam with Nesterov momentum. `Optimizer` describes the other arguments.

    m and v are Adam's, mu(t) = beta_1 * (1 - 0.96^t / 2), and P(t) = mu(1) * ... * mu(t)
    ahead = mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
    w -= rate * ahead / (sqrt(v / (1 - beta_2^t)) + epsilon)
    """

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity")]

    def kerasish_derived(self) -> list[Tensor]:
        return [torch.tensor(_product(self.beta_1, self.kerasish_state.updates()))]

    def kerasish_factors(self, rate: float, t: int) -> Sequence[float]:
        of_m = self.beta_1 * _ramp(t + 1) / (1 - _product(self.beta_1, t + 1))
        of_g = (1 - self.beta_1 * _ramp(t)) / (1 - _product(self.beta_1, t))
        return 1 / math.sqrt(1 - self.beta_2**t), rate * of_m, rate * of_g

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, *factors: Factor) -> None:
        (correction, of_m, of_g), m, v = factors, slot("momentum"), slot("velocity")
        m.lerp_(g, 1 - self.beta_1)
        v *= self.beta_2
        v += (1 - self.beta_2) * g**2
        divisor = v.sqrt() * correction + self.epsilon
        w -= of_m * m / divisor
        w -= of_g * g / divisor


def _product(beta_1: float, t: int) -> float:
    return beta_1**t * _ramp_product(min(t, 1000))  # Later factors round to 1.


def _ramp(t: int) -> float:
    return 1 - 0.96**t / 2


@functools.cache
def _ramp_product(t: int) -> float:
    return math.prod(map(_ramp, range(1, t + 1)))

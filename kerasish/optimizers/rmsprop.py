"""RMSprop. As in Keras, epsilon is inside the root."""

import functools
from typing import Any

import torch
from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.core.torch_private import fused_adagrad_
from kerasish.optimizers.foreach import Factor, Group, Tensors
from kerasish.optimizers.optimizer import Optimizer, Rate, Slot

_adagrad_ = functools.partial(fused_adagrad_, lr_decay=0.0, weight_decay=0.0, eps=0.0, maximize=False)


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

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        used = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return [(name,) for name in used if used[name]]

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, rate: Factor) -> None:
        v = slot("velocity")
        v *= self.rho
        v += (1 - self.rho) * g**2
        if self.centered:
            mean = slot("average_gradient")
            mean.lerp_(g, 1 - self.rho)
            v = (v - mean**2).clamp_min_(0)  # Rounding takes the variance of a steady gradient below zero.
        step = rate * g * (v + self.epsilon).rsqrt()
        if self.momentum:
            m = slot("momentum")
            m *= self.momentum
            m += step
            w -= m
        else:
            w -= step

    def kerasish_fused(self, group: Group, gradients: Tensors, factor: Factor) -> bool:
        """The same step in three passes over memory and with no scratch space, by way of Adagrad's kernel.

        That kernel does s += g² and w -= rate * g / sqrt(s). It gets s = (rho * v + epsilon) / (1 - rho),
        which it turns into (new v + epsilon) / (1 - rho). Between steps the slot is plain v.
        """
        is_plain = not (self.momentum or self.centered) and self.rho < 1
        if not (is_plain and group.on_cpu and group.dtype.itemsize >= 4) or isinstance(factor, Tensor):
            return False
        v, share = group.slots("velocity"), 1 - self.rho
        there, back = group.constant(self.epsilon / share), group.constant(-self.epsilon)
        for slot in v:
            torch.add(there, slot, alpha=self.rho / share, out=slot)
        _adagrad_(group.weights, gradients, v, group.late_steps, lr=factor / share**0.5)
        for slot in v:
            torch.add(back, slot, alpha=share, out=slot)
        return True

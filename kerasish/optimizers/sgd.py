"""Gradient descent."""

from typing import Any

from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.optimizers.foreach import Factor
from kerasish.optimizers.optimizer import Optimizer, Rate, Slot


@registry.register("optimizers")
class SGD(Optimizer):
    """Gradient descent with momentum. `Optimizer` describes the other arguments.

    m = momentum * m - rate * g
    w += m, or with `nesterov`, w += momentum * m - rate * g
    """

    def __init__(
        self, learning_rate: Rate = 0.01, momentum: float = 0.0, nesterov: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum = number("momentum", momentum, 0, 1)
        self.nesterov = nesterov

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("momentum",)] if self.momentum else []

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, rate: Factor) -> None:
        if self.nesterov or not self.momentum:
            w -= rate * g
        if self.momentum:
            m = slot("momentum")
            m *= self.momentum
            m -= rate * g
            w += self.momentum * m if self.nesterov else m

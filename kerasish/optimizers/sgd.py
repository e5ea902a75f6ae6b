"""Gradient descent."""

from collections.abc import Sequence
from typing import Any

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.core.torch_private import foreach_add_
from kerasish.optimizers.group import Factor, Group, Tensors
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.state import Rate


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

    def _rule_slots(self) -> list[tuple[str, ...]]:
        return [("momentum",)] if self.momentum else []

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        if self.nesterov or not self.momentum:
            group.add(group.weights, factors[0], gradients)
        if self.momentum:
            m = group.slots["momentum"]
            group.scale(m, self.momentum)
            group.add(m, factors[0], gradients)
            foreach_add_(group.weights, m, alpha=self.momentum if self.nesterov else 1)

"""Adagrad, and Adadelta, which lets it forget. As in Keras, epsilon is inside the root."""

from typing import Any

from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.optimizers.foreach import Factor
from kerasish.optimizers.optimizer import Optimizer, Rate, Slot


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

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("accumulator",)]

    def kerasish_initial(self, name: str) -> float:
        return self.initial_accumulator_value if name == "accumulator" else 0

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, rate: Factor) -> None:
        s = slot("accumulator")
        s += g**2
        w -= rate * g * (s + self.epsilon).rsqrt()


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

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        return [("accumulated_grad", "accumulated_delta_var")]

    def kerasish_rule(self, w: Tensor, g: Tensor, slot: Slot, rate: Factor) -> None:
        v, d = slot("accumulated_grad"), slot("accumulated_delta_var")
        v *= self.rho
        v += (1 - self.rho) * g**2
        delta = (v + self.epsilon).rsqrt() / (d + self.epsilon).rsqrt() * g
        d *= self.rho
        d += (1 - self.rho) * delta**2
        w -= rate * delta

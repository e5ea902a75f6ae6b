"""Activation functions as layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kerasish import activations
from kerasish.layers import probing
from kerasish.layers.layer import Elementwise
from kerasish.layers.spec import Spec
from kerasish.registry import is_builtin, register
from kerasish.tensors import Shape


def activated_shape(activation: Callable[[Tensor], Tensor], shape: Shape) -> Shape:
    """Return the shape after an activation. Only `glu` and users' functions can change it."""
    if is_builtin(activation) and activation is not activations.glu:
        return tuple(shape)
    dtype = next((str(w.dtype)[6:] for w in getattr(activation, "parameters", list)()), "float32")
    return probing.probe(activation, (Spec(shape, dtype),), {})._shape


@register("layers")
class Activation(Elementwise):
    """Applies an activation, given as a name, a function or `SomeAutogradFunction.apply`."""

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activations.get(activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return activated_shape(self.activation, input_shape)

"""Activation functions: Keras's, and the transfer functions of the classic networks."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from kerasish.core import arguments, registry
from kerasish.ops import nonlinear
from kerasish.ops.dispatch import Floats, operation

Activation: TypeAlias = Callable[..., Tensor]


def _activation(formula: Activation, *aliases: str) -> Activation:
    """Publish a formula here. It is an object of its own, so that a config names it as an activation."""
    public = operation(inspect.unwrap(formula), formula.__name__, "activations")
    public.__module__ = __name__
    return registry.register("activations", *aliases)(public)


celu = _activation(nonlinear.celu)
elu = _activation(nonlinear.elu)
glu = _activation(nonlinear.glu)
hard_shrink = _activation(nonlinear.hard_shrink)
hard_sigmoid = _activation(nonlinear.hard_sigmoid)
hard_silu = hard_swish = _activation(nonlinear.hard_silu, "hard_swish")
hard_tanh = _activation(nonlinear.hard_tanh)
leaky_relu = _activation(nonlinear.leaky_relu)
log_sigmoid = _activation(nonlinear.log_sigmoid)
log_softmax = _activation(nonlinear.log_softmax)
relu = _activation(nonlinear.relu)
relu6 = _activation(nonlinear.relu6)
selu = _activation(nonlinear.selu)
sigmoid = _activation(nonlinear.sigmoid)
silu = swish = _activation(nonlinear.silu, "swish")
soft_shrink = _activation(nonlinear.soft_shrink)
softmax = _activation(nonlinear.softmax)
softplus = _activation(nonlinear.softplus)
softsign = _activation(nonlinear.softsign)
sparse_plus = _activation(nonlinear.sparse_plus)
sparse_sigmoid = _activation(nonlinear.sparse_sigmoid)
sparsemax = _activation(nonlinear.sparsemax)
squareplus = _activation(nonlinear.squareplus)
tanh = _activation(nonlinear.tanh)
tanh_shrink = _activation(nonlinear.tanh_shrink)
threshold = _activation(nonlinear.threshold)


@_activation
def linear(x: Any) -> Any:
    """x, unchanged."""
    return x


@_activation
def exponential(x: Floats) -> Tensor:
    """exp(x)."""
    return torch.exp(x)


@_activation
def gelu(x: Floats, approximate: bool = False) -> Tensor:
    """x * P(N(0, 1) <= x). Unlike `ops.gelu`, it is exact by default."""
    return nonlinear.gelu(x, approximate)


@_activation
def gelu_tanh(x: Floats) -> Tensor:
    """`gelu(x, approximate=True)`, which GPT-2 uses, under a name that a config can hold."""
    return nonlinear.gelu(x, True)


@_activation
def legacy_hard_sigmoid(x: Floats) -> Tensor:
    """clip(0.2 x + 0.5, 0, 1), which is what Keras 2 meant by "hard_sigmoid"."""
    return (x * 0.2 + 0.5).clamp(0, 1)


registry.register("legacy")(legacy_hard_sigmoid)  # Where files of format version 1 look for it.


@_activation
def mish(x: Floats) -> Tensor:
    """x * tanh(softplus(x))."""
    return functional.mish(x)


@_activation
def unit_step(x: Floats) -> Tensor:
    """1 where x >= 0, and 0 elsewhere. Its gradient is zero.

    >>> unit_step([-0.5, 0.0, 2.0]).tolist()
    [0.0, 1.0, 1.0]
    """
    # Unlike a comparison, floor stays in the autograd graph and lets NaN through.
    return x.clamp(-1, 0).floor() + 1


@_activation
def symmetric_step(x: Floats) -> Tensor:
    """1 where x >= 0, and -1 elsewhere. Its gradient is zero."""
    return unit_step(x) * 2 - 1


@_activation
def saturating_linear(x: Floats) -> Tensor:
    """clip(x, 0, 1)."""
    return functional.hardtanh(x, 0.0, 1.0)


@_activation
def symmetric_saturating_linear(x: Floats) -> Tensor:
    """clip(x, -1, 1): the classic name of `hard_tanh`."""
    return hard_tanh(x)


@_activation
def radial_basis(x: Floats, center: float = 0.0, width: float = 1.0) -> Tensor:
    """exp(-(x - center)² / (2 * width²))."""
    if isinstance(width, (int, float)) and not width > 0:
        raise ValueError(f"`width` must be above 0, but got {width!r}.")
    return torch.exp((x - center).square() * (-0.5 / width**2))


@registry.register("activations")
class RadialBasis(registry.Configurable):
    """`radial_basis` with its settings, which are saved with the layer that holds it."""

    def __init__(self, center: float = 0.0, width: float = 1.0) -> None:
        self.center = arguments.number("center", center)
        self.width = arguments.number("width", width, 0, bounds="()")

    def __call__(self, x: npt.ArrayLike) -> Tensor:
        return radial_basis(x, self.center, self.width)


class _Sloped(registry.Configurable):
    def __init__(self, beta: float = 1.0) -> None:
        self.beta = arguments.number("beta", beta)


@registry.register("activations")
class Sigmoid(_Sloped):
    """`sigmoid` with a slope, which is saved with the layer that holds it."""

    def __call__(self, x: npt.ArrayLike) -> Tensor:
        return sigmoid(x, self.beta)


@registry.register("activations")
class Tanh(_Sloped):
    """`tanh` with a slope, which is saved with the layer that holds it."""

    def __call__(self, x: npt.ArrayLike) -> Tensor:
        return tanh(x, self.beta)


def get(identifier: registry.Identifier) -> Activation:
    """Return the activation for a name, a config or a callable. None means `linear`."""
    return linear if identifier is None else registry.get_callable("activations", identifier, "An activation")


def serialize(activation: Activation) -> Any:
    """Return the name of a built-in function, or a config."""
    return registry.serialize(activation)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Activation:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(config)

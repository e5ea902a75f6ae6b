"""Projections that an optimizer applies to a weight after each update.

A norm is taken over `axis`. For a Dense kernel, 0 gives one norm for each unit; for a Conv2D kernel,
[0, 1, 2] gives one for each filter.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import config
from kerasish.core import arguments, registry
from kerasish.ops.dispatch import Axes, as_floats, axes_of


class Constraint(registry.Configurable):
    """The base class. A subclass defines `__call__(w)`, which returns the new value."""

    def __init__(self) -> None:
        """Take no arguments, so that a stray one is refused."""

    def __call__(self, w: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(w)`.")


@registry.register("constraints", "non_neg")
class NonNeg(Constraint):
    """Replace negative values by 0."""

    def __call__(self, w: Tensor) -> Tensor:
        return as_floats(w).clamp(min=0)


@registry.register("constraints")
class Clip(Constraint):
    """Keep each value in [min_value, max_value]."""

    def __init__(self, min_value: float = -1.0, max_value: float = 1.0) -> None:
        self.min_value = arguments.number("min_value", min_value)
        self.max_value = _upper_limit(max_value, self.min_value)

    def __call__(self, w: Tensor) -> Tensor:
        return as_floats(w).clamp(self.min_value, self.max_value)


@registry.register("constraints")
class Pruned(Constraint):
    """Hold some elements of a weight at zero, and apply the constraint `then` to the rest.

    Make it with `Pruned.keeping(mask)`. The mask is part of the config, as `bits` in Base64.
    """

    def __init__(self, shape: Sequence[int], bits: str, then: registry.Identifier = None) -> None:
        self.shape = arguments.integers("shape", shape, len(shape))
        self.bits, self.then = bits, get(then)
        packed, size = np.frombuffer(base64.b64decode(bits, validate=True), "uint8"), math.prod(self.shape)
        if len(packed) != (size + 7) // 8:
            raise ValueError(f"`bits` holds {8 * len(packed)} bits, but shape {self.shape} needs {size}.")
        self.alive = torch.from_numpy(np.unpackbits(packed, count=size).astype(bool)).view(self.shape)
        self._factors = self.alive

    @classmethod
    def keeping(cls, alive: Tensor, then: registry.Identifier = None) -> "Pruned":
        """Internal. Return the constraint that keeps the elements where `alive` is true."""
        packed = np.packbits(alive.bool().cpu().numpy()).tobytes()
        return cls(alive.shape, base64.b64encode(packed).decode(), then)

    def __call__(self, w: Tensor) -> Tensor:
        w, known = as_floats(w), self._factors
        if w.shape != self.shape:
            raise ValueError(f"This mask is for a weight of shape {self.shape}, but got {tuple(w.shape)}.")
        if (known.dtype, known.device) != (w.dtype, w.device):
            with torch.inference_mode(False):
                self._factors = torch.empty_like(w).copy_(self.alive)
        return (w if self.then is None else self.then(w * self._factors)) * self._factors


class _Rescaling(Constraint):
    axis: Axes

    def __call__(self, w: Tensor) -> Tensor:
        w = as_floats(w)
        norms = torch.linalg.vector_norm(w, dim=axes_of(self.axis, w.ndim), keepdim=True)
        return w * (self._wanted(norms) / (norms + config.epsilon()))

    def _wanted(self, norms: Tensor) -> Tensor | float:
        raise NotImplementedError


@registry.register("constraints", "max_norm")
class MaxNorm(_Rescaling):
    """Scale norms above `max_value` down to it."""

    def __init__(self, max_value: float = 2, axis: Axes = 0) -> None:
        self.max_value = _upper_limit(max_value, 0)
        self.axis = axis

    def _wanted(self, norms: Tensor) -> Tensor:
        return norms.clamp(max=self.max_value)


@registry.register("constraints", "unit_norm")
class UnitNorm(_Rescaling):
    """Scale norms to 1."""

    def __init__(self, axis: Axes = 0) -> None:
        self.axis = axis

    def _wanted(self, norms: Tensor) -> float:
        return 1.0


@registry.register("constraints", "min_max_norm")
class MinMaxNorm(_Rescaling):
    """Move norms the fraction `rate` of their way into [min_value, max_value]."""

    def __init__(
        self, min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Axes = 0
    ) -> None:
        self.min_value = arguments.number("min_value", min_value)
        self.max_value = _upper_limit(max_value, max(self.min_value, 0))
        self.rate = arguments.number("rate", rate, 0, 1)
        self.axis = axis

    def _wanted(self, norms: Tensor) -> Tensor:
        return norms.lerp(norms.clamp(self.min_value, self.max_value), self.rate)


def _upper_limit(value: float, lowest: float) -> float:
    return math.inf if value == math.inf else arguments.number("max_value", value, lowest)


non_neg, max_norm, unit_norm, min_max_norm = NonNeg, MaxNorm, UnitNorm, MinMaxNorm


def get(identifier: registry.Identifier) -> Any:
    """Return the constraint for a name, a config, a class or a callable. None stays None."""
    return registry.get_callable("constraints", identifier, "A constraint")


def serialize(constraint: registry.Identifier) -> Any:
    """Return a config that `deserialize` turns back."""
    return registry.serialize(constraint)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(config)

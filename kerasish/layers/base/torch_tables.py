"""How a layer makes weights, enters them in torch's tables, and keeps them Variables when torch replaces them."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from kerasish import initializers
from kerasish.core.registry import Identifier
from kerasish.core.tensors import dtype_name
from kerasish.core.variable import Variable
from kerasish.layers.base import load_limits

if TYPE_CHECKING:
    from kerasish.layers.base.layer import Layer


def checked_shape(layer: Layer, shape: Any, name: str | None) -> tuple[int, ...]:
    """Return the sizes of a new weight, which must all be known."""
    sizes = () if shape is None else (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise ValueError(
            f"Layer '{layer.name}' needs a fully known shape for its weight {name!r}, but got {shape!r}. "
            "Give the input a fixed size along the axes that the weight depends on."
        )
    return tuple(map(int, sizes))


def initialize(weight: Variable, initializer: Identifier | npt.ArrayLike) -> None:
    """Give a new weight its first values."""
    if initializer is None:
        initializer = "glorot_uniform" if weight.is_floating_point() else "zeros"
    if isinstance(initializer, (np.ndarray, Tensor)):
        weight.assign(initializer)
    elif not load_limits.defer(weight, initializer := initializers.get(initializer)):
        weight.assign(initializer(tuple(weight.shape), dtype=dtype_name(weight.dtype)))


def table_for(layer: Layer, weight: Tensor) -> dict[str, Any]:
    """Return the layer's buffers for a weight that is state, and otherwise its parameters."""
    return layer._buffers if getattr(weight, "is_state", False) else layer._parameters


def register_unnamed(layer: Layer, weight: Variable) -> None:
    """Register a weight under a key of its own, until an attribute takes it."""
    key = f"weight_{len(layer._parameters) + len(layer._buffers)}"
    while hasattr(layer, key):
        key += "_"
    table_for(layer, weight)[key] = weight
    layer.kerasish_state.unnamed |= {key}


def register(layer: Layer, key: str, weight: Variable) -> None:
    """Register a weight under the attribute that holds it, in the place where it was made."""
    table = table_for(layer, weight)
    for other in (vars(layer), layer._parameters, layer._buffers):
        if other is not table:
            other.pop(key, None)
    unnamed = next((old for old in layer.kerasish_state.unnamed if table.get(old) is weight), None)
    if unnamed is not None:
        layer.kerasish_state.unnamed -= {unnamed}
        if key in table:
            del table[unnamed]
        else:
            entries = [(key if old == unnamed else old, value) for old, value in table.items()]
            table.clear()
            table.update(entries)
    table[key] = weight


def prepare_state_dict(layer: Layer, state_dict: dict[str, Any], prefix: str, assigns: bool) -> None:
    """Refuse weights that the layer has yet to make, and keep `assign=True` from replacing its Variables."""
    if not layer.built and layer.kerasish_class.build_signature is not None:
        known = {*layer._parameters, *layer._buffers, *layer._modules, "_extra_state"}
        own = (key.removeprefix(prefix).partition(".")[0] for key in state_dict if key.startswith(prefix))
        if not known.issuperset(own):
            raise RuntimeError(
                f"Layer '{layer.name}' is not built, so it has no weights to load into. Give the model an "
                "Input, or call it on data first."
            )
    for key, old in (*layer._parameters.items(), *layer._buffers.items()) if assigns else ():
        if isinstance(old, Variable) and getattr(state_dict.get(prefix + key), "shape", 0) == old.shape:
            state_dict[prefix + key] = old.holding(state_dict[prefix + key].detach())

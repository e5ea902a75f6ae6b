"""What `Layer.__call__` needs to know about a call: the signature, the arguments and the calls around it."""

import functools
import inspect
import numbers
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerasish import tags, tree
from kerasish.tensors import Shape, to_tensor

_ELEMENTWISE = frozenset(
    """add subtract multiply divide negative absolute power square sqrt exp log maximum minimum clip cast
    relu gelu silu tanh sigmoid elu selu leaky_relu relu6 softplus softsign abs sin cos""".split()
)


class CallContext(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        # `training` of the innermost layer that is running, or None outside any layer.
        self.mode: bool | None = None
        # The 16-bit type of the mixed layer that is running.
        self.narrow: torch.dtype | None = None
        # While shapes are probed: each buffer with the value to give back to it.
        self.probed_buffers: list[tuple[Tensor, Tensor]] | None = None


context = CallContext()


class Signature(NamedTuple):
    """The named parameters of a method, without `self`."""

    names: tuple[str, ...]
    takes_any_keyword: bool = False

    @classmethod
    def of(cls, method: Callable[..., Any]) -> "Signature":
        parameters = list(inspect.signature(method).parameters.values())[1:]
        names = tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return cls(names, any(p.kind is p.VAR_KEYWORD for p in parameters))

    def overriding(self, inherited: "Signature") -> "Signature":
        """Return this signature with the names that its `**kwargs` stand for."""
        others = inherited.names[bool(self.names) :] if self.takes_any_keyword else ()
        return self._replace(names=tuple(dict.fromkeys((*self.names, *others))))

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call under their names."""
        return dict(zip(self.names, args, strict=False)) | kwargs


def shapes_of(value: tree.Tree) -> tree.Tree:
    """Replace each tensor by its shape. A tuple of tensors gives a list, which no one takes for a shape."""
    if isinstance(value, (list, tuple)):
        return [shapes_of(item) for item in value]
    if isinstance(value, dict):
        return {key: shapes_of(item) for key, item in value.items()}
    return tuple(value.shape) if hasattr(value, "shape") else None


def is_size(value: object) -> bool:
    """Whether `value` can be a member of a shape."""
    return value is None or isinstance(value, (numbers.Integral, torch.SymInt))


def map_shapes(function: Callable[[Shape], object], shapes: tree.Tree) -> tree.Tree:
    """Apply `function` to each shape in a nest of shapes."""
    if isinstance(shapes, dict):
        return {key: map_shapes(function, shape) for key, shape in shapes.items()}
    if shapes is None:
        return None
    if all(map(is_size, shapes)):
        return function(tuple(shapes))
    return [map_shapes(function, shape) for shape in shapes]


def without_batch(shapes: tree.Tree) -> tree.Tree:
    """Replace the first size of each shape by None."""
    return map_shapes(lambda shape: (None, *shape[1:]) if shape else shape, shapes)


def masks_of(value: tree.Tree) -> tree.Tree:
    """Replace each tensor by its mask, or return None if there is no mask at all."""
    masks = tree.map_structure(tags.get_mask, value)
    return masks if any(mask is not None for mask in tree.flatten(masks)) else None


def masked(outputs: tree.Tree, masks: tree.Tree) -> tree.Tree:
    """Attach masks to outputs, in order."""
    leaves, masks = tree.flatten(outputs), tree.flatten(masks)
    for index, (leaf, mask) in enumerate(zip(leaves, masks, strict=False)):
        if isinstance(leaf, Tensor):
            leaves[index] = tags.with_mask(
                leaf, mask if mask is None or mask.dtype is torch.bool else mask != 0
            )
    return tree.pack_as(outputs, leaves)


def mask_rank(value: object) -> int | None:
    """Return the number of axes of a real or symbolic tensor's mask, if it has one."""
    mask = tags.get_mask(value)
    return getattr(value, "mask_rank", None) if mask is None else mask.ndim


def is_elementwise(function: Callable[..., Any]) -> bool:
    """Whether a function of a graph is known to treat each element on its own."""
    return getattr(function, "__name__", "") in _ELEMENTWISE


def call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tree.Tree:
    """Call a function of a graph. An elementwise one keeps its inputs' padding, as a merge layer does."""
    result = function(*args, **kwargs)
    if isinstance(result, Tensor) and is_elementwise(function):
        tensors = [
            leaf for leaf in tree.flatten(args) if isinstance(leaf, Tensor) and leaf.ndim == result.ndim
        ]
        masks = [
            m for m in map(tags.get_mask, tensors) if m is not None and m.shape == result.shape[: m.ndim]
        ]
        if masks:
            return tags.with_mask(result, functools.reduce(torch.logical_or, masks))
    return result


def call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> tree.Tree:
    """Call a member of a model, which may be a torch module that knows nothing of masks."""
    outputs = layer(*args, **kwargs)
    if args and not hasattr(type(layer), "compute_mask") and loses_mask(masks_of(args[0]), outputs):
        warn_of_lost_mask(layer)
    return outputs


def loses_mask(masks: tree.Tree, outputs: tree.Tree) -> bool:
    """Whether an output still has the steps of the first mask, but no mask."""
    mask = next((mask for mask in tree.flatten(masks) if mask is not None), None)
    if mask is None or torch.compiler.is_compiling() or masks_of(outputs) is not None:
        return False
    return any(getattr(out, "shape", ())[:-1][: mask.ndim] == mask.shape for out in tree.flatten(outputs))


def warn_of_lost_mask(layer: Any) -> None:
    """Say that padding counts as data from this layer on."""
    if context.probed_buffers is None and not torch.compiler.is_compiling():
        warnings.warn(
            f"Layer '{layer.name}' ({type(layer).__name__}) does not support masking, so it and the layers "
            "after it treat padding as data. To pass the mask on, use a Layer of your own that sets "
            "`self.supports_masking = True`.",
            stacklevel=1,
        )


def is_written_out(value: object) -> bool:
    """Whether `value` is one array written as nested lists of numbers or strings."""
    leaf = value
    while isinstance(leaf, (list, tuple)) and leaf:
        leaf = leaf[0]
    return leaf is not value and isinstance(leaf, (numbers.Number, str, np.generic))


def as_input(
    value: Any, placement: Tensor, floats: bool, integers: bool, narrow: torch.dtype | None = None
) -> Any:
    """Make an array a tensor beside `placement`. Cast floats or integers to `narrow`, or else to its type."""
    if not isinstance(value, Tensor):
        if not hasattr(value, "__array__") or isinstance(value, np.generic):
            return value
        value = np.asarray(value)
        if value.dtype.kind in "USTO":
            if value.size == 0 or isinstance(value.flat[0], (str, bytes)):
                return value
            value = value.astype(np.float64)
        value = to_tensor(value, placement.dtype if value.dtype.kind == "f" else None, placement.device)
    casts = floats if value.is_floating_point() else integers and not value.is_complex()
    dtype = (narrow or placement.dtype) if casts and placement.is_floating_point() else value.dtype
    device = placement.device if value.is_cpu else value.device
    if value.dtype is dtype and value.device == device:
        return value
    return tags.with_mask(tags.converted(value, device, dtype), tags.get_mask(value))

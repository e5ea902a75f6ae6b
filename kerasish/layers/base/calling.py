"""What `Layer.__call__` needs to know about a call: the signature, the arguments and the calls around it."""

import numbers
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kerasish.core import propagation, signatures, tags, torch_private, tree
from kerasish.core.propagation import rules
from kerasish.core.propagation.calls import Call
from kerasish.core.tensors import Shape, to_tensor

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
        parameters = list(signatures.of(method).parameters.values())[1:]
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
    if type(value) is Tensor:
        return tags.get_mask(value)
    masks = list(map(tags.get_mask, tree.flatten(value)))
    return tree.pack_as(value, masks) if [mask for mask in masks if mask is not None] else None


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
    """Whether a function of a graph is known by its name to treat each element on its own."""
    return getattr(function, "__name__", "") in _ELEMENTWISE


def call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tree.Tree:
    """Call a function of a graph, and carry masks and logits through it."""
    leaves = tree.flatten((*args, *kwargs.values()))
    if not (any(map(tags.is_padded, leaves)) or any(map(tags.has_own_logits, leaves))):
        return function(*args, **kwargs)
    if is_elementwise(function):
        call = Call(function, function.__name__, args, kwargs, fills=True)
        return rules.note_masking_by_hand(call, rules.stepwise((args, kwargs), call.run()))
    return propagation.call(function, args, kwargs)


def call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> tree.Tree:
    """Call a member of a model, which may be a torch module that knows nothing of masks."""
    if hasattr(type(layer), "compute_mask"):
        return layer(*args, **kwargs)
    follows_masks = "literal" not in vars(layer).get("mask_rules", ())
    outputs = propagation.call(layer, args, kwargs, follows_masks)
    if args and follows_masks and tags.is_padded(args[0]):
        warn_if_mask_is_lost(layer, tags.get_mask(args[0]), outputs)
    return outputs


def warn_if_mask_is_lost(layer: Any, masks: tree.Tree, outputs: tree.Tree) -> None:
    """Speak up if an output is as long as the first mask, but could not be traced to its steps."""
    mask, leaves = (
        next((mask for mask in tree.flatten(masks) if mask is not None), None),
        tree.flatten(outputs),
    )
    is_trial = context.probed_buffers is not None or torch.compiler.is_compiling()
    if mask is None or is_trial or mask.ndim < 2 or mask.shape[1] == 1 or any(map(tags.is_padded, leaves)):
        return
    if any(getattr(out, "shape", ())[:-1][: mask.ndim] == mask.shape for out in leaves):
        warnings.warn(
            f"The output of layer '{layer.name}' ({type(layer).__name__}) has as many steps as its masked "
            "input, but was not made from them step for step, so later layers treat padding as data. Set "
            "`self.supports_masking = True` in a Layer to pass the mask on, or write `compute_mask`.",
            stacklevel=1,
        )


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array or a pandas object, whose memory a tensor would share."""
    return hasattr(value, "copy") and hasattr(type(value), "__array__") and not isinstance(value, Tensor)


def copied_if_array(value: Any) -> Any:
    """Return an array in memory of its own, and anything else as it is."""
    return value.copy() if is_array(value) else value


def may_write(modules: Iterable[nn.Module]) -> bool:
    """Whether any of these runs code that could change an input in place."""
    return not all(getattr(module, "leaves_inputs_alone", False) for module in modules)


def call_on_copies(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tree.Tree, bool]:
    """Call a member of a graph, whose inputs others may read too. Also say if the copies were needless."""
    if not may_write(layer.modules()):
        return call_layer(layer, *args, **kwargs), True
    given = tree.flatten((args, kwargs))
    # One copy of a tensor that is given twice, so that attention still sees its query as its key.
    copies = {
        id(x): tags.cloned(x) for x in given if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)
    }
    args, kwargs = tree.map_structure(lambda x: copies.get(id(x), x), (args, kwargs))
    outputs = call_layer(layer, *args, **kwargs)
    for x in given:  # Under the rule "consume", a layer takes its inputs' masks away.
        if id(x) in copies and not tags.is_padded(copies[id(x)]):
            tags.drop_mask(x)
    is_known = not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled())
    return outputs, is_known and not any(map(torch_private.version, copies.values()))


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
    return tags.converted(value, device, dtype)

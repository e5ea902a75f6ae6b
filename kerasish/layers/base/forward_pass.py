"""What `Layer.__call__` does around `call`: casts, the first build, the mode, masks, added losses and errors."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from kerasish.core import tags, threads, torch_private, tree
from kerasish.core.propagation import masks
from kerasish.core.tensors import to_tensor, widened
from kerasish.core.tree import Tree
from kerasish.layers.base import masking, modes, precision, symbolic, torch_modules, tracking
from kerasish.layers.base.context import context
from kerasish.layers.base.shapes import shapes_of, without_batch
from kerasish.layers.base.torch_modules import all_modules

if TYPE_CHECKING:
    from kerasish.layers.base.layer import Layer


def call_in_full(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Take a call through every step that it may need."""
    if threads.lacks_turn(alone := not layer.built):
        with threads.turn(layer, alone, is_call=True):
            return call_in_full(layer, args, kwargs)
    names = layer.kerasish_class.call_signature.names
    if len(args) == 1 and type(args[0]) is Tensor and not kwargs:
        args = (layer.kerasish_convert_input(args[0]),)
    else:
        if not args and names and names[0] in kwargs:
            args = (kwargs.pop(names[0]),)
        others = [leaf for leaf in tree.flatten((*args, *kwargs.values())) if type(leaf) is not Tensor]
        if others and symbolic.holds_symbolic(others):
            return symbolic.trace(layer, args, kwargs)
        if others and any(map(_is_shared_array, others)) and may_write(all_modules(layer)):
            call = args, kwargs
            args, kwargs = tree.map_structure(lambda x: x.copy() if _is_shared_array(x) else x, call)
        if others and args and is_written_out(args[0]):
            args = (np.asarray(args[0]), *args[1:])
        first = [tree.map_structure(layer.kerasish_convert_input, value) for value in args[:1]]
        args, kwargs = (*first, *as_extras(layer, args[1:])), as_extras(layer, kwargs)
    if not layer.kerasish_state.has_mode:
        modes.note_use(layer)
    if is_first := not layer.built:
        layer.build_for(args, kwargs)
    if "ignore" in layer.mask_rules:
        args = (*masking.masked(args[:1], [None]), *args[1:])
    given = layer.kerasish_class.call_signature.by_name(args, kwargs)
    training = given.get("training")
    if training is None and not layer.training:
        training = modes.default_mode(layer)
    kwargs.pop("training", None)
    if "training" in names[len(args) :]:
        kwargs["training"] = layer.training if training is None else training
    mask = masking.pass_masks(layer, args, kwargs, given)
    if "consume" in layer.mask_rules:
        tree.map_structure(tags.drop_mask, (args, kwargs))
    if training is None or (not layer._modules and bool(training) == layer.training):
        outputs = _run_forward(layer, args, kwargs, mask)
    else:
        with layer.in_mode(bool(training)):
            outputs = _run_forward(layer, args, kwargs, mask)
    if is_first:
        tracking.notice_appends(layer)
    return outputs


def call_container(layer: Layer, inputs: Tensor) -> Tree:
    """Make an outermost call, such as `model(x)`, on a tensor that is ready. Built-in parts need few steps."""
    with threads.Turn(layer, alone=False, is_call=True) if threads.lacks_turn() else nullcontext():
        parts: list[Any] = [layer]
        may_augment = not layer.training
        for part in parts:
            definition = getattr(type(part), "kerasish_class", None)
            if definition is None or not definition.is_builtin or part.kerasish_state.added_losses:
                return call_in_full(layer, (inputs,), {})
            may_augment = may_augment and not part._parameters
            parts += part._modules.values()
        if may_augment:
            return call_in_full(layer, (inputs,), {})
        takes_mode = "training" in layer.kerasish_class.call_signature.names
        kwargs = {"training": layer.training} if takes_mode else {}
        context.mode = layer.training
        try:
            return torch_private.call_module(layer, inputs, **kwargs)
        finally:
            context.mode = None


def _run_forward(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tree) -> Tree:
    outer_mode = context.mode
    with_stand_ins = _start_pass(layer) if outer_mode is None else []
    if layer._modules:
        torch_modules.honour_flags(layer)
    is_followed = masking.is_followed(layer, args)
    switches = outer_mode is not layer.training
    if switches:  # Otherwise nothing is written, which an exported loop forbids in torch 2.11.
        context.mode = layer.training
    try:
        if layer.kerasish_state.half_dtype is None is context.half_dtype:
            outputs = layer.kerasish_run_call(args, kwargs, is_followed)
        else:
            outputs = _call_mixed(layer, args, kwargs, is_followed)
    finally:
        if switches:
            context.mode = outer_mode
        for member in with_stand_ins:
            tracking.put_back(member)
    if mask is not None or layer.makes_mask:
        outputs = masking.with_output_masks(layer, outputs, args, kwargs, mask, is_followed)
    if layer.activity_regularizer is not None:
        for output in tree.flatten(outputs):
            real = None if "literal" in layer.mask_rules else masks.real_in(output)
            activity = masks.filled(widened(output), real)
            layer.add_loss(layer.activity_regularizer(activity) / output.shape[0])
    return outputs


def _start_pass(root: Layer) -> list[Layer]:
    """Bring every layer up to date for an outermost call. Return those whose lists now hold stand-ins."""
    with_stand_ins = []
    for layer in all_modules(root):
        if hasattr(type(layer), "kerasish_class"):
            if layer.kerasish_state.added_losses:
                layer.kerasish_state.added_losses.clear()
            if not layer.kerasish_class.is_builtin:
                tracking.notice_appends(layer)
                if tracking.put_in_stand_ins(layer):
                    with_stand_ins.append(layer)
    return with_stand_ins


def _call_mixed(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], is_followed: bool) -> Tree:
    with precision.computing_in(layer.kerasish_state.half_dtype, layer.device):
        outputs = layer.kerasish_run_call(args, kwargs, is_followed)
    # Autocast leaves some results in float32. A user's code may mean that, and ours does not.
    if layer.leaves_inputs_alone and not layer.only_moves and (dtype := precision.half_dtype_of(layer)):
        return tree.map_structure(lambda output: precision.as_type(output, dtype), outputs)
    return outputs


def explain(layer: Layer, error: Exception, args: tuple[Any, ...]) -> None:
    """Say which layer failed and on what. Only the innermost layer speaks."""
    if not args or hasattr(error, "layer") or torch.compiler.is_compiling():
        return
    vars(error)["layer"] = layer.name
    came = shapes_of(args[0])
    expected = without_batch(next(iter(layer.kerasish_state.build_shapes.values()), None))
    label = f"'{layer.name}' ({type(layer).__name__})"
    is_kernel_error = type(error) is RuntimeError and layer.kerasish_class.is_builtin and not layer._modules
    if is_kernel_error and expected not in (None, without_batch(came)):
        explained = ValueError(f"Layer {label} was built for shape {expected}, but got shape {came}: {error}")
        vars(explained)["layer"] = layer.name
        raise explained from error
    if f"'{layer.name}'" not in str(error):
        error.add_note(f"Raised in layer {label}, called on shape {came}.")


def _is_shared_array(value: object) -> bool:
    """Whether `value` is a NumPy array or a pandas object, whose memory a tensor would share."""
    return hasattr(value, "copy") and hasattr(type(value), "__array__") and not isinstance(value, Tensor)


def may_write(modules: Iterable[nn.Module]) -> bool:
    """Whether any of these runs code that could change an input in place."""
    return not all(getattr(module, "leaves_inputs_alone", False) for module in modules)


def call_on_copies(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tree, bool]:
    """Call a member of a graph, whose inputs others may read too. Also say if the copies were needless."""
    if not may_write(layer.modules()):
        return masking.call_layer(layer, *args, **kwargs), True
    given = tree.flatten((args, kwargs))
    # One copy of a tensor that is given twice, so that attention still sees its query as its key.
    tensors = (x for x in given if isinstance(x, Tensor) and not isinstance(x, nn.Parameter))
    copies = {id(x): tags.copied(x) for x in tensors}
    args, kwargs = tree.map_structure(lambda x: copies.get(id(x), x), (args, kwargs))
    outputs = masking.call_layer(layer, *args, **kwargs)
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


def as_extras(layer: Layer, values: Tree) -> Tree:
    """Return arguments other than the first input as the layer takes them. Their integers stay integers."""
    placement, half_dtype = layer.kerasish_state.placement, precision.half_dtype_of(layer)
    return tree.map_structure(lambda x: as_input(x, placement, layer.autocast, False, half_dtype), values)


def as_input(
    value: Any, placement: Tensor, floats: bool, integers: bool, half_dtype: torch.dtype | None = None
) -> Any:
    """Make an array a tensor beside `placement`. Cast floats or integers to `half_dtype`, or else to its type."""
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
    dtype = (half_dtype or placement.dtype) if casts and placement.is_floating_point() else value.dtype
    device = placement.device if value.is_cpu else value.device
    if value.dtype is dtype and value.device == device:
        return value
    return tags.converted(value, device, dtype)

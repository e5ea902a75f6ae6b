"""How masks reach a layer's `call`, and which masks its outputs get."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish.core import propagation, tags, tree
from kerasish.core.propagation import rules
from kerasish.core.propagation.calls import Call
from kerasish.core.propagation.masks import is_irregular
from kerasish.core.tree import Tree
from kerasish.layers.base.context import is_trial

if TYPE_CHECKING:
    from kerasish.layers.base.layer import Layer

_ELEMENTWISE = frozenset(
    """add subtract multiply divide negative absolute power square sqrt exp log maximum minimum clip cast
    relu gelu silu tanh sigmoid elu selu leaky_relu relu6 softplus softsign abs sin cos""".split()
)


def masks_of(value: Tree) -> Tree:
    """Replace each tensor by its mask, or return None if there is no mask at all."""
    if type(value) is Tensor:
        return tags.get_mask(value)
    masks = list(map(tags.get_mask, tree.flatten(value)))
    return tree.pack_as(value, masks) if [mask for mask in masks if mask is not None] else None


def masked(outputs: Tree, masks: Tree) -> Tree:
    """Attach masks to outputs, in order."""
    leaves, masks = tree.flatten(outputs), tree.flatten(masks)
    for index, (leaf, mask) in enumerate(zip(leaves, masks, strict=False)):
        if isinstance(leaf, Tensor):
            is_ready = mask is None or mask.dtype is torch.bool
            leaves[index] = tags.with_mask(leaf, mask if is_ready else mask != 0)
    return tree.pack_as(outputs, leaves)


def mask_rank(value: object) -> int | None:
    """Return the number of axes of a real or symbolic tensor's mask, if it has one."""
    mask = tags.get_mask(value)
    return getattr(value, "mask_rank", None) if mask is None else mask.ndim


def pass_masks(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[str, Any]) -> Tree:
    """Fill in `mask` and `<argument>_mask` where `call` takes them, and return the first input's mask."""
    mask = given.get("mask")
    if mask is None and args:
        mask = masks_of(args[0])
    signature, is_builtin = layer.kerasish_class.call_signature, layer.kerasish_class.is_builtin
    unfilled = signature.names[len(args) :]
    if "mask" not in unfilled and (is_builtin or not signature.takes_any_keyword):
        kwargs.pop("mask", None)
    for name in unfilled:
        if name.endswith("mask") and kwargs.get(name) is None:
            found = mask if name == "mask" else masks_of(given.get(name.removesuffix("_mask")))
            if found is not None:
                kwargs[name] = found
    return mask


def is_followed(layer: Layer, args: tuple[Any, ...]) -> bool:
    """Whether masks are carried through the operations of `call`, as it does not look after them."""
    if layer.kerasish_class.runs_user_code or "literal" in layer.mask_rules:
        return "literal" not in layer.mask_rules
    inputs = tree.flatten(args)
    if not any(map(tags.is_padded, inputs)):
        return False
    reads_mask = any(name.endswith("mask") for name in layer.kerasish_class.call_signature.names)
    if layer.mixes_steps or not layer.supports_masking:
        return layer.mixes_steps or not reads_mask
    is_plain = not (layer.makes_mask or (reads_mask and layer._modules))
    return is_plain and any(map(is_irregular, inputs))


def with_output_masks(
    layer: Layer, outputs: Tree, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tree, is_followed: bool
) -> Tree:
    """Return the outputs of a call with their masks, given that of the first input."""
    if "keep" in layer.mask_rules or "drop" in layer.mask_rules:
        kept = [mask if "keep" in layer.mask_rules else None, *[None] * len(tree.flatten(outputs))]
        return masked(outputs, kept)
    if not layer.supports_masking:
        if is_followed and not layer.kerasish_takes_mask(args, kwargs):
            warn_if_mask_is_lost(layer, mask, outputs)
        return outputs
    if is_followed and not (layer.kerasish_class.runs_user_code or layer.makes_mask):
        return outputs
    passes_on = not layer.kerasish_class.is_builtin and not layer.kerasish_class.computes_mask
    if passes_on and (is_followed or layer._modules) and masks_of(outputs) is not None:
        return outputs  # Its operations and its children know better.
    return masked(outputs, layer.compute_mask(args[0], mask))


def is_elementwise(function: Callable[..., Any]) -> bool:
    """Whether a function of a graph is known by its name to treat each element on its own."""
    return getattr(function, "__name__", "") in _ELEMENTWISE


def call_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Call a function of a graph, and carry masks and logits through it."""
    leaves = tree.flatten((*args, *kwargs.values()))
    if not (any(map(tags.is_padded, leaves)) or any(map(tags.has_own_logits, leaves))):
        return function(*args, **kwargs)
    if is_elementwise(function):
        call = Call(function, function.__name__, args, kwargs, fills=True)
        return rules.note_masking_by_hand(call, rules.stepwise((args, kwargs), call.run()))
    return propagation.call(function, args, kwargs)


def call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Tree:
    """Call a member of a model, which may be a torch module that knows nothing of masks."""
    if hasattr(type(layer), "kerasish_class") and not layer.kerasish_class.is_plain_module:
        return layer(*args, **kwargs)
    follows_masks = "literal" not in vars(layer).get("mask_rules", ())
    outputs = propagation.call(layer, args, kwargs, follows_masks)
    if args and follows_masks and tags.is_padded(args[0]):
        warn_if_mask_is_lost(layer, tags.get_mask(args[0]), outputs)
    return outputs


def warn_if_mask_is_lost(layer: Any, masks: Tree, outputs: Tree) -> None:
    """Speak up if an output is as long as the first mask, but could not be traced to its steps."""
    mask = next((mask for mask in tree.flatten(masks) if mask is not None), None)
    leaves = tree.flatten(outputs)
    if mask is None or is_trial() or mask.ndim < 2 or mask.shape[1] == 1 or any(map(tags.is_padded, leaves)):
        return
    if any(getattr(out, "shape", ())[:-1][: mask.ndim] == mask.shape for out in leaves):
        warnings.warn(
            f"The output of layer '{layer.name}' ({type(layer).__name__}) has as many steps as its masked "
            "input, but was not made from them step for step, so later layers treat padding as data. Set "
            "`self.supports_masking = True` in a Layer to pass the mask on, or write `compute_mask`.",
            stacklevel=1,
        )

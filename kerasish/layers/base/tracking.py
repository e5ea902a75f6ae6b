"""A layer's children: taking them in, and finding those that a user's class keeps in lists, tuples and dicts."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kerasish.core import tree
from kerasish.core.owned import attributes_of, state_of
from kerasish.core.registry import is_builtin
from kerasish.layers.base import modes, torch_modules, torch_tables
from kerasish.layers.base.attributes import members_of
from kerasish.layers.base.bookkeeping import LayerState
from kerasish.layers.base.torch_modules import all_modules

if TYPE_CHECKING:
    from kerasish.layers.base.layer import Layer


def adopt(layer: Layer, child: nn.Module) -> None:
    """Make a new child follow a layer's mode, frozen state and explicit placement."""
    state = layer.kerasish_state
    if any(module is layer for module in all_modules(child)):
        raise ValueError(
            f"Layer '{layer.name}' cannot hold a layer that holds it in turn. To refer to a parent, keep a "
            "`weakref.ref` to it."
        )
    if state_of(child) is None:
        torch_modules.adopt(child)
        if not state.was_moved and layer.device.type != "cpu":
            child.to(layer.device)
    if state.was_moved:
        child.to(layer.device, layer.torch_dtype if state.was_converted else None)
    if not state.trainable:
        for member in torch_modules.layers_in(nn.ModuleList([child])):  # The child, or what it lists.
            member.trainable = False  # type: ignore[assignment]
    modes.hand_down(layer, child)


def states_in(root: nn.Module) -> list[LayerState]:
    """Return the state of each layer in a module, its own included."""
    modules: Iterable[Any] = dict.fromkeys(all_modules(root))
    return [module.kerasish_state for module in modules if hasattr(type(module), "kerasish_class")]


def refresh(layer: Layer) -> None:
    """Catch up with changes that no setter sees: appends to lists, and flags on torch modules."""
    register_containers(layer)
    torch_modules.honour_flags(layer)


def refresh_all(layer: Any) -> None:
    """`refresh` a layer and the layers inside it."""
    refresh(layer)
    for child in torch_modules.layers_in(layer):
        if state_of(child) and (child._modules or not is_builtin(child)):
            refresh_all(child)


def _containers_of(layer: Layer) -> dict[str, Any]:
    attributes = attributes_of(layer).items()
    return {name: value for name, value in attributes if isinstance(value, (list, tuple, dict))}


def _search(layer: Any) -> dict[str, Any]:
    """Return the modules and parameters in a layer's containers, each under a key made from its place."""
    return {
        f"{attribute}_{position}_": member
        for attribute, container in _containers_of(layer).items()
        for position, member in enumerate(members_of(container))
        if isinstance(member, (nn.Module, nn.Parameter)) and member is not layer
    }


def register_containers(layer: Any) -> None:
    """Enter in torch's tables what the containers have gained, and take out what they have lost."""
    if layer.kerasish_class.is_builtin or (state := layer.kerasish_state).set_aside:
        return
    found = _search(layer)
    for key in state.from_containers:
        if key not in found or layer._modules.get(key, state.listed_weights.get(key)) is not found[key]:
            state.from_containers -= {key}
            for table in (layer._modules, layer._parameters, layer._buffers):
                table.pop(key, None)
    listed = set(map(id, found.values()))
    # A weight is still registered when torch has put a stand-in under its name.
    registered = layer._parameters.keys() | layer._buffers.keys()
    named = {key: w for key, w in state.listed_weights.items() if id(w) in listed and key in registered}
    if any(isinstance(member, Tensor) for member in found.values()):
        pairs = *layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False)
        named |= {path: weight for path, weight in pairs if id(weight) in listed}
    known = set(map(id, (*layer._modules.values(), *named.values())))
    for key, member in found.items():
        if id(member) not in known:
            if isinstance(member, nn.Module):
                adopt(layer, member)
                layer._modules[key] = member
            else:
                torch_tables.table_for(layer, member)[key] = named[key] = member
            state.from_containers |= {key}
    state.listed, state.listed_weights = tuple(found.values()), named


def notice_appends(layer: Layer) -> None:
    """`register_containers`, cheap enough for every call."""
    if not (layer.kerasish_class.is_builtin or torch.compiler.is_compiling()):
        held = _search(layer).values()
        if list(map(id, held)) != list(map(id, layer.kerasish_state.listed)):
            register_containers(layer)


def put_in_stand_ins(layer: Any) -> bool:
    """Show in the containers what `torch.func.functional_call` has put in the tables, if it has put anything."""
    state, stand_ins = layer.kerasish_state, {}
    for path, weight in state.listed_weights.items():
        current = functools.reduce(lambda owner, key: getattr(owner, key, None), path.split("."), layer)
        if current is not weight and isinstance(current, Tensor):
            stand_ins[id(weight)] = current
    if not stand_ins or state.set_aside:
        return False
    for attribute, container in _containers_of(layer).items():
        if any(id(member) in stand_ins for member in members_of(container)):
            state.set_aside = state.set_aside | {attribute: container}
            vars(layer)[attribute] = tree.map_structure(lambda leaf: stand_ins.get(id(leaf), leaf), container)
    return True


def put_back(layer: Any) -> None:
    """Undo `put_in_stand_ins`."""
    vars(layer).update(layer.kerasish_state.set_aside)
    layer.kerasish_state.set_aside = {}

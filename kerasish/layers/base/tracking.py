"""The layers and weights that a user's class keeps in plain lists, tuples and dicts."""

import dataclasses
import functools
from typing import Any

from torch import Tensor, nn

from kerasish.core import tree
from kerasish.layers.base.attributes import members_of

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclasses.dataclass(eq=False)
class Listing:
    """What a layer's containers held when they were last searched."""

    members: list[Any] = dataclasses.field(default_factory=list)
    # The weights among them, by their names in `named_parameters` and `named_buffers`.
    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # The containers themselves, while copies with stand-ins take their place.
    set_aside: dict[str, Any] = dataclasses.field(default_factory=dict)


def _containers_of(layer: Any) -> dict[str, Any]:
    return {
        attribute: value
        for attribute, value in vars(layer).copy().items()  # Another thread's call may add some.
        if attribute not in _MODULE_ATTRIBUTES
        and isinstance(value, (list, tuple, dict))
        and layer._may_hold_layers(attribute)
    }


def search(layer: Any) -> dict[str, Any]:
    """Return the modules and parameters in a layer's containers, each under a key made from its place."""
    return {
        f"{attribute}_{position}_": member
        for attribute, container in _containers_of(layer).items()
        for position, member in enumerate(members_of(container))
        if isinstance(member, (nn.Module, nn.Parameter)) and member is not layer
    }


def register(layer: Any) -> None:
    """Enter in torch's tables what the containers have gained, and take out what they have lost."""
    found, tables = search(layer), (layer._modules, layer._parameters, layer._buffers)
    for key in list(layer._from_containers):
        if key not in found or _has_moved(layer, key, found[key]):
            layer._from_containers.remove(key)
            for table in tables:
                table.pop(key, None)
    listed = set(map(id, found.values()))
    # A weight is still registered when torch has put a stand-in under its name.
    weights = {
        k: w for k, w in layer._listing.weights.items() if id(w) in listed and _is_own_weight(layer, k)
    }
    if any(isinstance(member, Tensor) for member in found.values()):
        named = *layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False)
        weights |= {path: weight for path, weight in named if id(weight) in listed}
    known = set(map(id, (*layer._modules.values(), *weights.values())))
    for key, member in found.items():
        if id(member) not in known:
            if isinstance(member, nn.Module):
                layer._adopt(member)
                layer._modules[key] = member
            else:
                layer._table_for(member)[key] = weights[key] = member
            layer._from_containers.add(key)
    layer._listing.members, layer._listing.weights = list(found.values()), weights


def _has_moved(layer: Any, key: str, member: object) -> bool:
    return layer._modules.get(key, layer._listing.weights.get(key)) is not member


def _is_own_weight(layer: nn.Module, key: str) -> bool:
    return key in layer._parameters or key in layer._buffers


def put_in_stand_ins(layer: Any) -> bool:
    """Show in the containers what `torch.func.functional_call` has put in the tables, if it has put anything."""
    stand_ins = {}
    for path, weight in layer._listing.weights.items():
        current = functools.reduce(lambda owner, key: getattr(owner, key, None), path.split("."), layer)
        if current is not weight and isinstance(current, Tensor):
            stand_ins[id(weight)] = current
    if not stand_ins or layer._listing.set_aside:
        return False
    for attribute, container in _containers_of(layer).items():
        if any(id(member) in stand_ins for member in members_of(container)):
            layer._listing.set_aside[attribute] = container
            vars(layer)[attribute] = tree.map_structure(lambda leaf: stand_ins.get(id(leaf), leaf), container)
    return True


def put_back(layer: Any) -> None:
    """Undo `put_in_stand_ins`."""
    vars(layer).update(layer._listing.set_aside)
    layer._listing.set_aside.clear()

"""Where Keras's files keep each layer and optimizer: under the attributes that lead to it, never its name."""

import collections
import itertools
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerasish.core import registry
from kerasish.core.names import snake_case
from kerasish.core.owned import attributes_of, topology_of
from kerasish.layers.base import torch_modules, tracking
from kerasish.layers.base.layer import Layer
from kerasish.optimizers import Optimizer

_TRAINERS = (Optimizer, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_CONTAINERS = (list, tuple, dict, nn.ModuleList, nn.ModuleDict)


def join(*parts: str) -> str:
    """Join the parts of a path, of which some may be empty."""
    return posixpath.join(*parts).strip("/")


class Layout:
    """The parts of a model by path. A shared part is at its first path only.

    `arrive(path, layer)` is called for each of our layers before its children are looked for.
    """

    def __init__(self, root: nn.Module, arrive: Callable[[str, Any], None] | None = None) -> None:
        self.layers: dict[str, Layer] = {}
        self.torch_modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Any] = {}
        # The weights that a file lists as `<path>/vars/0` and so on, with the layer that they belong to.
        self.groups: dict[str, tuple[Layer, list[Tensor]]] = {}
        self._arrive = arrive
        self._seen: dict[int, Any] = {}
        self._regrouped: set[int] = set()
        self._visit("", root)

    @property
    def weights(self) -> list[Tensor]:
        """Every weight once, in an order that depends on the paths alone."""
        ours = [weight for _, weights in self.groups.values() for weight in weights]
        theirs = map(torch_modules.all_weights, self.torch_modules.values())
        return list(dict.fromkeys(itertools.chain(ours, *theirs)))

    @property
    def modules(self) -> dict[str, nn.Module]:
        """Our layers, the torch modules, and the modules inside those."""
        inner = {
            join(path, name): member
            for path, module in self.torch_modules.items()
            for name, member in module.named_modules()
        }
        return {**self.layers, **inner}

    def _visit(self, path: str, part: object) -> None:
        if id(part) in self._seen:
            return
        self._seen[id(part)] = part
        if isinstance(part, Layer):
            self._visit_layer(path, part)
        elif isinstance(part, _CONTAINERS):
            uses: collections.Counter[str] = collections.Counter()
            for member in part.values() if isinstance(part, (dict, nn.ModuleDict)) else part:
                if isinstance(member, (nn.Module, *_TRAINERS, *_CONTAINERS)):
                    is_container = isinstance(member, _CONTAINERS)
                    name = "container" if is_container else snake_case(type(member).__name__)
                    number = uses[name]
                    uses[name] += self._numbers_taken(path, member)
                    self._visit(join(path, f"{name}_{number}" if number else name), member)
        elif isinstance(part, nn.Module):
            self.torch_modules[path] = part
        elif isinstance(part, _TRAINERS):
            self.optimizers[path] = part

    def _visit_layer(self, path: str, layer: Any) -> None:
        if self._arrive is not None:
            self._arrive(path, layer)
        tracking.refresh(layer)
        self.layers[path] = layer
        groups = layer.file_groups() if hasattr(layer, "file_groups") and layer.built else {}
        self._regrouped.update(id(weight) for weights in groups.values() for weight in weights)
        own = [weight for weight in torch_modules.own_weights(layer) if id(weight) not in self._regrouped]
        own = list(dict.fromkeys([*groups.get("", ()), *own]))
        for name, weights in (groups | {"": own}).items():
            if weights:
                self.groups[join(path, name)] = layer, list(weights)
        for name, child in self._children(layer):
            self._visit(join(path, name), child)

    def _numbers_taken(self, path: str, member: Any) -> int:
        """How far a member of the list at `path` advances the count of its class."""
        return 1

    def _children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        in_containers = layer.kerasish_state.from_containers
        found = {key: child for key, child in layer._modules.items() if key not in in_containers}
        kinds = _TRAINERS if registry.is_builtin(layer) else (*_TRAINERS, *_CONTAINERS)
        found |= {k: v for k, v in attributes_of(layer).items() if isinstance(v, kinds)}
        if topology := topology_of(layer):
            # Keras reaches a model's `layers` first in a graph or a stack, and otherwise in alphabetical order.
            found["layers"] = layer.layers
            if topology.lists_layers:
                yield "layers", found["layers"]
        yield from sorted(found.items(), key=lambda item: (item[0].startswith("_"), item[0]))
        yield from layer._modules.items()

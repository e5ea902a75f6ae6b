"""Plain torch modules as layers: they gain a `name` and a `trainable` flag that their container honours."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerasish.core.names import unique_name


def adopt(module: nn.Module) -> None:
    """Give a module the attributes that every layer has, unless it has its own."""
    if not hasattr(module, "name"):
        vars(module)["name"] = unique_name(type(module).__name__)
    if not hasattr(module, "trainable"):
        vars(module)["trainable"] = True
    _watch(module)


class _Flag:
    """A module's `trainable`. It acts when it is set on one that we watch, and is a plain attribute on others.

    If it acted later, it would undo a `requires_grad_` that came in between.
    """

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is not None and torch.compiler.is_compiling() and "_is_watched" in vars(module):
            return "_thaws" not in vars(module)  # torch 2.11 answers a look into `vars` by coming here again.
        if module is None or "trainable" not in vars(module):
            raise AttributeError("trainable")
        return vars(module)["trainable"]

    def __set__(self, module: nn.Module, value: object) -> None:
        vars(module)["trainable"] = value
        if "_is_watched" in vars(module):
            honour_trainable(module)

    def __delete__(self, module: nn.Module) -> None:
        self.__get__(module)
        del vars(module)["trainable"]


_FLAG = _Flag()


def _watch(module: nn.Module) -> None:
    """Only a class can hear of an assignment. One with a `trainable` of its own is left alone."""
    kind: Any = type(module)
    if not hasattr(kind, "trainable"):  # `_FLAG` does not show on a class.
        if "trainable" not in vars(kind):
            kind.trainable = _FLAG
        vars(module)["_is_watched"] = True


def honour_trainable(module: nn.Module) -> None:
    """Freeze or thaw a module or its parts by their flags. Parameters that its owner froze stay frozen."""
    state = vars(module)
    if not state.get("trainable", True):
        if "_thaws" not in state:
            _freeze(module)
        if module.training:
            module.eval()
        return
    if "_thaws" in state:
        for weight in state.pop("_thaws"):
            weight.requires_grad_(True)
        for part in module.modules():
            if "_thaws" in vars(part):
                _freeze(part)
    for part in module.children():
        honour_trainable(part)


def _freeze(module: nn.Module) -> None:
    """Freeze the parameters, and note in `_thaws` those that were not frozen already."""
    _watch(module)
    vars(module).setdefault("_thaws", []).extend(w for w in module.parameters() if w.requires_grad)
    module.requires_grad_(False)


def own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's own parameters, then the buffers that belong in its `state_dict`."""
    yield from (weight for weight in module._parameters.values() if weight is not None)
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            yield buffer


def all_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's weights in Keras's order: its own, then each child's. Shared ones repeat."""
    yield from own_weights(module)
    for child in module._modules.values():
        if child is not None:
            yield from all_weights(child)


def layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module's children, looking through torch's lists and dicts."""
    for child in module._modules.values():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from layers_in(child)
        elif child is not None and not isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            yield child


def all_modules(root: nn.Module) -> list[Any]:
    """Return a module and its descendants: `modules()` at a tenth of the cost, with shared ones repeated."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def is_stateful(root: nn.Module) -> bool:
    """Whether a layer carries its state from one batch to the next, so that the order of the rows matters."""
    return any(getattr(module, "stateful", False) for module in all_modules(root))

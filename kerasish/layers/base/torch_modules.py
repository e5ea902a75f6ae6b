"""Plain torch modules as layers: their names, their `trainable` flags, and their modes.

A module is frozen in Keras's way by `trainable = False`, and in torch's by `requires_grad_(False).eval()`.
"""

import gc
import itertools
import weakref
from collections.abc import Container, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from kerasish.core import torch_private
from kerasish.core.names import unique_name

_CONTAINERS = nn.ModuleList, nn.ModuleDict
# For a module that a graph took out of others, as by `backbone.forward_features(x)`: those others.
_taken_from: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = weakref.WeakKeyDictionary()


def is_plain(module: object) -> bool:
    """Whether this is a torch module that is none of our layers."""
    return isinstance(module, nn.Module) and not hasattr(type(module), "kerasish_class")


def adopt(module: nn.Module) -> None:
    """Give a module the attributes that every layer has, unless it has its own."""
    if not hasattr(module, "name"):
        vars(module)["name"] = unique_name(type(module).__name__)
    _watch(module)


def adopt_owners(parts: list[Any]) -> None:
    """Let the torch modules that these modules and weights were taken from freeze them and name them."""
    for owner in filter(is_plain, reversed(owners_of(parts))):
        _watch(owner)
        _name_weights(owner)
        for part in filter(is_plain, set(owner.modules()).intersection(parts)):
            hand_to(owner, part)


def hand_to(owner: nn.Module, part: nn.Module) -> None:
    """Keep a module that stands for some of the owner's code in eval mode while the owner is frozen."""
    _taken_from.setdefault(part, weakref.WeakSet()).add(owner)


def owners_of(parts: list[Any]) -> list[nn.Module]:
    """Return the modules that hold any of these modules or weights, the nearest first, in one pass over the heap.

    torch keeps no link to a parent, and no hook reports a method's call or a copy. The garbage collector knows.
    """
    alive = gc.get_objects() if parts else []
    members = {}
    for module in itertools.compress(alive, map(nn.Module.__subclasscheck__, map(type, alive))):
        tables = (vars(module).get(name, {}) for name in ("_modules", "_parameters"))  # It may be half made.
        members[id(module)] = module, {id(member) for table in tables for member in [*table.values()]}
    owners: list[nn.Module] = []
    while held := set(map(id, parts)):
        parts = [members.pop(key)[0] for key, (_, own) in [*members.items()] if not held.isdisjoint(own)]
        owners += parts
    return owners


class _Flag(int):
    """A module's `trainable`. An assignment drops this object, and so takes effect at once.

    If it did so later, it would undo a `requires_grad_` that came in between.
    """

    module: weakref.ref[nn.Module]

    def __new__(cls, module: nn.Module, trainable: int) -> Self:
        flag = super().__new__(cls, trainable)
        flag.module = weakref.ref(module)
        return flag

    def __del__(self) -> None:
        if (module := self.module()) is None or (new := vars(module).get("trainable")) is None:
            return
        # An earlier flag that is put back, as after a GAN's step, is no new choice.
        if getattr(new, "module", None) is not self.module:
            vars(module)["kerasish_inherits"] = False
            if not new:
                _freeze(module, is_late=False)
            honour_trainable(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> int:
        return _Flag(memo[key], self) if (key := id(self.module())) in memo else bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (bool(self),)


def _watch(module: nn.Module) -> None:
    """Apply the flags that were set unseen, and give each part one, so that the next assignment is seen."""
    for part in module.modules():
        if part.training and is_plain(part) and _has_only_frozen_weights(part):
            vars(part)["kerasish_keeps_training"] = True  # Its owner left out the `eval()`.
        if not hasattr(part, "trainable"):
            vars(part).update(trainable=True, kerasish_inherits=False)
    honour_trainable(module)


def honour_flags(layer: nn.Module) -> None:
    """Catch up with a layer's torch modules: with flags that were set, and with weights that have no name."""
    for child in layers_in(layer):
        if is_plain(child) and honour_trainable(child, layer.training):
            _name_weights(layer)


def honour_trainable(module: nn.Module, parent_trains: bool = False) -> bool:
    """Freeze or thaw a module and its parts. Return whether one of their weights has no name yet."""
    state, is_unnamed = vars(module), False
    if not torch.compiler.is_compiling():
        if type(state.get("trainable")) is bool:
            state["trainable"] = _Flag(module, state["trainable"])
        for weight in module._parameters.values():
            is_unnamed |= isinstance(weight, nn.Parameter) and not hasattr(weight, "path")
    if not _flag_of(module):
        if "kerasish_thaws" not in state:
            _freeze(module, is_late=True)
        if module.training:
            _rest(module)
    elif "kerasish_thaws" in state:
        was_frozen = {weight for weight in module.parameters() if not weight.requires_grad}
        for weight in state.pop("kerasish_thaws"):
            weight.requires_grad_(True)
        for part in module.children():
            if vars(part).get("kerasish_inherits"):
                _hand_flag(part, True)
                honour_trainable(part)
        for part in module.modules():  # One that is still frozen may share a weight.
            if "kerasish_thaws" in vars(part):
                _freeze_weights(part, was_frozen)
    if parent_trains and "kerasish_rests" in state and not _is_frozen(module):
        set_mode(module, True)
    trains = module.training or (parent_trains and "kerasish_thaws" in state)
    for child in module._modules.values():
        if child is not None:
            is_idle_layer = trains and not (module.training or child.training or is_plain(child))
            if is_idle_layer and any(weight.requires_grad for weight in child.parameters()):
                child.train()  # One of our layers, which has been thawed inside a frozen module.
            is_unnamed |= honour_trainable(child, trains)
    return is_unnamed


def _flag_of(module: nn.Module) -> bool:
    if torch.compiler.is_compiling() and isinstance(vars(module).get("trainable"), _Flag):
        return "kerasish_thaws" not in vars(module)  # torch 2.11 cannot trace a subclass of int.
    return bool(vars(module).get("trainable", True))


def _freeze(module: nn.Module, is_late: bool) -> None:
    """Freeze a module and hand its flag down. If that was set unseen, a part's own `True` counts as later."""
    _freeze_weights(module)
    for child in filter(is_plain, module.children()):
        if _flag_of(child):
            if is_late and _was_thawed_unseen(child):
                continue
            _hand_flag(child, False)
        _freeze(child, is_late)


def _was_thawed_unseen(module: nn.Module) -> bool:
    """Whether a `trainable` stems neither from us nor from the module's constructor."""
    if "trainable" not in vars(module) or "kerasish_inherits" in vars(module):
        return False
    codes = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(module).__mro__)
    return not any("trainable" in code.co_names for code in codes if code)


def _hand_flag(child: nn.Module, trainable: bool) -> None:
    vars(child).pop("trainable", None)
    vars(child).update(trainable=trainable, kerasish_inherits=not trainable)


def _freeze_weights(module: nn.Module, among: Container[Tensor] | None = None) -> None:
    """Freeze the parameters that no torch child holds, and note those that were not frozen already."""
    of_layers = (w for child in module.children() if not is_plain(child) for w in child.parameters())
    own = *module.parameters(recurse=False), *of_layers
    weights = [weight for weight in own if weight.requires_grad and (among is None or weight in among)]
    vars(module).setdefault("kerasish_thaws", []).extend(weight.requires_grad_(False) for weight in weights)


def _name_weights(root: nn.Module) -> None:
    for path, weight in (*root.named_parameters(), *root.named_buffers()):
        if not hasattr(weight, "path"):  # A tensor's `name` cannot be set.
            vars(weight)["path"] = path


def set_mode(child: nn.Module, training: bool) -> None:
    """Switch a layer's child to training or eval mode. Frozen torch modules stay in eval mode."""
    frozen = list(_frozen_parts(child)) if training and is_plain(child) else []
    if child not in frozen:
        child.train(training)
    for part in frozen:
        _rest(part)
        honour_trainable(part, parent_trains=True)  # Wakes what was thawed inside it.


def _rest(module: nn.Module) -> None:
    """Keep a module in eval mode until it is thawed."""
    for part in filter(is_plain, module.modules()):
        vars(part)["kerasish_rests"] = True
    module.eval()


def _frozen_parts(module: nn.Module | None) -> Iterator[nn.Module]:
    if module is None or not is_plain(module):
        return
    if _is_frozen(module):
        yield module
        return
    vars(module).pop("kerasish_rests", None)
    if "kerasish_keeps_training" in vars(module) and not _has_only_frozen_weights(module):
        del vars(module)["kerasish_keeps_training"]
    for part in module._modules.values():
        yield from _frozen_parts(part)


def _is_frozen(module: nn.Module) -> bool:
    owners = _taken_from.get(module, ())
    # An owner's flag has been handed down to its members, which may have been thawed since.
    frozen_owners = (o for o in owners if _is_frozen(o) and (_flag_of(o) or module not in o.modules()))
    if not _flag_of(module) or next(frozen_owners, None) is not None:
        return True
    may_train = module.training or "kerasish_keeps_training" in vars(module)
    return not may_train and not isinstance(module, _CONTAINERS) and _has_only_frozen_weights(module)


def _has_only_frozen_weights(module: nn.Module) -> bool:
    weights = (weight for weight in all_weights(module) if isinstance(weight, nn.Parameter))
    first = next(weights, None)
    return first is not None and not (first.requires_grad or any(weight.requires_grad for weight in weights))


def own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's own parameters, then the buffers that belong in its `state_dict`."""
    yield from (weight for weight in module._parameters.values() if weight is not None)
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in torch_private.non_persistent_buffers(module):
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
        if isinstance(child, _CONTAINERS):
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

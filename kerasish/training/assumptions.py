"""Everything that a recording of a model takes for granted, as a value that can be compared."""

import collections
import functools
import inspect
import operator
import types
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerasish import config, torch_private
from kerasish.layers.weighted import WeightedModule, all_modules
from kerasish.metrics import Metric
from kerasish.optimizers import Optimizer
from kerasish.registry import Configurable, is_builtin
from kerasish.training import purity

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, range})
_BOOKKEEPING = frozenset({dict, collections.OrderedDict, set, list})
# The methods of a user's object that a step may call.
_ENTRIES = (
    "forward",
    "call",
    "__call__",
    "compute_mask",
    "compute_loss",
    "get_initial_state",
    "convolution_op",
)
_INTERCEPTORS = ("__getattr__", "__getattribute__", "train")
_LARGEST_CONTAINER = 1000


class Assumptions:
    """A model's modules and weights, and other parts of a step such as its losses, as they are now.

    Attributes:
        key: Changes when any setting or weight is replaced.
        is_pure: Whether all user code is known to only compute, from its arguments and from what `key` covers.
        weights: The model's `weights`.
        buffers: All of its buffers, also those that are no weights.
    """

    def __init__(self, model: WeightedModule, others: Iterable[Any] = ()) -> None:
        self.weights, self.buffers = model.weights, list(model.buffers())
        survey = _Survey()
        survey.add_modules(model)
        for part in others:
            survey.add_setting(part)
        self.has_user_code, self.is_pure = (
            survey.has_user_code,
            not survey.has_user_code or survey.follow_user_code(),
        )
        self.has_hooks = survey.has_hooks or torch_private.has_global_hooks()
        # The objects are kept, so that no others can take their ids.
        self._objects, self._globals = survey.objects, _global_settings()
        self.key: Hashable = frozenset(
            [(self._globals, *survey.facts, *map(id, survey.objects))]
        )  # Hashed only once.

        modules = [owner for owner in survey.owners.values() if isinstance(owner, nn.Module)]
        self._tensors = [tensor for tensor in survey.objects if isinstance(tensor, Tensor)]
        tables = [*map(vars, survey.owners.values()), *map(vars, self._tensors)]
        self._tables = [
            table.values() for table in (*tables, *(t for m in modules for t in torch_private.tables_of(m)))
        ]
        self._values, self._tensor_facts = list(chain.from_iterable(self._tables)), self._describe_tensors()
        self._is_complete = not self.has_user_code and all(map(is_builtin, modules))

    def _describe_tensors(self) -> list[Any]:
        return [(t.data_ptr(), t.requires_grad, torch_private.has_gradient_hooks(t)) for t in self._tensors]

    def still_hold(self) -> bool:
        """A quick look, which says True only if nothing that built-in parts read has been touched."""
        return (
            self._is_complete
            and sum(map(len, self._tables)) == len(self._values)
            and all(map(operator.is_, chain.from_iterable(self._tables), self._values))
            and self._describe_tensors() == self._tensor_facts
            and _global_settings() == self._globals
        )


def _global_settings() -> tuple[Any, ...]:
    return config.epsilon(), config.floatx(), torch_private.has_global_hooks()


class _Survey:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.objects: list[Any] = []
        self.has_user_code = self.has_hooks = False
        # The objects whose attributes user code could read, by id, and the functions that a step calls.
        self.owners: dict[int, Any] = {}
        self._callables: list[Any] = []
        self._names, self._seen = set(_ENTRIES), set[int]()
        self._is_barred = self._changes_containers = self._reaches_containers = False

    def add_modules(self, root: nn.Module) -> None:
        for module in all_modules(root):
            self.has_hooks |= torch_private.has_call_hooks(module)
            self.has_user_code |= getattr(type(module), "computes_with_user_code", _is_users)(module)
            self._add_attributes(module)
            for weight in (*module._parameters.values(), *module._buffers.values()):
                if weight is not None:
                    self._add_tensor(weight)
                    self.add_setting(getattr(weight, "regularizer", None))

    def _add_tensor(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
            self._is_barred = self.has_user_code = True
            return
        self.objects.append(tensor)
        self.facts += (
            tensor.data_ptr(),
            tensor.shape,
            tensor.requires_grad,
        )
        self.has_hooks |= torch_private.has_gradient_hooks(tensor)

    def _add_attributes(self, owner: Any) -> None:
        self.objects.append(owner)
        self.owners[id(owner)] = owner
        is_ours = is_builtin(owner) or _is_stock(type(owner))
        for name, value in vars(owner).items():
            if type(value) not in _BOOKKEEPING and _matters(name):
                if type(value) in _PLAIN:
                    self.facts.append(value)
                elif is_ours or name in _settings_of(type(owner)):
                    self.add_setting(value)

    def add_setting(self, value: Any) -> None:
        """Note a value that our own code reads or calls."""
        if type(value) in _PLAIN or isinstance(value, np.generic):
            self.facts.append(value)
        elif type(value) is tuple:
            for item in value:
                self.add_setting(item)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, Configurable) and is_builtin(value) and not isinstance(value, nn.Module):
            self._add_attributes(value)
        else:
            self.objects.append(value)
            if callable(value) and not is_builtin(value):
                self.has_user_code = True
                self._callables.append(value)

    def follow_user_code(self) -> bool:
        """Note all that user code can reach, and return whether all of it is harmless."""
        for value in self._callables:
            self._reach(value)
        visited: set[tuple[int, str]] = set()
        progress = None
        while not self._is_barred and progress != (progress := (len(self._names), len(self.owners))):
            for owner in list(self.owners.values()):
                classes = [
                    vars(kind)
                    for kind in type(owner).__mro__[:-1]
                    if not (is_builtin(kind) or _is_stock(kind))
                ]
                self._is_barred |= any(name in members for members in classes for name in _INTERCEPTORS)
                for members in (vars(owner), *classes):
                    for name in sorted(self._names & members.keys()):
                        if (id(members[name]), name) not in visited:
                            visited.add((id(members[name]), name))
                            self._reach(members[name])
        return not self._is_barred and not (self._changes_containers and self._reaches_containers)

    def _reach(self, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, (np.generic, Tensor)):
            return self.add_setting(value)
        if id(value) in self._seen or id(value) in self.owners or purity.is_harmless(value):
            return self.objects.append(value)
        if type(value) is not tuple:
            self._seen.add(id(value))
            self.objects.append(value)
        for part in self._parts_of(value):
            self._reach(part)
        return None

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if type(value) in (tuple, list, dict) and len(value) <= _LARGEST_CONTAINER:
            items = list(value.values() if isinstance(value, dict) else value)
            self.facts.append(len(items))
            is_of_layers = items and all(isinstance(item, nn.Module) for item in items)
            self._reaches_containers |= type(value) is not tuple and not is_of_layers
            return [*items, *value] if isinstance(value, dict) else items
        if isinstance(value, types.FunctionType):
            reading = purity.read(value.__code__)
            self._is_barred |= reading.is_barred
            self._changes_containers |= reading.changes_containers
            self._names |= reading.attribute_names
            self.objects.append(value.__code__)
            return purity.outside_values(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, (property, staticmethod)):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, nn.Module):  # One outside the model, whose mode the loop does not set.
            self.add_modules(value)
            self.facts += [module.training for module in all_modules(value)]
            return list(self._callables)
        if isinstance(value, Configurable) and not isinstance(value, (Metric, Optimizer)):
            self._add_attributes(value)
            return list(self._callables)
        # `super()` names the class of an object that is being read anyway.
        self._is_barred |= not (
            inspect.isclass(value) and any(isinstance(owner, value) for owner in self.owners.values())
        )
        return ()


def _is_users(module: nn.Module) -> bool:
    return not is_builtin(module) and type(module) not in (nn.ModuleList, nn.ModuleDict)


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")


@functools.cache
def _settings_of(kind: type) -> frozenset[str]:
    """The constructor arguments of the library classes that a user's class stands on."""
    bases = [
        base for base in kind.__mro__ if (is_builtin(base) or _is_stock(base)) and "__init__" in vars(base)
    ]
    return frozenset(
        {"seed_generator", *(name for base in bases for name in inspect.signature(base.__init__).parameters)}
    )


@functools.cache
def _matters(attribute: str) -> bool:
    """Whether a forward pass could read an attribute. The loop sets the mode, and the rest serve the loop."""
    loop_state = ("training", "optimizer", "loss", "history", "stop_training", "_compiled", "_run", "_given")
    is_derived = attribute in ("graph", "_graph", "_endpoints")
    return (
        attribute not in loop_state
        and not is_derived
        and not attribute.endswith(("_initializer", "_constraint"))
    )

"""Everything that a recording of a model takes for granted, as a value that can be compared."""

import argparse
import collections
import dataclasses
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

from kerasish import config
from kerasish.core import settings, torch_private, tree
from kerasish.core.owned import attributes_of, graph_of, state_of
from kerasish.core.registry import Configurable, is_builtin
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.torch_modules import all_modules
from kerasish.metrics import Metric
from kerasish.optimizers import Optimizer
from kerasish.training.jit import purity
from kerasish.training.snapshot import Variables

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, range})
_BOOKKEEPING = frozenset({dict, collections.OrderedDict, set, list})
# The members of an object that a step may hand to user code, or call without naming them in it.
_ENTRIES = (
    "forward call __call__ compute_mask compute_loss get_initial_state losses arguments "
    "__getitem__ __iter__ __len__ __bool__ __contains__"
).split()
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

    def __init__(self, model: Layer, others: Iterable[Any] = ()) -> None:
        self.weights, self.buffers = model.weights, list(model.buffers())
        survey = _Survey()
        survey.add_modules(model)
        for part in others:
            survey.add_setting(part)
        self.has_user_code = survey.has_user_code
        self.is_pure = not survey.has_user_code or survey.follow_user_code()
        self.has_hooks = survey.has_hooks or torch_private.has_global_hooks()
        # The objects are kept, so that no others can take their ids.
        self._objects, self._globals = survey.objects, _global_settings()
        self.key: Hashable = frozenset([(self._globals, *survey.facts)])  # Hashed only once.
        self._owners, self._containers, self._arrays = survey.owners, survey.containers, survey.arrays

        modules = [owner for owner in survey.owners.values() if isinstance(owner, nn.Module)]
        self._tensors = [tensor for tensor in survey.objects if isinstance(tensor, Tensor)]
        holders = *survey.owners.values(), *filter(None, map(state_of, modules)), *self._tensors
        tables = [*map(vars, holders), *survey.containers]
        tables += [table for module in modules for table in torch_private.tables_of(module)]
        self._tables = [table.values() if hasattr(table, "values") else table for table in tables]
        self._is_complete = not self.has_user_code and all(map(is_builtin, modules))
        self._values = list(chain.from_iterable(self._tables)) if self._is_complete else []
        self._tensor_facts = self._describe_tensors()

    def _describe_tensors(self) -> list[Any]:
        return [
            (t.data_ptr(), t.shape, t.stride(), t.requires_grad, torch_private.has_gradient_hooks(t))
            for t in self._tensors
        ] + [_contents(array) for array in self._arrays]

    def user_variables(self) -> Variables:
        """Return the present value of all that user code could assign to."""
        owners = [owner for owner in self._owners.values() if not is_builtin(type(owner))]
        classes = {kind for owner in owners for kind in type(owner).__mro__[:-1] if not _is_library(kind)}
        return Variables([*owners, *classes], self._containers, self._arrays)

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
    ours = config.epsilon(), config.floatx(), config.image_data_format()
    return *ours, torch.get_default_dtype(), torch_private.has_global_hooks()


class _Survey:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.objects: list[Any] = []
        self.containers: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.has_user_code = self.has_hooks = False
        # The objects whose attributes user code could read, by id, and the functions that a step calls.
        self.owners: dict[int, Any] = {}
        self._callables: list[Any] = []
        self._names, self._seen = set(_ENTRIES), set[int]()
        self._is_barred = False

    def _keep(self, value: object) -> None:
        self.objects.append(value)
        self.facts.append(id(value))

    def add_modules(self, root: nn.Module) -> None:
        for module in all_modules(root):
            self.has_hooks |= torch_private.has_call_hooks(module)
            self.has_user_code |= getattr(type(module), "computes_with_user_code", _is_users)(module)
            self._add_attributes(module)
            for constant in graph.constants if (graph := graph_of(module)) else ():
                self.add_setting(constant)
            for weight in (*module._parameters.values(), *module._buffers.values()):
                if weight is not None:
                    self._add_tensor(weight)
                    self.add_setting(getattr(weight, "regularizer", None))

    def _add_tensor(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
            self._is_barred = self.has_user_code = True
            return
        self._keep(tensor)
        self.facts += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
        self.has_hooks |= torch_private.has_gradient_hooks(tensor)

    def _add_attributes(self, owner: Any) -> None:
        self._keep(owner)
        self.owners[id(owner)] = owner
        is_ours = _is_library(type(owner))
        if not is_ours:
            self._names |= _overrides_in(owner.__class__)
        for value in tree.flatten(settings.followed(owner)):
            self.add_setting(value)
        if state := state_of(owner):
            self.facts += state.placement.dtype, state.placement.device
            # The first call sets `has_mode`, which no result depends on.
            self.facts += [v for name, v in vars(state).items() if type(v) in _PLAIN and name != "has_mode"]
        for name, value in attributes_of(owner).items():
            if name in _loop_fields(owner.__class__) or name.endswith(("_initializer", "_constraint")):
                continue  # No forward pass reads these.
            self.facts.append(name)
            if type(value) in _PLAIN:
                self.facts.append(value)
            elif name == "trainable" and isinstance(value, int):
                self.facts.append(
                    bool(value)
                )  # While a torch module's flag is kept, a new one has no effect.
            elif (is_ours and type(value) not in _BOOKKEEPING) or name in _settings_of(owner.__class__):
                self.add_setting(value)

    def add_setting(self, value: Any) -> None:
        """Note a value that our own code reads or calls."""
        if type(value) in _PLAIN or isinstance(value, np.generic):
            self.facts.append(value)
        elif type(value) is tuple or (type(value) is list and not _is_vocabulary(value)):
            for item in self._items_of(value):
                self.add_setting(item)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, settings.Reading):
            self._add_tensor(value.variable)
        elif _holds_numbers(value):
            self.arrays.append(value)
            self.facts += _contents(value)
            self._keep(value)
        elif isinstance(value, Configurable) and is_builtin(value) and not isinstance(value, nn.Module):
            self._add_attributes(value)
        else:
            self._keep(value)
            if callable(value) and not _is_ours(value):
                self.has_user_code = True
                self._callables.append(value)

    def follow_user_code(self) -> bool:
        """Note all that user code can reach, and return whether all of it is harmless."""
        for value in self._callables:
            self._reach(value)
        visited: set[tuple[int, int, str]] = set()
        progress = None
        while progress != (progress := (len(self._names), len(self.owners))):
            for owner in list(self.owners.values()):
                classes = [vars(kind) for kind in type(owner).__mro__[:-1] if not _is_library(kind)]
                self._is_barred |= any(name in members for members in classes for name in _INTERCEPTORS)
                for members in (vars(owner), *classes):
                    for name in sorted(self._names & members.keys()):
                        if (id(owner), id(members[name]), name) not in visited:
                            visited.add((id(owner), id(members[name]), name))
                            self._reach(members[name])
        return not self._is_barred

    def _reach(self, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, (np.generic, Tensor)):
            return self.add_setting(value)
        if id(value) in self._seen or id(value) in self.owners or purity.is_harmless(value):
            return self._keep(value)
        if type(value) is not tuple:
            self._seen.add(id(value))
            self._keep(value)
        for part in self._parts_of(value):
            self._reach(part)
        return None

    def _items_of(self, container: Any) -> list[Any]:
        self.facts.append(len(container))
        if type(container) is not tuple:
            self.containers.append(container)
        return [*container, *(container.values() if isinstance(container, dict) else ())]

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if type(value) in (tuple, list, dict) and len(value) <= _LARGEST_CONTAINER:
            return self._items_of(value)
        # Barred code is read on for `jit_compile=True`, but not into the depths of an installed package.
        if inspect.isfunction(value) and not (self._is_barred and "-packages" in value.__code__.co_filename):
            reading = purity.read(value.__code__)
            self._is_barred |= reading.is_barred
            self._names |= reading.attribute_names
            self._keep(value.__code__)
            self.owners[id(value)] = value
            return purity.outside_values(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, (property, staticmethod, classmethod)):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, nn.Module):  # One outside the model, whose mode the loop does not set.
            self.add_modules(value)
            self.facts += [module.training for module in all_modules(value)]
            return list(self._callables)
        is_setting = isinstance(value, Configurable) and not isinstance(value, (Metric, Optimizer))
        if is_setting or _is_record(value):
            self._add_attributes(value)
            return list(self._callables)
        if _holds_numbers(value) and value.size <= _LARGEST_CONTAINER:
            self.add_setting(value)
        # `super()` names the class of an object that is being read anyway.
        is_own_class = inspect.isclass(value) and any(isinstance(one, value) for one in self.owners.values())
        self._is_barred |= not is_own_class
        return ()


def _holds_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _is_vocabulary(values: list[Any]) -> bool:
    """A layer reads such a list once, into a table of its own."""
    return len(values) > _LARGEST_CONTAINER and type(values[0]) is not float


def _is_users(module: nn.Module) -> bool:
    return not is_builtin(module) and type(module) not in (nn.ModuleList, nn.ModuleDict)


def _is_ours(value: object) -> bool:
    return is_builtin(value) and (not inspect.isfunction(value) or purity.is_harmless(value))


def _is_library(kind: type) -> bool:
    is_plain_holder = kind in (types.FunctionType, types.SimpleNamespace)
    return is_plain_holder or is_builtin(kind) or kind.__module__.startswith("torch.nn.modules.")


def _is_record(value: object) -> bool:
    """Whether this is an object of the kind that people keep a model's settings in."""
    is_dataclass = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_dataclass or type(value) in (types.SimpleNamespace, argparse.Namespace)


@functools.lru_cache(maxsize=1024)
def _overrides_in(kind: type) -> frozenset[str]:
    """The members of a user's class that stand in for those with which a library class computes."""
    own = {name for base in kind.__mro__ if not _is_library(base) for name in vars(base)}
    # What a model adds to a layer serves the loop.
    bases = [base for base in kind.__mro__ if _is_library(base) and not hasattr(base, "compiled")]
    inherited = {name for base in bases for name in vars(base) if not name.startswith(("__", "reset_"))}
    return frozenset((own & inherited).difference(dir(Layer)))


@functools.lru_cache(maxsize=1024)
def _settings_of(kind: type) -> frozenset[str]:
    """The constructor arguments of the library classes that a user's class stands on."""
    bases = [base for base in kind.__mro__ if _is_library(base) and "__init__" in vars(base)]
    arguments = (name for base in bases for name in inspect.signature(vars(base)["__init__"]).parameters)
    return frozenset({"seed_generator", *arguments})


@functools.lru_cache(maxsize=1024)
def _loop_fields(kind: type) -> frozenset[str]:
    """The fields that Model declares, such as `history`, if this is a model's class."""
    bases = [base for base in kind.__mro__ if _is_library(base) and "compiled" in vars(base)]
    return frozenset(name for base in bases for name in inspect.get_annotations(base))

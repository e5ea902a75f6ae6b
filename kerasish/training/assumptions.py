"""Everything that a recording of a model takes for granted, as a value that can be compared."""

import collections
import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import nn

from kerasish import config, torch_private
from kerasish.layers.weighted import all_modules
from kerasish.registry import Configurable, is_builtin

_PLAIN = frozenset({bool, int, float, str, type(None)})
_BOOKKEEPING = frozenset({dict, collections.OrderedDict, set, list})


class Assumptions(NamedTuple):
    """`key` changes when any setting or weight is replaced. User code and hooks may depend on anything else."""

    key: Hashable
    objects: list[Any]  # Whoever keeps the key keeps these, so that no other object can take their ids.
    has_user_code: bool
    has_hooks: bool


def assumptions_of(model: nn.Module, others: Iterable[Any] = ()) -> Assumptions:
    """Describe a model's modules and weights, and other parts of a step such as its losses."""
    survey = _Survey()
    for module in all_modules(model):
        survey.add_module(module)
    for part in others:
        survey.add_value(part)
    key = (config.epsilon(), *survey.facts, *map(id, survey.objects))
    return Assumptions(
        key, survey.objects, survey.has_user_code, survey.has_hooks or torch_private.has_global_hooks()
    )


class _Survey:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.objects: list[Any] = []
        self.has_user_code = self.has_hooks = False

    def add_module(self, module: Any) -> None:
        self.has_hooks |= torch_private.has_call_hooks(module)
        self.has_user_code |= getattr(type(module), "computes_with_user_code", _is_users)(module)
        self._add_attributes(module)
        for weight in (*module._parameters.values(), *module._buffers.values()):
            if weight is not None:
                self.objects.append(weight)
                self.facts += weight.data_ptr(), weight.requires_grad
                self.has_hooks |= torch_private.has_gradient_hooks(weight)
                self.add_value(getattr(weight, "regularizer", None))

    def _add_attributes(self, owner: Any) -> None:
        self.objects.append(owner)
        for name, value in vars(owner).items():
            if type(value) not in _BOOKKEEPING and _matters(name):
                if type(value) in _PLAIN:
                    self.facts.append(value)
                else:
                    self.add_value(value)

    def add_value(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self.facts.append(value)
        elif type(value) is tuple:
            for item in value:
                self.add_value(item)
        elif isinstance(value, Configurable) and is_builtin(value):
            self._add_attributes(value)
        else:
            self.objects.append(value)
            self.has_user_code |= callable(value) and not is_builtin(value)


def _is_users(module: nn.Module) -> bool:
    return not is_builtin(module) and type(module) not in (nn.ModuleList, nn.ModuleDict)


@functools.cache
def _matters(attribute: str) -> bool:
    """Whether a forward pass could read an attribute. The loop sets the mode, and the rest serve it or the update."""
    loop_state = (
        "training",
        "optimizer",
        "loss",
        "history",
        "stop_training",
        "_compiled",
        "_run",
        "graph",
        "_endpoints",
        "_given",
    )
    return attribute not in loop_state and not attribute.endswith(("_initializer", "_constraint"))

"""Keep the attributes that users give their layers from clashing with the library's and torch's."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import nn

from kerasish.core import tree

Value = TypeVar("Value")

# The methods that training calls, and whose names people also give to plain values.
_NEEDED = frozenset({"train", "eval", "to", "modules", "children", "parameters", "buffers"})
_LONGEST_SEARCHED = 1000


class NoGraphError(AttributeError, ValueError):
    """A layer was asked for symbolic tensors that it does not have. `hasattr` then says False."""


class replaceable(Generic[Value]):
    """A property that gives way to a user's attribute of the same name."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, layer: Any, owner: type | None = None) -> Value:
        if layer is None:
            return self  # type: ignore[return-value]
        for table in (layer._modules, layer._parameters, layer._buffers):
            if self._compute.__name__ in table:
                return table[self._compute.__name__]
        return self._compute(layer)


def refuse_clash(kind: type, key: str, value: object) -> None:
    """Refuse an attribute that the class would hide, or that would hide a method which is needed."""
    member = getattr(kind, key, None)
    if isinstance(member, property):
        clashes = member.fset is None
    elif isinstance(value, (nn.Module, nn.Parameter)):
        clashes = inspect.isfunction(member)
    else:
        clashes = key in _NEEDED and member is not None and not callable(value)
    if clashes:
        hint = "Pass `dtype` to `super().__init__`, or give" if key == "dtype" else "Give"
        raise AttributeError(
            f"`{key}` already has a meaning in {kind.__name__}, so it cannot be assigned. "
            f"{hint} your attribute another name, such as `my_{key}`."
        )


def require_initialized(layer: nn.Module) -> None:
    """Refuse a layer whose constructor has not called its base's."""
    if "kerasish_state" not in vars(layer):
        raise RuntimeError(f"Call `super().__init__()` first in {type(layer).__name__}.__init__.")


def members_of(value: object) -> list[Any]:
    """Return what an attribute holds. A long table of plain values, such as a vocabulary, is not searched."""
    if isinstance(value, (list, tuple, dict)) and len(value) > _LONGEST_SEARCHED:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        if isinstance(first, (str, int, float)):
            return []
    return tree.flatten(value)

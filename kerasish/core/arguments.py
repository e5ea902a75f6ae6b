"""Checks that constructors share. Each returns the argument as a plain Python value."""

import importlib
import math
import numbers
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any, TypeVar

from torch.nn import Parameter

from kerasish.core.names import suggestion
from kerasish.core.settings import Reading

Choice = TypeVar("Choice")


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Require a whole number that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, but got {value!r}.")
    return int(value)


def integers(name: str, value: object, length: int, minimum: int = 1) -> tuple[int, ...]:
    """Require `length` whole numbers, or one to repeat."""
    values = tuple(value) if isinstance(value, Iterable) else (value,) * length
    if len(values) != length:
        raise ValueError(f"`{name}` must be one integer or {length} of them, but got {value!r}.")
    return tuple(integer(name, item, minimum) for item in values)


def number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, bounds: str = "[]"
) -> float:
    """Require a finite number in an interval. A round bracket in `bounds` leaves that end out.

    A Variable gives a `Reading`, so that a setting which is assigned the result follows it.
    """
    result = math.nan if isinstance(value, bool) or not hasattr(value, "__float__") else float(value)
    above = result >= low if bounds[0] == "[" else result > low
    below = result <= high if bounds[1] == "]" else result < high
    if not (above and below and math.isfinite(result)):
        interval = f"{bounds[0]}{low:g}, {high:g}{bounds[1]}"
        raise ValueError(f"`{name}` must be a finite number in {interval}, but got {value!r}.")
    # An optimizer's rate or step count, which has `write`, is passed around as a number.
    if isinstance(value, Parameter) and not hasattr(value, "write"):
        return Reading.of(value)
    return value if isinstance(value, Reading) else result


def one_of(name: str, value: Choice, choices: Collection[object]) -> Choice:
    """Require one of a few values."""
    if value not in list(choices):
        raise ValueError(f"Unsupported `{name}` {value!r}. {suggestion(value, map(str, choices))}")
    return value


def passed_on(scope: dict[str, Any], *kept: str) -> dict[str, Any]:
    """Return a constructor's arguments, given its `locals()`, without those that it keeps to itself."""
    skipped = ("self", "kwargs", "__class__", *kept)
    return {name: value for name, value in scope.items() if name not in skipped} | scope["kwargs"]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with kerasish's '{extra}' extra: "
            f'run pip install ".[{extra}]" in the kerasish folder.'
        ) from error

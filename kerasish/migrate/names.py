"""From a dotted path in Keras to the one in kerasish, checked against the library itself."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

from kerasish.migrate import table

Row = TypeVar("Row")
OLD_ROOTS = {"keras", "tensorflow", *(root.partition(".")[0] for root in table.ROOTS)}


def is_under(path: str, *parents: str) -> bool:
    """Whether a dotted path is one of `parents`, or inside one."""
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def rerooted(path: str) -> str:
    """Spell every way to reach Keras as `keras`."""
    for old, new in table.ROOTS.items():
        if is_under(path, old):
            path = new + path.removeprefix(old)
    return path


@functools.cache
def find(path: str) -> Any:
    """Return what a path below `kerasish` names, or None."""
    try:
        found = pkgutil.resolve_name(f"kerasish.{path}".rstrip("."))
        # A function may hide the module of its own name, as an import sees it.
        parent, _, name = path.rpartition(".")
        return getattr(find(parent), name, found) if path else found
    except (ImportError, AttributeError, ValueError):
        return None


@functools.cache
def today(path: str) -> str | None:
    """Return the path below `kerasish` that an old path leads to, whether or not anything is there.

    One in TensorFlow proper stays whole, and one in any other package gives None.

    >>> today("tensorflow.python.keras.utils.np_utils.to_categorical")
    'utils.to_categorical'
    """
    root, *parts = rerooted(path).split(".")
    if root != "keras":
        return {"tensorflow": rerooted(path), "kerasish": ".".join(parts)}.get(root)
    new, in_engine = "", False
    for part in parts:
        if part in table.SUBMODULES.get(new, "").split() or (in_engine and part in table.ENGINE_MODULES):
            in_engine = in_engine or part == "engine"
            continue
        name = table.RENAMED.get(new, {}).get(part, part)
        places = [f"{new}.{name}".lstrip(".")]
        if isinstance(find(new), ModuleType) and (new in ("", "preprocessing") or new in table.HOMES):
            places += [f"{home}.{name}" for home in table.HOMES if callable(find(f"{home}.{name}"))]
        new = next((place for place in places if find(place) is not None), places[0])
    return new


def new_path(path: str | None) -> str:
    """Return `today(path)`, or "" if there is no path or it leads to another package."""
    return today(path or "") or ""


def is_missing(new: str) -> bool:
    """Whether kerasish lacks a module or a member of one. What an object holds is not looked at."""
    parent = new.rpartition(".")[0]
    return find(new) is None and (isinstance(find(parent), ModuleType) or is_missing(parent))


def advice(new: str) -> str:
    """Return the table's way out for a path that has no translation, as the end of a sentence."""
    return next((f": {text}" for old, text in table.ADVICE.items() if is_under(new, old)), "")


def rows(patterns: Mapping[str, Row], new: str) -> Iterator[Row]:
    """Yield the rows of a table whose pattern matches."""
    return (row for pattern, row in patterns.items() if re.fullmatch(pattern, new))


def keywords_of(target: Callable[..., object] | None) -> set[str] | None:
    """Return the keywords that a function or class takes, or None if there is no telling."""
    classes = target.__mro__[:-1] if inspect.isclass(target) else ()
    functions = [vars(base)["__init__"] for base in classes if "__init__" in vars(base)] or [target]
    known: set[str] = set()
    for function in filter(inspect.isfunction, functions):
        spec = inspect.getfullargspec(inspect.unwrap(function))
        known |= {*spec.args, *spec.kwonlyargs}
        if spec.varkw in (None, "unknown"):  # Base classes collect `unknown` only to refuse it.
            return known | ({"input_dim"} if "input_shape" in known else set())
    return None

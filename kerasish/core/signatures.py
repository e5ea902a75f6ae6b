"""The parameters of users' functions, read the same way in every version of Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# From Python 3.14 an annotation may name what is never defined, and `inspect` fails on that by default.
_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _OPTIONS["annotation_format"] = annotationlib.Format.FORWARDREF


def of(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature, whatever its annotations name."""
    return inspect.signature(function, **_OPTIONS)


class Names(NamedTuple):
    """The names of a function's parameters, in the fields of `inspect.FullArgSpec`."""

    args: list[str]
    varargs: str | None
    kwonlyargs: list[str]
    varkw: str | None


def names(function: Callable[..., Any]) -> Names:
    """Return the names that a function takes beneath its decorators."""
    parameters = of(inspect.unwrap(function)).parameters.values()
    return Names(
        [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)],
        next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None),
        [p.name for p in parameters if p.kind is p.KEYWORD_ONLY],
        next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None),
    )

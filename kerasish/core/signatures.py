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


class Signature(NamedTuple):
    """The named parameters of a method, without `self`."""

    names: tuple[str, ...]
    takes_any_keyword: bool = False

    @classmethod
    def of(cls, method: Callable[..., Any]) -> "Signature":
        parameters = list(of(method).parameters.values())[1:]
        names = tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return cls(names, any(p.kind is p.VAR_KEYWORD for p in parameters))

    def overriding(self, inherited: "Signature") -> "Signature":
        """Return this signature with the names that its `**kwargs` stand for."""
        others = inherited.names[bool(self.names) :] if self.takes_any_keyword else ()
        return self._replace(names=tuple(dict.fromkeys((*self.names, *others))))

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call under their names."""
        return dict(zip(self.names, args, strict=False)) | kwargs

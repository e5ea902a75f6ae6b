"""Default names for objects, and suggestions for misspelt ones."""

import collections
import contextlib
import difflib
import functools
import itertools
import re
import threading
from collections.abc import Iterable, Iterator

_uses: dict[str, int] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.shared = _uses
        # Another thread's `clear_session` must not repeat a name in the model that this one is making.
        self.own: dict[str, int] = {}


_thread = _Thread()


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """Spell a class name as Keras does in default names and files: MaxPooling2D is max_pooling2d."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()


def unique_name(class_name: str) -> str:
    """Return dense, then dense_1, dense_2 and so on."""
    stem = snake_case(class_name)
    number = max(_thread.shared.get(stem, 0), _thread.own.get(stem, 0))
    _thread.shared[stem] = _thread.own[stem] = number + 1
    return f"{stem}_{number}" if number else stem


def numbered(names: Iterable[str], first: int = 0) -> list[str]:
    """Count each name's occurrences: a, b, a become a_0, b_0, a_1."""
    counts = collections.defaultdict[str, Iterator[int]](lambda: itertools.count(first))
    return [f"{name}_{next(counts[name])}" for name in names]


def reset_names() -> None:
    """Start the numbering of default names again."""
    _uses.clear()
    _thread.own.clear()


@contextlib.contextmanager
def keeping_numbers() -> Iterator[None]:
    """Give back the default names that are taken inside a `with` block."""
    before = _thread.shared, _thread.own
    _thread.shared, _thread.own = (uses.copy() for uses in before)
    try:
        yield
    finally:
        _thread.shared, _thread.own = before


def suggestion(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower()[:100], by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."

"""Default names for objects, and suggestions for misspelt ones."""

import collections
import contextlib
import difflib
import functools
import re
from collections.abc import Iterable, Iterator

_uses: collections.Counter[str] = collections.Counter()


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """Spell a class name as Keras does in default names and files: MaxPooling2D is max_pooling2d."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()


def unique_name(class_name: str) -> str:
    """Return dense, then dense_1, dense_2 and so on."""
    stem = snake_case(class_name)
    _uses[stem] += 1
    return stem if _uses[stem] == 1 else f"{stem}_{_uses[stem] - 1}"


def reset_names() -> None:
    """Start the numbering of default names again."""
    _uses.clear()


@contextlib.contextmanager
def keeping_numbers() -> Iterator[None]:
    """Give back the default names that are taken inside a `with` block."""
    before = _uses.copy()
    try:
        yield
    finally:
        _uses.clear()
        _uses.update(before)


def suggestion(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower()[:100], by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."

"""A loader's hold on `add_weight`: no more weights than its file has, and no needless draws."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerasish.core.registry import is_builtin
from kerasish.core.variable import Variable

# Room for weights that no file holds, such as those of a network inside a loss.
SPARE_NUMBERS = 2**25
_WORTH_DEFERRING = 4096


@dataclasses.dataclass
class Allowance:
    """How many numbers the file holds and the weights have taken, and the weights without values."""

    stored: int
    defers: bool
    taken: int = 0
    deferred: list[tuple[Variable, Callable[..., Any]]] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Allowance | None] = contextvars.ContextVar("allowance", default=None)


@contextlib.contextmanager
def limited_to(stored_numbers: int, defers: bool) -> Iterator[Allowance]:
    """Apply an allowance inside a `with` block."""
    allowance = Allowance(stored_numbers, defers)
    token = _current.set(allowance)
    try:
        yield allowance
    finally:
        _current.reset(token)


def claim(layer_name: str, shape: Sequence[int]) -> None:
    """Refuse a weight that the file being loaded cannot hold."""
    if (allowance := _current.get()) is not None:
        allowance.taken += math.prod(shape)
        if allowance.taken > allowance.stored + SPARE_NUMBERS:
            raise ValueError(
                f"Layer '{layer_name}' declares a weight of shape {tuple(shape)}, which the file cannot "
                f"hold: it has {allowance.stored:,} numbers in all."
            )


def defer(weight: Variable, initializer: Callable[..., Any]) -> bool:
    """Whether the loader takes over the filling of this weight."""
    allowance = _current.get()
    if allowance is None or not (allowance.defers and weight.numel() >= _WORTH_DEFERRING):
        return False
    # Layers may compute with their state while they are built, and a user's initializer may do anything.
    if weight.is_state or not is_builtin(initializer):
        return False
    allowance.deferred.append((weight, initializer))
    return True

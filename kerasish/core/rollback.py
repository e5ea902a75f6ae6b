"""Noting state as it is, to put it back later: after a trial run, or when something fails halfway."""

import contextlib
import functools
import random as python_random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kerasish import random
from kerasish.core import threads


class Rollback:
    """Each `keep_` method notes some state now. `restore`, or the end of a `with` block, puts all of it back."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add(self, undo: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Have `restore` make this call."""
        self._steps.append(functools.partial(undo, *args, **kwargs))

    def keep_tensors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Keep the values and shapes of tensors, and return the copies."""
        pairs = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self.add(_refill, pairs)
        return [values for _, values in pairs]

    def keep_contents(self, container: dict[Any, Any] | list[Any] | set[Any]) -> None:
        """Keep which members a container has."""
        self.add(_replace_contents, container, container.copy())

    def keep_generators(self, generators: Iterable[torch.Generator | random.SeedGenerator]) -> None:
        """Keep the positions of random generators."""
        for generator in generators:
            self.add(generator.set_state, generator.get_state())

    def keep_draws(self, device: torch.device, of_python: bool = False, may_hide_draws: bool = True) -> None:
        """Keep torch's global generators, and with `of_python` also Python's and NumPy's.

        They are not put back if another thread has drawn in the meantime, or it would get its numbers twice.
        `may_hide_draws` says that code runs which could draw without `kerasish.random`.
        """
        counts, state = threads.count_draws(), random.global_state(device)
        python_states = (python_random.getstate(), np.random.get_state()) if of_python else None

        def rewind() -> None:
            own, others = threads.count_draws()
            if others != counts[1] or threads.others_are_drawing():
                return
            if not may_hide_draws and own == counts[0] and threading.active_count() > 1:
                return  # Whatever has been drawn, other code than ours has drawn it.
            random.set_global_state(device, state)
            if python_states is not None:
                python_random.setstate(python_states[0])
                np.random.set_state(python_states[1])

        self.add(rewind)

    def restore(self) -> None:
        """Put everything back, the latest first, even if a step fails. This may be done again and again."""
        with contextlib.ExitStack() as stack:
            for step in self._steps:
                stack.callback(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    @contextlib.contextmanager
    def on_error(self) -> Iterator[Self]:
        """Restore only if the `with` block fails."""
        try:
            yield self
        except BaseException:
            self.restore()
            raise


def _refill(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """In place where possible, since compiled steps hold on to the memory."""
    for tensor, values in reversed(pairs):
        if tensor.shape == values.shape:
            tensor.data.copy_(values)
        else:
            tensor.data = values.clone()


def _replace_contents(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    remove = container.pop if isinstance(container, dict) else container.remove
    for key in set(container) - set(contents):  # Not `clear`: other threads may be reading.
        remove(key)
    container.update(contents)

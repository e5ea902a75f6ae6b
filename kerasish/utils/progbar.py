"""A progress bar for loops that users write themselves."""

from collections.abc import Iterable
from typing import Any

from kerasish.callbacks.progress_bar import ProgressBar
from kerasish.core.tensors import to_numpy


class Progbar:
    """Shows the steps done out of `target` (None if unknown), with the mean of each named value so far.

    Values named in `stateful_metrics` are shown as they are. `verbose` is as in `fit`.
    """

    def __init__(
        self, target: int | None, *, verbose: int = 1, stateful_metrics: Iterable[str] | None = None
    ) -> None:
        self.target, self.verbose = target, verbose
        self.stateful_metrics = set(stateful_metrics or ())
        self._bar = ProgressBar(verbose, target)
        self._done = 0
        self._sums: dict[str, tuple[Any, int]] = {}

    def update(
        self, current: int, values: Iterable[tuple[str, Any]] | None = None, finalize: bool | None = None
    ) -> None:
        """Move to step `current`. Reaching `target`, or `finalize`, leaves a line of results."""
        steps, self._done = current - self._done, current
        for name, value in values or ():
            total, count = (0, 0) if name in self.stateful_metrics else self._sums.get(name, (0, 0))
            self._sums[name] = total + to_numpy(value).astype(float) * max(steps, 1), count + max(steps, 1)
        self._bar.advance(steps, self._means)
        if self.target is not None and current >= self.target if finalize is None else finalize:
            self._bar.finish(self._means())

    def add(self, n: int, values: Iterable[tuple[str, Any]] | None = None) -> None:
        """Move on by `n` steps."""
        self.update(self._done + n, values)

    def _means(self) -> dict[str, Any]:
        return {name: total / count for name, (total, count) in self._sums.items()}

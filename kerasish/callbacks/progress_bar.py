"""The progress of one epoch, evaluation or prediction."""

import shutil
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kerasish import processes
from kerasish.callbacks.base import Logs
from kerasish.core import arguments
from kerasish.core.tensors import to_numpy

if TYPE_CHECKING:
    from tqdm import tqdm

REDRAW_SECONDS = 0.1
_METER = "{n_fmt}/{total_fmt} |{bar:20}|"


def can_redraw() -> bool:
    """Whether stdout is a terminal or a notebook, where a carriage return overwrites the line."""
    out = sys.stdout  # None under pythonw.
    return out is not None and (type(out).__module__.startswith("ipykernel") or out.isatty())


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f}s"
    return f"{seconds * 1e3:.0f}ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f}us"


def _value(value: object) -> str:
    array = to_numpy(value)
    if array.dtype.kind != "f" or array.size == 0:
        return str(value)
    mean = float(np.mean(array))  # A per-class metric shows as its mean.
    return f"{mean:.4f}" if mean == 0 or 1e-3 <= abs(mean) < 1e6 else f"{mean:.4e}"


def _described(logs: Logs | None) -> list[str]:
    return [f"{name}: {_value(value)}" for name, value in (logs or {}).items()]


def _folded(head: str, results: list[str], width: int) -> list[str]:
    """Put the results under the head, on as many lines as they need, since a terminal would cut a word."""
    lines = [head]
    for result in results:
        if len(lines) > 1 and len(lines[-1]) + len(" - ") + len(result) <= width:
            lines[-1] += f" - {result}"
        else:
            lines.append(f"  {result}")
    return lines


class ProgressBar:
    """Internal. A context manager that shows progress on stdout, and leaves a line of results behind.

    `verbose` 0 is silent and 2 prints only that line. 1 and "auto" also draw a bar, unless stdout
    is a file or a pipe, and then fold a line that is too wide. `steps` is None when their number is not known.
    """

    def __init__(self, verbose: int | str, steps: int | None, label: str = "") -> None:
        self.verbose = 1 if verbose in ("auto", True) else verbose and arguments.integer("verbose", verbose)
        self.verbose = 0 if processes.rank() else self.verbose
        self.steps, self.label, self.done = steps, label, 0
        self._skipped = 0
        self._bar: tqdm[Any] | None = None
        self._started = self._last_step = self._last_drawn = time.perf_counter()
        self._draws = self.verbose == 1 and can_redraw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._erase()

    def skip(self, steps: int) -> None:
        """Count steps that an earlier run made, and that took no time in this one."""
        self.done += steps
        self._skipped += steps

    def advance(self, steps: int, read_logs: Callable[[], Logs | None] = dict) -> None:
        """Count `steps` more steps as done. `read_logs` is called only when the bar is redrawn."""
        if not self.verbose:
            return
        self.done += steps
        self._last_step = time.perf_counter()
        if self._draws and self._last_step - self._last_drawn >= REDRAW_SECONDS:
            self._draw(" - ".join(_described(read_logs())))
            self._last_drawn = time.perf_counter()

    def finish(self, logs: Logs | None) -> None:
        """Replace the moving bar by a line of results. Without `logs`, print nothing unless a bar was drawn."""
        if not self.verbose or (logs is None and self._bar is None):
            return
        parts = [
            self.label,
            self._position(),
            _duration(time.perf_counter() - self._started),
            f"{_duration((self._last_step - self._started) / max(self.done - self._skipped, 1))}/step",
        ]
        head, results = " - ".join(filter(None, parts)), _described(logs)
        line = " - ".join([head, *results])
        if self._draws and len(line) > (width := shutil.get_terminal_size().columns):
            line = "\n".join(_folded(head, results, width))
        self._erase()
        processes.say(line)

    def _position(self) -> str:
        """The last line keeps the bar, since a quick epoch is over before its first redrawing."""
        if not (self._draws and self.steps):
            return f"{self.done} step{'' if self.done == 1 else 's'}"
        from tqdm import tqdm

        is_ascii = "utf" not in (sys.stdout.encoding or "").lower()
        return tqdm.format_meter(self.done, self.steps, 0, ascii=is_ascii, bar_format=_METER)

    def _draw(self, results: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(results, refresh=False)
            self._bar.update(self.done - self._bar.n)
            return
        from tqdm import tqdm

        position = _METER + " {remaining} left" if self.steps else "{n_fmt} steps"
        self._bar = tqdm(
            desc=self.label,
            total=self.steps,
            initial=self.done,
            postfix=results,
            bar_format=("{desc} - " if self.label else "") + position + "{postfix}",
            file=sys.stdout,
            leave=False,
            dynamic_ncols=sys.stdout.isatty(),
            mininterval=0,
            miniters=1,
        )

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

"""What the callbacks that follow one quantity share: finding it, and knowing which way is better."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kerasish.callbacks.base import Callback, Logs, missing_log
from kerasish.core import arguments
from kerasish.core.tensors import to_numpy

# Whole words of a name. "score" is not here: a Brier score falls, and an F1 score rises.
_LOWER_IS_BETTER = set("loss error crossentropy mse mae rmse mape msle perplexity".split())
_HIGHER_IS_BETTER = set("acc accuracy auc precision recall f1 fbeta iou r2 likelihood".split())


def _with_nested(metrics: Iterable[Any]) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _with_nested(getattr(metric, "metrics", ()))


class MonitorCallback(Callback):
    """A callback that compares the logged quantity `monitor` with its `best` value so far."""

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"`monitor` must be one name, such as 'val_loss', but got {monitor!r}.")
        self.monitor = monitor
        self.mode = arguments.one_of("mode", mode, ("auto", "min", "max"))
        self.min_delta = abs(arguments.number("min_delta", min_delta))
        self.best: float | None = None
        self._was_logged = False

    def needed_logs(self) -> list[str]:
        return [self.monitor]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._was_logged = False

    def _skips_validation(self, epoch: int) -> bool:
        every = self.params.get("validation_freq") or 1
        return epoch + 1 not in every if isinstance(every, Iterable) else (epoch + 1) % every != 0

    def _current(self, epoch: int, logs: Logs | None) -> float | None:
        """Return the monitored value, or None in an epoch that did not measure it."""
        logs = logs or {}
        if logs.get(self.monitor) is None:
            if self._was_logged or (self.monitor.startswith("val_") and self._skips_validation(epoch)):
                return None
            raise missing_log(self, self.monitor, logs)
        self._was_logged = True
        value = to_numpy(logs[self.monitor])
        if value.size != 1:
            raise ValueError(
                f"{type(self).__name__} needs one number, but {self.monitor!r} has shape {value.shape}. "
                "Monitor a metric that averages over the classes."
            )
        return float(value.item())

    def _higher_is_better(self) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        name = self.monitor.removeprefix("val_")
        for metric in _with_nested(getattr(self.model, "metrics", ())):
            direction = getattr(metric, "higher_is_better", None)
            if getattr(metric, "name", None) == name and direction is not None:
                return direction
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        lower, higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
        if name.endswith("_loss"):
            return False
        if lower == higher or words & {"neg", "negative"}:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether {self.monitor!r} should rise or fall. "
                "Pass `mode='max'` or `mode='min'`."
            )
        return higher

    def _improves(self, value: float, reference: float | None) -> bool:
        if math.isnan(value):
            return False
        if self._higher_is_better():
            return reference is None or value - self.min_delta > reference
        return reference is None or value + self.min_delta < reference

"""Callbacks that set the learning rate between epochs. Both log the rate at which each epoch ran."""

import math
from collections.abc import Callable

from kerasish import processes
from kerasish.callbacks.base import Callback, Logs
from kerasish.callbacks.monitor import MonitorCallback
from kerasish.core import arguments, registry, signatures


class _SetsLearningRate(Callback):
    verbose: int

    def added_logs(self) -> list[str] | None:
        return ["learning_rate"] if registry.is_builtin(self) else None

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate)

    def _set_rate(self, epoch: int, rate: float) -> None:
        self.model.optimizer.learning_rate = rate
        if self.verbose:
            processes.say(f"Epoch {epoch + 1}: {type(self).__name__} sets the learning rate to {rate:.6g}.")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs["learning_rate"] = self._rate()


class LearningRateScheduler(_SetsLearningRate):
    """Before each epoch, set the learning rate to `schedule(epoch, rate)`, or to `schedule(epoch)`."""

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        if not callable(schedule):
            raise TypeError(f"`schedule` must be a function of the epoch and the rate, but got {schedule!r}.")
        self.schedule = schedule
        self.verbose = verbose

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Trying the call itself would hide a TypeError raised inside the schedule.
        try:
            given = signatures.of(self.schedule).bind(epoch, self._rate()).args
        except (TypeError, ValueError):
            given = (epoch,)
        self._set_rate(epoch, arguments.number(f"schedule({epoch})", self.schedule(*given), low=0))


class ReduceLROnPlateau(_SetsLearningRate, MonitorCallback):
    """Multiply the learning rate by `factor` when `monitor` has not improved for `patience` epochs.

    An improvement must exceed `min_delta`. After a reduction the count rests for `cooldown` epochs. The rate
    never goes below `min_lr`. Each `fit` starts the count afresh, from the optimizer's current rate.
    """

    state_attributes = ("best", "wait", "cooldown_counter")

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.factor = arguments.number("factor", factor, 0, 1, "[)")
        arguments.number("patience", patience, low=0)
        self.patience = patience
        self.verbose = verbose
        self.cooldown = arguments.integer("cooldown", cooldown, minimum=0)
        self.min_lr = arguments.number("min_lr", min_lr, low=0)
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self.best, self.wait, self.cooldown_counter = None, 0, 0
        # An optimizer that follows a schedule refuses this: better now than at the first plateau.
        self.model.optimizer.learning_rate = self._rate()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        current = self._current(epoch, logs)
        if current is None:
            return
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self._improves(current, self.best):
            self.best, self.wait = current, 0
        elif not self.cooldown_counter:
            self.wait += 1
            rate = self._rate()
            at_floor = rate < self.min_lr or math.isclose(rate, self.min_lr, rel_tol=1e-6)
            if self.wait >= self.patience and not at_floor:
                self._set_rate(epoch, max(rate * self.factor, self.min_lr))
                self.cooldown_counter, self.wait = self.cooldown, 0

"""Callbacks that end training."""

import numpy as np

from kerasish import processes
from kerasish.callbacks.base import Callback, Logs
from kerasish.callbacks.monitor import MonitorCallback
from kerasish.core import arguments


class EarlyStopping(MonitorCallback):
    """Stop when `monitor` has not improved by more than `min_delta` for `patience` epochs.

    Only an improvement that also beats `baseline` restarts the count. Epochs before `start_from_epoch`, and
    those without validation, are not counted. With `restore_best_weights`, `fit` always ends with the weights
    of the best epoch. Each `fit` starts afresh.
    """

    state_attributes = ("best", "best_epoch", "best_weights", "wait", "stopped_epoch")

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        arguments.number("patience", patience, low=0)
        self.patience = patience
        self.verbose = verbose
        self.baseline = None if baseline is None else float(baseline)
        self.restore_best_weights = restore_best_weights
        self.start_from_epoch = arguments.integer("start_from_epoch", start_from_epoch, minimum=0)
        self._reset()

    def _reset(self) -> None:
        self.best = None
        self.best_weights: list[np.ndarray] | None = None
        self.best_epoch = self.wait = self.stopped_epoch = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._reset()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        current = self._current(epoch, logs)
        if current is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._improves(current, self.best):
            self.best, self.best_epoch = current, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
            if self._improves(current, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.verbose and self.stopped_epoch:
            processes.say(
                f"Stopped early after epoch {self.stopped_epoch + 1}: {self.monitor} no longer improves."
            )
        if self.restore_best_weights and self.best_weights is not None:
            self.model.set_weights(self.best_weights)
            if self.verbose:
                processes.say(f"Restored the weights of epoch {self.best_epoch + 1}, the best.")


class TerminateOnNaN(Callback):
    """End `fit` with a message when the loss turns NaN or infinite, or with a RuntimeError if `raise_error`.

    Without this callback `fit` raises FloatingPointError. In every case the weights are left finite.
    """

    stops_on_non_finite_loss = True

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_non_finite_loss(self, message: str) -> None:
        if self.raise_error:
            raise RuntimeError(message)
        processes.say(message)

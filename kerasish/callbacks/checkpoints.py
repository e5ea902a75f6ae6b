"""Callbacks that save the model while it trains."""

import contextlib
import functools
import os
import re
import string
import warnings
from pathlib import Path
from typing import Any

from kerasish import processes
from kerasish.callbacks.base import Logs, missing_log
from kerasish.callbacks.monitor import MonitorCallback
from kerasish.callbacks.periodic import PeriodicCallback, frequency
from kerasish.core.files import NotReplacedError, PathLike, patiently, spare_path, take_spare
from kerasish.core.owned import run_of


class ModelCheckpoint(PeriodicCallback, MonitorCallback):
    """Save the model after each epoch, or every `save_freq` batches.

    `filepath` ends in ".keras", or in ".weights.h5" with `save_weights_only`. It may hold format fields, as
    in "run/{epoch:02d}-{val_loss:.2f}.keras": any logged quantity, `epoch`, and `batch` when saving by
    batches, both counted from 1. With `save_best_only`, a model is saved only if `monitor` beats
    `initial_value_threshold` and every model that this callback has saved, in an earlier `fit` too. A run that
    is continued from a file must also beat the model that it left at `filepath`.

    While another program holds the file, the model is saved beside it with a warning. If that lasts until the
    end of `fit`, a PermissionError names the new file.
    """

    state_attributes = (*PeriodicCallback.state_attributes, "best", "_epoch", "_identity")

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.filepath = os.fspath(filepath)
        self.verbose = verbose
        self.save_best_only = save_best_only
        self.save_weights_only = save_weights_only
        self.save_freq = frequency("save_freq", save_freq)
        self._threshold = None if initial_value_threshold is None else float(initial_value_threshold)
        self.best = self._threshold
        self._epoch, self._has_saved, self._saved_for = 0, False, (self.filepath, monitor)
        # Files note the best value under this name, which a backup hands on to the callback that resumes.
        self._identity = os.urandom(8).hex()
        self._held: set[str] = set()
        self.file_notes: dict[str, float | None] = {}
        ending = ".weights.h5" if save_weights_only else ".keras"
        if not self.filepath.endswith(ending):
            raise ValueError(
                f"With `save_weights_only={save_weights_only}`, `filepath` must end in '{ending}', but got "
                f"{self.filepath!r}. A whole model goes in '.keras', and weights alone in '.weights.h5'."
            )
        needed = self.needed_logs()
        if self.save_freq != "epoch" and (late := [name for name in needed if name.startswith("val_")]):
            raise ValueError(
                f"{late[0]!r} is measured after an epoch, so it is not there every {save_freq} batches. "
                "Use `save_freq='epoch'`, or a training quantity such as 'loss'."
            )

    def _logs_in_name(self) -> list[str]:
        try:
            parts = list(string.Formatter().parse(self.filepath))
        except ValueError as error:
            raise ValueError(f"`filepath` {self.filepath!r} is not a format string: {error}.") from None
        names = [re.split(r"[.\[]", field)[0] for _, field, _, _ in parts if field is not None]
        if any(not name or name.isdigit() for name in names):
            raise ValueError(f"Each field of `filepath` {self.filepath!r} needs a name, as in '{{epoch}}'.")
        counters = ("epoch",) if self.save_freq == "epoch" else ("epoch", "batch")
        return [name for name in names if name not in counters]

    def needed_logs(self) -> list[str]:
        return [self.monitor, *self._logs_in_name()] if self.save_best_only else self._logs_in_name()

    def set_state(self, state: dict[str, Any]) -> None:
        # The file on disk may be younger, and better, than the backup.
        own = self.best if self._has_saved else None
        super().set_state(state)
        self._raise_bar(self._noted(self._identity) if own is None else own)

    def _noted(self, key: str) -> float | None:
        if self.save_best_only and os.path.isfile(self.filepath):
            with contextlib.suppress(ValueError):  # A damaged file is not worth keeping.
                return self.model.notes_in(self.filepath).get(key)
        return None

    def _scale(self) -> str:
        """What a best value is measured by. One from other data is no bar."""
        return f"{self.monitor} on {getattr(run_of(self.model), 'scored_on', None)}"

    def _raise_bar(self, value: float | None) -> None:
        if value is not None and self.save_best_only and self._improves(value, self.best):
            self.best = value

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._restart_count()
        if self._has_saved and self._saved_for != (self.filepath, self.monitor):
            self.best, self._has_saved = self._threshold, False
        run = run_of(self.model)
        if run is not None and run.is_resumed and not run.by_batches:
            self._raise_bar(self._noted(self._scale()))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._count_batch(batch):
            self._consider(self._epoch, {**(logs or {}), "batch": batch + 1})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.save_freq == "epoch":
            self._consider(epoch, logs or {})

    def _consider(self, epoch: int, logs: Logs) -> None:
        best, reason = self.best, ""
        if self.save_best_only:
            best = self._current(epoch, logs)
            if best is None:
                return
            if not self._improves(best, self.best):
                self._say(epoch, f"{self.monitor} of {best:.5g} is not the best, so nothing is saved.")
                return
            reason = f"{self.monitor} of {best:.5g} is the best so far; "
        for name in self._logs_in_name():
            if name not in logs:
                if name.startswith("val_") and self._skips_validation(epoch):
                    return
                raise missing_log(self, name, logs)
        path = self.filepath.format_map({**logs, "epoch": epoch + 1})
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self.file_notes = {self._identity: best, self._scale(): best} if self.save_best_only else {}
        try:
            (self.model.save_weights if self.save_weights_only else self.model.save)(path)
            self._held.discard(path)
        except NotReplacedError as error:
            self._held.add(path)
            warnings.warn(f"{error} Training goes on.", stacklevel=2)
        finally:
            self.file_notes = {}
        self.best, self._has_saved, self._saved_for = best, True, (self.filepath, self.monitor)
        self._say(epoch, f"{reason}saved {path}.")

    def on_train_end(self, logs: Logs | None = None) -> None:
        # What follows `fit` must not take the old file for the new one.
        while self._held:
            if spare_path(path := self._held.pop()).exists():
                take_spare(path)

    def _say(self, epoch: int, message: str) -> None:
        if self.verbose:
            processes.say(f"Epoch {epoch + 1}: {message}")


class BackupAndRestore(PeriodicCallback):
    """Let the same call to `fit` carry on where an interrupted one left off.

    After each epoch, or every `save_freq` batches, one file in `backup_dir` takes the weights, the optimizer,
    the position in the data and every callback's state. With `delete_checkpoint` that file is removed when
    `fit` ends normally. A backup of other data or other settings is refused, so give each run its own folder.
    """

    # Last, so that a backup holds what the others made of this epoch, and their resets do not undo a restore.
    order = 2

    def __init__(
        self, backup_dir: PathLike, save_freq: int | str = "epoch", *, delete_checkpoint: bool = True
    ) -> None:
        if not backup_dir:
            raise ValueError(f"`backup_dir` must name a folder, but got {backup_dir!r}.")
        self.backup_dir = os.fspath(backup_dir)
        self.save_freq = frequency("save_freq", save_freq)
        self.delete_checkpoint = delete_checkpoint

    @property
    def path(self) -> Path:
        """The backup file."""
        return Path(self.backup_dir, "latest.backup")

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._restart_count()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        found = filter(Path.exists, (spare_path(self.path), self.path))
        newest = max(found, key=os.path.getmtime, default=None)
        if newest is not None and (newest == self.path or newest.stat().st_size):
            self.model.restore_backup(newest)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._count_batch(batch):
            self._save()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.save_freq == "epoch":
            self._save()

    def _save(self) -> None:
        # Killed between this backup and its removal, a run would resume past the point where it had stopped.
        if not (self.delete_checkpoint and self.model.stop_training):
            with contextlib.suppress(NotReplacedError):  # The spare file serves as well.
                self.model.save_backup(self.path)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.delete_checkpoint and processes.rank() == 0:
            try:
                for path in self.path, spare_path(self.path):
                    patiently(functools.partial(path.unlink, missing_ok=True))
            except OSError:
                # An empty spare tells the next run that the backup is of one that has ended.
                spare_path(self.path).write_bytes(b"")

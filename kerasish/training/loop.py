"""The epoch loop of every `fit`, a model's or a classic network's."""

from collections.abc import Iterator
from typing import Any

from kerasish.callbacks import CallbackList, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.training.feed import RunState
from kerasish.training.guards import Divergence


class EpochLoop:
    """Calls the callbacks, draws the bars and stops on divergence. A subclass says what an epoch does."""

    def __init__(self, model: Any, run: RunState, callbacks: CallbackList) -> None:
        self.model, self.run, self.callbacks = model, run, callbacks

    def all_epochs(self, epochs: int, steps: int | None, verbose: int | str) -> None:
        """Train until epoch `epochs`, or until something sets the model's `stop_training`."""
        callbacks, logs, has_diverged = self.callbacks, Logs(), False
        self.run.callbacks = callbacks
        try:
            callbacks.on_train_begin()
            try:
                for epoch in self.remaining_epochs(epochs):
                    with ProgressBar(verbose, steps, f"Epoch {epoch + 1}/{epochs}") as bar:
                        logs = self.train_epoch(epoch, bar)
                        logs |= {f"val_{name}": value for name, value in self.validate(epoch).items()}
                        bar.finish(logs)
                    self.end_epoch()
                    callbacks.on_epoch_end(epoch, logs)
            except Divergence as error:
                handlers = [callback for callback in callbacks if callback.stops_on_non_finite_loss]
                if not handlers:
                    raise
                self.model.stop_training = has_diverged = True
                for callback in handlers:
                    callback.on_non_finite_loss(str(error))
            self.finish(has_diverged)
            callbacks.on_train_end(logs)
        finally:
            self.leave()
            self.run.callbacks = None

    def remaining_epochs(self, epochs: int) -> Iterator[int]:
        """Yield each epoch's number. This starts after `on_train_begin`, where a backup may be restored."""
        raise NotImplementedError

    def train_epoch(self, epoch: int, bar: ProgressBar) -> Logs:
        """Make the steps and return the logs. The subclass calls `on_epoch_begin`, unless it resumes in mid-epoch."""
        raise NotImplementedError

    def validate(self, epoch: int) -> Logs:
        """Return the logs of the validation data, if this epoch has any."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Move on, before callbacks can save the run."""

    def finish(self, has_diverged: bool) -> None:
        """Give the weights their final values."""

    def leave(self) -> None:
        """Clean up, also after an error."""

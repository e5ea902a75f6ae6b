"""The count behind callbacks that act once an epoch, or every so many batches."""

import numbers

from kerasish.callbacks.base import Callback


def frequency(name: str, value: int | str) -> int | str:
    """Require "epoch" or a number of batches."""
    if value == "epoch":
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be 'epoch' or a positive number of batches, but got {value!r}.")
    return int(value)


class PeriodicCallback(Callback):
    """A callback that needs the batch hooks only when its frequency is in batches."""

    state_attributes: tuple[str, ...] = ("_batches_seen", "_last_batch")
    save_freq: int | str
    _batches_seen, _last_batch = 0, -1

    def _frequency(self) -> int | str:
        return self.save_freq

    def watches_batches(self, phase: str) -> bool:
        return (phase == "train" and self._frequency() != "epoch") or super().watches_batches(phase)

    def _restart_count(self) -> None:
        self._batches_seen, self._last_batch = 0, -1

    def _count_batch(self, batch: int) -> bool:
        """Count the batches up to this one, across epochs, and say whether it is time to act."""
        every = self._frequency()
        if isinstance(every, str):
            return False
        # With `steps_per_execution`, several batches pass between two calls.
        passed = batch - self._last_batch if batch > self._last_batch else batch + 1
        self._batches_seen, self._last_batch = self._batches_seen + passed, batch
        return self._batches_seen % every < passed

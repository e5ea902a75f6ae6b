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

    _batches_seen = 0

    def _frequency(self) -> int | str:
        raise NotImplementedError

    def watches_batches(self, phase: str) -> bool:
        return (phase == "train" and self._frequency() != "epoch") or super().watches_batches(phase)

    def _count_batch(self) -> bool:
        """Count a batch, across epochs, and say whether it is time to act."""
        every = self._frequency()
        if isinstance(every, str):
            return False
        self._batches_seen += 1
        return self._batches_seen % every == 0

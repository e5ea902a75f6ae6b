"""Undoing a trial run's draws from the global generators, which all threads share."""

import random as python_random
import threading

import numpy as np
import torch

from kerasish import random
from kerasish.core import threads


class Rewind:
    """torch's generators as they are now, and with `of_python` also Python's and NumPy's.

    They stay where they are if another thread has drawn in the meantime, or it would get its numbers twice.
    `may_hide_draws` says that code runs which could draw without `kerasish.random`.
    """

    def __init__(self, device: torch.device, of_python: bool = False, may_hide_draws: bool = True) -> None:
        self._device, self._may_hide_draws, self._counts = device, may_hide_draws, threads.count_draws()
        self._state = random.global_state(device)
        self._of_python = (python_random.getstate(), np.random.get_state()) if of_python else None

    def restore(self) -> None:
        own, others = threads.count_draws()
        if others != self._counts[1] or threads.others_are_drawing():
            return
        if not self._may_hide_draws and own == self._counts[0] and threading.active_count() > 1:
            return  # Whatever has been drawn, other code than ours has drawn it.
        random.set_global_state(self._device, self._state)
        if self._of_python is not None:
            python_random.setstate(self._of_python[0])
            np.random.set_state(self._of_python[1])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()

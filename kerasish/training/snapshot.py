"""Going back to before a forward pass, so that the next one draws the same noise and sees the same state."""

import random as python_random

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerasish.random import SeedGenerator


class Snapshot:
    """The random generators, and a module's buffers. As a context manager it restores them at the end."""

    def __init__(self, module: nn.Module) -> None:
        members = list(module.modules())
        self._buffers = [
            (member, key, buffer, buffer.detach().clone())
            for member in members
            for key, buffer in member._buffers.items()
            if buffer is not None and not is_lazy(buffer)
        ]
        self._streams = [
            (value, value.get_state())
            for member in members
            for value in vars(member).values()
            if isinstance(value, SeedGenerator)
        ]
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._global = torch.get_rng_state(), np.random.get_state(), python_random.getstate()

    def restore(self) -> None:
        for member, key, buffer, value in self._buffers:
            member._buffers[key] = buffer
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            else:
                buffer.data = value.clone()
        for stream, state in self._streams:
            stream.set_state(state)
        torch.cuda.set_rng_state_all(self._cuda)
        torch.set_rng_state(self._global[0])
        np.random.set_state(self._global[1])
        python_random.setstate(self._global[2])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()

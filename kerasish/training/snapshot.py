"""Going back to before a forward pass, so that the next one draws the same noise and sees the same state."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerasish import config
from kerasish.core import draws
from kerasish.core.owned import state_of
from kerasish.layers.base.layer import Layer
from kerasish.random import SeedGenerator
from kerasish.training.jit import purity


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
        devices = (member.device for member in members if isinstance(member, Layer))
        self._global = draws.Rewind(next(devices, config.default_device()), of_python=True)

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
        self._global.restore()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


class Variables:
    """Python's own state: the attributes of objects and classes, what functions see outside, lists and arrays."""

    def __init__(self, owners: Iterable[Any], containers: list[Any], arrays: list[np.ndarray]) -> None:
        self._arrays = [(array, array.copy()) for array in arrays if array.flags.writeable]
        self._assignments: list[Callable[[], None]] = []
        containers = list(containers)
        for owner in owners:
            if inspect.isclass(owner):
                numbers = {name: value for name, value in vars(owner).items() if type(value) in (int, float)}
                self._assignments += [functools.partial(setattr, owner, *item) for item in numbers.items()]
                continue
            containers += [vars(owner), owner._buffers] if isinstance(owner, nn.Module) else [vars(owner)]
            containers += [vars(state)] if (state := state_of(owner)) else []
            if inspect.isfunction(owner):
                self._add_outside_values(owner)
        self._containers = [(container, container.copy()) for container in containers]

    def _add_outside_values(self, function: Any) -> None:
        scope = function.__globals__
        names = {name for name, _ in purity.read(function.__code__).global_paths} & scope.keys()
        self._assignments.append(functools.partial(scope.update, {name: scope[name] for name in names}))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                self._assignments.append(
                    functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
                )

    def restore(self) -> None:
        for assign in self._assignments:
            assign()
        for array, values in self._arrays:
            array[...] = values
        for container, contents in self._containers:
            if isinstance(container, dict):
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)
            else:
                container[:] = contents

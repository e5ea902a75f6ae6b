"""Going back to before a forward pass, so that the next one draws the same noise and sees the same state."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerasish import config
from kerasish.core.owned import state_of
from kerasish.core.rollback import Rollback
from kerasish.layers.base.layer import Layer
from kerasish.random import seed_generators
from kerasish.training.jit import purity


class Snapshot(Rollback):
    """The random generators, and a module's buffers. As a context manager it restores them at the end."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        members = list(module.modules())
        for member in members:
            if buffers := {key: b for key, b in member._buffers.items() if b is not None and not is_lazy(b)}:
                self.add(member._buffers.update, buffers)
                self.keep_tensors(buffers.values())
        self.keep_generators(seed_generators(members))
        devices = (member.device for member in members if isinstance(member, Layer))
        self.keep_draws(next(devices, config.default_device()), of_python=True)
        if torch.cuda.is_initialized():
            self.add(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


class Variables(Rollback):
    """Python's own state: the attributes of objects and classes, what functions see outside, lists and arrays."""

    def __init__(self, owners: Iterable[Any], containers: list[Any], arrays: list[np.ndarray]) -> None:
        super().__init__()
        for array in arrays:
            if array.flags.writeable:
                self.add(array.__setitem__, ..., array.copy())
        for container in containers:
            self.keep_contents(container)
        for owner in owners:
            if inspect.isclass(owner):
                for name, value in vars(owner).items():
                    if type(value) in (int, float):
                        self.add(setattr, owner, name, value)
                continue
            self.keep_contents(vars(owner))
            if state := state_of(owner):
                self.keep_contents(vars(state))
            if isinstance(owner, nn.Module):
                self.keep_contents(owner._buffers)
            elif inspect.isfunction(owner):
                self._keep_outside_values(owner)

    def _keep_outside_values(self, function: Any) -> None:
        scope = function.__globals__
        names = {name for name, _ in purity.read(function.__code__).global_paths} & scope.keys()
        self.add(scope.update, {name: scope[name] for name in names})
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                self.add(setattr, cell, "cell_contents", cell.cell_contents)

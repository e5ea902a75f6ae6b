"""An optimizer's step as nothing but kernels, so that a CUDA graph or generated code can hold it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kerasish.core import gpu, registry, settings, torch_private
from kerasish.core.owned import attributes_of
from kerasish.optimizers.adam import Adam
from kerasish.optimizers.foreach import Tensors
from kerasish.optimizers.loss_scale import LossScaleOptimizer
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.torch_optimizer import TorchOptimizer

# What a program calls after each step.
AfterStep = Callable[[Tensors], object]
# The rate of the step that is recorded and undone. At zero, a wrong update would not show.
_TRIAL_RATE = 1e-3


def settings_of(optimizer: Optimizer, weights: list[Tensor]) -> Hashable | None:
    """Return all that a recorded update would take for granted, or None if Python has to make each one."""
    on_gpu = gpu.is_gpu(weights[0].device)
    # On a CPU, Adam's fused kernel already makes a single pass, with nothing to compile and no copy of its slots.
    stays_in_python = not on_gpu and isinstance(optimizer, (Adam, LossScaleOptimizer))
    if stays_in_python or not registry.is_builtin(optimizer):
        return None
    if isinstance(optimizer, LossScaleOptimizer):
        inner = settings_of(optimizer.inner_optimizer, weights)
        return inner and (optimizer, optimizer.dynamic_growth_steps, inner)
    if isinstance(optimizer, TorchOptimizer) or optimizer.use_ema or optimizer.gradient_accumulation_steps:
        return None
    if settings.followed(optimizer):
        return None
    kind = torch.float32, weights[0].device, None
    if any((weight.dtype, weight.device, getattr(weight, "constraint", None)) != kind for weight in weights):
        return None
    numbers = [value for name, value in attributes_of(optimizer).items() if name != "built"]
    is_plain = all(value is None or isinstance(value, (int, float, str)) for value in numbers)
    return (optimizer, optimizer.kerasish_state.revision, *numbers) if is_plain else None


class RecordedUpdate:
    """Records `Update.move` with its factors in a table, which the host fills before the steps are replayed.

    A GPU counts its own way down the table, so one launch can make many steps. With loss scaling it also skips
    a step that overflows and moves the scale, and the host asks it once for all of them.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        """The optimizer is one for which `settings_of` is not None."""
        self._state, self._device = optimizer.kerasish_state, device
        self._made = torch.zeros(1, dtype=torch.int64, device=device)
        self._scaler = scaler = optimizer if isinstance(optimizer, LossScaleOptimizer) else None
        self._scale_on_host = [scaler.dynamic_scale, scaler.step_counter] if scaler else []
        self._scale_on_gpu: Any = [value.detach().to(device, copy=True) for value in self._scale_on_host]

    @contextlib.contextmanager
    def being_recorded(self) -> Iterator[None]:
        """Record the loss, the gradients and `record` in here, where the loss is scaled by the GPU's copy."""
        if self._scaler:
            self._scaler.dynamic_scale = self._scale_on_gpu[0]
        try:
            yield
        finally:
            if self._scaler:
                self._scaler.dynamic_scale = self._scale_on_host[0]

    def record(self, weights: list[Tensor], gradients: Tensors, most_steps: int) -> None:
        """Run one step's kernels, for a recorder that will undo them."""
        with torch_private.unrecorded():
            self._update = update = self._state.update_of(weights)
            self._table = torch.tensor(
                [self._factors(_TRIAL_RATE)] * most_steps, dtype=torch.float32, device=self._device
            )
        with torch.no_grad():
            if self._scaler is None:
                self._move(gradients)
                return
            moved = [*weights, *update.rule_slots(update.groups)]
            before = torch_private.foreach_mul(moved, 1)
            gradients, is_good = self._scaler.kerasish_unscale(gradients, *self._scale_on_gpu)
            self._move(gradients, is_good)
            for new, old in zip(moved, before, strict=True):
                torch.where(is_good, new, old, out=new)

    def steps(self, count: int) -> contextlib.AbstractContextManager[AfterStep]:
        """Return the context in which to replay so many steps."""
        return self._steps_on_gpu(count) if gpu.is_gpu(self._device) else self._steps_on_cpu(count)

    def _move(self, gradients: Tensors, counts: Tensor | int = 1) -> None:
        row = self._table[0]
        if gpu.is_gpu(self._device):
            row = self._table.index_select(0, self._made)[0]
            self._made.add_(counts)
        self._update.move(self._update.parts(gradients), _TRIAL_RATE, row)

    def _factors(self, rate: float) -> list[list[float]]:
        pairs = [self._update.factors(group, rate) for group in self._update.groups]
        return [[decay, *of_rule] for decay, of_rule in pairs]

    def _rows(self, steps: int) -> list[list[list[float]]]:
        calls, rows = self._state.calls, []
        first = calls[0]
        try:
            for calls[0] in range(first, first + steps):
                rows.append(self._factors(self._state.rate()))
        finally:
            calls[0] = first
        return rows

    @contextlib.contextmanager
    def _steps_on_cpu(self, count: int) -> Iterator[AfterStep]:
        rows, current, calls = iter(self._rows(count)), self._table.numpy()[0], self._state.calls

        def advance(gradients: Tensors) -> None:
            calls[0] += 1
            current[:] = next(rows, 0)

        current[:] = next(rows)
        increment_version(self._update.weights)
        yield advance

    @contextlib.contextmanager
    def _steps_on_gpu(self, count: int) -> Iterator[AfterStep]:
        scale = list(zip(self._scale_on_host, self._scale_on_gpu, strict=True))
        for on_host, on_gpu in scale:
            on_gpu.fill_(on_host.item())
        gpu.send(torch.tensor(self._rows(count), dtype=torch.float32, device="cpu"), self._table[:count])
        self._made.zero_()
        increment_version(self._update.weights)
        made_all = False
        try:
            yield len
            made_all = self._scaler is None
        finally:
            self._state.calls[0] += count if made_all else int(self._made)
            for on_host, on_gpu in scale:
                on_host.copy_(on_gpu)

"""An optimizer's step as nothing but kernels, so that a CUDA graph or generated code can hold it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kerasish.core import gpu, registry, settings, torch_private
from kerasish.optimizers.adam import Adam
from kerasish.optimizers.group import Group, Tensors
from kerasish.optimizers.loss_scale import LossScaleOptimizer
from kerasish.optimizers.optimizer import NEGLIGIBLE, Optimizer, Plan
from kerasish.optimizers.torch_optimizer import TorchOptimizer

# What a program calls after each step.
AfterStep = Callable[[Tensors], object]
# The rate of the step that is recorded and undone. At zero, a wrong update would not show.
_TRIAL_RATE = 1e-3


def settings_of(optimizer: Optimizer, weights: list[Tensor]) -> Hashable | None:
    """Return all that a recorded update would take for granted, or None if Python has to make each one."""
    on_gpu = gpu.is_gpu(weights[0].device)
    # On a CPU, Adam's fused kernel already makes a single pass.
    if not registry.is_builtin(optimizer) or (
        not on_gpu and isinstance(optimizer, (Adam, LossScaleOptimizer))
    ):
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
    numbers = tuple([value for name, value in vars(optimizer).items() if name[0] != "_" and name != "built"])
    is_plain = all(value is None or isinstance(value, (int, float, str)) for value in numbers)
    return (optimizer, optimizer._revision, numbers) if is_plain else None


def update_for(optimizer: Optimizer, device: torch.device) -> "RecordedUpdate":
    """Return the update of an optimizer for which `settings_of` is not None."""
    if isinstance(optimizer, LossScaleOptimizer):
        return _ScaledGpuUpdate(optimizer, device)
    return (_GpuUpdate if gpu.is_gpu(device) else _CpuUpdate)(optimizer, device)


class RecordedUpdate:
    """The numbers that differ from step to step are worked out beforehand, and read from a table."""

    _plan: Plan
    _table: Tensor

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device

    def being_recorded(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to record the loss, the gradients and `record`."""
        return contextlib.nullcontext()

    def record(self, weights: list[Tensor], gradients: Tensors, most_steps: int) -> None:
        """Run one step's kernels, for a recorder that will undo them."""
        optimizer = self._optimizer
        with torch_private.unrecorded():
            optimizer._ensure_built(weights)
            self._plan = optimizer._plan(weights)
            self._table = torch.tensor(
                [self._row(_TRIAL_RATE)] * most_steps, dtype=torch.float32, device=self._device
            )
        with torch.no_grad():
            self._step(gradients)

    def steps(self, count: int) -> contextlib.AbstractContextManager[AfterStep]:
        """Return the context in which to replay so many steps."""
        raise NotImplementedError

    def _step(self, gradients: Tensors) -> None:
        raise NotImplementedError

    def _move(self, group: Group, gradients: Tensors, numbers: Tensor) -> None:
        decay, *factors = numbers
        if self._optimizer.weight_decay and group.decayed:
            group.add(group.decayed, decay, group.decayed)
        self._optimizer._rule(group, gradients, factors)

    def _row(self, rate: float) -> list[Sequence[float]]:
        """For each group, the factor of the weight decay and then those of the rule."""
        decay = -rate * (self._optimizer.weight_decay or 0)
        return [(decay, *self._optimizer._factors(group, rate)) for group in self._plan.groups]

    def _rows(self, steps: int) -> list[list[Sequence[float]]]:
        calls, rows = self._optimizer._calls, []
        first = calls[0]
        try:
            for calls[0] in range(first, first + steps):
                rows.append(self._row(self._optimizer._rate()))
        finally:
            calls[0] = first
        return rows


class _CpuUpdate(RecordedUpdate):
    """Each weight's rule is recorded by itself, so that it is fused into one pass over memory."""

    def _step(self, gradients: Tensors) -> None:
        optimizer = self._optimizer
        parts = zip(optimizer._clip(self._plan.parts(gradients)), self._table[0], strict=True)
        for (group, clipped), numbers in parts:
            decayed = set(group.decayed)
            for weight, gradient in zip(group.weights, clipped, strict=True):
                alone = Group([weight], group.joined, optimizer._slot)
                alone.decayed = [weight] * (weight in decayed)
                with _OneAtATime():
                    self._move(alone, [gradient], numbers)
                for (slot,) in alone.slots.values():
                    slot.masked_fill_(slot.abs() <= NEGLIGIBLE, 0)

    @contextlib.contextmanager
    def steps(self, count: int) -> Iterator[AfterStep]:
        rows, current, calls = iter(self._rows(count)), self._table.numpy()[0], self._optimizer._calls

        def advance(gradients: Tensors) -> None:
            calls[0] += 1
            current[:] = next(rows, 0)

        current[:] = next(rows)
        increment_version(self._plan.weights)
        yield advance


class _OneAtATime(torch.overrides.TorchFunctionMode):
    """Turns foreach kernels on lists of one tensor into plain ones."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        prefix, _, name = getattr(function, "__name__", "").partition("foreach_")
        if prefix != "_":
            return function(*args, **(kwargs or {}))
        first, *others = (arg[0] if isinstance(arg, (list, tuple)) else arg for arg in args)
        keywords = {"value": others.pop()} if name.startswith("addc") and len(others) == 3 else kwargs or {}
        return [getattr(first, name.replace("maximum", "clamp_min"))(*others, **keywords)]


class _GpuUpdate(RecordedUpdate):
    """The GPU counts its own way down the table, so one launch can make many steps."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        super().__init__(optimizer, device)
        self._made = torch.zeros(1, dtype=torch.int64, device=device)

    def _step(self, gradients: Tensors, counts: Tensor | int = 1) -> None:
        row = self._table.index_select(0, self._made)[0]
        self._made.add_(counts)
        for part, numbers in zip(self._optimizer._clip(self._plan.parts(gradients)), row, strict=True):
            self._move(*part, numbers)

    @contextlib.contextmanager
    def steps(self, count: int, may_skip: bool = False) -> Iterator[AfterStep]:
        gpu.send(torch.tensor(self._rows(count), dtype=torch.float32, device="cpu"), self._table[:count])
        self._made.zero_()
        increment_version(self._plan.weights)
        made_all = False
        try:
            yield len
            made_all = not may_skip
        finally:
            self._optimizer._calls[0] += count if made_all else int(self._made)


class _ScaledGpuUpdate(_GpuUpdate):
    """The GPU skips a step that overflows and moves the scale. The host asks it once for all of `steps`."""

    def __init__(self, scaler: LossScaleOptimizer, device: torch.device) -> None:
        super().__init__(scaler.inner_optimizer, device)
        self._scaler, self._on_host = scaler, (scaler.dynamic_scale, scaler.step_counter)
        self._scale, self._good_steps = (value.detach().to(device, copy=True) for value in self._on_host)

    def being_recorded(self) -> contextlib.AbstractContextManager[None]:
        return self._scaler._scaling_by(self._scale)

    def _step(self, gradients: Tensors, counts: Tensor | int = 1) -> None:
        names = [name for block in self._optimizer._rule_slots() for name in block]
        slots = [slot for group in self._plan.groups for name in names for slot in group.slots[name]]
        state = [*self._plan.weights, *slots]
        before = torch_private.foreach_mul(state, 1)
        unscaled, is_good = self._scaler._unscale(gradients, self._scale, self._good_steps)
        super()._step(unscaled, is_good)
        for new, old in zip(state, before, strict=True):
            torch.where(is_good, new, old, out=new)

    @contextlib.contextmanager
    def steps(self, count: int, may_skip: bool = True) -> Iterator[AfterStep]:
        pairs = list(zip(self._on_host, (self._scale, self._good_steps), strict=True))
        for on_host, on_gpu in pairs:
            on_gpu.fill_(on_host.item())
        try:
            with super().steps(count, may_skip) as after_step:
                yield after_step
        finally:
            for on_host, on_gpu in pairs:
                on_host.copy_(on_gpu)

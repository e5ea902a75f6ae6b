"""An optimizer's step as nothing but kernels on a card, so that a CUDA graph can hold it."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kerasish import devices, registry, torch_private
from kerasish.optimizers.group import Tensors, takes_tensor_factors
from kerasish.optimizers.loss_scale import LossScaleOptimizer
from kerasish.optimizers.optimizer import Optimizer, Plan
from kerasish.optimizers.torch_optimizer import TorchOptimizer


def settings_of(optimizer: Optimizer, weights: list[Tensor]) -> Hashable | None:
    """Return all that a recorded update would take for granted, or None if the host has to make each one."""
    if not registry.is_builtin(optimizer):
        return None
    if isinstance(optimizer, LossScaleOptimizer):
        inner = settings_of(optimizer.inner_optimizer, weights)
        return inner and (optimizer, optimizer.dynamic_growth_steps, inner)
    if isinstance(optimizer, TorchOptimizer) or optimizer.use_ema or optimizer.gradient_accumulation_steps:
        return None
    if not all(takes_tensor_factors(w) and getattr(w, "constraint", None) is None for w in weights):
        return None
    numbers = tuple(value for name, value in vars(optimizer).items() if name[0] != "_" and name != "built")
    is_plain = not any(isinstance(value, Tensor) or not isinstance(value, Hashable) for value in numbers)
    return (optimizer, optimizer._revision, numbers) if is_plain else None


def update_for(optimizer: Optimizer, device: torch.device) -> "RecordedUpdate":
    """Return the update of an optimizer for which `settings_of` is not None."""
    if isinstance(optimizer, LossScaleOptimizer):
        return _ScaledUpdate(optimizer, device)
    return RecordedUpdate(optimizer, device)


class RecordedUpdate:
    """The host writes the factors of the coming steps into a table, and the card counts its way down it."""

    _plan: Plan
    _table: Tensor

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._made = torch.zeros(1, dtype=torch.int64, device=device)

    def being_recorded(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to record the loss, the gradients and `record`."""
        return contextlib.nullcontext()

    def record(self, weights: list[Tensor], gradients: Tensors, most_steps: int) -> None:
        """Run one step's kernels, for a recorder that will undo them."""
        optimizer = self._optimizer
        with torch_private.unrecorded():
            optimizer._ensure_built(weights)
            self._plan = optimizer._plan(weights)
            self._table = torch.zeros(most_steps, *self._factors(1, 0.0).shape[1:], device=self._made.device)
        with torch.no_grad():
            self._step(gradients)

    def _step(self, gradients: Tensors, counts: Tensor | int = 1) -> None:
        optimizer, rows = self._optimizer, self._table.index_select(0, self._made)[0]
        self._made.add_(counts)
        for (group, clipped), row in zip(optimizer._clip(self._plan.parts(gradients)), rows, strict=True):
            decay, *factors = row
            if optimizer.weight_decay and group.decayed:
                group.add(group.decayed, decay, group.decayed)
            optimizer._rule(group, clipped, factors)

    def _factors(self, steps: int, fixed_rate: float | None = None) -> Tensor:
        """By step and group: the factor of the weight decay, then those of the rule."""
        optimizer, groups, rows = self._optimizer, self._plan.groups, []
        calls, decay = optimizer._calls, optimizer.weight_decay or 0
        first = calls[0]
        try:
            for calls[0] in range(first, first + steps):
                rate = optimizer._rate() if fixed_rate is None else fixed_rate
                rows.append([(-rate * decay, *optimizer._factors(group, rate)) for group in groups])
        finally:
            calls[0] = first
        return torch.tensor(rows, dtype=torch.float32, device="cpu")

    @contextlib.contextmanager
    def steps(self, count: int) -> Iterator[None]:
        """Replay so many steps inside a `with` block."""
        devices.send(self._factors(count), self._table[:count])
        self._made.zero_()
        made = None
        try:
            yield
            made = self._known_updates(count)
        finally:
            self._optimizer._calls[0] += int(self._made) if made is None else made
            increment_version(self._plan.weights)

    def _known_updates(self, steps: int) -> int | None:
        return steps


class _ScaledUpdate(RecordedUpdate):
    """The card skips a step that overflows and moves the scale. The host asks it once for all of `steps`."""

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
    def steps(self, count: int) -> Iterator[None]:
        pairs = list(zip(self._on_host, (self._scale, self._good_steps), strict=True))
        for on_host, on_card in pairs:
            on_card.fill_(on_host.item())
        try:
            with super().steps(count):
                yield
        finally:
            for on_host, on_card in pairs:
                on_host.copy_(on_card)

    def _known_updates(self, steps: int) -> int | None:
        return None

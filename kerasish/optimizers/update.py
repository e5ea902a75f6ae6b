"""The step that all optimizers share: accumulate, clip, decay, follow the rule, average, constrain."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kerasish.constraints import Pruned
from kerasish.core import torch_private as kernels
from kerasish.core.tensors import to_tensor
from kerasish.optimizers.foreach import Factor, Group, TensorList, Tensors, in_layout_of

if TYPE_CHECKING:
    from kerasish.optimizers.optimizer import Optimizer

# Each group with its gradients.
Parts = list[tuple[Group, Tensors]]
# A slot whose gradient stays zero decays into denormal numbers and sticks there, and many CPUs are slow on
# those. Values this small are cleared at intervals too short for a decay of 0.9 a step to get them that far.
NEGLIGIBLE, FLUSH_INTERVAL = 1e-34, 64


class Update:
    """Updates one list of weights. An eager step calls `step`, and a recorded one holds the kernels of `move`."""

    def __init__(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        _check_weights(weights)
        self.optimizer, self.state, self.weights = optimizer, optimizer.kerasish_state, weights
        self.groups: list[Group] = []
        self.revision = -1
        self._constrained: list[Any] = [w for w in weights if getattr(w, "constraint", None) is not None]

    def form_groups(self) -> None:
        """Sort the weights by what lets them share kernels, and bring their slots to where they are."""
        state = self.state
        state.join(self.weights)
        alike: dict[tuple[torch.dtype, torch.device, int], list[int]] = {}
        for position, weight in enumerate(self.weights):
            alike.setdefault((weight.dtype, weight.device, state.joined[weight]), []).append(position)
            for name in sum(state.blocks(), ()):
                state.slot(weight, name)
        self.groups = []
        for (_, _, joined), positions in alike.items():
            group = Group([self.weights[position] for position in positions], joined, state.slot)
            group.positions = positions
            group.decayed = list(filter(state.decays, group.weights))
            self.groups.append(group)
        with torch.inference_mode(False):
            for variable, _, reference in state.added:
                if reference is not None:
                    variable.data = in_layout_of(variable.data, reference)
        self.revision = state.revision

    def parts(self, gradients: Tensors) -> Parts:
        if len(self.groups) == 1:
            return [(self.groups[0], gradients)]
        return [(group, [gradients[position] for position in group.positions]) for group in self.groups]

    def step(self, gradients: Tensors) -> None:
        """Make one eager step, from gradients that have their weights' strides, types and devices."""
        optimizer, state = self.optimizer, self.state
        if self.revision != state.revision:
            self.form_groups()
        parts = self.parts(gradients)
        if optimizer.gradient_accumulation_steps:
            parts = self._accumulated(parts, optimizer.gradient_accumulation_steps)
        if parts:
            self.move(parts, state.rate())
        if optimizer.use_ema:
            self._average()
        if self._constrained:
            self.constrain()
        state.calls[0] += 1
        if state.calls[0] % FLUSH_INTERVAL == 0:
            for slot in self.rule_slots(group for group in self.groups if group.on_cpu):
                torch.hardshrink(slot, NEGLIGIBLE, out=slot)

    def factors(self, group: Group, rate: float) -> tuple[float, Sequence[float]]:
        """Return all that differs from step to step: the weight decay, and the rule's factors."""
        optimizer, state = self.optimizer, self.state
        of_rule = (rate,) if state.has_own_step else optimizer.kerasish_factors(rate, state.time(group))
        return rate * (optimizer.weight_decay or 0), of_rule

    def move(self, parts: Parts, rate: float, row: Tensor | None = None) -> Parts:
        """Clip, decay and follow the rule, and return the clipped gradients.

        A recording would freeze numbers, so it gives each group's `factors` as a `row` of its table instead.
        """
        optimizer, state = self.optimizer, self.state
        if optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm:
            parts = self._clipped(parts)
        for index, (group, gradients) in enumerate(parts):
            decay, factors = self.factors(group, rate) if row is None else (row[index, 0], [*row[index, 1:]])
            if row is not None and not group.takes_tensors:
                for weight, gradient in zip(group.weights, gradients, strict=True):
                    self._move_alone(weight, gradient, decay, factors)
                continue
            if optimizer.weight_decay and group.decayed:
                decayed: Any = TensorList(group.decayed, group)
                decayed -= group.factor(decay) * decayed
            if state.has_own_step:
                with torch.inference_mode(False), torch.no_grad():
                    for gradient, weight in zip(clones(gradients), group.weights, strict=True):
                        optimizer.update_step(gradient, weight, weight.new_tensor(factors[0]))
            else:
                follow_rule(optimizer, group, gradients, factors)
        return parts

    def _move_alone(self, weight: Tensor, gradient: Tensor, decay: Factor, factors: Sequence[Factor]) -> None:
        """Give the rule plain tensors, which generated code fuses into one pass over the weight."""
        optimizer, w = self.optimizer, weight.detach()
        slots = {name: self.state.slot(weight, name) for name in sum(optimizer.kerasish_slots(), ())}
        if optimizer.weight_decay and self.state.decays(weight):
            w -= decay * w
        optimizer.kerasish_rule(w, gradient, slots.__getitem__, *factors)
        for slot in slots.values():
            slot.masked_fill_(slot.abs() <= NEGLIGIBLE, 0)

    def rule_slots(self, groups: Iterable[Group]) -> list[Tensor]:
        names = sum(self.optimizer.kerasish_slots(), ())
        return [slot for group in groups for name in names for slot in group.slots(name)]

    def constrain(self) -> None:
        """Project each weight that has a constraint."""
        for weight in self._constrained:
            projected = weight.constraint(weight)
            weight.copy_(projected if isinstance(projected, Tensor) else to_tensor(projected, weight.dtype))
            if self.optimizer.use_ema and isinstance(weight.constraint, Pruned):
                # The average will replace the weight.
                self.state.slot(weight, "average").mul_(weight.constraint.alive.to(weight.device))

    def _accumulated(self, parts: Parts, steps: int) -> Parts:
        """Add up the gradients, and return their mean when it is due."""
        due: Parts = []
        for group, gradients in parts:
            sums = group.slots("gradient_accumulator")
            kernels.foreach_add_(sums, gradients)
            if (self.state.calls[0] + 1) % steps == 0:
                means = group.own_gradients(sums)
                kernels.foreach_div_(means, steps)
                kernels.foreach_zero_(sums)
                due.append((group, means))
        return due

    def _clipped(self, parts: Parts) -> Parts:
        optimizer = self.optimizer
        parts = [(group, group.own_gradients(gradients)) for group, gradients in parts]
        if limit := optimizer.clipnorm:
            for _, gradients in parts:
                kernels.foreach_mul_(gradients, (limit / _norms(gradients).clamp_min_(limit)).unbind())
        elif limit := optimizer.global_clipnorm:
            norms = torch.cat([_norms(gradients).to(parts[0][0].device) for _, gradients in parts])
            factor = limit / torch.linalg.vector_norm(norms).clamp_min_(limit)
            for group, gradients in parts:
                kernels.foreach_mul_(gradients, factor.to(group.device))
        elif limit := optimizer.clipvalue:
            for _, gradients in parts:
                kernels.foreach_clamp_min_(gradients, -limit)
                kernels.foreach_clamp_max_(gradients, limit)
        return parts

    def _average(self) -> None:
        every = self.optimizer.ema_overwrite_frequency
        for group in self.groups:
            averages, weights = group.slots("average"), group.weights
            if self.state.time(group) == 1:
                kernels.foreach_copy_(averages, weights)
            else:
                kernels.foreach_lerp_(averages, weights, 1 - self.optimizer.ema_momentum)
            if every and (self.state.updates() + 1) % every == 0:
                kernels.foreach_copy_(weights, averages)


def follow_rule(optimizer: Optimizer, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
    """Run an optimizer's rule on a whole group, or a fused kernel that does the same."""
    if group.takes_tensors:
        factors = [*map(group.factor, factors)]
    if optimizer.kerasish_fused(group, gradients, factors[0]):
        # Fused kernels do not tell autograd, which must refuse a graph made with the old values.
        increment_version(group.weights)
    else:
        optimizer.kerasish_rule(
            TensorList(group.weights, group), TensorList(gradients, group), group.slot, *factors
        )


def describe(weight: Tensor) -> str:
    """Name a weight in an error."""
    name = f"'{weight.path}' " if hasattr(weight, "path") else ""
    return f"the weight {name}of shape {tuple(weight.shape)}"


def conform(gradient: npt.ArrayLike, weight: Tensor) -> Tensor:
    """Return a user's gradient as a dense tensor that kernels can walk beside its weight."""
    if not (isinstance(gradient, Tensor) and gradient.dtype is weight.dtype):
        gradient = to_tensor(gradient, weight.dtype, weight.device)
    if gradient.shape != weight.shape:
        raise ValueError(f"Got a gradient of shape {tuple(gradient.shape)} for {describe(weight)}.")
    return in_layout_of(gradient.to_dense().resolve_neg(), weight)


def clones(gradients: Tensors) -> list[Tensor]:
    """Return copies for a user's code, which may keep or change them."""
    with torch.inference_mode(False):
        return [gradient.detach().clone() for gradient in gradients]


def _check_weights(weights: list[Tensor]) -> None:
    if len(set(weights)) != len(weights):
        raise ValueError("A weight is listed twice, so it would be updated twice. List a shared weight once.")
    for weight in weights:
        if not weight.is_floating_point():
            raise TypeError(f"Only floats can be trained, but {describe(weight)} is {weight.dtype}.")
        if not weight.is_contiguous() and torch.empty_like(weight).stride() != weight.stride():
            raise ValueError(
                f"Cannot update {describe(weight)}: it is a view with gaps or overlaps in memory. "
                "Make the weight from a `.clone()` of that view."
            )


def _norms(gradients: Tensors) -> Tensor:
    dtype = torch.promote_types(gradients[0].dtype, torch.float32)
    return torch.stack(kernels.foreach_norm(gradients, 2, dtype))

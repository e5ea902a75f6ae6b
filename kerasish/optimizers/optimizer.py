"""The step that all optimizers share: accumulate, clip, decay, update, average, constrain."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kerasish.constraints import Pruned
from kerasish.core import registry
from kerasish.core.arguments import integer, number
from kerasish.core.names import unique_name
from kerasish.core.tensors import to_tensor
from kerasish.core.torch_private import (
    foreach_add_,
    foreach_clamp_max_,
    foreach_clamp_min_,
    foreach_copy_,
    foreach_div_,
    foreach_lerp_,
    foreach_mul_,
    foreach_norm,
    foreach_zero_,
)
from kerasish.core.variable import Variable
from kerasish.optimizers.group import Factor, Group, Tensors, describe, in_layout_of
from kerasish.optimizers.state import OptimizerState, Rate

Closure = Callable[[], tuple[Tensor, Sequence[Tensor | None]]]

# A slot whose gradient stays zero decays into denormal numbers and sticks there, and many CPUs are slow on
# those. Values this small are cleared at intervals too short for a decay of 0.9 a step to get them that far.
NEGLIGIBLE, FLUSH_INTERVAL = 1e-34, 64
PLANS_KEPT = 8
_ADVICE = {
    "lr": "Write `learning_rate`.",
    "decay": "For that decay, pass `learning_rate=schedules.InverseTimeDecay(rate, 1, decay)`.",
    "loss_scale_factor": "Wrap the optimizer in `LossScaleOptimizer`.",
}


@dataclasses.dataclass(slots=True)
class Plan:
    """How one list of weights is updated."""

    weights: list[Tensor]
    constrained: list[Any]
    groups: list[Group] = dataclasses.field(default_factory=list)
    revision: int = -1

    def parts(self, gradients: Tensors) -> list[tuple[Group, Tensors]]:
        """Return each group with its gradients."""
        if len(self.groups) == 1:
            return [(self.groups[0], gradients)]
        return [(group, [gradients[position] for position in group.positions]) for group in self.groups]

    def constrain(self) -> None:
        """Project each weight that has a constraint."""
        for weight in self.constrained:
            projected = weight.constraint(weight)
            weight.copy_(projected if isinstance(projected, Tensor) else to_tensor(projected, weight.dtype))


class Optimizer(OptimizerState):
    """The base of optimizers. A subclass makes its variables in `build` and defines `update_step`.

    Args:
        learning_rate: A number, a `LearningRateSchedule`, or a function without arguments.
        weight_decay: Before each update, `w -= learning_rate * weight_decay * w`.
        clipnorm: The largest norm of each gradient.
        clipvalue: The largest magnitude of each element of a gradient.
        global_clipnorm: The largest norm of all gradients together.
        use_ema: Keep a moving average of the weights, which replaces them at the end of `fit`.
        ema_momentum: The share of the old average in the new one.
        ema_overwrite_frequency: Also replace the weights by their average after every so many updates.
        gradient_accumulation_steps: Update once in so many batches, with their mean gradient.
        name: The name in the config.
    """

    needs_closure = False
    # Whether `fit` makes one batch of arrays unless it is given a `batch_size`.
    takes_all_rows = False

    def __init__(
        self,
        learning_rate: Rate,
        *,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        for key, value in unknown.items():
            if key != "loss_scale_factor" or value is not None:  # Keras's configs carry it as None.
                raise TypeError(
                    f"{type(self).__name__} has no argument `{key}`. {_ADVICE.get(key, '')}".strip()
                )
        if sum(limit is not None for limit in (clipnorm, clipvalue, global_clipnorm)) > 1:
            raise ValueError("Give only one of `clipnorm`, `clipvalue` and `global_clipnorm`.")
        self.weight_decay = _optional(number, "weight_decay", weight_decay, 0)
        self.clipnorm = _optional(number, "clipnorm", clipnorm, 0)
        self.clipvalue = _optional(number, "clipvalue", clipvalue, 0)
        self.global_clipnorm = _optional(number, "global_clipnorm", global_clipnorm, 0)
        self.use_ema = use_ema
        self.ema_momentum = number("ema_momentum", ema_momentum, 0, 1)
        self.ema_overwrite_frequency = _optional(
            integer, "ema_overwrite_frequency", ema_overwrite_frequency, 1
        )
        self.gradient_accumulation_steps = _optional(
            integer, "gradient_accumulation_steps", gradient_accumulation_steps or None, 2
        )
        self.name = name or unique_name(type(self).__name__)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._own_update_step = type(self).update_step is not Optimizer.update_step
        super().__init__(learning_rate)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal optimizer, with the rate as it is now."""
        config = super().get_config()
        if "learning_rate" in config:
            rate = self._rate() if self._schedule is None else self._schedule
            config["learning_rate"] = registry.serialize(rate)
        return config

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr" and registry.is_builtin(self):  # It would be stored and have no effect.
            raise AttributeError(f"{type(self).__name__} has no `lr`. {_ADVICE['lr']}")
        super().__setattr__(name, value)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return the loss to differentiate. Only a `LossScaleOptimizer` changes it."""
        return loss

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Tensor]]) -> Variable:
        """Make one step from (gradient, weight) pairs, and return `iterations`."""
        pairs = list(grads_and_vars)
        self.apply([gradient for gradient, _ in pairs], [weight for _, weight in pairs])
        return self.iterations

    def apply(
        self, grads: Iterable[Tensor | None], trainable_variables: Iterable[Tensor] | None = None
    ) -> None:
        """Make one step. The weights default to those seen so far; one whose gradient is None is skipped."""
        gradients = list(grads)
        weights = list(self._joined if trainable_variables is None else trainable_variables)
        if len(gradients) != len(weights):
            raise ValueError(
                f"Got {len(gradients)} gradients for {len(weights)} weights. Pass one gradient per weight, "
                "and the weights as `trainable_variables`."
            )
        if not gradients:
            return
        with torch.no_grad():
            pairs = [(conform(g, w), w) for g, w in zip(gradients, weights, strict=True) if g is not None]
            if not pairs:
                raise ValueError("Every gradient is None: the loss does not depend on any of these weights.")
            self._ensure_built(weights)
            self._step(self._plan([weight for _, weight in pairs]), [gradient for gradient, _ in pairs])

    def prepare(self, weights: Iterable[Tensor]) -> Callable[[Tensors], object]:
        """Return `update(gradients)`, a quicker `apply` that is good until a weight is moved or replaced.

        Call it with gradient mode off. It leaves the gradients unchanged, and reads every setting anew at each step.
        """
        update = self._prepared(weights := list(weights))
        return lambda gradients: update([conform(g, w) for g, w in zip(gradients, weights, strict=True)])

    def _prepared(self, weights: list[Tensor]) -> Callable[[Tensors], object]:
        """The same, for gradients that are known to have their weights' strides, types and devices."""
        self._ensure_built(weights)
        kind = type(self)
        if kind.apply is not Optimizer.apply or kind.apply_gradients is not Optimizer.apply_gradients:
            return lambda gradients: self.apply_gradients(list(zip(_clones(gradients), weights, strict=True)))
        return functools.partial(self._step, self._plan(weights))

    def minimize_closure(self, closure: Closure, weights: Sequence[Tensor]) -> Tensor:
        """Make one step with `closure() -> (loss, gradients)`, and return the loss before it."""
        loss, gradients = closure()
        self.apply(gradients, weights)
        return loss

    @torch.no_grad()
    def finalize_variable_values(self, var_list: Iterable[Tensor]) -> None:
        """With `use_ema`, replace the weights by their moving averages. `fit` ends with this."""
        for weight in var_list:
            if self.use_ema and self._joined.get(weight, self._updates()) < self._updates():
                weight.copy_(self._peek(weight, "average"))

    # For subclasses

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Any) -> None:
        """Update one weight in place, from its clipped gradient."""
        group = Group([variable], self._joined.get(variable, 0), self._slot)
        with torch.no_grad():
            self._rule(group, [conform(gradient, variable)], self._factors(group, float(learning_rate)))

    def assign(self, variable: Tensor, value: npt.ArrayLike) -> None:
        """Overwrite a weight or one of the optimizer's variables."""
        variable.detach().copy_(to_tensor(value, variable.dtype).detach())

    def assign_add(self, variable: Tensor, value: Tensor | float) -> None:
        """Add to a weight or one of the optimizer's variables."""
        self.assign(variable, variable + value)

    def assign_sub(self, variable: Tensor, value: Tensor | float) -> None:
        """Subtract from a weight or one of the optimizer's variables."""
        self.assign(variable, variable - value)

    def _get_variable_index(self, variable: Tensor) -> int:
        """The place of a weight in the list that `build` was given, under the name that Keras documents."""
        if variable not in self._places:
            raise ValueError(
                f"{type(self).__name__} was built without {describe(variable)}. Make a new optimizer, or "
                "call `build` with all of the weights before the first step."
            )
        return self._places[variable]

    def _factors(self, group: Group, rate: float) -> Sequence[float]:
        """The numbers of this step that `_rule` needs. All else that it reads is the same at each step."""
        return (-rate,)

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        """Update a group's weights and slots, without writing to the gradients."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `update_step(self, gradient, variable, learning_rate)`."
        )

    def _time(self, group: Group) -> int:
        """The t of bias corrections: 1 at a weight's first update, even if others have trained before it."""
        return max(self._updates() - group.joined, 0) + 1

    # Planning

    def _ensure_built(self, weights: list[Tensor]) -> None:
        if not self.built:
            with torch.inference_mode(False):
                self.build(weights)
            self.built = True
        self._join(weights)

    def _plan(self, weights: list[Tensor]) -> Plan:
        key = tuple(
            [
                (id(w), w.dtype, w.device, w.shape, w.stride(), getattr(w, "constraint", None) is None)
                for w in weights
            ]
        )
        if (plan := self._plans.get(key)) is None:
            _check_weights(weights)
            # Plans from before a weight was moved would keep its old slots in memory.
            layouts = {layout[0]: layout for layout in key}
            for old in [
                old for old in self._plans if any(layouts.get(seen[0], seen) != seen for seen in old)
            ]:
                del self._plans[old]
            if len(self._plans) == PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            constrained = [weight for weight in weights if getattr(weight, "constraint", None) is not None]
            plan = self._plans[key] = Plan(weights, constrained)
        if plan.revision != self._revision:
            self._form_groups(plan)
        return plan

    def _form_groups(self, plan: Plan) -> None:
        self._join(plan.weights)
        alike: dict[tuple[torch.dtype, torch.device, int], list[int]] = {}
        for position, weight in enumerate(plan.weights):
            alike.setdefault((weight.dtype, weight.device, self._joined[weight]), []).append(position)
            for block in self._blocks():
                for name in block:
                    self._slot(weight, name)
        plan.groups = []
        for (_, _, joined), positions in alike.items():
            group = Group([plan.weights[position] for position in positions], joined, self._slot)
            group.positions = positions
            group.decayed = [weight for weight in group.weights if self._decays(weight)]
            plan.groups.append(group)
        with torch.inference_mode(False):
            for variable, _, reference in self._added:
                if reference is not None:
                    variable.data = in_layout_of(variable.data, reference)
        plan.revision = self._revision

    # The step

    def _step(self, plan: Plan, gradients: Tensors) -> None:
        if plan.revision != self._revision:
            self._form_groups(plan)
        groups, parts = plan.groups, plan.parts(gradients)
        if self.gradient_accumulation_steps:
            parts = self._accumulate(parts, self.gradient_accumulation_steps)
        if parts:
            self._update(self._clip(parts), self._rate())
        if self.use_ema:
            self._average(groups)
        if plan.constrained:
            plan.constrain()
            for weight in plan.constrained if self.use_ema else ():
                if isinstance(weight.constraint, Pruned):  # The average will replace the weight.
                    self._slot(weight, "average").mul_(weight.constraint.alive.to(weight.device))
        self._calls[0] += 1
        if self._calls[0] % FLUSH_INTERVAL == 0:
            self._flush_negligible(groups)

    def _update(self, parts: list[tuple[Group, Tensors]], rate: float) -> None:
        for group, gradients in parts:
            if self.weight_decay and group.decayed:
                group.add(group.decayed, group.factor(-rate * self.weight_decay), group.decayed)
            if self._own_update_step:
                with torch.inference_mode(False), torch.no_grad():
                    for gradient, weight in zip(_clones(gradients), group.weights, strict=True):
                        self.update_step(gradient, weight, weight.new_tensor(rate))
            else:
                factors = self._factors(group, rate)
                self._rule(
                    group, gradients, [*map(group.factor, factors)] if group.takes_tensors else factors
                )
                # Fused kernels do not tell autograd, which must refuse a graph made with the old values.
                increment_version(group.weights)

    def _accumulate(self, parts: list[tuple[Group, Tensors]], steps: int) -> list[tuple[Group, Tensors]]:
        """Add up the gradients, and return their mean when it is due."""
        due: list[tuple[Group, Tensors]] = []
        for group, gradients in parts:
            sums = group.slots["gradient_accumulator"]
            foreach_add_(sums, gradients)
            if (self._calls[0] + 1) % steps == 0:
                means = group.copy(sums, "gradient")
                foreach_div_(means, steps)
                foreach_zero_(sums)
                due.append((group, means))
        return due

    def _clip(self, parts: list[tuple[Group, Tensors]]) -> list[tuple[Group, Tensors]]:
        if not (self.clipnorm or self.clipvalue or self.global_clipnorm):
            return parts
        parts = [(group, group.copy(gradients, "gradient")) for group, gradients in parts]
        if self.clipnorm:
            for _, gradients in parts:
                factors = self.clipnorm / _norms(gradients).clamp_min_(self.clipnorm)
                foreach_mul_(gradients, factors.unbind())
        elif self.global_clipnorm:
            norms = torch.cat([_norms(gradients).to(parts[0][0].device) for _, gradients in parts])
            factor = self.global_clipnorm / torch.linalg.vector_norm(norms).clamp_min_(self.global_clipnorm)
            for group, gradients in parts:
                foreach_mul_(gradients, factor.to(group.device))
        elif self.clipvalue:
            for _, gradients in parts:
                foreach_clamp_min_(gradients, -self.clipvalue)
                foreach_clamp_max_(gradients, self.clipvalue)
        return parts

    def _average(self, groups: list[Group]) -> None:
        every = self.ema_overwrite_frequency
        for group in groups:
            averages = group.slots["average"]
            if self._time(group) == 1:
                foreach_copy_(averages, group.weights)
            else:
                foreach_lerp_(averages, group.weights, 1 - self.ema_momentum)
            if every and (self._updates() + 1) % every == 0:
                foreach_copy_(group.weights, averages)

    def _flush_negligible(self, groups: list[Group]) -> None:
        for group in (group for group in groups if group.on_cpu):
            for block in self._rule_slots():
                for name in block:
                    for slot in group.slots[name]:
                        torch.hardshrink(slot, NEGLIGIBLE, out=slot)


def conform(gradient: npt.ArrayLike, weight: Tensor) -> Tensor:
    """Return a user's gradient as a dense tensor that kernels can walk beside its weight."""
    tensor = to_tensor(gradient, weight.dtype, weight.device).to_dense()
    if tensor.shape != weight.shape:
        raise ValueError(f"Got a gradient of shape {tuple(tensor.shape)} for {describe(weight)}.")
    return in_layout_of(tensor.resolve_neg(), weight)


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


def _clones(gradients: Tensors) -> list[Tensor]:
    """Copies for a user's code, which may keep or change them."""
    with torch.inference_mode(False):
        return [gradient.detach().clone() for gradient in gradients]


def _norms(gradients: Tensors) -> Tensor:
    return torch.stack(foreach_norm(gradients, 2, torch.promote_types(gradients[0].dtype, torch.float32)))


def _optional(check: Callable[[str, Any, int], Any], name: str, value: Any, minimum: int) -> Any:
    return None if value is None else check(name, value, minimum)

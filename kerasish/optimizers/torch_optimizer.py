"""A `torch.optim.Optimizer` behind the interface of ours."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import packing, signatures
from kerasish.optimizers.group import Factor, Group, Tensors
from kerasish.optimizers.optimizer import Closure, Optimizer, Plan, conform
from kerasish.optimizers.state import Rate


class TorchOptimizer(Optimizer):
    """Adapts a torch optimizer, which `compile` does by itself. It updates only the weights that it holds.

    `learning_rate` is the first parameter group's, and setting it scales the other groups in proportion.
    The arguments of `Optimizer`, such as `clipnorm`, may be added.
    """

    def __init__(self, optimizer: "torch.optim.Optimizer", **kwargs: Any) -> None:
        self.optimizer = optimizer
        self._ratios: list[float] = []
        closure = signatures.of(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        if self.needs_closure and set(kwargs) - {"name", "learning_rate"}:
            raise ValueError(
                f"{type(optimizer).__name__} makes its own steps, so {list(kwargs)} cannot apply."
            )
        rate: Rate = kwargs.pop("learning_rate", self._group_rate())
        super().__init__(rate, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Refuse: a torch optimizer can only be made in code, from the model's parameters."""
        raise TypeError(
            f"torch's {type(self.optimizer).__name__} cannot be rebuilt from a config. Use "
            "`save_weights`, which keeps its state, or compile with one of `kerasish.optimizers`."
        )

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]

    def _group_rate(self) -> float:
        """The rate of the first group that has one."""
        return next(filter(None, self._rates()), 0.0)

    def _rate(self) -> float:
        is_set = self._schedule is None and self._rate_variable is None
        return self._group_rate() if is_set else super()._rate()

    def _set_rate(self, rate: float) -> None:
        super()._set_rate(rate)
        current, groups = self._group_rate(), self.optimizer.param_groups
        if rate == current:
            return
        if current:  # At a rate of zero, the ratios from before it stand.
            self._ratios = [other / current for other in self._rates()]
        for group, ratio in zip(groups, self._ratios + [1.0] * len(groups), strict=False):
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(rate * ratio)
            else:
                group["lr"] = rate * ratio

    def _held(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _form_groups(self, plan: Plan) -> None:
        if plan.weights and set(self._held()).isdisjoint(plan.weights):
            raise ValueError(
                f"This {type(self.optimizer).__name__} holds none of the weights to be trained. Make it from "
                "`model.parameters()` of this model, after the model is built."
            )
        if any(
            isinstance(slot, Tensor)
            and slot.ndim
            and (slot.dtype, slot.device) != (weight.dtype, weight.device)
            for weight, slots in self.optimizer.state.items()
            for slot in slots.values()
        ):
            with torch.inference_mode(False):  # Loading takes the state to where the weights have moved.
                load_torch_state(self.optimizer, self.optimizer.state_dict())
        super()._form_groups(plan)

    def _offer(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Set `.grad` of the held weights to copies, since torch's optimizers may write to them."""
        gradients = dict(pairs)
        for weight in self._held():
            gradient = gradients.get(weight)
            weight.grad = None if gradient is None else conform(gradient.detach(), weight).clone()

    def _rule(self, group: Group, gradients: Tensors, factors: Sequence[Factor]) -> None:
        """Nothing: all groups go to torch in one step."""

    def _update(self, parts: list[tuple[Group, Tensors]], rate: float) -> None:
        if self.needs_closure:
            raise TypeError(
                f"{type(self.optimizer).__name__} evaluates the loss several times a step, so gradients "
                "are not enough. Call `minimize_closure(closure, weights)`."
            )
        super()._update(parts, rate)
        with torch.inference_mode(False), torch.no_grad():
            self._offer(
                pair for group, gradients in parts for pair in zip(group.weights, gradients, strict=True)
            )
            self._torch_step(rate)

    def _torch_step(self, rate: float, *closure: Any) -> None:
        self._set_rate(rate)
        try:
            self.optimizer.step(*closure)
        finally:
            self._offer(())

    def minimize_closure(self, closure: Closure, weights: Sequence[Tensor]) -> Tensor:
        """Make one step with `closure() -> (loss, gradients)`, and return the loss before it."""
        if not self.needs_closure:
            return super().minimize_closure(closure, weights)
        self._ensure_built(list(weights))
        plan, losses = self._plan(list(weights)), []

        def evaluate() -> Tensor:
            loss, gradients = closure()
            self._offer(zip(weights, gradients, strict=True))
            losses.append(loss.detach())
            return losses[-1]

        with torch.inference_mode(False):
            self._torch_step(self._rate(), evaluate)
            with torch.no_grad():
                plan.constrain()
        self._calls[0] += 1
        return losses[0]

    def reset_non_finite_state(self) -> None:
        """Start afresh for each weight that has NaN or infinity in its state."""
        super().reset_non_finite_state()
        for weight, slots in list(self.optimizer.state.items()):
            if not _is_finite(slots):
                del self.optimizer.state[weight]
                # A few optimizers, such as Adagrad, make their state only in the constructor.
                if isinstance(self.optimizer, torch.optim.Adagrad):
                    start = self.optimizer.defaults["initial_accumulator_value"]
                    self.optimizer.state[weight] = slots | {"sum": torch.full_like(weight, start)}

    def exact_state(self, weights: Sequence[Tensor]) -> dict[str, Any]:
        """Return the torch optimizer's `state_dict` as well, as tensors and JSON values."""
        state = super().exact_state(weights)
        state["torch_class"] = type(self.optimizer).__name__
        state["torch"] = packing.pack([self.optimizer.state_dict(), self._ratios], state, "torch.")
        return state

    def load_exact_state(self, weights: Sequence[Tensor], state: Mapping[str, Any]) -> None:
        """Take what `exact_state` returned, after `load_state_in_keras_order`."""
        name = type(self.optimizer).__name__
        if state.get("torch_class") != name:
            raise ValueError(f"This state is not that of torch's {name}, but of {state.get('torch_class')}.")
        with torch.inference_mode(False):
            saved, ratios = packing.unpack(state["torch"], state, "torch.")
            for index, weight in enumerate(self._held()):
                for key, slot in saved["state"].get(index, {}).items():
                    # torch's fused kernels would walk a slot of other strides in the wrong order.
                    if isinstance(slot, Tensor) and slot.ndim and slot.shape == weight.shape:
                        saved["state"][index][key] = conform(slot, weight)
            super().load_exact_state(weights, state)
            load_torch_state(self.optimizer, saved)
        self._ratios = ratios


def load_torch_state(owner: Any, state: dict[str, Any]) -> None:
    """Load the state of a torch optimizer or scheduler, with slots in their weights' types."""
    # torch 2.16 warns that it will stop casting unless it is asked to.
    with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False):
        owner.load_state_dict(state)


def _is_finite(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)

"""A `torch.optim.Optimizer` behind the interface of ours."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import packing, signatures
from kerasish.optimizers.optimizer import Closure, Optimizer, Rate
from kerasish.optimizers.state import OptimizerState
from kerasish.optimizers.update import Parts, Update, conform


class TorchUpdate(Update):
    """Hands all groups to torch in one step, in place of a rule."""

    optimizer: "TorchOptimizer"

    def form_groups(self) -> None:
        theirs = self.optimizer.optimizer
        if self.weights and set(_held(theirs)).isdisjoint(self.weights):
            raise ValueError(
                f"This {type(theirs).__name__} holds none of the weights to be trained. Make it from "
                "`model.parameters()` of this model, after the model is built."
            )
        if any(
            isinstance(slot, Tensor)
            and slot.ndim
            and (slot.dtype, slot.device) != (weight.dtype, weight.device)
            for weight, slots in theirs.state.items()
            for slot in slots.values()
        ):
            with torch.inference_mode(False):  # Loading takes the state to where the weights have moved.
                load_torch_state(theirs, theirs.state_dict())
        super().form_groups()

    def move(self, parts: Parts, rate: float, row: Tensor | None = None) -> Parts:
        if self.optimizer.needs_closure:
            raise TypeError(
                f"{type(self.optimizer.optimizer).__name__} evaluates the loss several times a step, so "
                "gradients are not enough. Call `minimize_closure(closure, weights)`."
            )
        parts = super().move(parts, rate)
        with torch.inference_mode(False), torch.no_grad():
            self.offer(pair for group, each in parts for pair in zip(group.weights, each, strict=True))
            self.torch_step(rate)
        return parts

    def offer(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Set `.grad` of the held weights to copies, since torch's optimizers may write to them."""
        gradients = dict(pairs)
        for weight in _held(self.optimizer.optimizer):
            gradient = gradients.get(weight)
            weight.grad = None if gradient is None else conform(gradient.detach(), weight).clone()

    def torch_step(self, rate: float, *closure: Any) -> None:
        self.state.set_rate(rate)
        try:
            self.optimizer.optimizer.step(*closure)
        finally:
            self.offer(())


class TorchState(OptimizerState):
    """Keeps the rate in torch's parameter groups."""

    optimizer: "TorchOptimizer"
    update_class = TorchUpdate
    ratios: Sequence[float] = ()  # Of each group's rate to the first.

    def rate(self) -> float:
        is_set = self.schedule is None and self.rate_variable is None
        return _first_rate(self.optimizer.optimizer) if is_set else super().rate()

    def set_rate(self, rate: float) -> None:
        super().set_rate(rate)
        theirs = self.optimizer.optimizer
        current, groups = _first_rate(theirs), theirs.param_groups
        if rate == current:
            return
        if current:  # At a rate of zero, the ratios from before it stand.
            self.ratios = [other / current for other in _rates(theirs)]
        for group, ratio in zip(groups, [*self.ratios, *[1.0] * len(groups)], strict=False):
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(rate * ratio)
            else:
                group["lr"] = rate * ratio


class TorchOptimizer(Optimizer):
    """Adapts a torch optimizer, which `compile` does by itself. It updates only the weights that it holds.

    `learning_rate` is the first parameter group's, and setting it scales the other groups in proportion.
    The arguments of `Optimizer`, such as `clipnorm`, may be added.
    """

    kerasish_state: TorchState
    kerasish_state_class = TorchState

    def __init__(self, optimizer: "torch.optim.Optimizer", **kwargs: Any) -> None:
        self.optimizer = optimizer
        closure = signatures.of(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        if self.needs_closure and set(kwargs) - {"name", "learning_rate"}:
            raise ValueError(
                f"{type(optimizer).__name__} makes its own steps, so {list(kwargs)} cannot apply."
            )
        rate: Rate = kwargs.pop("learning_rate", _first_rate(optimizer))
        super().__init__(rate, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Refuse: a torch optimizer can only be made in code, from the model's parameters."""
        raise TypeError(
            f"torch's {type(self.optimizer).__name__} cannot be rebuilt from a config. Use "
            "`save_weights`, which keeps its state, or compile with one of `kerasish.optimizers`."
        )

    def kerasish_rule(self, *args: Any, **kwargs: Any) -> None:
        """Nothing: `TorchUpdate` makes the step."""

    def minimize_closure(self, closure: Closure, weights: Sequence[Tensor]) -> Tensor:
        """Make one step with `closure() -> (loss, gradients)`, and return the loss before it."""
        if not self.needs_closure:
            return super().minimize_closure(closure, weights)
        update: Any = self.kerasish_state.update_of(list(weights))
        losses = []

        def evaluate() -> Tensor:
            loss, gradients = closure()
            update.offer(zip(weights, gradients, strict=True))
            losses.append(loss.detach())
            return losses[-1]

        with torch.inference_mode(False):
            update.torch_step(self.kerasish_state.rate(), evaluate)
            with torch.no_grad():
                update.constrain()
        self.kerasish_state.calls[0] += 1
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
        state["torch"] = packing.pack(
            [self.optimizer.state_dict(), list(self.kerasish_state.ratios)], state, "torch."
        )
        return state

    def load_exact_state(self, weights: Sequence[Tensor], state: Mapping[str, Any]) -> None:
        """Take what `exact_state` returned, after `load_state_in_keras_order`."""
        name = type(self.optimizer).__name__
        if state.get("torch_class") != name:
            raise ValueError(f"This state is not that of torch's {name}, but of {state.get('torch_class')}.")
        with torch.inference_mode(False):
            saved, ratios = packing.unpack(state["torch"], state, "torch.")
            for index, weight in enumerate(_held(self.optimizer)):
                for key, slot in saved["state"].get(index, {}).items():
                    # torch's fused kernels would walk a slot of other strides in the wrong order.
                    if isinstance(slot, Tensor) and slot.ndim and slot.shape == weight.shape:
                        saved["state"][index][key] = conform(slot, weight)
            super().load_exact_state(weights, state)
            load_torch_state(self.optimizer, saved)
        self.kerasish_state.ratios = ratios


def _held(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _first_rate(optimizer: Any) -> float:
    """The rate of the first group that has one."""
    return next(filter(None, _rates(optimizer)), 0.0)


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

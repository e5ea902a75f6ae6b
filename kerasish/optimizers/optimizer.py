"""The base class of optimizers."""

import array
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import registry
from kerasish.core.arguments import integer, number
from kerasish.core.names import unique_name
from kerasish.core.settings import Reading
from kerasish.core.tensors import DType, dtype_name, to_tensor
from kerasish.core.variable import Variable
from kerasish.optimizers.foreach import Factor, Group, Tensors, in_layout_of
from kerasish.optimizers.schedules import LearningRateSchedule
from kerasish.optimizers.state import OptimizerState
from kerasish.optimizers.update import clones, conform, describe, follow_rule

Rate: TypeAlias = float | Tensor | LearningRateSchedule | Callable[[], float]
Closure = Callable[[], tuple[Tensor, Sequence[Tensor | None]]]
Slot = Callable[[str], Tensor]  # From a slot's name to the slot.

_ADVICE = {
    "lr": "Write `learning_rate`.",
    "decay": "For that decay, pass `learning_rate=schedules.InverseTimeDecay(rate, 1, decay)`.",
    "loss_scale_factor": "Wrap the optimizer in `LossScaleOptimizer`.",
}


class Optimizer(registry.Configurable):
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
    kerasish_state_class = OptimizerState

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
        self.built = False
        has_own_step = type(self).update_step is not Optimizer.update_step
        self.kerasish_state = self.kerasish_state_class(self, has_own_step)
        self.learning_rate = learning_rate

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal optimizer, with the rate as it is now."""
        state = self.kerasish_state
        config = super().get_config()
        if "learning_rate" in config:
            rate = state.rate() if state.schedule is None else state.schedule
            config["learning_rate"] = registry.serialize(rate)
        return config

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr" and registry.is_builtin(self):  # It would be stored and have no effect.
            raise AttributeError(f"{type(self).__name__} has no `lr`. {_ADVICE['lr']}")
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Variable:
        """The current rate, as a variable. Assign a number, a Variable, a schedule or a function without arguments."""
        state = self.kerasish_state
        cell = state.rate_cell if state.schedule is None else array.array("d", [0])
        cell[0] = state.rate()
        return _setting("learning_rate", cell, functools.partial(setattr, self, "learning_rate"))

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        state = self.kerasish_state
        if callable(rate):
            state.schedule = rate
        elif state.schedule is None:
            rate = number("learning_rate", rate, 0)
            if isinstance(rate, Reading):
                state.rate_variable = rate.variable
            state.set_rate(float(rate))
            if not state.is_in_fit:
                state.chosen_rates = (*state.chosen_rates, float(rate))[0], float(rate)
        else:
            raise TypeError(
                "This optimizer's learning rate follows a schedule, so it cannot be set to a number. Make "
                "the optimizer with a number as `learning_rate`, or leave out the callback that sets it."
            )

    @property
    def iterations(self) -> Variable:
        """How many updates have been made. Batches that only accumulate gradients do not count."""
        state = self.kerasish_state
        cell = array.array("q", [state.updates()]) if self.gradient_accumulation_steps else state.calls
        return _setting("iteration", cell, functools.partial(setattr, self, "iterations"))

    @iterations.setter
    def iterations(self, count: Any) -> None:
        steps = self.gradient_accumulation_steps or 1
        self.kerasish_state.calls[0] = integer("iterations", int(count), 0) * steps

    def exclude_from_weight_decay(
        self, var_list: Iterable[Tensor] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare these weights, and those whose name contains a match for one of these patterns."""
        state = self.kerasish_state
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        state.undecayed_names = [re.compile(name).pattern for name in names]
        state.undecayed = {var_list} if isinstance(var_list, Tensor) else set(var_list or ())
        state.revision += 1

    # Steps

    def build(self, variables: Iterable[Tensor]) -> None:
        """Take on these weights. Others may still join later."""
        state = self.kerasish_state
        state.places = {weight: place for place, weight in enumerate(variables)}
        state.join(state.places)
        self.built = True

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
        state = self.kerasish_state
        gradients = list(grads)
        weights = list(state.joined if trainable_variables is None else trainable_variables)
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
            state.build(weights)
            state.update_of([weight for _, weight in pairs]).step([gradient for gradient, _ in pairs])

    def prepare(self, weights: Iterable[Tensor]) -> Callable[[Tensors], object]:
        """Return `update(gradients)`, a quicker `apply` that is good until a weight is moved or replaced.

        Call it with gradient mode off. It leaves the gradients unchanged, and reads every setting anew at each step.
        """
        update = self.kerasish_prepare(weights := list(weights))
        return lambda gradients: update([conform(g, w) for g, w in zip(gradients, weights, strict=True)])

    def kerasish_prepare(self, weights: list[Tensor]) -> Callable[[Tensors], object]:
        """The same, for gradients that are known to have their weights' strides, types and devices."""
        self.kerasish_state.build(weights)
        kind = type(self)
        if kind.apply is not Optimizer.apply or kind.apply_gradients is not Optimizer.apply_gradients:
            return lambda gradients: self.apply_gradients(list(zip(clones(gradients), weights, strict=True)))
        return self.kerasish_state.update_of(weights).step

    def minimize_closure(self, closure: Closure, weights: Sequence[Tensor]) -> Tensor:
        """Make one step with `closure() -> (loss, gradients)`, and return the loss before it."""
        loss, gradients = closure()
        self.apply(gradients, weights)
        return loss

    @torch.no_grad()
    def finalize_variable_values(self, var_list: Iterable[Tensor]) -> None:
        """With `use_ema`, replace the weights by their moving averages. `fit` ends with this."""
        state = self.kerasish_state
        for weight in var_list:
            if self.use_ema and state.joined.get(weight, state.updates()) < state.updates():
                weight.copy_(state.peek(weight, "average"))

    # For subclasses

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Any) -> None:
        """Update one weight in place, from its clipped gradient."""
        state = self.kerasish_state
        group = Group([variable], state.joined.get(variable, 0), state.slot)
        factors = self.kerasish_factors(float(learning_rate), state.time(group))
        with torch.no_grad():
            follow_rule(self, group, [conform(gradient, variable)], factors)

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
        if variable not in self.kerasish_state.places:
            raise ValueError(
                f"{type(self).__name__} was built without {describe(variable)}. Make a new optimizer, or "
                "call `build` with all of the weights before the first step."
            )
        return self.kerasish_state.places[variable]

    def add_variable(
        self,
        shape: Sequence[int],
        initializer: registry.Identifier = "zeros",
        dtype: DType | None = None,
        name: str | None = None,
    ) -> Variable:
        """In a subclass's `build`: make a variable that is saved with the optimizer."""
        value = initializers.get(initializer)(tuple(shape), dtype=dtype_name(dtype))
        variable = Variable(value, trainable=False, name=name, dtype=dtype)
        self.kerasish_state.added.append((variable, initializer, None))
        return variable

    def add_variable_from_reference(
        self, reference_variable: Tensor, name: str | None = None, initializer: registry.Identifier = "zeros"
    ) -> Variable:
        """In a subclass's `build`: make a variable of a weight's shape, which follows its type and device."""
        variable = self.add_variable(reference_variable.shape, initializer, reference_variable.dtype, name)
        variable.data = in_layout_of(variable.data, reference_variable)
        self.kerasish_state.added[-1] = variable, initializer, reference_variable
        return variable

    # What a built-in optimizer defines. The prefix leaves every other name to a user's subclass.

    def kerasish_slots(self) -> list[tuple[str, ...]]:
        """The names of the rule's slots, in blocks. A file lists a block weight by weight."""
        return []

    def kerasish_initial(self, name: str) -> float:
        """The value that a slot starts from."""
        return 0

    def kerasish_factors(self, rate: float, t: int) -> Sequence[float]:
        """The numbers of a weight's t-th update that the rule needs. All else is the same at each step."""
        return (rate,)

    def kerasish_rule(self, *args: Any, **kwargs: Any) -> None:
        """`(w, g, slot, *factors)`: update a weight and its slots in place, without writing to its gradient.

        Generated code passes tensors. Every other step passes a `TensorList` for each, and so updates many weights.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `update_step(self, gradient, variable, learning_rate)`."
        )

    def kerasish_fused(self, group: Group, gradients: Tensors, factor: Factor) -> bool:
        """A shortcut: do what the rule does with one of torch's fused kernels, or return False."""
        return False

    def kerasish_derived(self) -> list[Tensor]:
        """Numbers that Keras stores after the slots, and that follow from the step count."""
        return []

    # Saving and restoring

    @torch.no_grad()
    def reset_non_finite_state(self) -> None:
        """Internal. Start afresh for each weight that has NaN or infinity in a slot.

        Its other slots go too: a huge mean gradient over a cleared variance would diverge again at once.
        """
        state = self.kerasish_state
        for weight, slots in state.slots.items():
            if not all(slot.isfinite().all() for slot in slots.values()):
                for name, slot in slots.items():
                    slot.copy_(state.initial(weight, name))
                state.joined[weight] = state.updates()
                state.revision += 1
        for variable, initializer, _ in state.added:
            if not variable.isfinite().all():
                variable.assign(initializers.get(initializer)(tuple(variable.shape)))

    def state_in_keras_order(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Internal. Return the arrays of a Keras file for these trainable weights. Slots are not copied."""
        state = self.kerasish_state
        return state.arrays([state.peek(weight, name) for weight, name in state.layout(weights)])

    def load_state_in_keras_order(self, weights: Sequence[Tensor], arrays: Sequence[Any]) -> None:
        """Internal. Take what `state_in_keras_order` or Keras wrote. Nothing changes unless all of it fits."""
        state = self.kerasish_state
        current = state.arrays([weight for weight, _ in state.layout(weights)])  # Slots are like weights.
        if len(arrays) != len(current):
            raise ValueError(
                f"{type(self).__name__} keeps {len(current)} arrays for {len(weights)} trainable weights, "
                f"but got {len(arrays)}. They come from another optimizer, other settings or other weights."
            )
        values = [
            _checked(stored, like, f"Array {index} of the optimizer's state")
            for index, (stored, like) in enumerate(zip(arrays, current, strict=True))
        ]
        calls = integer("iterations", int(values.pop(0)), 0)
        # The stored rate is rounded: where it is this rate, keep all of its digits.
        if state.schedule is None and (rate := values.pop(0)) != current[1]:
            state.set_rate(number("learning_rate", rate, 0))
        state.calls[0] = calls
        state.joined.update(dict.fromkeys(weights, 0))
        state.revision += 1
        self.built = True
        slots = [state.slot(weight, name) for weight, name in state.layout(weights)]
        targets = [*slots, *self.kerasish_derived(), *(variable.detach() for variable, _, _ in state.added)]
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)

    @property
    def variables(self) -> list[Variable]:
        """The step count, the rate unless it has a schedule, and the slots of all weights seen so far."""
        state = self.kerasish_state
        calls = Variable(
            torch.frombuffer(state.calls, dtype=torch.int64).view(()), name="iteration", copy=False
        )
        rate = [self.learning_rate] if state.schedule is None else []
        layout = state.layout(list(state.joined)) if self.built else []
        slots = [Variable(state.slot(weight, name), False, name, copy=False) for weight, name in layout]
        derived = [Variable(value, False, copy=False) for value in self.kerasish_derived() if self.built]
        return [calls, *rate, *slots, *derived, *(variable for variable, _, _ in state.added)]

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Overwrite `variables` with these arrays."""
        state = self.kerasish_state
        if not self.built:
            raise ValueError("This optimizer has no slots to set yet. Call `build(variables)` first.")
        joined = dict(state.joined)
        self.load_state_in_keras_order(list(joined), weights)
        state.joined.update({weight: step for weight, step in joined.items() if step <= state.updates()})

    def exact_state(self, weights: Sequence[Tensor]) -> dict[str, Any]:
        """Internal. Return what `state_in_keras_order` leaves out, as tensors and JSON values. Give all weights."""
        state = self.kerasish_state
        exact: dict[str, Any] = {
            "learning_rate": state.fixed_rate(),
            "chosen_rates": list(state.chosen_rates),
            "joined": [state.joined.get(weight) for weight in weights],
            "decays": [state.decays(weight) for weight in weights],
        }
        for index, weight in enumerate(weights):
            if not weight.requires_grad:
                for name in state.slots.get(weight, ()):
                    exact[f"slot.{index}.{name}"] = state.slot(weight, name)
        return exact

    def load_exact_state(self, weights: Sequence[Tensor], exact: Mapping[str, Any]) -> None:
        """Internal. Take what `exact_state` returned, after `load_state_in_keras_order`. All of it fits, or none."""
        state = self.kerasish_state
        for key in ("joined", "decays"):
            if not isinstance(exact.get(key), list) or len(exact[key]) != len(weights):
                raise ValueError(
                    f"The optimizer's state does not describe {len(weights)} weights in '{key}'."
                )
        joined = [None if step is None else integer("joined", step, 0) for step in exact["joined"]]
        slots = [
            (weight, name, _checked(exact[key], weight, f"The slot '{name}' of {describe(weight)}"))
            for index, weight in enumerate(weights)
            for block in state.blocks()
            for name in block
            if (key := f"slot.{index}.{name}") in exact
        ]
        chosen = tuple(number("chosen_rates", rate, 0) for rate in exact.get("chosen_rates", ()))
        if exact.get("learning_rate") is not None and state.schedule is None:
            state.set_rate(number("learning_rate", exact["learning_rate"], 0))
        state.chosen_rates = chosen or state.chosen_rates
        for weight, step, decays in zip(weights, joined, exact["decays"], strict=True):
            if step is None:
                state.joined.pop(weight, None)
                state.slots.pop(weight, None)
            else:
                state.joined[weight] = step
            if not decays:
                state.undecayed.add(weight)
        for weight, name, value in slots:
            state.slot(weight, name).copy_(value)
        state.revision += 1


class Setting(Variable):
    """A number of an optimizer, shown as a variable. Assigning to it goes through the optimizer."""

    write: Callable[[Any], None]

    def assign(self, value: npt.ArrayLike) -> Self:
        self.write(value)
        with torch.inference_mode(self.is_inference()):
            return super().assign(value)

    def __round__(self, digits: int | None = None) -> float:
        return round(self.item(), digits)


def _setting(name: str, cell: array.array, write: Callable[[Any], None]) -> Setting:
    dtype = torch.float64 if cell.typecode == "d" else torch.int64
    setting = Setting(torch.frombuffer(cell, dtype=dtype).view(()), trainable=False, name=name, copy=False)
    setting.write = write
    return setting


def _checked(values: npt.ArrayLike, like: Tensor, what: str) -> Tensor:
    """Convert stored values on the CPU, without passing through a narrower float."""
    tensor = to_tensor(values, like.dtype, torch.device("cpu"))
    if tensor.shape != like.shape:
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}, but {tuple(like.shape)} was expected.")
    return tensor.detach()


def _optional(check: Callable[[str, Any, int], Any], name: str, value: Any, minimum: int) -> Any:
    return None if value is None else check(name, value, minimum)

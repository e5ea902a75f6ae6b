"""What an optimizer remembers between steps, and how that goes to and from files."""

import array
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import registry
from kerasish.core.arguments import integer, number
from kerasish.core.settings import Reading
from kerasish.core.tensors import DType, dtype_name, to_tensor
from kerasish.core.variable import Variable
from kerasish.optimizers.group import describe, in_layout_of
from kerasish.optimizers.schedules import LearningRateSchedule

Rate: TypeAlias = float | Tensor | LearningRateSchedule | Callable[[], float]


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


class OptimizerState(registry.Configurable):
    """The step count, the learning rate and the slots. `Optimizer` adds the step itself."""

    use_ema: bool
    gradient_accumulation_steps: int | None
    # The first and the latest rate that the program gave. What callbacks set during `fit` is part of the run.
    _chosen_rates: tuple[float, ...] = ()
    _is_in_fit = False
    # A variable of the user's that was given as the rate, and holds it from then on.
    _rate_variable: Tensor | None = None

    def __init__(self, learning_rate: Rate) -> None:
        # One-element arrays: Python reads them fast, and the variables that users see share their memory.
        self._calls, self._fixed_rate = array.array("q", [0]), array.array("d", [0])
        self._schedule: Callable[..., Any] | None = None
        self._joined: dict[Tensor, int] = {}
        self._places: dict[Tensor, int] = {}
        self._slots: dict[Tensor, dict[str, Tensor]] = {}
        self._added: list[tuple[Variable, Any, Tensor | None]] = []
        self._undecayed: set[Tensor] = set()
        self._undecayed_names: list[str] = []
        self._revision = 0  # Rises when groups of weights that were formed earlier no longer hold.
        self._identity = os.urandom(8).hex()  # Files note it, so that it knows its own checkpoints.
        self.built = False
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> Variable:
        """The current rate, as a variable. Assign a number, a Variable, a schedule or a function without arguments."""
        cell = self._fixed_rate if self._schedule is None else array.array("d", [0])
        cell[0] = self._rate()
        return _setting("learning_rate", cell, functools.partial(setattr, self, "learning_rate"))

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        if callable(rate):
            self._schedule = rate
        elif self._schedule is None:
            rate = number("learning_rate", rate, 0)
            if isinstance(rate, Reading):
                self._rate_variable = rate.variable
            self._set_rate(float(rate))
            if not self._is_in_fit:
                self._chosen_rates = (*self._chosen_rates, float(rate))[0], float(rate)
        else:
            raise TypeError(
                "This optimizer's learning rate follows a schedule, so it cannot be set to a number. Make "
                "the optimizer with a number as `learning_rate`, or leave out the callback that sets it."
            )

    def _set_rate(self, rate: float) -> None:
        self._fixed_rate[0] = rate
        if self._rate_variable is not None:
            self._rate_variable.detach().fill_(rate)

    def _chosen_rate(self) -> float | None:
        """The rate that the program gave last, unless that is a schedule. It may assign to its variable."""
        is_known = self._chosen_rates and self._schedule is None and self._rate_variable is None
        return self._chosen_rates[-1] if is_known else self._fixed_or_none()

    def _fixed_or_none(self) -> float | None:
        return self._rate() if self._schedule is None else None

    def _rate(self) -> float:
        schedule, step = self._schedule, self._calls[0]
        if schedule is None:
            return self._fixed_rate[0] if self._rate_variable is None else self._rate_variable.item()
        if not isinstance(schedule, LearningRateSchedule):
            return float(schedule())
        return float(schedule(step if registry.is_builtin(schedule) else torch.tensor(step)))

    @property
    def iterations(self) -> Variable:
        """How many updates have been made. Batches that only accumulate gradients do not count."""
        cell = array.array("q", [self._updates()]) if self.gradient_accumulation_steps else self._calls
        return _setting("iteration", cell, functools.partial(setattr, self, "iterations"))

    @iterations.setter
    def iterations(self, count: Any) -> None:
        self._calls[0] = integer("iterations", int(count), 0) * (self.gradient_accumulation_steps or 1)

    def _updates(self) -> int:
        return self._calls[0] // (self.gradient_accumulation_steps or 1)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Tensor] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare these weights, and those whose name contains a match for one of these patterns."""
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        self._undecayed_names = [re.compile(name).pattern for name in names]
        self._undecayed = {var_list} if isinstance(var_list, Tensor) else set(var_list or ())
        self._revision += 1

    def _decays(self, weight: Tensor) -> bool:
        named = (re.search(pattern, getattr(weight, "name", None) or "") for pattern in self._undecayed_names)
        return weight not in self._undecayed and not any(named)

    # Slots

    def build(self, variables: Iterable[Tensor]) -> None:
        """Take on these weights. Others may still join later."""
        self._places = {weight: place for place, weight in enumerate(variables)}
        self._join(self._places)
        self.built = True

    def _join(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._joined.setdefault(weight, self._updates())

    def _rule_slots(self) -> list[tuple[str, ...]]:
        """The names of the update rule's slots, in blocks. A file lists a block weight by weight."""
        return []

    def _blocks(self) -> list[tuple[str, ...]]:
        shared = {"average": self.use_ema, "gradient_accumulator": self.gradient_accumulation_steps}
        return [*((name,) for name, used in shared.items() if used), *self._rule_slots()]

    def _initial(self, weight: Tensor, name: str) -> Tensor:
        return weight.detach().clone() if name == "average" else torch.zeros_like(weight)

    def _slot(self, weight: Tensor, name: str) -> Tensor:
        """Return a slot, made or moved to the weight's device, type and strides if need be."""
        slots = self._slots.setdefault(weight, {})
        with torch.inference_mode(False):
            if name not in slots or slots[name].shape != weight.shape:
                slot = self._initial(weight, name)
            else:
                slot = in_layout_of(slots[name], weight)
        self._revision += slots.get(name, slot) is not slot
        slots[name] = slot
        return slot

    def _peek(self, weight: Tensor, name: str) -> Tensor:
        """Read a slot without making one, so that saving has no effect on training."""
        return (
            self._slot(weight, name) if name in self._slots.get(weight, ()) else self._initial(weight, name)
        )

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
        self._added.append((variable, initializer, None))
        return variable

    def add_variable_from_reference(
        self, reference_variable: Tensor, name: str | None = None, initializer: registry.Identifier = "zeros"
    ) -> Variable:
        """In a subclass's `build`: make a variable of a weight's shape, which follows its type and device."""
        variable = self.add_variable(reference_variable.shape, initializer, reference_variable.dtype, name)
        variable.data = in_layout_of(variable.data, reference_variable)
        self._added[-1] = variable, initializer, reference_variable
        return variable

    @torch.no_grad()
    def reset_non_finite_state(self) -> None:
        """Start afresh for each weight that has NaN or infinity in a slot.

        Its other slots go too: a huge mean gradient over a cleared variance would diverge again at once.
        """
        for weight, slots in self._slots.items():
            if not all(slot.isfinite().all() for slot in slots.values()):
                for name, slot in slots.items():
                    slot.copy_(self._initial(weight, name))
                self._joined[weight] = self._updates()
                self._revision += 1
        for variable, initializer, _ in self._added:
            if not variable.isfinite().all():
                variable.assign(initializers.get(initializer)(tuple(variable.shape)))

    def _restart(self, weights: Iterable[Tensor]) -> None:
        """Go back to before the first step, with these weights taken on."""
        self._calls[0], self._joined, self._slots = 0, dict.fromkeys(weights, 0), {}
        self._revision += 1
        for variable, initializer, _ in self._added:
            variable.assign(initializers.get(initializer)(tuple(variable.shape)))

    def _restart_averages(self) -> None:
        """Forget the moving averages of weights that have been replaced, or `fit` would end on those."""
        for slots in self._slots.values():
            self._revision += slots.pop("average", None) is not None

    # Keras's layout

    def _layout(self, weights: Sequence[Tensor]) -> list[tuple[Tensor, str]]:
        if not self.built and not registry.is_builtin(self):
            with torch.inference_mode(False):
                self.build(list(weights))
        return [(weight, name) for block in self._blocks() for weight in weights for name in block]

    def _derived(self) -> list[Tensor]:
        """Numbers that Keras stores after the slots, and that follow from the step count."""
        return []

    def state_in_keras_order(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the arrays of a Keras file for these trainable weights. Slots are not copied."""
        return self._around([self._peek(weight, name) for weight, name in self._layout(weights)])

    def _around(self, slots: list[Tensor]) -> list[Tensor]:
        rate = [torch.tensor(self._rate(), dtype=torch.float32)] if self._schedule is None else []
        added = [variable.detach() for variable, _, _ in self._added]
        return [torch.tensor(self._calls[0]), *rate, *slots, *self._derived(), *added]

    def load_state_in_keras_order(self, weights: Sequence[Tensor], arrays: Sequence[Any]) -> None:
        """Take what `state_in_keras_order` or Keras wrote. Nothing changes unless all of it fits."""
        current = self._around([weight for weight, _ in self._layout(weights)])  # Slots are like weights.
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
        if self._schedule is None and (rate := values.pop(0)) != current[1]:
            self._set_rate(number("learning_rate", rate, 0))
        self._calls[0] = calls
        self._joined.update(dict.fromkeys(weights, 0))
        self._revision += 1
        self.built = True
        slots = [self._slot(weight, name) for weight, name in self._layout(weights)]
        targets = [*slots, *self._derived(), *(variable.detach() for variable, _, _ in self._added)]
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)

    @property
    def variables(self) -> list[Variable]:
        """The step count, the rate unless it has a schedule, and the slots of all weights seen so far."""
        calls = Variable(
            torch.frombuffer(self._calls, dtype=torch.int64).view(()), name="iteration", copy=False
        )
        rate = [self.learning_rate] if self._schedule is None else []
        layout = self._layout(list(self._joined)) if self.built else []
        slots = [Variable(self._slot(weight, name), False, name, copy=False) for weight, name in layout]
        derived = [Variable(value, False, copy=False) for value in self._derived() if self.built]
        return [calls, *rate, *slots, *derived, *(variable for variable, _, _ in self._added)]

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Overwrite `variables` with these arrays."""
        if not self.built:
            raise ValueError("This optimizer has no slots to set yet. Call `build(variables)` first.")
        joined = dict(self._joined)
        self.load_state_in_keras_order(list(joined), weights)
        self._joined.update({weight: step for weight, step in joined.items() if step <= self._updates()})

    # What Keras's layout loses

    def exact_state(self, weights: Sequence[Tensor]) -> dict[str, Any]:
        """Return what `state_in_keras_order` leaves out, as tensors and JSON values. Give all weights."""
        state: dict[str, Any] = {
            "learning_rate": self._fixed_or_none(),
            "chosen_rates": list(self._chosen_rates),
            "joined": [self._joined.get(weight) for weight in weights],
            "decays": [self._decays(weight) for weight in weights],
        }
        for index, weight in enumerate(weights):
            if not weight.requires_grad:
                for name in self._slots.get(weight, ()):
                    state[f"slot.{index}.{name}"] = self._slot(weight, name)
        return state

    def load_exact_state(self, weights: Sequence[Tensor], state: Mapping[str, Any]) -> None:
        """Take what `exact_state` returned, after `load_state_in_keras_order`. All of it fits, or none."""
        for key in ("joined", "decays"):
            if not isinstance(state.get(key), list) or len(state[key]) != len(weights):
                raise ValueError(
                    f"The optimizer's state does not describe {len(weights)} weights in '{key}'."
                )
        joined = [None if step is None else integer("joined", step, 0) for step in state["joined"]]
        slots = [
            (weight, name, _checked(state[key], weight, f"The slot '{name}' of {describe(weight)}"))
            for index, weight in enumerate(weights)
            for block in self._blocks()
            for name in block
            if (key := f"slot.{index}.{name}") in state
        ]
        chosen = tuple(number("chosen_rates", rate, 0) for rate in state.get("chosen_rates", ()))
        if state.get("learning_rate") is not None and self._schedule is None:
            self._set_rate(number("learning_rate", state["learning_rate"], 0))
        self._chosen_rates = chosen or self._chosen_rates
        for weight, step, decays in zip(weights, joined, state["decays"], strict=True):
            if step is None:
                self._joined.pop(weight, None)
                self._slots.pop(weight, None)
            else:
                self._joined[weight] = step
            if not decays:
                self._undecayed.add(weight)
        for weight, name, value in slots:
            self._slot(weight, name).copy_(value)
        self._revision += 1

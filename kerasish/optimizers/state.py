"""What an optimizer remembers between steps: the count, the learning rate and the slots."""

from __future__ import annotations

import array
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import registry
from kerasish.core.variable import Variable
from kerasish.optimizers.foreach import Group, in_layout_of
from kerasish.optimizers.schedules import LearningRateSchedule
from kerasish.optimizers.update import Update

if TYPE_CHECKING:
    from kerasish.optimizers.optimizer import Optimizer

UPDATES_KEPT = 8


class OptimizerState:
    """An optimizer's bookkeeping. It lies in `kerasish_state`, apart from the attributes of a user's subclass."""

    update_class = Update

    def __init__(self, optimizer: Optimizer, has_own_step: bool) -> None:
        self.optimizer, self.has_own_step = optimizer, has_own_step
        # One-element arrays: Python reads them fast, and the variables that users see share their memory.
        self.calls, self.rate_cell = array.array("q", [0]), array.array("d", [0])
        self.schedule: Callable[..., Any] | None = None
        # A variable of the user's that was given as the rate, and holds it from then on.
        self.rate_variable: Tensor | None = None
        # The first and the latest rate that the program gave. What callbacks set during `fit` is part of the run.
        self.chosen_rates: tuple[float, ...] = ()
        self.is_in_fit = False
        self.joined: dict[Tensor, int] = {}  # How many updates had been made when each weight began to train.
        self.places: dict[Tensor, int] = {}  # Where each weight stood in the list that `build` was given.
        self.slots: dict[Tensor, dict[str, Tensor]] = {}
        # A subclass's variables, each with its initializer and the weight whose layout it follows.
        self.added: list[tuple[Variable, Any, Tensor | None]] = []
        self.undecayed: set[Tensor] = set()
        self.undecayed_names: list[str] = []
        self.revision = 0  # Rises when groups of weights that were formed earlier no longer hold.
        self.identity = os.urandom(8).hex()  # Files note it, so that an optimizer knows its own checkpoints.
        self._updates: dict[tuple[Any, ...], Update] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_updates": {}}

    # The rate and the count

    def rate(self) -> float:
        schedule, step = self.schedule, self.calls[0]
        if schedule is None:
            return self.rate_cell[0] if self.rate_variable is None else self.rate_variable.item()
        if not isinstance(schedule, LearningRateSchedule):
            return float(schedule())
        return float(schedule(step if registry.is_builtin(schedule) else torch.tensor(step)))

    def set_rate(self, rate: float) -> None:
        self.rate_cell[0] = rate
        if self.rate_variable is not None:
            self.rate_variable.detach().fill_(rate)

    def fixed_rate(self) -> float | None:
        """The rate, unless it follows a schedule."""
        return self.rate() if self.schedule is None else None

    def chosen_rate(self) -> float | None:
        """The rate that the program gave last, unless that is a schedule. It may assign to its variable."""
        is_known = self.chosen_rates and self.schedule is None and self.rate_variable is None
        return self.chosen_rates[-1] if is_known else self.fixed_rate()

    def updates(self) -> int:
        return self.calls[0] // (self.optimizer.gradient_accumulation_steps or 1)

    def time(self, group: Group) -> int:
        """The t of bias corrections: 1 at a weight's first update, even if others have trained before it."""
        return updates - group.joined + 1 if (updates := self.updates()) > group.joined else 1

    # Weights

    def build(self, weights: list[Tensor]) -> None:
        """Run the optimizer's `build` if that is still to do, and take on these weights."""
        if not self.optimizer.built:
            with torch.inference_mode(False):
                self.optimizer.build(weights)
            self.optimizer.built = True
        self.join(weights)

    def join(self, weights: Iterable[Tensor]) -> None:
        updates = self.updates()
        for weight in weights:
            self.joined.setdefault(weight, updates)

    def decays(self, weight: Tensor) -> bool:
        # A torch module's weight has only a path.
        name = getattr(weight, "name", None) or getattr(weight, "path", "")
        is_named = any(re.search(pattern, name) for pattern in self.undecayed_names)
        return not (is_named or weight in self.undecayed)

    def update_of(self, weights: list[Tensor]) -> Update:
        """Return the update of these weights as they now lie in memory."""
        key = tuple(
            [
                (id(w), w.dtype, w.device, w.shape, w.stride(), getattr(w, "constraint", None) is None)
                for w in weights
            ]
        )
        if (update := self._updates.get(key)) is None:
            self.build(weights)
            # An update from before a weight was moved would keep its old slots in memory.
            layouts = {layout[0]: layout for layout in key}
            kept = [old for old in self._updates if all(layouts.get(seen[0], seen) == seen for seen in old)]
            self._updates = {old: self._updates[old] for old in kept[1 - UPDATES_KEPT :]}
            update = self._updates[key] = self.update_class(self.optimizer, weights)
        if update.revision != self.revision:
            update.form_groups()
        return update

    # Slots

    def blocks(self) -> list[tuple[str, ...]]:
        """The names of all slots, in blocks. A file lists a block weight by weight."""
        optimizer = self.optimizer
        shared = {"average": optimizer.use_ema, "gradient_accumulator": optimizer.gradient_accumulation_steps}
        return [*((name,) for name, used in shared.items() if used), *optimizer.kerasish_slots()]

    def initial(self, weight: Tensor, name: str) -> Tensor:
        if name == "average":
            return weight.detach().clone()
        return torch.full_like(weight, self.optimizer.kerasish_initial(name))

    def slot(self, weight: Tensor, name: str) -> Tensor:
        """Return a slot, made or moved to the weight's device, type and strides if need be."""
        slots = self.slots.setdefault(weight, {})
        with torch.inference_mode(False):
            if name not in slots or slots[name].shape != weight.shape:
                slot = self.initial(weight, name)
            else:
                slot = in_layout_of(slots[name], weight)
        self.revision += slots.get(name, slot) is not slot
        slots[name] = slot
        return slot

    def peek(self, weight: Tensor, name: str) -> Tensor:
        """Read a slot without making one, so that saving has no effect on training."""
        return self.slot(weight, name) if name in self.slots.get(weight, ()) else self.initial(weight, name)

    def restart(self, weights: Iterable[Tensor]) -> None:
        """Go back to before the first step, with these weights taken on."""
        self.calls[0], self.joined, self.slots = 0, dict.fromkeys(weights, 0), {}
        self.revision += 1
        for variable, initializer, _ in self.added:
            variable.assign(initializers.get(initializer)(tuple(variable.shape)))

    def restart_averages(self) -> None:
        """Forget the moving averages of weights that have been replaced, or `fit` would end on those."""
        for slots in self.slots.values():
            self.revision += slots.pop("average", None) is not None

    # Keras's order

    def layout(self, weights: Sequence[Tensor]) -> list[tuple[Tensor, str]]:
        """The weight and the name of each slot that a file lists."""
        if not self.optimizer.built and not registry.is_builtin(self.optimizer):
            with torch.inference_mode(False):
                self.optimizer.build(list(weights))
        return [(weight, name) for block in self.blocks() for weight in weights for name in block]

    def arrays(self, slots: list[Tensor]) -> list[Tensor]:
        """All arrays of a file, given its slots."""
        rate = [torch.tensor(self.rate(), dtype=torch.float32)] if self.schedule is None else []
        added = [variable.detach() for variable, _, _ in self.added]
        return [torch.tensor(self.calls[0]), *rate, *slots, *self.optimizer.kerasish_derived(), *added]

"""What a file holds of a run, kept on trial until the next call that trains shows whether it is that run."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import torch_private
from kerasish.optimizers import LossScaleOptimizer, Optimizer
from kerasish.optimizers.state import OptimizerState
from kerasish.optimizers.torch_optimizer import TorchOptimizer
from kerasish.random import SeedGenerator


def unwrapped(part: Any) -> tuple[OptimizerState | None, Any]:
    """Return what is inside an optimizer or a scheduler: the state of ours, and torch's object."""
    part = part.inner_optimizer if isinstance(part, LossScaleOptimizer) else part
    if not isinstance(part, Optimizer):
        return None, part
    return part.kerasish_state, part.optimizer if isinstance(part, TorchOptimizer) else None


def steps_of(part: Any) -> int:
    """Return how many steps an optimizer or a scheduler has made, as far as it counts them."""
    ours, theirs = unwrapped(part)
    if ours is not None:
        return ours.calls[0]
    if isinstance(theirs, torch.optim.Optimizer):
        return max((int(slots.get("step", 1)) for slots in theirs.state.values()), default=0)
    return getattr(theirs, "last_epoch", 0)


def _tables(theirs: Any) -> list[dict[str, Any]]:
    """The dicts in which one of torch's objects keeps what `load_state_dict` replaces."""
    if theirs is None:
        return []
    if isinstance(theirs, torch.optim.Optimizer):
        return [*theirs.param_groups, vars(theirs)]
    inner = (table for member in getattr(theirs, "_schedulers", ()) for table in _tables(member))
    return [vars(theirs), *inner]


class OptimizerLoan:
    """Takes a file's state out of an optimizer or a scheduler again. Make it before the state goes in."""

    def __init__(self, part: Any) -> None:
        self.part, self._is_open = part, True
        self._ours, self._theirs = unwrapped(part)
        self._tables = [dict(table) for table in _tables(self._theirs)]
        if (ours := self._ours) is not None:
            self._rate, self._chosen = ours.chosen_rate(), ours.chosen_rates
            self._was_at_choice = self._rate == ours.fixed_rate()
            self._joined, self._undecayed = list(ours.joined), set(ours.undecayed)

    def note_loaded(self, is_own: bool = False, knows_choice: bool = True) -> None:
        """Say whether this very optimizer wrote the file, and whether that tells which rate its program chose."""
        self._is_own, self._knows_choice, self._steps = is_own, knows_choice, steps_of(self.part)
        self._loaded_tables = [dict(table) for table in _tables(self._theirs)]
        if self._ours is not None:
            self._loaded_choice, self._loaded_rate = self._ours.chosen_rates, self._ours.fixed_rate()
            self._loaded_undecayed = set(self._ours.undecayed)

    def settle(self, goes_on: bool) -> None:
        """Keep the file's state, or give the program back its own. Steps made since the load keep it too."""
        was_open, self._is_open = self._is_open, False
        if not was_open or steps_of(self.part) != self._steps:
            return
        has_loaded_rate = self._ours is not None and not self._has_new_rate()
        if not goes_on and self._is_own:
            # A step back to one's own checkpoint undoes what callbacks did to the rate since, but no choice.
            if self._ours and has_loaded_rate and self._was_at_choice and self._rate is not None:
                self._ours.set_rate(self._rate)
                self._ours.chosen_rates = self._chosen
        elif not goes_on:
            self._give_back()
        elif has_loaded_rate and not self._knows_choice and self._rate != self._loaded_rate:
            warnings.warn(
                f"The run goes on at the file's learning rate of {self._loaded_rate:g}. For {self._rate:g}, assign "
                "`model.optimizer.learning_rate` after `load_weights`.",
                stacklevel=6,
            )

    def _has_new_rate(self) -> bool:
        """Whether the program has set the rate since the load, be it to the file's value."""
        ours: Any = self._ours
        return ours.chosen_rates is not self._loaded_choice or ours.fixed_rate() != self._loaded_rate

    def _give_back(self) -> None:
        ours, tables = self._ours, _tables(self._theirs)
        rate = ours.fixed_rate() if ours and self._has_new_rate() else None
        for table, before, loaded in zip(tables, self._tables, self._loaded_tables, strict=False):
            for key in (before.keys() & loaded.keys()) - {"param_groups"}:
                now = table.get(key)  # What the program has set since the load stays.
                if now is loaded[key] or (isinstance(now, (int, float)) and now == loaded[key]):
                    table[key] = before[key]
        if isinstance(self._theirs, torch.optim.Optimizer) and steps_of(self._theirs):
            self._theirs.state.clear()  # It had been used before the load, and makes its slots anew.
        if ours is None:
            return
        ours.restart(self._joined)
        ours.undecayed = self._undecayed | (ours.undecayed - self._loaded_undecayed)
        if isinstance(self.part, LossScaleOptimizer):
            self.part.step_counter.zero_()
            self.part.dynamic_scale.fill_(self.part.initial_scale)
        if rate is None:
            rate, ours.chosen_rates = self._rate, self._chosen
        if rate is not None and ours.schedule is None:
            ours.set_rate(rate)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


@dataclasses.dataclass
class Loaded:
    """What waits for the first call that trains after a load."""

    # The model's optimizer at the time. Compiling with another one ends the run.
    optimizer: Any
    loans: Sequence[OptimizerLoan] = ()
    # The layers' own streams, with their states from before the load.
    streams: Sequence[tuple[SeedGenerator, dict[str, Tensor]]] = ()
    # The states that layers carry between batches, with the file's values. `predict` must not see those.
    buffers: Sequence[tuple[Tensor, Tensor]] = ()

    def __post_init__(self) -> None:
        self._versions = {buffer: _version(buffer) for buffer, _ in self.buffers}

    def note_resets(self) -> None:
        """Leave alone the states that the program has reset, or moved on, since the load."""
        self.buffers = [pair for pair in self.buffers if _version(pair[0]) == self._versions[pair[0]]]

    def settle(self, goes_on: bool) -> None:
        """Take the rest of the file's run, or undo all of it."""
        for loan in self.loans:
            loan.settle(goes_on)
        for stream, state in () if goes_on else self.streams:
            stream.set_state(state)
        for buffer, saved in self.buffers if goes_on else ():
            with torch.inference_mode(buffer.is_inference()):
                buffer.detach().copy_(saved)

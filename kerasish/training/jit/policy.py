"""Whether a model's steps may be recorded, and the forward passes that have been."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish import compiler, processes
from kerasish.core import gpu, threads, tree
from kerasish.training.jit.assumptions import Assumptions
from kerasish.training.jit.cache import ReplayedForward, StepCache

if TYPE_CHECKING:
    from kerasish.training.trainer import Trainer


class Jit:
    """A trainer's knowledge of how much of its model is ours. A copy starts afresh."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._assumptions: Assumptions | None = None
        self.forward = StepCache[ReplayedForward]()
        self.last_row: tuple[ReplayedForward, Assumptions, Any] | None = None
        self.costs: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self._trainer,)

    def look_again(self) -> None:
        """Call this after a change that the model's own attributes do not show."""
        self._assumptions = None

    def assumptions(self) -> Assumptions:
        """Return what a recording of the model and its losses would take for granted."""
        known = self._assumptions
        if known is None or not known.still_hold():
            objective = self._trainer.compiled and self._trainer.compiled.objective
            parts = tree.flatten((objective.losses, objective.weights)) if objective else []
            known = self._assumptions = Assumptions(self._trainer.model, parts)
        return known

    def recordable_assumptions(self) -> Assumptions | None:
        """Return what a recording would take for granted, or None if the model has to run eagerly."""
        model = self._trainer.model
        # A CUDA graph serves one process.
        is_possible = processes.count() == 1 if gpu.is_gpu(model.device) else model.device.type == "cpu"
        if model.run_eagerly or not is_possible:
            return None
        assumptions = self.assumptions()
        is_barred = assumptions.has_hooks or not (assumptions.is_pure or model.jit_compile is True)
        return None if is_barred else assumptions

    def may_generate_code(self) -> bool:
        """Whether recordings of this model may run as machine code of their own."""
        model = self._trainer.model
        is_wanted = model.jit_compile is not False and not gpu.is_gpu(model.device)
        return is_wanted and compiler.HAS_COMPILER and model.torch_dtype is torch.float32

    @contextlib.contextmanager
    def being_recorded(self, training: bool) -> Iterator[None]:
        """Set the mode for a recording, and refuse one that changes what it reads."""
        model = self._trainer.model
        with threads.turn(model, alone=True):
            before = self.assumptions()
            variables = before.user_variables()
            try:
                with model.in_mode(training):
                    yield
            finally:
                model.clear_losses()
                if has_changed := self.assumptions().key != before.key:
                    variables.restore()  # The step is about to run again, eagerly.
        if has_changed:
            raise compiler.Unrecordable("the model changed something that it reads")

    def weights_to_train(self) -> list[Tensor]:
        """Return `trainable_weights`, quickly if nothing has changed since the last time."""
        return [weight for weight in self.assumptions().weights if weight.requires_grad]

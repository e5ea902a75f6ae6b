"""Stop on a loss or a weight that is not finite, and go back to finite weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kerasish.core import gpu
from kerasish.core.rollback import Rollback
from kerasish.core.torch_private import foreach_norm
from kerasish.data import Block
from kerasish.layers.base import id_checks
from kerasish.layers.base.torch_modules import all_modules
from kerasish.training.checks import DataChecks

if TYPE_CHECKING:
    from kerasish.training.trainer import Trainer


def guard_for(trainer: Trainer, checks: DataChecks, is_watched: bool = False) -> FiniteGuard:
    """Return the guard that suits the model's device. `is_watched` says that callbacks see each step."""
    on_gpu = gpu.is_gpu(trainer.model.device)
    return GpuGuard(trainer, checks, is_watched) if on_gpu else FiniteGuard(trainer, checks)


class Divergence(FloatingPointError):
    """Training made the loss or a weight NaN or infinite, and was rolled back to finite weights."""


class FiniteGuard:
    """Keeps a recent copy of the weights, to go back to if training diverges. That spares a check per step."""

    INTERVAL = 64

    def __init__(self, trainer: Trainer, checks: DataChecks) -> None:
        self._model, self._jit, self._checks = trainer.model, trainer.jit, checks
        self._weights: list[Tensor] = []
        self._save()

    def _save(self) -> None:
        assumptions, known = self._jit.assumptions(), set(map(id, self._weights))
        # A buffer may hold infinity on purpose, as an attention mask does.
        floats = (buffer for buffer in assumptions.buffers if buffer.is_floating_point())
        state = [buffer for buffer in floats if id(buffer) in known or _is_finite(buffer)]
        self._weights = [*(weight for weight in assumptions.weights if weight.requires_grad), *state]
        self._saved, self._age = Rollback(), 0  # The old copies go first.
        self._saved.keep_tensors(self._weights)

    def run(self, train: Callable[[Block], Tensor], block: Block) -> Tensor:
        """Train on a block, and return its losses for `after`."""
        return train(block)

    def after(self, losses: Tensor, steps: int) -> None:
        """Note some steps and their losses."""
        self._age += steps
        if not _is_finite(losses):
            self._roll_back("The loss")
        if self._age >= self.INTERVAL:
            self.check()
            self._save()

    def check(self) -> None:
        """Look at the weights themselves, which a last bad update can spoil while its loss is still finite."""
        for weight in self._weights:
            if not _is_finite(weight):
                self._roll_back(f"Weight '{getattr(weight, 'path', tuple(weight.shape))}'")

    def _restore(self) -> None:
        self._saved.restore()
        if self._model.optimizer is not None:
            self._model.optimizer.reset_non_finite_state()

    def _roll_back(self, what: str) -> None:
        self._restore()
        hint = "Lower the learning rate, scale the inputs and targets, or give the optimizer a `clipnorm`."
        cause = f"The data has {self._checks.suspect}." if self._checks.suspect else hint
        raise Divergence(
            f"{what} became NaN or infinite, so training stopped and the weights went back {self._age} "
            f"step{'s' * (self._age != 1)}, to finite values. {cause}"
        )


class GpuGuard(FiniteGuard):
    """Collects the evidence on the GPU, and waits for it once an `INTERVAL`, or before a callback could see it."""

    def __init__(self, trainer: Trainer, checks: DataChecks, is_watched: bool) -> None:
        super().__init__(trainer, checks)
        self._is_watched = is_watched
        self._zero_or_nan = torch.zeros((), device=self._model.device)
        for record in id_checks.faults_of(all_modules(self._model)).values():
            record.zero_()

    def run(self, train: Callable[[Block], Tensor], block: Block) -> Tensor:
        with id_checks.deferred(), gpu.repeatable_kernels():
            return train(block)

    def after(self, losses: Tensor, steps: int) -> None:
        self._age += steps
        self._zero_or_nan.add_((losses.detach() * 0).sum())
        if self._is_watched or self._age >= self.INTERVAL:
            self.check()
        if self._age >= self.INTERVAL:
            self._save()

    def check(self) -> None:
        faults = id_checks.faults_of(all_modules(self._model))
        weights = [weight.detach() for weight in self._weights]
        # Zero if all is well. A norm that merely overflows is cleared below.
        signs = [self._zero_or_nan, *(record.sum().float() for record in faults.values())]
        signs += [torch.stack(foreach_norm(weights, 1)).sum().float() * 0] if weights else []
        if torch.stack(signs).sum().item() == 0:
            return
        try:
            for layer, record in faults.items():
                id_checks.raise_noted(layer, record)
        except ValueError as error:
            self._restore()
            error.add_note(f"The weights went back {self._age} steps, to before it.")
            raise
        if self._zero_or_nan.item() != 0:
            self._roll_back("The loss")
        super().check()


def _is_finite(tensor: Tensor) -> bool:
    tensor = tensor.detach()
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())

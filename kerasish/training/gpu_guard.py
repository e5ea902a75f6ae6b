"""The stop on non-finite values for a GPU, where looking at each step's loss would leave it idle."""

from collections.abc import Callable

import torch
from torch import Tensor

from kerasish.core import gpu
from kerasish.core.torch_private import foreach_norm
from kerasish.data import Block
from kerasish.layers.base import id_checks
from kerasish.layers.base.weighted import all_modules
from kerasish.training.checks import FiniteGuard
from kerasish.training.steps import Steps


def guard_for(model: Steps, is_watched: bool = False) -> FiniteGuard:
    """Return the guard that suits the model's device. `is_watched` says that callbacks see each step."""
    return GpuGuard(model, is_watched) if gpu.is_gpu(model.device) else FiniteGuard(model)


class GpuGuard(FiniteGuard):
    """Collects the evidence on the GPU, and waits for it once an `INTERVAL`, or before a callback could see it."""

    def __init__(self, model: Steps, is_watched: bool) -> None:
        super().__init__(model)
        self._is_watched = is_watched
        self._zero_or_nan = torch.zeros((), device=model.device)
        for record in id_checks.faults_of(all_modules(model)).values():
            record.zero_()

    def run(self, train: Callable[[Block], Tensor], block: Block) -> Tensor:
        with id_checks.deferred(), gpu.repeatable_kernels():
            return train(block)

    def after(self, losses: Tensor, steps: int, suspect: str | None = None) -> None:
        self._age += steps
        self._zero_or_nan.add_((losses.detach() * 0).sum())
        if self._is_watched or self._age >= self.INTERVAL:
            self.check(suspect)
        if self._age >= self.INTERVAL:
            self._save()

    def check(self, suspect: str | None = None) -> None:
        faults = id_checks.faults_of(all_modules(self._model))
        weights = [weight.detach() for weight, _ in self._saved]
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
            self._roll_back("The loss", suspect)
        super().check(suspect)

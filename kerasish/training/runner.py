"""Train on blocks of batches: by the user's own step, from a recording, or eagerly."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kerasish.core import gpu
from kerasish.data import Block
from kerasish.layers.base.shape_inference import leaving_no_trace
from kerasish.optimizers import LossScaleOptimizer, recorded
from kerasish.training.guards import Divergence, FiniteGuard
from kerasish.training.jit.assumptions import Assumptions
from kerasish.training.jit.cache import ReplayedStep, kind_of
from kerasish.training.objective import block_of
from kerasish.training.user_code import overrides, own_copy, packed

if TYPE_CHECKING:
    from kerasish.training.trainer import Trainer


class _Plan(NamedTuple):
    """What holds until the user's code next runs. Without `assumptions`, steps are eager."""

    weights: list[Tensor]
    assumptions: Assumptions | None
    # For each kind of batch, its recorded step and the optimizer's update for it.
    steps: dict[Hashable, tuple[ReplayedStep, recorded.AfterStep]]


class StepRunner:
    """Trains for one call of `fit` or `train_on_batch`.

    Generated code rounds differently from torch's kernels. It serves the batches that are like the first, so
    that the choice depends on the data alone, and not on which recordings happen to be at hand.
    """

    def __init__(self, trainer: Trainer, first: Block) -> None:
        self._trainer, self._model, self._usual = trainer, trainer.model, kind_of(first)
        # The first other kind is likely to be each epoch's short last batch. Any more may never come again.
        self._likely = {self._usual}
        self._plan: _Plan | None = None
        # How many batches suit the next block, and what a user's `train_step` returned last.
        self.group_size = 1
        self.step_logs: dict[str, Any] | None = None

    def look_again(self) -> None:
        """Call this whenever the user's code has run, since it may have changed anything."""
        self._plan = None

    def train_guarded(self, block: Block, guard: FiniteGuard) -> None:
        """Train on a block, and go back to finite weights if that goes wrong."""
        try:
            guard.after(guard.run(self.train, block), block.batches)
        except Divergence:
            self.explain(block)  # Generated code answers a label out of range with NaN.
            raise

    def train(self, block: Block) -> Tensor:
        """Train on a block's batches, and return their losses."""
        trainer, model = self._trainer, self._model
        replayed, update = self._replayed(block)
        self.group_size = 1 if replayed is None else replayed.program.group_size
        if block.batches > self.group_size:
            batches = (block_of(block, step) for step in range(block.batches))
            return torch.cat([self.train(batch).flatten().clone() for batch in batches])
        if replayed is None:
            with model.in_mode(True):
                return self._train_in_python(block)
        try:
            measurement, y_pred = replayed.run(block, update)
        except (IndexError, RuntimeError):
            self.explain(block)
            raise
        trainer.step.count(block[:3], measurement, y_pred, block.batches)
        return measurement.total

    def _train_in_python(self, block: Block) -> Tensor:
        trainer, model = self._trainer, self._model
        if not overrides(model, "train_step"):
            return trainer.step.train_eagerly(own_copy(model, block[:3]))
        with torch.enable_grad():
            self.step_logs = logs = model.train_step(packed(block[:3]))
        if not isinstance(logs, dict):
            raise TypeError(f"`train_step` must return a dict of metrics, but returned {logs!r}.")
        return torch.as_tensor(logs.get("loss", 0.0)).detach()

    def _replayed(self, block: Block) -> tuple[ReplayedStep | None, Any]:
        trainer, jit = self._trainer, self._trainer.jit
        if self._plan is None:
            is_custom = overrides(self._model, "train_step", "compute_metrics")
            is_eager = is_custom or trainer.optimizer.needs_closure
            self._plan = _Plan(jit.weights_to_train(), None if is_eager else jit.recordable_assumptions(), {})
        weights, assumptions, steps = self._plan
        kind = kind_of(block)
        if assumptions is None:
            return None, None
        if kind not in steps:
            if len(self._likely) == 1:
                self._likely.add(kind)
            if (step := self._record(block, weights, assumptions)) is None:
                return None, None
            steps[kind] = step, trainer.optimizer.kerasish_prepare([*compress(weights, step.reached)])
        return steps[kind]

    def _record(self, block: Block, weights: list[Tensor], assumptions: Assumptions) -> ReplayedStep | None:
        trainer, model, kind = self._trainer, self._model, kind_of(block)
        compiled, optimizer = trainer.step, trainer.optimizer
        native = kind == self._usual and trainer.jit.may_generate_code()
        on_gpu = gpu.is_gpu(model.device)
        scaler = isinstance(optimizer, LossScaleOptimizer) and optimizer
        share = compiled.share and compiled.share.key
        variant = kind, native, share, scaler, on_gpu and gpu.kernel_settings()
        may_hold_update = (native or on_gpu) and compiled.share is None
        settings = recorded.settings_of(optimizer, weights) if may_hold_update else None
        # Settings that change within an epoch, as a cycled momentum does, may never come again.
        settings = settings if settings and compiled.recordings.is_first_of_epoch(settings) else None

        def record() -> ReplayedStep:
            update = None if settings is None else recorded.RecordedUpdate(optimizer, model.device)
            with trainer.jit.being_recorded(training=True):
                has_metrics = compiled.metrics is not None
                return ReplayedStep(compiled.differentiate, weights, block, has_metrics, native, update)

        return compiled.recordings.get(assumptions, (variant, settings), record, kind in self._likely)

    def explain(self, block: Block) -> None:
        """Run a block that failed eagerly, since only then does the layer or loss at fault explain itself."""
        if not overrides(self._model, "train_step"):
            with leaving_no_trace(self._model):
                for step in range(block.batches):
                    self._trainer.step.measure(*own_copy(self._model, block_of(block, step)[:3]))

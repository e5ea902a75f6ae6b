"""The epochs of one call of `Model.fit`, and their blocks of steps. `Trainer.fit` has opened the data."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from kerasish.callbacks import CallbackList, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.saving import fingerprint
from kerasish.training import metric_state
from kerasish.training.checks import DataChecks, on_device
from kerasish.training.feed import Feed
from kerasish.training.guards import guard_for
from kerasish.training.inference import Evaluation
from kerasish.training.loop import EpochLoop
from kerasish.training.resume import unwrapped
from kerasish.training.runner import StepRunner

if TYPE_CHECKING:
    from kerasish.training.trainer import Trainer


class Fit(EpochLoop):
    """Where no callback watches batches, many steps run between two looks at the metrics."""

    def __init__(
        self,
        trainer: Trainer,
        feed: Feed,
        checks: DataChecks,
        callbacks: CallbackList,
        runner: StepRunner,
        validation: Evaluation | None,
        validated: Container[int],
    ) -> None:
        super().__init__(trainer.model, trainer.run, callbacks)
        self.trainer, self.feed, self.checks, self.runner = trainer, feed, checks, runner
        self.validation, self.validated = validation, validated
        self.optimizer_state = unwrapped(self.model.optimizer)[0]

    def all_epochs(self, epochs: int, steps: int | None, verbose: int | str) -> None:
        model, run, source = self.model, self.run, self.feed.source
        run.begin(model, self.feed.position.epoch)
        run.position = self.feed.position
        run.data_setup = {
            "rows": source.rows if source.at_hand else None,
            "batch_size": source.batch_size,
            "steps_per_epoch": self.feed.steps,
            "shuffle": source.shuffle,
        }
        if any(getattr(callback, "save_best_only", False) for callback in self.callbacks):
            first = (self.validation or self).checks.first
            run.scored_on = fingerprint.of_blocks([(0, first)], is_ordered=True)
        with fingerprint.taken(model, self.callbacks, self.checks.source, self.checks.first):
            if self.optimizer_state is not None:
                self.optimizer_state.is_in_fit = True
            super().all_epochs(epochs, steps, verbose)

    def remaining_epochs(self, epochs: int) -> Iterator[int]:
        run = self.run
        self.feed.position = run.position  # A backup may have moved it.
        run.take_up_random_state(self.model.device)
        self.guard = guard_for(self.trainer, self.checks, self.callbacks.watches_batches("train"))
        while run.position.epoch < epochs and (run.position.step or not self.model.stop_training):
            yield run.position.epoch

    def train_epoch(self, epoch: int, bar: ProgressBar) -> Logs:
        model, position = self.model, self.feed.position
        first_step = position.step
        model.reset_metrics()
        if position.step == 0:
            self.callbacks.on_epoch_begin(epoch)
        else:
            metric_state.put_back(model.metrics, self.run.metric_values or {})
            bar.skip(position.step)
        is_watched, runner = self.callbacks.watches_batches("train"), self.runner
        steps_per_hook, since_hook = model.steps_per_execution, 0
        self.trainer.step.recordings.renew()
        runner.look_again()
        while not model.stop_training:
            until_hook = steps_per_hook - since_hook if is_watched else sys.maxsize
            if (block := self.feed.read(min(runner.group_size, until_hook))) is None:
                break
            self.checks.check_streamed(block, position.step - block.batches)
            if is_watched and since_hook == 0:
                self.callbacks.on_train_batch_begin(position.step - block.batches)
            if is_watched or not self.feed.source.at_hand:
                runner.look_again()
            runner.train_guarded(on_device(model, block), self.guard)
            since_hook += block.batches
            if is_watched and since_hook >= steps_per_hook:
                since_hook = 0
                self._end_batch()
            bar.advance(block.batches, self._logs)
        if is_watched and since_hook:
            self._end_batch()
        self.guard.check()
        return dict(self.run.batch_logs or {}) if 0 < first_step == position.step else self._logs()

    def _end_batch(self) -> None:
        logs = self._logs()
        self.run.batch_logs = dict(logs)
        self.callbacks.on_train_batch_end(self.feed.position.step - 1, logs)

    def _logs(self) -> Logs:
        return self.trainer.logs(self.runner.step_logs)

    def validate(self, epoch: int) -> Logs:
        validation = self.validation if epoch + 1 in self.validated else None
        return {} if validation is None else validation.run(self.callbacks, 0)

    def end_epoch(self) -> None:
        self.feed.end_epoch()

    def finish(self, has_diverged: bool) -> None:
        if self.model.optimizer is not None:
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)

    def leave(self) -> None:
        if self.optimizer_state is not None:
            self.optimizer_state.is_in_fit = False
        self.run.keep_random_state(self.model.device)
        self.run.metric_values = self.run.batch_logs = None
        self.model.clear_losses()

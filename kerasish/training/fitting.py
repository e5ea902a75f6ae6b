"""One call of `fit`."""

import contextlib
import sys
from collections.abc import Container, Iterator

from kerasish.callbacks import CallbackList, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.saving import fingerprint
from kerasish.training import metric_state
from kerasish.training.checks import DataChecks, Divergence, FiniteGuard, on_device
from kerasish.training.feed import Feed, RunState
from kerasish.training.gpu_guard import guard_for
from kerasish.training.inference import Evaluation, epoch_logs
from kerasish.training.resume import unwrapped
from kerasish.training.steps import Steps
from kerasish.training.trainer import Trainer


class Fitting:
    """Runs the epochs. Where no callback watches batches, many steps run between two looks at the metrics."""

    def __init__(
        self,
        model: Steps,
        run: RunState,
        feed: Feed,
        checks: DataChecks,
        callbacks: CallbackList,
        verbose: int | str,
        trainer: Trainer,
    ) -> None:
        self.model, self.run, self.feed, self.checks = model, run, feed, checks
        self.callbacks, self.verbose, self.trainer = callbacks, verbose, trainer

    def all_epochs(self, epochs: int, validation: Evaluation | None, validated: Container[int]) -> None:
        model, run = self.model, self.run
        run.begin(model, self.feed.position.epoch)
        run.position = self.feed.position
        source = self.feed.source
        run.data_setup = {
            "rows": source.rows if source.at_hand else None,
            "batch_size": source.batch_size,
            "steps_per_epoch": self.feed.steps,
            "shuffle": getattr(source, "_shuffle", None),
        }
        if any(getattr(callback, "save_best_only", False) for callback in self.callbacks):
            run.scored_on = fingerprint.of_blocks([(0, (validation or self).checks.first)], is_ordered=True)
        with fingerprint.taken(model, self.callbacks, self.checks._source, self.checks.first):
            self._epochs(epochs, validation, validated)

    def _epochs(self, epochs: int, validation: Evaluation | None, validated: Container[int]) -> None:
        model, run = self.model, self.run
        logs: Logs = {}
        run.callbacks, optimizer = self.callbacks, unwrapped(model.optimizer)[0]
        try:
            if optimizer is not None:
                optimizer._is_in_fit = True
            self.callbacks.on_train_begin()
            self.feed.position = run.position  # A backup may have moved it.
            run.take_up_random_state(model.device)
            guard = guard_for(model, self.callbacks.watches_batches("train"))
            with self._stopping_on_divergence():
                while run.position.epoch < epochs and (run.position.step or not model.stop_training):
                    epoch = run.position.epoch
                    with ProgressBar(self.verbose, self.feed.steps, f"Epoch {epoch + 1}/{epochs}") as bar:
                        logs = self._train_epoch(guard, bar)
                        if validation is not None and epoch + 1 in validated:
                            logs |= {
                                f"val_{name}": value
                                for name, value in validation.run(self.callbacks, 0).items()
                            }
                        bar.finish(logs)
                    self.feed.end_epoch()
                    self.callbacks.on_epoch_end(epoch, logs)
            if model.optimizer is not None:
                model.optimizer.finalize_variable_values(model.trainable_weights)
            self.callbacks.on_train_end(logs)
        finally:
            if optimizer is not None:
                optimizer._is_in_fit = False
            run.keep_random_state(model.device)
            run.callbacks = run.metric_values = run.batch_logs = None
            model.clear_losses()

    @contextlib.contextmanager
    def _stopping_on_divergence(self) -> Iterator[None]:
        try:
            yield
        except Divergence as error:
            handlers = [callback for callback in self.callbacks if callback.stops_on_non_finite_loss]
            if not handlers:
                raise
            self.model.stop_training = True
            for callback in handlers:
                callback.on_non_finite_loss(str(error))

    def _train_epoch(self, guard: FiniteGuard, bar: ProgressBar) -> Logs:
        model, position = self.model, self.feed.position
        first_step = position.step
        model.reset_metrics()
        if position.step == 0:
            self.callbacks.on_epoch_begin(position.epoch)
        else:
            metric_state.put_back(model.metrics, self.run.metric_values or {})
            bar.skip(position.step)
        is_watched, trainer, compiled = (
            self.callbacks.watches_batches("train"),
            self.trainer,
            model._required_compiled(),
        )
        steps_per_hook, since_hook = compiled.arguments["steps_per_execution"], 0
        compiled.steps.renew()
        trainer.look_again()
        while not model.stop_training:
            block = self.feed.read(
                min(trainer.group_size, steps_per_hook - since_hook if is_watched else sys.maxsize)
            )
            if block is None:
                break
            self.checks.check_streamed(block, position.step - block.batches)
            if is_watched and since_hook == 0:
                self.callbacks.on_train_batch_begin(position.step - block.batches)
            if is_watched or not self.feed.source.at_hand:
                trainer.look_again()
            trainer.train_guarded(on_device(model, block), guard, self.checks.suspect)
            since_hook += block.batches
            if is_watched and since_hook >= steps_per_hook:
                since_hook = 0
                self._end_batch()
            bar.advance(block.batches, self._logs)
        if is_watched and since_hook:
            self._end_batch()
        guard.check(self.checks.suspect)
        return dict(self.run.batch_logs or {}) if 0 < first_step == position.step else self._logs()

    def _end_batch(self) -> None:
        logs = self._logs()
        self.run.batch_logs = dict(logs)
        self.callbacks.on_train_batch_end(self.feed.position.step - 1, logs)

    def _logs(self) -> Logs:
        return epoch_logs(self.model, self.trainer.step_logs)

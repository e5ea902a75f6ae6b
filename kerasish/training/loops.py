"""`fit`, `evaluate`, `predict` and their forms for one batch: where arguments become batch sources."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from kerasish import processes
from kerasish.callbacks import CallbackList, History
from kerasish.callbacks.base import Callbacks, Logs
from kerasish.core import arguments, gpu, threads
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block, PyDataset, open_source, unpack_x_y_sample_weight
from kerasish.data.loaders import in_own_order
from kerasish.data.resident import kept_on
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.weighted import all_modules, is_stateful
from kerasish.training import dataset_checks, inference
from kerasish.training.checks import DataChecks, on_device
from kerasish.training.columns import known_columns, note_columns
from kerasish.training.distributed import parallel
from kerasish.training.feed import Feed, Position, RunState
from kerasish.training.fitting import Fitting
from kerasish.training.gpu_guard import guard_for
from kerasish.training.inference import Evaluation
from kerasish.training.steps import Steps
from kerasish.training.trainer import Trainer


class _Parts(NamedTuple):
    """What the loops are made of, for one process or for several."""

    training: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    inferring: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    feed: type[Feed] = Feed
    callbacks: type[CallbackList] = CallbackList
    trainer: Callable[[Steps, Block], Trainer] = Trainer
    evaluation: Callable[[Steps, Feed, str, bool], Evaluation] = Evaluation
    predict_all: Callable[..., Tree] = inference.predict_all


_PARTS = {
    False: _Parts(),
    True: _Parts(
        parallel.training_together,
        processes.busy,
        parallel.SharedFeed,
        parallel.SharedCallbacks,
        parallel.trainer_for,
        parallel.SharedEvaluation,
        parallel.predict_all,
    ),
}
_locks: weakref.WeakKeyDictionary[Steps, threads.Lock] = weakref.WeakKeyDictionary()


class Loops(Steps):
    """The part of a model that runs over data.

    `x` is an array, a tensor, a DataFrame or a sparse matrix (a list or dict of them for several inputs), or
    a source of batches: a PyDataset, a torch Dataset or DataLoader, or any iterable of `(x, y)`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.history: History | None = None
        self._run = RunState()

    def _counts(self) -> tuple[int | None, int | None]:
        """How many inputs and outputs the model has, if it knows."""
        return None, None

    def _open(self, x: Any, y: Tree = None, sample_weight: Tree = None, **options: Any) -> BatchSource:
        with threads.turn(self):
            for module in all_modules(self):
                if isinstance(module, Layer):
                    module.check_ready()
            if isinstance(x, PyDataset) and not options.get("shuffle") and is_stateful(self):
                x = x.in_order()
            (input_count, output_count), columns = self._counts(), known_columns(self)
        return open_source(
            x,
            y,
            sample_weight,
            float_dtype=self.torch_dtype,
            input_count=input_count,
            output_count=output_count,
            columns=columns,
            **options,
        )

    def _open_batch(self, x: Any, y: Tree = None, sample_weight: Tree = None, **options: Any) -> BatchSource:
        source = self._open(x, y, sample_weight, **options)
        if not source.at_hand:
            raise TypeError(f"One batch must be given as arrays or tensors, but got {type(x).__name__}.")
        source.batch_size = source.rows
        return source

    def fit(
        self,
        x: Any = None,
        y: Tree = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | None = None,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Tree = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> History:
        """Train until epoch `epochs`, and return the history of the loss and the metrics.

        Args:
            x: The inputs, or a source of batches.
            y: The targets, unless `x` yields them.
            batch_size: Rows a step: by default 32, or all of them for Newton and LevenbergMarquardt.
            epochs: The number of the last epoch.
            verbose: 0 is silent, 1 draws a bar where it can, and 2 prints a line an epoch.
            callbacks: A list of `Callback`s.
            validation_split: Validate on this share of the rows, taken from the end before any shuffling.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or a source of batches.
            shuffle: Whether each epoch takes the rows in a new order: by default yes, unless a layer is stateful.
                A generator or a loader keeps its own order.
            class_weight: What each class's loss is multiplied by.
            sample_weight: What each row's, or each time step's, loss is multiplied by.
            initial_epoch: How many epochs an earlier call has done. Above 0, a run that was loaded goes on.
            steps_per_epoch: End each epoch after so many steps. The next goes on from there.
            validation_steps: Validate on at most so many batches.
            validation_batch_size: Rows a validation step.
            validation_freq: Validate every so many epochs, or after the epochs in this collection.

        Raises:
            FloatingPointError: If the loss turns NaN or infinite. The weights are then finite again.
        """
        compiled = self._required_compiled("fit")
        epochs = arguments.integer("epochs", epochs, 0)
        initial_epoch = arguments.integer("initial_epoch", initial_epoch, 0)
        validated = _validated_epochs(validation_freq, epochs)
        shuffle = not is_stateful(self) if shuffle is None else bool(shuffle)
        with contextlib.ExitStack() as stack:
            parts = _PARTS[processes.are_in_step()]
            stack.enter_context(gpu.AdviceOnMemory("fit"))
            stack.enter_context(parts.training())
            stack.enter_context(threads.drawing())
            x = dataset_checks.training_data(self, x, class_weight is not None)
            source = self._open(
                x, y, sample_weight, batch_size=batch_size, shuffle=shuffle, class_weight=class_weight
            )
            stack.callback(source.close)
            held_out = None
            if validation_split:
                if validation_data is not None:
                    raise ValueError("Give either `validation_split` or `validation_data`, not both.")
                judges_classes = compiled.metrics is not None and compiled.metrics.has_accuracy
                has_classes = compiled.objective.classifies or judges_classes or class_weight is not None
                source, held_out = source.split(validation_split, has_classes)
            if batch_size is None and source.at_hand and getattr(self.optimizer, "takes_all_rows", False):
                source.batch_size = source.rows
            start = self._run.start_at(initial_epoch, source) if steps_per_epoch else Position(initial_epoch)
            feed = parts.feed(source, _steps("steps_per_epoch", steps_per_epoch), "steps_per_epoch", start)
            feed.require_epochs(epochs - initial_epoch)
            self._run.note_resets()
            checks = DataChecks(self, source, "train_step", "training data")
            note_columns(self, source.columns)
            dataset_checks.note_training_data(self, x)
            if validation_data is not None:
                validation_data = dataset_checks.test_data(self, validation_data, validates=True)
                held_out = self._open(*_validation_parts(validation_data), batch_size=validation_batch_size)
                stack.callback(held_out.close)
            history = History()
            hooks = parts.callbacks(
                [callbacks, history], self, verbose=verbose, epochs=epochs, steps=feed.steps
            )
            validation = None
            if held_out is not None:
                if held_out.batch_size is not None:
                    held_out.batch_size = validation_batch_size or batch_size or held_out.batch_size
                validation_feed = parts.feed(
                    held_out, _steps("validation_steps", validation_steps), "validation_steps"
                )
                validation_feed.require_epochs(sum(epoch > initial_epoch for epoch in validated))
                may_widen = not (validation_batch_size or validation_steps or hooks.watches_batches("test"))
                validation = parts.evaluation(self, validation_feed, "validation data", may_widen)
                validation_feed.source = kept_on(self.device, held_out)
            hooks.params.update(
                metrics=self._log_names(validation is not None), validation_freq=validation_freq
            )
            stack.enter_context(self._trainable_as_compiled("fit"))
            self.history, self.stop_training = history, False
            trainer = parts.trainer(self, source.peek())
            feed.source = kept_on(self.device, source)
            self._run.feed = feed
            stack.callback(setattr, self._run, "feed", None)
            fitting = Fitting(self, self._run, feed, checks, hooks, verbose, trainer)
            fitting.all_epochs(epochs, validation, validated)
        return history

    def _log_names(self, validates: bool) -> list[str] | None:
        metrics = self._required_compiled().metrics
        if self.overrides("train_step", "test_step", "compute_loss", "compute_metrics") or not (
            metrics is None or metrics.additive
        ):
            return None
        names = self.metrics_names
        return names + [f"val_{name}" for name in names if validates]

    def evaluate(
        self,
        x: Any = None,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Tree = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Any:
        """Return the loss, or a list of the loss and the metrics in the order of `metrics_names`.

        Without `batch_size`, batches are as large as is fastest where that cannot change the result, and
        otherwise have 32 rows. `steps` limits their number.
        """
        self._required_compiled("evaluate")
        parts = _PARTS[processes.are_in_step()]
        source = self._open(dataset_checks.test_data(self, x), y, sample_weight, batch_size=batch_size)
        with contextlib.closing(source), parts.inferring(), gpu.AdviceOnMemory("evaluate"):
            feed = parts.feed(source, _steps("steps", steps), "steps")
            hooks = parts.callbacks(callbacks, self, verbose=verbose, epochs=1, steps=feed.steps)
            may_widen = not (batch_size or steps or hooks.watches_batches("test"))
            with _lock_of(self), self._metrics_kept_for_fit():
                evaluation = parts.evaluation(self, feed, "data", may_widen)
                return _as_result(evaluation.run(hooks, verbose), return_dict)

    @contextlib.contextmanager
    def _metrics_kept_for_fit(self) -> Iterator[None]:
        """A callback that evaluates in mid-epoch must not spoil the epoch's running means."""
        metrics = self.metrics if self._run.callbacks is not None else []
        saved = [(variable, variable.detach().clone()) for metric in metrics for variable in metric.variables]
        compiled = self._compiled
        reported = None if compiled is None else compiled.reported
        try:
            yield
        finally:
            if metrics and compiled is not None:
                compiled.reported = reported
            for variable, value in saved:
                variable.data = value

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Tree:
        """Return the model's outputs as NumPy arrays. `batch_size` and `steps` work as in `evaluate`.

        A DataLoader or a flow that shuffles is read in the order of its data set.
        There are no metrics to print, so `verbose` decides only whether a long run draws a bar.
        """
        if callbacks is None and (outputs := inference.predict_like_last_row(self, x)) is not None:
            return outputs
        source = self._open(in_own_order(x), batch_size=batch_size)
        if source.at_hand and source.steps == 1 and callbacks is None:
            with gpu.AdviceOnMemory("predict"), threads.turn(self):
                return inference.predict_one(self, source)
        parts = _PARTS[processes.are_in_step()]
        with contextlib.closing(source), parts.inferring(), gpu.AdviceOnMemory("predict"):
            feed = parts.feed(source, _steps("steps", steps), "steps")
            hooks = parts.callbacks(callbacks, self, verbose=verbose, epochs=1, steps=feed.steps)
            may_widen = not (batch_size or steps or hooks.watches_batches("predict"))
            with _lock_of(self) if hooks.callbacks else contextlib.nullcontext():
                return parts.predict_all(self, feed, hooks, verbose, may_widen)

    def train_on_batch(
        self,
        x: Any,
        y: Tree = None,
        sample_weight: Tree = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Make one step on these rows, and return their loss and metrics as `evaluate` does."""
        self._required_compiled("train_on_batch")
        source = self._open_batch(x, y, sample_weight, class_weight=class_weight)
        self._run.note_resets()
        checks = DataChecks(self, source, "train_step", "batch", one_batch=True)
        note_columns(self, source.columns)
        with (
            threads.drawing(),
            self._trainable_as_compiled("train_on_batch"),
            self._metrics_kept_for_fit(),
            self._run.without_epochs(self),
        ):
            if processes.are_in_step():
                trainer, block = parallel.for_one_batch(self, source)
            else:
                trainer = Trainer(self, block := source.peek())
            guard = guard_for(self)
            self.reset_metrics()
            with gpu.AdviceOnMemory("train_on_batch"):
                trainer.train_guarded(on_device(self, block), guard, checks.suspect)
            guard.check(checks.suspect)
            return _as_result(inference.epoch_logs(self, trainer.step_logs), return_dict)

    def test_on_batch(
        self, x: Any, y: Tree = None, sample_weight: Tree = None, return_dict: bool = False
    ) -> Any:
        """Return the loss and metrics of these rows, taken as one batch."""
        self._required_compiled("test_on_batch")
        feed = Feed(self._open_batch(x, y, sample_weight), None, "steps")
        with _lock_of(self), self._metrics_kept_for_fit():
            return _as_result(
                Evaluation(self, feed, "batch", False, True).run(CallbackList(), 0), return_dict
            )

    def predict_on_batch(self, x: Any) -> Tree:
        """Return the outputs for these rows, taken as one batch."""
        source = self._open_batch(x)
        with threads.turn(self):
            return inference.predict_one(self, source)


def _lock_of(model: Loops) -> threads.Lock:
    """A model has one set of metrics and of flags to stop, so passes that use them wait for each other."""
    return _locks.setdefault(model, threads.Lock())


def _steps(name: str, value: float | None) -> int | None:
    is_whole_float = isinstance(value, float) and value.is_integer()  # What `np.ceil(rows / 32)` gives.
    return None if value is None else arguments.integer(name, int(value) if is_whole_float else value)


def _validated_epochs(frequency: int | Collection[int], epochs: int) -> Collection[int]:
    if isinstance(frequency, Collection):
        return {arguments.integer("validation_freq", epoch) for epoch in frequency}
    step = arguments.integer("validation_freq", frequency)
    return range(step, epochs + 1, step)


def _validation_parts(data: Any) -> tuple[Any, ...]:
    """A pair or triple of arrays is (x, y, sample_weight). A list of tuples is a list of batches."""
    is_batches = isinstance(data, list) and all(isinstance(member, tuple) for member in data)
    is_arrays = isinstance(data, (list, tuple)) and not is_batches
    return unpack_x_y_sample_weight(tuple(data)) if is_arrays else (data,)


def _as_result(logs: Logs, return_dict: bool) -> Any:
    if return_dict:
        return logs
    values = list(logs.values())
    return values[0] if len(values) == 1 else values

"""The trainer that every model owns. It does the work of `compile`, `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kerasish import optimizers, processes
from kerasish.callbacks import CallbackList, History
from kerasish.callbacks.base import Callbacks, Logs
from kerasish.core import arguments, gpu, threads
from kerasish.core.owned import attributes_of
from kerasish.core.registry import is_builtin
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block, PyDataset, open_source, unpack_x_y_sample_weight
from kerasish.data.loaders import in_own_order
from kerasish.data.resident import kept_on
from kerasish.layers.base.attributes import members_of
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.torch_modules import all_modules, is_stateful
from kerasish.layers.base.tracking import refresh_all, states_in
from kerasish.metrics import Metric
from kerasish.optimizers import Optimizer
from kerasish.training import dataset_checks, inference
from kerasish.training.checks import DataChecks, on_device
from kerasish.training.columns import known_columns, note_columns
from kerasish.training.distributed import loops
from kerasish.training.epochs import Fit
from kerasish.training.feed import Feed, Position, RunState
from kerasish.training.guards import guard_for
from kerasish.training.inference import Evaluation
from kerasish.training.jit.policy import Jit
from kerasish.training.objective import CompiledMetrics, unused
from kerasish.training.runner import StepRunner
from kerasish.training.step import Step
from kerasish.training.user_code import overrides

if TYPE_CHECKING:
    from kerasish.models.model import Model


class _Parts(NamedTuple):
    """What the loops are made of, for one process or for several."""

    training: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    inferring: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    feed: type[Feed] = Feed
    callbacks: type[CallbackList] = CallbackList
    runner: Callable[[Trainer, Block], StepRunner] = StepRunner
    evaluation: Callable[[Trainer, Feed, str, bool], Evaluation] = Evaluation
    predict_all: Callable[..., Tree] = inference.predict_all


_ALONE = _Parts()
_TOGETHER = _Parts(
    loops.training_together,
    processes.busy,
    loops.SharedFeed,
    loops.SharedCallbacks,
    loops.runner_for,
    loops.SharedEvaluation,
    loops.predict_all,
)


class Trainer:
    """All that a model keeps for training, and the place where a call's arguments become sources of batches."""

    def __init__(self, model: Model) -> None:
        self.model, self.run, self.jit = model, RunState(), Jit(self)
        self.compiled: Step | None = None
        # A model has one set of metrics and of flags to stop, so passes that use them wait for each other.
        self._one_pass = threads.Lock()

    def serving(self, model: Model) -> Trainer:
        """Return the trainer for a copy of the model. A shallow one needs its own."""
        if model is self.model:
            return self
        twin = Trainer(model)
        twin.run, twin.compiled = self.run, copy.copy(self.compiled)
        if twin.compiled is not None:
            twin.compiled.model = model
        return twin

    def compile(self, optimizer: Any, options: dict[str, Any]) -> None:
        """Make the step, from the arguments of `Model.compile`."""
        model, earlier = self.model, self.compiled
        options |= {name: checked_option(name, options[name]) for name in OPTIONS}
        if options["run_eagerly"] and options["jit_compile"] is True:
            raise ValueError("`run_eagerly=True` and `jit_compile=True` contradict each other. Drop one.")
        optimizer = None if optimizer is None else optimizers.get(optimizer)
        refresh_all(model)
        if optimizer is not None and options.get("auto_scale_loss", True):
            optimizer = _with_loss_scale(model, optimizer)
        self.compiled = Step(model, options)
        self.jit.look_again()
        model.optimizer = optimizer
        if options["loss"] is not None or (earlier and earlier.arguments["loss"] is not None):
            # Not through `setattr`: a torch loss must not become a child.
            vars(model)["loss"] = options["loss"]

    def require_compiled(self, method: str) -> Step:
        """Return the step, or refuse a call of `method` that comes before `compile`."""
        if self.compiled is None:
            raise ValueError(
                f"Model '{self.model.name}' must be compiled before `{method}`. Call, for example, "
                "`model.compile(optimizer='adam', loss='mse')` first."
            )
        return self.compiled

    @property
    def step(self) -> Step:
        return self.require_compiled("compute_loss")

    @property
    def optimizer(self) -> Optimizer:
        if self.model.optimizer is None:
            raise ValueError(
                f"Model '{self.model.name}' was compiled without an optimizer, so it cannot be trained."
            )
        return self.model.optimizer

    # Metrics

    def metrics(self) -> list[Metric]:
        step, found = self.compiled, list[Any]()
        if step is not None:
            found += [step.tracker, step.metrics, *(part for _, part in step.tracker.parts)]
        for module in all_modules(self.model):
            if not is_builtin(module):
                found += [member for value in attributes_of(module).values() for member in members_of(value)]
        return list(dict.fromkeys([member for member in found if isinstance(member, Metric)]))

    def metric_results(self) -> dict[str, Any]:
        metrics = self.model.metrics
        # The outputs' losses come straight after the total, as in `evaluate`'s list.
        metrics.sort(key=lambda metric: isinstance(metric, CompiledMetrics))
        results: dict[str, Any] = {}
        for metric in metrics:
            result = metric.result()
            # A tracker of the user's own that is called "loss" takes the place of ours.
            name = metric.name if metric.name == "loss" else unused(metric.name, results)
            results |= result if isinstance(result, dict) else {name: result}
        return results

    def or_reported(self, results: Logs) -> Logs:
        """As in Keras, what `compute_metrics` returned takes the metrics' place if it has other names."""
        reported = self.compiled and self.compiled.reported
        return reported if isinstance(reported, dict) and reported.keys() != results.keys() else results

    def logs(self, step_logs: dict[str, Any] | None) -> Logs:
        """Return the metrics' values. A user's step decides what is logged, and gives its last values."""
        return as_logs(self.or_reported(self.model.get_metrics_result()) if step_logs is None else step_logs)

    def _log_names(self, validates: bool) -> list[str] | None:
        is_custom = overrides(self.model, "train_step", "test_step", "compute_loss", "compute_metrics")
        if is_custom or not self.step.has_additive_metrics:
            return None
        names = self.model.metrics_names
        return names + [f"val_{name}" for name in names if validates]

    def metrics_kept_for_fit(self) -> Rollback:
        """A callback that evaluates in mid-epoch must not spoil the epoch's running means."""
        rollback = Rollback()
        if self.run.callbacks is not None and (metrics := self.model.metrics):
            rollback.keep_tensors(variable for metric in metrics for variable in metric.variables)
            if self.compiled is not None:
                rollback.add(setattr, self.compiled, "reported", self.compiled.reported)
        return rollback

    # Passes over data

    def open(self, x: Any, y: Tree = None, sample_weight: Tree = None, **options: Any) -> BatchSource:
        """Return a source of batches that suit the model."""
        model = self.model
        with threads.turn(model):
            for module in all_modules(model):
                if isinstance(module, Layer):
                    module.check_ready()
            if isinstance(x, PyDataset) and not options.get("shuffle") and is_stateful(model):
                x = x.in_order()
            options["input_count"], options["output_count"] = model.kerasish_topology.counts(model)
            options["columns"] = known_columns(model)
        return open_source(x, y, sample_weight, float_dtype=model.torch_dtype, **options)

    def open_batch(self, x: Any, y: Tree = None, sample_weight: Tree = None, **options: Any) -> BatchSource:
        source = self.open(x, y, sample_weight, **options)
        if not source.at_hand:
            raise TypeError(f"One batch must be given as arrays or tensors, but got {type(x).__name__}.")
        source.batch_size = source.rows
        return source

    @contextlib.contextmanager
    def _trainable_as_compiled(self) -> Iterator[None]:
        with self.step.freezing.as_compiled(self.model):
            if not self.jit.weights_to_train() and not overrides(self.model, "train_step"):
                raise ValueError(
                    f"Model '{self.model.name}' has no trainable weights. Set `trainable = True` on a layer that has "
                    "weights."
                )
            yield

    def fit(
        self,
        x: Any,
        y: Tree,
        batch_size: int | None,
        epochs: int,
        verbose: int | str,
        callbacks: Callbacks,
        validation_split: float,
        validation_data: Any,
        shuffle: bool | None,
        class_weight: Mapping[int, float] | None,
        sample_weight: Tree,
        initial_epoch: int,
        steps_per_epoch: int | None,
        validation_steps: int | None,
        validation_batch_size: int | None,
        validation_freq: int | Collection[int],
    ) -> History:
        """Open and check the data, and hand it to the epoch loop. `Model.fit` explains the arguments."""
        model, compiled = self.model, self.require_compiled("fit")
        epochs = arguments.integer("epochs", epochs, 0)
        initial_epoch = arguments.integer("initial_epoch", initial_epoch, 0)
        validated = _validated_epochs(validation_freq, epochs)
        shuffle = not is_stateful(model) if shuffle is None else bool(shuffle)
        with contextlib.ExitStack() as stack:
            parts = _TOGETHER if processes.are_in_step() else _ALONE
            stack.enter_context(gpu.AdviceOnMemory("fit"))
            stack.enter_context(parts.training())
            stack.enter_context(threads.drawing())
            x = dataset_checks.training_data(model, x, class_weight is not None)
            source = self.open(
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
            if batch_size is None and source.at_hand and getattr(model.optimizer, "takes_all_rows", False):
                source.batch_size = source.rows
            start = self.run.start_at(initial_epoch, source) if steps_per_epoch else Position(initial_epoch)
            feed = parts.feed(source, steps_per_epoch, "steps_per_epoch", start)
            feed.require_epochs(epochs - initial_epoch)
            self.run.note_resets()
            checks = DataChecks(self, source, "train_step", "training data")
            note_columns(model, source.columns)
            dataset_checks.note_training_data(model, x)
            if validation_data is not None:
                validation_data = dataset_checks.test_data(model, validation_data, validates=True)
                held_out = self.open(*_validation_parts(validation_data), batch_size=validation_batch_size)
                stack.callback(held_out.close)
            history, steps = History(), feed.steps
            hooks = parts.callbacks([callbacks, history], model, verbose=verbose, epochs=epochs, steps=steps)
            validation = None
            if held_out is not None:
                if held_out.batch_size is not None:
                    held_out.batch_size = validation_batch_size or batch_size or held_out.batch_size
                validation_feed = parts.feed(held_out, validation_steps, "validation_steps")
                validation_feed.require_epochs(sum(epoch > initial_epoch for epoch in validated))
                may_widen = not (validation_batch_size or validation_steps or hooks.watches_batches("test"))
                validation = parts.evaluation(self, validation_feed, "validation data", may_widen)
                validation_feed.source = kept_on(model.device, held_out)
            names = self._log_names(validates=validation is not None)
            hooks.params.update(metrics=names, validation_freq=validation_freq)
            stack.enter_context(self._trainable_as_compiled())
            model.history, model.stop_training = history, False
            runner = parts.runner(self, source.peek())
            feed.source = kept_on(model.device, source)
            self.run.feed = feed
            stack.callback(setattr, self.run, "feed", None)
            Fit(self, feed, checks, hooks, runner, validation, validated).all_epochs(
                epochs, feed.steps, verbose
            )
        return history

    def evaluate(
        self,
        x: Any,
        y: Tree,
        batch_size: int | None,
        verbose: int | str,
        sample_weight: Tree,
        steps: int | None,
        callbacks: Callbacks,
    ) -> Logs:
        self.require_compiled("evaluate")
        parts = _TOGETHER if processes.are_in_step() else _ALONE
        source = self.open(dataset_checks.test_data(self.model, x), y, sample_weight, batch_size=batch_size)
        with contextlib.closing(source), parts.inferring(), gpu.AdviceOnMemory("evaluate"):
            feed = parts.feed(source, steps)
            hooks = parts.callbacks(callbacks, self.model, verbose=verbose, epochs=1, steps=feed.steps)
            may_widen = not (batch_size or steps or hooks.watches_batches("test"))
            with self._one_pass, self.metrics_kept_for_fit():
                return parts.evaluation(self, feed, "data", may_widen).run(hooks, verbose)

    def predict(
        self, x: Any, batch_size: int | None, verbose: int | str, steps: int | None, callbacks: Callbacks
    ) -> Tree:
        if callbacks is None and (outputs := inference.predict_like_last_row(self, x)) is not None:
            return outputs
        source = self.open(in_own_order(x), batch_size=batch_size)
        if source.at_hand and source.steps == 1 and callbacks is None:
            with gpu.AdviceOnMemory("predict"), threads.turn(self.model):
                return inference.predict_one(self, source)
        parts = _TOGETHER if processes.are_in_step() else _ALONE
        with contextlib.closing(source), parts.inferring(), gpu.AdviceOnMemory("predict"):
            feed = parts.feed(source, steps)
            hooks = parts.callbacks(callbacks, self.model, verbose=verbose, epochs=1, steps=feed.steps)
            may_widen = not (batch_size or steps or hooks.watches_batches("predict"))
            with self._one_pass if hooks.callbacks else contextlib.nullcontext():
                return parts.predict_all(self, feed, hooks, verbose, may_widen)

    def train_on_batch(
        self, x: Any, y: Tree, sample_weight: Tree, class_weight: Mapping[int, float] | None
    ) -> Logs:
        self.require_compiled("train_on_batch")
        source = self.open_batch(x, y, sample_weight, class_weight=class_weight)
        self.run.note_resets()
        checks = DataChecks(self, source, "train_step", "batch", one_batch=True)
        note_columns(self.model, source.columns)
        with (
            threads.drawing(),
            self._trainable_as_compiled(),
            self.metrics_kept_for_fit(),
            self.run.without_epochs(self.model),
        ):
            if processes.are_in_step():
                runner, block = loops.for_one_batch(self, source)
            else:
                runner = StepRunner(self, block := source.peek())
            guard = guard_for(self, checks)
            self.model.reset_metrics()
            with gpu.AdviceOnMemory("train_on_batch"):
                runner.train_guarded(on_device(self.model, block), guard)
            guard.check()
            return self.logs(runner.step_logs)

    def test_on_batch(self, x: Any, y: Tree, sample_weight: Tree) -> Logs:
        self.require_compiled("test_on_batch")
        feed = Feed(self.open_batch(x, y, sample_weight))
        with self._one_pass, self.metrics_kept_for_fit():
            return Evaluation(self, feed, "batch", may_widen=False, one_batch=True).run(CallbackList(), 0)

    def predict_on_batch(self, x: Any) -> Tree:
        source = self.open_batch(x)
        with threads.turn(self.model):
            return inference.predict_one(self, source)


# The arguments of `compile` that may be changed afterwards, with their defaults.
OPTIONS = {"run_eagerly": False, "jit_compile": "auto", "steps_per_execution": 1}


def checked_option(name: str, value: object) -> Any:
    """Return the value for one of `OPTIONS`, or refuse it."""
    if name == "jit_compile":
        return arguments.one_of(name, value, ("auto", True, False))
    return bool(value) if name == "run_eagerly" else arguments.integer(name, value)


def _with_loss_scale(model: Model, optimizer: Optimizer) -> Optimizer:
    is_float16 = any(state.half_dtype is torch.float16 for state in states_in(model))
    if not is_float16 or optimizer.needs_closure or isinstance(optimizer, optimizers.LossScaleOptimizer):
        return optimizer
    return optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")


def as_logs(values: dict[str, Any]) -> Logs:
    """Turn tensors into floats, or into arrays if they hold several numbers. Nested dicts are merged."""
    logs: Logs = {}
    for name, value in values.items():
        if isinstance(value, dict):
            logs |= as_logs(value)
        elif isinstance(value, Tensor):
            logs[name] = float(value.item()) if value.ndim == 0 else to_numpy(value).copy()
        else:
            logs[name] = value
    return logs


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

"""`compile`, and what a model does with one batch."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import arguments, devices, optimizers, processes, replay, tags, tree
from kerasish.callbacks.base import Logs
from kerasish.data import pack_x_y_sample_weight, unpack_x_y_sample_weight
from kerasish.layers import attributes, foreign
from kerasish.layers.calling import Signature
from kerasish.layers.layer import Layer
from kerasish.layers.weighted import all_modules, with_flags
from kerasish.metrics import Metric
from kerasish.optimizers import Optimizer
from kerasish.optimizers.group import in_layout_of
from kerasish.registry import is_builtin
from kerasish.tensors import to_numpy
from kerasish.training.assumptions import Assumptions
from kerasish.training.objective import CompiledMetrics, LossTracker, Measurement, Objective
from kerasish.training.replayed import Recordings, ReplayedStep, StepCache
from kerasish.training.surface import BatchSurface
from kerasish.tree import Tree


@dataclasses.dataclass
class Compiled:
    """What `compile` was given, and what has been made of it."""

    arguments: dict[str, Any]
    objective: Objective
    metrics: CompiledMetrics | None
    # Each module's `trainable` at the time, and whether the model goes on training that way although frozen.
    trainable: dict[nn.Module, bool]
    trains_as_compiled: bool = False
    # The weights, and the whole models inside this one, that were frozen at the time.
    frozen: set[Tensor] = dataclasses.field(default_factory=set)
    frozen_models: list["Steps"] = dataclasses.field(default_factory=list)
    # Whether the model has trained in a call of its own since it was last compiled into another.
    has_trained: bool = False
    tracker: LossTracker = dataclasses.field(default_factory=LossTracker)
    steps: StepCache[ReplayedStep] = dataclasses.field(default_factory=StepCache)
    # The outputs' shapes for each kind of batch that has passed the checks.
    checked: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # A `sharing.Share`, while several processes are splitting a batch.
    share: Any = None


def _checked_option(name: str, value: Any) -> Any:
    if name == "jit_compile":
        return arguments.one_of(name, value, ("auto", True, False))
    return bool(value) if name == "run_eagerly" else arguments.integer(name, value)


def _compile_option(name: str, default: Any) -> Any:
    """An argument of `compile` as a property, which may be changed afterwards."""

    def get(model: "Steps") -> Any:
        return default if model._compiled is None else model._compiled.arguments[name]

    def change(model: "Steps", value: Any) -> None:
        model._required_compiled(f"{name} = {value!r}").arguments[name] = _checked_option(name, value)

    return property(get, change, doc=f"What `compile` was given as `{name}`.")


class Steps(Layer):
    """The part of a model that turns a batch into a loss, gradients and metrics."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.optimizer: Optimizer | None = None
        self.loss: Tree = None
        self.stop_training = False
        self.recordings = Recordings()
        self._compiled: Compiled | None = None

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Tree = None,
        loss_weights: Tree = None,
        metrics: Tree = None,
        weighted_metrics: Tree = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Choose how to train. This is Keras's `compile`; `torch.compile(model)` works too.

        Args:
            optimizer: A name, one of `kerasish.optimizers`, or any `torch.optim.Optimizer`.
            loss: A name, a `Loss` or a function `(y_true, y_pred)`; a list or dict for several outputs.
            loss_weights: What each output's loss is multiplied by.
            metrics: What to report. Sample weights do not apply to these.
            weighted_metrics: What to report with sample weights applied.
            run_eagerly: Run every step as ordinary Python, without recording it.
            steps_per_execution: Call the batch hooks of callbacks once in so many steps.
            jit_compile: By default a recorded step runs as generated code. False keeps torch's kernels. True
                records your own layers and losses too, whose Python then runs only once. On CUDA a step is
                recorded only with True, as a CUDA graph.
            auto_scale_loss: Wrap the optimizer in a `LossScaleOptimizer` if any layer is "mixed_float16".
        """
        given = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
            "run_eagerly": _checked_option("run_eagerly", run_eagerly),
            "steps_per_execution": _checked_option("steps_per_execution", steps_per_execution),
            "jit_compile": _checked_option("jit_compile", jit_compile),
        }
        if run_eagerly and jit_compile is True:
            raise ValueError("`run_eagerly=True` and `jit_compile=True` contradict each other. Drop one.")
        objective = Objective(loss, loss_weights)
        has_metrics = any(metric is not None for metric in tree.flatten((metrics, weighted_metrics)))
        compiled_metrics = (
            CompiledMetrics(metrics, weighted_metrics, objective, self.output_names) if has_metrics else None
        )
        self.optimizer = None if optimizer is None else optimizers.get(optimizer)
        given |= {} if auto_scale_loss else {"auto_scale_loss": False}
        if loss is not None or (self._compiled and self._compiled.arguments["loss"] is not None):
            vars(self)["loss"] = loss  # Not through `setattr`: a torch loss must not become a child.
        self._refresh_all()
        modules = all_modules(self)
        if auto_scale_loss and any(vars(module).get("_narrow") is torch.float16 for module in modules):
            self.optimizer = _with_loss_scale(self.optimizer)
        flags = {module: bool(getattr(module, "trainable", True)) for module in modules}
        self._compiled = Compiled(given, objective, compiled_metrics, flags)
        self._compiled.frozen = {weight for weight in self.parameters() if not weight.requires_grad}
        for inner in modules[1:]:
            if isinstance(inner, Steps) and _is_frozen(inner) and (inner.built or not inner.trainable):
                self._compiled.frozen_models.append(inner)
                if inner._compiled is not None:
                    inner._compiled.trains_as_compiled, inner._compiled.has_trained = True, False

    run_eagerly = _compile_option("run_eagerly", False)
    jit_compile = _compile_option("jit_compile", "auto")
    steps_per_execution = _compile_option("steps_per_execution", 1)

    @property
    def compiled(self) -> bool:
        """Whether `compile` has been called."""
        return self._compiled is not None

    def _required_compiled(self, method: str = "compute_loss") -> Compiled:
        if self._compiled is None:
            raise ValueError(
                f"Model '{self.name}' must be compiled before `{method}`. Call, for example, "
                "`model.compile(optimizer='adam', loss='mse')` first."
            )
        return self._compiled

    @attributes.replaceable
    def output_names(self) -> list[str] | None:
        """The names of the layers that make the outputs, if the model knows them."""
        return None

    def _may_hold_layers(self, attribute: str) -> bool:
        return attribute != "loss" and super()._may_hold_layers(attribute)

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass, or an assignment, has replaced any of these methods."""
        is_assigned = not vars(self).keys().isdisjoint(methods)
        return is_assigned or not (
            self._is_builtin or all(is_builtin(getattr(type(self), name)) for name in methods)
        )

    def computes_with_user_code(self) -> bool:
        """Whether the model's own forward pass, apart from its layers', is not ours."""
        return self.overrides("forward", "__call__", "compute_mask", "compute_loss")

    def own_copy(self, data: Tree) -> Tree:
        """Copy a batch if any code could change it in place, since it may be a view of the user's array."""
        if all(getattr(module, "leaves_inputs_alone", False) for module in all_modules(self)):
            return data
        return tree.map_structure(_cloned, data)

    def assumptions(self) -> Assumptions:
        """Return what a recording of the model and its losses would take for granted."""
        known = self.recordings.assumptions
        if known is None or not known.still_hold():
            losses = [] if self._compiled is None else tree.flatten(self._compiled.objective.losses)
            known = self.recordings.assumptions = Assumptions(self, losses)
        return known

    @contextlib.contextmanager
    def being_recorded(self, training: bool) -> Iterator[None]:
        """Set the mode for a recording, and refuse one that changes what it reads."""
        before = self.assumptions()
        try:
            with self.in_mode(training):
                yield
        finally:
            self.clear_losses()
            if has_changed := self.assumptions().key != before.key:
                before.restore_containers()
        if has_changed:
            raise replay.Unrecordable("the model changed something that it reads")

    def weights_to_train(self) -> list[Tensor]:
        """Return `trainable_weights`, quickly if nothing has changed since the last time."""
        return [weight for weight in self.assumptions().weights if weight.requires_grad]

    def may_read_nan(self) -> bool:
        """Whether NaN in the data could be meant: user code, Masking or `ops.isnan` may look for it."""
        graphs = (getattr(module, "_graph", None) for module in all_modules(self) if is_builtin(module))
        steps = {node.name for graph in graphs if graph is not None for node in graph.nodes}
        if not steps.isdisjoint(("isnan", "isinf", "isfinite", "nan_to_num")):
            return True
        masks = (getattr(module, "mask_value", 0) for module in all_modules(self))
        return self.assumptions().has_user_code or any(value != value for value in masks)

    @property
    def has_fixed_inputs(self) -> bool:
        """Whether the model has declared every size of its inputs, apart from the batch's."""
        return False

    @property
    def metrics(self) -> list[Metric]:
        """The loss tracker, the compiled metrics as one, and every metric that is an attribute of a layer."""
        found: list[Any] = []
        if self._compiled is not None:
            tracker = self._compiled.tracker
            found += [tracker, self._compiled.metrics, *(part for _, part in tracker.parts)]
        for module in all_modules(self):
            if not is_builtin(module):
                values = (value for name, value in vars(module).items() if name != "_given")
                found += [
                    m for value in values for m in attributes.members_of(value) if isinstance(m, Metric)
                ]
        return list(dict.fromkeys(metric for metric in found if metric is not None))

    @property
    def metrics_names(self) -> list[str]:
        """The names of the values that `evaluate` returns. Compiled metrics have theirs after the first batch."""
        return list(self.get_metrics_result())

    def reset_metrics(self) -> None:
        """Start every metric afresh."""
        for metric in self.metrics:
            metric.reset_state()

    def get_metrics_result(self) -> Logs:
        """Return each metric's present value."""
        return as_logs(self._metric_results())

    def _metric_results(self) -> dict[str, Any]:
        metrics = self.metrics
        # The outputs' losses come straight after the total, as in `evaluate`'s list.
        metrics.sort(key=lambda metric: isinstance(metric, CompiledMetrics))
        results: dict[str, Any] = {}
        for metric in metrics:
            result = metric.result()
            results |= result if isinstance(result, dict) else {metric.name: result}
        return results

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        """Return the loss of a batch: the compiled losses plus `losses`. Override it to train on another."""
        y, y_pred, sample_weight = tree.map_structure(self._as_extra, (y, y_pred, sample_weight))
        if self.overrides("train_step", "test_step", "compute_loss") and devices.is_card(self.device):
            self._matched_objective(y_pred).check_labels(y, y_pred)  # No one has, and a card would assert.
        measurement = self._compiled_loss(y, y_pred, sample_weight)
        tracker = self._required_compiled().tracker
        if tracker.parts:
            tracker.add_parts(measurement, len(tree.flatten(y_pred)[0]))
        return measurement.total

    def compute_metrics(self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None) -> dict[str, Any]:
        """Update the compiled metrics with a batch, and return every metric's value."""
        metrics = self._required_compiled("compute_metrics").metrics
        if metrics is not None:
            metrics.update_state(y, y_pred, sample_weight)
        return self._metric_results()

    def _matched_objective(self, y_pred: Tree) -> Objective:
        compiled = self._required_compiled()
        objective = compiled.objective
        if objective.outputs is None or (len(objective.terms) > 1 and not compiled.tracker.parts):
            objective.match(y_pred, self.output_names)
            compiled.tracker.track(objective.terms)
        return objective

    def _compiled_loss(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> Measurement:
        return self._matched_objective(y_pred).measure(y, y_pred, sample_weight, self.losses)

    def _measure(self, x: Tree, y: Tree, sample_weight: Tree) -> tuple[Measurement, Tree]:
        if self._compiled is not None and self._compiled.share is not None:
            return self._compiled.share.measure(x, y, sample_weight)
        y_pred = self(x)
        return self._loss_of(x, y, sample_weight, y_pred), y_pred

    def _loss_of(self, x: Tree, y: Tree, sample_weight: Tree, y_pred: Tree) -> Measurement:
        if not self.overrides("compute_loss"):
            return self._compiled_loss(y, y_pred, sample_weight)
        takes_mode = "training" in Signature.of(type(self).compute_loss).names
        mode = {"training": self.training} if takes_mode else {}
        total = self.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **mode)
        return Measurement(total.sum() if total.ndim else total, [], [])

    def _differentiate(
        self, weights: list[Tensor], x: Tree, y: Tree, sample_weight: Tree
    ) -> tuple[list[Tensor | None], Measurement, Tree]:
        with torch.enable_grad():
            measurement, y_pred = self._measure(x, y, sample_weight)
            loss = self._required_optimizer().scale_loss(measurement.total)
        gradients: Any = ()
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss of model '{self.name}' does not depend on any trainable weight. Look for a step "
                "without a gradient, such as rounding, `argmax`, NumPy code or `detach`."
            )
        pairs = zip(gradients, weights, strict=True)
        return [None if g is None else in_layout_of(g.to_dense(), w) for g, w in pairs], measurement, y_pred

    def _count(self, batch: Tree, measurement: Measurement, y_pred: Tree, steps: int = 1) -> None:
        """Add one batch, or several that have been concatenated, to the loss tracker and the metrics."""
        compiled, (x, y, sample_weight) = self._required_compiled(), batch
        with torch.no_grad():
            compiled.tracker.add(measurement, rows := len(tree.flatten(x)[0]) // steps)
            if compiled.share is not None:
                y, sample_weight = compiled.share.targets((y, sample_weight), rows, steps)
            if self.overrides("compute_metrics"):
                self.compute_metrics(x, y, y_pred, sample_weight)
            elif compiled.metrics is not None:
                compiled.metrics.update_state(
                    y, tree.map_structure(tags.detached, y_pred), sample_weight, steps
                )

    def train_step(self, data: Tree) -> dict[str, Any]:
        """Train on one batch, and return the metrics. Override it for a training rule of your own."""
        self._train_eagerly(unpack_x_y_sample_weight(data))
        return self._metric_results()

    def test_step(self, data: Tree) -> dict[str, Any]:
        """Evaluate one batch, and return the metrics."""
        batch = unpack_x_y_sample_weight(data)
        self._count(batch, *self._measure(*batch))
        return self._metric_results()

    def predict_step(self, data: Tree) -> Tree:
        """Return the predictions for one batch."""
        return self(unpack_x_y_sample_weight(data)[0])

    def _required_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError(
                f"Model '{self.name}' was compiled without an optimizer, so it cannot be trained."
            )
        return self.optimizer

    def _train_eagerly(self, batch: Tree) -> Tensor:
        optimizer, weights = self._required_optimizer(), self.trainable_weights
        if optimizer.needs_closure:
            objective = None if self.overrides("compute_loss") else self._required_compiled().objective
            surface = BatchSurface(
                self, weights, batch, lambda: self._measure(*self.own_copy(batch)), objective
            )
            loss = optimizer.minimize_closure(surface, weights)
            self._count(batch, *surface.finish())
            return loss
        gradients, measurement, y_pred = self._differentiate(weights, *batch)
        if (share := self._required_compiled().share) is not None:
            gradients = share.averaged(weights, gradients)
        loss = optimizer.minimize_closure(lambda: (measurement.total.detach(), gradients), weights)
        self._count(batch, measurement, y_pred)
        return loss

    def recordable_assumptions(self) -> Assumptions | None:
        """Return what a recording would take for granted, or None if the model has to run eagerly."""
        if devices.is_card(self.device):  # CUDA graphs are opt-in, and serve one process.
            is_possible = self.jit_compile is True and processes.count() == 1
        else:
            is_possible = self.device.type == "cpu"
        if self.run_eagerly or not is_possible:
            return None
        assumptions = self.assumptions()
        is_barred = assumptions.has_hooks or not (assumptions.is_pure or self.jit_compile is True)
        return None if is_barred else assumptions

    def may_generate_code(self) -> bool:
        """Whether recordings of this model may run as machine code of their own."""
        is_wanted = self.jit_compile is not False and not devices.is_card(self.device)
        return is_wanted and replay.HAS_COMPILER and self.torch_dtype is torch.float32

    @contextlib.contextmanager
    def _trainable_as_compiled(self, method: str) -> Iterator[None]:
        """Refuse to train nothing, except that a GAN's frozen discriminator trains in its own calls."""
        compiled = self._required_compiled(method)
        thaws = compiled.trains_as_compiled and _is_frozen(self)
        with with_flags(compiled.trainable, compiled.frozen) if thaws else contextlib.nullcontext():
            if not self.weights_to_train() and not self.overrides("train_step"):
                raise ValueError(
                    f"Model '{self.name}' has no trainable weights. Set `trainable = True` on a layer that has weights."
                )
            self._warn_of_thawed_rivals(compiled)
            compiled.has_trained = True
            yield

    def _warn_of_thawed_rivals(self, compiled: Compiled) -> None:
        for inner in compiled.frozen_models:
            if inner._compiled and inner._compiled.has_trained and not _is_frozen(inner):
                compiled.frozen_models = [other for other in compiled.frozen_models if other is not inner]
                warnings.warn(
                    f"Model '{inner.name}' was frozen when '{self.name}' was compiled, but is trainable now, so "
                    "this call trains it too. If it is a GAN's discriminator, leave its `trainable` False: it "
                    "still trains in its own calls.",
                    stacklevel=5,
                )


def _with_loss_scale(optimizer: Optimizer | None) -> Optimizer | None:
    if optimizer is None or optimizer.needs_closure or isinstance(optimizer, optimizers.LossScaleOptimizer):
        return optimizer
    return optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")


def _is_frozen(model: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in foreign.all_weights(model))


def packed(batch: Tree) -> Tree:
    """Return a batch as a user's step expects it. Each gets its own tensors, which it may keep or change."""
    return pack_x_y_sample_weight(*tree.map_structure(_cloned, batch))


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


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

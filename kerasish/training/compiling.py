"""`compile`: the optimizer, the losses and the metrics that a model trains with."""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import optimizers
from kerasish.callbacks.base import Logs
from kerasish.core import arguments, threads, tree
from kerasish.core.registry import is_builtin
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.layers.base import attributes, torch_modules
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.weighted import all_modules, with_flags
from kerasish.metrics import Metric
from kerasish.optimizers import Optimizer
from kerasish.training.jit.cache import ReplayedStep, StepCache
from kerasish.training.objective import CompiledMetrics, LossTracker, Objective, unused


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
    frozen_models: list["Compilable"] = dataclasses.field(default_factory=list)
    # Whether the model has been compiled, or trained while thawed, since it was frozen for another's `compile`.
    is_thawed_for_itself: bool = True
    # The members of `frozen_models` that were still frozen in one of this model's steps.
    seen_frozen: set[nn.Module] = dataclasses.field(default_factory=set)
    tracker: LossTracker = dataclasses.field(default_factory=LossTracker)
    steps: StepCache[ReplayedStep] = dataclasses.field(default_factory=StepCache)
    # The outputs' shapes for each kind of batch that has passed the checks.
    checked: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # What a user's `compute_metrics` returned last.
    reported: dict[str, Any] | None = None
    # A `sharing.Share`, while several processes are splitting a batch.
    share: Any = None


# Models may share layers without holding each other, as the two stacks of a GAN do.
_compiled_models: "weakref.WeakSet[Compilable]" = weakref.WeakSet()
_listing = threads.Lock()


def _all_compiled() -> list["Compilable"]:
    with _listing:
        return list(_compiled_models)


def _checked_option(name: str, value: object) -> Any:
    if name == "jit_compile":
        return arguments.one_of(name, value, ("auto", True, False))
    return bool(value) if name == "run_eagerly" else arguments.integer(name, value)


def _compile_option(name: str, default: object) -> Any:
    """An argument of `compile` as a property, which may be changed afterwards."""

    def get(model: "Compilable") -> Any:
        return default if model._compiled is None else model._compiled.arguments[name]

    def change(model: "Compilable", value: object) -> None:
        model._required_compiled(f"{name} = {value!r}").arguments[name] = _checked_option(name, value)

    return property(get, change, doc=f"What `compile` was given as `{name}`.")


class Compilable(Layer):
    """The part of a model that holds what `compile` chose."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.optimizer: Optimizer | None = None
        self.loss: Tree = None
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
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
            steps_per_execution: Call callbacks' training batch hooks once in so many steps.
            jit_compile: By default a recorded step runs as generated code. False keeps torch's kernels. True
                records your own layers and losses too, whose Python then runs only once. On CUDA a
                recorded step is a CUDA graph.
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
        self._compiled.frozen_models = [
            inner
            for inner in modules[1:]
            if isinstance(inner, Compilable) and _is_frozen(inner) and (inner.built or not inner.trainable)
        ]
        self._tell_sharing_models(self._compiled)
        with _listing:
            _compiled_models.add(self)

    def _tell_sharing_models(self, compiled: Compiled) -> None:
        """Weights that were frozen for this `compile` still train in the models that were compiled to train them."""
        for inner in compiled.frozen_models:
            if inner._compiled is not None:
                inner._compiled.trains_as_compiled, inner._compiled.is_thawed_for_itself = True, False
        for other in _all_compiled() if compiled.frozen else ():
            if other is not self and (theirs := other._compiled) is not None:
                weights = _trained_by(theirs)
                if weights and compiled.frozen.issuperset(weights):
                    theirs.trains_as_compiled, theirs.is_thawed_for_itself = True, False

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

    def _required_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError(
                f"Model '{self.name}' was compiled without an optimizer, so it cannot be trained."
            )
        return self.optimizer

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

    @property
    def metrics(self) -> list[Metric]:
        """The loss tracker, the compiled metrics as one, and every metric that is an attribute of a layer."""
        found: list[Metric | None] = []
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
        return list(self._or_reported(self.get_metrics_result()))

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
            # A tracker of the user's own that is called "loss" takes the place of ours.
            name = metric.name if metric.name == "loss" else unused(metric.name, results)
            results |= result if isinstance(result, dict) else {name: result}
        return results

    def _or_reported(self, results: Logs) -> Logs:
        """As in Keras, what `compute_metrics` returned takes the metrics' place if it has other names."""
        reported = self._compiled and self._compiled.reported
        return reported if isinstance(reported, dict) and reported.keys() != results.keys() else results

    def weights_to_train(self) -> list[Tensor]:
        """Return `trainable_weights`."""
        return self.trainable_weights

    @contextlib.contextmanager
    def _trainable_as_compiled(self, method: str) -> Iterator[None]:
        """Refuse to train nothing, and let each model of a GAN train what it was compiled to train."""
        compiled = self._required_compiled(method)
        flags = {module: False for rival in self._rivals(compiled) for module in all_modules(rival)}
        if compiled.trains_as_compiled:
            if any(weight.requires_grad for weight in _trained_by(compiled)):
                compiled.is_thawed_for_itself = True
            else:
                flags = compiled.trainable
        with with_flags(flags, compiled.frozen) if flags else contextlib.nullcontext():
            if not self.weights_to_train() and not self.overrides("train_step"):
                raise ValueError(
                    f"Model '{self.name}' has no trainable weights. Set `trainable = True` on a layer that has weights."
                )
            yield

    def _rivals(self, compiled: Compiled) -> Iterator["Compilable"]:
        """The models that were frozen for this one's `compile`, and thawed only to train in their own calls."""
        for inner in compiled.frozen_models:
            if _is_frozen(inner):
                compiled.seen_frozen.add(inner)
            elif trainers := _trainers_of(inner, self):
                is_claimed = any(trainer.is_thawed_for_itself for trainer in trainers)
                has_trained = self.overrides("train_step") or int(self._required_optimizer().iterations)
                if is_claimed and inner not in compiled.seen_frozen:
                    yield inner
                elif is_claimed or not has_trained:
                    raise ValueError(
                        f"Model '{inner.name}' has its own optimizer, was frozen when '{self.name}' was compiled, "
                        f"and has been thawed since. To train it as a part of '{self.name}', compile that again. If "
                        "it is a GAN's discriminator, leave its `trainable` False: it still trains in its own calls."
                    )


def _trainers_of(inner: Compilable, outer: Compilable) -> list[Compiled]:
    """What was compiled to train just this model: the model itself, or else others around it."""
    if inner._compiled is not None:
        return [] if inner.optimizer is None else [inner._compiled]
    weights = set(inner.parameters())
    others = (other._compiled for other in _all_compiled() if other is not outer)
    return [
        other for other in others if other and (trained := _trained_by(other)) and weights.issuperset(trained)
    ]


def _trained_by(compiled: Compiled) -> list[Tensor]:
    """The weights that were trainable when a model was compiled."""
    modules = (module for module, flag in compiled.trainable.items() if flag)
    weights = (weight for module in modules for weight in module._parameters.values())
    return [weight for weight in weights if weight is not None and weight not in compiled.frozen]


def _with_loss_scale(optimizer: Optimizer | None) -> Optimizer | None:
    if optimizer is None or optimizer.needs_closure or isinstance(optimizer, optimizers.LossScaleOptimizer):
        return optimizer
    return optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")


def _is_frozen(model: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in torch_modules.all_weights(model))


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

"""From whatever names a metric to an object that is right for a model's output."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kerasish import losses
from kerasish.core import registry
from kerasish.core.names import snake_case
from kerasish.core.rollback import Rollback
from kerasish.core.variable import Variable
from kerasish.metrics import errors
from kerasish.metrics.metric import Metric
from kerasish.metrics.reduction import MeanMetricWrapper
from kerasish.metrics.task import Task


def get(identifier: registry.Identifier) -> Metric | Callable[..., Any] | None:
    """Return the metric for a name, a config or a class. A ready object or function comes back as it is."""
    found = registry.get("metrics", identifier)
    if found is not None and not callable(found):
        raise ValueError(
            f"A metric must be a name, a `Metric` or a function of (y_true, y_pred), but got {identifier!r}."
        )
    return _as_metric(found) if isinstance(identifier, str) else found


def for_output(
    identifier: registry.Identifier, loss: losses.Loss | None, y_true: Tensor, y_pred: Tensor
) -> Metric:
    """Internal. Return a metric that reads an output and its targets as `loss` does, given their first batch.

    A `Metric` object is returned itself. A string stays the metric's name, as it was typed.
    """
    if isinstance(identifier, str) and identifier.lower() in ("crossentropy", "ce"):
        metric = _crossentropy(Task.of(loss, y_true, y_pred), y_pred)
    else:
        metric = _as_metric(get(identifier))
    if isinstance(identifier, str):
        metric.name = identifier
    follow(metric, loss, y_true, y_pred)
    return metric


def follow(metric: Metric, loss: losses.Loss | None, y_true: Tensor, y_pred: Tensor) -> None:
    """Let a built-in metric read batches like this one as `loss` does."""
    # A user's subclass may prepare the outputs itself before it passes them on.
    if isinstance(y_true, Tensor) and isinstance(y_pred, Tensor) and registry.is_builtin(metric):
        with torch.no_grad():
            task = Task.of(loss, y_true, y_pred)
            if loss is not None and metric.has_threshold:
                with _state_kept(loss):
                    task = task.probing(copy.copy(loss), y_true, y_pred)
            metric.follow(task, y_true, y_pred)


def _state_kept(loss: losses.Loss) -> Rollback:
    """Undo what trial calls of a user's loss do to the variables and metrics that it holds or names."""
    function = getattr(loss, "fn", type(loss).call)
    held = [*vars(loss).values(), *getattr(function, "__dict__", {}).values()]
    if inspect.isfunction(function) and loss.is_custom:
        around = inspect.getclosurevars(function)
        held += [*around.nonlocals.values(), *around.globals.values()]
    state = [part for value in held for part in (value.variables if isinstance(value, Metric) else [value])]
    rollback = Rollback()
    rollback.keep_tensors(part for part in state if isinstance(part, Variable))
    return rollback


def _crossentropy(task: Task, y_pred: Tensor) -> Metric:
    if task.kind == "sparse":
        return errors.SparseCategoricalCrossentropy(axis=task.axis)
    if task.kind == "binary" or y_pred.ndim == 1 or y_pred.shape[task.axis] == 1:
        return errors.BinaryCrossentropy()
    return errors.CategoricalCrossentropy(axis=task.axis)


def _as_metric(found: Any) -> Metric:
    """A built-in function gives way to the class of the same name, if there is one."""
    if found is None:
        raise ValueError("Expected a metric, such as 'accuracy', but got None.")
    if isinstance(found, Metric):
        return found
    builtins = registry.members("metrics")
    if inspect.isfunction(found) and found in builtins:
        for kind in builtins:
            if kind is not found and snake_case(kind.__name__) == found.__name__:
                return kind()
    return MeanMetricWrapper(found)


def serialize(metric: registry.Identifier) -> Any:
    """Describe a metric with plain data."""
    return registry.serialize(metric)


def deserialize(
    config: Any, custom_objects: Mapping[str, Any] | None = None
) -> Metric | Callable[..., Any] | None:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(config)

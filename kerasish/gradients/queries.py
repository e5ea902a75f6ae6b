"""Gradients for weights, inputs and single samples, and the Hessian. None of these changes the model.

`loss` defaults to the compiled loss, else to half the squared error, or for labels to the cross-entropy.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.core import arguments, threads
from kerasish.core.registry import is_builtin
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.fusion import unfused
from kerasish.gradients.batch import Batch, as_arrays
from kerasish.gradients.differences import gradients_of
from kerasish.models import Model
from kerasish.optimizers import curvature

# Rows share a pass while their gradients fit in the cache. Beyond that, a pass for each row is faster.
_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 20, 64, 2**21


def weight_gradients(
    model: Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: Tree = None,
    training: bool = False,
) -> list[np.ndarray]:
    """Return the gradient of the loss of all these rows for each of the model's `trainable_weights`."""
    batch = Batch.read(model, x, y, sample_weight).with_loss(loss)
    with batch.differentiating(training):
        return as_arrays(gradients_of(batch.loss(), _trainable(model)))


def input_gradients(
    model: Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: Tree = None,
    training: bool = False,
) -> Tree:
    """Return the gradient of the loss of all these rows for `x`, arranged like it. Integers get None."""
    batch = Batch.read(model, x, y, sample_weight).with_loss(loss)
    with batch.differentiating(training):
        return batch.like_x(gradients_of(batch.loss(), batch.required_inputs()))


def per_sample_gradients(
    model: Model, x: Any, y: Any = None, sample_weight: Any = None, *, loss: Tree = None
) -> list[np.ndarray]:
    """Return for each trainable weight an array of shape (rows, *weight.shape).

    Row i is what `weight_gradients` gives for sample i alone, in eval mode and with the penalties.
    """
    batch = Batch.read(model, x, y, sample_weight).with_loss(loss)
    weights = _trainable(model)
    results = [weight.new_empty(batch.rows, *weight.shape) for weight in weights]
    fitting = _MOST_NUMBERS // max(sum(map(torch.numel, weights)), 1)
    size = min(fitting, _MOST_ROWS) if fitting >= _FEWEST_ROWS and _may_be_mapped(batch) else 1
    with batch.differentiating(False):
        for number, part in enumerate(batch.parts(size)):
            for result, rows in zip(results, _each_row(part, weights), strict=True):
                result[number * size :][: part.rows] = rows
    return list(map(to_numpy, results))


def _may_be_mapped(batch: Batch) -> bool:
    """Whether only our own code runs, and reads each weight from its layer: a graph holds its constants."""
    known = batch.model.kerasish_trainer.jit.assumptions()
    if batch.objective is None or batch.objective.is_custom or known.has_user_code or known.has_hooks:
        return False
    return all(is_builtin(m) and not (isinstance(m, Model) and m._parameters) for m in batch.model.modules())


def _each_row(batch: Batch, weights: list[Tensor]) -> list[Tensor]:
    if batch.rows == 1:
        return [gradient[None] for gradient in gradients_of(batch.loss(), weights)]
    # `vmap` refuses text, random draws and branches on values. On a GPU, text gives a TypeError.
    with contextlib.suppress(RuntimeError, TypeError):
        return _mapped_gradients(batch, weights)
    rows = [_each_row(row, weights) for row in batch.parts(1)]
    return list(map(torch.cat, zip(*rows, strict=True)))


def _mapped_gradients(batch: Batch, weights: list[Tensor]) -> list[Tensor]:
    """Run all rows in one pass, each as a batch of one with a view of the weights to itself."""
    model, objective = batch.model, batch.objective
    assert objective is not None
    views = {weight: weight.detach().expand(batch.rows, *weight.shape).requires_grad_() for weight in weights}

    def loss(row: Tensor, own_weights: dict[str, Tensor]) -> Tensor:
        x, y, sample_weight = batch.data(row[None])
        y_pred = torch.func.functional_call(model, own_weights, (x,), tie_weights=False)
        return objective.measure(y, y_pred, sample_weight, model.losses).total

    # Each layer once. With `tie_weights`, torch would leave the view in a layer that is held in two places.
    by_name = {
        name: views[weight]
        for path, layer in model.named_modules()
        for name, weight in layer.named_parameters(path, recurse=False, remove_duplicate=False)
        if weight in views
    }
    # That warning is about one kernel, which runs row by row.
    with unfused(), threads.ignoring_warnings("There is a performance drop"):
        total = torch.vmap(loss)(torch.arange(batch.rows, device=model.device), by_name).sum()
    found = gradients_of(total, [*views.values(), *weights])
    # The weights themselves are reached only by their penalties, which are the same for every row.
    return [own + shared / batch.rows for own, shared in zip(found, found[len(weights) :], strict=False)]


def hessian(
    model: Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: Tree = None,
    training: bool = False,
    max_weights: int = 10_000,
) -> np.ndarray:
    """Return the loss's second derivatives, for the flattened `trainable_weights` in their order."""
    batch = Batch.read(model, x, y, sample_weight).with_loss(loss)
    weights, limit = _trainable(model), arguments.integer("max_weights", max_weights)
    curvature.require_room(
        "`hessian`", sum(map(torch.numel, weights)), limit, "Freeze some layers", matrices=2
    )
    with batch.differentiating(training), unfused():
        _, matrix = curvature.gradient_and_hessian(batch.loss(), weights, curvature.chunk_for(batch.x))
    return to_numpy(matrix)


def _trainable(model: Model) -> list[Tensor]:
    if not (weights := model.trainable_weights):
        raise ValueError(f"Model '{model.name}' has no trainable weights. Set `trainable = True` on a layer.")
    return weights

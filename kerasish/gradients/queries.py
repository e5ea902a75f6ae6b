"""Gradients for weights, inputs and single samples, and the Hessian. None of these changes the model.

`loss` defaults to the compiled loss, else to half the squared error, or for labels to the cross-entropy.
"""

from typing import Any

import numpy as np
import torch

from kerasish import arguments, curvature
from kerasish.fusion import unfused
from kerasish.gradients.batch import Batch, as_arrays
from kerasish.gradients.differences import gradients_of
from kerasish.models import Model
from kerasish.tensors import to_numpy
from kerasish.tree import Tree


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
    with batch.differentiating(False):
        for row, part in enumerate(batch.parts(1)):
            for result, gradient in zip(results, gradients_of(part.loss(), weights), strict=True):
                result[row] = gradient
    return list(map(to_numpy, results))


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
        return to_numpy(
            curvature.gradient_and_hessian(batch.loss(), weights, curvature.chunk_for(batch.x))[1]
        )


def _trainable(model: Model) -> list[torch.Tensor]:
    if not (weights := model.trainable_weights):
        raise ValueError(f"Model '{model.name}' has no trainable weights. Set `trainable = True` on a layer.")
    return weights

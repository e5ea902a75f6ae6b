"""Functions for neural networks: activations, normalization, encodings, windows and attention."""

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import config
from kerasish.core import tags
from kerasish.core.tensors import DType, off_mps, to_tensor, torch_dtype, widened
from kerasish.ops import crossentropy, reductions
from kerasish.ops.dispatch import Axes, Floats, Operand, as_tensor, axes_of, operation, promoted
from kerasish.ops.nonlinear import *  # noqa: F403
from kerasish.ops.windows import (  # noqa: F401
    average_pool,
    conv,
    conv_transpose,
    depthwise_conv,
    max_pool,
    separable_conv,
)


def _epsilon(epsilon: float | None) -> float:
    return config.epsilon() if epsilon is None else epsilon


@operation
def normalize(x: Floats, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    """x / max(norm(x), epsilon), with the norm of this order along `axis`."""
    precise = widened(x if x.ndim else x[None])
    norms = torch.linalg.vector_norm(precise, order, axes_of(axis, precise.ndim), keepdim=True)
    return (precise / norms.clamp(min=_epsilon(epsilon))).to(x.dtype)


@operation
def moments(x: Floats, axes: Axes, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance, in float32 if x has 16 bits."""
    x = widened(x)
    return reductions.mean(x, axes, keepdims), reductions.var(x, axes, keepdims)


def _spread(values: Operand, x: Tensor, axis: Axes) -> Tensor:
    """Shape the values that belong to these axes of x so that they broadcast against it."""
    values, axes = to_tensor(values, x.dtype, x.device), axes_of(axis, x.ndim)
    if values.ndim != len(axes):
        return values
    sizes = dict(zip(sorted(axes), values.shape, strict=True))
    return values.reshape([sizes.get(i, 1) for i in range(x.ndim)])


def _affine(x: Tensor, axis: Axes, scale: Operand, offset: Operand = None) -> Tensor:
    x = x if scale is None else x * _spread(scale, x, axis)
    return x if offset is None else x + _spread(offset, x, axis)


@operation
def batch_normalization(
    x: Floats,
    mean: Tensor,
    variance: Tensor,
    axis: int,
    offset: Operand = None,
    scale: Operand = None,
    epsilon: float = 1e-3,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset, with a value of each along `axis`."""
    precise = widened(x)
    standard = (precise - _spread(mean, precise, axis)) * (_spread(variance, precise, axis) + epsilon).rsqrt()
    return _affine(standard, axis, scale, offset).to(x.dtype)


@operation
def layer_normalization(
    x: Floats, gamma: Operand = None, beta: Operand = None, axis: Axes = -1, epsilon: float | None = None
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, with the moments taken over `axis`."""
    precise = widened(x)
    mean, variance = moments(precise, axis, keepdims=True)
    return _affine((precise - mean) * (variance + _epsilon(epsilon)).rsqrt(), axis, gamma, beta).to(x.dtype)


@operation
def rms_normalization(
    x: Floats, scale: Operand = None, axis: Axes = -1, epsilon: float | None = None
) -> Tensor:
    """x / sqrt(mean(x²) + epsilon) * scale, with the mean taken over `axis`."""
    precise = widened(x)
    power = precise.square().mean(axes_of(axis, x.ndim), keepdim=True)
    return _affine(precise * (power + _epsilon(epsilon)).rsqrt(), axis, scale).to(x.dtype)


@operation
def one_hot(x: Tensor, num_classes: int, axis: int = -1, dtype: DType | None = None) -> Tensor:
    """Add an axis that is 1 at each class index. An index out of range gives all zeros."""
    hits = x.long().unsqueeze(-1) == torch.arange(num_classes, device=x.device)
    return hits.to(torch_dtype(dtype)).movedim(-1, axis)


@operation
def multi_hot(inputs: Tensor, num_classes: int, axis: int = -1, dtype: DType | None = None) -> Tensor:
    """Mark the classes that occur in a vector of indices, or in each row of a batch."""
    return one_hot(inputs, num_classes, dtype=dtype).amax(min(inputs.ndim - 1, 1)).movedim(-1, axis)


@operation
def dot_product_attention(
    query: Floats,
    key: Floats,
    value: Floats,
    bias: Operand = None,
    mask: Operand = None,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """softmax(scale * query · key + bias) · value, for inputs of shape (batch, steps, heads, depth).

    `bias` and `mask` broadcast to (batch, heads, query steps, key steps). A query that may attend to nothing
    gives zeros.
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        shapes = [tuple(part.shape) for part in (query, key, value)]
        raise ValueError(f"Query, key and value must be (batch, steps, heads, depth), but got {shapes}.")
    added = None
    if bias is not None or mask is not None:
        added = query.new_zeros(query.shape[1], key.shape[1])
        if is_causal:
            added = torch.full_like(added, -torch.inf).triu(1)
        if bias is not None:
            added = added + to_tensor(bias, query.dtype, query.device)
        if mask is not None:
            added = torch.where(as_tensor(mask, query.device).bool(), added, -torch.inf)
    return functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        added,
        is_causal=is_causal and added is None,
        scale=scale,
        enable_gqa=query.shape[2] != key.shape[2],
    ).transpose(1, 2)


def _source(output: Tensor, from_logits: bool, activation: str, axis: int) -> tuple[Tensor, bool]:
    """`best_source` with the output's masks, which its logits lack."""
    source, are_logits = crossentropy.best_source(output, from_logits, activation, axis)
    return tags.with_mask(source, tags.get_mask(output), tags.get_fine_mask(output)), are_logits


@operation
def binary_crossentropy(target: Operand, output: Floats, from_logits: bool = False) -> Tensor:
    """-y log p - (1 - y) log(1 - p), for each element."""
    output, are_logits = _source(output, from_logits, "sigmoid", -1)
    scores, target = torch.broadcast_tensors(*promoted(crossentropy.log_odds(output, are_logits), target))
    return functional.binary_cross_entropy_with_logits(scores, target, reduction="none")


@operation
def categorical_crossentropy(
    target: Tensor, output: Floats, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """-sum(y log p) along an axis."""
    output, are_logits = _source(output, from_logits, "softmax", axis)
    logs = crossentropy.log_probabilities(output, are_logits, axis)
    return -(target * crossentropy.floored(logs)).sum(axis)


@operation
def sparse_categorical_crossentropy(
    target: Tensor, output: Floats, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """-log p of each target class."""
    labels = target.squeeze(axis) if target.ndim == output.ndim else target
    return categorical_crossentropy(one_hot(labels, output.shape[axis], axis), output, from_logits, axis)


@operation
def ctc_loss(
    target: Tensor, output: Floats, target_length: Tensor, output_length: Tensor, mask_index: int = 0
) -> Tensor:
    """Return each sample's CTC loss, for logits (batch, steps, classes). `mask_index` is the blank."""
    logs = widened(output).log_softmax(-1).transpose(0, 1)
    labels, steps, lengths = (off_mps(part).long() for part in (target, output_length, target_length))
    return functional.ctc_loss(off_mps(logs), labels, steps, lengths, mask_index, "none").to(logs.device)

"""The derivatives of activations and losses, written by hand."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from kerasish import activations, config, losses
from kerasish.gradients.functions import SigmoidFunction, TanhFunction
from kerasish.losses.crossentropy import Crossentropy

# From z, a = f(z) and the gradient for a, to the gradient for z.
Backward: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

# f'(z), from z and a = f(z). At a kink it is the side that torch takes.
_SLOPES: dict[object, Callable[[Tensor, Tensor], Tensor | float]] = {
    activations.linear: lambda z, a: 1.0,
    activations.sigmoid: lambda z, a: SigmoidFunction.slope(a),
    SigmoidFunction.apply: lambda z, a: SigmoidFunction.slope(a),
    activations.tanh: lambda z, a: TanhFunction.slope(a),
    TanhFunction.apply: lambda z, a: TanhFunction.slope(a),
    activations.relu: lambda z, a: z > 0,
    activations.relu6: lambda z, a: (z > 0) & (z < 6),
    activations.leaky_relu: lambda z, a: torch.where(z > 0, 1, z.new_tensor(0.2)),
    activations.elu: lambda z, a: torch.where(z > 0, 1, z.exp()),
    activations.celu: lambda z, a: torch.where(z > 0, 1, z.exp()),
    activations.selu: lambda z, a: SELU_SCALE * torch.where(z > 0, 1, SELU_ALPHA * z.exp()),
    activations.gelu: lambda z, a: torch.special.ndtr(z) + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi),
    activations.silu: lambda z, a: a + z.sigmoid() * (1 - a),
    activations.softplus: lambda z, a: torch.where(z > 20, 1, z.sigmoid()),
    activations.softsign: lambda z, a: (1 + z.abs()) ** -2,
    activations.log_sigmoid: lambda z, a: (-z).sigmoid(),
    activations.exponential: lambda z, a: a,
    activations.unit_step: lambda z, a: 0.0,
    activations.symmetric_step: lambda z, a: 0.0,
    activations.saturating_linear: lambda z, a: (z > 0) & (z < 1),
    activations.symmetric_saturating_linear: lambda z, a: z.abs() < 1,
    activations.hard_tanh: lambda z, a: z.abs() < 1,
    activations.radial_basis: lambda z, a: -z * a,
}


def backward_of(activation: object) -> Backward | None:
    """Return an activation's step of the chain rule, if it is known."""
    if activation is activations.softmax:
        return lambda z, a, above: a * (above - (above * a).sum(-1, keepdim=True))
    if activation is activations.log_softmax:
        return lambda z, a, above: above - a.exp() * above.sum(-1, keepdim=True)
    if type(activation) is activations.Sigmoid:
        return lambda z, a, above: above * activation.beta * SigmoidFunction.slope(a)
    if type(activation) is activations.Tanh:
        return lambda z, a, above: above * activation.beta * TanhFunction.slope(a)
    if type(activation) is activations.RadialBasis:
        return lambda z, a, above: above * a * (activation.center - z) / activation.width**2
    slope = next((slope for known, slope in _SLOPES.items() if known == activation), None)
    return None if slope is None else lambda z, a, above: above * slope(z, a)


def knows_loss(loss: losses.Loss) -> bool:
    """Whether `loss_gradient` can differentiate this loss."""
    known = (
        losses.HalfSquaredError,
        losses.MeanSquaredError,
        losses.MeanAbsoluteError,
        losses.BinaryCrossentropy,
        losses.CategoricalCrossentropy,
        losses.SparseCategoricalCrossentropy,
    )
    return type(loss) in known and loss.ignore_class is None and getattr(loss, "axis", -1) == -1


def loss_gradient(loss: losses.Loss, y: Tensor, scores: Tensor, are_logits: bool) -> Tensor:
    """Return the gradient of a batch's loss for the outputs, or for the logits if it starts from those."""
    width = scores.shape[-1]
    if loss.target_kind == "sparse":
        y = torch.nn.functional.one_hot(y.reshape(scores.shape[:-1]).long(), width)
    y = y.reshape(scores.shape).to(scores.dtype)
    if isinstance(loss, Crossentropy):
        share = loss.label_smoothing
        if loss.target_kind == "binary":
            gradient = _binary(y * (1 - share) + share / 2, scores, are_logits) / width
        else:
            gradient = _categorical(y * (1 - share) + share / width, scores, are_logits)
    elif isinstance(loss, losses.MeanAbsoluteError):
        gradient = (scores - y).sign() / width
    else:
        gradient = (scores - y) * (1 if isinstance(loss, losses.HalfSquaredError) else 2 / width)
    return gradient if loss.reduction == "sum" else gradient / (scores.numel() // width)


def _is_unclipped(p: Tensor) -> Tensor:
    return (p >= config.epsilon()) & (p <= 1 - config.epsilon())


def _binary(y: Tensor, scores: Tensor, are_logits: bool) -> Tensor:
    if are_logits:
        return scores.sigmoid() - y
    return torch.where(_is_unclipped(scores), (scores - y) / (scores * (1 - scores)), 0)


def _categorical(y: Tensor, scores: Tensor, are_logits: bool) -> Tensor:
    if are_logits:
        return scores.softmax(-1) * y.sum(-1, keepdim=True) - y
    # The loss divides the outputs by their sum first.
    total = scores.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    counts = _is_unclipped(scores / total)
    return (y * counts).sum(-1, keepdim=True) / total - torch.where(counts, y / scores, 0)

"""The formulas of the activations. `kerasish.activations` publishes the same ones."""

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import fusion
from kerasish.core import propagation, tags
from kerasish.core.tensors import widened
from kerasish.ops import dispatch
from kerasish.ops.dispatch import Axes, Floats, axes_of, operation


@operation
def relu(
    x: Tensor, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> Tensor:
    """min(x, max_value) above `threshold`, and negative_slope * (x - threshold) elsewhere."""
    if threshold != 0:
        y = torch.where(x <= threshold, (x - threshold) * negative_slope if negative_slope else 0, x)
    else:
        y = leaky_relu(x, negative_slope) if negative_slope else torch.relu(x)
    return y if max_value is None else y.clamp(max=max_value)


@operation
def sigmoid(x: Floats, beta: float = 1.0) -> Tensor:
    """1 / (1 + exp(-beta * x))."""
    if beta != 1:
        x = x * beta
    return propagation.notice(tags.with_logits(torch.sigmoid(x), tags.Logits(x, "sigmoid")))


@operation
def tanh(x: Floats, beta: float = 1.0) -> Tensor:
    """tanh(beta * x)."""
    return torch.tanh(x if beta == 1 else x * beta)


@operation
def softmax(x: Floats, axis: Axes = -1) -> Tensor:
    """exp(x) / sum(exp(x)), over one axis, several, or all of them for None."""
    if not isinstance(axis, int):
        axes = axes_of(axis, x.ndim)
        return softmax(x, axes[0]) if len(axes) == 1 else log_softmax(x, axes).exp()
    y = torch.softmax(x, axis)
    if tags.has_own_logits(y):  # Those without the padding.
        return y
    return propagation.notice(tags.with_logits(y, tags.Logits(x, "softmax"), axis))


@operation
def log_softmax(x: Floats, axis: Axes = -1) -> Tensor:
    """x - log(sum(exp(x))), over one axis, several, or all of them for None."""
    if isinstance(axis, int):
        return torch.log_softmax(x, axis)
    axes = axes_of(axis, x.ndim)
    x = x - x.detach().amax(axes, keepdim=True)
    return x - x.logsumexp(axes, keepdim=True)


@operation
def sparsemax(x: Floats, axis: int = -1) -> Tensor:
    """The probability vector nearest to x, in which small entries are exactly zero."""
    x = (x - x.detach().amax(axis, keepdim=True)).movedim(axis, -1)
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    # Each count of leading entries proposes a cut that makes them sum to 1. The right one is the highest.
    cut = ((widened(x).sort(descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    return torch.relu(x - cut).to(x.dtype).movedim(-1, axis)


@operation
def leaky_relu(x: Floats, negative_slope: float = 0.2) -> Tensor:
    """x above 0, and negative_slope * x below."""
    return functional.leaky_relu(x, negative_slope)


@operation
def elu(x: Floats, alpha: float = 1.0) -> Tensor:
    """x above 0, and alpha * (exp(x) - 1) below."""
    return functional.elu(x, alpha)


@operation
def celu(x: Floats, alpha: float = 1.0) -> Tensor:
    """x above 0, and alpha * (exp(x / alpha) - 1) below."""
    return functional.celu(x, alpha)


@operation
def gelu(x: Floats, approximate: bool = True) -> Tensor:
    """x * P(N(0, 1) <= x), or its approximation by tanh."""
    return functional.gelu(x, approximate="tanh" if approximate else "none")


@operation
def glu(x: Floats, axis: int = -1) -> Tensor:
    """a * sigmoid(b), where a and b are the halves of x along `axis`."""
    if x.shape[axis] % 2:
        raise ValueError(f"glu halves axis {axis}, so its size must be even, but got shape {tuple(x.shape)}.")
    return functional.glu(x, axis)


@operation
def squareplus(x: Floats, b: float = 4) -> Tensor:
    """(x + sqrt(x² + b)) / 2."""
    return ((x + (widened(x).square() + b).sqrt()) / 2).to(x.dtype)


@operation
def sparse_plus(x: Floats) -> Tensor:
    """0 below -1, x above 1, and (x + 1)² / 4 between."""
    return torch.where(x >= 1, x, sparse_sigmoid(x).square())


@operation
def hard_sigmoid(x: Floats) -> Tensor:
    """clip(x / 6 + 1 / 2, 0, 1)."""
    # torch's kernel has no second derivative.
    return functional.hardsigmoid(x) if fusion.is_fused() else (x / 6 + 0.5).clamp(0, 1)


@operation
def sparse_sigmoid(x: Floats) -> Tensor:
    """clip((x + 1) / 2, 0, 1)."""
    return (functional.hardtanh(x) + 1) / 2


@operation
def soft_shrink(x: Floats, threshold: float = 0.5) -> Tensor:
    """x moved towards 0 by `threshold`, stopping there."""
    return functional.softshrink(x, threshold)


@operation
def hard_shrink(x: Floats, threshold: float = 0.5) -> Tensor:
    """x where |x| exceeds `threshold`, and 0 elsewhere."""
    return functional.hardshrink(x, threshold)


@operation
def threshold(x: Floats, threshold: float, default_value: float) -> Tensor:
    """x above `threshold`, and `default_value` elsewhere."""
    return functional.threshold(x, threshold, default_value)


relu6 = dispatch.unary("relu6", functional.relu6, Tensor, doc="clip(x, 0, 6).")
selu = dispatch.unary(
    "selu", torch.selu, doc="1.0507 * elu(x, 1.6733), which keeps a mean of 0 and a variance of 1."
)
silu = dispatch.unary("silu", functional.silu, doc="x * sigmoid(x), also called swish.")
softplus = dispatch.unary("softplus", functional.softplus, doc="log(1 + exp(x)).")
softsign = dispatch.unary("softsign", functional.softsign, doc="x / (1 + |x|).")
log_sigmoid = dispatch.unary("log_sigmoid", functional.logsigmoid, doc="log(sigmoid(x)), without underflow.")
hard_silu = dispatch.unary(
    "hard_silu", functional.hardswish, doc="x * hard_sigmoid(x), also called hard_swish."
)
hard_tanh = dispatch.unary("hard_tanh", functional.hardtanh, Tensor, doc="clip(x, -1, 1).")
tanh_shrink = dispatch.unary("tanh_shrink", functional.tanhshrink, doc="x - tanh(x).")
swish = silu
hard_swish = hard_silu

"""Functions that reduce axes or run along one. This module's `sum`, `max` and so on hide Python's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerasish.core.tensors import DType, off_mps, torch_dtype, widened
from kerasish.ops.dispatch import Axes, Floats, Operand, axes_of, operation, promoted


def _reduce(kernel: Callable[..., Tensor], x: Tensor, axis: Axes, keepdims: bool, **options: Any) -> Tensor:
    if axes := axes_of(axis, x.ndim):
        return kernel(x, dim=axes, keepdim=keepdims, **options)
    # No axes means nothing to NumPy, and everything to torch.
    return kernel(x.unsqueeze(0), dim=(0,), keepdim=False, **options)


def _on_last_axis(kernel: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Extend a reduction of the last axis to any set of axes."""

    def reduce(x: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
        result = kernel(x.movedim(dim, tuple(range(-len(dim), 0))).flatten(-len(dim)))
        return result.reshape([1 if i in dim else n for i, n in enumerate(x.shape)]) if keepdim else result

    return reduce


def _total_type(x: Tensor, dtype: DType | None = None) -> torch.dtype:
    """Small integers and booleans are added up as int32."""
    return torch.promote_types(x.dtype, torch.int32) if dtype is None else torch_dtype(dtype)


def _reduction(
    name: str, doc: str, kernel: Callable[..., Tensor], takes: Any = Tensor
) -> Callable[..., Tensor]:
    def function(x: takes, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return _reduce(kernel, x, axis, keepdims)

    function.__doc__ = f"Return {doc}, over one axis, several, or all of them for None."
    return operation(function, name)


def _extreme(
    name: str, kernel: Callable[..., Tensor], pairwise: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def function(
        x: Tensor, axis: Axes = None, keepdims: bool = False, initial: float | None = None
    ) -> Tensor:
        if initial is None:
            return _reduce(kernel, x, axis, keepdims)
        if x.numel() == 0:
            return torch.full_like(_reduce(torch.sum, x, axis, keepdims), initial, dtype=x.dtype)
        return pairwise(*promoted(_reduce(kernel, x, axis, keepdims), initial))

    function.__doc__ = f"Return the {name}imum over the axes, counting `initial` as one more element."
    return operation(function, name)


def _position(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return _on_last_axis(lambda x: kernel(x.byte() if x.dtype is torch.bool else x, -1).int())


def _variance(x: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    """Two passes, which are many times faster on a CPU than torch's single one."""
    wide = widened(x)
    return (wide - wide.mean(dim, keepdim=True)).square().mean(dim, keepdim).to(x.dtype)


max = amax = _extreme("max", torch.amax, torch.maximum)
min = amin = _extreme("min", torch.amin, torch.minimum)
sum = _reduction("sum", "the sum", lambda x, **where: x.sum(**where, dtype=_total_type(x)))
mean = _reduction("mean", "the mean", torch.mean, Floats)
var = _reduction("var", "the biased variance", _variance, Floats)
std = _reduction("std", "the root of `var`", lambda x, **where: x.std(**where, correction=0), Floats)
median = _reduction(
    "median", "the median", _on_last_axis(lambda x: widened(off_mps(x)).quantile(0.5, -1).to(x)), Floats
)
logsumexp = _reduction("logsumexp", "log(sum(exp(x))) without overflow", torch.logsumexp, Floats)
all = _reduction("all", "whether every element is true", lambda x, **where: x.bool().all(**where))
any = _reduction("any", "whether some element is true", lambda x, **where: x.bool().any(**where))
argmax = _reduction("argmax", "the index of the first maximum", _position(torch.argmax))
argmin = _reduction("argmin", "the index of the first minimum", _position(torch.argmin))


@operation
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False, dtype: DType | None = None) -> Tensor:
    """Return the product over the axes."""
    return _reduce(_on_last_axis(lambda rows: rows.prod(-1, dtype=_total_type(x, dtype))), x, axis, keepdims)


@operation
def count_nonzero(x: Tensor, axis: Axes = None) -> Tensor:
    """Return how many elements are not zero."""
    return sum(x != 0, axis)


@operation
def average(x: Floats, axis: Axes = None, weights: Operand = None) -> Tensor:
    """Return the weighted mean. The weights have the shape of x, or that of its `axis`."""
    if weights is None:
        return mean(x, axis)
    x, weights = promoted(x, weights)
    if weights.shape != x.shape:
        axes = axes_of(axis, x.ndim)
        if weights.shape != tuple(x.shape[i] for i in axes):
            raise ValueError(
                f"Weights of shape {tuple(weights.shape)} fit neither x of shape {tuple(x.shape)} "
                f"nor its axis {axis}."
            )
        weights = weights[(...,) + (None,) * (x.ndim - len(axes))].movedim(tuple(range(len(axes))), axes)
    return (sum(widened(x) * weights, axis) / sum(widened(weights), axis)).to(x.dtype)


@operation
def cumsum(x: Tensor, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """Return the running sum along an axis, or over the flattened tensor."""
    return (x.flatten() if axis is None else x).cumsum(axis or 0, dtype=_total_type(x, dtype))


@operation
def cumprod(x: Tensor, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """Return the running product along an axis, or over the flattened tensor."""
    return (x.flatten() if axis is None else x).cumprod(axis or 0, dtype=_total_type(x, dtype))


@operation
def diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    """Return the differences between neighbours, taken n times."""
    return a.diff(n, axis)


@operation
def segment_sum(
    data: Tensor, segment_ids: Tensor, num_segments: int | None = None, sorted: bool = False
) -> Tensor:
    """Add up the rows that share an id. Ids out of range are dropped, and their order does not matter."""
    count = int(segment_ids.max()) + 1 if num_segments is None else num_segments
    rows = torch.where((segment_ids >= 0) & (segment_ids < count), segment_ids.long(), count)
    return data.new_zeros((count + 1, *data.shape[1:])).index_add(0, rows, data)[:count]

"""aten's composite kernels in terms of elementwise operations, sums and copies, which can then be fused.

Each takes its kernel's arguments, and returns NotImplemented for those that the kernel should keep.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
_NONE, _MEAN = 0, 1  # aten's numbers for a loss's reduction.
# A sum of more elements than this is done in pieces, which threads can share.
_LARGE_SUM = 2**16


def _decomposes(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: DECOMPOSITIONS.setdefault(name, function)


def _axes(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    return sorted(axis % x.ndim for axis in dim) if dim and x.ndim else list(range(x.ndim))


@_decomposes("sum")
def _sum_in_pieces(
    x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    axes = _axes(x, dim)
    if dtype is not None or x.numel() <= _LARGE_SUM or not axes:
        return NotImplemented
    outer = max(range(x.ndim), key=lambda axis: x.stride(axis) * (x.shape[axis] > 1))
    terms = math.prod(x.shape[axis] for axis in axes)
    pieces = next(count for count in range(min(16, terms // 32 or 1), 0, -1) if x.shape[outer] % count == 0)
    if outer not in axes or pieces == 1:
        return NotImplemented
    partial = x.unflatten(outer, (pieces, -1)).sum([axis + (axis >= outer) for axis in axes], keepdim=True)
    return partial.sum(outer) if keepdim else partial.sum(outer).squeeze(axes)


@_decomposes("mean")
def _mean(
    x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    axes = _axes(x, dim)
    return NotImplemented if dtype else x.sum(axes, keepdim) / math.prod(x.shape[axis] for axis in axes)


@_decomposes("dot")
def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum()


@_decomposes("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@_decomposes("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row of -inf gives zeros. In any other, the weights add up to 1 or more."""
    weights = (x - x.amax(dim, keepdim=True).clamp_min(torch.finfo(x.dtype).min)).exp()
    return weights * weights.sum(dim, keepdim=True).clamp_min(1).reciprocal()


@_decomposes("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return y * (gradient - (gradient * y).sum(dim, keepdim=True))


@_decomposes("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@_decomposes("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return gradient - y.exp() * gradient.sum(dim, keepdim=True)


def _is_label(x: Tensor, labels: Tensor, ignored: int) -> Tensor:
    classes = torch.arange(x.shape[1], device=x.device)
    return labels[:, None] == classes.masked_fill(classes == ignored, -1)


@_decomposes("nll_loss_forward")
def _nll_loss(x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if weight is not None or reduction != _MEAN or x.ndim != 2:
        return NotImplemented
    counts = labels != ignored
    # A label out of range matches no class. torch would raise, so it must not pass as a loss of zero.
    count = counts.to(x.dtype).masked_fill(counts & ((labels < 0) | (labels >= x.shape[1])), math.nan).sum()
    return -x.masked_fill(~_is_label(x, labels, ignored), 0).sum() / count, count


@_decomposes("nll_loss_backward")
def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Any:
    if weight is not None or reduction != _MEAN or x.ndim != 2:
        return NotImplemented
    return (-gradient / count).masked_fill(~_is_label(x, labels, ignored), 0)


def _reduced(values: Tensor, reduction: int) -> Tensor:
    return values if reduction == _NONE else values.mean() if reduction == _MEAN else values.sum()


@_decomposes("binary_cross_entropy_with_logits")
def _logistic_loss(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Any:
    if weight is not None or positive_weight is not None:
        return NotImplemented
    return _reduced((1 - y) * x - x.clamp_max(0) + (-x.abs()).exp().log1p(), reduction)


@_decomposes("mse_loss")
def _squared_error(x: Tensor, y: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((x - y) ** 2, reduction)


@_decomposes("mse_loss_backward")
def _squared_error_backward(gradient: Tensor, x: Tensor, y: Tensor, reduction: int) -> Tensor:
    return (x - y) * (2 / x.numel() if reduction == _MEAN else 2) * gradient


@_decomposes("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Any:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = (((x - mean) ** 2).mean(axes, keepdim=True) + epsilon).rsqrt()
    y = (x - mean) * scale
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta, mean, scale


@_decomposes("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    axes, unit = list(range(-len(shape), 0)), (x - mean) * scale
    pulled = gradient if gamma is None else gradient * gamma
    along, across = (pulled * unit).sum(axes, keepdim=True), pulled.sum(axes, keepdim=True)
    results = (
        (pulled - (across + unit * along) * (1 / math.prod(shape))) * scale,
        (gradient * unit).sum_to_size(shape),
        gradient.sum_to_size(shape).clone(),
    )
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


@_decomposes("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(tensor.numel() and tensor.dtype is first.dtype for tensor in tensors):
        return NotImplemented
    sizes, shape = [tensor.shape[dim] for tensor in tensors], list(first.shape)
    shape[dim] = sum(sizes)
    result = first.new_empty(shape)
    for piece, tensor in zip(result.split(sizes, dim), tensors, strict=True):
        piece.copy_(tensor)
    return result


@_decomposes("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_decomposes("select_backward")
def _select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    result = gradient.new_zeros(shape)
    result.select(dim, index).copy_(gradient)
    return result


@_decomposes("slice_backward")
def _slice_backward(
    gradient: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    result = gradient.new_zeros(shape)
    torch.ops.aten.slice(result, dim, start, end, step).copy_(gradient)
    return result


@_decomposes("embedding_dense_backward")
def _embedding_backward(
    gradient: Tensor, ids: Tensor, count: int, padding_id: int, by_frequency: bool
) -> Any:
    if padding_id >= 0 or by_frequency:
        return NotImplemented
    rows = gradient.reshape(-1, gradient.shape[-1]).contiguous()
    return gradient.new_zeros(count, rows.shape[1]).index_add_(0, ids.flatten(), rows)


def _cells(x: Tensor, size: Sequence[int], stride: Sequence[int], *rest: Any) -> Tensor | None:
    """View images as (batch, channels, row, cell's row, column, cell's column) for small windows side by side."""
    padding, dilation, ceil_mode = rest + ((0,), (1,), False)[len(rest) :]
    is_plain = not any(padding) and set(dilation) == {1} and not ceil_mode
    are_small_tiles = list(stride or size) == list(size) and len(size) == 2 and 1 < math.prod(size) <= 9
    is_channels_last = x.ndim == 4 and x.stride(1) == 1 < x.shape[1]
    if not (is_plain and are_small_tiles and is_channels_last):
        return None
    rows, columns = x.shape[2] // size[0], x.shape[3] // size[1]
    return x[:, :, : rows * size[0], : columns * size[1]].unflatten(3, (columns, -1)).unflatten(2, (rows, -1))


def _each_cell(cells: Tensor) -> list[Tensor]:
    rows, columns = cells.shape[3::2]
    return [cells[:, :, :, row, :, column] for row in range(rows) for column in range(columns)]


@_decomposes("max_pool2d_with_indices")
def _max_pool(x: Tensor, size: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Any:
    cells = _cells(x, size, stride, *rest)
    if cells is None:
        return NotImplemented
    # The backward pass below needs no indices, so unless something else reads them, their kernel is dropped.
    indices = torch.ops.aten.max_pool2d_with_indices(x, size, stride, *rest)[1]
    return functools.reduce(torch.maximum, _each_cell(cells)), indices


@_decomposes("max_pool2d_with_indices_backward")
def _max_pool_backward(
    gradient: Tensor, x: Tensor, size: Sequence[int], stride: Sequence[int], *rest: Any
) -> Any:
    cells = _cells(x, size, stride, *rest[:3])
    if cells is None:
        return NotImplemented
    result = torch.empty_like(x)
    height, width = gradient.shape[2] * size[0], gradient.shape[3] * size[1]
    for margin in (result[:, :, height:], result[:, :, :, width:]):
        if margin.numel():
            margin.zero_()
    targets = _cells(result, size, stride)
    assert targets is not None
    largest = functools.reduce(torch.maximum, _each_cell(cells))
    for cell, target in zip(_each_cell(cells), _each_cell(targets), strict=True):
        loses = cell < largest
        target.copy_(torch.where(loses, 0, gradient))
        gradient = torch.where(loses, gradient, 0)  # The first of equal cells takes it all.
    return result

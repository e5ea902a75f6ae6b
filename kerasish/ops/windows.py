"""Convolution and pooling over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import arguments, config
from kerasish.ops.dispatch import Floats, operation, promoted

Sizes: TypeAlias = int | Sequence[int]


def channels_to_front(x: Tensor, data_format: str | None) -> Tensor:
    """View a batch in torch's order of axes."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"Expected a batch with channels and 1 to 3 spatial axes, not shape {tuple(x.shape)}."
        )
    return x.movedim(-1, 1) if config.resolve_data_format(data_format) == "channels_last" else x


def channels_back(x: Tensor, data_format: str | None) -> Tensor:
    """Undo `channels_to_front`."""
    return x.movedim(1, -1) if config.resolve_data_format(data_format) == "channels_last" else x


def padded(x: Tensor, spans: Sequence[int], strides: Sequence[int], padding: str, fill: float = 0) -> Tensor:
    """Pad the last axes for windows of these spans. "same" makes room for ceil(size / stride) of them."""
    if arguments.one_of("padding", padding.lower(), ("valid", "same")) == "valid":
        return x
    widths: list[int] = []
    for size, span, stride in zip(x.shape[-len(spans) :], spans, strides, strict=True):
        total = max((size - 1) // stride * stride + span - size, 0)
        widths = [total // 2, total - total // 2, *widths]
    return functional.pad(x, widths, value=fill)


def dilated(sizes: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Return how many cells a dilated window spans."""
    return [(size - 1) * rate + 1 for size, rate in zip(sizes, dilation, strict=True)]


@operation
def conv(
    inputs: Floats,
    kernel: Floats,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """Slide a kernel of shape (*window, channels / groups, filters) over a batch."""
    x, kernel = promoted(channels_to_front(inputs, data_format), kernel)
    if kernel.ndim != x.ndim or x.shape[1] % kernel.shape[-2]:
        raise ValueError(
            f"A kernel of shape {tuple(kernel.shape)} does not fit inputs of shape {tuple(inputs.shape)}: "
            "it must be (*window, channels / groups, filters)."
        )
    rank = x.ndim - 2
    strides = arguments.integers("strides", strides, rank)
    dilation = arguments.integers("dilation_rate", dilation_rate, rank)
    x = padded(x, dilated(kernel.shape[:-2], dilation), strides, padding)
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[rank - 1]
    y = convolve(
        x, kernel.movedim((-1, -2), (0, 1)), None, strides, 0, dilation, x.shape[1] // kernel.shape[-2]
    )
    return channels_back(y, data_format)


@operation
def depthwise_conv(
    inputs: Floats,
    kernel: Floats,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """Convolve each channel by itself, with a kernel of shape (*window, channels, multiplier)."""
    if kernel.shape[-2] != channels_to_front(inputs, data_format).shape[1]:
        raise ValueError(
            f"A kernel of shape {tuple(kernel.shape)} does not fit inputs of shape {tuple(inputs.shape)}: "
            "it must be (*window, channels, multiplier)."
        )
    return conv(inputs, kernel.flatten(-2).unsqueeze(-2), strides, padding, data_format, dilation_rate)


def _pool_window(
    x: Tensor, pool_size: Sizes, strides: Sizes | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = arguments.integers("pool_size", pool_size, x.ndim - 2)
    return sizes, sizes if strides is None else arguments.integers("strides", strides, x.ndim - 2)


@operation
def max_pool(
    inputs: Floats,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Return the maximum of each window. Padding never wins."""
    x = channels_to_front(inputs, data_format)
    window = _pool_window(x, pool_size, strides)
    pool = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[x.ndim - 3]
    return channels_back(pool(padded(x, *window, padding, -math.inf), *window), data_format)


@operation
def average_pool(
    inputs: Floats,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Return the mean of each window. Padding does not count."""
    x = channels_to_front(inputs, data_format)
    window = _pool_window(x, pool_size, strides)
    pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
    extended = padded(x, *window, padding)
    y = pool(extended, *window)
    if extended is not x:
        y = y / pool(padded(torch.ones_like(x[:1, :1]), *window, padding), *window)
    return channels_back(y, data_format)

"""Convolution and pooling over one to three spatial axes.

The operations check and convert their arguments. The plain functions beneath them serve layers too, and take
one size for each axis. Channels-last tensors reach torch as views, which it reads as they are.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import config
from kerasish.core import arguments, gpu
from kerasish.ops.dispatch import Floats, operation, promoted

Sizes: TypeAlias = int | Sequence[int]
# The cells before and after the data, for each spatial axis.
Margins: TypeAlias = Sequence[tuple[int, int]]


def channels_to_front(x: Tensor, data_format: str | None) -> Tensor:
    """View a batch in torch's order of axes."""
    _spatial_rank(x)
    return x.movedim(-1, 1) if config.resolve_data_format(data_format) == "channels_last" else x


def channels_back(x: Tensor, data_format: str | None) -> Tensor:
    """Undo `channels_to_front`."""
    return x.movedim(1, -1) if config.resolve_data_format(data_format) == "channels_last" else x


def _spatial_rank(x: Tensor) -> int:
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"Expected a batch with channels and 1 to 3 spatial axes, not shape {tuple(x.shape)}."
        )
    return x.ndim - 2


def kernel_order(rank: int, data_format: str) -> tuple[int, ...]:
    """Return the `memory_order` in which torch reads a kernel, and writes its gradient, without a copy."""
    window = range(rank)
    return (rank + 1, *window, rank) if data_format == "channels_last" else (rank + 1, rank, *window)


def padding_mode(padding: str, may_be_causal: bool = False) -> str:
    """Check a `padding` argument."""
    modes = ("valid", "same", "causal") if may_be_causal else ("valid", "same")
    return arguments.one_of("padding", padding.lower() if isinstance(padding, str) else padding, modes)


def dilated(sizes: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Return how many cells a dilated window spans."""
    return [(size - 1) * rate + 1 for size, rate in zip(sizes, dilation, strict=True)]


def window_count(size: int, span: int, stride: int, padding: str) -> int:
    """Return how many windows fit along an axis: the output's size. Below 1, the input is too small."""
    return (size - (span if padding == "valid" else 1)) // stride + 1


def transposed_size(size: int, span: int, stride: int, padding: str, output_padding: int | None) -> int:
    """Return the size of a transposed convolution's output along an axis."""
    if output_padding is None:
        last = stride if padding == "same" else max(span, stride)
    else:
        last = (span % 2 if padding == "same" else span) + output_padding
    return (size - 1) * stride + last


def _margins(x: Tensor, spans: Sequence[int], strides: Sequence[int], padding: str) -> Margins:
    if padding != "same":
        return [(span - 1 if padding == "causal" else 0, 0) for span in spans]
    totals = [
        span - 1 if stride == 1 else max(span - 1 - (size - 1) % stride, 0)
        for size, span, stride in zip(x.shape[-len(spans) :], spans, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _surely_equal(first: int, second: int) -> bool:
    """Comparing a symbolic size would tie an exported model to some lengths."""
    return isinstance(first, int) and isinstance(second, int) and first == second


def with_margins(x: Tensor, margins: Margins, fill: float = 0) -> Tensor:
    """Pad the last axes. A negative margin crops."""
    widths = [width for pair in reversed(margins) for width in pair]
    return x if all(_surely_equal(width, 0) for width in widths) else functional.pad(x, widths, value=fill)


def padded(x: Tensor, spans: Sequence[int], strides: Sequence[int], padding: str) -> Tensor:
    """Pad the last axes for windows of these spans. "same" makes room for ceil(size / stride) of them."""
    return with_margins(x, _margins(x, spans, strides, padding_mode(padding)))


def _padded_unevenly(x: Tensor, margins: Margins, fill: float = 0) -> tuple[Tensor, list[int]]:
    """Return the margins that torch's kernels can add by themselves, or else pad and return zeros."""
    if all(_surely_equal(*pair) for pair in margins):
        return x, [before for before, _ in margins]
    return with_margins(x, margins, fill), [0] * len(margins)


def _as_image(sequences: Tensor, data_format: str | None) -> tuple[Tensor, int]:
    """Add a height of 1, and return its axis: only torch's kernels for images read channels-last memory."""
    axis = 1 if config.resolve_data_format(data_format) == "channels_last" else 2
    return sequences.unsqueeze(axis), axis


def convolve(
    inputs: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: str,
    data_format: str | None,
    dilation: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """Convolve with a kernel of shape (*window, channels / groups, filters), and add the bias."""
    if inputs.ndim == 3:
        x, axis = _as_image(inputs, data_format)
        y = convolve(x, kernel[None], bias, (1, *strides), padding, data_format, (1, *dilation), groups)
        return y.squeeze(axis)
    x = channels_to_front(inputs, data_format)
    margins = _margins(x, dilated(kernel.shape[:-2], dilation), strides, padding)
    if (*strides, *dilation, groups) == (2, 2, 1, 1, 1) and _suits_blocks(x, kernel):
        return channels_back(_convolve_blocks(x, kernel, bias, margins), data_format)
    x, even = _padded_unevenly(x, margins)
    if groups == 1 and _trips_onednn(x, kernel, strides):
        x, strides = x[:, :, :: strides[0], :: strides[1]], (1, 1)
    function = torch.conv2d if x.ndim == 4 else torch.conv3d
    y = function(x, kernel.movedim((-1, -2), (0, 1)), bias, strides, even, dilation, groups)
    return channels_back(y, data_format)


def _trips_onednn(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> bool:
    """Whether oneDNN's backward pass would overrun a buffer, which gives wrong gradients or kills the process.

    It does for a 1x1 kernel on fewer channels than a vector register holds (8 with AVX2, 16 with AVX-512), if
    it has strides that divide the image's sizes. https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    is_strided_image = max(strides) > 1 and x.ndim == 4
    is_at_risk = is_strided_image and x.is_cpu and kernel.shape[:2] == (1, 1) and kernel.shape[2] < 16
    return is_at_risk and not torch.compiler.is_exporting()  # A slice would tie the file to some sizes.


def _suits_blocks(x: Tensor, kernel: Tensor) -> bool:
    """Whether this is a network's stem in 16 bits, for whose few channels cuDNN has only slow kernels."""
    if torch.compiler.is_compiling() or not (x.dtype.itemsize == 2 and gpu.is_gpu(x.device)):
        return False
    *window, channels, _ = kernel.shape
    fits = all(size >= span for size, span in zip(x.shape[2:], window, strict=True))
    return fits and x.shape[1] == channels <= 4 and min(window) >= 5


def _convolve_blocks(x: Tensor, kernel: Tensor, bias: Tensor | None, margins: Margins) -> Tensor:
    """Convolve with strides of 2 by making each block of 2 by 2 pixels one pixel of 16 channels."""

    def in_blocks(images: Tensor, around: Margins) -> Tensor:
        images = with_margins(images, [*around, (0, 4 - images.shape[-1])])
        return images.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3).movedim(-1, 1)

    spans = kernel.shape[:2]
    around = [
        (before, after + span % 2 - (before + size + after - span) % 2)
        for size, span, (before, after) in zip(x.shape[2:], spans, margins, strict=True)
    ]
    blocks = in_blocks(kernel.movedim(-1, 0), [(0, span % 2) for span in spans])
    return torch.conv2d(in_blocks(x.movedim(1, -1), around), blocks, bias)


def convolve_channels(
    inputs: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: str,
    data_format: str | None,
    dilation: Sequence[int],
) -> Tensor:
    """Convolve each channel by itself, with a kernel of shape (*window, channels, multiplier)."""
    grouped = kernel.flatten(-2).unsqueeze(-2)
    return convolve(inputs, grouped, bias, strides, padding, data_format, dilation, kernel.shape[-2])


def convolve_transposed(
    inputs: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: str,
    data_format: str | None,
    dilation: Sequence[int],
    output_padding: Sequence[int] | None,
) -> Tensor:
    """Spread each cell over a window, with a kernel of shape (*window, filters, channels)."""
    if inputs.ndim == 3:
        x, axis = _as_image(inputs, data_format)
        extra = None if output_padding is None else (0, *output_padding)
        y = convolve_transposed(
            x, kernel[None], bias, (1, *strides), padding, data_format, (1, *dilation), extra
        )
        return y.squeeze(axis)
    # Along each axis, the full result is this much longer than the output.
    spans = dilated(kernel.shape[:-2], dilation)
    excess = [
        span - transposed_size(1, span, stride, padding, output_padding[axis] if output_padding else None)
        for axis, (span, stride) in enumerate(zip(spans, strides, strict=True))
    ]
    cropped, added = [max(cells, 0) // 2 for cells in excess], [max(-cells, 0) for cells in excess]
    function = torch.conv_transpose2d if inputs.ndim == 4 else torch.conv_transpose3d
    x = channels_to_front(inputs, data_format)
    weight = kernel.movedim((-1, -2), (0, 1))
    if _trips_onednn(x, kernel, strides):  # Without the added cells, the strides do not divide the sizes.
        y = with_margins(function(x, weight, None, strides), [(0, cells) for cells in added])
        return channels_back(y if bias is None else y + bias.to(y.dtype)[:, None, None], data_format)
    y = function(x, weight, bias, strides, cropped, added, 1, dilation)
    return channels_back(with_margins(y, [(0, -(max(cells, 0) % 2)) for cells in excess]), data_format)


def checked_output_padding(output_padding: Sizes | None, strides: Sequence[int]) -> tuple[int, ...] | None:
    """Check an `output_padding` argument."""
    if output_padding is None:
        return None
    sizes = arguments.integers("output_padding", output_padding, len(strides), minimum=0)
    if any(size >= stride for size, stride in zip(sizes, strides, strict=True)):
        raise ValueError(f"`output_padding` must be less than `strides` {tuple(strides)}, but got {sizes}.")
    return sizes


def pool(
    inputs: Tensor,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    padding: str,
    data_format: str | None,
    average: bool,
) -> Tensor:
    """Return the mean or the maximum of the real cells in each window."""
    if inputs.ndim == 3:
        x, axis = _as_image(inputs, data_format)
        return pool(x, (1, *sizes), (1, *strides), padding, data_format, average).squeeze(axis)
    x = channels_to_front(inputs, data_format)
    margins = _margins(x, sizes, strides, padding)
    if average:
        return channels_back(_window_means(x, sizes, strides, margins), data_format)
    function = torch.max_pool2d if x.ndim == 4 else torch.max_pool3d
    overlaps = all(size > stride > 1 for size, stride in zip(sizes, strides, strict=True))
    if padding == "same" and overlaps and x.ndim == 4 and not torch.compiler.is_compiling():
        # Letting the last window hang over the edge spares a padded copy of what is often the largest tensor.
        before = [before for before, _ in margins]
        return channels_back(function(x, sizes, strides, before, ceil_mode=True), data_format)
    x, even = _padded_unevenly(x, margins, -math.inf)
    return channels_back(function(x, sizes, strides, even), data_format)


def _window_means(x: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], margins: Margins) -> Tensor:
    if x.ndim == 5 and x.itemsize == 2 and x.is_cpu:  # It has no such kernel.
        return _window_means(x.float(), sizes, strides, margins).to(x.dtype)
    # The kernel for volumes refuses one that is smaller than the window, whatever margins it is to add.
    if x.ndim == 4 and all(_surely_equal(*pair) for pair in margins):
        even = [before for before, _ in margins]
        return functional.avg_pool2d(x, sizes, strides, even, count_include_pad=False)
    function = functional.avg_pool2d if x.ndim == 4 else functional.avg_pool3d
    extended = with_margins(x, margins)
    means = function(extended, sizes, strides)
    if extended is x:
        return means
    return means / function(with_margins(x.new_ones(1, 1, *x.shape[2:]), margins), sizes, strides)


def _checked_window(
    inputs: Tensor, kernel: Tensor, strides: Sizes, dilation: Sizes, fits: bool, layout: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not fits:
        raise ValueError(
            f"A kernel of shape {tuple(kernel.shape)} does not fit inputs of shape {tuple(inputs.shape)}: "
            f"it must be (*window, {layout})."
        )
    rank = inputs.ndim - 2
    return arguments.integers("strides", strides, rank), arguments.integers("dilation_rate", dilation, rank)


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
    x, kernel = promoted(inputs, kernel)
    channels = channels_to_front(x, data_format).shape[1]
    fits = kernel.ndim == x.ndim and channels % kernel.shape[-2] == 0
    steps, dilation = _checked_window(x, kernel, strides, dilation_rate, fits, "channels / groups, filters")
    groups = channels // kernel.shape[-2]
    return convolve(x, kernel, None, steps, padding_mode(padding), data_format, dilation, groups)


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
    x, kernel = promoted(inputs, kernel)
    fits = kernel.ndim == x.ndim and channels_to_front(x, data_format).shape[1] == kernel.shape[-2]
    steps, dilation = _checked_window(x, kernel, strides, dilation_rate, fits, "channels, multiplier")
    return convolve_channels(x, kernel, None, steps, padding_mode(padding), data_format, dilation)


@operation
def separable_conv(
    inputs: Floats,
    depthwise_kernel: Floats,
    pointwise_kernel: Floats,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """Apply `depthwise_conv`, then mix the channels with a kernel whose window is one cell."""
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


@operation
def conv_transpose(
    inputs: Floats,
    kernel: Floats,
    strides: Sizes = 1,
    padding: str = "valid",
    output_padding: Sizes | None = None,
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    """The transpose of `conv`, with a kernel of shape (*window, filters, channels)."""
    x, kernel = promoted(inputs, kernel)
    fits = kernel.ndim == x.ndim and channels_to_front(x, data_format).shape[1] == kernel.shape[-1]
    steps, dilation = _checked_window(x, kernel, strides, dilation_rate, fits, "filters, channels")
    extra = checked_output_padding(output_padding, steps)
    return convolve_transposed(x, kernel, None, steps, padding_mode(padding), data_format, dilation, extra)


def pool_window(
    rank: int, pool_size: Sizes, strides: Sizes | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check a pool's size and strides. By default its windows lie side by side."""
    sizes = arguments.integers("pool_size", pool_size, rank)
    return sizes, sizes if strides is None else arguments.integers("strides", strides, rank)


@operation
def max_pool(
    inputs: Floats,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Return the maximum of each window. Padding never wins."""
    window = pool_window(_spatial_rank(inputs), pool_size, strides)
    return pool(inputs, *window, padding_mode(padding), data_format, average=False)


@operation
def average_pool(
    inputs: Floats,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Return the mean of each window. Padding does not count."""
    window = pool_window(_spatial_rank(inputs), pool_size, strides)
    return pool(inputs, *window, padding_mode(padding), data_format, average=True)

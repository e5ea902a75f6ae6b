"""Channels-last convolutions and their gradients, as products of overlapping windows on the images.

Along a row of an image, a window's cells and channels are adjacent in memory, so nothing has to be unfolded.
"""

from collections.abc import Sequence

import torch

from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.cpu.matmul import FLOAT, are_floats, contraction
from kerasish.compiler.cpu.target import Target
from kerasish.compiler.graph import Call, Operand, same_strides

aten = torch.ops.aten

# Every few pixels meet the whole kernel, so it has to stay in the cache. torch blocks larger ones better.
_MOST_WEIGHTS = 2**17
_LEAST_WIDTH = 4
# The kernel's gradient is summed in this many parts of the batch, which threads can share.
_MOST_PARTS = 16


def lowered(call: Call, target: Target) -> list[Call | Kernel] | None:
    """Return what does a convolution or its backward pass, or None if torch should."""
    if call.name == "convolution":
        images, kernel, bias, *settings = call.args
        outputs = call.results
    elif call.name == "convolution_backward":
        outputs, images, kernel, _, *settings = call.args
    else:
        return None
    strides, padding, dilation, is_transposed, _, groups, *_ = settings
    is_plain = not is_transposed and groups == 1 and len(strides) == len(padding) == len(dilation) == 2
    if not (is_plain and are_floats(call.uses)):
        return None
    most_weights = min(_MOST_WEIGHTS, target.cache // FLOAT.itemsize)
    if kernel.numel > most_weights or outputs.shape[3] < _LEAST_WIDTH or outputs.shape[1] == 1:
        return None
    lowering = _Lowering(strides, padding, dilation)
    images, kernel, outputs = _channels_last(images), kernel.permuted(2, 3, 1, 0), _channels_last(outputs)
    if call.name == "convolution":
        if outputs.stride[3] != 1:
            return None
        lowering.forward(lowering.padded(images), lowering.dense(kernel), bias, outputs)
        return lowering.items
    for_images, for_kernel, for_bias = call.results
    outputs = lowering.dense(outputs)
    if for_images is not None:
        lowering.images_gradient(_channels_last(for_images), kernel, outputs)
    if for_kernel is not None:
        lowering.kernel_gradient(lowering.padded(images), for_kernel.permuted(2, 3, 1, 0), outputs)
    if for_bias is not None:
        per_image = _fresh(outputs.shape[0], outputs.shape[3])
        lowering.items += [_sum(outputs, [1, 2], per_image), _sum(per_image, [0], for_bias)]
    return lowering.items


class _Lowering:
    """Collects in `items` the calls and kernels that take the place of one convolution."""

    def __init__(self, strides: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> None:
        self.strides, self.padding, self.dilation = strides, padding, dilation
        self.items: list[Call | Kernel] = []

    def forward(self, images: Operand, kernel: Operand, bias: Operand | None, outputs: Operand) -> None:
        batch, height, width, filters = outputs.shape
        (image, row, pixel), window, cells = self._windows(images, kernel)
        outer = batch, height, *window.shape
        left = images.with_layout((*outer, width, cells), (image, row, *window.stride, pixel, 1))
        right = kernel.with_layout((*outer, cells, filters), (0, 0, *kernel.stride[:2], filters, 1))
        self.items.append(contraction(outputs, bias, left, right))

    def images_gradient(self, result: Operand, kernel: Operand, outputs: Operand) -> None:
        """Each cell of the window adds its share to the pixels that it read."""
        batch, height, width, filters = outputs.shape
        canvas, inside = self._canvas(result)
        if is_direct := not any(self.padding) and result.stride == canvas.stride:
            canvas = result
        kernel = self.dense(kernel.permuted(0, 1, 3, 2))
        image, row, pixel, _ = canvas.stride
        (row_step, pixel_step), (row_gap, pixel_gap) = self.strides, self.dilation
        outer, channels = (batch, *kernel.shape[:2], height), kernel.shape[3]
        strides = image, row * row_gap, pixel * pixel_gap, row * row_step, pixel * pixel_step, 1
        out = canvas.with_layout((*outer, width, channels), strides)
        left = outputs.with_layout((*outer, width, filters), (outputs.stride[0], 0, 0, *outputs.stride[1:]))
        right = kernel.with_layout((*outer, filters, channels), (0, *kernel.stride[:2], 0, channels, 1))
        self.items += [_zeroed(canvas), contraction(out, out, left, right)]
        if not is_direct:
            self.items.append(Call.copy(result, inside))

    def kernel_gradient(self, images: Operand, result: Operand, outputs: Operand) -> None:
        batch, height, width, filters = outputs.shape
        count = next(count for count in range(min(batch, _MOST_PARTS), 0, -1) if batch % count == 0)
        parts, total, share = _fresh(count, *result.shape), _fresh(*result.shape), batch // count
        (image, row, pixel), window, cells = self._windows(images, result)
        outer = count, share, *window.shape
        out = parts.with_layout((*outer, cells, filters), (total.numel, 0, *total.stride[:2], filters, 1))
        left = images.with_layout(
            (*outer, height, cells, width), (image * share, image, *window.stride, row, 1, pixel)
        )
        right = outputs.with_layout(
            (*outer, height, width, filters),
            (outputs.stride[0] * share, outputs.stride[0], 0, 0, *outputs.stride[1:]),
        )
        self.items += [_zeroed(parts), contraction(out, out, left, right)]
        self.items += [_sum(parts, [0], total), Call.copy(result, total)]

    def dense(self, operand: Operand) -> Operand:
        """Return the tensor with contiguous strides, copying it if need be."""
        copy = _fresh(*operand.shape)
        if same_strides(operand.shape, operand.stride, copy.stride):
            return operand.with_layout(copy.shape, copy.stride)
        self.items.append(Call.copy(copy, operand))
        return copy

    def padded(self, images: Operand) -> Operand:
        if not any(self.padding):
            return self.dense(images)
        canvas, inside = self._canvas(images)
        self.items += [_zeroed(canvas), Call.copy(inside, images)]
        return canvas

    def _canvas(self, images: Operand) -> tuple[Operand, Operand]:
        """Return room for the images and their padding, and the part of it that the images take."""
        (batch, height, width, channels), (top, left) = images.shape, self.padding
        canvas = _fresh(batch, height + 2 * top, width + 2 * left, channels)
        offset = top * canvas.stride[1] + left * canvas.stride[2]
        return canvas, Operand(canvas.memory, offset, images.shape, canvas.stride, FLOAT)

    def _windows(self, images: Operand, kernel: Operand) -> tuple[tuple[int, int, int], Operand, int]:
        """Return the strides from window to window, a window's runs of adjacent numbers, and their length."""
        image, row, pixel, _ = images.stride
        rows, columns, channels, _ = kernel.shape
        (row_step, pixel_step), (row_gap, pixel_gap) = self.strides, self.dilation
        runs, cells = (1, columns * channels) if pixel_gap == 1 else (columns, channels)
        window = images.with_layout((rows, runs), (row * row_gap, pixel * pixel_gap))
        return (image, row * row_step, pixel * pixel_step), window, cells


def _channels_last(images: Operand) -> Operand:
    return images.permuted(0, 2, 3, 1)


def _fresh(*shape: int) -> Operand:
    return Operand.fresh(shape, FLOAT, torch.device("cpu"))


def _zeroed(operand: Operand) -> Call:
    return Call(aten.zero_.default, (operand,), changes=(operand,))


def _sum(operand: Operand, axes: list[int], result: Operand) -> Call:
    return Call(aten.sum.dim_IntList, (operand, axes), results=result)

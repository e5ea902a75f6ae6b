"""Channels-last convolutions and their gradients, as products of overlapping windows on the images.

Along a row of an image, a window's cells and channels are adjacent in memory, so nothing has to be unfolded.
"""

import math
from typing import NamedTuple

import torch

from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.cpu.matmul import FLOAT, contraction
from kerasish.compiler.cpu.target import Target
from kerasish.compiler.graph import Call, Operand

aten = torch.ops.aten

# Every few pixels meet the whole kernel, so it has to stay in the cache. torch blocks larger ones better.
_MOST_WEIGHTS = 2**17
_LEAST_WIDTH = 4
# The kernel's gradient is summed in this many parts of the batch, which threads can share.
_MOST_PARTS = 16

Items = list[Call | Kernel]


class _Geometry(NamedTuple):
    strides: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


def lowered(call: Call, target: Target) -> Items | None:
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
    if not (is_plain and all(op.dtype is FLOAT and op.is_cpu and op.numel for op in call.uses)):
        return None
    most_weights = min(_MOST_WEIGHTS, target.cache // FLOAT.itemsize)
    if kernel.numel > most_weights or outputs.shape[3] < _LEAST_WIDTH or outputs.shape[1] == 1:
        return None
    items: Items = []
    geometry = _Geometry(tuple(strides), tuple(padding), tuple(dilation))
    images, kernel, outputs = _channels_last(images), kernel.permuted(2, 3, 1, 0), _channels_last(outputs)
    if call.name == "convolution":
        if outputs.stride[3] != 1:
            return None
        _forward(items, _padded(items, images, geometry), _dense(items, kernel), bias, outputs, geometry)
        return items
    for_images, for_kernel, for_bias = call.results
    outputs = _dense(items, outputs)
    if for_images is not None:
        _images_gradient(items, _channels_last(for_images), kernel, outputs, geometry)
    if for_kernel is not None:
        _kernel_gradient(
            items, _padded(items, images, geometry), for_kernel.permuted(2, 3, 1, 0), outputs, geometry
        )
    if for_bias is not None:
        per_image = _like(outputs, (outputs.shape[0], outputs.shape[3]))
        items += [_sum(outputs, [1, 2], per_image), _sum(per_image, [0], for_bias)]
    return items


def _forward(
    items: Items,
    images: Operand,
    kernel: Operand,
    bias: Operand | None,
    outputs: Operand,
    geometry: _Geometry,
) -> None:
    batch, height, width, filters = outputs.shape
    (image, row, pixel), window, cells = _windows(images, kernel, geometry)
    left = images.with_layout(
        (batch, height, *window.shape, width, cells), (image, row, *window.stride, pixel, 1)
    )
    right = kernel.with_layout(
        (batch, height, *window.shape, cells, filters), (0, 0, *kernel.stride[:2], filters, 1)
    )
    items.append(contraction(outputs, bias, left, right))


def _images_gradient(
    items: Items, result: Operand, kernel: Operand, outputs: Operand, geometry: _Geometry
) -> None:
    """Each cell of the window adds its share to the pixels that it read."""
    batch, height, width, filters = outputs.shape
    is_direct = not any(geometry.padding) and result == result.with_layout(
        result.shape, _like(result, result.shape).stride
    )
    canvas = result if is_direct else _like(result, _padded_shape(result, geometry))
    kernel = _dense(items, kernel.permuted(0, 1, 3, 2))
    image, row, pixel, _ = canvas.stride
    (row_step, pixel_step), (row_gap, pixel_gap) = geometry.strides, geometry.dilation
    outer, channels = (batch, *kernel.shape[:2], height), kernel.shape[3]
    out = canvas.with_layout(
        (*outer, width, channels),
        (image, row * row_gap, pixel * pixel_gap, row * row_step, pixel * pixel_step, 1),
    )
    left = outputs.with_layout((*outer, width, filters), (outputs.stride[0], 0, 0, *outputs.stride[1:]))
    right = kernel.with_layout((*outer, filters, channels), (0, *kernel.stride[:2], 0, *kernel.stride[2:]))
    items += [_zeroed(canvas), contraction(out, out, left, right)]
    if not is_direct:
        items.append(Call.copy(result, _inside(canvas, result, geometry)))


def _kernel_gradient(
    items: Items, images: Operand, result: Operand, outputs: Operand, geometry: _Geometry
) -> None:
    batch, height, width, filters = outputs.shape
    count = next(count for count in range(min(batch, _MOST_PARTS), 0, -1) if batch % count == 0)
    parts = _like(result, (count, *result.shape))
    (image, row, pixel), window, cells = _windows(images, result, geometry)
    outer, share = (count, batch // count, *window.shape), batch // count
    out = parts.with_layout((*outer, cells, filters), (parts.stride[0], 0, *parts.stride[1:3], filters, 1))
    left = images.with_layout(
        (*outer, height, cells, width), (image * share, image, *window.stride, row, 1, pixel)
    )
    right = outputs.with_layout(
        (*outer, height, width, filters),
        (outputs.stride[0] * share, outputs.stride[0], 0, 0, *outputs.stride[1:]),
    )
    total = _like(result, result.shape)
    items += [
        _zeroed(parts),
        contraction(out, out, left, right),
        _sum(parts, [0], total),
        Call.copy(result, total),
    ]


def _windows(
    images: Operand, kernel: Operand, geometry: _Geometry
) -> tuple[tuple[int, int, int], Operand, int]:
    """Return the strides from window to window, a window's runs of adjacent numbers, and their length."""
    image, row, pixel, _ = images.stride
    rows, columns, channels, _ = kernel.shape
    (row_step, pixel_step), (row_gap, pixel_gap) = geometry.strides, geometry.dilation
    runs, cells = (1, columns * channels) if pixel_gap == 1 else (columns, channels)
    return (
        (image, row * row_step, pixel * pixel_step),
        images.with_layout((rows, runs), (row * row_gap, pixel * pixel_gap)),
        cells,
    )


def _channels_last(images: Operand) -> Operand:
    return images.permuted(0, 2, 3, 1)


def _like(operand: Operand, shape: tuple[int, ...]) -> Operand:
    return Operand.fresh(shape, operand.dtype, operand.memory.device)


def _dense(items: Items, operand: Operand) -> Operand:
    """Return the tensor with contiguous strides, copying it if need be."""
    copy = _like(operand, operand.shape)
    if all(
        size == 1 or a == b for size, a, b in zip(operand.shape, operand.stride, copy.stride, strict=True)
    ):
        return operand.with_layout(copy.shape, copy.stride)
    items.append(Call.copy(copy, operand))
    return copy


def _padded_shape(images: Operand, geometry: _Geometry) -> tuple[int, ...]:
    return tuple(
        size + 2 * margin for size, margin in zip(images.shape, (0, *geometry.padding, 0), strict=True)
    )


def _inside(canvas: Operand, images: Operand, geometry: _Geometry) -> Operand:
    offset = sum(map(math.prod, zip(geometry.padding, canvas.stride[1:3], strict=True)))
    return Operand(canvas.memory, offset, images.shape, canvas.stride, canvas.dtype)


def _padded(items: Items, images: Operand, geometry: _Geometry) -> Operand:
    if not any(geometry.padding):
        return _dense(items, images)
    canvas = _like(images, _padded_shape(images, geometry))
    items += [_zeroed(canvas), Call.copy(_inside(canvas, images, geometry), images)]
    return canvas


def _zeroed(operand: Operand) -> Call:
    return Call(aten.zero_.default, (operand,), changes=(operand,))


def _sum(operand: Operand, axes: list[int], result: Operand) -> Call:
    return Call(aten.sum.dim_IntList, (operand, axes), results=result)

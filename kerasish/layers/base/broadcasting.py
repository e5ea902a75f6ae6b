"""Lining up the axes, shapes and masks of several tensors, where sizes may be unknown."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kerasish.core.tensors import Shape
from kerasish.ops.dispatch import Axes


def stored_axes(axis: Axes) -> Axes:
    """Return an `axis` argument as a layer keeps it: several axes become a tuple."""
    return tuple(axis) if isinstance(axis, Sequence) else axis


def common_shape(shapes: Sequence[Shape], broadcast: bool = True) -> Shape | None:
    """Return the shape that all of these can have, or None if there is none. Sizes of 1 may `broadcast`."""
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        return None
    common = []
    for sizes in zip(*shapes, strict=True):
        fixed = [size for size in sizes if size is not None and not (broadcast and size == 1)]
        if any(size != fixed[0] for size in fixed):
            return None
        common.append(fixed[0] if fixed else None if any(size is None for size in sizes) else 1)
    return tuple(common)


def with_trailing_axes(mask: Tensor, rank: int) -> Tensor:
    """Give a padding mask, which covers a tensor's first axes, axes of size 1 up to this rank."""
    return mask.reshape(*mask.shape, *[1] * (rank - mask.ndim))


def where_real(mask: Tensor | None, values: Tensor, otherwise: Tensor | int = 0) -> Tensor:
    """Replace the padding in `values`, if there is a mask."""
    return values if mask is None else torch.where(with_trailing_axes(mask, values.ndim), values, otherwise)


def padding_mask(mask: Tensor, shape: Sequence[int], name: str = "mask") -> Tensor:
    """Return a padding mask as booleans that broadcast to `shape`."""
    return fitted_mask(with_trailing_axes(mask, len(shape)), shape, name).bool()


def fitted_mask(mask: Tensor, shape: Sequence[int], name: str = "mask") -> Tensor:
    """Refuse a mask that does not broadcast to `shape`, or that would make it larger."""
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(size != full and size != 1 for size, full in pairs):
        raise ValueError(
            f"`{name}` must broadcast to shape {tuple(shape)}, but lines up with it as {tuple(mask.shape)}."
        )
    return mask

"""Functions that rearrange, join, split, repeat and pad."""

import numbers
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kerasish.core import arguments
from kerasish.core.propagation import keeping_logits
from kerasish.ops.dispatch import Axes, Operand, as_tensor, axes_of, operation, promoted, sizes_of


@operation
def reshape(x: Tensor, newshape: Sequence[int | None] | int) -> Tensor:
    """Return the same elements in another shape, of which one size may be -1.

    None, as `shape` gives for a symbolic tensor, stands for -1 too. Beside another unknown size, a leading None
    keeps the size of its axis.
    """
    if isinstance(newshape, (list, tuple)) and any(size is None for size in newshape):
        sizes = [-1 if size is None else size for size in newshape]
        for axis in range(min(sizes.count(-1) - 1, x.ndim)):
            if newshape[axis] is not None:
                break
            sizes[axis] = x.shape[axis]
        newshape = sizes
    return keeping_logits(Tensor.reshape, x, sizes_of(newshape))


@operation
def ravel(x: Tensor) -> Tensor:
    """Return the elements as a vector."""
    return keeping_logits(Tensor.flatten, x)


@operation
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in the given order, or reverse them."""
    return x.permute(tuple(reversed(range(x.ndim)) if axes is None else axes))


@operation
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    return x.transpose(axis1, axis2)


@operation
def moveaxis(x: Tensor, source: Axes, destination: Axes) -> Tensor:
    """Move axes to new places, keeping the others in order."""
    return x.movedim(axes_of(source, x.ndim), axes_of(destination, x.ndim))


@operation
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Insert axes of size 1, numbered as they are in the result."""
    for position in sorted(axes_of(axis, x.ndim + len(sizes_of(axis)))):
        x = x.unsqueeze(position)
    return x


@operation
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Remove the given axes of size 1, or all such axes."""
    axes = axes_of(axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"Cannot squeeze axis {axis} of shape {tuple(x.shape)}: its size is not 1.")
    return x.squeeze(axes)


@operation
def broadcast_to(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Stretch axes of size 1, and add leading ones, to reach a shape. None keeps the size of its axis."""
    if isinstance(shape, (list, tuple)):
        shape = [-1 if size is None else size for size in shape]
    return x.expand(sizes_of(shape))


@operation
def concatenate(xs: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """Join tensors along one of their axes. None flattens them first."""
    parts = promoted(*xs)
    if axis is None:
        return torch.cat([part.flatten() for part in parts])
    return keeping_logits(torch.cat, parts, axis)


@operation
def append(x1: Operand, x2: Operand, axis: int | None = None) -> Tensor:
    """Join two tensors along an axis. None flattens them first."""
    return concatenate([x1, x2], axis)


@operation
def stack(x: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return keeping_logits(torch.stack, promoted(*x), axis)


@operation
def hstack(xs: Sequence[Operand]) -> Tensor:
    """Join tensors along their second axis, or vectors end to end."""
    return keeping_logits(torch.hstack, promoted(*xs))


@operation
def vstack(xs: Sequence[Operand]) -> Tensor:
    """Join tensors along their first axis, with vectors as rows."""
    return keeping_logits(torch.vstack, promoted(*xs))


@operation
def unstack(x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    """Return the slices along an axis, of which there must be `num` if that is given."""
    if num is not None and num != x.shape[axis]:
        raise ValueError(f"`num` is {num}, but axis {axis} of shape {tuple(x.shape)} has another size.")
    return list(x.unbind(axis))


@operation
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut an axis into equal sections, or at the given indices."""
    cuts = indices_or_sections
    if hasattr(cuts, "dtype"):
        cuts = np.asarray(cuts).tolist()
    if isinstance(cuts, int) and (cuts < 1 or x.shape[axis] % cuts):
        raise ValueError(f"Axis {axis} of shape {tuple(x.shape)} does not split into {cuts} equal sections.")
    return list(x.tensor_split(cuts, axis))


@operation
def tile(x: Tensor, repeats: Sequence[int] | int) -> Tensor:
    """Repeat the whole tensor along each axis."""
    return x.tile(sizes_of(repeats))


@operation
def repeat(x: Tensor, repeats: Operand, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis, or in the flattened tensor."""
    counts = repeats if isinstance(repeats, (int, torch.SymInt)) else as_tensor(repeats, x.device)
    return x.repeat_interleave(counts, axis)


@operation
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverse the given axes, or all of them."""
    return keeping_logits(Tensor.flip, x, axes_of(axis, x.ndim))


@operation
def roll(x: Tensor, shift: Sequence[int] | int, axis: Axes = None) -> Tensor:
    """Shift elements along axes, or through the flattened tensor, wrapping round at the end."""
    if axis is None:
        return x.roll(sum(sizes_of(shift)))
    shifts, axes = sizes_of(shift), axes_of(axis, x.ndim)
    return x.roll(
        shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes
    )


@operation
def pad(x: Tensor, pad_width: Operand, mode: str = "constant", constant_values: Operand = None) -> Tensor:
    """Extend each axis by (before, after) cells: with a constant, or by mirroring.

    "symmetric" repeats the edge in its mirror image, and "reflect" does not.
    """
    arguments.one_of("mode", mode, ("constant", "reflect", "symmetric"))
    pairs = _pairs(pad_width, x.ndim)
    if mode == "constant":
        widths = [width for pair in reversed(pairs) for width in pair]
        return functional.pad(x, widths, value=0 if constant_values is None else constant_values)
    if constant_values is not None:
        raise ValueError(f"`constant_values` needs mode 'constant', but the mode is {mode!r}.")
    repeated = int(mode == "symmetric")
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            size = x.shape[axis]
            period = max(2 * (size - 1 + repeated), 1)
            phases = torch.arange(-before, size + after, device=x.device) % period
            x = x.index_select(axis, torch.minimum(phases, period - repeated - phases))
    return x


def _pairs(pad_width: Operand, rank: int) -> list[tuple[int, ...]]:
    rows = sizes_of(pad_width)
    pairs = [
        sizes_of(row) for row in ([rows] if isinstance(rows[0], (numbers.Integral, torch.SymInt)) else rows)
    ]
    pairs = [pair * 2 if len(pair) == 1 else pair for pair in (pairs * rank if len(pairs) == 1 else pairs)]
    if len(pairs) != rank or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(
            f"`pad_width` needs a (before, after) pair of at least 0 for each of {rank} axes, "
            f"or one for all, but got {pad_width!r}."
        )
    return pairs

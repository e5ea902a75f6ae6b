"""Functions that select, place and sort elements."""

import builtins
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.propagation import masks
from kerasish.ops.dispatch import Operand, as_tensor, axes_of, operation, promoted


@operation
def where(condition: Tensor, x1: Operand = None, x2: Operand = None) -> Any:
    """Take x1 where the condition holds and x2 elsewhere. Without them, this is `nonzero`."""
    if x1 is None and x2 is None:
        return nonzero(condition).long()
    if x1 is None or x2 is None:
        raise ValueError("`where` needs both `x1` and `x2`, or neither.")
    x1, x2 = promoted(x1, x2, device=condition.device)
    return torch.where(condition.bool(), x1, x2)


@operation
def nonzero(x: Tensor) -> Tensor:
    """Return the indices of the elements that are not zero, with a row for each axis."""
    return torch.atleast_1d(x).nonzero().T.int()


@operation
def get_item(x: Tensor, key: Any) -> Tensor:
    """Return x[key]. Unlike torch's indexing, a slice may have a negative step."""
    keys = list(key) if isinstance(key, tuple) else [key]
    for position, item in enumerate(keys):
        if isinstance(item, builtins.slice) and item.step is not None and item.step < 0:
            if any(other is Ellipsis for other in keys[:position]):
                axis = -sum(map(_axes_used, keys[position:]))
            else:
                axis = sum(map(_axes_used, keys[:position]))
            x = x.flip(axis)
            start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
            keys[position] = builtins.slice(start, stop, -item.step)
    return x[tuple(keys)]


def _axes_used(key: object) -> int:
    if key is None or isinstance(key, builtins.slice):
        return int(key is not None)
    index = as_tensor(key)
    return index.ndim if index.dtype is torch.bool else 1


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. Those out of range stay so, for torch to refuse."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


@operation
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """Replace an axis by the slices at these indices. None means the flattened tensor."""
    if axis is None:
        x, axis = x.flatten(), 0
    (axis,) = axes_of(axis, x.ndim)
    taken = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operation
def take_along_axis(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """Pick elements along an axis, by indices that broadcast against the other axes."""
    if axis is None:
        return take(x, indices.flatten())
    if indices.ndim != x.ndim:
        raise ValueError(f"Indices of shape {tuple(indices.shape)} need the rank of x, {x.ndim}.")
    x, indices = x.movedim(axis, -1), _from_start(indices, x.shape[axis]).movedim(axis, -1)
    rest = torch.broadcast_tensors(x[..., :1], indices[..., :1])[0].shape[:-1]
    return x.expand(*rest, -1).gather(-1, indices.expand(*rest, -1)).movedim(-1, axis)


def _block(shape: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> tuple[builtins.slice, ...]:
    block = []
    for full, start, size in zip(shape, starts, sizes, strict=False):
        start = start + full if start < 0 else start
        stop = full if size is None or size == -1 else start + size
        if 0 <= start <= stop <= full:
            block.append(builtins.slice(start, stop))
    if not len(block) == len(starts) == len(sizes):
        raise ValueError(
            f"A block of shape {tuple(sizes)} at {tuple(starts)} does not fit into shape {tuple(shape)}."
        )
    return tuple(block)


@operation
def slice(inputs: Tensor, start_indices: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return the block of this shape that begins at `start_indices`. A size of -1 reaches to the end."""
    return inputs[_block(inputs.shape, start_indices, shape)]


@operation
def slice_update(inputs: Tensor, start_indices: Sequence[int], updates: Tensor) -> Tensor:
    """Return a copy with the block that begins at `start_indices` replaced."""
    result = inputs.clone()
    result[_block(inputs.shape, start_indices, updates.shape)] = updates
    return result


@operation
def scatter(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros of this shape, with each value added at its row of `indices`."""
    return scatter_update(values.new_zeros(tuple(shape)), indices, values, "add")


@operation
def scatter_update(inputs: Tensor, indices: Tensor, updates: Tensor, reduction: str | None = None) -> Tensor:
    """Return a copy with each update written at its row of `indices`, or added there for "add"."""
    arguments.one_of("reduction", reduction, (None, "add"))
    return inputs.index_put(indices.long().unbind(-1), updates.to(inputs.dtype), reduction == "add")


@operation
def sort(x: Tensor, axis: int | None = -1) -> Tensor:
    """Sort in rising order along an axis. None means the flattened tensor."""
    return (x.flatten() if axis is None else x).sort(axis or 0).values


@operation
def argsort(x: Tensor, axis: int | None = -1) -> Tensor:
    """Return the indices that sort an axis, with equal elements staying in order."""
    return (x.flatten() if axis is None else x).argsort(dim=axis or 0, stable=True).int()


@operation
def top_k(x: Tensor, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """Return the k largest values of the last axis, and their indices. If stable, the first of a tie wins.

    Along the steps of a masked tensor, ties come in any order.
    """
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"Cannot take the top {k} from the last axis of shape {tuple(x.shape)}.")
    values, indices = x.topk(k, sorted=sorted or is_stable)
    # Along masked steps, looking the values up again would find padding.
    if is_stable and k and not masks.is_irregular(x):
        # Which of the tied come first is open only for the last value. A whole sort would be far slower.
        last = values[..., -1:]
        # NaN ties with NaN. `isnan` would not export for integers.
        is_tied, in_x = ((part == last) | ((part != part) & (last != last)) for part in (values, x))
        first_tied = torch.searchsorted(in_x.cumsum(-1).contiguous(), is_tied.cumsum(-1).contiguous())
        indices = first_tied.where(is_tied, indices).sort().values
        values, order = x.gather(-1, indices).sort(descending=True, stable=True)
        indices = indices.gather(-1, order)
    return values, indices


@operation
def in_top_k(targets: Tensor, predictions: Tensor, k: int) -> Tensor:
    """Return whether fewer than k classes score above the target's. A NaN score is never in."""
    scores = predictions.gather(-1, targets.long().unsqueeze(-1))
    return ((predictions > scores).sum(-1) < k) & ~scores.squeeze(-1).isnan()


@operation
def searchsorted(
    sorted_sequence: Operand, values: Operand, side: Literal["left", "right"] = "left"
) -> Tensor:
    """Return where each value would go in a sorted vector."""
    sequence, values = (part.contiguous() for part in promoted(sorted_sequence, values))
    return torch.searchsorted(sequence, values, out_int32=True, side=side)


@operation
def tril(x: Tensor, k: int = 0) -> Tensor:
    """Zero what is above diagonal k of the last two axes."""
    return x.tril(k)


@operation
def triu(x: Tensor, k: int = 0) -> Tensor:
    """Zero what is below diagonal k of the last two axes."""
    return x.triu(k)


@operation
def diag(x: Tensor, k: int = 0) -> Tensor:
    """Return diagonal k of a matrix, or the matrix that has a vector there."""
    return x.diag(k)


@operation
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Replace two axes by their diagonal, which goes last."""
    return x.diagonal(offset, axis1, axis2)

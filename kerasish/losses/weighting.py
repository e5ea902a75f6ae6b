"""Lining up targets, sample weights and masks with the values that they belong to. Metrics use this too."""

from collections.abc import Sequence

import torch
from torch import Tensor


def without_trailing_ones(shape: Sequence[int]) -> tuple[int, ...]:
    """Return (n,) for (n,), (n, 1) and (n, 1, 1)."""
    shape = tuple(shape)
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def shaped_like(y_true: Tensor, shape: Sequence[int], owner: str, hint: str = "") -> Tensor:
    """Give targets the outputs' shape, if they are one number or differ only by trailing axes of size 1."""
    if y_true.shape == shape:
        return y_true
    if y_true.ndim == 0:
        return y_true.expand(*shape)
    if without_trailing_ones(y_true.shape) != without_trailing_ones(shape):
        raise ValueError(
            f"'{owner}' needs targets of the outputs' shape {tuple(shape)}, but got {tuple(y_true.shape)}. "
            + (hint or "Reshape the targets, or give the last layer one unit for each target value.")
        )
    return y_true.reshape(shape)


def as_labels(y_true: Tensor, shape: Sequence[int], axis: int, owner: str) -> Tensor:
    """Shape class labels like outputs of `shape` without their class axis."""
    expected = list(shape)
    del expected[axis]
    if list(y_true.shape) == expected:
        return y_true
    if y_true.ndim == len(shape) and y_true.shape[axis] == 1:
        y_true = y_true.squeeze(axis)
    if without_trailing_ones(y_true.shape) != without_trailing_ones(expected):
        hint = (
            "For one-hot targets use the form without 'sparse', or pass `y.argmax(-1)`."
            if y_true.shape == shape
            else "Give one label for each row of class scores."
        )
        raise ValueError(
            f"'{owner}' needs integer labels of shape {tuple(expected)} for outputs of shape {tuple(shape)}, "
            f"but got {tuple(y_true.shape)}. {hint}"
        )
    return y_true.reshape(expected)


def paired(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Prepare the arguments of a user's function: one type, and no (n,) against (n, 1)."""
    if y_pred.is_floating_point():
        y_true = y_true.to(y_pred.dtype)
    if y_pred.shape == (*y_true.shape, 1):
        return y_true.unsqueeze(-1), y_pred
    if y_true.shape == (*y_pred.shape, 1):
        return y_true.squeeze(-1), y_pred
    return y_true, y_pred


def leading(factor: Tensor, shape: Sequence[int], what: str = "sample weights") -> Tensor:
    """Line weights or a mask up with the first axes of `shape`, where broadcasting would take the last."""
    given = tuple(factor.shape)
    sizes = (*given, *[1] * len(shape))[: len(shape)]
    extra = given[len(shape) :]
    if any(size != 1 for size in extra) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=True)):
        hint = (
            "Give one for each row, or for each row and time step."
            if shape
            else "The function must return one value for each row, not a single number for the whole batch."
        )
        raise ValueError(f"Cannot apply {what} of shape {given} to values of shape {tuple(shape)}. {hint}")
    return factor if sizes == given else factor.reshape(sizes)


def blanked(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the padding. Selecting, unlike multiplying, also stops a NaN, forward and backward."""
    if mask is None:
        return tensor
    return torch.where(leading(mask, tensor.shape, "a mask"), tensor, False)


def both(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Return the mask that keeps what both keep."""
    if mask is None or other is None or mask is other:
        return other if mask is None else mask
    if mask.ndim < other.ndim:
        mask, other = other, mask
    return mask & leading(other, mask.shape, "a mask")


def mask_for(values: Tensor, mask: Tensor | None) -> Tensor | None:
    """Fit a mask to values that may have been reduced over some of its axes already."""
    if mask is None or values.ndim == 0 or values.shape[0] != mask.shape[0]:
        return None
    shared = 1
    while shared < min(mask.ndim, values.ndim) and mask.shape[shared] == values.shape[shared]:
        shared += 1
    return mask if shared == mask.ndim else mask.flatten(shared).any(-1)


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 for a division by 0."""
    empty = denominator == 0
    return (numerator / denominator.masked_fill(empty, 1)).masked_fill(empty, 0)

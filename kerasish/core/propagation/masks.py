"""Reading, combining and attaching masks in one form: `real` has all of a tensor's axes, and broadcasts to it."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from kerasish.core import tags
from kerasish.core.propagation.calls import varying_rank

# A mask is "shifted" if its steps were rolled, or had constants joined on.
Note: TypeAlias = Literal["by hand", "shifted"]


def origin(mask: Tensor) -> Tensor:
    """Return the mask that a layer made, and that this one was cut or moved from."""
    return getattr(mask, "_origin", mask)


def derived(mask: Any, source: Tensor, *notes: Note) -> Tensor:
    """Give `mask` the origin and the notes of `source`, and any further notes."""
    if mask is not origin(source):
        mask._origin, mask._notes = origin(source), {*_notes(source), *notes} if notes else _notes(source)
    return mask


def _notes(mask: Tensor | None) -> Collection[Note]:
    return getattr(mask, "_notes", ())


def is_masked_by_hand(x: object) -> bool:
    """Whether the program has dealt with this padding itself, here or earlier. It then knows what a mean counts."""
    return "by hand" in _notes(tags.get_mask(x)) or "by hand" in _notes(tags.get_fine_mask(x))


def note_masked_by_hand(x: Tensor) -> None:
    """Mark a fresh tensor's masks, which layers then hand on."""
    both = tags.get_mask(x), tags.get_fine_mask(x)
    tags.set_masks(x, *[None if mask is None else derived(mask[...], mask, "by hand") for mask in both])


def real_in(x: Any) -> Tensor | None:
    """Return where a tensor is not padding, or None if it has no mask that fits it."""
    mask = tags.get_mask(x)
    if mask is None or tags.get_fine_mask(x) is not None:
        return tags.get_fine_mask(x)
    if mask.ndim > x.ndim or any(a != b and a != 1 for a, b in zip(mask.shape, x.shape, strict=False)):
        return None
    return derived(mask.bool().reshape((*mask.shape, *[1] * (x.ndim - mask.ndim))), mask)


def is_irregular(x: Any) -> bool:
    """Whether a tensor's last axis is not one of features, which are all padding or all real."""
    mask = tags.get_mask(x)
    return tags.get_fine_mask(x) is not None or (mask is not None and mask.ndim == x.ndim)


def has_steps(real: Tensor) -> bool:
    """Whether a mask varies within a row."""
    return varying_rank(real) > 1


def attach(result: Any, real: Tensor | None, only_fine: bool = False) -> Any:
    """Put `real` on a fresh tensor, as a mask of its first axes as far as that can tell."""
    if real is None or not isinstance(result, Tensor) or isinstance(result, torch.nn.Parameter):
        return result
    shape, rank = result.shape, min(varying_rank(real), max(result.ndim - 1, 2))
    rank = max(rank, 2 if result.ndim > 2 and shape[1] == 1 else min(result.ndim, 1))
    is_exact = varying_rank(real) <= rank
    head = real.reshape(real.shape[:rank]) if is_exact else real.flatten(rank).any(-1)
    # To the layers over steps, a mask of whole rows means nothing.
    if only_fine or (rank < 2 < result.ndim) or not (is_exact or has_steps(head)):
        tags.set_masks(result, None, real)
    elif result.ndim:
        tags.set_masks(result, derived(head.expand(shape[:rank]), real), None if is_exact else real)
    return result


def remaining(x: Tensor, before: Tensor, after: Tensor, result: Tensor) -> Tensor | None:
    """Return `after`, unless the steps are gone. One step that is picked, or a total of them, is never padding."""
    was_one_step = result.ndim <= 2 < x.ndim and after.numel() == x.shape[0]
    is_gone = not has_steps(after) and (after.numel() < before.numel() or was_one_step)
    return None if is_gone else derived(after, before)


def combined(reals: Sequence[Tensor]) -> Tensor | None:
    """Return the mask of a result that is computed from tensors with these masks, element by element.

    Of two different sequences, a step is real if it is in either. Two parts of one sequence, or two axes of
    steps, are needed both. A step's shifted neighbours yield to the step, and a mask of whole rows to one of steps.
    """

    def pair(first: Tensor, second: Tensor) -> Tensor:
        if first.shape == second.shape and origin(first) is not origin(second):
            return first | second
        is_shifted = "shifted" in _notes(first)
        if first.shape == second.shape and is_shifted != ("shifted" in _notes(second)):
            return second if is_shifted else first
        return derived(first & second, first)

    return functools.reduce(pair, list(filter(has_steps, reals)) or reals) if reals else None


def filled(x: Tensor, real: Tensor | None, value: float | Tensor = 0) -> Tensor:
    """Return floats with `value` for their padding."""
    return x if real is None or not x.is_floating_point() else torch.where(real, x, value)


def as_choices(scores: Tensor, axis: int, are_logits: bool = True) -> Tensor:
    """If the classes along `axis` are masked steps, rule out those that are padding, and mask whole rows."""
    mask = tags.get_mask(scores)
    if mask is None or mask.ndim != scores.ndim or not scores.is_floating_point():
        return scores
    allowed = filled(scores, mask, torch.finfo(scores.dtype).min if are_logits else 0)
    return tags.with_mask(allowed, mask.any(axis))


def of_windows(real: Tensor, axis: int, width: int, stride: int = 1) -> Tensor:
    """Return which windows along an axis are real: the full ones, or in too short a row the fullest.

    A `width` below 1 stands for windows that reach beyond both ends, so that the real steps spread.
    """
    steps = real.movedim(axis, -1)
    if width < 1:
        steps = torch.nn.functional.pad(steps, (1 - width, 1 - width))
    span = max(width, 2 - width)
    count = steps.shape[-1] - span + 1
    counts = functools.reduce(torch.add, (steps[..., i : i + count : stride].int() for i in range(span)))
    is_real = counts > 0 if width <= 1 else counts == counts.amax(-1, keepdim=True).clamp(min=1)
    return is_real.movedim(-1, axis)

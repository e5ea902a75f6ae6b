"""How a layer with a mixed policy runs: under torch's autocast, which it switches on or off for itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kerasish.core import tags
from kerasish.core.owned import topology_of
from kerasish.layers.base.context import context
from kerasish.layers.base.tracking import states_in


@contextlib.contextmanager
def computing_in(half_dtype: torch.dtype | None, device: torch.device) -> Iterator[None]:
    """Run products and convolutions in a 16-bit type, or with None as their operands are."""
    outer, context.half_dtype = context.half_dtype, half_dtype
    try:
        # A cached copy of a weight would outlive its update, or be missing from a recording.
        with torch.autocast(device.type, half_dtype, enabled=half_dtype is not None, cache_enabled=False):
            yield
    finally:
        context.half_dtype = outer


def half_dtype_of(layer: Any) -> torch.dtype | None:
    """Return the 16-bit type of a layer's inputs and outputs. None if a layer inside it needs them unrounded."""
    half_dtype = layer.kerasish_state.half_dtype
    if half_dtype is None or topology_of(layer):  # A model rounds nothing itself: its layers do.
        return None
    return half_dtype if all(state.half_dtype is half_dtype for state in states_in(layer)) else None


def as_type(value: Any, dtype: torch.dtype) -> Any:
    """Return a float tensor in another type, with its mask and logits. Anything else is left alone."""
    if not (isinstance(value, Tensor) and value.is_floating_point()) or value.dtype is dtype:
        return value
    return tags.converted(value, value.device, dtype)

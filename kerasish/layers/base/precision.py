"""How a layer with a mixed policy runs: under torch's autocast, which it switches on or off for itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kerasish.core import tags
from kerasish.layers.base.calling import context


@contextlib.contextmanager
def computing_in(narrow: torch.dtype | None, device: torch.device) -> Iterator[None]:
    """Run products and convolutions in a 16-bit type, or with None as their operands are."""
    outer, context.narrow = context.narrow, narrow
    try:
        # A cached copy of a weight would outlive its update, or be missing from a recording.
        with torch.autocast(device.type, narrow, enabled=narrow is not None, cache_enabled=False):
            yield
    finally:
        context.narrow = outer


def as_type(value: Any, dtype: torch.dtype) -> Any:
    """Return a float tensor in another type, with its mask and logits. Anything else is left alone."""
    if not (isinstance(value, Tensor) and value.is_floating_point()) or value.dtype is dtype:
        return value
    return tags.converted(value, value.device, dtype)


def widened(value: Any) -> Any:
    """Return a 16-bit tensor as float32, for sums and comparisons that must not be rounded."""
    return as_type(value, torch.float32) if isinstance(value, Tensor) and value.itemsize == 2 else value

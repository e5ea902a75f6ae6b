"""A switch for fused kernels, some of which have no second derivative."""

import contextlib
import threading
from collections.abc import Iterator

from torch.nn.attention import SDPBackend, sdpa_kernel


class _Switch(threading.local):
    def __init__(self) -> None:
        self.is_on = True


_switch = _Switch()


def is_fused() -> bool:
    """Whether layers may use fused kernels in this thread."""
    return _switch.is_on


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Inside a `with` block, compute recurrent layers and attention from plain operations.

    The results are the same up to rounding, and can be differentiated twice. Recurrent layers switch in this
    thread only; torch's choice of attention kernel holds for the whole process.
    """
    before, _switch.is_on = _switch.is_on, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _switch.is_on = before

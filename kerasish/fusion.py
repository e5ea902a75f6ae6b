"""How this thread runs a model: with fused kernels or plain ones, and whether it is being recorded."""

import contextlib
import threading
from collections.abc import Iterator

from torch.nn.attention import SDPBackend, sdpa_kernel

from kerasish.core import threads


class _Switch(threading.local):
    def __init__(self) -> None:
        self.is_on = True
        self.is_recording = False


_switch = _Switch()
_plain_attention = threads.SharedSetting(lambda: sdpa_kernel(SDPBackend.MATH))


def is_fused() -> bool:
    """Whether layers may use fused kernels in this thread."""
    return _switch.is_on


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Inside a `with` block, compute recurrent layers and attention from plain operations.

    The results are the same up to rounding, and can be differentiated twice. Recurrent layers switch in this
    thread only; torch's choice of attention kernel holds for the whole process, until the last thread leaves.
    """
    with unfused_layers(), _plain_attention:
        yield


@contextlib.contextmanager
def unfused_layers() -> Iterator[None]:
    """The part of `unfused` that concerns this thread alone. A recording spells out attention by itself."""
    before, _switch.is_on = _switch.is_on, False
    try:
        yield
    finally:
        _switch.is_on = before


class Unrecordable(Exception):
    """A function does something that replaying its kernels would not repeat."""


def is_recording() -> bool:
    """Whether this thread is being recorded."""
    return _switch.is_recording


def refuse_recording(reason: str) -> None:
    """Say that the calling code has to run as Python at every step. Outside a recording this does nothing."""
    if _switch.is_recording:
        raise Unrecordable(reason)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Mark a `with` block as one that is being recorded."""
    before, _switch.is_recording = _switch.is_recording, True
    try:
        yield
    finally:
        _switch.is_recording = before

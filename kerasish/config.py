"""Process-wide defaults: the float type, the fuzz factor, the image layout and the device."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kerasish.core import arguments, torch_private

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
DATA_FORMATS = ("channels_last", "channels_first")

_floatx = "float32"
_epsilon = 1e-7
_image_data_format = "channels_last"
_device: torch.device | None = None

# Keras's names for `global_policy` and `set_global_policy`. `mixed_precision` binds them, as it builds on this.
dtype_policy: Callable[[], Any]
set_dtype_policy: Callable[[Any], None]


def backend() -> str:
    """Return "torch", the only back end."""
    return "torch"


def floatx() -> str:
    """Return the name of the float type that new layers use."""
    return _floatx


def set_floatx(value: str) -> None:
    """Set the float type that new layers use."""
    global _floatx
    if value not in FLOAT_TYPES:
        raise ValueError(f"floatx must be one of {FLOAT_TYPES}, but got {value!r}.")
    _floatx = value


def epsilon() -> float:
    """Return the small number that keeps logarithms and divisions finite."""
    return _epsilon


def set_epsilon(value: float) -> None:
    """Set the small number that keeps logarithms and divisions finite."""
    global _epsilon
    if not value >= 0:
        raise ValueError(f"epsilon must not be negative, but got {value!r}.")
    _epsilon = float(value)


def image_data_format() -> str:
    """Return where new layers expect an image's channels: "channels_last" or "channels_first"."""
    return _image_data_format


def set_image_data_format(data_format: str) -> None:
    """Set where new layers expect an image's channels."""
    global _image_data_format
    _image_data_format = resolve_data_format(data_format)


def resolve_data_format(data_format: str | None) -> str:
    """Internal. Check a `data_format` argument, and replace None by the default."""
    if data_format is None:
        return _image_data_format
    if data_format not in DATA_FORMATS:
        raise ValueError(f"data_format must be one of {DATA_FORMATS}, but got {data_format!r}.")
    return data_format


def disable_traceback_filtering() -> None:
    """Ask for whole tracebacks, which are all that kerasish gives."""


def default_device() -> torch.device:
    """Return the device that new layers use: CUDA when there is a GPU for it, otherwise the CPU.

    Apple's GPU is used only after `torch.set_default_device("mps")`.
    """
    global _device
    if torch.backends.mps.is_built() and (chosen := torch.get_default_device()).type == "mps":
        return chosen
    if _device is None:
        if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:  # torchrun's processes take a GPU each.
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        _device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return _device


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Let torch use so many threads for this thread's calls inside a `with` block. None changes nothing."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    _set_own_threads(arguments.integer("count", count))
    try:
        yield
    finally:
        _set_own_threads(before)


def _set_own_threads(count: int) -> None:
    """A thread that starts after `torch.set_num_threads` would keep that number for good."""
    (torch_private.native_function("omp_set_num_threads") or torch.set_num_threads)(count)
    if set_for_mkl := torch_private.native_function("MKL_Set_Num_Threads_Local"):
        set_for_mkl(count)

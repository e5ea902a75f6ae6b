"""Conversion between torch tensors, NumPy arrays and the names of their types."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from kerasish import config
from kerasish.core import tags

Shape: TypeAlias = tuple[int | None, ...]
DType: TypeAlias = str | torch.dtype | np.dtype | type


def torch_dtype(dtype: DType | None) -> torch.dtype:
    """Internal. Return the torch type for a name or a NumPy or Python type. None and `float` mean `floatx()`."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype is None or dtype is float or (isinstance(dtype, str) and dtype == "float"):
        dtype = config.floatx()
    found = getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"Unsupported dtype {dtype!r}. Use a name such as 'float32', 'int64' or 'bool'.")
    return found


def dtype_name(dtype: DType | None) -> str:
    """Return Keras's name for a type, such as "float32"."""
    return str(torch_dtype(dtype)).removeprefix("torch.")


def device_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """Return `device`, or the CPU for float64 on Apple's GPU, which has no such type."""
    return torch.device("cpu") if dtype is torch.float64 and device.type == "mps" else device


def off_mps(tensor: Tensor) -> Tensor:
    """Internal. Return a tensor where all of torch's types and kernels exist: on the CPU, if it is on Apple's GPU."""
    return tensor.cpu() if tensor.is_mps else tensor


def as_float64(tensor: Tensor) -> Tensor:
    """Internal. Return `tensor.double()`, which for one on Apple's GPU is on the CPU."""
    return off_mps(tensor).double()


def widened(value: Any) -> Any:
    """Internal. Return a 16-bit float tensor as float32, with its tags, for sums that must not be rounded."""
    is_16_bit = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return tags.converted(value, value.device, torch.float32) if is_16_bit else value


def take(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table.take(indices)` for a vector. MPS has no such kernel."""
    return table[indices] if table.is_mps else table.take(indices)


def from_array(array: np.ndarray, dtype: np.dtype) -> Tensor:
    """Return a contiguous tensor on the CPU of this NumPy type, in the array's memory if torch can use that."""
    if array.dtype != dtype or not array.flags.carray:  # That covers read-only, which torch lacks.
        array = array.astype(dtype, order="C")
    try:
        return torch.from_numpy(array)
    except ValueError:  # NumPy lets an axis of length one have any stride, even a negative one.
        return torch.from_numpy(array.copy())


def to_tensor(value: Any, dtype: DType | None = None, device: torch.device | None = None) -> Tensor:
    """Internal. Return `value` as a tensor, sharing its memory where that is possible.

    A tensor keeps its type and device unless others are given. Anything else goes to the default device,
    with floats as `floatx()`. float64 goes to the CPU in place of Apple's GPU.
    """
    if isinstance(value, Tensor):
        kind = value.dtype if dtype is None else torch_dtype(dtype)
        if kind is torch.float64:
            value, device = off_mps(value), device and device_for(kind, torch.device(device))
        return value.to(device, kind)
    if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
        return torch.stack([to_tensor(item, dtype, device) for item in value])
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Expected numbers, but got {type(value).__name__} of dtype {array.dtype}.")
    tensor = from_array(array, array.dtype.newbyteorder("="))
    if dtype is not None or tensor.is_floating_point():
        tensor = tensor.to(torch_dtype(dtype))
    return tensor.to(device_for(tensor.dtype, torch.device(device or config.default_device())))


def constant(values: float | Sequence[float], like: Tensor) -> Tensor:
    """Return settings as a tensor to read beside `like`. A GPU gets them once: each copy would wait for it."""
    if like.is_cpu or torch.compiler.is_compiling():
        return like.new_tensor(values)
    return _uploaded(tuple(values) if isinstance(values, Iterable) else values, like.dtype, like.device)


@functools.cache  # For good, since a CUDA graph keeps reading the address.
def _uploaded(values: float | tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def to_numpy(value: Any) -> np.ndarray:
    """Internal. Return `value` as a NumPy array, which may share its memory. bfloat16 becomes float32."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:
        value = value.float()
    return Tensor.numpy(value, force=True)

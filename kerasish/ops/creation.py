"""New tensors. They go to the default device, or to that of the tensor that they are modelled on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kerasish import config
from kerasish.core.tensors import DType, to_tensor, torch_dtype
from kerasish.ops.core import convert_to_tensor
from kerasish.ops.dispatch import Operand, as_floats, as_tensor, operation, promoted, sizes_of


def _filled(shape: Sequence[int] | int, value: Operand, dtype: DType | None, device: torch.device) -> Tensor:
    sizes = sizes_of(shape)
    if isinstance(value, (int, float)):
        return torch.full(sizes, value, dtype=torch_dtype(dtype), device=device)
    return to_tensor(value, torch_dtype(dtype), device).expand(sizes).clone()


@operation
def full(shape: Sequence[int] | int, fill_value: Operand, dtype: DType | None = None) -> Tensor:
    """Return a tensor filled with a value, of type `floatx()` by default."""
    device = fill_value.device if isinstance(fill_value, Tensor) else config.default_device()
    return _filled(shape, fill_value, dtype, device)


@operation
def zeros(shape: Sequence[int] | int, dtype: DType | None = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype)


@operation
def ones(shape: Sequence[int] | int, dtype: DType | None = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype)


@operation
def full_like(x: Tensor, fill_value: Operand, dtype: DType | None = None) -> Tensor:
    """Return a tensor like x, filled with a value."""
    return _filled(x.shape, fill_value, x.dtype if dtype is None else dtype, x.device)


@operation
def zeros_like(x: Tensor, dtype: DType | None = None) -> Tensor:
    """Return a tensor like x, filled with zeros."""
    return full_like(x, 0, dtype)


@operation
def ones_like(x: Tensor, dtype: DType | None = None) -> Tensor:
    """Return a tensor like x, filled with ones."""
    return full_like(x, 1, dtype)


@operation
def array(x: Operand, dtype: DType | None = None) -> Tensor:
    """Return x as a tensor."""
    return convert_to_tensor(x, dtype)


@operation
def copy(x: Tensor) -> Tensor:
    """Return the same values in new memory."""
    return x.clone()


@operation
def arange(start: Operand, stop: Operand = None, step: Operand = None, dtype: DType | None = None) -> Tensor:
    """Return start, start + step and so on, short of `stop`. A single argument is the stop."""
    bounds = (0, start) if stop is None else (start, stop)
    bounds_and_step = (*bounds, 1 if step is None else step)
    like = promoted(*bounds_and_step)[0]
    kind = like.dtype if dtype is None else torch_dtype(dtype)
    return torch.arange(*bounds_and_step, dtype=kind, device=like.device)


@operation
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DType | None = None,
    axis: int = 0,
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`, which may be arrays."""
    if dtype is not None and torch_dtype(dtype) is torch.float64:
        start, stop = to_tensor(start, dtype), to_tensor(stop, dtype)
    first, last = (as_floats(end).unsqueeze(-1) for end in promoted(start, stop))
    counts = torch.arange(num, dtype=first.dtype, device=first.device)
    values = first.lerp(last, counts / max(num - 1 if endpoint else num, 1)).movedim(-1, axis)
    if dtype is None:
        return values
    kind = torch_dtype(dtype)
    # Rounding error must not take a whole number down to the one below.
    return (values if kind.is_floating_point else values.round(decimals=4).floor()).to(kind)


@operation
def tri(N: int, M: int | None = None, k: int = 0, dtype: DType | None = None) -> Tensor:
    """Return a matrix with ones on and below diagonal k."""
    return ones((N, N if M is None else M), dtype).tril(k)


@operation
def eye(N: int, M: int | None = None, k: int = 0, dtype: DType | None = None) -> Tensor:
    """Return a matrix with ones on diagonal k."""
    return tri(N, M, k, dtype).triu(k)


@operation
def identity(n: int, dtype: DType | None = None) -> Tensor:
    """Return the identity matrix."""
    return eye(n, dtype=dtype)


@operation
def meshgrid(*x: Operand, indexing: str = "xy") -> list[Tensor]:
    """Return a grid of coordinates for each vector."""
    vectors = [as_tensor(vector).flatten() for vector in x]
    grids = torch.meshgrid(promoted(*vectors), indexing=indexing)
    return [grid.to(vector.dtype).contiguous() for grid, vector in zip(grids, vectors, strict=True)]

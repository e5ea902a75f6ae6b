"""What all operations share: symbolic arguments, conversion to tensors, type promotion and axes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from kerasish import config
from kerasish.core import registry
from kerasish.core.tensors import to_tensor, torch_dtype

Result = TypeVar("Result")
Axes: TypeAlias = int | Sequence[int] | None
# A tensor, an array, a number or nested lists, which the function converts itself.
Operand: TypeAlias = Any
# A tensor whose integers and booleans have been turned into `floatx()`.
Floats: TypeAlias = Annotated[Tensor, "floats"]

_NEVER_SYMBOLIC = (Tensor, int, float, str, type(None))
_NUMBERS = (bool, int, float)


def as_tensor(value: Operand, device: torch.device | None = None) -> Tensor:
    """Internal. Leave a tensor alone and convert anything else. Python's integers become int32 where they fit."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and _device_among(value) is not None:
        return torch.stack(promoted(*value))
    if type(value) in _NUMBERS:
        kind = _number_type(value)
        return torch.full((), value, dtype=kind, device=device or config.default_device())
    array = np.asarray(value)
    if isinstance(value, (list, tuple, range)) and array.dtype == np.int64:
        as_int32 = array.astype(np.int32)
        array = as_int32 if np.array_equal(as_int32, array) else array
    return to_tensor(array, None, device)


def as_floats(value: Operand, device: torch.device | None = None) -> Tensor:
    """Internal. Like `as_tensor`, with integers and booleans as `floatx()`."""
    tensor = as_tensor(value, device)
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.to(torch_dtype(None))


def promoted(*values: Operand, device: torch.device | None = None) -> list[Tensor]:
    """Internal. Return tensors of one type. A Python number widens that type only if it would not fit otherwise."""
    device = _device_among(values) or device or config.default_device()
    tensors = [None if type(value) in _NUMBERS else as_tensor(value, device) for value in values]
    kind = functools.reduce(torch.promote_types, [t.dtype for t in tensors if t is not None], torch.bool)
    for value in values:
        if type(value) in _NUMBERS and not _fits(value, kind):
            kind = torch.promote_types(kind, _number_type(value))

    def afresh(value: Operand) -> bool:
        """Beside a float64 tensor, arrays keep all their digits."""
        return kind is torch.float64 and _device_among([value]) is None

    return [
        torch.scalar_tensor(value, dtype=kind, device=device)
        if tensor is None
        else (to_tensor(value, kind, device) if afresh(value) else tensor.to(kind))
        for value, tensor in zip(values, tensors, strict=True)
    ]


def _number_type(number: float) -> torch.dtype:
    if isinstance(number, float):
        return torch_dtype(None)
    if isinstance(number, bool):
        return torch.bool
    return torch.int32 if _fits(number, torch.int32) else torch.int64


def _fits(number: float, kind: torch.dtype) -> bool:
    if kind.is_floating_point or kind.is_complex or isinstance(number, bool):
        return True
    if isinstance(number, float) or kind is torch.bool:
        return False
    return torch.iinfo(kind).min <= number <= torch.iinfo(kind).max


def _device_among(values: Iterable[object]) -> torch.device | None:
    for value in values:
        if isinstance(value, Tensor):
            return value.device
        if isinstance(value, (list, tuple)) and (device := _device_among(value)) is not None:
            return device
    return None


def axes_of(axis: Axes, rank: int) -> tuple[int, ...]:
    """Internal. Return one axis, several, or all of them for None, as numbers from 0."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis) if isinstance(axis, (list, tuple, range)) else (axis,)
    if not all(isinstance(item, (int, np.integer)) and -rank <= item < rank for item in axes):
        raise ValueError(f"A tensor of rank {rank} has no axis {axis!r}.")
    return tuple(int(item) % rank for item in axes)  # type: ignore[arg-type]


def sizes_of(sizes: Operand) -> tuple[int, ...]:
    """Internal. Return one size or several as a tuple."""
    result: tuple[Any, ...] = (sizes,) if isinstance(sizes, (int, np.integer, torch.SymInt)) else tuple(sizes)
    if any(size is None for size in result):
        raise ValueError(
            f"The sizes {result} include an unknown one. Use `zeros_like` or its kin on the symbolic tensor, "
            "or put this code in a layer's `call`."
        )
    return result


def _symbolic_among(values: Iterable[object]) -> Any:
    for value in values:
        if isinstance(value, _NEVER_SYMBOLIC):
            continue
        if isinstance(value, (list, tuple)):
            if (found := _symbolic_among(value)) is not None:
                return found
        elif hasattr(type(value), "__torch_function__"):
            return value
    return None


def operation(
    function: Callable[..., Result], name: str | None = None, family: str = "ops"
) -> Callable[..., Result]:
    """Internal. Make a function public, and enter it in the registry.

    A call with a symbolic argument goes to that argument's `__torch_function__`. In any other call, the
    parameters annotated `Tensor` or `Floats` are converted, on the device of the tensors beside them.
    """
    converters = {Tensor: as_tensor, Floats: as_floats}
    conversions = [
        (position, parameter.name, converters[parameter.annotation])
        for position, parameter in enumerate(inspect.signature(function).parameters.values())
        if parameter.annotation is Tensor or parameter.annotation is Floats
    ]

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Result:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return function(args[0])
        given = (*args, *kwargs.values())
        if (symbolic := _symbolic_among(given)) is not None:
            return type(symbolic).__torch_function__(public, (type(symbolic),), args, kwargs)
        positional = list(args)
        for position, keyword, convert in conversions:
            if position < len(args):
                positional[position] = convert(args[position], _device_among(given))
            elif keyword in kwargs:
                kwargs[keyword] = convert(kwargs[keyword], _device_among(given))
        return function(*positional, **kwargs)

    public.__name__ = public.__qualname__ = name or function.__name__
    return registry.register(family)(public)


def unary(
    name: str, kernel: Callable[[Tensor], Tensor], takes: Any = Floats, doc: str | None = None
) -> Callable[..., Tensor]:
    """Make an operation of a kernel that takes one tensor and no settings."""

    def function(x: takes) -> Tensor:
        return kernel(x)

    function.__doc__ = doc or f"Return `{name}` of each element."
    function.__module__ = "kerasish.ops"  # Where pickle will find it.
    return operation(function, name)

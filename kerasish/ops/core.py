"""Conversion, inspection and control flow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.core import tensors, tree
from kerasish.core.propagation import keeping_logits
from kerasish.core.registry import register
from kerasish.core.tensors import DType, to_numpy, to_tensor, torch_dtype
from kerasish.ops.dispatch import Operand, as_tensor, operation


@operation
def convert_to_tensor(x: Operand, dtype: DType | None = None) -> Tensor:
    """Return x as a tensor. Floats that are not in a tensor yet become `floatx()` unless `dtype` is given."""
    if isinstance(x, np.ndarray):
        x = x.copy()
    return as_tensor(x) if dtype is None else to_tensor(x, dtype)


@operation
def convert_to_numpy(x: Operand) -> np.ndarray:
    """Return a copy of x as an array, which later training leaves alone."""
    return to_numpy(x).copy()


@operation
def cast(x: Operand, dtype: DType) -> Tensor:
    """Return x in another type."""
    return keeping_logits(convert_to_tensor, x, torch_dtype(dtype))


@operation
def stop_gradient(variable: Tensor) -> Tensor:
    """Return the same values, through which no gradient flows."""
    return variable.detach()


@register("ops")
def shape(x: Operand) -> tuple[Any, ...]:
    """Return the shape as a tuple. A symbolic tensor has None for an unknown size."""
    return tuple((x if hasattr(x, "shape") else as_tensor(x)).shape)


@register("ops")
def ndim(x: Operand) -> int:
    """Return the number of axes."""
    return len(shape(x))


@register("ops")
def dtype(x: Operand) -> str:
    """Return the name of the type, such as "float32"."""
    return tensors.dtype_name((x if hasattr(x, "dtype") else as_tensor(x)).dtype)


@register("ops")
def is_tensor(x: object) -> bool:
    """Whether x is a tensor that holds values."""
    return isinstance(x, Tensor)


@operation
def size(x: Tensor) -> Tensor:
    """Return the number of elements."""
    return as_tensor(int(x.numel()), x.device)


@operation
def cond(pred: Operand, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Call one of two functions. This reads the value of `pred`; `where` chooses without doing so."""
    return true_fn() if pred else false_fn()


@operation
def fori_loop(lower: int, upper: int, body_fun: Callable[[int, Any], Any], init_val: Any) -> Any:
    """Replace the value by `body_fun(i, value)` for each i in range(lower, upper)."""
    for index in range(lower, upper):
        init_val = body_fun(index, init_val)
    return init_val


@operation
def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, maximum_iterations: int | None = None
) -> Any:
    """Replace the variables by `body(*variables)` for as long as `cond(*variables)` holds."""
    several = isinstance(loop_vars, (list, tuple))
    state, rounds = tuple(tree.map_structure(as_tensor, loop_vars if several else [loop_vars])), 0
    while (maximum_iterations is None or rounds < maximum_iterations) and cond(*state):
        result = body(*state)
        state, rounds = tuple(result) if isinstance(result, (list, tuple)) else (result,), rounds + 1
    return state if several else state[0]


@operation
def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """Apply a function to each slice along the first axis, in one batched pass."""
    return torch.vmap(function, randomness="different")(tree.map_structure(as_tensor, elements))

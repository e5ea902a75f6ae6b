"""A torch parameter that also answers to the methods of a Keras variable."""

import copy
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import registry, tree
from kerasish.core.tensors import DType, dtype_name, to_numpy, to_tensor

_OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.matmul: operator.matmul,
}


class _ReadByNumPy(threading.local):
    """The weights that NumPy has read since this thread's step began. Autograd cannot follow them there."""

    def __init__(self) -> None:
        self.ids: set[int] = set()


read_by_numpy = _ReadByNumPy()


class NumPyOperand(Tensor):
    """A tensor that NumPy's functions read as an array. Arithmetic with an array stays in torch, for autograd."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # What is computed from it is a plain tensor.

    def numpy(self, *, force: bool = True) -> np.ndarray:
        """Return a copy, which later training leaves alone."""
        if self.requires_grad and self.is_leaf:
            read_by_numpy.ids.add(id(self))
        return to_numpy(self).copy()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Callable[..., Any], types: object, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree.map_structure(_as_array, (args, kwargs))
        # Not `function(...)`, which a weight in a container of another kind would bring back here.
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc not in _OPERATORS or method != "__call__" or kwargs:
            if any(isinstance(out, Tensor) for out in kwargs.get("out", ())):
                raise TypeError("NumPy cannot write into a weight. Use its `assign`.")
            return getattr(ufunc, method)(*map(_as_array, inputs), **kwargs)
        if not any(isinstance(value, np.ndarray) and value.ndim for value in inputs):
            return _OPERATORS[ufunc](
                *(v.item() if isinstance(v, (np.ndarray, np.generic)) else v for v in inputs)
            )
        dtype = self.dtype if self.is_floating_point() else None
        result = _OPERATORS[ufunc](*(to_tensor(value, dtype, self.device) for value in inputs))
        return result.as_subclass(NumPyOperand)


def _as_array(value: Any) -> Any:
    return NumPyOperand.numpy(value) if isinstance(value, Tensor) else value  # type: ignore[arg-type]


class Variable(NumPyOperand, torch.nn.Parameter):
    """A weight or a piece of state. `trainable` is another name for `requires_grad`.

    It holds a copy of its value, unless that is a tensor and `copy` is False.

    >>> rate = Variable(0.5, trainable=False, name="rate")
    >>> float(rate.assign_add(0.25))
    0.75
    """

    name: str = "variable"
    path: str = "variable"
    is_state: bool  # Made non-trainable, like a moving average: unfreezing a layer leaves it alone.
    regularizer: Callable[[Tensor], Tensor] | None = None
    constraint: Callable[[Tensor], Tensor] | None = None

    def __new__(
        cls,
        initializer: Any,
        trainable: bool = True,
        name: str | None = None,
        dtype: DType | None = None,
        *,
        shape: tuple[int, ...] | None = None,
        copy: bool = True,
    ) -> Self:
        if isinstance(initializer, str) or callable(initializer):
            if shape is None:
                raise ValueError("A Variable that is made by an initializer needs a `shape`.")
            initializer = registry.get("initializers", initializer)(shape, dtype=dtype_name(dtype))
        elif shape is not None and tuple(shape) != tuple(to_tensor(initializer).shape):
            raise ValueError(
                f"A Variable of shape {shape} got a value of shape {tuple(to_tensor(initializer).shape)}."
            )
        value = to_tensor(initializer, dtype).detach()
        if copy or not isinstance(initializer, Tensor):
            value = value.clone()
        variable = super().__new__(cls, value, trainable and value.is_floating_point())
        variable.is_state = not variable.requires_grad
        if name is not None:
            variable.name = variable.path = name
        return variable

    @property
    def value(self) -> Self:
        """The variable itself, which is already a tensor."""
        return self

    @property
    def trainable(self) -> bool:
        return self.requires_grad

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.requires_grad_(trainable)

    def assign(self, value: npt.ArrayLike) -> Self:
        """Overwrite the contents with a value of the same shape."""
        tensor = to_tensor(value, self.dtype, self.device)
        if tensor.shape != self.shape:
            raise ValueError(
                f"Variable '{self.path}' has shape {tuple(self.shape)}, "
                f"but the value assigned to it has shape {tuple(tensor.shape)}."
            )
        with torch.no_grad():
            self.copy_(tensor)
        return self

    def assign_add(self, value: npt.ArrayLike) -> Self:
        """Add to the contents."""
        return self.assign(self.detach() + to_tensor(value, self.dtype, self.device))

    def assign_sub(self, value: npt.ArrayLike) -> Self:
        """Subtract from the contents."""
        return self.assign(self.detach() - to_tensor(value, self.dtype, self.device))

    def holding(self, tensor: Tensor) -> Self:
        """Internal. Return this variable with other contents, such as its own on another device."""
        if tensor.is_meta or self.is_meta:  # torch cannot swap these in place.
            twin = type(self)(tensor, self.requires_grad, copy=False)
            vars(twin).update(vars(self))
            return twin
        self.data = tensor
        return self

    def __float__(self) -> float:
        return float(self.detach())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"<Variable path={self.path}, shape={tuple(self.shape)}, value={self.detach()}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return functools.partial(type(self), copy=False), (self.detach(), self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self)(self.detach(), self.requires_grad, copy=True)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

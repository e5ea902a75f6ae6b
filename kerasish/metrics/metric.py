"""The base class of all metrics: state that follows its inputs' device and holds no autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import config, fusion, initializers
from kerasish.core import registry, tags, tree
from kerasish.core.names import unique_name
from kerasish.core.tags import copied
from kerasish.core.tensors import DType, device_for, dtype_name, to_tensor, torch_dtype
from kerasish.core.variable import Variable
from kerasish.metrics.task import Task


def _updating(update_state: Callable[..., Any]) -> Callable[..., Any]:
    is_ours = registry.is_builtin(update_state)

    @functools.wraps(update_state)
    def update(self: "Metric", *args: Any, **kwargs: Any) -> Any:
        fusion.refuse_recording("a metric keeps its own count")
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if tensors:
            # The second argument is y_pred, unless it is a weight.
            self._move_to(max(tensors[:2], key=lambda tensor: not tensor.is_cpu).device)
        if not is_ours:  # A user's code may change its arguments in place, or keep them.
            args, kwargs = tree.map_structure(copied, (args, kwargs))
        with torch.no_grad():
            return update_state(self, *args, **kwargs)

    return update


class Metric(registry.Configurable):
    """Subclass this: make state with `add_variable`, change it in `update_state`, and read it in `result`.

    `higher_is_better` tells callbacks which way is an improvement, if that is known.
    """

    higher_is_better: bool | None = None
    # Whether it matters to the metric that outputs are logits, and not just how they are ordered in a row.
    has_threshold = False
    _task = Task()

    def __init__(self, dtype: DType | None = None, name: str | None = None):
        self.name = name or unique_name(type(self).__name__)
        self.dtype = dtype_name(dtype)
        self.own_variables: list[Variable] = []
        self._device = config.default_device()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_state" in vars(cls):
            cls.update_state = _updating(cls.update_state)  # type: ignore[method-assign]

    @property
    def additive(self) -> bool:
        """Internal. Whether one update with several batches joined is known to equal an update with each."""
        return registry.is_builtin(self)

    @property
    def adds_across_processes(self) -> bool:
        """Internal. Whether the state for all rows is known to be the sum of the states for parts of them."""
        return self.additive

    def add_variable(
        self,
        shape: Sequence[int] = (),
        initializer: registry.Identifier = "zeros",
        dtype: DType | None = None,
        name: str | None = None,
    ) -> Variable:
        """Make a piece of state, which `reset_state` sets to zero."""
        if "own_variables" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call `super().__init__()` first.")
        dtype = dtype_name(dtype or self.dtype)
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            value = initializers.get(initializer or "zeros")(tuple(shape), dtype=dtype)
            variable = Variable(to_tensor(value, dtype, self._device), trainable=False, name=name)
        variable.path = f"{self.name}/{variable.name}"
        self.own_variables.append(variable)
        return variable

    add_weight = add_variable

    @property
    def variables(self) -> list[Variable]:
        """This metric's state, then that of the metrics in its attributes."""
        inner = [part for part in tree.flatten(vars(self)) if isinstance(part, Metric)]
        found = [*self.own_variables, *(variable for metric in inner for variable in metric.variables)]
        return list({id(variable): variable for variable in found}.values())

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Take in a batch."""
        raise NotImplementedError(f"{type(self).__name__} must define `update_state`.")

    def result(self) -> Any:
        """Return the value for everything taken in since the last reset."""
        raise NotImplementedError(f"{type(self).__name__} must define `result`.")

    def reset_state(self) -> None:
        """Forget what has been taken in."""
        for variable in self.variables:
            variable.zero_()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take in a batch and return the result so far."""
        self.update_state(*args, **kwargs)
        return self.result()

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        """Internal. Read targets and outputs as `task` says from now on, and check the first batch of them."""
        self._task = task

    def _accumulator(self, name: str, *shape: int) -> Variable:
        return self.add_variable(shape, "zeros", "float64", name)

    def _for_units(self, name: str, *shape: int) -> Variable:
        """Return an accumulator whose last size is the number of outputs, and make it on first use."""
        for variable in self.own_variables:
            if variable.name == name:
                if variable.shape != shape:
                    raise ValueError(
                        f"'{self.name}' has been counting {variable.shape[-1]} outputs, but now got "
                        f"{shape[-1]}. Use a separate metric object for each output."
                    )
                return variable
        return self._accumulator(name, *shape)

    def _reported(self, value: Tensor) -> Tensor:
        """Return a copy in the metric's float type, which later updates leave alone."""
        dtype = torch_dtype(self.dtype)
        return value.detach().to(dtype if dtype.is_floating_point else torch_dtype(None), copy=True)

    @property
    def _sums_device(self) -> torch.device:
        return device_for(torch.float64, self._device)

    def _move_to(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            with torch.inference_mode(False):
                for variable in self.own_variables:
                    variable.data = to_tensor(variable.data, device=device)

    def _tensors(
        self,
        y_true: npt.ArrayLike,
        y_pred: npt.ArrayLike,
        weight: npt.ArrayLike | None,
        device: torch.device | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the arguments of `update_state` as tensors. By default all are beside the float64 state."""
        device = device or self._sums_device
        y_true, y_pred = (
            tags.converted(part, device, part.dtype)
            if isinstance(part, Tensor) and part.is_mps
            else to_tensor(part, device=device)
            for part in (y_true, y_pred)
        )
        return y_true, y_pred, None if weight is None else to_tensor(weight, torch.float64, self._device)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}>"

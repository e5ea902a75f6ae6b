"""Any optimizer on a plain function."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry
from kerasish.core.tensors import to_tensor
from kerasish.core.variable import Variable
from kerasish.optimizers.curvature import Point, Surface, call_on_tensors
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.second_order import LevenbergMarquardt
from kerasish.optimizers.torch_optimizer import TorchOptimizer


class _Differenced(torch.autograd.Function):
    """`function(x)`, whose derivatives of every order are central differences."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors
        slopes = _Differenced.apply(functools.partial(_slopes, ctx.function), x)
        return None, (slopes * gradient).reshape(x.numel(), -1).sum(1).view_as(x)


def _slopes(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the derivative for each element of x, along a new first axis."""
    rows = []
    for index, step in enumerate(1e-5 * x.abs().clamp(min=0.1).flatten()):
        move = x.new_zeros(x.numel()).index_fill(0, torch.tensor(index, device=x.device), step).view_as(x)
        rows.append((function(x + move) - function(x - move)) / (2 * step))
    return torch.stack(rows)


class FunctionSurface(Surface):
    """A function of one tensor that returns a number or, with `squares`, errors to square and add up."""

    squares = by_differences = False

    def __init__(self, function: Callable[[Tensor], Any], x0: npt.ArrayLike) -> None:
        self.x = Variable(to_tensor(x0, "float64").detach().clone(), name="x")
        super().__init__([self.x])
        self._function = function

    def _value_at(self, x: Tensor) -> Tensor:
        return to_tensor(call_on_tensors(self._function, x.clone()), "float64", x.device)

    def evaluate(self) -> Point:
        with torch.enable_grad():
            value = (
                _Differenced.apply(self._value_at, self.x) if self.by_differences else self._value_at(self.x)
            )
            if self.squares and value.ndim == 0:
                raise ValueError(
                    "For LevenbergMarquardt, `f` must return the vector of errors, not one number."
                )
            if not self.squares and value.numel() != 1:
                raise ValueError(
                    f"`f` must return one number, but returned shape {tuple(value.shape)}. Only "
                    "LevenbergMarquardt takes a vector of errors."
                )
            return Point(value.square().sum() if self.squares else value.sum(), [value])

    def stiffness(self, point: Point) -> Tensor:
        return point.loss.new_full((point.outputs[0].numel(),), 2.0)

    def autograd_misses_terms(self) -> bool:
        """Autograd silently skips `math.exp(x[0])` or `torch.tensor([x[0], x[1]])`, and differences do not."""
        start, losses = self.x.detach().clone(), []
        direction = torch.arange(start.numel(), dtype=start.dtype, device=start.device).cos().view_as(start)
        move = 1e-4 * start.abs().clamp(min=1e-2) * direction
        with torch.enable_grad():
            loss = self.evaluate().loss + 0 * self.x.sum()  # Autograd may miss all of it.
        (gradient,), loss = torch.autograd.grad(loss, self.x), loss.detach()
        for side in (-1, 1, 0):
            self.x.assign(start + side * move)
            try:
                losses.append(self.evaluate().loss.item() - loss.item())
            except (ValueError, RuntimeError):  # x0 may lie on the edge of f's domain.
                losses.append(math.nan)
        behind, ahead, again = losses
        found, terms = (ahead - behind) / 2, gradient * move
        # Kinks and curvature show as unequal changes to the two sides.
        doubt = 3 * abs(ahead + behind) + 1e-3 * float(terms.norm()) + 1e-6 * abs(float(loss)) + 1e-12
        return again == 0 and abs(found - float(terms.sum())) > doubt


def minimize(
    f: Callable[[Tensor], Any], x0: npt.ArrayLike, optimizer: Any = "sgd", steps: int = 100
) -> np.ndarray:
    """Descend `f` from `x0` in float64, and return the `steps + 1` points of the path, `x0` first.

    Args:
        f: Takes a tensor of the shape of `x0` and returns a number. For LevenbergMarquardt it returns
            errors, and the sum of their squares is minimised. If autograd misses a part of it, such as
            `math.exp(x[0])`, the derivatives come from central differences, which is slower.
        x0: Where to start.
        optimizer: A name or an optimizer, or a class or function that makes a torch optimizer from a list of
            parameters, such as `torch.optim.LBFGS`.
        steps: How many steps to make.

    >>> from kerasish.optimizers import SGD
    >>> minimize(lambda x: x[0] ** 2 + 25 * x[1] ** 2, [0.5, 0.5], SGD(0.01), steps=2).round(4).tolist()
    [[0.5, 0.5], [0.49, 0.25], [0.4802, 0.125]]
    """
    steps = arguments.integer("steps", steps, 0)
    with torch.inference_mode(False):
        surface = FunctionSurface(f, x0)
        descender = _optimizer_for(optimizer, surface.x)
        surface.squares = isinstance(descender, LevenbergMarquardt)
        # A missed term may be flat at `x0`, so look beside it too, where `f` need not be defined.
        with torch.random.fork_rng([]), contextlib.suppress(Exception):
            beside = FunctionSurface(f, surface.x.numpy() + 0.3 * np.maximum(abs(surface.x.numpy()), 1))
            beside.squares = surface.squares
            surface.by_differences = beside.autograd_misses_terms()
        path = [surface.x.numpy()]
        for step in range(steps):
            if step.bit_count() < 2 and not surface.by_differences:  # At steps 0, 1, 2, 4, 8...
                with torch.random.fork_rng([]):
                    surface.by_differences = surface.autograd_misses_terms()
            loss = descender.minimize_closure(surface, surface.weights)
            if step == 0 and not loss.isfinite():
                raise ValueError(f"`f` is {loss.item()} at `x0`. Start where it is finite.")
            path.append(surface.x.numpy())
    return np.stack(path)


def _optimizer_for(given: Any, x: Tensor) -> Optimizer:
    if callable(given) and not (isinstance(given, type) and issubclass(given, Optimizer)):
        return TorchOptimizer(given([x]))
    found = registry.get("optimizers", given)
    if not isinstance(found, Optimizer):
        raise TypeError(
            f"Expected a name or one of `kerasish.optimizers`, but got {type(given).__name__}. For one of "
            "torch's, pass its class, or a function such as `lambda x: torch.optim.Adam(x, lr=0.1)`."
        )
    return found

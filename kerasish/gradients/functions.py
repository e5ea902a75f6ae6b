"""The sigmoid and tanh with their derivatives written by hand, from the output alone."""

from typing import Any

import torch
from torch import Tensor


class _FromOutput(torch.autograd.Function):
    """f(beta * x), for a function whose slope follows from its value."""

    generate_vmap_rule = True

    @staticmethod
    def slope(output: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.beta = inputs[1]
        if isinstance(ctx.beta, Tensor):
            raise TypeError("`beta` must be a number. To learn a slope, multiply the input by a weight.")
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @classmethod
    def backward(cls, ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return cls.jvp(ctx, gradient), None

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: None = None) -> Tensor:
        return tangent * ctx.beta * cls.slope(*ctx.saved_tensors)


class SigmoidFunction(_FromOutput):
    """f = 1 / (1 + exp(-beta * x)), with f' = beta * f * (1 - f).

    >>> x = torch.zeros((), requires_grad=True)
    >>> torch.autograd.grad(SigmoidFunction.apply(x, 2.0), x)[0].item()
    0.5
    """

    @staticmethod
    def forward(x: Tensor, beta: float = 1.0) -> Tensor:
        return torch.sigmoid(x * beta)

    @staticmethod
    def slope(output: Tensor) -> Tensor:
        """Internal. f * (1 - f)"""
        return output * (1 - output)


class TanhFunction(_FromOutput):
    """f = tanh(beta * x), with f' = beta * (1 - f²)."""

    @staticmethod
    def forward(x: Tensor, beta: float = 1.0) -> Tensor:
        return torch.tanh(x * beta)

    @staticmethod
    def slope(output: Tensor) -> Tensor:
        """Internal. 1 - f²"""
        return 1 - output * output

"""Jacobians and Hessians from autograd's graph, and a loss in the form that second-order optimizers need.

A matrix has one column for each element of each weight, in order. `chunk` backward passes run as one batch.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasish.core import tree
from kerasish.core.torch_private import backward_for_rows

CHUNK = 64


class Point(NamedTuple):
    """A loss at the present weights, with the outputs and the penalties that it is made of."""

    loss: Tensor
    outputs: Sequence[Tensor]
    penalties: Sequence[Tensor] = ()


class Surface(abc.ABC):
    """A loss as a function of weights that are changed in place. A call gives the loss and gradients."""

    chunk = CHUNK

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights

    @abc.abstractmethod
    def evaluate(self) -> Point:
        """Return the loss, with its graph. Equal weights give equal values."""

    @abc.abstractmethod
    def stiffness(self, point: Point) -> Tensor:
        """Return the loss's second derivative for each output, or refuse a loss that is no sum of squares."""

    def __call__(self) -> tuple[Tensor, Sequence[Tensor | None]]:
        loss = self.evaluate().loss
        return loss.detach(), _reaching(loss, self.weights)


def _reaching(
    loss: Tensor, weights: Sequence[Tensor], retain_graph: bool = False, create_graph: bool = False
) -> Sequence[Tensor | None]:
    found: Sequence[Tensor | None] = ()
    if loss.requires_grad:
        found = torch.autograd.grad(loss, weights, None, retain_graph, create_graph, allow_unused=True)
    if all(gradient is None for gradient in found):
        raise ValueError(
            "The loss does not depend on anything that can be trained. Look for a step without a gradient, "
            "such as rounding, `argmax`, NumPy code or `detach`."
        )
    return found


def call_on_tensors(function: Callable[..., Any], *values: Any) -> Any:
    """Call a user's plain function. If it fails, add what it was given and what it may use."""
    try:
        return function(*values)
    except (RuntimeError, TypeError) as error:
        error.add_note(
            f"The function is called with {len(values)} argument(s), in which floats are float64 tensors. It must "
            "use torch's operations rather than NumPy's, and constants such as `torch.tensor(a, dtype=x.dtype)`."
        )
        raise


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _filled(gradients: Sequence[Tensor | None], weights: Sequence[Tensor], *rows: int) -> Tensor:
    parts = [
        weight.new_zeros(*rows, weight.numel())
        if gradient is None
        else gradient.to_dense().reshape(*rows, -1)
        for gradient, weight in zip(gradients, weights, strict=True)
    ]
    return torch.cat(parts, -1)


def gradient(loss: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    """Return the gradient as one vector, and keep the graph."""
    return _filled(_reaching(loss, weights, retain_graph=True, create_graph=create_graph), weights)


def _row_by_row(vector: Tensor, weights: Sequence[Tensor], chunk: int) -> Tensor:
    matrix = vector.new_zeros(len(vector), sum(weight.numel() for weight in weights))
    if not vector.requires_grad:
        return matrix
    for start in range(0, len(vector), chunk):
        picks = vector.new_zeros(min(chunk, len(vector) - start), len(vector))
        picks.diagonal(start).fill_(1)
        try:
            found = backward_for_rows(vector, tuple(weights), picks)
            matrix[start : start + chunk] = _filled(found, weights, len(picks))
        except RuntimeError:  # Not every backward pass can run on a batch.
            for row, pick in enumerate(picks, start):
                found = torch.autograd.grad(vector @ pick, weights, retain_graph=True, allow_unused=True)
                matrix[row] = _filled(found, weights)
    return matrix


def jacobian(vector: Tensor, weights: Sequence[Tensor], chunk: int = CHUNK) -> Tensor:
    """Return a row of derivatives for each element of `vector`, in as few backward passes as it allows."""
    if len(vector) > sum(weight.numel() for weight in weights):
        # Jᵀu is linear in u, so differentiating it for u gives J with one pass for each weight.
        u = torch.arange(len(vector), dtype=vector.dtype, device=vector.device).cos().requires_grad_()
        try:
            product = gradient(vector @ u, weights, create_graph=True)
            transposed = _row_by_row(product, [u], chunk)
        except RuntimeError:
            pass
        else:  # A backward pass that autograd cannot follow would leave parts of the matrix out.
            rounding = torch.finfo(u.dtype).eps ** 0.5 * transposed.abs().sum(1)
            if ((transposed @ u - product).abs() <= rounding).all():
                return transposed.T
    return _row_by_row(vector, weights, chunk)


def gradient_and_hessian(
    loss: Tensor, weights: Sequence[Tensor], chunk: int = CHUNK
) -> tuple[Tensor, Tensor]:
    """Return a loss's first and second derivatives. Compute the loss inside `fusion.unfused()`."""
    first = gradient(loss, weights, create_graph=True)
    _require_twice_differentiable(first)
    second = _row_by_row(first, weights, chunk)
    return first.detach(), (second + second.T).div_(2)


def _require_twice_differentiable(first: Tensor) -> None:
    """torch marks the result of a `once_differentiable` function, but `autograd.grad` would skip the mark."""
    nodes, seen = [first.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if node.name() == "torch::autograd::Error":
                raise ValueError(
                    "The loss goes through an `autograd.Function` that is `once_differentiable`, so it has "
                    "no Hessian. Write its `backward` in torch operations, without that decorator."
                )


def chunk_for(inputs: tree.Tree) -> int:
    """Return how many backward passes to batch for these inputs: each needs as much memory as a step."""
    elements = sum(math.prod(leaf.shape) for leaf in tree.flatten(inputs))
    return max(1, min(CHUNK, 2**18 // max(elements, 1)))


def require_room(owner: str, count: int, limit: int, advice: str, matrices: int = 1) -> None:
    """Refuse more weights than `limit`, and say what their square matrices of float64 would take."""
    if count > limit:
        raise ValueError(
            f"{owner} takes at most {limit:,} weights, but got {count:,}. Their {count:,} x {count:,} matrix "
            f"would take {memory(count**2)}, and the work on it {memory(matrices * count**2)}. {advice}, or "
            "raise `max_weights`."
        )


def memory(numbers: int) -> str:
    """Return the size of so many float64 numbers."""
    size = 8 * numbers
    unit, power = next((pair for pair in (("GB", 9), ("MB", 6)) if size >= 10 ** pair[1]), ("kB", 3))
    return f"{size / 10**power:,.1f} {unit}"

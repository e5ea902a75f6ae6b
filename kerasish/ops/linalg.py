"""Products, norms, matrix functions and Fourier transforms. Those that MPS lacks in torch 2.11 run on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core.tensors import off_mps
from kerasish.ops import reductions
from kerasish.ops.dispatch import Axes, Floats, Operand, as_floats, axes_of, operation, promoted


@operation
def matmul(x1: Operand, x2: Operand) -> Tensor:
    """Return the matrix product over the last two axes, broadcasting the others."""
    x1, x2 = promoted(x1, x2)
    return x1 @ x2


@operation
def dot(x1: Operand, x2: Operand) -> Tensor:
    """Contract the last axis of x1 with the last but one of x2, or with its only one. Scalars multiply."""
    x1, x2 = promoted(x1, x2)
    return x1 * x2 if x1.ndim == 0 or x2.ndim == 0 else tensordot(x1, x2, (-1, max(x2.ndim - 2, 0)))


@operation
def tensordot(x1: Operand, x2: Operand, axes: int | Sequence[Axes] = 2) -> Tensor:
    """Contract the last `axes` axes of x1 with the first of x2, or the axes that a pair names."""
    x1, x2 = promoted(x1, x2)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = axes_of(first, x1.ndim), axes_of(second, x2.ndim)
    # torch would broadcast an axis of size 1, which hides a mistake.
    if [x1.shape[i] for i in left] != [x2.shape[i] for i in right]:
        raise ValueError(
            f"Cannot contract axes {left} of shape {tuple(x1.shape)} with axes {right} of {tuple(x2.shape)}."
        )
    return torch.tensordot(x1, x2, (list(left), list(right)))


@operation
def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """Return the sum of products that the subscripts describe, such as "bij,bjk->bik"."""
    return torch.einsum(subscripts, *promoted(*operands))


@operation
def outer(x1: Operand, x2: Operand) -> Tensor:
    """Return the matrix of all products of an element of x1 and one of x2."""
    x1, x2 = promoted(x1, x2)
    return torch.outer(x1.flatten(), x2.flatten())


@operation
def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the sum of a diagonal."""
    return reductions.sum(x.diagonal(offset, axis1, axis2), -1)


@operation
def norm(x: Floats, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return a vector norm over one axis or a matrix norm over two. The default is Euclidean."""
    return torch.linalg.norm(off_mps(x) if ord in (2, -2, "nuc") else x, ord, axis, keepdims).to(x.device)


@operation
def det(x: Floats) -> Tensor:
    """Return the determinant of each matrix."""
    return torch.linalg.det(off_mps(x)).to(x.device)


@operation
def inv(x: Floats) -> Tensor:
    """Return the inverse of each matrix."""
    return torch.linalg.inv(x)


@operation
def solve(a: Operand, b: Operand) -> Tensor:
    """Return x such that a @ x = b."""
    a, b = map(as_floats, promoted(a, b))
    return torch.linalg.solve(off_mps(a), off_mps(b)).to(a.device)


@operation
def cholesky(x: Floats, upper: bool = False) -> Tensor:
    """Return the triangular factor of a positive definite matrix."""
    return torch.linalg.cholesky(x, upper=upper)


@operation
def qr(x: Floats, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """Return an orthonormal q and an upper triangular r whose product is x."""
    q, r = (part.to(x.device) for part in torch.linalg.qr(off_mps(x), mode))
    return q, r


@operation
def svd(x: Floats, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return u, s and vh such that x = u @ diag(s) @ vh, or only s."""
    if compute_uv:
        return tuple(torch.linalg.svd(x, full_matrices))
    return torch.linalg.svdvals(off_mps(x)).to(x.device)


def _transform(kernel: Callable[[Tensor], Tensor], parts: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    if not isinstance(parts, (list, tuple)) or len(parts) != 2:
        raise ValueError("A Fourier transform takes a pair of tensors: the real and the imaginary part.")
    result = kernel(torch.complex(*map(as_floats, promoted(*parts))))
    return result.real, result.imag


@operation
def fft(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """Return the Fourier transform of the last axis. Both x and the result are (real, imaginary)."""
    return _transform(torch.fft.fft, x)


@operation
def fft2(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """Return the Fourier transform of the last two axes. Both x and the result are (real, imaginary)."""
    return _transform(torch.fft.fft2, x)


@operation
def ifft2(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """Return the inverse of `fft2`."""
    return _transform(torch.fft.ifft2, x)

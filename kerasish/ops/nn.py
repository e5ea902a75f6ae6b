"""Functions for neural networks: activations, normalization, encodings, windows and attention."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import config
from kerasish.ops.dispatch import Axes, Floats, Operand, as_floats, axes_of, operation, promoted
from kerasish.ops.nonlinear import *  # noqa: F403
from kerasish.tensors import DType, torch_dtype


@operation
def normalize(x: Floats, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    """x / max(norm(x), epsilon), with the norm of this order along `axis`."""
    x = torch.atleast_1d(x)
    norms = torch.linalg.vector_norm(x, order, axes_of(axis, x.ndim), keepdim=True)
    return x / norms.clamp(min=config.epsilon() if epsilon is None else epsilon)

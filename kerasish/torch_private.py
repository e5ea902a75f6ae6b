"""Every use of torch's underscored API, so that a new torch release is checked in one place."""

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """Return how often a tensor's memory has been changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def inside_func_transform() -> bool:
    """Whether the caller runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def standard_gamma(alpha: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw from gamma distributions. torch's public class takes no generator."""
    return torch._standard_gamma(alpha, generator)

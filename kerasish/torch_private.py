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


# Kernels that update a list of tensors in one call.
foreach_abs_ = torch._foreach_abs_
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_maximum_ = torch._foreach_maximum_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_rsqrt_ = torch._foreach_rsqrt_
foreach_sqrt_ = torch._foreach_sqrt_
foreach_zero_ = torch._foreach_zero_
# These walk raw memory, so a weight, its gradient and its slots must be dense and have the same strides.
fused_adagrad_ = torch._fused_adagrad_
fused_adam_ = torch._fused_adam_

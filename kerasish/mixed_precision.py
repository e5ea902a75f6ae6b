"""Computing in 16 bits with weights in 32, which is faster on a GPU and needs less memory."""

from typing import Any

import torch

from kerasish import config
from kerasish.core.tensors import DType, dtype_name, torch_dtype

MIXED = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


class Policy:
    """The types in which a layer computes and keeps its weights: "mixed_bfloat16", "mixed_float16", or one type.

    >>> policy = Policy("mixed_bfloat16")
    >>> policy.compute_dtype, policy.variable_dtype
    ('bfloat16', 'float32')
    """

    def __init__(self, name: DType) -> None:
        if isinstance(name, str) and name.startswith("mixed") and name not in MIXED:
            raise ValueError(f"Unknown policy {name!r}. The mixed ones are {list(MIXED)}.")
        # What a mixed policy computes in, and None for any other.
        self.half_dtype = MIXED.get(name) if isinstance(name, str) else None
        self.name = dtype_name(name) if self.half_dtype is None else str(name)
        self.variable_dtype = self.name if self.half_dtype is None else "float32"
        self.compute_dtype = dtype_name(self.half_dtype or self.name)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make an equal policy."""
        return {"name": self.name}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f'<Policy "{self.name}">'


DTypePolicy = Policy
_global: Policy | None = None


def global_policy() -> Policy:
    """Return the policy of layers that are made without a `dtype`. By default it is `floatx()` throughout."""
    return _global or Policy(config.floatx())


def set_global_policy(policy: Policy | str | None) -> None:
    """Set the policy of the layers that are made from now on. None goes back to `floatx()`."""
    global _global
    chosen = None if policy is None else as_policy(policy)
    if chosen is not None and not torch_dtype(chosen.variable_dtype).is_floating_point:
        raise ValueError(
            f"The global policy must be a float type or one of {list(MIXED)}, but got {policy!r}."
        )
    _global = chosen


config.dtype_policy, config.set_dtype_policy = global_policy, set_global_policy


def as_policy(dtype: Policy | DType | None) -> Policy:
    """Internal. Return the policy that a layer's `dtype` argument stands for."""
    return global_policy() if dtype is None else dtype if isinstance(dtype, Policy) else Policy(dtype)

"""What the calls around a layer's call have set for it."""

import contextlib
import threading

import torch

from kerasish.core.rollback import Rollback


class CallContext(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        # `training` of the innermost layer that is running, or None outside any layer.
        self.mode: bool | None = None
        # The mode of the innermost `in_mode` block, as in `fit` and `predict`.
        self.block_mode: bool | None = None
        # Whether a model's first call is running, which may be meant only to make its weights.
        self.builds = False
        # The 16-bit type of the mixed layer that is running.
        self.half_dtype: torch.dtype | None = None
        # While shapes are probed: what gives the buffers their values back.
        self.probed_buffers: Rollback | None = None


context = CallContext()


def is_trial() -> bool:
    """Whether a call is only being traced, or run on zeros for its shapes."""
    return torch.compiler.is_compiling() or context.probed_buffers is not None


def having(name: str, value: bool) -> contextlib.AbstractContextManager[None]:
    """Set an attribute of the context inside a `with` block."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _Setting(name, value)


class _Setting:
    """Cheaper than a generator, which every `predict` would pay for."""

    def __init__(self, name: str, value: bool) -> None:
        self._name, self._value, self._before = name, value, getattr(context, name)

    def __enter__(self) -> None:
        setattr(context, self._name, self._value)

    def __exit__(self, *error: object) -> None:
        setattr(context, self._name, self._before)

"""What the calls around a layer's call have set for it."""

import threading

import torch

from kerasish.core.rollback import Rollback


class CallContext(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        # `training` of the innermost layer that is running, or None outside any layer.
        self.mode: bool | None = None
        # The 16-bit type of the mixed layer that is running.
        self.half_dtype: torch.dtype | None = None
        # While shapes are probed: what gives the buffers their values back.
        self.probed_buffers: Rollback | None = None


context = CallContext()

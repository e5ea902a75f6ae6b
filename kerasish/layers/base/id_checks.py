"""Ids out of range on a GPU. CUDA would trip an assertion that ends all its use in the process, and MPS read zeros."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from kerasish import fusion
from kerasish.core import gpu, torch_private
from kerasish.layers.base.layer import Layer
from kerasish.losses.checks import can_read

# For each layer, minus the lowest and plus the highest faulty value so far. 0 is always a valid id.
_faults: weakref.WeakKeyDictionary[Layer, Tensor] = weakref.WeakKeyDictionary()
_thread = threading.local()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside a `with` block, only note faulty ids, without waiting for the GPU. The caller asks `faults_of`."""
    before, _thread.defers = getattr(_thread, "defers", False), True
    try:
        yield
    finally:
        _thread.defers = before


def guarded(layer: Layer, given: Tensor, ids: Tensor, low: int, high: int) -> Tensor:
    """Return ids that are safe to look up. `given` is what they were made from, for `layer.check_values`."""
    if torch.compiler.is_compiling() or not (gpu.is_gpu(ids.device) or ids.is_mps) or not ids.numel():
        return ids
    if not getattr(_thread, "defers", False):
        if can_read(given):
            layer.check_values(given)
        return ids.clamp(low, high) if fusion.is_recording() else ids
    if layer not in _faults or _faults[layer].device != ids.device:
        with torch_private.unrecorded():
            _faults[layer] = torch.zeros(2, dtype=torch.float64, device=ids.device)
    safe = ids.clamp(low, high)
    lowest, highest = torch.where(safe == given, 0, given.detach().double()).aminmax()
    torch.maximum(_faults[layer], torch.stack([-lowest, highest]), out=_faults[layer])
    return safe


def faults_of(modules: list[nn.Module]) -> dict[Layer, Tensor]:
    """Return the live record of each module that has one: zeros unless it has met a faulty id."""
    return {module: _faults[module] for module in modules if isinstance(module, Layer) and module in _faults}


def raise_noted(layer: Layer, record: Tensor) -> None:
    """Raise the layer's own error for the ids in its record, if there are any."""
    lowest, highest = record.tolist()
    layer.check_values(torch.tensor([-lowest, highest], dtype=torch.float64))

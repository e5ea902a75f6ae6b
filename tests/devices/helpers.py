"""Ways to test device code without a card: the meta device for placement, and the CPU posing as a card."""

import contextlib
from unittest import mock

import torch

from kerasish import config, devices, replay, tree
from kerasish.torch_private import DispatchMode


def default_device(name):
    """Inside a `with` block, new layers, metrics and tensors go to this device."""
    return mock.patch.object(config, "_device", torch.device(name))


class OneDevice(DispatchMode):
    """Asserts what CUDA would: an operation's tensors share a device, apart from scalars that it only reads.

    Meta kernels alone accept a stray CPU tensor. `uploads` lists the copies that leave the host.
    """

    def __init__(self):
        super().__init__()
        self.uploads = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        tensors = [leaf for leaf in tree.flatten((args, kwargs)) if torch.is_tensor(leaf)]
        if name not in ("copy_", "_to_copy"):
            takes_scalars = torch.Tag.pointwise in op.tags or name in ("where", "masked_fill", "fill_")
            written = tensors[:1] if name.endswith("_") else []
            placed = {t.device for t in (*written, *(t for t in tensors if t.ndim or not takes_scalars))}
            assert len(placed) <= 1, f"{op} got tensors on {placed}"
        result = op(*args, **kwargs)
        if name in ("copy_", "_to_copy") and tensors[-1].is_cpu and not result.is_cpu:
            self.uploads.append(tuple(result.shape))
        return result


class Literals(torch.overrides.TorchFunctionMode):
    """Lists the tensors that are made from Python's numbers off the host. On meta that calls no kernel."""

    def __init__(self):
        super().__init__()
        self.uploads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name in ("tensor", "new_tensor", "as_tensor") and not (torch.is_tensor(args[-1]) or result.is_cpu):
            self.uploads.append(args[-1])
        return result


class HostReads(DispatchMode):
    """Counts the reads of a tensor's value, each of which would wait for a card."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in op.tags or op.__name__.startswith("nonzero")
        return op(*args, **(kwargs or {}))


def _capture(function, generators, device):
    """Like a CUDA graph: nothing runs at first, Python never runs again, and memory stays where it is."""
    results = []

    def keep_outputs(unused):
        results.append(outputs := function())
        return [leaf for leaf in tree.flatten(outputs) if torch.is_tensor(leaf)], unused

    program = replay.Program(replay.record(keep_outputs, [torch.zeros(1)]))
    static = [leaf.detach() for leaf in tree.flatten(results[0]) if torch.is_tensor(leaf)]
    for tensor in static:
        tensor.zero_()

    def refill(values):
        for tensor, value in zip(static, values, strict=True):
            tensor.copy_(value)

    return results[0], lambda: program.run([torch.zeros(1)], 1, refill)


@contextlib.contextmanager
def cpu_as_card():
    """Take the card's paths with CPU tensors. This tests their logic, and nothing about CUDA."""
    with mock.patch.multiple(
        devices,
        is_card=lambda device: True,
        free_bytes=lambda device: 2**30,
        upload=lambda tensors, device: [tensor.clone() for tensor in tensors],
        warming_up=contextlib.nullcontext,
        capture=_capture,
    ):
        yield

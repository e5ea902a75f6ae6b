"""Ways to test device code without a GPU: the meta device for placement, and the CPU posing as a GPU."""

import contextlib
import random
import types
from unittest import mock

import torch

from kerasish import config
from kerasish.core import gpu, tree
from kerasish.core.torch_private import DispatchMode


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
    """Counts the reads of a tensor's value, each of which would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in op.tags or op.__name__.startswith("nonzero")
        return op(*args, **(kwargs or {}))


def _in_another_order(jobs, device):
    """Run the jobs in a random order, bound only by their lanes and by what they wait for, as a GPU may."""
    lanes, done, chance = {}, set(), random.Random(0)
    for number, (job, lane, awaited) in enumerate(jobs):
        lanes.setdefault(lane, []).append((number, job, awaited))
    draws = [number for lane in lanes.values() for number, job, _ in lane if job.args[0].is_random]
    while ready := [
        lane
        for lane in lanes.values()
        # A GPU's random numbers depend on the order of queueing, and the CPU's on that of running.
        if lane and done.issuperset(lane[0][2]) and lane[0][0] not in sorted(set(draws) - done)[1:]
    ]:
        number, job, _ = chance.choice(ready).pop(0)
        job()
        done.add(number)
    assert not any(lanes.values())


@contextlib.contextmanager
def cpu_as_gpu():
    """Take the GPU's paths with CPU tensors. This tests their logic, and nothing about CUDA."""
    with mock.patch.multiple(
        gpu,
        is_gpu=lambda device: True,
        has_free=lambda device, count: count <= 2**32,
        upload=lambda tensors, device: [tensor.clone() for tensor in tensors],
        send=lambda values, target: target.copy_(values),
        run_in_lanes=_in_another_order,
        waits_for_gpu=lambda function, device: bool(function()),
        capture=lambda function, *rest: types.SimpleNamespace(replay=function),
    ):
        yield

"""The processes that `torchrun` starts, and what they tell each other. Without it there is one, and no talk."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kerasish import config, fusion
from kerasish.core.files import PathLike

Value = TypeVar("Value")


@dataclasses.dataclass
class _Job:
    count: int = 1
    rank: int = 0
    # Inside `fit`, `evaluate` or `predict`, whose callbacks need not do the same in every process.
    is_busy: bool = False
    # Whether the running forward pass sees only this process's rows of the batch.
    is_split: bool = False


_job = _Job()
if "TORCHELASTIC_RUN_ID" in os.environ:
    _job = _Job(int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
_writes: collections.Counter[str] = collections.Counter()


def count() -> int:
    """Return how many processes run this script."""
    return _job.count


def rank() -> int:
    """Return this process's number. Number 0 prints and writes."""
    return _job.rank


@contextlib.contextmanager
def _as_job(**changes: Any) -> Iterator[None]:
    global _job
    before, _job = _job, dataclasses.replace(_job, **changes)
    try:
        yield
    finally:
        _job = before


def alone() -> contextlib.AbstractContextManager[None]:
    """Inside a `with` block, train, predict, print and write as if this were the only process."""
    return _as_job(count=1, rank=0)


def busy() -> contextlib.AbstractContextManager[None]:
    """Mark a call that all processes make together. Calls that its callbacks make stay local."""
    return _as_job(is_busy=True)


def splitting() -> contextlib.AbstractContextManager[None]:
    """Mark a forward pass on this process's rows of a batch."""
    return _as_job(is_split=True)


def is_split() -> bool:
    """Whether other processes have the rest of the batch that is being computed."""
    return _job.is_split


def are_in_step() -> bool:
    """Whether there are other processes, and they are making the same call."""
    return _job.count > 1 and not _job.is_busy


def say(text: str) -> None:
    """Print in the first process only. Letters that the output lacks, as a pipe on Windows may, are escaped."""
    if _job.rank == 0:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@functools.cache
def _host_group() -> Any:
    """Join the others, and return the group for tensors on the CPU, whose exchange never waits for a GPU."""
    if not dist.is_initialized():
        store, own, size = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, and still holds the addresses of the processes that died.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        backend = "nccl" if config.default_device().type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=own, world_size=size)
    atexit.register(_leave)
    return dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def _leave() -> None:
    """Drop every hold on the groups: a thread of theirs that outlives Python aborts the process."""
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _exchange(collective: Callable[..., Any], *args: Any, on_host: bool = True) -> None:
    group = _host_group()
    try:
        collective(*args, group=group if on_host else None)
    except RuntimeError as error:
        error.add_note(
            "Another process has died, or is not making the same call. Start the job again: with a "
            "BackupAndRestore callback it goes on from the last backup."
        )
        raise


def from_each(*numbers: float) -> list[list[float]]:
    """Return every process's numbers, by rank."""
    table = torch.zeros(_job.count, len(numbers), dtype=torch.float64)
    table[_job.rank] = torch.tensor(numbers, dtype=torch.float64)
    add_up(table)
    return table.tolist()


def objects_from_each(value: Value) -> list[Value]:
    """Return every process's value, by rank."""
    values = [value] * _job.count
    _exchange(dist.all_gather_object, values, value)
    return values


def from_first(value: Value) -> Value:
    """Return the first process's value."""
    values = [value]
    _exchange(dist.broadcast_object_list, values, 0)
    return values[0]


def add_up(tensor: Tensor) -> None:
    """Replace a contiguous tensor by its sum over the processes."""
    _exchange(dist.all_reduce, tensor, on_host=tensor.is_cpu)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite tensors with the first process's."""
    for tensor in tensors:
        dense = tensor.data.contiguous()
        _exchange(dist.broadcast, dense, 0, on_host=dense.is_cpu)
        tensor.data.copy_(dense)


def _sum_kernel(tensor: Tensor, ticket: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    # Each process records when it needs to, so that must not involve the others.
    if not fusion.is_recording():
        add_up(result)
    return result


# An operation of its own, so that a recording holds it. Changing the ticket keeps it from being dropped.
_library = torch.library.Library("kerasish", "FRAGMENT")
_library.define("summed(Tensor tensor, Tensor(a!) ticket) -> Tensor")
_library.impl("summed", _sum_kernel, "CompositeExplicitAutograd")
_ticket = torch.zeros(1)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.ops.kerasish.summed(tensor, _ticket)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.kerasish.summed(gradient, _ticket)


def summed(tensor: Tensor) -> Tensor:
    """Return the sum over the processes, in a way that can be recorded and differentiated."""
    return _Summed.apply(tensor)


def write_once(path: PathLike, write: Callable[[], None]) -> None:
    """Let the first process write a file, and the others wait for it so that they can go on to read it.

    The first never waits, so a script may also save under `if rank == 0`.
    """
    if not are_in_step():
        return write() if _job.rank == 0 else None
    store, name = _host_group().get_group_store(), os.path.basename(path)
    _writes[name] += 1
    key = f"written {name} {_writes[name]}"
    if _job.rank == 0:
        try:
            write()
        except Exception as error:
            store.set(key, repr(error))
            raise
        store.set(key, "")
    elif failure := store.get(key).decode():
        raise OSError(f"The first process could not write '{path}': {failure}")
    return None

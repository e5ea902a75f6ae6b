"""The form of a recording: kernel calls whose operands are windows on blocks of memory.

A view is just another window on the same block, so a recording holds no view operations.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kerasish.core import tree
from kerasish.core.torch_private import Operation


@dataclass(eq=False)
class Memory:
    """A block of bytes. One that outlives the function, as a weight does, is external and has `storage`."""

    size: int
    device: torch.device
    storage: torch.UntypedStorage | None = None
    is_external: bool = False


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor: a strided window on a block."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def fresh(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Operand":
        """Return a contiguous tensor on a block of its own."""
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Memory(math.prod(shape) * dtype.itemsize, device), 0, shape, stride, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.memory.device.type == "cpu"

    def with_layout(self, shape: tuple[int, ...], stride: tuple[int, ...]) -> "Operand":
        return Operand(self.memory, self.offset, shape, stride, self.dtype)

    def permuted(self, *axes: int) -> "Operand":
        return self.with_layout(tuple(self.shape[a] for a in axes), tuple(self.stride[a] for a in axes))

    def expanded(self, shape: tuple[int, ...]) -> "Operand":
        """Return this tensor broadcast to `shape`."""
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        own = zip(self.shape, self.stride, shape[added:], strict=True)
        return self.with_layout(shape, (0,) * added + tuple(s if size == new else 0 for size, s, new in own))

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """Return this window on real memory."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


def may_overlap(first: Operand, second: Operand) -> bool:
    """False only if two tensors are sure to share no element, as different columns of a matrix do."""
    if first.memory is not second.memory:
        return False
    if first.dtype is not second.dtype:
        return True
    for period in {first.memory.size, *first.stride, *second.stride} - {0, 1}:
        (start, stop), (other_start, other_stop) = _span(first, period), _span(second, period)
        if max(stop, other_stop) <= period and (stop <= other_start or other_stop <= start):
            return False
    return True


def _span(operand: Operand, period: int) -> tuple[int, int]:
    """The range of a tensor's positions modulo `period`, provided that it ends within one period."""
    start = operand.offset % period
    steps = zip(operand.shape, operand.stride, strict=True)
    return start, start + 1 + sum((size - 1) * stride for size, stride in steps if stride % period)


def operands_in(value: tree.Tree) -> list[Operand]:
    """Return the operands among the leaves of `value`."""
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, Operand)]


def map_operands(change: Callable[[Operand], Any], value: tree.Tree) -> tree.Tree:
    """Apply `change` to the operands among the leaves of `value`."""
    return tree.map_structure(lambda leaf: change(leaf) if isinstance(leaf, Operand) else leaf, value)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides lay out this shape alike. That of an axis of length one has no effect."""
    return all(size <= 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@dataclass(eq=False)
class Call:
    """One aten operation. It fills `results`, which are fresh memory, and changes `changes` in place."""

    op: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tree.Tree = None
    changes: tuple[Operand, ...] = ()

    @classmethod
    def copy(cls, target: Operand, source: Operand) -> "Call":
        return cls(torch.ops.aten.copy_.default, (target, source), changes=(target,))

    @functools.cached_property
    def name(self) -> str:
        return self.op.__name__.partition(".")[0]

    @functools.cached_property
    def uses(self) -> list[Operand]:
        return operands_in((self.args, self.kwargs))

    @functools.cached_property
    def writes(self) -> list[Operand]:
        return [*operands_in(self.results), *self.changes]

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Call":
        return Call(self.op, *map_operands(change, (self.args, self.kwargs, self.results, self.changes)))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def generators(self) -> list[torch.Generator]:
        return [arg for arg in (*self.args, *self.kwargs.values()) if isinstance(arg, torch.Generator)]

    @property
    def work(self) -> int:
        """A rough count of multiplications, with a pass over an element counted as several."""
        name, tensors = self.name, self.uses
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            return tensors[-2].numel * tensors[-1].shape[-1]
        is_heavy = any(word in name for word in ("convolution", "rnn", "attention"))
        largest = max((operand.numel for operand in (*tensors, *self.writes)), default=0)
        return largest * (128 if is_heavy else 16)


@dataclass
class Recording:
    """What a function did: `outputs` is its result, with operands in place of tensors.

    It ran on `examples`, and changed the tensors in `state`. `results` holds the values of its outputs, followed
    by those that it left in its state. `drawn_to` is where it left torch's default generators.
    """

    inputs: list[Operand]
    calls: list[Call]
    outputs: tree.Tree
    examples: Sequence[Tensor] = ()
    state: Sequence[Tensor] = ()
    results: Sequence[Tensor] = ()
    drawn_to: dict[str, Tensor] = field(default_factory=dict)

    @property
    def largest_result(self) -> int:
        """The size in bytes of the largest block that the function made."""
        return max((out.memory.size for call in self.calls for out in operands_in(call.results)), default=0)

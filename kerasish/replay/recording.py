"""The form of a recording: kernel calls whose operands are windows on blocks of memory.

A view is just another window on the same block, so a recording holds no view operations.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kerasish import tree


@dataclass(eq=False)
class Memory:
    """A block of bytes. It has `storage` from the start only if it outlives the function, as a weight does."""

    size: int
    device: torch.device
    storage: torch.UntypedStorage | None = None
    is_external: bool = False


@dataclass(frozen=True)
class Operand:
    """A tensor: a strided window on a block."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """Return this window on real memory."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


def operands_in(value: tree.Tree) -> list[Operand]:
    """Return the operands among the leaves of `value`."""
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, Operand)]


@dataclass(eq=False)
class Call:
    """One aten operation. It fills `results`, which are fresh memory, and changes `changes` in place."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tree.Tree = None
    changes: tuple[Operand, ...] = ()

    @property
    def uses(self) -> list[Operand]:
        return operands_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Operand]:
        return [*operands_in(self.results), *self.changes]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def work(self) -> int:
        """A rough count of multiplications, with a pass over an element counted as several."""
        name, tensors = self.op.__name__.partition(".")[0], self.uses
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            return tensors[-2].numel * tensors[-1].shape[-1]
        is_heavy = any(word in name for word in ("convolution", "rnn", "attention"))
        return max((operand.numel for operand in (*tensors, *self.writes)), default=0) * (
            128 if is_heavy else 16
        )


@dataclass
class Recording:
    """What a function did: `outputs` is its result, with operands in place of tensors."""

    inputs: list[Operand]
    calls: list[Call]
    outputs: tree.Tree

    @property
    def largest_result(self) -> int:
        """The size in bytes of the largest block that the function made."""
        return max((out.memory.size for call in self.calls for out in operands_in(call.results)), default=0)

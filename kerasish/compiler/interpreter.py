"""Run a recording's calls one at a time, each into memory of its own."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kerasish.compiler.graph import Call, Memory, Operand, map_operands, same_strides
from kerasish.core import tree
from kerasish.fusion import Unrecordable


def tensor_of(operand: Operand, blocks: dict[Memory, Tensor]) -> Tensor:
    """Return an operand as a tensor. `blocks` holds, for each block, a tensor that starts where it does."""
    memory = operand.memory
    if memory.storage is not None:
        return operand.on(memory.storage)
    if memory not in blocks:
        blocks[memory] = torch.empty(memory.size, dtype=torch.uint8, device=memory.device)
    start = blocks[memory].storage_offset() * blocks[memory].itemsize // operand.dtype.itemsize
    return dataclasses.replace(operand, offset=operand.offset + start).on(blocks[memory].untyped_storage())


def run_call(call: Call, blocks: dict[Memory, Tensor], expiring: Sequence[Memory] = ()) -> None:
    """Run a call on `blocks`, add its results to them, and drop those that nothing needs any more."""
    args, kwargs = map_operands(lambda operand: tensor_of(operand, blocks), (call.args, call.kwargs))
    results = call.op(*args, **kwargs)
    for operand, result in zip(tree.flatten(call.results), tree.flatten(results), strict=False):
        if operand is not None:
            has_strides = same_strides(operand.shape, operand.stride, result.stride())
            if result.storage_offset() != operand.offset or not has_strides:
                raise Unrecordable(f"{call.op} chose another layout")
            blocks[operand.memory] = result.as_strided((0,), (1,), 0)
    for memory in expiring:
        del blocks[memory]

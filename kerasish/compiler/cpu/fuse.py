"""Turn a list of calls into kernels where possible, with neighbouring loops fused."""

import collections
import dataclasses

from kerasish.compiler.cpu import conv, index_add, matmul
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.cpu.loops import Loop, shared_blocks
from kerasish.compiler.cpu.target import Target
from kerasish.compiler.graph import Call, Memory, Operand, may_overlap

# How many items back a loop looks for one to join.
_REACH = 8

Item = Call | Kernel | Loop


def schedule(calls: list[Call], survivors: set[Memory], target: Target) -> list[Call | Kernel]:
    """Return what does the same as `calls`. Of the memory that they write, only `survivors` is read later."""
    items: list[Item] = []
    pieces = [piece for call in _with_rows(calls) for piece in conv.lowered(call, target) or [call]]
    for piece in pieces:
        item = piece if isinstance(piece, Kernel) else _translated(piece)
        if not (isinstance(item, Loop) and _joins_earlier(item, items)):
            items.append(item)
    loads = (item.loaded() if isinstance(item, Loop) else item.uses for item in items)
    read = survivors | {op.memory for operands in loads for op in operands}
    return [item.kernel(read) if isinstance(item, Loop) else item for item in items]


def _translated(call: Call) -> Item:
    return (
        matmul.product_kernel(call)
        or matmul.transposition_kernel(call)
        or index_add.row_sum_kernel(call)
        or Loop.of(call)
        or call
    )


def is_native(call: Call) -> bool:
    """Whether generated code will do this call."""
    return matmul.is_product(call) and matmul.has_rows(call.results) or Loop.of(call) is not None


def _joins_earlier(loop: Loop, items: list[Item]) -> bool:
    for earlier in items[: -_REACH - 1 : -1]:
        if isinstance(earlier, Loop) and earlier.absorb(loop):
            return True
        if any(may_overlap(op, out) for op, out in shared_blocks(earlier, loop)):  # Then their order matters.
            return False
    return False


def _with_rows(calls: list[Call]) -> list[Call]:
    """Give each product a right operand that has rows. One copy serves until the original changes."""
    copies: dict[Memory, dict[Operand, Operand]] = collections.defaultdict(dict)
    result = []
    for call in calls:
        if matmul.is_product(call) and not matmul.has_rows(right := call.args[-1]):
            known = copies[right.memory]
            if right not in known:
                known[right] = Operand.fresh(right.shape, right.dtype, right.memory.device)
                result.append(Call.copy(known[right], right))
            call = dataclasses.replace(call, args=(*call.args[:-1], known[right]))
        result.append(call)
        for out in call.writes:
            copies.pop(out.memory, None)
    return result

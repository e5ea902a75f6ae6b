"""Simplifications of a recording."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kerasish.compiler.graph import Call, Memory, Operand, Recording, operands_in


def needed_calls(recording: Recording) -> list[Call]:
    """Drop the calls whose results nothing reads. Random ones stay, so that later draws are the same."""
    wanted = {operand.memory for operand in operands_in(recording.outputs)}
    kept = []
    for call in reversed(recording.calls):
        written = [operand.memory for operand in call.writes]
        if not written or call.is_random or any(memory in wanted or memory.is_external for memory in written):
            kept.append(call)
            wanted.update(operand.memory for operand in call.uses)
    return kept[::-1]


def split_constants(calls: list[Call], inputs: set[Memory]) -> tuple[list[Call], list[Call]]:
    """Return the calls that give the same result every time, and the rest."""
    writers = collections.Counter(memory for call in calls for memory in {out.memory for out in call.writes})
    constants: set[Memory] = set()
    once: list[Call] = []
    always: list[Call] = []
    for call in calls:
        written = {operand.memory for operand in call.writes}
        owns_results = all(writers[m] == 1 and not m.is_external and m not in inputs for m in written)
        reads_constants = {operand.memory for operand in call.uses} - written <= constants
        if written and owns_results and reads_constants and not call.is_random:
            constants |= written
            once.append(call)
        else:
            always.append(call)
    return once, always


def last_uses(calls: Sequence[Any], survivors: set[Memory]) -> dict[Any, list[Memory]]:
    """Return, for each call, the blocks that nothing needs after it."""
    last = {operand.memory: call for call in calls for operand in (*call.uses, *call.writes)}
    expiring: dict[Any, list[Memory]] = {call: [] for call in calls}
    for memory, call in last.items():
        if memory not in survivors and not memory.is_external:
            expiring[call].append(memory)
    return expiring


def with_addends(calls: list[Call], survivors: set[Memory]) -> list[Call]:
    """Make `a @ b + c` one product that starts from c. This changes the rounding."""
    readers = collections.Counter(operand.memory for call in calls for operand in call.uses)
    last_write = {out.memory: index for index, call in enumerate(calls) for out in call.writes}
    products: dict[Operand, Call] = {}
    replaced: dict[Call, Call | None] = {}
    for index, call in enumerate(calls):
        if call.name == "mm" and not call.kwargs and readers[call.results.memory] == 1:
            is_movable = all(op.numel and last_write.get(op.memory, 0) <= index for op in call.uses)
            if is_movable and call.results.memory not in survivors:
                products[call.results] = call
        elif call.name == "add" and not call.kwargs and len(call.args) == len(call.uses) == 2:
            for term, addend in (call.args[::-1], call.args):
                same_layout = call.results.with_layout(term.shape, term.stride) == call.results
                if term in products and same_layout and addend.dtype is term.dtype:
                    replaced[products[term]] = None
                    args = addend, *products[term].args
                    replaced[call] = Call(torch.ops.aten.addmm.default, args, results=call.results)
                    break
    return [new for call in calls if (new := replaced.get(call, call)) is not None]


def without_copies(
    calls: list[Call], fixed: set[Memory], inputs: set[Memory], takes_any_strides: Callable[[Call], bool]
) -> list[Call]:
    """Make a tensor that is copied into a piece of another, as `cat` does, in that piece from the start."""
    operands: dict[Memory, set[Operand]] = collections.defaultdict(set)
    writers: dict[Memory, list[int]] = collections.defaultdict(list)
    users: dict[Memory, list[Call]] = collections.defaultdict(list)
    for index, call in enumerate(calls):
        for operand in (*call.uses, *call.writes):
            operands[operand.memory].add(operand)
            users[operand.memory].append(call)
        for out in call.writes:
            writers[out.memory].append(index)
    assembled = {m for m in writers.keys() - inputs if _is_assembled(m, [calls[i] for i in writers[m]])}
    moved: dict[Operand, Operand] = {}
    dropped = set()
    for index, call in reversed(list(enumerate(calls))):
        if call.name != "copy_" or len(call.uses) != 2 or call.uses[0].memory not in assembled:
            continue
        target, source = moved.get(call.uses[0], call.uses[0]), call.uses[1]
        made_by = writers.get(source.memory)
        is_movable = not (source in moved or source.memory in fixed or source.memory.is_external)
        if not (is_movable and made_by and made_by[-1] < index):
            continue
        if source.numel * source.dtype.itemsize != source.memory.size or not source.numel:
            continue
        places = {operand: _relocated(operand, source, target) for operand in operands[source.memory]}
        if None not in places.values() and all(map(takes_any_strides, users[source.memory])):
            moved |= {operand: place for operand, place in places.items() if place is not None}
            dropped.add(call)
    affected = {call for operand in moved for call in users[operand.memory]}
    changed = {call: call.with_operands(lambda op: moved.get(op, op)) for call in affected}
    return [changed.get(call, call) for call in calls if call not in dropped]


def _is_assembled(memory: Memory, writers: list[Call]) -> bool:
    """Whether each element of a block is written once, by a copy."""
    pieces = [call.writes[0] for call in writers if call.name == "copy_"]
    is_covered = sum(piece.numel * piece.dtype.itemsize for piece in pieces) == memory.size
    return is_covered and not memory.is_external and len({piece.offset for piece in pieces}) == len(writers)


def _relocated(view: Operand, source: Operand, target: Operand) -> Operand | None:
    """Where a view of `source`, which fills its block, lies once `source` is `target`, if strides can say so."""
    if not (view.dtype is source.dtype is target.dtype and source.shape == target.shape):
        return None
    axes: list[tuple[int, int, int]] = []  # Old stride, size and new stride, from the innermost.
    for old, size, new in sorted(zip(source.stride, source.shape, target.stride, strict=True)):
        if size == 1:
            continue
        if old != (axes[-1][0] * axes[-1][1] if axes else 1) or (not axes and new != 1):
            return None
        if axes and new == axes[-1][2] * axes[-1][1]:
            axes[-1] = axes[-1][0], axes[-1][1] * size, axes[-1][2]
        else:
            axes.append((old, size, new))
    if not axes:
        return None
    reached = [view.offset // old % size for old, size, _ in axes]
    offset = target.offset + sum(start * new for start, (_, _, new) in zip(reached, axes, strict=True))
    strides = []
    for size, stride in zip(view.shape, view.stride, strict=True):
        axis = max((axis for axis, (old, _, _) in enumerate(axes) if stride % old == 0))
        step = stride // axes[axis][0]
        reached[axis] += step * (size - 1)
        strides.append(step * axes[axis][2])
    if any(last >= size for last, (_, size, _) in zip(reached, axes, strict=True)):
        return None
    return Operand(target.memory, offset, view.shape, tuple(strides), view.dtype)

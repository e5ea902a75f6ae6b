"""Arrange a step's calls so that a GPU can run several at once. A small kernel leaves most of it idle."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator

import torch

from kerasish.compiler.graph import Call, Operand

LANES = 3
# A foreach kernel gives up to 65,536 elements of a tensor to one block of threads, and takes 32 or so tensors.
_MOST_PIECES, _SMALLEST_PIECE = 32, 2048
_WORTH_CUTTING, _FILLS_THE_GPU = 2**14, 2**22
_ELEMENTWISE = {"_fused_adam_"} | {
    f"_foreach_{name}_"
    for name in ("add", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "rsqrt", "abs", "maximum", "copy")
}


def assign_lanes(calls: list[Call], lanes: int) -> list[tuple[int, list[int]]]:
    """Return each call's lane, and the calls in other lanes that it has to wait for."""
    plan: list[tuple[int, list[int]]] = []
    # For each call, a bit for every call that is sure to have ended before it begins.
    earlier: list[int] = []
    last = [-1] * lanes

    def ended_with(numbers: Iterable[int]) -> int:
        return functools.reduce(operator.or_, (earlier[n] | 1 << n for n in numbers if n >= 0), 0)

    for number, needs in enumerate(_needs(calls)):
        ended = ended_with(needs)
        # Best is a lane that holds nothing up. Otherwise take the one that has been left alone the longest.
        lane = min(
            range(lanes),
            key=lambda k: (last[k] not in needs, last[k] >= 0 and not ended >> last[k] & 1, last[k]),
        )
        implied = functools.reduce(operator.or_, (earlier[n] for n in needs), ended_with([last[lane]]))
        plan.append((lane, sorted(n for n in needs if not implied >> n & 1)))
        earlier.append(ended | implied)
        last[lane] = number
    return plan


def _needs(calls: list[Call]) -> Iterator[set[int]]:
    """Yield the earlier calls that write what each one touches, or read what it writes."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = collections.defaultdict(list)
    for number, call in enumerate(calls):
        read: set[Hashable] = {operand.memory for operand in call.uses}
        written: set[Hashable] = {operand.memory for operand in call.writes}
        if "cudnn_rnn" in call.name:  # These share scratch space inside cuDNN.
            written.add("cudnn")
        needs = {writer[block] for block in read | written if block in writer}
        yield needs.union(*(readers.pop(block, ()) for block in written))
        for block in read - written:
            readers[block].append(number)
        writer.update(dict.fromkeys(written, number))


def with_foreach_spread(calls: list[Call]) -> list[Call]:
    """Give each large tensor of an optimizer's kernels a call of its own, in pieces. No bit changes."""
    return [part for call in calls for part in _spread(call)]


def _spread(call: Call) -> list[Call]:
    is_product = call.name == "_foreach_mul" and isinstance(call.args[1], Operand)
    if not (is_product or call.name in _ELEMENTWISE):
        return [call]
    leading: list[Operand] = call.args[0]
    # After its five lists of tensors, Adam takes one of step counts, which suit any piece.
    lists = [arg for arg in call.args[:5] if isinstance(arg, list) and arg]
    large = [
        index
        for index, lead in enumerate(leading)
        if lead.numel >= _WORTH_CUTTING and all(_walks_beside(arg[index], lead) for arg in lists)
    ]
    is_shared = len({operand.memory for operand in leading}) < len(leading)
    if is_shared or not large or sum(operand.numel for operand in leading) > _FILLS_THE_GPU:
        return [call]
    parts = [_only(call, [index]) for index in large]
    if is_product:
        parts = [Call(torch.ops.aten.mul.Tensor, (p.args[0][0], p.args[1]), {}, p.results[0]) for p in parts]
    else:
        parts = list(map(_in_pieces, parts))
    small = [index for index in range(len(leading)) if index not in large]
    return parts + [_only(call, small)] * bool(small)


def _walks_beside(other: object, lead: Operand) -> bool:
    """Whether both fill their blocks in the same order."""
    if not isinstance(other, Operand):
        return False
    is_whole = other.numel * other.dtype.itemsize == other.memory.size
    return is_whole and (other.shape, other.stride) == (lead.shape, lead.stride)


def _only(call: Call, indices: list[int]) -> Call:
    """Return a foreach call for some of its tensors."""
    args, results = (
        [[part[i] for i in indices] if isinstance(part, list) and part else part for part in parts]
        for parts in (call.args, [call.results])
    )
    kept = {operand for arg in args if isinstance(arg, list) for operand in arg}
    return Call(call.op, tuple(args), call.kwargs, results[0], tuple(op for op in call.changes if op in kept))


def _in_pieces(call: Call) -> Call:
    total = call.args[0][0].numel
    size = -(-total // (_MOST_PIECES * _SMALLEST_PIECE)) * _SMALLEST_PIECE

    def pieces(whole: Operand) -> list[Operand]:
        return [
            Operand(whole.memory, start, (min(size, total - start),), (1,), whole.dtype)
            if whole.shape
            else whole
            for start in range(0, total, size)
        ]

    args = tuple(pieces(arg[0]) if isinstance(arg, list) and arg else arg for arg in call.args)
    return dataclasses.replace(call, args=args)

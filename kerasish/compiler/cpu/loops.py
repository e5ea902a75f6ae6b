"""Elementwise operations and reductions over one index space, fused into one pass over memory."""

import dataclasses
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kerasish.compiler.cpu import elementwise
from kerasish.compiler.cpu.elementwise import ARITHMETIC, CHOICES, POWERS, REDUCTIONS
from kerasish.compiler.cpu.ir import STORED_AS, Function, Index, Register, Vector
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.graph import Call, Memory, Operand, may_overlap

MOST_STEPS = 64
# A sum of more terms than this is kept in float64.
_LONG_SUM = 512


class Step(NamedTuple):
    """One operation. Its tensors have the shape of the loop, with stride 0 where they repeat."""

    name: str
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    out: Operand

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Step":
        args = tuple(change(arg) if isinstance(arg, Operand) else arg for arg in self.args)
        return Step(self.name, args, self.keywords, change(self.out))


@dataclasses.dataclass(eq=False)
class Loop:
    """Steps over `shape`, outermost axis first. Any reductions among them run over the `reduced` axes."""

    shape: tuple[int, ...]
    reduced: tuple[bool, ...] | None
    steps: list[Step]

    @property
    def uses(self) -> list[Operand]:
        return [arg for step in self.steps for arg in step.args if isinstance(arg, Operand)]

    @property
    def writes(self) -> list[Operand]:
        return [step.out for step in self.steps]

    @classmethod
    def of(cls, call: Call) -> "Loop | None":
        """Return the loop that does a call, if there is one."""
        is_supported = all(op.dtype in STORED_AS and op.numel and op.is_cpu for op in call.uses + call.writes)
        if len(call.writes) != 1 or not is_supported:
            return None
        name, out = call.name.removesuffix("_"), call.writes[0]
        if name in REDUCTIONS:
            return cls._reduction(name, call, out)
        name = elementwise.ON_BOOLEANS.get(name, name) if out.dtype is torch.bool else name
        args = call.args[1:] if name in elementwise.OVERWRITING else call.args
        if not _is_elementwise(name, args, call.kwargs, out):
            return None
        step = Step(name, tuple(args), tuple(call.kwargs.items()), out)
        step = step.with_operands(lambda op: op.expanded(out.shape))
        others = [arg for arg in step.args if isinstance(arg, Operand) and arg != out]
        if call.changes and any(may_overlap(arg, out) for arg in others):
            return None
        return cls._ordered(step, out, None)

    @classmethod
    def _reduction(cls, name: str, call: Call, out: Operand) -> "Loop | None":
        source, axes, *_ = (*call.args, None)
        if not (source.dtype is out.dtype is torch.float32 and source.shape):
            return None
        rank = len(source.shape)
        reduced = [not axes or axis in axes or axis - rank in axes for axis in range(rank)]
        keeps_axes = len(out.shape) == rank
        kept = (stride for axis, stride in enumerate(out.stride) if not (keeps_axes and reduced[axis]))
        target = out.with_layout(source.shape, tuple(0 if gone else next(kept) for gone in reduced))
        return cls._ordered(Step(name, (source,), (), target), source, reduced)

    @classmethod
    def _ordered(cls, step: Step, lead: Operand, reduced: Sequence[bool] | None) -> "Loop":
        """Walk the axes in the order in which `lead` lies in memory."""
        axes = [axis for axis, size in enumerate(lead.shape) if size > 1]
        axes.sort(key=lambda axis: -(lead.stride[axis] or math.inf))
        shape = tuple(lead.shape[axis] for axis in axes)
        step = step.with_operands(lambda op: op.with_layout(shape, tuple(op.stride[axis] for axis in axes)))
        return cls(shape, None if reduced is None else tuple(reduced[axis] for axis in axes), [step])

    def split_as(self, shape: tuple[int, ...]) -> "Loop":
        """Return the same loop over a shape that cuts its axes into factors."""
        if shape == self.shape:
            return self
        sources, remaining = [], 1
        sizes = enumerate(self.shape)
        for size in shape:
            if remaining == 1:
                axis, remaining = next(sizes)
            remaining //= size
            sources.append((axis, remaining))

        def split(op: Operand) -> Operand:
            return op.with_layout(shape, tuple(op.stride[axis] * factor for axis, factor in sources))

        reduced = None if self.reduced is None else tuple(self.reduced[axis] for axis, _ in sources)
        return Loop(shape, reduced, [step.with_operands(split) for step in self.steps])

    def absorb(self, later: "Loop") -> bool:
        """Take in a loop that comes after this one, if doing both element by element gives the same result."""
        shape = _common_split(self.shape, later.shape)
        if shape is None or len(self.steps) + len(later.steps) > MOST_STEPS:
            return False
        first, second = self.split_as(shape), later.split_as(shape)
        if None not in (first.reduced, second.reduced) and first.reduced != second.reduced:
            return False
        totals = {step.out.memory for step in (*first.steps, *second.steps) if step.name in REDUCTIONS}
        for op, out in shared_blocks(first, second):
            if (op != out or op.memory in totals) and may_overlap(op, out):
                return False
        self.shape, self.steps = shape, first.steps + second.steps
        self.reduced = second.reduced if first.reduced is None else first.reduced
        return True

    def loaded(self) -> list[Operand]:
        """The operands that come from memory, and not straight from an earlier step."""
        made: set[Operand] = set()
        found = []
        for step in self.steps:
            found += [arg for arg in step.args if isinstance(arg, Operand) and arg not in made]
            made.add(step.out)
        return found

    def kernel(self, read: set[Memory]) -> Kernel:
        """Return the kernel, which stores only what is `read` after it or is external."""
        places: dict[Operand, int] = {}
        made: dict[Operand, int] = {}
        final = {step.out: number for number, step in enumerate(self.steps)}
        program, writes = [], []
        for number, step in enumerate(self.steps):
            args = tuple(
                ("number", json.dumps(arg)) if not isinstance(arg, Operand)
                else ("step", made[arg]) if arg in made
                else ("load", places.setdefault(arg, len(places)))
                for arg in step.args
            )  # fmt: skip
            is_stored = final[step.out] == number and (step.out.memory in read or step.out.memory.is_external)
            writes += [step.out] * is_stored
            place = places.setdefault(step.out, len(places)) if is_stored else None
            program.append(_Instruction(step.name, args, step.keywords, step.out.dtype, place))
            made[step.out] = number
        axes = [
            _Axis(size, bool(self.reduced and self.reduced[i]), tuple(op.stride[i] for op in places))
            for i, size in enumerate(self.shape)
        ] or [_Axis(1, False, (0,) * len(places))]
        recipe = _LoopRecipe(tuple(_merged(axes)), tuple(op.dtype for op in places), tuple(program))
        work = math.prod(self.shape) * (8 * len(places) + 2 * len(program))
        return Kernel(recipe, list(places), writes, work)


def shared_blocks(first: Call | Kernel | Loop, second: Loop) -> Iterator[tuple[Operand, Operand]]:
    """Yield each operand of either, together with what the other writes on the same block."""
    for writer, other in ((first, second), (second, first)):
        touched = [*other.uses, *other.writes]
        yield from ((op, out) for out in writer.writes for op in touched if op.memory is out.memory)


def _is_elementwise(name: str, args: Sequence[Any], keywords: dict[str, Any], out: Operand) -> bool:
    takes_others = any(isinstance(arg, (list, tuple, str, complex)) for arg in args)
    if takes_others or not keywords.keys() <= {"alpha", "value"}:
        return False
    if name in CHOICES:  # Out of range, a float has no integer that LLVM and torch agree on.
        takes_floats = any(isinstance(x, float) or getattr(x, "dtype", None) is torch.float32 for x in args)
        return out.dtype in (torch.float32, torch.bool) if takes_floats else not _may_wrap(args)
    return name in ARITHMETIC and out.dtype is torch.float32 and (name != "pow" or args[1] in POWERS)


def _may_wrap(args: Sequence[Any]) -> bool:
    """Whether torch could cut a single integer down to the narrower type of a tensor that it meets."""
    tensors = [arg for arg in args if isinstance(arg, Operand) and arg.dtype is not torch.bool]
    if len({op.dtype for op in tensors}) > 1 and not all(op.shape for op in tensors):
        return True
    limits = [torch.iinfo(op.dtype) for op in tensors]
    return any(type(arg) is int and not kind.min <= arg <= kind.max for arg in args for kind in limits)


def _common_split(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape that both become when their axes are cut into factors: (6, 4) and (2, 12) give (2, 3, 4)."""
    if math.prod(first) != math.prod(second):
        return None
    cuts = sorted({1}.union(*(itertools.accumulate(shape, operator.mul) for shape in (first, second))))
    pairs = list(itertools.pairwise(cuts))
    return None if any(high % low for low, high in pairs) else tuple(high // low for low, high in pairs)


class _Axis(NamedTuple):
    size: int
    is_reduced: bool
    strides: tuple[int, ...]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Make one axis of neighbours that every operand walks through without a jump."""
    merged = axes[:1]
    for axis in axes[1:]:
        outer = merged[-1]
        continues = outer.strides == tuple(stride * axis.size for stride in axis.strides)
        if continues and outer.is_reduced == axis.is_reduced:
            merged[-1] = axis._replace(size=outer.size * axis.size)
        else:
            merged.append(axis)
    return merged


class _Instruction(NamedTuple):
    name: str
    # Numbers are kept as JSON, in which 1, 1.0 and True differ.
    args: tuple[tuple[str, Any], ...]
    keywords: tuple[tuple[str, Any], ...]
    dtype: torch.dtype
    place: int | None


@dataclasses.dataclass(frozen=True)
class _LoopRecipe:
    """Kept axes loop outside reduced ones, and the last axis runs along the lanes."""

    axes: tuple[_Axis, ...]
    dtypes: tuple[torch.dtype, ...]
    program: tuple[_Instruction, ...]

    def write(self, f: Function) -> None:
        *outer, inner = self.axes
        kept, reduced = ([axis for axis in outer if axis.is_reduced is wanted] for wanted in (False, True))
        if reduced and not inner.is_reduced:  # Going down columns, take whole cache lines and more.
            f.lanes *= 4 if inner.size > 2 * f.lanes else 2 if inner.size > f.lanes else 1
        terms = math.prod(axis.size for axis in reduced) * (inner.size // f.lanes if inner.is_reduced else 1)
        reductions = {n: step for n, step in enumerate(self.program) if step.name in REDUCTIONS}
        sum_kind = "double" if terms > _LONG_SUM else "float"
        starts = {
            n: f.constant(REDUCTIONS[step.name][0], sum_kind if step.name == "sum" else "float")
            for n, step in reductions.items()
        }
        arguments = [f.argument(place) for place in range(len(self.dtypes))]
        for indices in f.grid([axis.size for axis in kept], shared=True):
            row = self._moved(f, arguments, kept, indices)
            columns = [(0, 1)] if inner.is_reduced else f.tiles(inner.size, f.lanes, shared=not kept)
            for start, count in columns:
                column = self._moved(f, row, [inner], [start])
                totals = {n: Register(initial) for n, initial in starts.items()}
                for others in f.grid([axis.size for axis in reduced]):
                    term = self._moved(f, column, reduced, others)
                    for offset, length in f.tiles(inner.size, f.lanes) if inner.is_reduced else [(0, count)]:
                        self._body(f, self._moved(f, term, [inner], [offset]), length, totals)
                for n, step in reductions.items():
                    if step.place is not None:
                        total = totals[n].get()
                        total = _across_lanes(total, step.name) if inner.is_reduced else total
                        f.store(total, column[step.place], step.dtype, inner.strides[step.place], count)

    def _moved(
        self, f: Function, pointers: list[str], axes: Sequence[_Axis], indices: Sequence[Index]
    ) -> list[str]:
        return [
            f.at(pointer, STORED_AS[dtype], zip(indices, [axis.strides[place] for axis in axes], strict=True))
            for place, (pointer, dtype) in enumerate(zip(pointers, self.dtypes, strict=True))
        ]

    def _body(self, f: Function, pointers: list[str], count: int, totals: dict[int, Register]) -> None:
        inner = self.axes[-1]
        places = sorted({which for step in self.program for source, which in step.args if source == "load"})
        loads = {at: f.load(pointers[at], self.dtypes[at], inner.strides[at], count) for at in places}
        results: list[Vector] = []
        for number, (name, sources, keywords, dtype, place) in enumerate(self.program):
            args: list[Any] = [
                loads[which] if kind == "load" else results[which] if kind == "step" else json.loads(which)
                for kind, which in sources
            ]
            if name in REDUCTIONS:
                neutral, combine = REDUCTIONS[name]
                has_idle_lanes = inner.is_reduced and count < f.lanes
                term = f.first_lanes(count).where(args[0], neutral) if has_idle_lanes else args[0]
                totals[number].set(combine(totals[number].get(), term))
                results.append(term)
                continue
            if name in ARITHMETIC:
                args = [arg.to("float") if isinstance(arg, Vector) else arg for arg in args]
                args[0] = f.alike(args[0], at_least="float")[0]
            operation = ARITHMETIC.get(name) or CHOICES[name]
            results.append(f.as_dtype(operation(*args, **dict(keywords)), dtype))
            if place is not None:
                f.store(results[-1], pointers[place], dtype, inner.strides[place], count)


def _across_lanes(total: Vector, name: str) -> Vector:
    f, distance = total.kernel, total.kernel.lanes // 2
    while distance:
        swapped = f.shuffle(total, total, [lane ^ distance for lane in range(f.lanes)])
        total = REDUCTIONS[name][1](total, swapped)
        distance //= 2
    return total

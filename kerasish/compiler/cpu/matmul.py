"""Matrix products, and the transpositions that put their operands in order."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kerasish.compiler.cpu.ir import Function, Index, Register, Vector
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.graph import Call, Operand, may_overlap

FLOAT = torch.float32
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# The rows of the right operand that are multiplied at a time, which then stay in the nearest caches.
_DEPTH = 256
# Copying those rows side by side pays once so many rows of the left operand meet them.
_ROWS_TO_PACK = 64
_ROWS_TO_PACK_TWICE = 512
_ROWS_TO_READ = 12


def are_floats(operands: Sequence[Operand]) -> bool:
    """Whether all are float32 tensors on the CPU, and none is empty."""
    return all(op.dtype is FLOAT and op.numel and op.is_cpu for op in operands)


def is_product(call: Call) -> bool:
    """Whether this is a product of float32 matrices, with nothing but a plain addend."""
    return call.name in PRODUCTS and not call.kwargs and are_floats(call.uses)


def has_rows(operand: Operand) -> bool:
    """Whether the elements along the last axis are adjacent in memory."""
    return operand.shape[-1] == 1 or operand.stride[-1] == 1


def product_kernel(call: Call) -> Kernel | None:
    """Return the kernel for a product whose right operand and result have rows."""
    if not (is_product(call) and has_rows(call.args[-1]) and has_rows(call.results)):
        return None
    *addend, left, right = call.args
    return contraction(call.results, addend[0] if addend else None, left, right)


def contraction(out: Operand, addend: Operand | None, left: Operand, right: Operand) -> Kernel:
    """Return the kernel for `out = addend + left @ right`.

    The factors may have more axes than `out`, between its batch axes and their matrices, which are summed
    over. Threads divide the first batch axis. Along the others, `out` may overlap itself, and be the addend.
    """
    operands = [left, right, out, *([] if addend is None else [addend.expanded(out.shape)])]
    *batch, rows, columns = out.shape
    sizes = tuple(batch), left.shape[len(batch) : -2], rows, left.shape[-1], columns
    # With a row or two, the time goes to reading the right operand, as long as for many more.
    work = left.numel * columns * (_ROWS_TO_READ if rows <= 2 and not batch else 1)
    return Kernel(_Product(*sizes, *(op.stride for op in operands)), operands, [out], work)


@dataclasses.dataclass(frozen=True)
class _Product:
    """A contraction, by tiles of the result that stay in registers. The last four fields are strides."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    rows: int
    depth: int
    columns: int
    left: tuple[int, ...]
    right: tuple[int, ...]
    out: tuple[int, ...]
    addend: tuple[int, ...] | None = None

    def write(self, f: Function) -> None:
        # A tile takes three quarters of the registers. With few rows, wider tiles read `right` in longer runs.
        vectors = min(-(-self.columns // f.lanes), f.registers // (4 if self.rows <= 2 else 8))
        width = vectors * f.lanes
        height = _even_size(self.rows, min(12, 3 * f.registers // 4 // vectors), least=4)
        depth = _even_size(self.depth, _DEPTH, least=_DEPTH // 2)
        packs = self.rows >= _ROWS_TO_PACK and self.right[-2] > width and not self.summed
        panel = f.variable(f"[{depth * width} x float]") if packs else None
        # Threads share the batch, else the columns if each would pack for too few rows, else the rows.
        few_rows = _ROWS_TO_PACK_TWICE if packs else 2 * height
        by_columns = not self.batch and self.columns >= 4 * width and self.rows < few_rows
        layouts = [self.left, self.right, self.out, *([self.addend] if self.addend else [])]
        arguments = [f.argument(place) for place in range(len(layouts))]
        for indices in f.grid(self.batch, shared=True):
            left, right, out, *addend = (
                _Matrix(pointer, *strides[-2:]).moved(f, indices, strides)
                for pointer, strides in zip(arguments, layouts, strict=True)
            )
            for column, columns in f.tiles(self.columns, width, shared=by_columns):
                spans = [(start, min(f.lanes, columns - start)) for start in range(0, columns, f.lanes)]
                for level, levels in f.tiles(self.depth, depth):
                    block = right.at(f, level, column)
                    if panel is not None:
                        block = _packed(f, block, _Matrix(panel, width, 1), levels, spans)
                    for row, rows in f.tiles(self.rows, height, shared=not (self.batch or by_columns)):
                        tile, start = out.at(f, row, column), addend[0].at(f, row, column) if addend else None
                        sums = [
                            [Register(_so_far(f, tile, start, level, r, span)) for span in spans]
                            for r in range(rows)
                        ]
                        self._accumulate(f, sums, left.at(f, row, level), block, levels, spans)
                        for r, registers in enumerate(sums):
                            for register, span in zip(registers, spans, strict=True):
                                tile.store(f, register.get(), r, span)

    def _accumulate(
        self,
        f: Function,
        sums: list[list[Register]],
        left: "_Matrix",
        right: "_Matrix",
        levels: int,
        spans: Sequence["Span"],
    ) -> None:
        for *indices, level in f.grid([*self.summed, levels]):
            column = left.moved(f, indices, self.left[len(self.batch) :]).at(f, 0, level)
            row = right.moved(f, indices, self.right[len(self.batch) :]).at(f, level, 0)
            vectors = [row.load(f, 0, span) for span in spans]
            for r, registers in enumerate(sums):
                factor = column.load(f, r, (0, 1))
                for register, vector in zip(registers, vectors, strict=True):
                    register.set(factor.multiply_add(vector, register.get()))


Span = tuple[int, int]  # The first column of a vector, and how many of its lanes are in use.


class _Matrix(NamedTuple):
    pointer: str
    row_stride: int
    column_stride: int

    def moved(self, f: Function, indices: Sequence[Index], strides: Sequence[int]) -> "_Matrix":
        return self._replace(pointer=f.at(self.pointer, "float", zip(indices, strides, strict=False)))

    def at(self, f: Function, row: Index, column: Index) -> "_Matrix":
        return self.moved(f, (row, column), (self.row_stride, self.column_stride))

    def load(self, f: Function, row: int, span: Span) -> Vector:
        start, count = span
        return f.load(self.at(f, row, start).pointer, FLOAT, self.column_stride if count > 1 else 0, count)

    def store(self, f: Function, value: Vector, row: int, span: Span) -> None:
        f.store(value, self.at(f, row, span[0]).pointer, FLOAT, self.column_stride, span[1])


def _even_size(total: int, most: int, least: int) -> int:
    """A tile size that leaves no short last tile, if there is one."""
    divisors = (size for size in range(most, least - 1, -1) if total % size == 0)
    return next(divisors, most) if total > most else total


def _so_far(f: Function, tile: _Matrix, addend: _Matrix | None, level: Index, row: int, span: Span) -> Vector:
    start = f.constant(0, "float") if addend is None else addend.load(f, row, span)
    if level == 0:
        return start
    is_first = f.value(f"icmp eq i64 {level}, 0")
    return f.vector("float", f"select i1 {is_first}, {start}, {tile.load(f, row, span)}")


def _packed(f: Function, block: _Matrix, panel: _Matrix, levels: int, spans: Sequence[Span]) -> _Matrix:
    with f.loop(0, levels) as level:
        source, target = block.at(f, level, 0), panel.at(f, level, 0)
        for span in spans:
            target.store(f, source.load(f, 0, span), 0, span)
    return panel


def transposition_kernel(call: Call) -> Kernel | None:
    """Return the kernel for a copy between tensors that are contiguous along different axes."""
    if call.name != "copy_" or len(call.uses) != 2 or not are_floats(call.uses):
        return None
    target, source = call.args[0], call.args[1].expanded(call.args[0].shape)
    axes = [axis for axis in zip(target.shape, source.stride, target.stride, strict=True) if axis[0] != 1]
    read, written = ([axis for axis in axes if axis[side] == 1 and axis[0] >= 4] for side in (1, 2))
    if len(read) != 1 or len(written) != 1 or read == written or may_overlap(source, target):
        return None
    others = [axis for axis in axes if axis is not read[0] and axis is not written[0]]
    recipe = _Transposition((*others, written[0], read[0]))
    return Kernel(recipe, [source, target], [target], 16 * target.numel)


@dataclasses.dataclass(frozen=True)
class _Transposition:
    """Each axis is (size, stride of the source, stride of the target). The last two trade places."""

    axes: tuple[tuple[int, int, int], ...]

    def write(self, f: Function) -> None:
        *outer, (rows, row_stride, _), (columns, _, column_stride) = self.axes
        lanes, pointers = f.lanes, [f.argument(0), f.argument(1)]
        zips = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, lanes // 2)]
        for indices in f.grid([size for size, _, _ in outer], shared=True):
            source = _Matrix(pointers[0], row_stride, 1).moved(f, indices, [axis[1] for axis in outer])
            target = _Matrix(pointers[1], column_stride, 1).moved(f, indices, [axis[2] for axis in outer])
            for column, width in f.tiles(columns, lanes, shared=not outer):
                for row, height in f.tiles(rows, lanes):
                    tile = source.at(f, row, column)
                    vectors = [tile.load(f, r, (0, width)) for r in range(height)]
                    vectors += [f.constant(0, "float")] * (lanes - height)
                    # Interleaving the first half of the rows with the second, log2(lanes) times, transposes them.
                    for _ in range(int(math.log2(lanes))):
                        pairs = zip(vectors[: lanes // 2], vectors[lanes // 2 :], strict=True)
                        vectors = [f.shuffle(upper, lower, half) for upper, lower in pairs for half in zips]
                    turned = target.at(f, column, row)
                    for r in range(width):
                        turned.store(f, vectors[r], r, (0, height))

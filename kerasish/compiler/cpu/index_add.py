"""Add rows into a table by their numbers, which is an embedding's gradient."""

import dataclasses

import torch

from kerasish.compiler.cpu.ir import FAULT, STORED_AS, Function
from kerasish.compiler.cpu.kernel import Kernel
from kerasish.compiler.cpu.matmul import FLOAT, are_floats, has_rows
from kerasish.compiler.graph import Call


def row_sum_kernel(call: Call) -> Kernel | None:
    """Return the kernel for `table.index_add_(0, numbers, rows)`."""
    if call.name != "index_add_" or call.kwargs or call.args[1] != 0:
        return None
    table, _, numbers, rows = call.args
    if not (are_floats([table, rows]) and all(len(op.shape) == 2 and has_rows(op) for op in (table, rows))):
        return None
    strides = table.stride[0], (*numbers.stride, 0)[0], rows.stride[0]
    recipe = _RowSum(table.shape[0], table.shape[1], rows.shape[0], numbers.dtype, strides)
    return Kernel(recipe, [table, numbers, rows], [table], 16 * rows.numel, may_fault=True)


@dataclasses.dataclass(frozen=True)
class _RowSum:
    table_rows: int
    width: int
    count: int
    number_type: torch.dtype
    strides: tuple[int, int, int]

    def write(self, f: Function) -> None:
        table, numbers, rows = (f.argument(place) for place in range(3))
        kind = STORED_AS[self.number_type]
        with f.loop(0, self.count) as index:
            number = f.value(f"load {kind}, ptr {f.at(numbers, kind, [(index, self.strides[1])])}")
            number = number if kind == "i64" else f.value(f"sext {kind} {number} to i64")
            is_inside = f.value(f"icmp ult i64 {number}, {self.table_rows}")
            turns = f.value(f"zext i1 {is_inside} to i64")
            with f.loop(turns, 1):
                f.do(f"store i64 1, ptr {f.at('%bases', 'i64', [(FAULT, 1)])}")
            with f.loop(0, turns):
                for column, count in f.tiles(self.width, f.lanes):
                    target = f.at(table, "float", [(number, self.strides[0]), (column, 1)])
                    source = f.at(rows, "float", [(index, self.strides[2]), (column, 1)])
                    total = f.load(target, FLOAT, 1, count) + f.load(source, FLOAT, 1, count)
                    f.store(total, target, FLOAT, 1, count)

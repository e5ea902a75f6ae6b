"""Inputs, targets and weights that are at hand, as trees of tables with one number of rows."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerasish.core.tree import Tree, flatten, map_structure
from kerasish.data.block import Block, named_leaves
from kerasish.data.convert import (
    ROW_LISTS,
    SCALARS,
    holds_arrays,
    is_array,
    is_instance_of,
    is_sparse,
    plain_array,
    stack_rows,
    text_at_fault,
)
from kerasish.data.frames import Columns, FrameTable, require_same_row_order, series_table
from kerasish.data.table import Hdf5Table, Rows, SparseTable, Table, TensorTable

SCAN_BYTES = 4 << 20


class Expected(NamedTuple):
    """What the model expects of its data, as far as that is known."""

    float_dtype: torch.dtype
    input_count: int | None
    output_count: int | None
    columns: Columns | None


def open_table(data: Any, name: str, columns: Columns | None = None) -> Table:
    """Return the table for one array of any kind, or for a list of its rows."""
    if type(data) is np.ndarray and data.dtype.kind in "fiub":
        return Table(data, name)
    if isinstance(data, ROW_LISTS):
        data = stack_rows(list(data), name)
    if isinstance(data, Tensor):
        return TensorTable(data, name)
    if is_instance_of(data, "pandas", "DataFrame"):
        return FrameTable(data, name, columns)
    if is_instance_of(data, "pandas", "Series", "Index"):
        return series_table(data, name, columns)
    if is_sparse(data):
        return SparseTable(data.tocsr(), name)
    if is_instance_of(data, "h5py", "Dataset"):
        return Hdf5Table(data, name)
    if not (hasattr(data, "__array__") or is_array(data) or isinstance(data, (range, *SCALARS))):
        raise TypeError(
            f"{name} must be an array, a tensor, a frame or a list, but got {type(data).__name__}."
        )
    return Table(plain_array(data, name), name)


def _open_tree(data: Any, name: str, count: int | None, columns: Columns | None) -> Tree:
    """Return a table for each of the model's `count` inputs or outputs, arranged like `data`."""
    if type(data) is np.ndarray or type(data) is Tensor:
        return open_table(data, name)
    if data is None:
        return None
    if isinstance(data, Mapping) and not is_sparse(data):  # SciPy's DOK format is a dict.
        each = 1 if count is not None and len(data) >= count else None
        return {key: _open_tree(item, f"{name}[{key!r}]", each, columns) for key, item in data.items()}
    if not isinstance(data, (list, tuple)):
        return open_table(data, name, columns)
    if count == 1 and len(data) == 1 and (is_array(data[0]) or isinstance(data[0], Mapping)):
        return _open_tree(data[0], name, count, columns)
    if count == 1 or not (holds_arrays(data) or (len(data) == count and not isinstance(data[0], SCALARS))):
        return open_table(data, name)
    each = 1 if len(data) == count else None
    tables = [_open_tree(item, f"{name}[{place}]", each, columns) for place, item in enumerate(data)]
    # Outputs without a loss need no targets.
    found, role = len(flatten(tables)), "input" if name[0] == "x" else "output"
    if count is not None and (found > count or (role == "input" and found < count)):
        raise ValueError(
            f"{name} must hold {count} arrays, one for each {role} of the model, but holds {found}."
        )
    return tables if isinstance(data, list) else tuple(tables)


def _one_if_rows(data: Any, rows: int | None) -> int | None:
    """Return 1 for a list of arrays that has `rows` rows only if those arrays are its rows."""
    is_list = isinstance(data, (list, tuple)) and len(data) == rows != 0 and is_array(data[0])
    return 1 if is_list and np.shape(data[0])[0] != rows else None


def _plain_length(data: Any) -> int | None:
    """The rows of what is surely one array."""
    if isinstance(data, ROW_LISTS):
        return None if holds_arrays(data) else len(data)
    return np.shape(data)[0] if is_array(data) else None


def _take(tables: Tree, rows: Rows, float_dtype: torch.dtype) -> Tree:
    if isinstance(tables, Table):
        return tables.take(rows, float_dtype)
    return tables and map_structure(lambda table: table and table.take(rows, float_dtype), tables)


class Samples:
    """`x`, `y` and `sample_weight` after every check that does not need the model."""

    columns: Columns | None = None
    y: Tree = None
    sample_weight: Tree = None

    def __init__(self, x: Any, y: Any, sample_weight: Any, expected: Expected) -> None:
        self.float_dtype = expected.float_dtype
        count = expected.input_count or _one_if_rows(x, _plain_length(y))
        self.x = _open_tree(x, "x", count, expected.columns)
        if y is not None:
            count = expected.output_count or _one_if_rows(y, getattr(self.x, "shape", [None])[0])
            self.y = _open_tree(y, "y", count, expected.columns)
        if sample_weight is not None:
            count = expected.output_count if y is None else len(flatten(self.y))
            self.sample_weight = _open_tree(sample_weight, "sample_weight", count, None)
        self.tables: list[Table] = list(filter(None, flatten((self.x, self.y, self.sample_weight))))
        if not self.tables or self.tables[0].name[0] != "x":
            raise ValueError(f"x must hold at least one array, but is {x!r:.60}.")
        self.rows = self.tables[0].shape[0]
        for table in self.tables:
            self._admit(table)
        if not self.rows:
            raise ValueError(f"There is no data: {self.tables[0].name} has shape {self.tables[0].shape}.")
        if len(self.tables) > 1:
            require_same_row_order(self.tables)
        if sample_weight is not None:
            self._check_weights()

    def _admit(self, table: Table) -> None:
        if table.shape[0] != self.rows:
            lengths = ", ".join(f"{table.name} has {table.shape[0]}" for table in self.tables[:8])
            hint = " A list of arrays counts as several arrays: use np.stack if they are the rows of one."
            raise ValueError(
                f"All arrays must have the same number of rows, but {lengths}"
                f"{', ...' if len(self.tables) > 8 else '.'}"
                f"{hint if isinstance(self.x, list) or isinstance(self.y, list) else ''}"
            )
        if table.name[0] != "x" and self.rows and table.is_text:
            raise TypeError(
                f"{table.name} must hold numbers, but holds text, such as {text_at_fault(table.data)}. Correct "
                "that cell or, for classes, number them first: "
                f"names, labels = np.unique({table.name}, return_inverse=True)."
            )
        if table.columns is not None:
            self.columns = {**(self.columns or {}), table.name: table.columns}

    def _check_weights(self) -> None:
        for name, table in named_leaves(self.sample_weight, "sample_weight"):
            for rows in self.pieces(0, self.rows, [table]):
                weights = table.take(rows, self.float_dtype)
                faulty = ~weights.isfinite()
                if faulty.any():
                    raise ValueError(
                        f"{name} must be finite, but holds {weights[faulty][0].item():g} "
                        f"at row {rows.start + int(faulty.nonzero()[0, 0])}."
                    )

    @staticmethod
    def pieces(start: int, stop: int, tables: list[Table]) -> Iterator[slice]:
        """Cut a range of rows into pieces in which `tables` take a few megabytes."""
        size = max(1, SCAN_BYTES // max(1, sum(table.row_bytes for table in tables)))
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))

    def block(self, rows: Rows, batches: int = 1, targets_only: bool = False) -> Block:
        """Return some rows, given as a slice with both ends or as an array of their numbers."""
        dtype = self.float_dtype
        x = None if targets_only else _take(self.x, rows, dtype)
        y = self.y and _take(self.y, rows, dtype)
        weights = self.sample_weight and map_structure(
            lambda table: table and table.take(rows, dtype).to(dtype), self.sample_weight
        )
        return Block(x, y, weights, batches)

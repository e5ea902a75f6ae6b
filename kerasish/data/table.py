"""Random access to the rows of one array, whichever library holds it, without converting all of it."""

import math
import mmap
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from kerasish.data.convert import TEXT_KINDS, block_leaf, plain_array

Rows: TypeAlias = slice | np.ndarray
MOST_COPIED_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20


def lies_by_columns(array: np.ndarray | Tensor) -> bool:
    """Tell whether each row's cells are scattered over memory that is known not to be a mapped file."""
    if isinstance(array, Tensor):
        if array.is_sparse or not array.untyped_storage().resizable():  # torch does not own the memory.
            return False
        strides = array.stride()
    else:
        owner: Any = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        if isinstance(getattr(owner, "obj", owner), mmap.mmap):
            return False
        strides = array.strides
    across = [abs(stride) for stride, size in zip(strides[1:], array.shape[1:], strict=True) if size > 1]
    return 0 < abs(strides[0]) < max(across, default=0)


class Table:
    """The rows of a NumPy array or memmap. Subclasses read other containers."""

    index: Any = None  # pandas' row labels
    columns: list[str] | None = None
    _by_rows: Tensor | None = None

    def __init__(self, data: Any, name: str) -> None:
        self.data = data
        self.name = name
        self.shape: tuple[int, ...] = data.shape
        if not self.shape:
            raise ValueError(
                f"{name} must have one row for each sample, but is a single value: {data.item()!r:.60}. For one "
                f"sample, put it in a list; for dicts of single values, pass dict(pd.DataFrame(records))."
            )

    @property
    def is_text(self) -> bool:
        """Whether the cells are strings."""
        return self.data.dtype.kind in TEXT_KINDS

    @property
    def row_bytes(self) -> int:
        """About how much memory a row takes on its way into a block."""
        return math.prod(self.shape[1:]) * max(4, getattr(self.data.dtype, "itemsize", 8))

    def select(self, rows: Rows) -> np.ndarray | Tensor:
        """Return some rows in their own dtype."""
        # `take` is the faster gather, but would first copy a whole array that is not contiguous.
        if isinstance(rows, slice) or not (self.data.flags.c_contiguous and self.data.flags.aligned):
            return self.data[rows]
        return self.data.take(rows, 0)

    def take(self, rows: Rows, float_dtype: torch.dtype) -> Any:
        """Return some rows as they stand in a block."""
        if self._by_rows is not None and not isinstance(rows, slice):
            return self._by_rows.index_select(0, torch.from_numpy(rows).to(self._by_rows.device))
        return block_leaf(self.select(rows), float_dtype, self.name)

    def _is_slow_to_gather(self) -> bool:
        return isinstance(self.data, (np.ndarray, Tensor)) and lies_by_columns(self.data)

    def prepare_to_gather(self, float_dtype: torch.dtype) -> None:
        """Copy column-major data row by row, if that is affordable. It costs less than one shuffled pass."""
        if self._by_rows is not None or self.is_text or not self._is_slow_to_gather():
            return
        first, count = self.take(slice(0, 1), float_dtype), self.shape[0]
        if 0 < first.nbytes * count <= MOST_COPIED_BYTES:
            by_rows, size = first.new_empty(self.shape), max(1, _PIECE_BYTES // first.nbytes)
            for start in range(0, count, size):
                rows = slice(start, min(start + size, count))
                by_rows[rows] = self.take(rows, float_dtype)
            self._by_rows = by_rows


class TensorTable(Table):
    """A dense or sparse tensor on any device."""

    is_text = False

    def __init__(self, data: Tensor, name: str) -> None:
        if data.requires_grad or type(data) is not Tensor:
            data = data.detach()
        super().__init__(data if data.layout is torch.strided else data.to_sparse_coo(), name)

    def select(self, rows: Rows) -> Tensor:
        data = self.data
        if isinstance(rows, slice):
            if not data.is_sparse:
                return data if rows.stop - rows.start == self.shape[0] else data[rows]
            rows = np.arange(rows.start, rows.stop)
        index = torch.from_numpy(rows).to(data.device)
        return data.index_select(0, index).to_dense()


class SparseTable(Table):
    """A SciPy matrix in CSR form."""

    def select(self, rows: Rows) -> np.ndarray:
        return plain_array(self.data[rows].toarray(), self.name)


class Hdf5Table(Table):
    """An h5py dataset, which stays on disk."""

    def select(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, slice):
            return plain_array(self.data[rows], self.name)
        increasing, places = np.unique(rows, return_inverse=True)  # The only order that h5py reads.
        return plain_array(self.data[increasing], self.name)[places]

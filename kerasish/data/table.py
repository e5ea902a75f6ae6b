"""Random access to the rows of one array, whichever library holds it, without converting all of it."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from kerasish.data.convert import TEXT_KINDS, block_leaf, plain_array

Rows: TypeAlias = slice | np.ndarray


class Table:
    """The rows of a NumPy array or memmap. Subclasses read other containers."""

    index: Any = None  # pandas' row labels
    columns: list[str] | None = None

    def __init__(self, data: Any, name: str) -> None:
        self.data = data
        self.name = name
        self.shape: tuple[int, ...] = data.shape
        if not self.shape:
            raise ValueError(
                f"{name} must have one row for each sample, but is a single value: {data!r:.60}."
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
        return block_leaf(self.select(rows), float_dtype, self.name)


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

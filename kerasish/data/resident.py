"""Arrays that stay on a GPU for a whole `fit`, and are shuffled there."""

import numpy as np
import torch
from torch import Tensor

from kerasish.core import gpu, tree
from kerasish.data.arrays import ArraySource
from kerasish.data.block import Block
from kerasish.data.source import BatchSource

# The share of the GPU's free memory that data may take. The rest is for the model's activations.
SHARE_OF_MEMORY = 0.25
_BLOCK_BYTES = 1 << 26


def kept_on(device: torch.device, source: BatchSource) -> BatchSource:
    """Return a source of the same batches that holds its data on the GPU, or `source` if that cannot be."""
    if not (gpu.is_gpu(device) and isinstance(source, ArraySource)):
        return source
    first = source.peek()
    leaves = [leaf for leaf in tree.flatten(first[:3]) if leaf is not None]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        return source
    row_bytes = sum(leaf[0].nbytes for leaf in leaves)
    fits = gpu.has_free(device, row_bytes * source.rows / SHARE_OF_MEMORY)
    return _ResidentSource(source, device, row_bytes) if fits else source


class _Arrays:
    """Stands in for `Samples`: x, y and the weights, class weights included, as tensors on one device."""

    tables = ()

    def __init__(self, source: ArraySource, device: torch.device) -> None:
        self._whole = tree.map_present(
            lambda leaf: leaf.new_empty((source.rows, *leaf.shape[1:]), device=device), source.peek()[:3]
        )
        start, weights = 0, source.class_weights
        for _, piece in source.scan():
            piece = piece if weights is None else weights.apply(piece)
            for whole, part in zip(tree.flatten(self._whole), tree.flatten(piece[:3]), strict=True):
                if whole is not None:
                    whole[start : start + piece.rows] = part
            start += piece.rows

    def block(self, rows: slice | Tensor, batches: int = 1) -> Block:
        x, y, sample_weight = tree.map_present(
            lambda leaf: leaf[rows] if isinstance(rows, slice) else leaf.index_select(0, rows), self._whole
        )
        return Block(x, y, sample_weight, batches)


class _ResidentSource(ArraySource):
    """Its order is that of the source it was made from, so a seed gives the same batches on any device."""

    def __init__(self, source: ArraySource, device: torch.device, row_bytes: int) -> None:
        self.rows, self.batch_size, self.columns = source.rows, source.batch_size, source.columns
        self.shuffle, self._device = source.shuffle, device
        vars(self).update(_samples=_Arrays(source, device), _block_rows=_BLOCK_BYTES // max(1, row_bytes))

    def start_pass(self, seed: int | None = None, skip: int = 0) -> None:
        super().start_pass(seed, skip)
        if isinstance(self._order, np.ndarray):
            vars(self)["_order"] = torch.from_numpy(self._order).to(self._device)

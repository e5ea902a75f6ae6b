"""Padding for sequences of different lengths, and windows over a time series."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kerasish.core import arguments
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.data.convert import block_leaf
from kerasish.data.py_dataset import RowDataset
from kerasish.data.samples import open_table
from kerasish.data.source import shuffled_order
from kerasish.data.table import Table


def pad_sequences(
    sequences: Iterable[Any],
    maxlen: int | None = None,
    dtype: npt.DTypeLike = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: float | str = 0.0,
) -> np.ndarray:
    """Return sequences as one array of shape (sequences, maxlen, ...).

    Args:
        sequences: Lists or arrays, whose steps all have one shape.
        maxlen: The length of the result, by default that of the longest sequence.
        dtype: The type of the result. Integers that it would change are refused, as are fractions if it is
            an integer type.
        padding: Whether `value` goes before ("pre") or after ("post") a short sequence.
        truncating: Whether a long sequence loses its beginning ("pre") or its end ("post").
        value: What to pad with.

    >>> pad_sequences([[1], [2, 3], [4, 5, 6]], maxlen=2).tolist()
    [[0, 1], [2, 3], [5, 6]]
    """
    arguments.one_of("padding", padding, ("pre", "post"))
    arguments.one_of("truncating", truncating, ("pre", "post"))
    dtype = np.dtype(dtype)
    if maxlen is not None:
        maxlen = arguments.integer("maxlen", maxlen)
    wanted = slice(-maxlen, None) if maxlen and truncating == "pre" else slice(maxlen)
    # Making arrays of lists takes most of the time, so they are cut first.
    sequences = (item[wanted] if type(item) is list else item for item in sequences)
    arrays = [np.array(item, object) if dtype.kind == "O" else to_numpy(item) for item in sequences]
    for place, array in enumerate(arrays):
        if not array.ndim:
            raise ValueError(
                f"`sequences` must be a list of sequences, but item {place} is {array.item()!r:.40}. "
                f"To pad one sequence, pass [sequence]."
            )
    length = maxlen or max(map(len, arrays), default=0)
    kept = {place: array[wanted] for place, array in enumerate(arrays) if len(array)}
    if dtype.kind in "US" and not dtype.itemsize:  # Left to itself, NumPy would keep one character.
        dtype = np.result_type(*{np.asarray(part, dtype).dtype for part in (value, *kept.values())})
    step_shape = next((array.shape[1:] for array in kept.values()), ())
    result = np.full((len(arrays), length, *step_shape), _cast(np.asarray(value), dtype, "`value`"), dtype)
    for place, array in kept.items():
        if array.shape[1:] != step_shape:
            raise ValueError(
                f"The steps of sequence {place} have shape {array.shape[1:]}, but those before it have "
                f"shape {step_shape}. Only the length may differ."
            )
    try:  # Sequences of different types are not joined before the cast, since that could change values.
        runs = itertools.groupby(kept.values(), lambda array: array.dtype)
        steps = [_cast(np.concatenate(list(run)), dtype, "A sequence") for _, run in runs]
    except ValueError:
        steps = [_cast(array, dtype, f"Sequence {place}") for place, array in kept.items()]
    if steps:
        is_step = np.arange(length) < np.minimum(list(map(len, arrays)), length)[:, None]
        result[is_step[:, ::-1] if padding == "pre" else is_step] = np.concatenate(steps)
    return result


def _cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    is_text = array.dtype.kind in "US"
    if is_text and dtype.kind not in "USO":
        raise ValueError(f"{name} holds text, which dtype {dtype} cannot. Pass dtype=object.")
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        rounds = array.dtype.kind in "iu" and dtype.kind == "f"
        kept = result.astype(array.dtype) if rounds else result  # A comparison with floats would round too.
    if (rounds or dtype.kind in "iub") and (changed := kept != array).any():
        raise ValueError(
            f"{name} holds {array[changed][0]}, which dtype {dtype} would turn into {result[changed][0]}. "
            f"Pass a `dtype` that can hold it, such as 'float32' for fractions or 'int64' for large integers."
        )
    return result


class WindowDataset(RowDataset):
    """Windows over a series, cut when they are asked for. Its rows are the places where windows start."""

    def __init__(
        self,
        data: Table,
        targets: Table | None,
        starts: np.ndarray,
        offsets: np.ndarray,
        batch_size: int | None,
        shuffle: bool,
    ) -> None:
        super().__init__(starts, batch_size, shuffle)
        self.data = data
        self.targets = targets
        self.offsets = offsets

    def load(self, rows: np.ndarray) -> Tree:
        steps = self._take(self.data, (rows[:, None] + self.offsets).ravel())
        windows = steps.reshape(len(rows), len(self.offsets), *steps.shape[1:])
        return windows if self.targets is None else (windows, self._take(self.targets, rows))

    @staticmethod
    def _take(table: Table, rows: np.ndarray) -> Any:
        piece = table.select(rows)
        is_double = piece.dtype in (torch.float64, np.float64)
        return block_leaf(piece, torch.float64 if is_double else torch.float32, table.name)


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
) -> WindowDataset:
    """Return a dataset of batches of sliding windows, as `(windows, targets)` or as windows alone.

    Args:
        data: The series, with time along axis 0: an array, tensor, frame or memmap. It is not copied.
        targets: None, or the targets: `targets[i]` belongs to the window that *starts* at `data[i]`.
        sequence_length: The number of steps in a window.
        sequence_stride: The distance between the starts of two windows.
        sampling_rate: The distance between two steps of a window.
        batch_size: The windows in a batch. With None, the items are single windows.
        shuffle: Whether the windows come in random order, and in a new one for each epoch of `fit`.
        seed: The seed of the first order.
        start_index: Steps before this are not used.
        end_index: Steps from this on are not used.

    >>> timeseries_dataset_from_array([0, 1, 2, 3, 4], None, 3, sequence_stride=2)[0].tolist()
    [[0, 1, 2], [2, 3, 4]]
    """
    series = open_table(data, "data")
    labels = None if targets is None else open_table(targets, "targets")
    length = arguments.integer("sequence_length", sequence_length)
    offsets = np.arange(length) * arguments.integer("sampling_rate", sampling_rate)
    start = 0 if start_index is None else arguments.integer("start_index", start_index, minimum=0)
    end = series.shape[0] if end_index is None else arguments.integer("end_index", end_index, start + 1)
    if end > series.shape[0]:
        raise ValueError(f"`end_index` is {end}, but `data` has only {series.shape[0]} steps.")
    stop = end - offsets[-1] if labels is None else min(end - offsets[-1], labels.shape[0])
    starts = np.arange(start, stop, arguments.integer("sequence_stride", sequence_stride))
    if not len(starts):
        raise ValueError(
            f"No window fits: one spans {offsets[-1] + 1} steps, and from step {start} on there are "
            f"{max(0, end - start)}{f' with {max(0, labels.shape[0] - start)} targets' if labels else ''}."
        )
    if shuffle:
        starts = starts[shuffled_order(len(starts), seed)]
    return WindowDataset(series, labels, starts, offsets, batch_size, shuffle)

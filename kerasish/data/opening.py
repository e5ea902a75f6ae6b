"""Telling the kinds of input apart, and opening the source for each."""

import collections
import copy
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from kerasish.core import arguments
from kerasish.data.arrays import ArraySource
from kerasish.data.block import unpack_x_y_sample_weight
from kerasish.data.convert import ROW_LISTS, SCALARS, holds_arrays, is_array
from kerasish.data.frames import Columns
from kerasish.data.labels import ClassWeights
from kerasish.data.py_dataset import PyDataset, RowDataset
from kerasish.data.samples import Expected, Samples
from kerasish.data.source import DEFAULT_BATCH_SIZE, BatchSource
from kerasish.data.streams import IterableSource, LoaderSource, MapSource, PyDatasetSource, StreamSource

_AT_HAND = (np.ndarray, Tensor, *ROW_LISTS, range, Mapping, *SCALARS)


def open_source(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    shuffle: bool = False,
    class_weight: Mapping[int, float] | None = None,
    float_dtype: torch.dtype = torch.float32,
    input_count: int | None = None,
    output_count: int | None = None,
    columns: Columns | None = None,
) -> BatchSource:
    """Return the source of batches for any data that `fit`, `evaluate` or `predict` accepts.

    Args:
        x: An array, tensor, frame, sparse matrix or nested list; a dict, list or tuple of those; a torch
            Dataset of samples; or a DataLoader, PyDataset or other iterable of batches.
        y: The targets, unless x is a stream, which brings its own.
        sample_weight: One array, or one for each array of y.
        batch_size: 32 if None. Data that comes in batches must not contradict it.
        shuffle: Whether each pass has its own order, where the data allows that.
        class_weight: The weight of each class, 1 for those left out. It multiplies `sample_weight`.
        float_dtype: The type that floats are given.
        input_count: How many inputs the model has. If None, a list of arrays is taken for several,
            unless only its own length fits the rows of y.
        output_count: The same for the outputs and y.
        columns: The `columns` of the source that the model was trained on. Frames are put in that order.
    """
    if batch_size is not None and not (type(batch_size) is int and batch_size > 0):
        batch_size = arguments.integer("batch_size", batch_size)
    expected = Expected(float_dtype, input_count, output_count, columns)
    weights = None if class_weight is None else ClassWeights(class_weight, float_dtype)
    if not (isinstance(x, _AT_HAND) or is_array(x)) or (y is None and _lists_batches(x, input_count)):
        _require_stream(x, y, sample_weight)
        if type(x) is not TensorDataset:
            return _open_stream(x, batch_size, shuffle, expected, weights)
        x, y, sample_weight = unpack_x_y_sample_weight(x.tensors)  # Far faster than sample by sample.
    samples = Samples(x, y, sample_weight, expected)
    return ArraySource(samples, batch_size or DEFAULT_BATCH_SIZE, shuffle, weights)


def _lists_batches(x: object, input_count: int | None) -> bool:
    """Recognise `list(loader)`, whose items hold arrays that could not be the rows of one input."""
    if isinstance(x, collections.deque):
        return bool(x) and isinstance(x[0], (list, tuple, dict)) and holds_arrays([x[0]])
    if not (input_count == 1 and isinstance(x, list) and x and isinstance(x[0], (list, tuple))):
        return False
    return len(x[0]) in (2, 3) and all(map(is_array, x[0])) and len({np.shape(part) for part in x[0]}) > 1


def _require_stream(x: object, y: object, sample_weight: object) -> None:
    kind = type(x).__name__
    if isinstance(x, (set, frozenset)) or not isinstance(x, (Iterable, Dataset)):
        hint = " Call it, and pass what it returns." if callable(x) else ""
        raise TypeError(
            f"x must be an array, tensor, frame, list or dict, a torch Dataset or DataLoader, a PyDataset "
            f"or an iterable of batches, but got {kind}.{hint}"
        )
    if y is not None or sample_weight is not None:
        name, form = ("y", "(x, y)") if y is not None else ("sample_weight", "(x, y, sample_weight)")
        raise ValueError(f"`{name}` cannot be given when x is a {kind}. Let the {kind} give {form} instead.")


def _open_stream(
    data: Any, batch_size: int | None, shuffle: bool, expected: Expected, weights: ClassWeights | None
) -> BatchSource:
    kind: type[StreamSource] = IterableSource
    if isinstance(data, PyDataset):
        kind = PyDatasetSource
        if isinstance(data, RowDataset) and data.batch_size is None:
            data = copy.copy(data)
            data.batch_size = batch_size or DEFAULT_BATCH_SIZE
    elif isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        kind = LoaderSource
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        kind = MapSource
        if not isinstance(data, Sized):
            raise TypeError(f"{type(data).__name__} must define __len__, or be an IterableDataset.")
    source = kind(data, shuffle, expected, weights)
    if isinstance(data, Dataset) and kind is not PyDatasetSource:  # It gives single samples.
        source.batch_size = batch_size or DEFAULT_BATCH_SIZE
    elif batch_size is not None:
        source.require_batch_size(batch_size)
    return source

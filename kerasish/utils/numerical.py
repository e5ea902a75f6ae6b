"""Preparing arrays: one-hot labels and unit norms."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.tensors import to_numpy


def to_categorical(x: Any, num_classes: int | None = None) -> Any:
    """Turn class numbers into one-hot rows of float32: a tensor for a tensor, otherwise an array.

    `num_classes` defaults to the largest label plus one. A last axis of size 1 is replaced, not extended.

    >>> to_categorical([0, 2]).tolist()
    [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    try:
        labels = to_numpy(x).astype("float64")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Labels must be class numbers, but {error}. "
            "Number named classes first: `names, labels = np.unique(labels, return_inverse=True)`."
        ) from None
    if labels.ndim > 1 and labels.shape[-1] == 1:
        labels = labels[..., 0]
    _refuse(labels, ~np.isfinite(labels) | (labels != np.floor(labels)), "be whole numbers")
    _refuse(labels, labels < 0, "not be negative")
    if num_classes is None:
        if labels.size == 0:
            raise ValueError("There are no labels to count the classes from. Pass `num_classes`.")
        num_classes = int(labels.max()) + 1
    num_classes = arguments.integer("num_classes", num_classes)
    _refuse(labels, labels >= num_classes, f"be below `num_classes`, {num_classes}")
    one_hot = np.zeros((*labels.shape, num_classes), "float32")
    np.put_along_axis(one_hot, labels.astype("int64")[..., None], 1, axis=-1)
    return torch.from_numpy(one_hot).to(x.device) if isinstance(x, Tensor) else one_hot


def _refuse(labels: np.ndarray, wrong: np.ndarray, rule: str) -> None:
    if wrong.any():
        position = np.argwhere(wrong)[0].tolist()
        raise ValueError(
            f"Labels must {rule}, but the one at {position} is {labels[tuple(position)]:.12g}. "
            "Number the classes 0, 1, 2 and so on."
        )


def normalize(x: Any, axis: int | None = -1, order: float = 2) -> Any:
    """Divide an array or a tensor by its norm of the given `order` along `axis`. Zero vectors stay zero.

    >>> normalize([[3, 4], [0, 0]]).tolist()
    [[0.6, 0.8], [0.0, 0.0]]
    """
    if isinstance(x, Tensor):
        values = x if x.is_floating_point() else x.float()
        length = torch.linalg.norm(values, order, axis, keepdim=True)
        return values / length.masked_fill(length == 0, 1)
    array = np.asarray(x)
    # In float16 the square of 256 is already infinite.
    wide = array.astype("float32") if array.dtype == "float16" else array
    norm = np.linalg.norm(wide, order, axis, keepdims=True)
    result = wide / np.where(norm == 0, 1, norm)
    return result if wide is array else result.astype("float16")

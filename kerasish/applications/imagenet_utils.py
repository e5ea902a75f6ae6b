"""From pixels to what an ImageNet network expects, and from its scores to names."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kerasish import config, ops
from kerasish.core import arguments
from kerasish.core.tensors import dtype_name, to_numpy
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.utils.download import get_file

CLASSES = 1000
CLASS_INDEX_URL = "https://storage.googleapis.com/download.tensorflow.org/data/imagenet_class_index.json"
CLASS_INDEX_HASH = "c2c37ea517e94d9795004a39431a14cb"
# What each mode subtracts from each channel and then divides it by, on a scale of 0 to 255.
_MODES = {
    "caffe": (np.array([103.939, 116.779, 123.68]), None),
    "torch": (255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])),
    "tf": (None, None),
}


def preprocess_input(x: Any, data_format: str | None = None, mode: str = "caffe") -> Any:
    """Prepare RGB pixels from 0 to 255: an array, a tensor or a symbolic tensor. `x` itself is left alone.

    "caffe" turns them into BGR and subtracts ImageNet's mean. "torch" standardizes them with ImageNet's mean
    and deviation. "tf" scales them to [-1, 1].

    >>> preprocess_input(np.array([[[0, 255]]]), mode="tf").tolist()
    [[[-1.0, 1.0]]]
    """
    mean, deviation = _MODES[arguments.one_of("mode", mode, _MODES)]
    axis = -1 if config.resolve_data_format(data_format) == "channels_last" else -3
    library: Any = ops if isinstance(x, (Tensor, KerasTensor)) else np
    x = x if library is ops else np.asarray(x)
    if "float" not in str(x.dtype):
        x = ops.cast(x, config.floatx()) if library is ops else x.astype(config.floatx())
    if mean is None:
        return x / 127.5 - 1
    if x.ndim < -axis or x.shape[axis] != 3:
        raise ValueError(
            f"Expected RGB images, with 3 channels on axis {axis}, but got shape {tuple(x.shape)}. Repeat a "
            "grey channel three times, drop an alpha channel, or pass the right `data_format`."
        )

    def by_channel(values: np.ndarray) -> Any:
        values = values.reshape(3, *[1] * (-axis - 1))
        return (
            ops.convert_to_tensor(values, dtype_name(x.dtype)) if library is ops else values.astype(x.dtype)
        )

    x = (library.flip(x, axis) if mode == "caffe" else x) - by_channel(mean)
    return x if deviation is None else x / by_channel(deviation)


def decode_predictions(preds: Any, top: int = 5) -> list[list[tuple[str, str, float]]]:
    """Return each row's best classes as (WordNet id, name, score). The first call downloads the names."""
    scores, top = to_numpy(preds), arguments.integer("top", top)
    if scores.ndim != 2 or scores.shape[1] != CLASSES:
        raise ValueError(f"Expected predictions of shape (rows, {CLASSES}), but got shape {scores.shape}.")
    path = get_file(origin=CLASS_INDEX_URL, file_hash=CLASS_INDEX_HASH, cache_subdir="models")
    names = json.loads(Path(path).read_bytes())
    return [[(*names[str(index)], row[index]) for index in row.argsort()[::-1][:top]] for row in scores]

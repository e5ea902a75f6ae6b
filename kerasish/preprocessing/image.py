"""`ImageDataGenerator`, and the helpers for single images."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from kerasish import ops
from kerasish.core.files import PathLike
from kerasish.core.tensors import to_numpy
from kerasish.data.pictures import array_to_img, img_to_array, load_img, save_img
from kerasish.preprocessing.augmenter import Augmenter
from kerasish.preprocessing.flows import DataFrameIterator, DirectoryIterator, Iterator, NumpyArrayIterator
from kerasish.preprocessing.transforms import (
    apply_affine_transform,
    apply_brightness_shift,
    apply_channel_shift,
    random_brightness,
    random_channel_shift,
    random_rotation,
    random_shear,
    random_shift,
    random_zoom,
)

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "DataFrameIterator",
    "DirectoryIterator",
    "ImageDataGenerator",
    "Iterator",
    "NumpyArrayIterator",
    "apply_affine_transform",
    "apply_brightness_shift",
    "apply_channel_shift",
    "array_to_img",
    "img_to_array",
    "load_img",
    "random_brightness",
    "random_channel_shift",
    "random_rotation",
    "random_shear",
    "random_shift",
    "random_zoom",
    "save_img",
    "smart_resize",
]


def smart_resize(
    x: Any, size: Sequence[int], interpolation: str = "bilinear", data_format: str = "channels_last"
) -> Any:
    """Resize the largest central part of the right proportions. An array gives an array of floats."""
    images = ops.cast(x, "float32") if isinstance(x, np.ndarray) else x
    result = ops.image.resize(images, size, interpolation, crop_to_aspect_ratio=True, data_format=data_format)
    return to_numpy(result) if isinstance(x, np.ndarray) else result


class ImageDataGenerator(Augmenter):
    """Makes batches of images that are changed at random and scaled. `Augmenter` lists the settings.

    In each flow, `seed` fixes the order and the changes, `subset` is "training" or "validation", and
    `save_to_dir` keeps a copy of every image that is made.

    >>> flow = ImageDataGenerator(rotation_range=20).flow(np.ones((5, 8, 8, 1)), np.arange(5), batch_size=2)
    >>> len(flow), next(flow)[0].shape
    (3, (2, 8, 8, 1))
    """

    def flow(
        self,
        x: Any,
        y: npt.ArrayLike | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        sample_weight: npt.ArrayLike | None = None,
        seed: int | None = None,
        save_to_dir: PathLike | None = None,
        save_prefix: str = "",
        save_format: str = "png",
        ignore_class_split: bool = False,
        subset: str | None = None,
    ) -> NumpyArrayIterator:
        """Batch arrays. x holds the images, or is a tuple of them and other inputs, which pass unchanged."""
        return NumpyArrayIterator(**_passed_on(locals()))

    def flow_from_directory(
        self,
        directory: PathLike,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        classes: Sequence[str] | None = None,
        class_mode: str | None = "categorical",
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
        save_to_dir: PathLike | None = None,
        save_prefix: str = "",
        save_format: str = "png",
        follow_links: bool = False,
        subset: str | None = None,
        interpolation: str = "nearest",
        keep_aspect_ratio: bool = False,
    ) -> DirectoryIterator:
        """Batch the images that lie in a folder for each class, read as `load_img` does.

        `class_mode` is "categorical" (one-hot), "binary", "sparse" (numbers), "input" (the images again) or
        None. `classes` picks and orders the folders. Each class is split by itself.
        """
        return DirectoryIterator(**_passed_on(locals()))

    def flow_from_dataframe(
        self,
        dataframe: "DataFrame",
        directory: PathLike | None = None,
        x_col: str = "filename",
        y_col: str | list[str] = "class",
        weight_col: str | None = None,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        classes: Sequence[Any] | None = None,
        class_mode: str | None = "categorical",
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
        save_to_dir: PathLike | None = None,
        save_prefix: str = "",
        save_format: str = "png",
        subset: str | None = None,
        interpolation: str = "nearest",
        validate_filenames: bool = True,
    ) -> DataFrameIterator:
        """Batch the files that a pandas frame names in `x_col`, with the labels in `y_col`.

        `class_mode` is as in `flow_from_directory`, or "raw" (the values as they are) or "multi_output" (a
        target for each of several columns). With "categorical" a label may be a list of classes. A frame that
        is sorted by `y_col` is split class by class. A row that names no file is refused.
        """
        return DataFrameIterator(**_passed_on(locals()))


def _passed_on(given: dict[str, Any]) -> dict[str, Any]:
    return {"image_data_generator" if name == "self" else name: value for name, value in given.items()}

"""Between image files, pillow's images and arrays. These need the "images" extra."""

import os
import warnings
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from kerasish import config
from kerasish.core import arguments
from kerasish.core.files import PathLike, atomic_write
from kerasish.core.tensors import to_numpy
from kerasish.data.images import COLOR_MODES, central_part, in_mode, is_wide, open_upright

if TYPE_CHECKING:
    from PIL.Image import Image

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")


def load_img(
    path: PathLike | IO[bytes],
    color_mode: str = "rgb",
    target_size: tuple[int, ...] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
) -> "Image":
    """Read an image, turned upright by its EXIF tag, and resize it to (height, width) if asked.

    With `keep_aspect_ratio` the largest central part of those proportions is used.
    `color_mode` is "grayscale", "rgb" or "rgba". `interpolation` is "nearest", "bilinear", "bicubic",
    "hamming", "box" or "lanczos". "grayscale" keeps values of 16 or 32 bits; the others take the high byte
    of 16 bits, and refuse values that no byte can stand for.
    """
    mode = COLOR_MODES[arguments.one_of("color_mode", color_mode, COLOR_MODES)]
    arguments.one_of("interpolation", interpolation, INTERPOLATIONS)
    image = open_upright(path)
    image = image if mode == "L" and is_wide(image) else in_mode(image, mode)
    return resized(image, target_size, interpolation, keep_aspect_ratio)


def resized(
    image: "Image", target_size: tuple[int, ...] | None, interpolation: str, keep_aspect_ratio: bool
) -> "Image":
    """Do the resizing of `load_img`."""
    if target_size is None:
        return image
    height, width = arguments.integers("target_size", tuple(target_size)[:2], 2)
    if image.size == (width, height):
        return image
    rows, columns = central_part(image.height, image.width, height, width)
    box = (columns.start, rows.start, columns.stop, rows.stop) if keep_aspect_ratio else None
    pillow = arguments.import_extra("PIL.Image", "images")
    if image.mode.startswith("I;"):  # pillow interpolates 16 bits only in some versions and byte orders.
        image = pillow.fromarray(np.asarray(image, np.int32))
    return image.resize((width, height), pillow.Resampling[interpolation.upper()], box)


def img_to_array(
    img: "Image | npt.ArrayLike", data_format: str | None = None, dtype: npt.DTypeLike | None = None
) -> np.ndarray:
    """Return an image as an array with a channel axis, of `floatx()` by default. Values are not scaled."""
    array = np.array(to_numpy(img), dtype or config.floatx())
    if array.ndim not in (2, 3):
        raise ValueError(f"An image has 2 or 3 axes, but this has shape {array.shape}.")
    first = config.resolve_data_format(data_format) == "channels_first"
    return np.moveaxis(np.atleast_3d(array), 2, 0 if first else 2)


def stretched(x: np.ndarray) -> np.ndarray:
    """Map the least value to 0 and the greatest to 255."""
    x = x - x.min()
    return x / (x.max() or 1) * 255


def array_to_img(
    x: npt.ArrayLike, data_format: str | None = None, scale: bool = True, dtype: npt.DTypeLike | None = None
) -> "Image":
    """Return an array with 1, 3 or 4 channels as an image. `scale` stretches its values over 0 to 255."""
    array = np.asarray(to_numpy(x), dtype or config.floatx())
    channel_axis = 0 if config.resolve_data_format(data_format) == "channels_first" else 2
    if array.ndim != 3 or array.shape[channel_axis] not in (1, 3, 4):
        raise ValueError(
            f"Expected one image with 1, 3 or 4 channels on axis {channel_axis}, but got shape {array.shape}."
        )
    array = np.moveaxis(stretched(array) if scale else array, channel_axis, 2)
    pillow = arguments.import_extra("PIL.Image", "images")
    if array.shape[2] == 1:
        array = array[..., 0]
        if array.max() > 255:
            return pillow.fromarray(array.astype(np.int32))
    return pillow.fromarray(array.clip(0, 255).astype(np.uint8))


def save_img(
    path: PathLike | IO[bytes],
    x: npt.ArrayLike,
    data_format: str | None = None,
    file_format: str | None = None,
    scale: bool = True,
    **kwargs: Any,
) -> None:
    """Write `array_to_img(x)`, in the format of the path's suffix by default. Keywords go to pillow."""
    image = array_to_img(x, data_format, scale)
    formats = arguments.import_extra("PIL.Image", "images").registered_extensions()
    if file_format is None and isinstance(path, (str, os.PathLike)):
        file_format = Path(path).suffix[1:]
    if not file_format:
        raise ValueError(f"Cannot tell the format for {path!r}. Pass `file_format`, such as 'png'.")
    file_format = formats.get(f".{file_format.lower()}", file_format.upper())
    arguments.one_of("file_format", file_format, set(formats.values()))
    if image.mode == "RGBA" and file_format == "JPEG":
        warnings.warn("JPEG has no transparency, so the fourth channel is left out.", stacklevel=2)
        image = image.convert("RGB")
    if not isinstance(path, (str, os.PathLike)):
        image.save(path, file_format, **kwargs)
        return
    with atomic_write(path) as temporary:
        image.save(temporary, file_format, **kwargs)

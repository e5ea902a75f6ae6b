"""Reading an image file at a given size, with the numbers of Keras's TensorFlow pipeline."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

import numpy as np

from kerasish.core import arguments
from kerasish.core.files import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image

COLOR_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
# pillow knows these formats, but they hold no pixels that it can read by itself.
_NO_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF")
_SAMPLE_FORMAT = 339  # A tag of TIFF, in which 1 means unsigned.
_ANNOTATIONS = (".csv", ".json", ".npy", ".txt", ".xml")  # Often one for each image, and slow to try.
_NEED_A_PLUGIN = (".avif", ".heic", ".heif", ".jxl")


def image_files(paths: list[str]) -> list[str]:
    """Return the files that are images by their suffix, or else by their first bytes."""
    pillow = arguments.import_extra("PIL.Image", "images")
    pillow.preinit()  # Formats are tried in the order in which they were loaded, so the common ones go first.
    formats = pillow.registered_extensions()

    def is_image(path: str) -> bool:
        suffix = os.path.splitext(path)[1].lower()
        if suffix in formats or suffix in _ANNOTATIONS:
            return suffix in formats and formats[suffix] not in _NO_PICTURES
        try:
            with pillow.open(path) as image:
                return image.format not in _NO_PICTURES
        except Exception as error:  # Formats without a signature try any file, and fail in their own ways.
            if suffix in _NEED_A_PLUGIN:
                raise ValueError(
                    f"pillow cannot open the image {path}. Register a plugin for {suffix} files, such as "
                    "pillow-heif for .heic, or convert or remove them."
                ) from error
            return False

    return list(filter(is_image, paths))


def open_upright(path: PathLike | IO[bytes]) -> "Image":
    """Read an image file, and turn it as its EXIF tag says."""
    pillow = arguments.import_extra("PIL.Image", "images")
    with pillow.open(path) as image:
        image.load()
        arguments.import_extra("PIL.ImageOps", "images").exif_transpose(image, in_place=True)
    if image.mode == "I" and image.format == "TIFF" and image.tag_v2.get(_SAMPLE_FORMAT, (1,)) == (1,):
        # pillow takes unsigned 32 bits for signed ones.
        values = np.asarray(image).view(np.uint32)
        if values.max() >= 2**31:
            raise ValueError(
                f"It holds {values.max()}, and pillow reads integers only below 2**31. Save it as floats"
            )
    return image


def is_wide(image: "Image") -> bool:
    """Whether this is a grey image of 16 or 32 bits, which pillow's conversions would clip."""
    return image.mode[0] in "IF"


def in_mode(image: "Image", mode: str) -> "Image":
    """Return an image in one of pillow's 8-bit modes."""
    if is_wide(image):
        values = np.asarray(image) if image.mode == "F" else np.asarray(image) >> 8
        with np.errstate(invalid="ignore"):
            as_bytes = values.astype(np.uint8)
        if (as_bytes != values).any():
            raise ValueError(
                f"The image's values span {image.getextrema()}, and do not fit the bytes of {mode}. Load it "
                "with color_mode='grayscale', which keeps them."
            )
        image = arguments.import_extra("PIL.Image", "images").fromarray(as_bytes)
    elif ("transparency" in image.info or image.mode == "LAB") and image.mode != mode:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def pixels_of(image: "Image", color_mode: str) -> np.ndarray:
    """Return (height, width, channels). Wide integers are divided by 65535 / 255, and floats stay as they are."""
    if not is_wide(image):
        return np.atleast_3d(np.asarray(in_mode(image, COLOR_MODES[color_mode])))
    grey = np.asarray(image, np.float32) / (1 if image.mode == "F" else 257)
    return np.stack([grey, grey, grey, np.full_like(grey, 255)][: len(COLOR_MODES[color_mode])], 2)


@contextlib.contextmanager
def naming_the_file(path: str) -> Iterator[None]:
    """Say which of a dataset's many images is damaged."""
    too_large = arguments.import_extra("PIL.Image", "images").DecompressionBombError
    try:
        yield
    except (OSError, SyntaxError, ValueError, too_large) as error:
        raise ValueError(f"Cannot read the image {path} ({error}). Repair or remove it.") from error


def _cubic(b: float, c: float, x: np.ndarray) -> np.ndarray:
    """Mitchell and Netravali's family of cubic filters."""
    near = (12 - 9 * b - 6 * c) * x**3 + (12 * b + 6 * c - 18) * x**2 + 6 - 2 * b
    far = (-b - 6 * c) * x**3 + (6 * b + 30 * c) * x**2 - (12 * b + 48 * c) * x + 8 * b + 24 * c
    return np.where(x < 1, near, far)


# Each filter's radius, and its weight at a distance within that, up to a factor.
_FILTERS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, functools.partial(_cubic, 0, 1 / 2)),
    "mitchellcubic": (2, functools.partial(_cubic, 1 / 3, 1 / 3)),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x**2)),
}
INTERPOLATIONS = ("nearest", "area", *_FILTERS)


@functools.lru_cache(maxsize=256)
def _taps(old: int, new: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the old pixels that make up each new one, and their weights, both of shape (taps, new)."""
    scale = old / new
    centres = (np.arange(new) + 0.5) * old / new
    if interpolation == "nearest":
        return centres.astype(int)[None], np.ones((1, new), np.float32)
    radius = (scale + 1) / 2 if interpolation == "area" else _FILTERS[interpolation][0]
    pixels = np.floor(centres - radius + 0.5).astype(int) + np.arange(math.ceil(2 * radius))[:, None]
    distances = np.abs(pixels + 0.5 - centres)
    if interpolation == "area":
        weights = np.minimum(radius - distances, min(1, scale))
    else:
        weights = _FILTERS[interpolation][1](distances)
    weights *= (distances < radius) & (pixels >= 0) & (pixels < old)
    return pixels.clip(0, old - 1), (weights / weights.sum(0)).astype(np.float32)


def resize(image: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """Resize an array of shape (height, width, channels) to float32, without antialiasing."""
    old_height, old_width, channels = image.shape
    # Columns and channels share an axis, since NumPy is slow on a last axis as short as three.
    image = image.reshape(old_height, -1)
    rows, weights = _taps(old_height, height, interpolation)
    image = _mixed(image, 0, rows, weights[..., None])
    columns, weights = _taps(old_width, width, interpolation)
    cells = (columns[..., None] * channels + np.arange(channels)).reshape(len(columns), -1)
    return _mixed(image, 1, cells, weights.repeat(channels, 1)).reshape(height, width, channels)


def _mixed(matrix: np.ndarray, axis: int, taps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    parts = (matrix.take(tap, axis, mode="wrap") * weight for tap, weight in zip(taps, weights, strict=True))
    return functools.reduce(operator.iadd, parts)


def central_part(height: int, width: int, new_height: int, new_width: int) -> tuple[slice, slice]:
    """Return the rows and columns of the largest central part that has the new proportions."""
    kept_height = max(1, min(height, width * new_height // new_width))
    kept_width = max(1, min(width, height * new_width // new_height))
    top, left = (height - kept_height) // 2, (width - kept_width) // 2
    return slice(top, top + kept_height), slice(left, left + kept_width)


@dataclasses.dataclass(frozen=True)
class ImageReader:
    """Reads files as float32 arrays from 0 to 255, upright and of one size."""

    height: int
    width: int
    color_mode: str
    interpolation: str
    crop: bool
    pad: bool
    channels_first: bool

    def __call__(self, path: str) -> np.ndarray:
        with naming_the_file(path):
            image = pixels_of(open_upright(path), self.color_mode)
        size = self.height, self.width
        if self.crop:
            image = image[central_part(image.shape[0], image.shape[1], *size)]
        image = self._padded(image) if self.pad else resize(image, *size, self.interpolation)
        return image.transpose(2, 0, 1) if self.channels_first else image

    def _padded(self, image: np.ndarray) -> np.ndarray:
        # In float32, so that sizes are rounded as in Keras.
        old, new = np.array([image.shape[:2], (self.height, self.width)], np.float32)
        scaled = old / (old / new).max()
        height, width = (max(1, int(size)) for size in scaled)
        top, left = (int(margin) for margin in (new - scaled) / 2)
        canvas = np.zeros((self.height, self.width, image.shape[2]), np.float32)
        canvas[top : top + height, left : left + width] = resize(image, height, width, self.interpolation)
        return canvas

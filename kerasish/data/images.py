"""Reading an image file at a given size, with the numbers of Keras's TensorFlow pipeline."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from kerasish import arguments

COLOR_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}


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
    for size in (height, width):  # One axis at a time, each brought to the front in turn.
        pixels, weights = _taps(len(image), size, interpolation)
        total = np.zeros((size, *image.shape[1:]), np.float32)
        for tap, weight in zip(pixels, weights, strict=True):
            total += image[tap] * weight[:, None, None]
        image = np.ascontiguousarray(total.swapaxes(0, 1))
    return image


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
        image = self._decode(path)
        image = self._padded(image) if self.pad else self._resized(image)
        return image.transpose(2, 0, 1) if self.channels_first else image

    def _decode(self, path: str) -> np.ndarray:
        pillow = arguments.import_extra("PIL.Image", "images")
        try:
            with pillow.open(path) as file:
                image = arguments.import_extra("PIL.ImageOps", "images").exif_transpose(file)
                if image.mode.startswith("I"):  # pillow would clip 16 bits instead of scaling them.
                    image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                elif "transparency" in image.info:
                    image = image.convert("RGBA")
                return np.atleast_3d(np.asarray(image.convert(COLOR_MODES[self.color_mode])))
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
            raise ValueError(f"Cannot read the image {path} ({error}). Repair or remove it.") from error

    def _resized(self, image: np.ndarray) -> np.ndarray:
        if self.crop:
            image = image[central_part(image.shape[0], image.shape[1], self.height, self.width)]
        return resize(image, self.height, self.width, self.interpolation)

    def _padded(self, image: np.ndarray) -> np.ndarray:
        # In float32, so that sizes are rounded as in Keras.
        old, new = np.array([image.shape[:2], (self.height, self.width)], np.float32)
        scaled = old / (old / new).max()
        height, width = (max(1, int(size)) for size in scaled)
        top, left = (int(margin) for margin in (new - scaled) / 2)
        canvas = np.zeros((self.height, self.width, image.shape[2]), np.float32)
        canvas[top : top + height, left : left + width] = resize(image, height, width, self.interpolation)
        return canvas

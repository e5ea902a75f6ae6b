"""Random changes to one image, given as a NumPy array. They draw from `numpy.random`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kerasish import ops
from kerasish.core import arguments
from kerasish.core.tensors import to_numpy, to_tensor
from kerasish.data.pictures import stretched

GEOMETRY = {"theta": 0.0, "tx": 0.0, "ty": 0.0, "shear": 0.0, "zx": 1.0, "zy": 1.0}


def warp(images: np.ndarray, moves: Any, fill_mode: str, cval: float, order: int) -> np.ndarray:
    """Move a channels-last batch about its centre. `moves` has the values of `GEOMETRY` for each image."""
    interpolation = ("nearest", "bilinear")[arguments.one_of("interpolation_order", order, (0, 1))]
    moves = np.asarray(moves, float)
    if (moves == list(GEOMETRY.values())).all():
        return images
    theta, tx, ty, shear, zx, zy = moves.T
    theta, shear = theta * math.pi / 180, shear * math.pi / 180
    turn = np.array([[np.cos(theta), -np.sin(theta)], [np.sin(theta), np.cos(theta)]]).transpose(2, 0, 1)
    stretch = np.array([[zx, -np.sin(shear) * zy], [0 * zx, np.cos(shear) * zy]]).transpose(2, 0, 1)
    linear = turn @ stretch
    centre = (np.array([[images.shape[2]], [images.shape[1]]]) - 1) / 2
    offset = centre - linear @ centre + turn @ np.stack([tx, ty], 1)[..., None]
    transform = np.concatenate([linear, offset], 2).reshape(-1, 6).tolist()
    batch = to_tensor(images, images.dtype, torch.device("cpu"))
    return to_numpy(
        ops.image.affine_transform(batch, transform, interpolation, fill_mode, cval, "channels_last")
    )


def apply_affine_transform(
    x: npt.ArrayLike,
    theta: float = 0,
    tx: float = 0,
    ty: float = 0,
    shear: float = 0,
    zx: float = 1,
    zy: float = 1,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    order: int = 1,
) -> np.ndarray:
    """Turn by `theta` and `shear` degrees, shift left by `tx` and up by `ty` pixels, shrink by `zx`, `zy`.

    By default channels come first. `order` is 0 (nearest) or 1 (bilinear).
    """
    image, axes = to_numpy(x), (row_axis, col_axis, channel_axis)
    if image.ndim != 3 or sorted(axes) != [0, 1, 2]:
        raise ValueError(
            "Expected an image with three axes, and 0, 1 and 2 in some order as `row_axis`, `col_axis` and "
            f"`channel_axis`, but got shape {image.shape} and axes {axes}."
        )
    moved = warp(image.transpose(axes)[None], [(theta, tx, ty, shear, zx, zy)], fill_mode, cval, order)
    return moved[0].transpose(np.argsort(axes))


def random_rotation(
    x: npt.ArrayLike,
    rg: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Turn an image by up to `rg` degrees either way."""
    rest = (row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order)
    return apply_affine_transform(x, np.random.uniform(-rg, rg), 0, 0, 0, 1, 1, *rest)


def random_shift(
    x: np.ndarray,
    wrg: float,
    hrg: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Shift an image by up to the fraction `wrg` of its width and `hrg` of its height."""
    ty = np.random.uniform(-hrg, hrg) * x.shape[row_axis]
    tx = np.random.uniform(-wrg, wrg) * x.shape[col_axis]
    rest = (row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order)
    return apply_affine_transform(x, 0, tx, ty, 0, 1, 1, *rest)


def random_shear(
    x: npt.ArrayLike,
    intensity: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Shear an image by up to `intensity` degrees either way."""
    rest = (row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order)
    return apply_affine_transform(x, 0, 0, 0, np.random.uniform(-intensity, intensity), 1, 1, *rest)


def random_zoom(
    x: npt.ArrayLike,
    zoom_range: Sequence[float],
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Shrink an image's width and its height, each by its own factor between the two of `zoom_range`."""
    zx, zy = np.random.uniform(*interval("zoom_range", zoom_range), 2)
    rest = (row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order)
    return apply_affine_transform(x, 0, 0, 0, 0, zx, zy, *rest)


def interval(name: str, value: Any) -> tuple[float, float]:
    """Require two numbers."""
    if np.shape(value) != (2,):
        raise ValueError(f"`{name}` must be two numbers, [lower, upper], but got {value!r}.")
    return arguments.number(name, value[0]), arguments.number(name, value[1])


def apply_channel_shift(x: npt.ArrayLike, intensity: float, channel_axis: int = 0) -> np.ndarray:
    """Add `intensity` to every channel alike, within the range of values that the image has."""
    image = to_numpy(x)
    return np.clip(image + float(intensity), image.min(), image.max())


def random_channel_shift(x: npt.ArrayLike, intensity_range: float, channel_axis: int = 0) -> np.ndarray:
    """Add or take away up to `intensity_range`, as `apply_channel_shift` does."""
    return apply_channel_shift(x, np.random.uniform(-intensity_range, intensity_range), channel_axis)


def apply_brightness_shift(x: npt.ArrayLike, brightness: float, scale: bool = True) -> np.ndarray:
    """Multiply by `brightness`, up to 255. `scale` first stretches the values over 0 to 255.

    Without it, an image that goes beyond 0 to 255 is brightened within its own range.
    """
    image = to_numpy(x)
    image = image.astype(np.result_type(image, np.float32))
    low, high = (0, 255) if scale or (image.min() >= 0 and image.max() <= 255) else (image.min(), image.max())
    return np.clip(low + ((stretched(image) if scale else image) - low) * float(brightness), low, high)


def random_brightness(x: npt.ArrayLike, brightness_range: Sequence[float], scale: bool = True) -> np.ndarray:
    """Apply `apply_brightness_shift` with a factor between the two of `brightness_range`."""
    low, high = interval("brightness_range", brightness_range)
    return apply_brightness_shift(x, np.random.uniform(low, high), scale)

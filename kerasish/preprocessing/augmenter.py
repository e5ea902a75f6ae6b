"""What `ImageDataGenerator` does to images: random changes, then scaling."""

import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from kerasish import config
from kerasish.core import arguments
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import to_numpy
from kerasish.layers.preprocessing.scaling import is_rounding_error
from kerasish.ops.image import FILL_MODES
from kerasish.preprocessing import transforms

Shift: TypeAlias = float | Sequence[float]
_TINY = 1e-6


def numpy_seeded(seed: int | None) -> Rollback:
    """Seed `numpy.random` inside a `with` block only, so that users' own random functions are seeded too."""
    rollback = Rollback()
    if seed is not None:
        rollback.add(np.random.set_state, np.random.get_state())
        np.random.seed(seed % 2**32)
    return rollback


def _around_zero(limit: float) -> float:
    return np.random.uniform(-limit, limit) if limit else 0


def _shift(limit: Any, size: int) -> float:
    if isinstance(limit, numbers.Integral) or np.ndim(limit):
        shift = np.random.choice(limit) * np.random.choice([-1, 1]) if np.any(limit) else 0
        return shift * size if np.max(limit) < 1 else shift
    return _around_zero(limit) * (size if limit < 1 else 1)


class Augmenter:
    """Changes images at random, and scales them.

    Args:
        featurewise_center: Subtract each channel's mean, found by `fit`.
        samplewise_center: Subtract each image's own mean.
        featurewise_std_normalization: Also divide by each channel's standard deviation.
        samplewise_std_normalization: Also divide by each image's own.
        zca_whitening: Centre, and then decorrelate the pixels, instead of dividing.
        zca_epsilon: What is added to the singular values in that.
        rotation_range: The greatest turn either way, in degrees.
        width_shift_range: The greatest shift: a fraction of the width if below 1, otherwise pixels. An
            integer n gives whole pixels below n, and a list gives one of its values, either way.
        height_shift_range: The same for the height.
        brightness_range: The least and the greatest factor on the values.
        shear_range: The greatest shear either way, in degrees.
        zoom_range: [lower, upper] for the factors that shrink width and height, or z for [1 - z, 1 + z].
        channel_shift_range: The most that is added to or taken from the values.
        fill_mode: What lies beyond the edge: "nearest", "constant", "reflect", "mirror" or "wrap".
        cval: The value there for "constant".
        horizontal_flip: Whether half the images are mirrored left to right.
        vertical_flip: Whether half are turned upside down.
        rescale: A factor on the values, after the random changes.
        preprocessing_function: A function of one image, run between the random changes and `rescale`.
        data_format: "channels_last" or "channels_first".
        validation_split: The fraction, from the front, that `subset="validation"` gets.
        interpolation_order: 1 for bilinear, 0 for nearest.
        dtype: The type of the batches.
    """

    def __init__(
        self,
        featurewise_center: bool = False,
        samplewise_center: bool = False,
        featurewise_std_normalization: bool = False,
        samplewise_std_normalization: bool = False,
        zca_whitening: bool = False,
        zca_epsilon: float = 1e-6,
        rotation_range: float = 0,
        width_shift_range: Shift = 0.0,
        height_shift_range: Shift = 0.0,
        brightness_range: Sequence[float] | None = None,
        shear_range: float = 0.0,
        zoom_range: float | Sequence[float] = 0.0,
        channel_shift_range: float = 0.0,
        fill_mode: str = "nearest",
        cval: float = 0.0,
        horizontal_flip: bool = False,
        vertical_flip: bool = False,
        rescale: float | None = None,
        preprocessing_function: Callable[[np.ndarray], Any] | None = None,
        data_format: str | None = None,
        validation_split: float = 0.0,
        interpolation_order: int = 1,
        dtype: npt.DTypeLike | None = None,
    ) -> None:
        if zca_whitening and featurewise_std_normalization:
            warnings.warn("`zca_whitening` takes the place of `featurewise_std_normalization`.", stacklevel=2)
        self.featurewise_center = featurewise_center or featurewise_std_normalization or zca_whitening
        self.featurewise_std_normalization = featurewise_std_normalization and not zca_whitening
        self.samplewise_center = samplewise_center or samplewise_std_normalization
        self.samplewise_std_normalization = samplewise_std_normalization
        self.zca_whitening, self.zca_epsilon = zca_whitening, zca_epsilon
        self.rotation_range, self.shear_range = rotation_range, shear_range
        self.width_shift_range, self.height_shift_range = width_shift_range, height_shift_range
        self.brightness_range = (
            None if brightness_range is None else transforms.interval("brightness_range", brightness_range)
        )
        zoom = zoom_range if np.ndim(zoom_range) else 1 + np.multiply(zoom_range, [-1, 1])
        self.zoom_range = list(transforms.interval("zoom_range", zoom))
        self.channel_shift_range = channel_shift_range
        self.fill_mode, self.cval = arguments.one_of("fill_mode", fill_mode, FILL_MODES), cval
        self.horizontal_flip, self.vertical_flip = horizontal_flip, vertical_flip
        self.rescale, self.preprocessing_function = rescale, preprocessing_function
        self.data_format = config.resolve_data_format(data_format)
        first = self.data_format == "channels_first"
        self.channel_axis, self.row_axis, self.col_axis = (1, 2, 3) if first else (3, 1, 2)
        self.validation_split = arguments.number("validation_split", validation_split or 0, 0, 1, "[)")
        self.interpolation_order = arguments.one_of("interpolation_order", interpolation_order, (0, 1))
        self.dtype = dtype or config.floatx()
        self.mean: Any = None
        self.std: Any = None
        self.zca_whitening_matrix: np.ndarray | None = None

    def get_random_transform(self, img_shape: Sequence[int], seed: int | None = None) -> dict[str, Any]:
        """Draw the parameters of `apply_transform` for an image of this shape."""
        with numpy_seeded(seed):
            drawn: dict[str, Any] = {
                "theta": _around_zero(self.rotation_range),
                "ty": _shift(self.height_shift_range, img_shape[self.row_axis - 1]),
                "tx": _shift(self.width_shift_range, img_shape[self.col_axis - 1]),
                "shear": _around_zero(self.shear_range),
            }
            low, high = self.zoom_range
            zx, zy = (1, 1) if low == high == 1 else np.random.uniform(low, high, 2)
            return drawn | {
                "zx": zx,
                "zy": zy,
                "flip_horizontal": np.random.random() < 0.5 and self.horizontal_flip,
                "flip_vertical": np.random.random() < 0.5 and self.vertical_flip,
                "channel_shift_intensity": _around_zero(self.channel_shift_range) or None,
                "brightness": self.brightness_range and np.random.uniform(*self.brightness_range),
            }

    def apply_transform(self, x: npt.ArrayLike, transform_parameters: Mapping[str, Any]) -> np.ndarray:
        """Change one image. Parameters that are left out do nothing."""
        return self._transformed(self.checked_images(to_numpy(x)[None]), [transform_parameters])[0]

    def random_transform(self, x: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Change one image at random."""
        return self.apply_transform(x, self.get_random_transform(x.shape, seed))

    def _transformed(self, images: np.ndarray, drawn: Sequence[Mapping[str, Any]]) -> np.ndarray:
        moves = [[each.get(*item) for item in transforms.GEOMETRY.items()] for each in drawn]
        batch = np.moveaxis(images.astype(self.dtype), self.channel_axis, 3)
        batch = transforms.warp(batch, moves, self.fill_mode, self.cval, self.interpolation_order)
        for image, each in zip(batch, drawn, strict=True):
            if each.get("channel_shift_intensity") is not None:
                image[:] = transforms.apply_channel_shift(image, each["channel_shift_intensity"])
            if each.get("flip_horizontal"):
                image[:] = image[:, ::-1]
            if each.get("flip_vertical"):
                image[:] = image[::-1]
            if each.get("brightness") is not None:
                image[:] = transforms.apply_brightness_shift(image, each["brightness"], scale=False)
        return np.ascontiguousarray(np.moveaxis(batch, 3, self.channel_axis))

    def _randomly_changed(self, images: np.ndarray) -> np.ndarray:
        drawn = [self.get_random_transform(images.shape[1:]) for _ in images]
        if type(self).apply_transform is Augmenter.apply_transform:
            return self._transformed(images, drawn)
        return np.stack(list(map(self.apply_transform, images.astype(self.dtype), drawn)))

    def augmented(self, images: np.ndarray) -> np.ndarray:
        """Internal. Return a batch changed at random and scaled: all at once, unless a subclass works on one image."""
        batch = self._randomly_changed(images)
        if type(self).standardize is Augmenter.standardize:
            return self.standardize(batch).astype(self.dtype, copy=False)
        return np.array([self.standardize(image) for image in batch], self.dtype)

    def _scaled_one_by_one(self, x: np.ndarray) -> np.ndarray:
        if (function := self.preprocessing_function) is not None:
            x = np.stack([to_numpy(function(image)) for image in x]) if x.ndim == 4 else to_numpy(function(x))
        if x.dtype.kind != "f" or not x.flags.writeable:
            x = x.astype(np.result_type(x, np.float32))
        axes = tuple(range(x.ndim))[-3:]
        if self.rescale:
            x *= self.rescale
        if self.samplewise_center:
            x -= x.mean(axes, np.float64, keepdims=True).astype(x.dtype)  # A blank image must give zeros.
        if self.samplewise_std_normalization:
            x /= x.std(axes, keepdims=True) + _TINY
        return x

    def standardize(self, x: npt.ArrayLike) -> np.ndarray:
        """Scale an image or a batch, in place if it holds floats, and return it."""
        x = self._scaled_one_by_one(to_numpy(x))
        if self._is_fitted("featurewise_center", self.mean):
            x -= self.mean
        if self._is_fitted("featurewise_std_normalization", self.std):
            x /= np.add(self.std, _TINY)
        if self._is_fitted("zca_whitening", self.zca_whitening_matrix):
            x[...] = (x.reshape(*x.shape[:-3], -1) @ self.zca_whitening_matrix).reshape(x.shape)
        return x

    def _is_fitted(self, setting: str, statistic: np.ndarray | None) -> bool:
        if getattr(self, setting) and statistic is None:
            raise ValueError(
                f"`{setting}` needs statistics. Call this ImageDataGenerator's `fit(training_images)` first, "
                "also on the one for test images, or leave the setting out."
            )
        return bool(getattr(self, setting))

    def checked_images(self, x: npt.ArrayLike) -> np.ndarray:
        """Internal. Require a batch of images."""
        images = to_numpy(x)
        if images.ndim != 4:
            axes = "channels, height, width" if self.channel_axis == 1 else "height, width, channels"
            raise ValueError(
                f"Expected images with the axes (samples, {axes}), but got shape "
                f"{images.shape}. Grey images need a channel axis of size 1."
            )
        return images

    def fit(self, x: npt.ArrayLike, augment: bool = False, rounds: int = 1, seed: int | None = None) -> None:
        """Find what the featurewise settings need: with `augment`, from `rounds` random versions of x."""
        images = self.checked_images(x)
        if not self.featurewise_center:
            return
        with numpy_seeded(seed):
            if augment:
                copies = range(arguments.integer("rounds", rounds))
                images = np.concatenate([self._randomly_changed(images) for _ in copies])
            images = self._scaled_one_by_one(images.astype(self.dtype))
        axes = (0, self.row_axis, self.col_axis)
        # Summed in float32, the mean of a large set stalls far from the truth.
        self.mean = images.mean(axes, np.float64, keepdims=True)[0].astype(images.dtype)
        images -= self.mean
        if self.featurewise_std_normalization:
            std = np.sqrt(np.square(images).mean(axes, np.float64, keepdims=True))[0].astype(images.dtype)
            self.std = np.where(is_rounding_error(std, self.mean, images.dtype), std.clip(1), std)
        if self.zca_whitening:
            _, spread, directions = np.linalg.svd(images.reshape(len(images), -1), full_matrices=False)
            gains = len(images) ** 0.5 / (spread + self.zca_epsilon)
            # Directions in which no image varies, such as blank margins, are not magnified.
            gains = np.where(is_rounding_error(spread, spread[0], images.dtype), gains.clip(max=1), gains)
            self.zca_whitening_matrix = (directions.T * gains) @ directions

"""Layers that change each image at random in training or when called on their own, and otherwise do nothing.

A factor is a pair (lowest, highest) to draw evenly from, or a number f that stands for (-f, f).
"""

import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from kerasish import random
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.layers.base import shape_inference
from kerasish.layers.base.context import context
from kerasish.layers.preprocessing.resizing import RandomImageLayer
from kerasish.losses.checks import can_read
from kerasish.ops import image, windows

Factor: TypeAlias = float | Sequence[float]


def _pair(name: str, value: Any, *interval: Any) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"`{name}` must be two numbers, but got {value!r}.")
    return arguments.number(name, value[0], *interval), arguments.number(name, value[1], *interval)


def _factor(name: str, value: Factor, *interval: Any) -> Factor:
    return (_pair if isinstance(value, Sequence) else arguments.number)(name, value, *(interval or (-1, 1)))


class _Augmentation(RandomImageLayer):
    def augment(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        return self.augment(batch) if training else batch

    def _draw(self, batch: Tensor, factor: Factor, scale: float = 1, offset: float = 0) -> Tensor:
        """`offset + scale * f` for each image, with f drawn from the factor's range."""
        low, high = (
            offset + scale * f for f in (factor if isinstance(factor, Sequence) else (-factor, factor))
        )
        dtype = torch.promote_types(batch.dtype, torch.float32)
        return random.uniform(batch.shape[:1], low, high, dtype, self.seed_generator, device=batch.device)


def _per_image(values: Tensor, batch: Tensor) -> Tensor:
    return values.to(batch.dtype).view(-1, 1, 1, 1)


@register("layers")
class RandomFlip(_Augmentation):
    """Mirrors half of the images: left to right ("horizontal"), top to bottom, or each way by a coin."""

    _AXES = {"horizontal": (3,), "vertical": (2,), "horizontal_and_vertical": (3, 2)}

    def __init__(
        self,
        mode: str = "horizontal_and_vertical",
        seed: int | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, data_format=data_format, **kwargs)
        self.mode = arguments.one_of("mode", mode, self._AXES)

    def augment(self, batch: Tensor) -> Tensor:
        for axis in self._AXES[self.mode]:
            # Exact at weights 0 and 1, and vectorised, which `where` is not.
            batch = batch.lerp(batch.flip(axis), _per_image(self._draw(batch, (0, 1)).round(), batch))
        return batch


class _Recolouring(_Augmentation):
    """Compares `value_range` with the first images that it sees, and refuses to spoil them."""

    _adds_share_of_range = False

    def __init__(self, value_range: Sequence[float], seed: int | None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.value_range = tuple(sorted(_pair("value_range", value_range)))
        self._range_fits = False
        self._complaint: str | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        layer._range_fits = True  # A saved model goes on as it was trained.
        return layer

    def transform(self, batch: Tensor, training: bool) -> Tensor:
        if not self._range_fits:
            # A recorded step cannot look at values, so the trial run before it does. Shapes are probed on blanks.
            is_trial = context.probed_buffers is not None
            if can_read(batch) and (not _are_copies(batch) if is_trial else training) and batch.any():
                self._compare_range(batch.detach().float())
            if training and self._complaint and not is_trial:
                raise ValueError(self._complaint)
        return super().transform(batch, training)

    def _compare_range(self, batch: Tensor) -> None:
        (low, high), (least, most) = self.value_range, map(float, batch.aminmax())
        # Interpolation and noise overshoot, on both sides. Images of another range lose much of their spread.
        spread = batch.std(correction=0)
        is_noise = least < low and most > high and spread < (high - low) / 2
        is_cut = not is_noise and (batch - batch.clamp(low, high)).abs().mean() > 0.1 * spread
        is_scaled = batch.frac().any() or (most <= 1 and len(batch) > 1)  # One image of bytes may be black.
        is_small = max(-least, most) <= max(-low, high) / 64 and is_scaled
        self._range_fits = not (is_cut or (is_small and self._adds_share_of_range))
        self._complaint = None
        if not self._range_fits:
            self._complaint = (
                f"Layer '{self.name}' ({type(self).__name__}) has value_range={self.value_range}, but its images run "
                f"from {least:.3g} to {most:.3g}, so it would spoil them. Give it their range, such as "
                "value_range=(0, 1) or (-1, 1), or put it before the scaling."
            )


def _are_copies(batch: Tensor) -> bool:
    return len(batch) in shape_inference.BATCHES and bool((batch == batch[0]).all())


@register("layers")
class RandomBrightness(_Recolouring):
    """Adds f times the width of `value_range` to each image, and clips to that range."""

    _adds_share_of_range = True

    def __init__(
        self, factor: Factor, value_range: Sequence[float] = (0, 255), seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(value_range, seed, **kwargs)
        self.factor = _factor("factor", factor)

    def augment(self, batch: Tensor) -> Tensor:
        low, high = self.value_range
        return (batch + _per_image(self._draw(batch, self.factor, high - low), batch)).clamp(low, high)


@register("layers")
class RandomContrast(_Recolouring):
    """`mean + c * (images - mean)` with each channel's own mean, clipped to `value_range`.

    c is drawn from (1 - factor, 1 + factor), or for a pair (down, up), from (1 - down, 1 + up).
    """

    def __init__(
        self, factor: Factor, value_range: Sequence[float] = (0, 255), seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(value_range, seed, **kwargs)
        self.factor = _factor("factor", factor, 0, math.inf)
        arguments.number("factor", factor[0] if isinstance(factor, Sequence) else factor, 0, 1)

    def augment(self, batch: Tensor) -> Tensor:
        factor = (-self.factor[0], self.factor[1]) if isinstance(self.factor, Sequence) else self.factor
        contrast = _per_image(self._draw(batch, factor, offset=1), batch)
        # Whole rows at a time: a kernel whose inner loop covers only the channels is not vectorised.
        down = 1 if self.data_format == "channels_last" else 2
        images = windows.channels_back(batch, self.data_format)
        row = images.mean(down, keepdim=True)
        shift = (row.mean(down + 1, keepdim=True) * (1 - contrast)).expand_as(row).contiguous()
        result = (images * contrast).add_(shift).clamp(*self.value_range)
        return windows.channels_to_front(result, self.data_format)


class _Warp(_Augmentation):
    def __init__(
        self, fill_mode: str, interpolation: str, seed: int | None, fill_value: float, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        self.fill_mode = arguments.one_of("fill_mode", fill_mode, image.FILL_MODES)
        self.interpolation = arguments.one_of("interpolation", interpolation, image.WARP_INTERPOLATIONS)
        self.fill_value = arguments.number("fill_value", fill_value)

    def _warp(self, batch: Tensor, *coefficients: Tensor) -> Tensor:
        transform = torch.stack(coefficients, 1)
        return image.affine_transform(
            batch, transform, self.interpolation, self.fill_mode, self.fill_value, "channels_first"
        )

    def _warp_about_centre(self, batch: Tensor, a0: Tensor, a1: Tensor, b0: Tensor, b1: Tensor) -> Tensor:
        x, y = (batch.shape[3] - 1) / 2, (batch.shape[2] - 1) / 2
        return self._warp(batch, a0, a1, x - a0 * x - a1 * y, b0, b1, y - b0 * x - b1 * y)


@register("layers")
class RandomRotation(_Warp):
    """Turns each image about its centre by f whole turns, counter-clockwise for a positive f.

    `fill_mode`, `fill_value` and `interpolation` are those of `ops.image.affine_transform`.
    """

    def __init__(
        self,
        factor: Factor,
        fill_mode: str = "reflect",
        interpolation: str = "bilinear",
        seed: int | None = None,
        fill_value: float = 0.0,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(fill_mode, interpolation, seed, fill_value, data_format=data_format, **kwargs)
        self.factor = _factor("factor", factor)

    def augment(self, batch: Tensor) -> Tensor:
        angle = self._draw(batch, self.factor, math.tau)
        cos, sin = angle.cos(), angle.sin()
        return self._warp_about_centre(batch, cos, -sin, sin, cos)


@register("layers")
class RandomZoom(_Warp):
    """Shows 1 + f times each image's height and width, so a positive f zooms out.

    Without `width_factor` one draw serves both, which keeps the proportions.
    """

    def __init__(
        self,
        height_factor: Factor,
        width_factor: Factor | None = None,
        fill_mode: str = "reflect",
        interpolation: str = "bilinear",
        seed: int | None = None,
        fill_value: float = 0.0,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(fill_mode, interpolation, seed, fill_value, data_format=data_format, **kwargs)
        self.height_factor = _factor("height_factor", height_factor, -1, 1, "(]")
        self.width_factor = (
            None if width_factor is None else _factor("width_factor", width_factor, -1, 1, "(]")
        )

    def augment(self, batch: Tensor) -> Tensor:
        down = self._draw(batch, self.height_factor, offset=1)
        across = down if self.width_factor is None else self._draw(batch, self.width_factor, offset=1)
        zero = torch.zeros_like(down)
        return self._warp_about_centre(batch, across, zero, zero, down)


@register("layers")
class RandomTranslation(_Warp):
    """Moves each image down by f times its height, and right by another f times its width."""

    def __init__(
        self,
        height_factor: Factor,
        width_factor: Factor,
        fill_mode: str = "reflect",
        interpolation: str = "bilinear",
        seed: int | None = None,
        fill_value: float = 0.0,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(fill_mode, interpolation, seed, fill_value, data_format=data_format, **kwargs)
        self.height_factor = _factor("height_factor", height_factor)
        self.width_factor = _factor("width_factor", width_factor)

    def augment(self, batch: Tensor) -> Tensor:
        y = self._draw(batch, self.height_factor, -batch.shape[2])
        x = self._draw(batch, self.width_factor, -batch.shape[3])
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        return self._warp(batch, one, zero, x, zero, one, y)


@register("layers")
class RandomShear(_Warp):
    """Slants each image about its top left corner: (x, y) shows (x + fx y, y + fy x).

    The factors are not negative. One coin for each image gives both draws their sign.
    """

    def __init__(
        self,
        x_factor: Factor = 0.0,
        y_factor: Factor = 0.0,
        interpolation: str = "bilinear",
        fill_mode: str = "reflect",
        fill_value: float = 0.0,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(fill_mode, interpolation, seed, fill_value, data_format=data_format, **kwargs)
        self.x_factor = _factor("x_factor", x_factor, 0, 1)
        self.y_factor = _factor("y_factor", y_factor, 0, 1)

    def augment(self, batch: Tensor) -> Tensor:
        sign = self._draw(batch, 1.0)
        one, zero = torch.ones_like(sign), torch.zeros_like(sign)
        sign = one.copysign(sign)
        x, y = (self._draw(batch, factor) * sign for factor in (self.x_factor, self.y_factor))
        return self._warp(batch, one, x, zero, y, one, zero)

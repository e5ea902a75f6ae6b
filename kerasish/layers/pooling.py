"""Maxima and means of windows, or of whole sequences, images and volumes."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from kerasish import config
from kerasish.core import tags
from kerasish.core.propagation import masks
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.layers.spatial import Spatial
from kerasish.ops import windows
from kerasish.ops.windows import Sizes


class _Pooling(Spatial):
    casts_integers = True
    _averages: ClassVar[bool] = False

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.pool_size, self.strides = windows.pool_window(self.rank, pool_size, strides)
        self.padding = windows.padding_mode(padding)
        self.data_format = config.resolve_data_format(data_format)

    def output_size(self, index: int, size: int) -> int:
        return windows.window_count(size, self.pool_size[index], self.strides[index], self.padding)

    def advice_for_small_inputs(self) -> str:
        return (
            f"The pool spans {self.pool_size}. Use larger inputs, a smaller pool, fewer layers that shrink "
            "the input before this one, or padding='same'."
        )

    def call(self, inputs: Tensor) -> Tensor:
        x = self.checked(inputs)
        return windows.pool(x, self.pool_size, self.strides, self.padding, self.data_format, self._averages)

    def _of_real_steps(self, run: Callable[[Tensor], Tensor], x: Tensor, real: Tensor) -> Tensor:
        share = self.call(real.expand(x.shape).to(x.dtype))
        if self._averages:
            return run(masks.filled(x, real)) / masks.filled(share, share > 0, 1)
        return masks.filled(run(masks.filled(x, real, -math.inf)), share > 0)


@register("layers", "MaxPool1D")
class MaxPooling1D(_Pooling):
    """The maximum of each window of steps. `strides` defaults to `pool_size`."""

    rank = 1


@register("layers", "MaxPool2D")
class MaxPooling2D(_Pooling):
    """The maximum of each window of pixels. `strides` defaults to `pool_size`."""

    rank = 2


@register("layers", "MaxPool3D")
class MaxPooling3D(_Pooling):
    """The maximum of each window of a volume's cells. `strides` defaults to `pool_size`."""

    rank = 3


@register("layers", "AvgPool1D")
class AveragePooling1D(_Pooling):
    """The mean of each window of steps. Padding does not count."""

    rank = 1
    _averages = True


@register("layers", "AvgPool2D")
class AveragePooling2D(_Pooling):
    """The mean of each window of pixels. Padding does not count."""

    rank = 2
    _averages = True


@register("layers", "AvgPool3D")
class AveragePooling3D(_Pooling):
    """The mean of each window of a volume's cells. Padding does not count."""

    rank = 3
    _averages = True


class _GlobalPooling(Spatial):
    casts_integers = True
    _averages: ClassVar[bool] = False

    def __init__(self, data_format: str | None = None, keepdims: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = config.resolve_data_format(data_format)
        self.keepdims = keepdims

    def output_size(self, index: int, size: int) -> int:
        return min(size, 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = self._resized(input_shape)
        if self.keepdims:
            return tuple(1 if axis in self.spatial_axes else size for axis, size in enumerate(shape))
        return shape[0], shape[self.channel_axis]

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, axes = self.checked(inputs), self.spatial_axes
        is_real = self._aligned(mask, x)
        if is_real is None:
            return x.mean(axes, self.keepdims) if self._averages else x.amax(axes, self.keepdims)
        sizes = [full if axis in axes else is_real.shape[axis] for axis, full in enumerate(x.shape)]
        count = is_real.expand(sizes).sum(axes, self.keepdims)
        if self._averages:
            wide = torch.promote_types(x.dtype, torch.float32)
            total = torch.where(is_real, x, 0).sum(axes, self.keepdims, dtype=wide)
            return (total / count.clamp_min(1)).to(x.dtype)
        return torch.where(count > 0, torch.where(is_real, x, -math.inf).amax(axes, self.keepdims), 0)

    def _aligned(self, mask: Tensor | None, x: Tensor) -> Tensor | None:
        is_own = mask is tags.get_mask(x)
        if mask is None or (is_own and (self.channel_axis == -1 or masks.is_irregular(x))):
            return masks.real_in(x)
        expected = (x.shape[0], *[x.shape[axis] for axis in self.spatial_axes])
        if tuple(mask.shape) != expected:
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects a mask of shape {expected}, which is "
                f"its input's without the channels, but got shape {tuple(mask.shape)}."
            )
        return mask.bool().unsqueeze(self.channel_axis)


@register("layers", "GlobalMaxPool1D")
class GlobalMaxPooling1D(_GlobalPooling):
    """The maximum of each channel over the steps that are not padding, or 0 if all are."""

    rank = 1


@register("layers", "GlobalMaxPool2D")
class GlobalMaxPooling2D(_GlobalPooling):
    """The maximum of each channel over an image."""

    rank = 2


@register("layers", "GlobalMaxPool3D")
class GlobalMaxPooling3D(_GlobalPooling):
    """The maximum of each channel over a volume."""

    rank = 3


@register("layers", "GlobalAvgPool1D")
class GlobalAveragePooling1D(_GlobalPooling):
    """The mean of each channel over the steps that are not padding, or 0 if all are."""

    rank = 1
    _averages = True


@register("layers", "GlobalAvgPool2D")
class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel over an image."""

    rank = 2
    _averages = True


@register("layers", "GlobalAvgPool3D")
class GlobalAveragePooling3D(_GlobalPooling):
    """The mean of each channel over a volume."""

    rank = 3
    _averages = True

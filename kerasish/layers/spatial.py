"""The base of layers over sequences, images and volumes, and those that repeat, pad or crop them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from kerasish import config
from kerasish.core import arguments, propagation
from kerasish.core.propagation import masks
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.layers.base.layer import Layer
from kerasish.ops import image, windows
from kerasish.ops.windows import Sizes

Sides = int | Sequence[int | Sequence[int]]


class Spatial(Layer):
    """A layer whose input has a batch axis, `rank` spatial axes, and channels after or before those."""

    rank: ClassVar[int]
    data_format: str = "channels_last"

    @property
    def channel_axis(self) -> int:
        return -1 if self.data_format == "channels_last" else 1

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        first = 1 if self.data_format == "channels_last" else 2
        return tuple(range(first, first + self.rank))

    def output_size(self, index: int, size: int) -> int:
        """Internal. Return the output's size along the spatial axis with this index."""
        raise NotImplementedError

    def output_channels(self, input_shape: Shape) -> int | None:
        """Internal. Return the number of channels in the output."""
        return input_shape[self.channel_axis]

    def advice_for_small_inputs(self) -> str:
        """Internal. Return what a user can change when nothing is left of an axis."""
        return "Use larger inputs."

    def build(self, input_shape: Shape) -> None:
        self._resized(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self._resized(input_shape)

    def _resized(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, self.rank + 2)
        shape = list(input_shape)
        shape[self.channel_axis] = self.output_channels(input_shape)
        for index, axis in enumerate(self.spatial_axes):
            if (size := input_shape[axis]) is not None:
                shape[axis] = size = self.output_size(index, size)
                if size < 1:
                    raise ValueError(
                        f"An input of shape {tuple(input_shape)} is too small for layer '{self.name}' "
                        f"({type(self).__name__}, {self.data_format}): nothing is left of axis {axis}. "
                        f"{self.advice_for_small_inputs()}"
                    )
        return tuple(shape)

    def checked(self, inputs: Tensor) -> Tensor:
        """Internal. Refuse another rank than the layer's, which torch would take for other axes."""
        if inputs.ndim != self.rank + 2:
            self.require_rank(tuple(inputs.shape), self.rank + 2)
        return inputs

    def kerasish_run_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_followed: bool) -> Tree:
        """Windows for "same" lie where the length puts them, so masked steps are made up to whole strides."""
        run, strides = super().kerasish_run_call, getattr(self, "strides", ())
        is_same = (
            is_followed
            and getattr(self, "padding", None) == "same"
            and not self.kerasish_class.runs_user_code
        )
        real = masks.real_in(self.checked(args[0])) if is_same else None
        is_transposed = real is not None and any(self.output_size(*pair) > 1 for pair in enumerate(strides))
        if real is None or is_transposed:
            return run(args, kwargs, is_followed)
        x, before = args[0], real
        pairs = zip(self.spatial_axes, strides, strict=True)
        steps = {axis: stride for axis, stride in pairs if real.shape[axis] != 1 or self.rank == 1}
        real = real.expand([x.shape[axis] if axis in steps else -1 for axis in range(x.ndim)])
        margins = [
            (0, -x.shape[axis] % steps[axis] if steps.get(axis, 1) > 1 else 0) for axis in range(x.ndim)
        ]
        x, real = windows.with_margins(x, margins), windows.with_margins(real, margins)
        y = self._of_real_steps(lambda inputs: run((inputs,), kwargs, False), x, real)
        real = real.any(self.channel_axis, keepdim=True)
        for axis, stride in steps.items():
            real = real.index_select(axis, torch.arange(y.shape[axis], device=y.device) * stride)
        return masks.attach(y, masks.remaining(x, before, real, y))

    def _of_real_steps(self, run: Callable[[Tensor], Tensor], x: Tensor, real: Tensor) -> Tensor:
        return run(masks.filled(x, real))


class _UpSampling(Spatial):
    size: Sizes

    @property
    def _factors(self) -> Sequence[int]:
        return (self.size,) if isinstance(self.size, int) else self.size

    def output_size(self, index: int, size: int) -> int:
        return size * self._factors[index]

    def call(self, inputs: Tensor) -> Tensor:
        return propagation.keeping_logits(self._repeat, self.checked(inputs))

    def _repeat(self, x: Tensor) -> Tensor:
        if self.rank > 1 and x.is_floating_point():  # One kernel, but only for these.
            x = windows.channels_to_front(x, self.data_format)
            sizes = [self.output_size(index, size) for index, size in enumerate(x.shape[2:])]
            return windows.channels_back(
                functional.interpolate(x, sizes, mode="nearest-exact"), self.data_format
            )
        for axis, factor in zip(self.spatial_axes, self._factors, strict=True):
            x = x.repeat_interleave(factor, axis)
        return x


@register("layers")
class UpSampling1D(_UpSampling):
    """Repeats each step `size` times."""

    rank = 1

    def __init__(self, size: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        (self.size,) = arguments.integers("size", size, 1)


@register("layers")
class UpSampling2D(_UpSampling):
    """Enlarges images by whole factors, with "nearest", "bilinear" or "bicubic" interpolation."""

    rank = 2

    def __init__(
        self, size: Sizes = 2, data_format: str | None = None, interpolation: str = "nearest", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = arguments.integers("size", size, 2)
        self.data_format = config.resolve_data_format(data_format)
        self.interpolation = arguments.one_of(
            "interpolation", str(interpolation).lower(), ("nearest", "bilinear", "bicubic")
        )

    def call(self, inputs: Tensor) -> Tensor:
        if self.interpolation == "nearest":
            return super().call(inputs)
        shape = self._resized(inputs.shape)
        sizes = [shape[axis] for axis in self.spatial_axes]
        return image.resize(inputs, sizes, self.interpolation, data_format=self.data_format)


@register("layers")
class UpSampling3D(_UpSampling):
    """Repeats each cell of a volume `size` times along each axis."""

    rank = 3

    def __init__(self, size: Sizes = 2, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = arguments.integers("size", size, 3)
        self.data_format = config.resolve_data_format(data_format)


def _sides(name: str, value: Sides, rank: int) -> tuple[Any, ...]:
    """Return (before, after) for a sequence, and such a pair for each axis otherwise."""
    if rank == 1:
        return arguments.integers(name, value, 2, minimum=0)
    axes = tuple(value) if isinstance(value, Iterable) else (value,) * rank
    if len(axes) != rank:
        raise ValueError(
            f"`{name}` must be one integer, or {rank} integers or pairs (before, after), but got {value!r}."
        )
    return tuple(_sides(name, axis, 1) for axis in axes)


class _ZeroPadding(Spatial):
    def __init__(self, padding: Sides = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding = _sides("padding", padding, self.rank)
        self.data_format = config.resolve_data_format(data_format)

    @property
    def _margins(self) -> windows.Margins:
        return (self.padding,) if self.rank == 1 else self.padding

    def output_size(self, index: int, size: int) -> int:
        return size + sum(self._margins[index])

    def call(self, inputs: Tensor) -> Tensor:
        channels = [(0, 0)] if self.data_format == "channels_last" else []
        return windows.with_margins(self.checked(inputs), [*self._margins, *channels])


@register("layers")
class ZeroPadding1D(_ZeroPadding):
    """Adds steps of zeros: `padding` at both ends, or (before, after)."""

    rank = 1


@register("layers")
class ZeroPadding2D(_ZeroPadding):
    """Adds a border of zeros. `padding` is a number, (rows, columns) or ((top, bottom), (left, right))."""

    rank = 2


@register("layers")
class ZeroPadding3D(_ZeroPadding):
    """Adds a border of zeros. `padding` is a number, or for each axis a number or (before, after)."""

    rank = 3


class _Cropping(Spatial):
    cropping: tuple[Any, ...]

    @property
    def _margins(self) -> windows.Margins:
        return (self.cropping,) if self.rank == 1 else self.cropping

    def output_size(self, index: int, size: int) -> int:
        return size - sum(self._margins[index])

    def advice_for_small_inputs(self) -> str:
        return f"Use larger inputs, or less `cropping` than {self.cropping}."

    def call(self, inputs: Tensor) -> Tensor:
        return propagation.keeping_logits(self._crop, inputs)

    def _crop(self, x: Tensor) -> Tensor:
        shape: Any = self._resized(x.shape)
        for axis, (before, after) in zip(self.spatial_axes, self._margins, strict=True):
            if before or after:
                x = x.narrow(axis, before, shape[axis])
        return x


@register("layers")
class Cropping1D(_Cropping):
    """Drops steps: `cropping` at both ends, or (before, after)."""

    rank = 1

    def __init__(self, cropping: Sides = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = _sides("cropping", cropping, 1)


@register("layers")
class Cropping2D(_Cropping):
    """Drops a border. `cropping` is a number, (rows, columns) or ((top, bottom), (left, right))."""

    rank = 2

    def __init__(self, cropping: Sides = 0, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = _sides("cropping", cropping, 2)
        self.data_format = config.resolve_data_format(data_format)


@register("layers")
class Cropping3D(_Cropping):
    """Drops a border. `cropping` is a number, or for each axis a number or (before, after)."""

    rank = 3

    def __init__(self, cropping: Sides = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cropping = _sides("cropping", cropping, 3)
        self.data_format = config.resolve_data_format(data_format)

"""Layers that regularize: they add noise or a penalty in training, and pass their input on otherwise."""

import math
from typing import Any, ClassVar

from torch import Tensor

from kerasish import config, random, regularizers
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Elementwise

# What selu gives for very negative inputs.
_SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772


@register("layers")
class Dropout(Elementwise):
    """In training, zeroes a share `rate` of the inputs and scales the rest by 1 / (1 - rate).

    A 1 in `noise_shape` shares the mask along that axis, and None means the input's own size.
    """

    def __init__(
        self, rate: float, noise_shape: Shape | None = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rate = arguments.number("rate", rate, 0, 1, "[)")
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        return random.dropout(inputs, self.rate, self.noise_shape, self.seed_generator)


class _SpatialDropout(Dropout):
    not_in_config = (*Dropout.not_in_config, "noise_shape")
    rank: ClassVar[int]

    def __init__(
        self, rate: float, data_format: str | None = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        data_format, shared = config.resolve_data_format(data_format), (1,) * self.rank
        noise_shape = (None, None, *shared) if data_format == "channels_first" else (None, *shared, None)
        super().__init__(rate, noise_shape, seed, **kwargs)
        self.data_format = data_format

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, self.rank + 2)
        return input_shape


@register("layers")
class SpatialDropout1D(_SpatialDropout):
    """Dropout of whole channels of a sequence (batch, steps, channels)."""

    rank = 1
    not_in_config = (*_SpatialDropout.not_in_config, "data_format")

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(rate, "channels_last", seed, **kwargs)


@register("layers")
class SpatialDropout2D(_SpatialDropout):
    """Dropout of whole channels of an image."""

    rank = 2


@register("layers")
class SpatialDropout3D(_SpatialDropout):
    """Dropout of whole channels of a volume."""

    rank = 3


@register("layers")
class AlphaDropout(Dropout):
    """Dropout for selu networks, which keeps a mean of 0 and a variance of 1.

    Dropped inputs become selu's lowest value, and all are then scaled and shifted.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        keep = 1 - self.rate
        gain = math.sqrt(keep / (1 + self.rate * _SELU_FLOOR * _SELU_FLOOR))
        above_floor = random.dropout(inputs - _SELU_FLOOR, self.rate, self.noise_shape, self.seed_generator)
        return (above_floor + _SELU_FLOOR) * gain


def _normal_like(inputs: Tensor, seed: random.SeedGenerator) -> Tensor:
    return random.normal(inputs.shape, dtype=inputs.dtype, seed=seed, device=inputs.device)


@register("layers")
class GaussianNoise(Elementwise):
    """In training, adds noise from N(0, stddev²)."""

    def __init__(self, stddev: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stddev = arguments.number("stddev", stddev, 0)
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.stddev == 0:
            return inputs
        return inputs.add(_normal_like(inputs, self.seed_generator), alpha=self.stddev)


@register("layers")
class GaussianDropout(Elementwise):
    """In training, multiplies by noise from N(1, rate / (1 - rate)), which has the variance of Dropout's."""

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = arguments.number("rate", rate, 0, 1, "[)")
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        stddev = math.sqrt(self.rate / (1 - self.rate))
        return inputs.addcmul(inputs, _normal_like(inputs, self.seed_generator), value=stddev)


@register("layers")
class ActivityRegularization(Elementwise):
    """Passes its input on, and adds (l1 * sum(|x|) + l2 * sum(x²)) / batch size to the loss."""

    not_in_config = (*Elementwise.not_in_config, "activity_regularizer")

    def __init__(self, l1: float = 0.0, l2: float = 0.0, **kwargs: Any) -> None:
        super().__init__(activity_regularizer=regularizers.L1L2(l1, l2), **kwargs)
        self.l1, self.l2 = self.activity_regularizer.l1, self.activity_regularizer.l2

    def call(self, inputs: Tensor) -> Tensor:
        return inputs

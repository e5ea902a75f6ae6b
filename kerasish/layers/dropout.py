"""Layers that add noise in training, and do nothing otherwise."""

from typing import Any

from torch import Tensor

from kerasish import arguments, random
from kerasish.layers.layer import Elementwise
from kerasish.registry import register
from kerasish.tensors import Shape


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

"""Layers that rearrange their input."""

import math
from typing import Any

from torch import Tensor

from kerasish import config, tags
from kerasish.layers.layer import Layer
from kerasish.registry import register
from kerasish.tensors import Shape


@register("layers")
class Flatten(Layer):
    """Makes each sample a vector, in channels-last order whatever the `data_format`."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = config.resolve_data_format(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        return tags.rearranged(self._flatten, inputs)

    def _flatten(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 1:
            return inputs[:, None]
        return (inputs.movedim(1, -1) if self.data_format == "channels_first" else inputs).flatten(1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes = [size for size in input_shape[1:] if size is not None]
        return input_shape[0], math.prod(sizes) if len(sizes) == len(input_shape) - 1 else None

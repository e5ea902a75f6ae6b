"""Layers that tell attention, which is blind to order, where each step is."""

from typing import Any

import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Elementwise


class _AddPositions(Elementwise):
    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, minimum=3)
        return input_shape

    def _places(self, inputs: Tensor, start: int | Tensor) -> Tensor:
        """Each step's position, for one start or one in each row. Steps before position 0 are padding."""
        self.compute_output_shape(inputs.shape)
        if not isinstance(start, Tensor):
            start = arguments.integer("start", start, minimum=0)
            return torch.arange(start, start + inputs.shape[-2], device=inputs.device)
        if start.is_floating_point() or (start.ndim and start.shape != inputs.shape[:-2]):
            raise ValueError(
                f"`start` must be an integer, or integers of shape {tuple(inputs.shape[:-2])}, but got "
                f"{start.dtype} of shape {tuple(start.shape)}."
            )
        return (start[..., None] + torch.arange(inputs.shape[-2], device=inputs.device)).clamp(min=0)


@register("layers")
class AddPositionEmbedding(_AddPositions):
    """Adds a learned vector for each position below `max_length` to (batch, steps, features).

    `layer(x, start=n)` puts the first step at position n, as decoding with a cache needs. `start` may have a
    value for each row: -2 suits a row with two steps of padding on its left.

    >>> AddPositionEmbedding(16)(torch.ones(2, 5, 8)).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self, max_length: int, embeddings_initializer: Identifier = "uniform", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.max_length = arguments.integer("max_length", max_length)
        self.embeddings_initializer = initializers.get(embeddings_initializer)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self._require_positions(input_shape[-2] or 0)
        self.embeddings = self.add_configured_weight("embeddings", (self.max_length, input_shape[-1]))

    def call(self, inputs: Tensor, start: int | Tensor = 0) -> Tensor:
        if isinstance(start, Tensor):
            places = self._places(inputs, start)
            try:
                return inputs + torch.embedding(self.embeddings, places)
            except IndexError:
                self._require_positions(int(places.max()) + 1)
                raise
        self.compute_output_shape(inputs.shape)
        end = arguments.integer("start", start, minimum=0) + inputs.shape[-2]
        self._require_positions(end)
        return inputs + self.embeddings[start:end]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        super().compute_output_shape(input_shape)
        if self.built:
            self.require_size(input_shape, -1, self.embeddings.shape[1])
        return input_shape

    def _require_positions(self, count: int) -> None:
        if count > self.max_length:
            raise ValueError(
                f"Layer '{self.name}' (AddPositionEmbedding) has {self.max_length} positions, but needs "
                f"{count}. Shorten the sequences, or raise `max_length`."
            )


@register("layers")
class AddPositionEncoding(_AddPositions):
    """Adds the fixed waves of "Attention Is All You Need" to (batch, steps, features), at any length.

    At position p, feature 2i gets sin(p / max_wavelength^(2i / features)), and feature 2i + 1 the cosine.
    `start` is as in AddPositionEmbedding.

    >>> AddPositionEncoding()(torch.zeros(1, 1, 4)).tolist()
    [[[0.0, 1.0, 0.0, 1.0]]]
    """

    def __init__(self, max_wavelength: float = 10000.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_wavelength = arguments.number("max_wavelength", max_wavelength, 0, bounds="()")

    def call(self, inputs: Tensor, start: int | Tensor = 0) -> Tensor:
        features, precise = inputs.shape[-1], torch.promote_types(inputs.dtype, torch.float32)
        evens = torch.arange(0, features, 2, dtype=precise, device=inputs.device)
        angles = self._places(inputs, start)[..., None] * self.max_wavelength ** (evens / -features)
        waves = torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)
        return inputs + waves[..., :features].to(inputs.dtype)

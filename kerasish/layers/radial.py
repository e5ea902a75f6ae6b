"""The layer of Gaussian radial basis functions."""

import math
from typing import Any

import torch
from torch import Tensor

from kerasish import initializers
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Layer


def squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Return |point - center|² for points (..., features) and centers (units, features), by one product."""
    # Far from the origin, the three terms would cancel and leave only their rounding.
    middle = centers.detach().mean(0)
    points, centers = points - middle, centers - middle
    products = torch.nn.functional.linear(points, centers * -2, centers.square().sum(-1))
    return (products + points.square().sum(-1, keepdim=True)).clamp(min=0)


@register("layers")
class RBF(Layer):
    """exp(-|inputs - center|² / (2 * width²)) for each of `units` centers, over the last axis.

    `centers` has shape (units, inputs). Each unit's width starts at `width`, by default half the square root of
    the number of inputs, and is held as its logarithm in `log_widths`. `classic.RBFNetwork` places the centers
    by k-means.

    >>> RBF(2, centers_initializer="zeros")(torch.zeros(1, 3)).tolist()
    [[1.0, 1.0]]
    """

    supports_masking = True
    casts_integers = True
    may_mix = False  # A distance is a small difference of large sums.

    def __init__(
        self,
        units: int,
        width: float | None = None,
        learn_widths: bool = True,
        centers_initializer: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = arguments.integer("units", units)
        self.width = None if width is None else arguments.number("width", width, 0, bounds="()")
        self.learn_widths = learn_widths
        self.centers_initializer = initializers.get(centers_initializer or initializers.RandomUniform(-1, 1))

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=2)
        self.centers = self.add_configured_weight("centers", (self.units, input_shape[-1]))
        start = initializers.Constant(math.log(self.width or math.sqrt(self.centers.shape[1]) / 2))
        self.log_widths = self.add_weight(
            (self.units,), start, trainable=self.learn_widths, name="log_widths"
        )

    def call(self, inputs: Tensor) -> Tensor:
        self.require_size(tuple(inputs.shape), -1, self.centers.shape[1])
        return (squared_distances(inputs, self.centers) * ((self.log_widths * -2).exp() * -0.5)).exp()

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self.require_size(input_shape, -1, self.centers.shape[1])
        return *input_shape[:-1], self.units

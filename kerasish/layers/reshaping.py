"""Layers that rearrange their input."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from kerasish import config
from kerasish.core import arguments, propagation
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.layers.base.layer import Layer


@register("layers")
class Flatten(Layer):
    """Makes each sample a vector, in channels-last order whatever the `data_format`."""

    only_moves = True

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = config.resolve_data_format(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        return propagation.keeping_logits(self._flatten, inputs)

    def _flatten(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 1:
            return inputs[:, None]
        return (inputs.movedim(1, -1) if self.data_format == "channels_first" else inputs).flatten(1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], _sample_size(input_shape)


@register("layers")
class Reshape(Layer):
    """Gives each sample the shape `target_shape`, in which one size may be -1 for "what is left"."""

    only_moves = True

    def __init__(self, target_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = _sizes("target_shape", target_shape, minimum=-1)
        if self.target_shape.count(-1) > 1 or 0 in self.target_shape:
            raise ValueError(
                f"`target_shape` takes positive sizes and at most one -1, but got {target_shape!r}."
            )

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        shape: Any = self._reshaped(inputs.shape)
        return propagation.keeping_logits(lambda x: x.reshape(shape), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, minimum=1)
        return self._reshaped(input_shape)

    def _reshaped(self, shape: Shape) -> Shape:
        count, fixed, rest = _sample_size(shape), abs(math.prod(self.target_shape)), None
        if count is not None:
            rest = count // fixed
            if count % fixed if -1 in self.target_shape else count != fixed:
                raise ValueError(
                    f"Layer '{self.name}' (Reshape) cannot give the {count} values in each sample of shape "
                    f"{tuple(shape[1:])} the shape {self.target_shape}. Leave the batch axis out of "
                    "`target_shape`."
                )
        return shape[0], *[rest if size == -1 else size for size in self.target_shape]


@register("layers")
class Permute(Layer):
    """Reorders the axes after the batch axis, which `dims` counts from 1: (2, 1) transposes each sample."""

    only_moves = True

    def __init__(self, dims: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dims = _sizes("dims", dims, minimum=0)
        if sorted(self.dims) != list(range(1, len(self.dims) + 1)):
            raise ValueError(f"`dims` must hold each of 1 to {len(self.dims)} once, but got {dims!r}.")

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, len(self.dims) + 1)

    def call(self, inputs: Tensor) -> Tensor:
        return propagation.keeping_logits(lambda x: x.permute(0, *self.dims), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, len(self.dims) + 1)
        return tuple(input_shape[axis] for axis in (0, *self.dims))


@register("layers")
class RepeatVector(Layer):
    """Makes a sequence of `n` equal steps from each vector."""

    only_moves = True

    def __init__(self, n: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n = arguments.integer("n", n)

    def call(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            self.require_rank(tuple(inputs.shape), 2)
        # A copy, since a later layer may change one step in place.
        return propagation.keeping_logits(lambda x: x[:, None].expand(-1, self.n, -1).clone(), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, 2)
        return input_shape[0], self.n, input_shape[1]


def _sample_size(shape: Shape) -> int | None:
    sizes = [size for size in shape[1:] if size is not None]
    return math.prod(sizes) if len(sizes) == len(shape) - 1 else None


def _sizes(name: str, values: Sequence[int], minimum: int) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise ValueError(f"`{name}` must be a tuple of integers, but got {values!r}.")
    return tuple(arguments.integer(name, value, minimum) for value in values)

"""A convolution without weight sharing."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape, to_tensor
from kerasish.layers.convolution import _Convolution
from kerasish.ops import image, windows
from kerasish.ops.windows import Sizes


@register("layers")
class LocallyConnected2D(_Convolution):
    """Conv2D with a kernel and a bias of its own at each position, for images that are aligned.

    `kernel` has shape (rows, columns, *kernel_size, channels, filters) and `bias` (rows, columns, filters),
    where rows and columns are the output's. Each position's kernel is initialized as a Conv2D's would be.

    >>> LocallyConnected2D(8, 3, strides=2)(torch.ones(2, 7, 7, 3)).shape
    torch.Size([2, 3, 3, 8])
    """

    rank = 2
    not_in_config = (*_Convolution.not_in_config, "dilation_rate")
    kernel_initializer: Callable[..., Any]

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        activation: Identifier = None,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dilation_rate=1, **arguments.passed_on(locals(), "filters"))
        self.filters = arguments.integer("filters", filters)
        self._input_sizes: tuple[int, ...] = ()

    def build(self, input_shape: Shape) -> None:
        output_shape = self._resized(input_shape)
        positions = [output_shape[axis] for axis in self.spatial_axes]
        shape = *positions, *self.kernel_size, input_shape[self.channel_axis], self.filters
        self.kernel = self.add_configured_weight("kernel", shape, initializer=self._initial_kernels)
        self.bias = self.add_configured_weight("bias", (*positions, self.filters)) if self.use_bias else None
        self._input_sizes = cast(tuple[int, ...], tuple(input_shape[1:]))

    def _initial_kernels(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        # Given the whole shape, an initializer would count every position in the fan-in.
        kernels = [self.kernel_initializer(shape[2:], dtype=dtype) for _ in range(math.prod(shape[:2]))]
        return torch.stack(list(map(to_tensor, kernels))).reshape(shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = super().compute_output_shape(input_shape)
        for axis, size in enumerate(self._input_sizes, 1):
            self.require_size(input_shape, axis, size)
        return shape

    def call(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1:] != self._input_sizes:
            self.compute_output_shape(tuple(inputs.shape))
        x = windows.channels_to_front(inputs, self.data_format).movedim(1, -1)
        patches = image.extract_patches(x, self.kernel_size, self.strides, 1, self.padding, "channels_last")
        y = torch.einsum("nrck,rckf->nrcf", patches, self.kernel.flatten(2, 4))
        y = y if self.bias is None else y + self.bias
        return self.activation(windows.channels_back(y.movedim(-1, 1), self.data_format))

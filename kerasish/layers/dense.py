"""The fully connected layer."""

from typing import Any

import torch
from torch import Tensor

from kerasish import activations
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.activation import activated_shape
from kerasish.layers.base.layer import Layer


@register("layers")
class Dense(Layer):
    """`activation(inputs @ kernel + bias)` over the last axis. `kernel` has shape (inputs, units).

    >>> Dense(3, activation="relu")(torch.ones(2, 5)).shape
    torch.Size([2, 3])
    """

    supports_masking = True
    casts_integers = True

    def __init__(
        self,
        units: int,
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
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.units = arguments.integer("units", units)
        self.activation = activations.get(activation)
        self.use_bias = use_bias
        self.configure_weight("kernel", kernel_initializer, kernel_regularizer, kernel_constraint)
        self.configure_weight("bias", bias_initializer, bias_regularizer, bias_constraint)

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=2)
        self.kernel = self.add_configured_weight("kernel", (input_shape[-1], self.units))
        self.bias = self.add_configured_weight("bias", (self.units,)) if self.use_bias else None

    def call(self, inputs: Tensor) -> Tensor:
        kernel, bias = self.kernel, self.bias
        if bias is not None and inputs.ndim == 2:
            return self.activation(torch.addmm(bias, inputs, kernel))
        return self.activation(torch.nn.functional.linear(inputs, kernel.T, bias))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self.require_size(input_shape, -1, self.kernel.shape[0])
        return activated_shape(self.activation, (*input_shape[:-1], self.units))

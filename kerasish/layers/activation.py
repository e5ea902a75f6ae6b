"""Activation functions as layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import activations
from kerasish.core import arguments, tags
from kerasish.core.registry import Identifier, is_builtin, register
from kerasish.core.tensors import Shape, dtype_name
from kerasish.layers.base import symbolic
from kerasish.layers.base.broadcasting import fitted_mask, padding_mask, stored_axes
from kerasish.layers.base.layer import Elementwise, Layer
from kerasish.ops.dispatch import Axes, axes_of


def activated_shape(activation: Callable[[Tensor], Tensor], shape: Shape) -> Shape:
    """Return the shape after an activation. One that is a layer is built for it."""
    if is_builtin(activation) and not isinstance(activation, Layer) and activation is not activations.glu:
        return tuple(shape)
    return symbolic.infer(activation, (symbolic.specs_for(shape, _dtype_of(activation)),), {}).shape


def _dtype_of(activation: Callable[[Tensor], Tensor]) -> str:
    """The type of an activation's own weights, which its input must share, or else `floatx()`."""
    weights = [*activation.parameters(), *activation.buffers()] if isinstance(activation, nn.Module) else []
    return dtype_name(next((weight.dtype for weight in weights if weight.is_floating_point()), None))


def _lines_up_last(mask: Tensor, inputs: Tensor) -> bool:
    return all(size in (1, full) for size, full in zip(mask.shape[::-1], inputs.shape[::-1], strict=False))


def masked_softmax(scores: Tensor, allowed: Tensor, axis: Axes = -1) -> Tensor:
    """The softmax over the allowed entries. The others are zero, also where none is allowed."""
    return activations.softmax(torch.where(allowed, scores, torch.finfo(scores.dtype).min), axis) * allowed


@register("layers")
class Activation(Elementwise):
    """Applies an activation: a name, a function, a layer, a torch module or `SomeAutogradFunction.apply`."""

    def __init__(self, activation: Identifier, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activations.get(activation)

    @property
    def leaves_inputs_alone(self) -> bool:  # type: ignore[override]
        return is_builtin(self.activation)

    @property
    def mixes_steps(self) -> bool:  # type: ignore[override]
        return not is_builtin(self.activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return activated_shape(self.activation, input_shape)


@register("layers")
class ReLU(Elementwise):
    """min(x, max_value) above `threshold`, and negative_slope * (x - threshold) elsewhere."""

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_value = None if max_value is None else arguments.number("max_value", max_value, 0)
        self.negative_slope = arguments.number("negative_slope", negative_slope, 0)
        self.threshold = arguments.number("threshold", threshold, 0)

    def call(self, inputs: Tensor) -> Tensor:
        if self.negative_slope or self.threshold:
            return activations.relu(inputs, self.negative_slope, self.max_value, self.threshold)
        if self.max_value is None:
            return torch.relu(inputs)
        return nn.functional.hardtanh(inputs, 0.0, self.max_value)


@register("layers")
class LeakyReLU(Elementwise):
    """x above 0, and negative_slope * x below."""

    def __init__(self, negative_slope: float = 0.3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.negative_slope = arguments.number("negative_slope", negative_slope, 0)

    def call(self, inputs: Tensor) -> Tensor:
        return nn.functional.leaky_relu(inputs, self.negative_slope)


@register("layers")
class ELU(Elementwise):
    """x above 0, and alpha * (exp(x) - 1) below."""

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = arguments.number("alpha", alpha)

    def call(self, inputs: Tensor) -> Tensor:
        return nn.functional.elu(inputs, self.alpha)


@register("layers")
class PReLU(Elementwise):
    """x above 0, and alpha * x below. Each element learns its own alpha, except along `shared_axes`."""

    def __init__(
        self,
        alpha_initializer: Identifier = "zeros",
        alpha_regularizer: Identifier = None,
        alpha_constraint: Identifier = None,
        shared_axes: Axes = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.configure_weight("alpha", alpha_initializer, alpha_regularizer, alpha_constraint)
        self.shared_axes = stored_axes(shared_axes)

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=1)
        shared = () if self.shared_axes is None else axes_of(self.shared_axes, len(input_shape))
        self._own_axes = tuple(axis for axis in range(1, len(input_shape)) if axis not in shared)
        sizes = tuple(1 if axis in shared else size for axis, size in enumerate(input_shape))
        self.alpha = self.add_configured_weight("alpha", sizes[1:])

    def call(self, inputs: Tensor) -> Tensor:
        self.compute_output_shape(inputs.shape)
        return torch.addcmul(torch.relu(inputs), self.alpha, torch.relu(-inputs), value=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self.require_rank(input_shape, self.alpha.ndim + 1)
            for axis in self._own_axes:
                self.require_size(input_shape, axis, self.alpha.shape[axis - 1])
        return input_shape


@register("layers")
class Softmax(Elementwise):
    """exp(x) / sum(exp(x)) over one axis or several.

    Entries that `mask` or the input's own padding mask leaves out get probability zero. A given `mask`
    broadcasts against the last axes.

    >>> Softmax()(torch.zeros(1, 3), mask=torch.tensor([True, False, True])).tolist()
    [[0.5, 0.0, 0.5]]
    """

    def __init__(self, axis: Axes = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = stored_axes(axis)

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, minimum=1)
        self.rows_are_independent = 0 not in axes_of(self.axis, len(input_shape))

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        padding, allowed = tags.get_mask(inputs), None
        if "last_axes" in self.mask_rules and padding is not None and _lines_up_last(padding, inputs):
            padding = None
        if mask is not None and mask is not padding:
            allowed = fitted_mask(mask if mask.dtype is torch.bool else mask > 0.5, inputs.shape)
        # Padding that takes whole rows changes no other row, and the loss will leave it out.
        if padding is not None and padding.ndim > min(axes_of(self.axis, inputs.ndim)):
            padding = padding_mask(padding, inputs.shape)
            allowed = padding if allowed is None else allowed & padding
        if allowed is None:
            return activations.softmax(inputs, self.axis)
        return masked_softmax(inputs, allowed, self.axis)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        return tags.get_mask(inputs)  # A given mask picks classes, and says nothing about padding.

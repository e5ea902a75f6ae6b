"""Plain, transposed, depthwise and separable convolutions."""

from typing import Any, ClassVar

from torch import Tensor

from kerasish import activations, config
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.core.variable import Variable
from kerasish.layers.activation import activated_shape
from kerasish.layers.spatial import Spatial
from kerasish.ops import windows
from kerasish.ops.windows import Sizes


class _Convolution(Spatial):
    """The window, the bias, the activation and the settings of `_weight_names`. Subclasses add the kernels."""

    casts_integers = True
    _may_be_causal: ClassVar[bool] = True
    _weight_names: ClassVar[tuple[str, ...]] = ("kernel", "bias")
    filters: int

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes,
        padding: str,
        data_format: str | None,
        dilation_rate: Sizes,
        activation: Identifier,
        use_bias: bool,
        **kwargs: Any,
    ) -> None:
        parts = "initializer", "regularizer", "constraint"
        settings = {name: [kwargs.pop(f"{name}_{part}") for part in parts] for name in self._weight_names}
        super().__init__(**kwargs)
        self.kernel_size = arguments.integers("kernel_size", kernel_size, self.rank)
        self.strides = arguments.integers("strides", strides, self.rank)
        self.padding = windows.padding_mode(padding, self._may_be_causal and self.rank == 1)
        self.data_format = config.resolve_data_format(data_format)
        self.dilation_rate = arguments.integers("dilation_rate", dilation_rate, self.rank)
        self.activation = activations.get(activation)
        self.use_bias = use_bias
        for name, given in settings.items():
            self.configure_weight(name, *given)
        self._channels: int | None = None

    def build(self, input_shape: Shape) -> None:
        filters = self._resized(input_shape)[self.channel_axis]
        channels = input_shape[self.channel_axis]
        if channels is None:
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) needs a known number of channels on axis "
                f"{self.channel_axis}, but got shape {tuple(input_shape)}."
            )
        self._add_kernels(int(channels))
        self.bias = self.add_configured_weight("bias", (filters,)) if self.use_bias else None
        self._channels = int(channels)

    def _add_kernels(self, channels: int) -> None:
        raise NotImplementedError

    def _add_kernel(self, name: str, shape: Shape, settings: str = "kernel") -> Variable:
        order = windows.kernel_order(self.rank, self.data_format)
        if settings == "depthwise":  # Its last two axes become torch's first.
            order = (self.rank, self.rank + 1, *range(self.rank))
        return self.add_weight(shape, name=name, memory_order=order, **self.settings_of_weight(settings))

    @property
    def _window(self) -> tuple[tuple[int, ...], str, str, tuple[int, ...]]:
        return self.strides, self.padding, self.data_format, self.dilation_rate

    @property
    def _spans(self) -> list[int]:
        return windows.dilated(self.kernel_size, self.dilation_rate)

    def output_size(self, index: int, size: int) -> int:
        return windows.window_count(size, self._spans[index], self.strides[index], self.padding)

    def output_channels(self, input_shape: Shape) -> int | None:
        return self.filters

    def advice_for_small_inputs(self) -> str:
        return (
            f"The kernel spans {tuple(self._spans)}. Use larger inputs, a smaller kernel, fewer layers that "
            "shrink the input before this one, or padding='same'."
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = self._resized(input_shape)
        if self._channels is not None:
            self.require_size(input_shape, self.channel_axis, self._channels)
        return activated_shape(self.activation, shape)


class _Conv(_Convolution):
    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        groups: int = 1,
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
        super().__init__(**arguments.passed_on(locals(), "filters", "groups"))
        self.filters = arguments.integer("filters", filters)
        self.groups = arguments.integer("groups", groups)
        if self.filters % self.groups:
            raise ValueError(f"`filters` must be a multiple of `groups` ({groups}), but got {filters}.")

    def _add_kernels(self, channels: int) -> None:
        if channels % self.groups:
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) needs a number of channels that is a multiple "
                f"of `groups` ({self.groups}), but got {channels}."
            )
        self.kernel = self._add_kernel("kernel", (*self.kernel_size, channels // self.groups, self.filters))

    def convolution_op(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve with this layer's settings. A subclass may call it with another kernel, or override it."""
        return windows.convolve(self.checked(inputs), kernel, bias, *self._window, self.groups)

    def call(self, inputs: Tensor) -> Tensor:
        if type(self).convolution_op is _Conv.convolution_op:
            return self.activation(self.convolution_op(inputs, self.kernel, self.bias))
        outputs = self.convolution_op(inputs, self.kernel)  # An override knows nothing of the bias.
        if self.bias is not None:
            outputs = (outputs.movedim(self.channel_axis, -1) + self.bias).movedim(-1, self.channel_axis)
        return self.activation(outputs)


@register("layers", "Convolution1D")
class Conv1D(_Conv):
    """Convolution over steps. With `padding="causal"`, no output sees a later step.

    `kernel` has shape (*kernel_size, channels / groups, filters).
    """

    rank = 1


@register("layers", "Convolution2D")
class Conv2D(_Conv):
    """Convolution over images. `kernel` has shape (*kernel_size, channels / groups, filters).

    >>> import torch
    >>> Conv2D(8, 3, strides=2, padding="same")(torch.ones(2, 7, 7, 3)).shape
    torch.Size([2, 4, 4, 8])
    """

    rank = 2


@register("layers", "Convolution3D")
class Conv3D(_Conv):
    """Convolution over volumes. `kernel` has shape (*kernel_size, channels / groups, filters)."""

    rank = 3


class _ConvTranspose(_Convolution):
    _may_be_causal = False

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        output_padding: Sizes | None = None,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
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
        super().__init__(**arguments.passed_on(locals(), "filters", "output_padding"))
        self.filters = arguments.integer("filters", filters)
        self.output_padding = windows.checked_output_padding(output_padding, self.strides)

    def _add_kernels(self, channels: int) -> None:
        self.kernel = self._add_kernel("kernel", (*self.kernel_size, self.filters, channels))

    def output_size(self, index: int, size: int) -> int:
        extra = None if self.output_padding is None else self.output_padding[index]
        return windows.transposed_size(size, self._spans[index], self.strides[index], self.padding, extra)

    def advice_for_small_inputs(self) -> str:
        return "Use larger inputs, or leave `output_padding` out."

    def call(self, inputs: Tensor) -> Tensor:
        x = self.checked(inputs)
        return self.activation(
            windows.convolve_transposed(x, self.kernel, self.bias, *self._window, self.output_padding)
        )


@register("layers", "Convolution1DTranspose")
class Conv1DTranspose(_ConvTranspose):
    """The transpose of Conv1D. `kernel` has shape (*kernel_size, filters, channels)."""

    rank = 1


@register("layers", "Convolution2DTranspose")
class Conv2DTranspose(_ConvTranspose):
    """The transpose of Conv2D. `kernel` has shape (*kernel_size, filters, channels).

    With `padding="same"` and no `output_padding`, each size is multiplied by its stride.
    """

    rank = 2


@register("layers", "Convolution3DTranspose")
class Conv3DTranspose(_ConvTranspose):
    """The transpose of Conv3D. `kernel` has shape (*kernel_size, filters, channels)."""

    rank = 3


class _DepthwiseConv(_Convolution):
    _weight_names = ("depthwise", "bias")

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        depth_multiplier: int = 1,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Identifier = None,
        use_bias: bool = True,
        depthwise_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        depthwise_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        depthwise_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed_on(locals(), "depth_multiplier"))
        self.depth_multiplier = arguments.integer("depth_multiplier", depth_multiplier)

    def _add_kernels(self, channels: int) -> None:
        shape = (*self.kernel_size, channels, self.depth_multiplier)
        self.kernel = self._add_kernel("kernel", shape, "depthwise")

    def output_channels(self, input_shape: Shape) -> int | None:
        channels = input_shape[self.channel_axis] or self._channels
        return None if channels is None else channels * self.depth_multiplier

    def call(self, inputs: Tensor) -> Tensor:
        x = self.checked(inputs)
        return self.activation(windows.convolve_channels(x, self.kernel, self.bias, *self._window))


@register("layers")
class DepthwiseConv1D(_DepthwiseConv):
    """Conv1D of each channel by itself. `kernel` has shape (*kernel_size, channels, depth_multiplier)."""

    rank = 1


@register("layers")
class DepthwiseConv2D(_DepthwiseConv):
    """Conv2D of each channel by itself. `kernel` has shape (*kernel_size, channels, depth_multiplier)."""

    rank = 2


class _SeparableConv(_Convolution):
    _weight_names = ("depthwise", "pointwise", "bias")

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        depth_multiplier: int = 1,
        activation: Identifier = None,
        use_bias: bool = True,
        depthwise_initializer: Identifier = "glorot_uniform",
        pointwise_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        depthwise_regularizer: Identifier = None,
        pointwise_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        depthwise_constraint: Identifier = None,
        pointwise_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed_on(locals(), "filters", "depth_multiplier"))
        self.filters = arguments.integer("filters", filters)
        self.depth_multiplier = arguments.integer("depth_multiplier", depth_multiplier)

    def _add_kernels(self, channels: int) -> None:
        depthwise = (*self.kernel_size, channels, self.depth_multiplier)
        pointwise = (*[1] * self.rank, channels * self.depth_multiplier, self.filters)
        self.depthwise_kernel = self._add_kernel("depthwise_kernel", depthwise, "depthwise")
        self.pointwise_kernel = self._add_kernel("pointwise_kernel", pointwise, "pointwise")

    def call(self, inputs: Tensor) -> Tensor:
        x = windows.convolve_channels(self.checked(inputs), self.depthwise_kernel, None, *self._window)
        ones = (1,) * self.rank
        return self.activation(
            windows.convolve(x, self.pointwise_kernel, self.bias, ones, "valid", self.data_format, ones)
        )


@register("layers", "SeparableConvolution1D")
class SeparableConv1D(_SeparableConv):
    """DepthwiseConv1D with `depthwise_kernel`, then a mix of the channels with `pointwise_kernel`."""

    rank = 1


@register("layers", "SeparableConvolution2D")
class SeparableConv2D(_SeparableConv):
    """DepthwiseConv2D with `depthwise_kernel`, then a mix of the channels with `pointwise_kernel`."""

    rank = 2

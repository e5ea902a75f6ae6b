"""LSTMs whose products are convolutions, for sequences of signals, images or volumes."""

from typing import Any, ClassVar

from torch import Tensor

from kerasish import config, ops
from kerasish.core import arguments
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape
from kerasish.layers.recurrent.cells import LSTMCell
from kerasish.layers.recurrent.rnn import RNN
from kerasish.layers.recurrent.standard import around_cell, showing_cell_settings
from kerasish.ops.windows import Sizes, dilated, window_count


class ConvLSTMCell(LSTMCell):
    """`strides`, `padding` and `dilation_rate` apply to the inputs. The state keeps its size."""

    not_in_config = (*LSTMCell.not_in_config, "units")

    def __init__(
        self,
        rank: int,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        **kwargs: Any,
    ) -> None:
        self.filters = arguments.integer("filters", filters)
        super().__init__(filters, **kwargs)
        self.rank = rank
        self.kernel_size = arguments.integers("kernel_size", kernel_size, rank)
        self.strides = arguments.integers("strides", strides, rank)
        self.padding = arguments.one_of("padding", str(padding).lower(), ("valid", "same"))
        self.data_format = config.resolve_data_format(data_format)
        self.dilation_rate = arguments.integers("dilation_rate", dilation_rate, rank)
        self.channel_axis = -1 if self.data_format == "channels_last" else -1 - rank

    def build(self, input_shape: Shape) -> None:
        sizes: list[Any] = list(input_shape[1:])
        channels = sizes.pop(self.channel_axis)
        spans = dilated(self.kernel_size, self.dilation_rate)
        shape = [window_count(*axis, self.padding) for axis in zip(sizes, spans, self.strides, strict=True)]
        if min(shape) < 1:
            raise ValueError(
                f"A window that spans {tuple(spans)} does not fit in frames of size {tuple(sizes)}. "
                'Use a smaller `kernel_size`, or `padding="same"`.'
            )
        self._frame = (*shape, self.units) if self.channel_axis == -1 else (self.units, *shape)
        self._add_weights(self.kernel_size, channels)

    def _state_shape(self) -> tuple[int, ...]:
        return self._frame

    def _mask_count(self) -> int:
        return self.gates

    def _dropped(self, x: Tensor, masks: Tensor | None) -> Tensor:
        """A masked copy of the channels for each gate, which the convolution then takes as its groups."""
        axis = self.channel_axis
        return x if masks is None else (x.unsqueeze(axis - 1) * masks).flatten(axis - 1, axis)

    def project(self, inputs: Tensor, masks: Tensor | None) -> Tensor:
        leading = inputs.shape[: -1 - self.rank]
        frames = self._dropped(inputs, masks).flatten(0, len(leading) - 1)
        shares = ops.conv(
            frames, self.kernel, self.strides, self.padding, self.data_format, self.dilation_rate
        )
        if self.bias is not None:
            shares = shares + self.bias.view(-1, *[1] * (-1 - self.channel_axis))
        return shares.unflatten(0, leading)

    def _add_recurrent_share(self, projected: Tensor, h: Tensor, masks: Tensor | None) -> Tensor:
        return projected + ops.conv(
            self._dropped(h, masks), self.recurrent_kernel, 1, "same", self.data_format
        )

    def has_kernel(self) -> bool:
        return False


@showing_cell_settings
class ConvLSTM(RNN):
    """An `RNN` over a `ConvLSTMCell` with `rank` spatial axes."""

    rank: ClassVar[int]

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Identifier = "tanh",
        recurrent_activation: Identifier = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        recurrent_initializer: Identifier = "orthogonal",
        bias_initializer: Identifier = "zeros",
        unit_forget_bias: bool = True,
        kernel_regularizer: Identifier = None,
        recurrent_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**around_cell(ConvLSTMCell, locals(), rank=self.rank))


@register("layers")
class ConvLSTM1D(ConvLSTM):
    """An LSTM with convolutions for products, over (batch, steps, length, channels)."""

    rank = 1


@register("layers")
class ConvLSTM2D(ConvLSTM):
    """An LSTM with convolutions for products, over (batch, steps, rows, columns, channels)."""

    rank = 2


@register("layers")
class ConvLSTM3D(ConvLSTM):
    """An LSTM with convolutions for products, over (batch, steps, depth, rows, columns, channels)."""

    rank = 3

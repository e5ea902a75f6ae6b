"""SimpleRNN, LSTM and GRU: layers that make their own cell."""

import inspect
from typing import Any, TypeVar

from kerasish.core import arguments
from kerasish.core.names import snake_case
from kerasish.core.registry import Identifier, register
from kerasish.layers.recurrent.cells import Cell, GRUCell, LSTMCell, SimpleRNNCell
from kerasish.layers.recurrent.rnn import RNN

Kind = TypeVar("Kind", bound=type[RNN])

_NOT_FOR_THE_CELL = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "unroll",
    "activity_regularizer",
    "use_cudnn",
)


def around_cell(kind: type[Cell], scope: dict[str, Any], **extra: Any) -> dict[str, Any]:
    """Turn a layer's constructor arguments, given its `locals()`, into those of `RNN`."""
    settings = arguments.passed_on(scope | {"kwargs": extra}, *_NOT_FOR_THE_CELL)
    cell = kind(**settings, dtype=scope["kwargs"].get("dtype"), name=snake_case(kind.__name__))
    options = {name: scope[name] for name in _NOT_FOR_THE_CELL if name in scope and name != "use_cudnn"}
    return {"cell": cell} | options | scope["kwargs"]


def showing_cell_settings(kind: Kind) -> Kind:
    """Let a layer's attributes read and write the settings that it gave to its cell."""

    def shown(name: str) -> property:
        return property(
            lambda self: getattr(self.cell, name), lambda self, value: setattr(self.cell, name, value)
        )

    for name in inspect.getfullargspec(kind.__init__).args[1:]:
        if name not in _NOT_FOR_THE_CELL:
            setattr(kind, name, shown(name))
    kind.not_in_config = (*RNN.not_in_config, "cell")
    return kind


def _checked_use_cudnn(use_cudnn: bool | str, cell: Cell) -> bool | str:
    if use_cudnn is True and (cell.recurrent_dropout or not cell.has_kernel()):
        raise ValueError(
            "`use_cudnn=True` demands the fused kernel, which needs the default `activation`, "
            '`recurrent_activation` and `reset_after`, and no `recurrent_dropout`. Use `use_cudnn="auto"`.'
        )
    return arguments.one_of("use_cudnn", use_cudnn, ("auto", True, False))


@register("layers")
@showing_cell_settings
class SimpleRNN(RNN):
    """An `RNN` over a `SimpleRNNCell`. It takes the arguments of both."""

    def __init__(
        self,
        units: int,
        activation: Identifier = "tanh",
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        recurrent_initializer: Identifier = "orthogonal",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        recurrent_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**around_cell(SimpleRNNCell, locals()))


@register("layers")
@showing_cell_settings
class LSTM(RNN):
    """An `RNN` over an `LSTMCell`. It takes the arguments of both.

    On any device, `use_cudnn=False` turns torch's fused kernel off, and True refuses settings that it lacks.

    >>> import torch
    >>> outputs, h, c = LSTM(4, return_sequences=True, return_state=True)(torch.ones(2, 5, 3))
    >>> outputs.shape, c.shape
    (torch.Size([2, 5, 4]), torch.Size([2, 4]))
    """

    def __init__(
        self,
        units: int,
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
        unroll: bool = False,
        use_cudnn: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**around_cell(LSTMCell, locals()))
        self.use_cudnn = _checked_use_cudnn(use_cudnn, self.cell)


@register("layers")
@showing_cell_settings
class GRU(RNN):
    """An `RNN` over a `GRUCell`. It takes the arguments of both, and `use_cudnn` as `LSTM` does."""

    def __init__(
        self,
        units: int,
        activation: Identifier = "tanh",
        recurrent_activation: Identifier = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        recurrent_initializer: Identifier = "orthogonal",
        bias_initializer: Identifier = "zeros",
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
        unroll: bool = False,
        reset_after: bool = True,
        use_cudnn: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**around_cell(GRUCell, locals()))
        self.use_cudnn = _checked_use_cudnn(use_cudnn, self.cell)

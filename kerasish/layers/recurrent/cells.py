"""One step of each built-in recurrent network, and the kernel of torch's that equals many such steps."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from kerasish import activations, random
from kerasish.core import arguments, tree
from kerasish.core.registry import Identifier, register
from kerasish.core.tensors import Shape, to_tensor
from kerasish.core.tree import Tree
from kerasish.layers.base.layer import Layer

# From one step's input and the states to the output and the new states.
Step: TypeAlias = Callable[[Tensor, list[Tree]], tuple[Tensor, list[Tree]]]
DropoutMasks: TypeAlias = tuple[Tensor | None, Tensor | None]

# Added to a gate's input, this makes its sigmoid exactly 1 in every float type.
_SATURATING = 3e4


class Cell(Layer):
    """A cell in two parts: `project` takes all steps' inputs at once, and `recurrence` goes step by step."""

    casts_integers = True
    gates: ClassVar[int] = 1
    state_count: ClassVar[int] = 1
    channel_axis = -1
    bias_initializer: Callable[..., Tensor]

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
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = arguments.integer("units", units)
        self.activation = activations.get(activation)
        self.use_bias = use_bias
        self.configure_weight("kernel", kernel_initializer, kernel_regularizer, kernel_constraint)
        self.configure_weight("recurrent", recurrent_initializer, recurrent_regularizer, recurrent_constraint)
        self.configure_weight("bias", bias_initializer, bias_regularizer, bias_constraint)
        self.dropout = arguments.number("dropout", dropout, 0, 1, "[)")
        self.recurrent_dropout = arguments.number("recurrent_dropout", recurrent_dropout, 0, 1, "[)")
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)
        self.state_size: Any = self.units if self.state_count == 1 else [self.units] * self.state_count
        self.output_size = self.units
        # A list while an RNN calls the cell step by step: the first step's masks serve the later ones.
        self.held_masks: list[DropoutMasks] | None = None

    def build(self, input_shape: Shape) -> None:
        self.require_rank(input_shape, 2)
        self._add_weights((), input_shape[-1])

    def _add_weights(self, window: tuple[int, ...], features: int | None) -> None:
        width = self.gates * self.units
        self.kernel = self.add_configured_weight("kernel", (*window, features, width))
        self.recurrent_kernel = self.add_weight(
            (*window, self.units, width), name="recurrent_kernel", **self.settings_of_weight("recurrent")
        )
        self.bias = self._add_bias(width) if self.use_bias else None

    def _add_bias(self, width: int) -> Tensor:
        return self.add_configured_weight("bias", (width,))

    def _state_shape(self) -> tuple[int, ...]:
        return (self.units,)

    def get_initial_state(self, batch_size: int) -> list[Tensor]:
        """Return zeros for each state."""
        shape = (batch_size, *self._state_shape())
        return [
            torch.zeros(shape, dtype=self.torch_dtype, device=self.device) for _ in range(self.state_count)
        ]

    def call(self, inputs: Tensor, states: Tree, training: bool = False) -> tuple[Tensor, Tree]:
        flat, expected = tree.flatten(states), [(inputs.shape[0], *self._state_shape())] * self.state_count
        if (shapes := [tuple(state.shape) for state in flat]) != expected:
            raise ValueError(f"Cell '{self.name}' expects states of shapes {expected}, but got {shapes}.")
        masks = self.held_masks[0] if self.held_masks else self.dropout_masks(inputs, flat[0], training)
        if self.held_masks is not None:
            self.held_masks = [masks]
        output, flat = self.recurrence(masks[1])(self.project(inputs, masks[0]), flat)
        return output, flat if isinstance(states, (list, tuple)) else flat[0]

    def dropout_masks(self, inputs: Tensor, state: Tensor, training: bool) -> DropoutMasks:
        """Internal. Draw the masks for one step's input and state. Before the channels is an axis for the gates."""

        def draw(like: Tensor, rate: float) -> Tensor | None:
            if not training or rate == 0:
                return None
            shape = list(like.shape)
            shape.insert(self.channel_axis, self._mask_count())
            return random.dropout(like.new_ones(shape), rate, seed=self.seed_generator)

        return draw(inputs, self.dropout), draw(state, self.recurrent_dropout)

    def _mask_count(self) -> int:
        """As in Keras, recurrent dropout gives each gate masks of its own."""
        return self.gates if self.recurrent_dropout else 1

    def project(self, inputs: Tensor, masks: Tensor | None) -> Tensor:
        """Internal. Return the inputs' share of every gate, for one step or for a stack of them."""
        return _affine(inputs, self.kernel, self.bias, masks)

    def recurrence(self, masks: Tensor | None) -> Step:
        """Internal. Return the function that makes one step from what `project` gave."""
        raise NotImplementedError

    def has_kernel(self) -> bool:
        """Internal. Whether `run_kernel` gives this cell's result, as long as no state is dropped."""
        return False

    def run_kernel(
        self, steps: Tensor, states: list[Tensor], is_real: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Internal. Return every step's output, and the last value of each state that is not also the output.

        Those states stand still at the steps where `is_real` is False.
        """
        raise NotImplementedError


def _affine(x: Tensor, kernel: Tensor, start: Tensor | None, masks: Tensor | None) -> Tensor:
    """start + (x * mask) @ kernel, with one mask for all gates or one for each."""
    if masks is not None and masks.shape[-2] > 1:
        blocks = kernel.unflatten(-1, (masks.shape[-2], -1))
        product = torch.einsum("...gi,igo->...go", x.unsqueeze(-2) * masks, blocks)
        return (product if start is None else start.unflatten(-1, blocks.shape[1:]) + product).flatten(-2)
    if masks is not None:
        x = x * masks.squeeze(-2)
    if start is not None and x.ndim == 2:
        return torch.addmm(start, x, kernel)
    return torch.nn.functional.linear(x, kernel.T, start)


def _kernel_arguments(kernel: Tensor, recurrent_kernel: Tensor, *biases: Tensor | None) -> tuple[Any, ...]:
    """What torch's kernels take after the states: one time-major layer, with both of its biases."""
    zeros = kernel.new_zeros(kernel.shape[1])
    weights = [kernel.T, recurrent_kernel.T, *(zeros if bias is None else bias for bias in biases)]
    # cuDNN wants the weights side by side in memory, and warns if it has to put them there itself.
    pieces = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
    weights = [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]
    return weights, True, 1, 0.0, torch.is_grad_enabled(), False, False


@register("layers")
class SimpleRNNCell(Cell):
    """h = activation(x @ kernel + h @ recurrent_kernel + bias)."""

    def recurrence(self, masks: Tensor | None) -> Step:
        kernel, activation = self.recurrent_kernel, self.activation

        def step(projected: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            h = activation(_affine(states[0], kernel, projected, masks))
            return h, [h]

        return step

    def has_kernel(self) -> bool:
        return self.activation is activations.tanh

    def run_kernel(
        self, steps: Tensor, states: list[Tensor], is_real: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        rest = _kernel_arguments(self.kernel, self.recurrent_kernel, self.bias, None)
        return torch.rnn_tanh(steps, states[0][None], *rest)[0], []


@register("layers")
class LSTMCell(Cell):
    """Long short-term memory. With i, f, g, o the quarters of x @ kernel + h @ recurrent_kernel + bias:

    c = σ(f) * c + σ(i) * activation(g) and h = σ(o) * activation(c), where σ is `recurrent_activation`.
    The states are [h, c]. `unit_forget_bias` starts the bias of f at 1.
    """

    gates = 4
    state_count = 2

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
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed_on(locals(), "recurrent_activation", "unit_forget_bias"))
        self.recurrent_activation = activations.get(recurrent_activation)
        self.unit_forget_bias = unit_forget_bias

    def _add_bias(self, width: int) -> Tensor:
        values = to_tensor(self.bias_initializer((width,), dtype=self.dtype)).clone()
        if self.unit_forget_bias:
            values[self.units : 2 * self.units] = 1
        return self.add_configured_weight("bias", (width,), initializer=values)

    def _add_recurrent_share(self, projected: Tensor, h: Tensor, masks: Tensor | None) -> Tensor:
        return _affine(h, self.recurrent_kernel, projected, masks)

    def recurrence(self, masks: Tensor | None) -> Step:
        activation, gate = self.activation, self.recurrent_activation

        def step(projected: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            h, c = states
            i, f, g, o = self._add_recurrent_share(projected, h, masks).chunk(4, self.channel_axis)
            c = gate(f) * c + gate(i) * activation(g)
            h = gate(o) * activation(c)
            return h, [h, c]

        return step

    def has_kernel(self) -> bool:
        return self.activation is activations.tanh and self.recurrent_activation is activations.sigmoid

    def run_kernel(
        self, steps: Tensor, states: list[Tensor], is_real: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        kernel: Tensor = self.kernel
        if is_real is not None:
            # One more feature, 1 on padding, shuts the input gate and opens the forget gate, which holds c.
            ones = kernel.new_ones(1, self.units)
            kernel = torch.cat([kernel, torch.cat([-ones, ones, 0 * ones, 0 * ones], 1) * _SATURATING])
            steps = torch.cat([steps, (~is_real)[..., None].to(steps.dtype)], -1)
        rest = _kernel_arguments(kernel, self.recurrent_kernel, self.bias, None)
        outputs, _, c = torch.lstm(steps, [state[None] for state in states], *rest)
        return outputs, [c[0]]


@register("layers")
class GRUCell(Cell):
    """Gated recurrent unit. With W, U and b the thirds of `kernel`, `recurrent_kernel` and `bias`:

    z = σ(x Wz + h Uz + bz), r = σ(x Wr + h Ur + br), n = activation(x Wn + bn + r * (h Un)), and
    h = z * h + (1 - z) * n, where σ is `recurrent_activation`. A second row of `bias` joins each h U.
    With `reset_after=False` there is no second row, and n has (r * h) Un.
    """

    gates = 3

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
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        reset_after: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed_on(locals(), "recurrent_activation", "reset_after"))
        self.recurrent_activation = activations.get(recurrent_activation)
        self.reset_after = reset_after

    def _add_bias(self, width: int) -> Tensor:
        return self.add_configured_weight("bias", (2, width) if self.reset_after else (width,))

    def _bias_row(self, row: int) -> Tensor | None:
        return self.bias[row] if self.bias is not None and self.reset_after else self.bias

    def project(self, inputs: Tensor, masks: Tensor | None) -> Tensor:
        return _affine(inputs, self.kernel, self._bias_row(0), masks)

    def recurrence(self, masks: Tensor | None) -> Step:
        activation, gate, kernel = self.activation, self.recurrent_activation, self.recurrent_kernel
        bias, sizes = self._bias_row(1), [2 * self.units, self.units]
        gate_kernel, candidate_kernel = kernel.split_with_sizes(sizes, -1)
        gate_masks, candidate_masks = (None, None) if masks is None else masks.split([2, 1], -2)

        def gates(scores: Tensor) -> tuple[Tensor, ...]:
            # Sigmoid is elementwise, so one call serves both gates. Another function might mix them.
            is_elementwise = gate is activations.sigmoid
            return gate(scores).chunk(2, -1) if is_elementwise else tuple(map(gate, scores.chunk(2, -1)))

        def step(projected: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            (h,), (x_gates, x_candidate) = states, projected.split_with_sizes(sizes, -1)
            if self.reset_after:
                h_gates, h_candidate = _affine(h, kernel, bias, masks).split_with_sizes(sizes, -1)
                z, r = gates(x_gates + h_gates)
                n = activation(x_candidate + r * h_candidate)
            else:
                z, r = gates(_affine(h, gate_kernel, x_gates, gate_masks))
                n = activation(_affine(r * h, candidate_kernel, x_candidate, candidate_masks))
            h = n + z * (h - n)
            return h, [h]

        return step

    def has_kernel(self) -> bool:
        is_usual = self.activation is activations.tanh and self.recurrent_activation is activations.sigmoid
        return is_usual and self.reset_after

    def run_kernel(
        self, steps: Tensor, states: list[Tensor], is_real: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        def in_torch_order(weight: Tensor) -> Tensor:
            z, r, n = weight.chunk(3, -1)
            return torch.cat([r, z, n], -1)

        biases = (None, None) if self.bias is None else in_torch_order(self.bias).unbind()
        rest = _kernel_arguments(in_torch_order(self.kernel), in_torch_order(self.recurrent_kernel), *biases)
        return torch.gru(steps, states[0][None], *rest)[0], []

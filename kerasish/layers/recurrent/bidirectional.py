"""A recurrent layer in each direction."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, tree
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.layers.base.layer import Layer
from kerasish.layers.recurrent.rnn import RNN, flat_shapes

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda forward, backward: [torch.cat([forward, backward], -1)],
    "sum": lambda forward, backward: [forward + backward],
    "mul": lambda forward, backward: [forward * backward],
    "ave": lambda forward, backward: [(forward + backward) / 2],
    None: lambda forward, backward: [forward, backward],
}


@register("layers")
class Bidirectional(Layer):
    """Reads a sequence both ways, with two fresh copies of `layer`, or with one and `backward_layer`.

    `merge_mode` is "concat", "sum", "mul", "ave", or None for both outputs. States, given or returned, are
    the forward layer's and then the backward layer's. Returned sequences are zero at masked steps.
    """

    casts_integers = True

    def __init__(
        self,
        layer: RNN,
        merge_mode: str | None = "concat",
        weights: list[npt.ArrayLike] | None = None,
        backward_layer: RNN | None = None,
        **kwargs: Any,
    ) -> None:
        for given in (layer, layer if backward_layer is None else backward_layer):
            if not isinstance(given, RNN):
                raise TypeError(f"Bidirectional takes a recurrent layer such as LSTM, but got {given!r}.")
        kwargs.setdefault("dtype", layer.dtype_policy)
        super().__init__(weights=weights, **kwargs)
        state = self.kerasish_state
        state.declared_shape = state.declared_shape or layer.kerasish_state.declared_shape
        self.merge_mode = arguments.one_of("merge_mode", merge_mode, _MERGES)
        self.forward_layer = _twin(layer, "forward_")
        if backward_layer is None:
            backward_layer = _twin(layer, "backward_", go_backwards=not layer.go_backwards)
        self.backward_layer = backward_layer
        if backward_layer.go_backwards == layer.go_backwards:
            raise ValueError("`layer` and `backward_layer` read the same way. Give one `go_backwards=True`.")
        for setting in ("return_sequences", "return_state", "stateful"):
            if getattr(layer, setting) != getattr(backward_layer, setting):
                raise ValueError(f"`layer` and `backward_layer` must have the same `{setting}`.")
        self.return_sequences, self.return_state = layer.return_sequences, layer.return_state
        self.stateful = layer.stateful
        for direction in (self.forward_layer, backward_layer):
            direction.zero_output_for_mask = self.return_sequences
            if direction.dtype != self.dtype:
                direction.to(self.torch_dtype)

    @property
    def layer(self) -> RNN:
        """The forward layer."""
        return self.forward_layer

    @property
    def states(self) -> list[Tree] | None:
        """The variables that the two layers carry from batch to batch, if they are stateful."""
        return [*(self.forward_layer.states or ()), *(self.backward_layer.states or ())] or None

    def reset_state(self) -> None:
        """Put both layers back to their initial states."""
        self.forward_layer.reset_state()
        self.backward_layer.reset_state()

    def reset_states(self) -> None:
        """The same as `reset_state`."""
        self.reset_state()

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)  # Builds both layers, and checks that their outputs merge.

    def _halves(self, states: list[Tree] | None) -> list[list[Tree] | None]:
        count = self.forward_layer.state_count
        return [None, None] if states is None else [states[:count], states[count:]]

    def _as_result(self, outputs: list[Tree], states: list[Tree]) -> Tree:
        return (*outputs, *states) if states or len(outputs) > 1 else outputs[0]

    def call(
        self,
        sequences: Tensor,
        initial_state: Tree = None,
        mask: Tensor | None = None,
        training: bool = False,
    ) -> Tree:
        halves = self._halves(None if initial_state is None else tree.flatten(initial_state))
        forward = self.forward_layer(sequences, initial_state=halves[0], mask=mask)
        backward = self.backward_layer(sequences, initial_state=halves[1], mask=mask)
        states = []
        if self.return_state:
            forward, backward, states = forward[0], backward[0], [*forward[1:], *backward[1:]]
        if self.return_sequences:
            backward = backward.flip(1)
        return self._as_result(_MERGES[self.merge_mode](forward, backward), states)

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        mask = tree.flatten(self.forward_layer.compute_mask(inputs, previous_mask))[0]
        count = self.forward_layer.state_count + self.backward_layer.state_count if self.return_state else 0
        return self._as_result([mask] * (1 if self.merge_mode else 2), [None] * count)

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Tree = None) -> Tree:
        halves = self._halves(flat_shapes(initial_state_shape)) if initial_state_shape else [None, None]
        forward = self.forward_layer.compute_output_shape(sequences_shape, halves[0])
        backward = self.backward_layer.compute_output_shape(sequences_shape, halves[1])
        states = []
        if self.return_state:
            forward, backward, states = forward[0], backward[0], [*forward[1:], *backward[1:]]
        if self.merge_mode is None:
            return self._as_result([forward, backward], states)
        is_joined = self.merge_mode == "concat"
        if forward[:-1] != backward[:-1] or not (is_joined or forward == backward):
            raise ValueError(
                f"Layer '{self.name}' cannot merge outputs of shapes {forward} and {backward} by "
                f"{self.merge_mode!r}. Give both layers the same size, or use another `merge_mode`."
            )
        return self._as_result(
            [(*forward[:-1], forward[-1] + backward[-1]) if is_joined else forward], states
        )


def _twin(layer: RNN, prefix: str, **changes: Any) -> RNN:
    name = prefix + layer.name.removeprefix(prefix)
    return type(layer).from_config(layer.get_config() | changes | {"name": name})

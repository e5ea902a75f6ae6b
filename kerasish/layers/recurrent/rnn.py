"""The layer that runs a cell over sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kerasish import fusion
from kerasish.core import torch_private, tree
from kerasish.core.registry import register
from kerasish.core.tensors import Shape
from kerasish.core.tree import Tree
from kerasish.core.variable import Variable
from kerasish.layers.base import shape_inference
from kerasish.layers.base.broadcasting import where_real
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import map_shapes, shapes_of
from kerasish.layers.recurrent.cells import Cell
from kerasish.layers.recurrent.scan import Request, scan
from kerasish.layers.recurrent.stacked import (
    StackedRNNCells,
    build_cell,
    call_cell,
    initial_states,
    require_cell,
)


@register("layers")
class RNN(Layer):
    """Runs a cell over (batch, steps, ...), and returns its last output or, with `return_sequences`, all.

    A cell is a layer with a `state_size` and a `call(inputs, states)` that returns `(output, new_states)`. It
    may have a `get_initial_state(batch_size)`; otherwise states start at zero. A list of cells is stacked.

    `return_state` appends the final states to the result. `go_backwards` reads the steps from last to first,
    and returns them in that order. A `stateful` layer starts each batch where the last one ended. A masked
    step keeps the states and repeats the last output, or gives zeros with `zero_output_for_mask`. `unroll`
    cannot matter, since every loop is unrolled, except in an exported model.
    """

    casts_integers = True
    use_cudnn: bool | str = "auto"

    def __init__(
        self,
        cell: nn.Module | Sequence[nn.Module],
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        own_cell: Any = StackedRNNCells(cell) if isinstance(cell, (list, tuple)) else cell
        require_cell(own_cell)
        kwargs.setdefault("dtype", getattr(own_cell, "dtype_policy", None))
        super().__init__(**kwargs)
        self.cell: Any = own_cell
        if getattr(own_cell, "dtype", None) != self.dtype:
            own_cell.to(self.torch_dtype)
        self.return_sequences = return_sequences
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.unroll = unroll
        self.zero_output_for_mask = zero_output_for_mask
        self._state_keys: list[Tree] | None = None

    @property
    def rows_are_independent(self) -> bool:  # type: ignore[override]
        return not self.stateful

    def build(self, input_shape: Shape) -> None:
        is_builtin_cell = isinstance(self.cell, Cell)
        self.require_rank(input_shape, 3 + getattr(self.cell, "rank", 0) if is_builtin_cell else None, 2)
        batch_size, self._step_shape = input_shape[0], tuple(input_shape[2:])
        if is_builtin_cell and None in self._step_shape:
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) needs a known size on every axis after the "
                f"batch and the steps, but got shape {input_shape}."
            )
        if self.stateful and batch_size is None:
            raise ValueError(
                f"Layer '{self.name}' is stateful, so it keeps a state for each row and needs a fixed batch "
                f"size, but got shape {input_shape}. Start the model with `Input(shape, batch_size=...)`."
            )
        build_cell(self.cell, (batch_size, *self._step_shape))
        # One step on zeros shows the shapes, and builds any layers inside the cell.
        with shape_inference.leaving_no_trace(self):
            sizes = [shape_inference.LENGTHS[0][0] if size is None else size for size in self._step_shape]
            zeros = torch.zeros(2, *sizes, dtype=self.torch_dtype, device=self.device)
            output, states = call_cell(self.cell, zeros, self.get_initial_state(2))
        self._output_shape, self._state_shapes = tuple(output.shape[1:]), shapes_of(states)
        if self.stateful and batch_size is not None:
            self._add_states(self.get_initial_state(batch_size))

    def _add_states(self, states: list[Tree]) -> None:
        """Buffers follow `.to()` and are put back after a trial run. These stay out of the weights."""
        keys = [f"state_{index}" for index in range(len(tree.flatten(states)))]
        for key, state in zip(keys, tree.flatten(states), strict=True):
            variable = Variable(state.detach().contiguous().clone(), False, f"{self.name}/{key}")
            self.register_buffer(key, variable, persistent=False)
        self._state_keys = tree.pack_as(states, keys)

    def get_initial_state(self, batch_size: int) -> list[Tree]:
        """Return the states that a sequence starts from."""
        return initial_states(self.cell, batch_size, self)

    @property
    def states(self) -> list[Tree] | None:
        """The variables that a stateful layer carries from batch to batch. Setting this assigns to them."""
        if self._state_keys is None:
            return None
        return tree.map_structure(lambda key: self._buffers[key], self._state_keys)

    @states.setter
    def states(self, values: Tree) -> None:
        variables, values = tree.flatten(self._kept_states()), tree.flatten(values)
        self._require_state_shapes(shapes_of(values), len(variables[0]), "`states`")
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def _kept_states(self) -> list[Tree]:
        if (states := self.states) is None:
            raise ValueError(f"Layer '{self.name}' keeps no states: it was not built with `stateful=True`.")
        return states

    def reset_state(self) -> None:
        """Put a stateful layer back to its initial state."""
        if self.states is not None:
            self.states = self.get_initial_state(len(tree.flatten(self.states)[0]))

    def reset_states(self) -> None:
        """The same as `reset_state`."""
        self.reset_state()

    @property
    def state_count(self) -> int:
        """Internal. How many tensors of state the built layer has."""
        return len(flat_shapes(self._state_shapes))

    def _require_input_shape(self, shape: Shape) -> None:
        self.require_rank(shape, 2 + len(self._step_shape))
        for axis, size in enumerate(self._step_shape, 2):
            if size is not None:
                self.require_size(shape, axis, size)
        if shape[1] == 0:
            raise ValueError(f"Layer '{self.name}' needs at least one step, but got shape {shape}.")
        if self.stateful and shape[0] not in (None, rows := len(tree.flatten(self._kept_states())[0])):
            raise ValueError(
                f"Layer '{self.name}' is stateful and keeps states for {rows} rows, but got a batch of "
                f"{shape[0]}. Pass `batch_size={rows}`, and a number of samples that is a multiple of it."
            )

    def _require_state_shapes(self, shapes: Tree, batch_size: int | None, what: str) -> None:
        given = flat_shapes(shapes)
        expected = [(batch_size, *shape[1:]) for shape in flat_shapes(self._state_shapes)]
        if len(given) != len(expected) or not all(map(_fits, given, expected)):
            raise ValueError(f"Layer '{self.name}' expects {what} of shapes {expected}, but got {given}.")

    def call(
        self,
        sequences: Tensor,
        initial_state: Tree = None,
        mask: Tensor | None = None,
        training: bool = False,
    ) -> Tree:
        self._require_input_shape(shapes_of(sequences))
        states = self._starting_states(initial_state, sequences.shape[0])
        steps = (sequences.flip(1) if self.go_backwards else sequences).transpose(0, 1)
        if mask is not None:
            if mask.shape[:2] != sequences.shape[:2]:
                raise ValueError(
                    f"Layer '{self.name}' expects a mask of shape {tuple(sequences.shape[:2])}, which is "
                    f"(batch, steps), but got shape {tuple(mask.shape)}."
                )
            mask = self._mask_as_read(mask).T
            steps = where_real(mask, steps)  # Padding may hold anything, even NaN.
        may_fuse = bool(self.use_cudnn) and fusion.is_fused() and not torch_private.inside_func_transform()
        may_fuse = may_fuse and not torch.compiler.is_exporting()  # Tracing a kernel fixes its length.
        request = Request(self.return_sequences, self.return_state or self.stateful, may_fuse)
        output, states = scan(self.cell, steps, states, mask, request)
        if mask is not None and self.zero_output_for_mask:
            output = where_real(mask if self.return_sequences else mask[-1], output)
        if self.return_sequences:
            output = output.transpose(0, 1).contiguous()
        if self.stateful:
            for variable, state in zip(tree.flatten(self.states), tree.flatten(states), strict=True):
                variable.copy_(state.detach())
        return (output, *states) if self.return_state else output

    def _starting_states(self, given: Tree, batch_size: int) -> list[Tree]:
        if given is not None:
            self._require_state_shapes(shapes_of(given), batch_size, "an `initial_state`")
            remaining = iter(tree.flatten(given))
            return map_shapes(lambda _: next(remaining), self._state_shapes)
        if self.stateful:  # Copies, since the backward pass reads them after the variables have changed.
            return tree.map_structure(torch.clone, self.states)
        return self.get_initial_state(batch_size)

    def _mask_as_read(self, mask: Tensor) -> Tensor:
        """Return (batch, steps) in the order of reading. A step is real if any part of it is."""
        mask = mask.bool() if mask.ndim <= 2 else mask.bool().flatten(2).any(-1)
        return mask.flip(-1) if self.go_backwards else mask

    def compute_mask(self, inputs: Tree, previous_mask: Tree = None) -> Tree:
        has_mask = self.return_sequences and previous_mask is not None
        mask = self._mask_as_read(previous_mask) if has_mask else None
        return [mask, *[None] * self.state_count] if self.return_state else mask

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Tree = None) -> Tree:
        if not self.built:
            self.build(sequences_shape)
        self._require_input_shape(sequences_shape)
        batch_size = sequences_shape[0]
        if initial_state_shape is not None:
            self._require_state_shapes(initial_state_shape, batch_size, "an `initial_state`")
        output = (*sequences_shape[: 2 if self.return_sequences else 1], *self._output_shape)
        states = map_shapes(lambda shape: (batch_size, *shape[1:]), self._state_shapes)
        return (output, *states) if self.return_state else output


def flat_shapes(shapes: Tree) -> list[Shape]:
    """Return the shapes in a nest of them."""
    found: list[Shape] = []
    map_shapes(found.append, shapes)
    return found


def _fits(given: Shape, expected: Shape) -> bool:
    pairs = zip(given, expected, strict=False)
    return len(given) == len(expected) and all(a is None or b is None or a == b for a, b in pairs)

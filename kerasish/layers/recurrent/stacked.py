"""What makes a module a cell, and several cells as one."""

import collections
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kerasish.core import tree
from kerasish.core.names import snake_case
from kerasish.core.registry import register
from kerasish.core.tensors import Shape, to_tensor
from kerasish.core.tree import Tree, as_list
from kerasish.layers.base import torch_modules
from kerasish.layers.base.layer import Layer


def require_cell(cell: object) -> None:
    """Refuse anything but a module with a `state_size`."""
    if not isinstance(cell, nn.Module) or getattr(cell, "state_size", None) is None:
        raise TypeError(
            "A cell is a layer with a `state_size`, and a `call(inputs, states)` that returns "
            f"`(output, new_states)`, such as LSTMCell. Got {type(cell).__name__}."
        )


def initial_states(cell: Any, batch_size: int, owner: Layer) -> list[Tree]:
    """Return the states that a cell starts from, beside the weights of the layer that holds it."""
    if hasattr(cell, "get_initial_state"):
        states = as_list(cell.get_initial_state(batch_size=batch_size))
        return tree.map_structure(lambda state: to_tensor(state, device=owner.device), states)

    def zeros(size: int | Sequence[int]) -> Tensor:
        shape = (batch_size, *map(int, as_list(size)))
        return torch.zeros(shape, dtype=owner.torch_dtype, device=owner.device)

    return [zeros(size) for size in as_list(cell.state_size)]


def build_cell(cell: nn.Module, input_shape: Shape) -> None:
    """Make a cell's own weights for one step's input. Layers inside it are built by its first call."""
    if isinstance(cell, Layer) and not cell.built and type(cell).build is not Layer.build:
        cell.build(input_shape)


def call_cell(cell: nn.Module, inputs: Tensor, states: list[Tree]) -> tuple[Tensor, list[Tree]]:
    """Make one step, and return the new states arranged like the old ones."""
    result = cell(inputs, list(states))
    is_pair = isinstance(result, (list, tuple)) and len(result) == 2 and isinstance(result[0], Tensor)
    new, old = tree.flatten(result[1]) if is_pair else [], tree.flatten(states)
    if [getattr(state, "shape", None) for state in new] != [state.shape for state in old]:
        shapes = tree.map_structure(lambda leaf: getattr(leaf, "shape", leaf), result)
        raise ValueError(
            f"Cell {type(cell).__name__} must return `(output, new_states)`, with states of the shapes that "
            f"it was given, {[tuple(state.shape) for state in old]}, but returned {shapes}."
        )
    return result[0], tree.pack_as(states, new)


@register("layers")
class StackedRNNCells(Layer):
    """Cells that act as one: each is fed the output of the one before. It has one entry of state for each."""

    casts_integers = True

    def __init__(self, cells: Sequence[nn.Module], **kwargs: Any) -> None:
        cells = list(cells)
        if not cells:
            raise ValueError("StackedRNNCells needs at least one cell.")
        for cell in cells:
            require_cell(cell)
        kwargs.setdefault("dtype", getattr(cells[0], "dtype_policy", None))
        super().__init__(**kwargs)
        self._length = len(cells)
        for position, cell in enumerate(cells):
            setattr(self, str(position), cell)

    @property
    def cells(self) -> list[Any]:
        """The cells, from the first to the last."""
        return [self._modules[str(position)] for position in range(self._length)]

    @property
    def state_size(self) -> list[Tree]:
        return [cell.state_size for cell in self.cells]

    @property
    def output_size(self) -> Any:
        return getattr(self.cells[-1], "output_size", None) or as_list(self.state_size[-1])[0]

    def file_groups(self) -> dict[str, list[Tensor]]:
        """Internal. Return the weights by their paths in Keras's files, where a list's items are named by class."""
        groups: dict[str, list[Tensor]] = {}
        uses: collections.Counter[str] = collections.Counter()
        for cell in self.cells:
            stem = snake_case(type(cell).__name__)
            name = f"cells/{stem}_{uses[stem]}" if uses[stem] else f"cells/{stem}"
            uses[stem] += 1
            for path, module in cell.named_modules(prefix=name):
                groups[path.replace(".", "/")] = list(torch_modules.own_weights(module))
        return groups

    def get_initial_state(self, batch_size: int) -> list[Tree]:
        """Return each cell's initial state: a tensor, or a list where its `state_size` is one."""
        entries = [(cell, initial_states(cell, batch_size, self)) for cell in self.cells]
        return [s[0] if isinstance(cell.state_size, numbers.Integral) else s for cell, s in entries]

    def build(self, input_shape: Shape) -> None:
        for cell in self.cells:
            build_cell(cell, input_shape)
            size = getattr(cell, "output_size", None) or as_list(cell.state_size)[0]
            input_shape = (input_shape[0], *as_list(size))

    def call(self, inputs: Tensor, states: Sequence[Tree]) -> tuple[Tensor, list[Tree]]:
        if len(states) != self._length:
            raise ValueError(
                f"Layer '{self.name}' has {self._length} cells, but got states for {len(states)}."
            )
        new_states = []
        for cell, entry in zip(self.cells, states, strict=True):
            inputs, new = call_cell(cell, inputs, as_list(entry))
            new_states += new
        return inputs, tree.pack_as(list(states), tree.flatten(new_states))

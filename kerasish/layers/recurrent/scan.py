"""Run a cell along a sequence, by the fastest way that gives its result. Time is the first axis here."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kerasish.core import torch_private, tree
from kerasish.core.registry import is_builtin
from kerasish.core.tensors import torch_dtype
from kerasish.core.tree import Tree, as_list
from kerasish.layers.base.broadcasting import where_real
from kerasish.layers.base.layer import Layer
from kerasish.layers.recurrent.cells import Cell, Step
from kerasish.layers.recurrent.stacked import StackedRNNCells, call_cell

# An exported model has this many steps written out, and a loop for more.
_FEW_STEPS = 8


class Request(NamedTuple):
    """What a scan must deliver, and whether it may use a fused kernel."""

    all_outputs: bool
    states: bool
    may_fuse: bool


def scan(
    cell: nn.Module, steps: Tensor, states: list[Tree], mask: Tensor | None, request: Request
) -> tuple[Tensor, list[Tree]]:
    """Return all outputs or the last one, and the final states, which hold only if they were requested.

    Where `mask` is False, a step keeps the states and repeats the last output, which starts as zeros.
    """
    if isinstance(cell, StackedRNNCells) and _needs_no_call(cell):
        return _scan_each(cell.cells, steps, states, mask, request)
    if not (isinstance(cell, Cell) and _needs_no_call(cell)):
        with _holding_dropout_masks(cell), _with_traced_placements(cell):
            return _loop(functools.partial(call_cell, cell), steps, states, mask, request)
    dtype = torch_dtype(cell.compute_dtype)
    steps, states = steps.to(dtype), [state.to(dtype) for state in states]
    input_masks, state_masks = cell.dropout_masks(steps[0], states[0], cell.training)
    if request.may_fuse and state_masks is None and cell.has_kernel():
        steps = steps if input_masks is None else steps * input_masks.squeeze(-2)
        return _fused(cell, steps, states, mask, request)
    return _loop(cell.recurrence(state_masks), cell.project(steps, input_masks), states, mask, request)


def _needs_no_call(cell: nn.Module) -> bool:
    """Whether nobody could tell that the cell's parts were used in place of a call at each step."""
    return is_builtin(cell) and cell.activity_regularizer is None and not torch_private.has_call_hooks(cell)


def _scan_each(
    cells: list[Any], steps: Tensor, states: list[Tree], mask: Tensor | None, request: Request
) -> tuple[Tensor, list[Tree]]:
    """No cell of a stack depends on those above it, so each can take the whole sequence in its turn."""
    finals = []
    for position, (cell, entry) in enumerate(zip(cells, states, strict=True)):
        all_outputs = request.all_outputs or position < len(cells) - 1
        own_request = Request(all_outputs, request.states, request.may_fuse)
        steps, final = scan(cell, steps, as_list(entry), mask, own_request)
        finals += final
    return steps, tree.pack_as(states, tree.flatten(finals))


@contextlib.contextmanager
def _holding_dropout_masks(cell: nn.Module) -> Iterator[None]:
    """Make each built-in cell inside this one drop the same units at every step."""
    members = [member for member in cell.modules() if isinstance(member, Cell) and member.training]
    for member in members:
        member.held_masks = []
    try:
        yield
    finally:
        for member in members:
            member.held_masks = None


@contextlib.contextmanager
def _with_traced_placements(cell: nn.Module) -> Iterator[None]:
    """In torch 2.14 an exported loop may read no real tensor, not even the empty one that places a layer."""
    members = cell.modules() if torch.compiler.is_exporting() else ()
    real = [
        (member.kerasish_state, member.kerasish_state.placement)
        for member in members
        if isinstance(member, Layer)
    ]
    for state, placement in real:
        state.placement = torch.empty(0, dtype=placement.dtype, device=placement.device)
    try:
        yield
    finally:
        for state, placement in real:
            state.placement = placement


def _loop(
    step: Step, steps: Tensor, states: list[Tree], mask: Tensor | None, request: Request
) -> tuple[Tensor, list[Tree]]:
    if torch.compiler.is_exporting() and (
        isinstance(steps.shape[0], torch.SymInt) or len(steps) > _FEW_STEPS
    ):
        return _loop_of_any_length(step, steps, states, mask, request)
    outputs: list[Tensor] = []
    for time, inputs in enumerate(steps.unbind()):
        output, new_states = step(inputs, states)
        if mask is not None:
            output = where_real(mask[time], output, outputs[-1] if outputs else 0)
            new_states = tree.map_structure(functools.partial(where_real, mask[time]), new_states, states)
        states = new_states
        outputs.append(output)
    return torch.stack(outputs) if request.all_outputs else outputs[-1], states


def _loop_of_any_length(
    step: Step, steps: Tensor, states: list[Tree], mask: Tensor | None, request: Request
) -> tuple[Tensor, list[Tree]]:
    """The loop as one operation, for an exported model."""

    def advance(carried: list[Tensor], given: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        output, new_states = step(given[0], tree.pack_as(states, carried[1:]))
        results = [output, *tree.flatten(new_states)]
        if mask is not None:
            results = [where_real(given[1], new, old) for new, old in zip(results, carried, strict=True)]
        return [_own_copy(result) for result in results], _own_copy(results[0])

    first = step(steps[0], states)[0]
    start = [first.new_zeros(first.shape), *tree.flatten(states)]
    (last, *finals), outputs = torch_private.scan(
        advance, [_own_copy(part) for part in start], [steps] if mask is None else [steps, mask]
    )
    return outputs if request.all_outputs else last, tree.pack_as(states, finals)


def _own_copy(tensor: Tensor) -> Tensor:
    """torch's scan wants tensors that share no memory, in the same layout at every step."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _fused(
    cell: Cell, steps: Tensor, states: list[Tensor], mask: Tensor | None, request: Request
) -> tuple[Tensor, list[Tensor]]:
    if mask is None:
        outputs, others = cell.run_kernel(steps, states, None)
        return outputs if request.all_outputs else outputs[-1], [outputs[-1], *others]
    # The kernel knows no masks. So each row's real steps move to the front, where padding cannot reach them,
    # and afterwards each step looks up the output of the last real one.
    is_real, order = mask.sort(dim=0, descending=True, stable=True)
    outputs, others = cell.run_kernel(_at(steps, order), states, is_real if request.states else None)
    counts = mask.cumsum(0) if request.all_outputs else mask.sum(0, keepdim=True)
    outputs = where_real(counts > 0, _at(outputs, (counts - 1).clamp(min=0)))
    if request.states:
        states = [where_real(counts[-1] > 0, outputs[-1], states[0]), *others]
    return outputs if request.all_outputs else outputs[-1], states


def _at(steps: Tensor, times: Tensor) -> Tensor:
    """result[t, row] = steps[times[t, row], row]. Whole rows are copied, which is quicker than `gather`."""
    positions = times * steps.shape[1] + torch.arange(steps.shape[1], device=steps.device)
    return steps.flatten(0, 1).index_select(0, positions.flatten()).unflatten(0, times.shape)

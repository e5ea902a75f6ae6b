"""A model's outputs in eval mode, by whichever way suits the amount of data: the choice depends on shapes alone."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kerasish import compiler
from kerasish.core import threads, tree
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block
from kerasish.layers.base.shape_inference import leaving_no_trace
from kerasish.layers.base.torch_modules import all_modules
from kerasish.layers.base.tracking import states_in
from kerasish.training.checks import on_device
from kerasish.training.jit.assumptions import Assumptions
from kerasish.training.jit.cache import ReplayedForward, kind_of
from kerasish.training.user_code import overrides, own_copy

if TYPE_CHECKING:
    from kerasish.models.model import Model

# The size that a batch's largest tensor is brought up to: enough to hide Python's share, and within the cache.
_BYTES_OF_A_BATCH = {"cpu": 2**23, "cuda": 2**27}
_MOST_ROWS = 2**12
_FEW_STEPS = 8
# In multiplications: what generating code has to save, and what Python's share of an eager kernel call costs.
_WORK_TO_GENERATE_CODE = 2e9
_WORK_OF_A_CALL = 2.5e5
_MOST_COSTS_KEPT = 64


class _Cost(NamedTuple):
    """Of one batch."""

    work: int
    calls: int
    largest_tensor: int


class Forward:
    """Runs the model on the blocks of one source, whose batch size it raises if `may_widen` and that is harmless."""

    def __init__(self, model: Model, source: BatchSource, method: str, may_widen: bool) -> None:
        self._model, self._jit = model, model.kerasish_trainer.jit
        self._replayed_kind: Hashable = None
        self.group_size = 1
        if overrides(self._model, method) or not (source.at_hand and source.batch_size and source.rows):
            return
        if (steps := source.steps or 0) > _FEW_STEPS:
            with threads.turn(self._model):
                self._choose(source, source.rows, source.batch_size, steps, may_widen)

    def _choose(self, source: BatchSource, rows: int, size: int, steps: int, may_widen: bool) -> None:
        jit, model = self._jit, self._model
        build_on(model, source)
        assumptions = jit.assumptions()
        is_known = not assumptions.has_hooks and assumptions.is_pure
        if not is_known or (cost := self._cost(assumptions, source)) is None:
            return
        is_recordable = jit.may_generate_code() and jit.recordable_assumptions() is not None
        generates = is_recordable and cost.work * steps >= _WORK_TO_GENERATE_CODE
        if may_widen and not assumptions.has_user_code and _rows_are_independent(model):
            # A short last batch runs eagerly, so beside generated code it should be a small part.
            most_rows = min(_MOST_ROWS, rows // 16) if generates else _MOST_ROWS
            affordable = size * _BYTES_OF_A_BATCH.get(model.device.type, 0) // cost.largest_tensor
            source.batch_size = max(size, 2 ** max(min(most_rows, affordable), 1).bit_length() // 2)
        elif is_recordable:
            generates = (cost.work + cost.calls * _WORK_OF_A_CALL) * steps >= _WORK_TO_GENERATE_CODE
        if generates:
            self._replayed_kind = kind_of(_inputs_of(source.peek()))
            jit.forward.renew()

    def _cost(self, assumptions: Assumptions, source: BatchSource) -> _Cost | None:
        jit, model = self._jit, self._model
        first = _inputs_of(on_device(model, source.peek()))
        costs, leaves = jit.costs, tree.flatten(first.x)
        key = hash(assumptions.key), kind_of(first)
        if key in costs:
            return costs[key]
        with threads.turn(model, alone=True):
            if len(costs) >= _MOST_COSTS_KEPT:
                costs.clear()
            costs[key] = None
            with contextlib.suppress(compiler.Unrecordable), torch.no_grad():
                if all(isinstance(leaf, Tensor) for leaf in leaves):
                    with jit.being_recorded(training=False):
                        recording = compiler.record(lambda *xs: model(tree.pack_as(first.x, xs)), leaves)
                    largest = max(recording.largest_result, *(leaf.nbytes for leaf in leaves), 1)
                    calls = recording.calls
                    costs[key] = _Cost(sum(call.work for call in calls), len(calls), largest)
            return costs[key]

    def replay(self, block: Block) -> Tree:
        """Return the outputs of a block's batches, joined, or None if the block has to run eagerly."""
        self.group_size = 1
        block = _inputs_of(block)
        if self._replayed_kind is None or kind_of(block) != self._replayed_kind:
            return None
        step = replayed_forward(self._model, block, keeps_logits=True)
        if step is None or block.batches > step.program.group_size:
            return None
        self.group_size = step.program.group_size
        return step.run(block)


def build_on(model: Model, source: BatchSource) -> None:
    """Make the weights of a model that has none yet, from the first batch."""
    if not model.built:
        x = on_device(model, source.peek()).x
        with leaving_no_trace(model):
            model(own_copy(model, x))


def replayed_forward(model: Model, block: Block, keeps_logits: bool) -> ReplayedForward | None:
    """Return generated code for batches like this block's, if the model allows it."""
    jit = model.kerasish_trainer.jit
    if (assumptions := jit.recordable_assumptions()) is None or not jit.may_generate_code():
        return None

    def record() -> ReplayedForward:
        def forward(x: Tree) -> Tree:
            outputs = model(x)
            if any(state.added_losses for state in states_in(model)):
                raise compiler.Unrecordable("the forward pass adds losses")
            return outputs

        with torch.no_grad(), jit.being_recorded(training=False):
            return ReplayedForward(forward, block, keeps_logits)

    with threads.turn(model, alone=True):  # Before the store's lock, which no thread may hold while it waits.
        return jit.forward.get(assumptions, (kind_of(block), keeps_logits), record)


def _inputs_of(block: Block) -> Block:
    return Block(block.x, None, None, block.batches)


def _rows_are_independent(model: Model) -> bool:
    return all(
        getattr(module, "rows_are_independent", True) and 0 not in tree.flatten(vars(module).get("axis"))
        for module in all_modules(model)
    )

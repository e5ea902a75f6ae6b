"""Passes over data that change no weights: evaluation and prediction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kerasish.callbacks import CallbackList, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.core import threads, tree
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block
from kerasish.training.checks import DataChecks, may_read_nan, on_device
from kerasish.training.feed import Feed
from kerasish.training.jit.forward import Forward, replayed_forward
from kerasish.training.objective import batch_of
from kerasish.training.user_code import overrides, own_copy, packed

if TYPE_CHECKING:
    from kerasish.models.model import Model
    from kerasish.training.trainer import Trainer

Replay = Callable[[Block], Tree]
_STOP_FLAGS = {"test": "stop_evaluating", "predict": "stop_predicting"}


def _may_stop(model: Model, callbacks: CallbackList, phase: str) -> bool:
    """Whether the model's flag to stop could be meant for this pass, and not for another thread's."""
    return phase == "test" or bool(callbacks.callbacks) or overrides(model, "predict_step")


def _blocks(
    model: Model, feed: Feed, forward: Forward, callbacks: CallbackList, phase: str
) -> Iterator[tuple[int, Block, bool]]:
    """Yield a pass's blocks until they end or a callback sets the model's flag to stop."""
    is_watched, flag = callbacks.watches_batches(phase), _STOP_FLAGS[phase]
    while (block := feed.read(1 if is_watched else forward.group_size)) is not None:
        step = feed.position.step - 1
        if is_watched:
            getattr(callbacks, f"on_{phase}_batch_begin")(step)
        yield step, block, is_watched
        if getattr(model, flag) and _may_stop(model, callbacks, phase):
            break
    feed.end_epoch()


class Evaluation:
    """Checked data, on which a model can be evaluated again and again."""

    def __init__(
        self, trainer: Trainer, feed: Feed, what: str, may_widen: bool, one_batch: bool = False
    ) -> None:
        self.trainer, self.model, self.feed = trainer, trainer.model, feed
        self.checks = DataChecks(trainer, feed.source, "test_step", what, one_batch)
        # Whether batches may be joined before their loss and metrics are taken.
        self._may_join = trainer.step.averages_rows and trainer.step.has_additive_metrics
        self._is_custom = overrides(self.model, "test_step")
        self._forward = Forward(self.model, feed.source, "test_step", may_widen and self._may_join)

    def run(self, callbacks: CallbackList, verbose: int | str) -> Logs:
        model, step_logs = self.model, None
        model.stop_evaluating = False
        callbacks.on_test_begin()
        model.reset_metrics()
        with ProgressBar(verbose, self.feed.steps) as bar:
            for step, block, is_watched in _blocks(model, self.feed, self._forward, callbacks, "test"):
                self.checks.check_streamed(block, step)
                # Alone, since any other call would clear the losses that the layers add.
                with torch.no_grad(), threads.turn(model, alone=True), model.in_mode(False):
                    step_logs = self._test(on_device(model, block))
                if is_watched:
                    callbacks.on_test_batch_end(step, self.trainer.logs(step_logs))
                bar.advance(block.batches, functools.partial(self.trainer.logs, step_logs))
            logs = self.trainer.logs(step_logs)
            bar.finish(logs)
        callbacks.on_test_end(logs)
        return logs

    def _test(self, block: Block) -> dict[str, Any] | None:
        trainer, model = self.trainer, self.model
        if self._is_custom:
            if not isinstance(logs := model.test_step(packed(block[:3])), dict):
                raise TypeError(f"`test_step` must return a dict of metrics, but returned {logs!r}.")
            return logs
        outputs = self._forward.replay(block)
        pieces = 1 if outputs is not None and self._may_join else block.batches
        for piece in range(pieces):
            batch, y_pred = batch_of((block[:3], outputs), piece, pieces)
            x, y, sample_weight = batch = own_copy(model, batch)
            y_pred = model(x) if y_pred is None else y_pred
            trainer.step.count(batch, trainer.step.loss_of(x, y, sample_weight, y_pred), y_pred)
        return None


def predict_one(trainer: Trainer, source: BatchSource) -> Tree:
    """Return the predictions for a source of one batch. A single row of a fixed shape gets generated code."""
    model, block = trainer.model, source.peek()
    is_fixed_row = source.rows == 1 and model.kerasish_topology.has_fixed_inputs
    step = replayed_forward(model, block, keeps_logits=False) if is_fixed_row else None
    outputs = predict_block(trainer, source, block, 0, None if step is None else step.run)
    if step is not None and isinstance(block.x, Tensor) and not overrides(model, "predict_step"):
        trainer.jit.last_row = step, trainer.jit.assumptions(), (tuple(block.x.shape), block.x.numpy().dtype)
    return outputs


def predict_like_last_row(trainer: Trainer, x: object) -> Tree:
    """Skip the checks for a clean array like the last single row, as a server sends. Otherwise return None."""
    jit = trainer.jit
    if jit.last_row is None or type(x) is not np.ndarray:
        return None
    step, assumptions, kind = jit.last_row
    if (x.shape, x.dtype) != kind or not x.flags.carray or jit.recordable_assumptions() is not assumptions:
        return None
    row = torch.from_numpy(x)
    if not (jit.may_generate_code() and math.isfinite(row.sum().item())):
        return None
    trainer.model.check_values(row)
    return tree.map_structure(Tensor.numpy, step.run(Block(row, None, None, 1)))


def predict_block(
    trainer: Trainer, source: BatchSource, block: Block, first_row: int, replay: Replay | None
) -> Tree:
    """Return a block's predictions as arrays of their own."""
    model = trainer.model
    fault, is_custom = source.find_non_finite(block, "x", first_row), overrides(model, "predict_step")
    if not is_custom:
        model.check_values(block.x)
    outputs = None if replay is None or is_custom else replay(block)
    if outputs is not None:
        arrays = tree.map_structure(to_numpy, outputs)
    else:
        whole, pieces = on_device(model, block).x, []
        with torch.no_grad(), model.in_mode(False):
            for x in (batch_of(whole, piece, block.batches) for piece in range(block.batches)):
                y = model.predict_step(packed((x, None, None))) if is_custom else model(own_copy(model, x))
                pieces.append(tree.map_present(lambda output: to_numpy(output).copy(), y))
        arrays = join(pieces)
    if fault is not None:
        floats = [array for array in tree.flatten(arrays) if array is not None and array.dtype.kind == "f"]
        if not may_read_nan(trainer) or not all(np.isfinite(array).all() for array in floats):
            raise ValueError(
                f"The data has {fault}. Drop or fill in such values, for example with `np.nan_to_num`."
            )
    return arrays


def predict_all(
    trainer: Trainer, feed: Feed, callbacks: CallbackList, verbose: int | str, may_widen: bool
) -> Tree:
    """Return the predictions for every batch, joined."""
    model = trainer.model
    forward = Forward(model, feed.source, "predict_step", may_widen)
    pieces, rows = [], 0
    if _may_stop(model, callbacks, "predict"):
        model.stop_predicting = False
    callbacks.on_predict_begin()
    with ProgressBar(verbose, feed.steps) as bar:
        for step, block, is_watched in _blocks(model, feed, forward, callbacks, "predict"):
            with threads.turn(model):
                pieces.append(predict_block(trainer, feed.source, block, rows, forward.replay))
            rows += block.rows
            if is_watched:
                callbacks.on_predict_batch_end(step, {"outputs": pieces[-1]})
            bar.advance(block.batches)
        bar.finish(None)
    callbacks.on_predict_end()
    return join(pieces)


def join(pieces: list[Tree]) -> Tree:
    """Concatenate the predictions of several batches."""
    return pieces[0] if len(pieces) == 1 else tree.map_structure(_joined, *pieces)


def _joined(*arrays: Any) -> np.ndarray | None:
    if arrays[0] is None:
        return None
    if len({array.shape[1:] for array in arrays}) > 1:
        raise ValueError(
            "The batches' predictions have different shapes, so they cannot be joined. Pad the batches to one "
            "length, or call `predict_on_batch` on each."
        )
    return np.concatenate(arrays) if arrays[0].ndim else np.stack(arrays)

"""Passes over data that change no weights: evaluation and prediction."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import replay, tree
from kerasish.callbacks import CallbackList, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.data import BatchSource, Block
from kerasish.layers.weighted import all_modules
from kerasish.tensors import to_numpy
from kerasish.training.checks import DataChecks, on_device
from kerasish.training.feed import Feed
from kerasish.training.steps import Steps, as_logs, packed
from kerasish.tree import Tree

# The size that a batch's largest tensor is brought up to: enough to hide Python's share, and within the cache.
_BYTES_OF_A_BATCH = {"cpu": 2**22, "cuda": 2**27}
_MOST_ROWS = 2**13
_FEW_STEPS = 8


def epoch_logs(model: Steps, step_logs: dict[str, Any] | None) -> Logs:
    """The metrics' values. A user's step decides what is logged, and gives its last values."""
    return model.get_metrics_result() if step_logs is None else as_logs(step_logs)


def widen_batches(model: Steps, source: BatchSource) -> None:
    """Raise a batch size that the user left open, if no row's result can depend on its batch."""
    if not source.at_hand or (source.steps or 0) <= _FEW_STEPS or source.batch_size is None:
        return
    assumptions, x = model.assumptions(), on_device(model, source.peek()).x
    if (
        assumptions.has_user_code
        or assumptions.has_hooks
        or not all(isinstance(leaf, Tensor) for leaf in tree.flatten(x))
    ):
        return
    if not all(getattr(module, "rows_are_independent", True) for module in all_modules(model)):
        return
    with contextlib.suppress(replay.Unrecordable), torch.no_grad(), model.in_mode(False):
        if not model.built:
            model(x)
        recording = replay.record(lambda *leaves: model(tree.pack_as(x, leaves)), tree.flatten(x))
        largest = max(recording.largest_result, *(leaf.nbytes for leaf in tree.flatten(x)))
        factor = _BYTES_OF_A_BATCH.get(model.device.type, 0) // max(largest, 1)
        source.batch_size = max(source.batch_size, min(source.batch_size * factor, _MOST_ROWS))


def _blocks(feed: Feed, callbacks: CallbackList, phase: str) -> Iterator[tuple[int, Block, bool]]:
    is_watched = callbacks.watches_batches(phase)
    while (block := feed.read(1)) is not None:
        step = feed.position.step - 1
        if is_watched:
            getattr(callbacks, f"on_{phase}_batch_begin")(step)
        yield step, block, is_watched
    feed.end_epoch()


class Evaluation:
    """Checked data, on which a model can be evaluated again and again."""

    def __init__(self, model: Steps, feed: Feed, what: str, may_widen: bool, one_batch: bool = False) -> None:
        self.model, self.feed = model, feed
        self.checks = DataChecks(model, feed.source, "test_step", what, one_batch)
        compiled = model._required_compiled()
        averages_rows = all(term.loss.averages_rows for term in compiled.objective.terms)
        is_additive = compiled.metrics is None or compiled.metrics.additive
        if (
            may_widen
            and averages_rows
            and is_additive
            and not model.overrides("test_step", "compute_metrics")
        ):
            widen_batches(model, feed.source)

    def run(self, callbacks: CallbackList, verbose: int | str) -> Logs:
        model, step_logs = self.model, None
        is_custom = model.overrides("test_step")
        callbacks.on_test_begin()
        model.reset_metrics()
        with ProgressBar(verbose, self.feed.steps) as bar:
            for step, block, is_watched in _blocks(self.feed, callbacks, "test"):
                self.checks.check_streamed(block, step)
                batch = on_device(model, block)[:3]
                with torch.no_grad(), model.in_mode(False):
                    step_logs = (
                        model.test_step(packed(batch)) if is_custom else model._test(model.own_copy(batch))
                    )
                if is_watched:
                    callbacks.on_test_batch_end(step, epoch_logs(model, step_logs))
                bar.advance(1, lambda logs=step_logs: epoch_logs(model, logs))  # type: ignore[misc]
            logs = epoch_logs(model, step_logs)
            bar.finish(logs)
        callbacks.on_test_end(logs)
        return logs


def predict_block(model: Steps, source: BatchSource, block: Block, first_row: int) -> Tree:
    """Return the predictions for one batch, as arrays of their own."""
    fault = source.find_non_finite(block, "x", first_row)
    x = on_device(model, block).x
    with torch.no_grad(), model.in_mode(False):
        if model.overrides("predict_step"):
            outputs = model.predict_step(packed((x, None, None)))
        else:
            model.check_values(block.x)
            outputs = model(model.own_copy(x))
    arrays = tree.map_structure(lambda output: None if output is None else to_numpy(output).copy(), outputs)
    if fault is not None:
        floats = [array for array in tree.flatten(arrays) if array is not None and array.dtype.kind == "f"]
        if not model.assumptions().has_user_code or not all(np.isfinite(array).all() for array in floats):
            raise ValueError(
                f"The data has {fault}. Drop or fill in such values, for example with `np.nan_to_num`."
            )
    return arrays


def predict_all(model: Steps, feed: Feed, callbacks: CallbackList, verbose: int | str) -> Tree:
    """Return the predictions for every batch, joined."""
    pieces, rows = [], 0
    callbacks.on_predict_begin()
    with ProgressBar(verbose, feed.steps) as bar:
        for step, block, is_watched in _blocks(feed, callbacks, "predict"):
            pieces.append(predict_block(model, feed.source, block, rows))
            rows += block.rows
            if is_watched:
                callbacks.on_predict_batch_end(step, {"outputs": pieces[-1]})
            bar.advance(1)
        bar.finish(None)
    callbacks.on_predict_end()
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

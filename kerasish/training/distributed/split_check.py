"""Trial runs that show whether a model gives the same result when its batches are split by rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kerasish.core import tree
from kerasish.core.registry import is_builtin
from kerasish.core.tree import Tree
from kerasish.data import Block
from kerasish.layers.base.shape_inference import leaving_no_trace
from kerasish.layers.base.torch_modules import all_modules, is_stateful
from kerasish.layers.base.tracking import states_in
from kerasish.metrics import Mean
from kerasish.training.checks import cut, on_device
from kerasish.training.snapshot import Snapshot
from kerasish.training.user_code import overrides, own_copy

if TYPE_CHECKING:
    from kerasish.models.model import Model
    from kerasish.training.trainer import Trainer

# The buffers that processes pool.
STATISTICS = ("moving_mean", "moving_variance", "running_mean", "running_var")
_TRIAL_ROWS = 16
# How far rounding may move a number in 16 bits, and in 32.
_COARSE, _FINE = 0.03, 1e-4


def row_count(data: Tree) -> int:
    """Return the length of a batch."""
    return len(tree.flatten(data)[0])


def added_losses(model: Model) -> list[list[Tensor]]:
    """Return the live lists of what `add_loss` was given."""
    return [state.added_losses for state in states_in(model) if state.added_losses]


def obstacle(trainer: Trainer, first: Block, step: str) -> str | None:
    """Say why the model's batches cannot be split by rows, or return None."""
    model, compiled = trainer.model, trainer.step
    held = [m for m in model.metrics if m is not compiled.metrics]
    if overrides(model, step):
        return f"has its own `{step}`"
    if step == "train_step" and trainer.optimizer.needs_closure:
        return "has an optimizer that evaluates the loss several times a step"
    if is_stateful(model):
        return "has a stateful layer"
    if not all(isinstance(metric, Mean) and is_builtin(metric) for metric in held):
        return "holds a metric that is not a mean"
    x = cut(on_device(model, first).x, slice(_TRIAL_ROWS))
    try:
        with leaving_no_trace(model):
            trials = [tree.flatten(model(own_copy(model, rows))) for rows in (x, x, cut(x, slice(1)))]
    except (ValueError, RuntimeError):
        return "takes only whole batches"
    for out, repeated, one in zip(*trials, strict=True):
        if not (isinstance(out, Tensor) and out.shape[:1] == (row_count(x),) and one.shape == out[:1].shape):
            return "has an output without a row for each sample"
        out, one = out.double(), one.double()
        is_noisy = not torch.equal(out, repeated.double())
        if not is_noisy and (out[:1] - one).abs().max() > _COARSE * out.abs().max():
            return "mixes the rows of a batch"
    if not trainer.jit.assumptions().has_user_code:
        return None
    if _keeps_statistics(model, x, training := step == "train_step"):
        return "keeps a statistic of the rows in a weight"
    # Batch normalization makes any loss depend on the other rows, and is allowed to.
    normalizes = any(name.endswith(STATISTICS) for name, _ in model.named_buffers())
    if not all(_penalties_add_up(model, x, mode) for mode in {False, training and not normalizes}):
        return "adds a loss that is neither a sum nor a mean over the rows"
    return None


def _penalties(model: Model, x: Tree, training: bool) -> list[float]:
    with torch.no_grad(), model.in_mode(training):
        model(own_copy(model, x))
    sizes = [float(loss.sum()) for added in added_losses(model) for loss in added]
    model.clear_losses()
    return sizes


def _keeps_statistics(model: Model, x: Tree, training: bool) -> bool:
    """Whether other rows would leave other values in a buffer that is not pooled."""
    buffers = model.named_buffers()
    names = {name for name, buffer in buffers if buffer.numel() and not name.endswith(STATISTICS)}
    states = []
    for rows in ([0, 0], [*range(1, row_count(x)), -1, -1, -1]):
        with Snapshot(model):
            if names:
                _penalties(model, cut(x, rows), training)
            states.append([buffer.clone() for name, buffer in model.named_buffers() if name in names])
    return not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(*states, strict=False))


def _penalties_add_up(model: Model, x: Tree, training: bool) -> bool:
    """Whether each added loss follows from those of two unequal parts of the batch. Noise hides the answer."""
    if (rows := row_count(x)) < 2:
        return True
    middle = max(rows // 3, 1)
    with Snapshot(model):
        wholes = _penalties(model, x, training)
        parts = (slice(None), slice(middle), slice(middle, None)) if wholes else ()
        trials = [_penalties(model, cut(x, part), training) for part in parts]
    types = {getattr(module, "compute_dtype", None) for module in all_modules(model)}
    tolerance = _FINE if types.isdisjoint(("float16", "bfloat16")) else _COARSE
    for whole, again, first, second in zip(wholes, *trials, strict=False):
        candidates = first + second, (first * middle + second * (rows - middle)) / rows
        margin = tolerance * (abs(first) + abs(second)) + 1e-7
        if whole == again and not any(math.isclose(whole, c, abs_tol=margin) for c in candidates):
            return False
    return True


def summing_penalties(trainer: Trainer, first: Block, training: bool) -> list[bool]:
    """For each loss that a layer adds, whether it is a sum over the rows and not a mean: it then doubles with them."""
    model = trainer.model
    if not trainer.jit.assumptions().has_user_code:
        return []
    x, sizes = cut(on_device(model, first).x, slice(_TRIAL_ROWS)), []
    for copies in (1, 2):
        with Snapshot(model):
            sizes.append(_penalties(model, cut(x, [*range(row_count(x))] * copies), training))
    return [abs(twice) > 1.5 * abs(once) for once, twice in zip(*sizes, strict=False)]

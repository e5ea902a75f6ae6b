"""Find mistakes in the data before they reach the weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from kerasish.core import gpu, tags, tree
from kerasish.core.owned import graph_of
from kerasish.core.registry import is_builtin
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block
from kerasish.layers.base.shape_inference import leaving_no_trace
from kerasish.layers.base.torch_modules import all_modules
from kerasish.losses.checks import BroadcastError, RefusingBroadcast
from kerasish.training.user_code import overrides, own_copy

if TYPE_CHECKING:
    from kerasish.models.model import Model
    from kerasish.training.trainer import Trainer

_ROWS_AT_A_TIME = 32
_MOST_REMEMBERED = 64
NON_FINITE_HINT = "Drop or fill in such values, for example with `np.nan_to_num` or a frame's `fillna`."


class Sample(NamedTuple):
    """What a trial run showed: each output's shape, and whether any is masked."""

    shapes: list[tuple[int, ...]]
    is_masked: bool


def on_device(model: Model, block: Block) -> Block:
    """Return a block beside the model's weights."""
    device = model.device
    if gpu.is_gpu(device):
        leaves = tree.flatten(block)
        if on_host := [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cpu]:
            moved = dict(zip(map(id, on_host), gpu.upload(on_host, device), strict=True))
            return tree.pack_as(block, [moved.get(id(leaf), leaf) for leaf in leaves])
    if device.type == "cpu" and all(getattr(leaf, "is_cpu", True) for leaf in tree.flatten(block)):
        return block
    return tree.map_structure(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, block)


def cut(data: Tree, rows: slice | list[int] | Tensor) -> Tree:
    """Return some rows of a batch."""
    return tree.map_present(lambda leaf: leaf[rows], data)


def build_all(model: Model, x: Tree) -> None:
    """Make the weights that are still missing. Some layers run only in training."""
    is_built = all(getattr(module, "built", True) for module in all_modules(model))
    if not is_built or any(map(is_lazy, model.parameters())):
        with leaving_no_trace(model), model.in_mode(True):
            model(own_copy(model, x))


def may_read_nan(trainer: Trainer) -> bool:
    """Whether NaN in the data could be meant: user code, Masking or `ops.isnan` may look for it."""
    graphs = (graph_of(module) for module in all_modules(trainer.model) if is_builtin(module))
    steps = {node.name for graph in graphs if graph is not None for node in graph.nodes}
    if not steps.isdisjoint(("isnan", "isinf", "isfinite", "nan_to_num")):
        return True
    masks = (getattr(module, "mask_value", 0) for module in all_modules(trainer.model))
    return trainer.jit.assumptions().has_user_code or any(value != value for value in masks)


def _could_broadcast(target: Tensor, output: Tensor, is_aligned: bool) -> bool:
    """Whether arithmetic would mix rows without an error. `is_aligned` rules out a last axis of size 1."""
    if target.ndim == output.ndim or len(target) == 1 or (is_aligned and target.numel() == output.numel()):
        return False
    return all(a == b or 1 in (a, b) for a, b in zip(target.shape[::-1], output.shape[::-1], strict=False))


class DataChecks:
    """Checks arrays whole when it is made, and a stream block by block."""

    def __init__(
        self, trainer: Trainer, source: BatchSource, step: str, what: str, one_batch: bool = False
    ) -> None:
        model = trainer.model
        self._trainer, self._model, self.source, self._what = trainer, model, source, what
        self._step = trainer.step
        # A step of the user's own may mean anything by x and y.
        self._is_standard = not overrides(model, step)
        self._checks_targets = self._is_standard and not overrides(model, "compute_loss")
        self._trains = step == "train_step"
        # Autograd's record shows whether a classifier ends in probabilities or in raw scores.
        self._records = self._trains and self._step.objective.classifies
        self.suspect: str | None = None
        self.first = first = source.peek()
        if not self._is_standard:
            return
        self._sample = self._try(first)
        shapes, objective = self._sample.shapes, self._step.objective
        if shapes and shapes[0]:
            width = shapes[objective.terms[0].position if objective.terms else 0][1:][-1:]
            source.check_class_weight(math.prod(width), one_batch, objective.classifies)
        for first_row, piece in source.scan() if source.at_hand else ():
            self._check(piece, first_row)

    def check_streamed(self, block: Block, step: int) -> None:
        """Check a block unless it was part of the arrays that have been checked."""
        if self._is_standard and not self.source.at_hand:
            try:
                if any(len(shape) > 2 for shape in self._sample.shapes):  # Their lengths may vary.
                    self._sample = self._try(block)
                self._check(block, 0)
            except ValueError as error:
                error.add_note(f"Rows count from the start of batch {step} of the {self._what}.")
                raise

    def _try(self, block: Block) -> Sample:
        """Run a batch without training, which builds the model and settles what its losses and metrics are."""
        model, checked, metrics = self._model, self._step.checked, self._step.metrics
        leaves = [leaf for leaf in tree.flatten(block[:3]) if leaf is not None]
        kinds = (self._trains, *((leaf.shape[1:], leaf.dtype) for leaf in leaves))
        if kinds in checked and model.built:
            return checked[kinds]
        model.check_values(block.x)
        x, y, sample_weight, _ = on_device(model, block)
        with leaving_no_trace(model):
            with torch.set_grad_enabled(self._records):
                y_pred = model(own_copy(model, x))
            if self._trains:
                build_all(model, x)
            model.check_values(block.x)
            sample = self._check_outputs(block, y_pred) if self._checks_targets else Sample([], False)
            y_pred = tree.map_structure(tags.detached, y_pred)
            self._refuse_broadcast(x, y, sample_weight, y_pred)
            if metrics is not None and not metrics.is_matched:
                # The loss explains targets of the wrong form better than a metric would.
                if sample.shapes and not sample.is_masked and self.source.find_non_finite(block, "y") is None:
                    self._check_targets(block.y, sample.shapes, 0)
                metrics.match(y, y_pred)
                if self._checks_targets and not overrides(model, "compute_metrics"):
                    metrics.check_shapes(y, y_pred)
        if len(checked) >= _MOST_REMEMBERED:
            checked.clear()
        checked[kinds] = sample
        return sample

    def _check_outputs(self, block: Block, y_pred: Tree) -> Sample:
        outputs = tree.flatten(y_pred)
        for term in self._step.matched_objective(y_pred).terms:
            if self.source.find_non_finite(block, "x") is None:
                term.loss.check_outputs(outputs[term.position])
        shapes = [tuple(getattr(out, "shape", ())) for out in outputs]
        return Sample(shapes, any(tags.get_mask(out) is not None for out in outputs))

    def _refuse_broadcast(self, x: Tree, y: Tree, sample_weight: Tree, y_pred: Tree) -> None:
        """A user's loss may take targets of any shape. Where one could broadcast, see what it does with it."""
        if self._checks_targets and not self._step.objective.is_custom:
            return
        targets, outputs = ([t for t in tree.flatten(part) if isinstance(t, Tensor)] for part in (y, y_pred))
        if any(_could_broadcast(t, out, self._checks_targets) for t in targets for out in outputs):
            y = tree.map_present(lambda target: target.to(outputs[0].dtype, copy=True), y)
            try:
                with RefusingBroadcast(tree.flatten(y), outputs):
                    self._step.loss_of(x, y, sample_weight, y_pred)
            except BroadcastError:
                raise
            except Exception:  # It may need gradients. The step itself reports any real fault.
                return

    def _check(self, block: Block, first_row: int) -> None:
        for part in ("x", "y"):
            fault = self.source.find_non_finite(block, part, first_row)
            if fault is not None and not self._copes_with(block, part):
                raise ValueError(f"The {self._what} has {fault}. {NON_FINITE_HINT}")
            self.suspect = self.suspect or fault
        self._model.check_values(block.x)
        if not self._checks_targets:
            return
        try:
            self._check_targets(block.y, self._sample.shapes, first_row)
        except ValueError:
            if not self._sample.is_masked:
                raise
            for start, (x, y, _) in self._batches(block):  # Padding may have any label.
                with leaving_no_trace(self._model):
                    outputs = tree.flatten(self._model(x))
                masks = [None if mask is None else mask.cpu() for mask in map(tags.get_mask, outputs)]
                self._check_targets(y, [out.shape for out in outputs], first_row + start, masks)

    def _check_targets(self, y: Tree, shapes: list[Any], first_row: int, masks: Tree = None) -> None:
        objective = self._step.objective
        targets = objective.targets(y)
        for term in objective.terms:
            target, mask = targets[term.position], masks and masks[term.position]
            if isinstance(target, Tensor):
                shape = (len(target), *shapes[term.position][1:])
                term.loss.check_targets(target.cpu(), shape, first_row=first_row, mask=mask)

    def _copes_with(self, block: Block, part: str) -> bool:
        """Whether NaN is meant: a user's code may read it as "missing", and padding may have any label."""
        if not (may_read_nan(self._trainer) or (part == "y" and self._sample.is_masked)):
            return False
        with leaving_no_trace(self._model):
            totals = (self._step.measure(*batch)[0].total for _, batch in self._batches(block))
            return all(map(math.isfinite, totals))

    def _batches(self, block: Block) -> Iterator[tuple[int, Tree]]:
        size = (self.source.batch_size or _ROWS_AT_A_TIME) if self.source.at_hand else block.rows
        for start in range(0, block.rows, size):
            x, y, weight = cut(block[:3], slice(start, start + size))
            yield start, own_copy(self._model, on_device(self._model, Block(x, y, weight, 1))[:3])

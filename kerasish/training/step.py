"""What a compiled model does with one batch. A recorded step runs `differentiate` once, and replays its kernels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish.core import gpu, tags, tree
from kerasish.core.signatures import Signature
from kerasish.core.tags import copied
from kerasish.core.tree import Tree
from kerasish.core.variable import read_by_numpy
from kerasish.optimizers.foreach import in_layout_of
from kerasish.training.batch_surface import BatchSurface
from kerasish.training.freezing import Freezing
from kerasish.training.jit.cache import ReplayedStep, StepCache
from kerasish.training.objective import CompiledMetrics, LossTracker, Measurement, Objective
from kerasish.training.user_code import overrides

if TYPE_CHECKING:
    from kerasish.models.model import Model


class Step:
    """What `compile` was given, and the way from a batch to its loss, its gradients and the metrics."""

    def __init__(self, model: Model, arguments: dict[str, Any]) -> None:
        self.model, self.arguments = model, arguments
        self.objective = Objective(arguments["loss"], arguments["loss_weights"])
        metrics = arguments["metrics"], arguments["weighted_metrics"]
        has_metrics = any(metric is not None for metric in tree.flatten(metrics))
        self.metrics = CompiledMetrics(*metrics, self.objective, model.output_names) if has_metrics else None
        self.tracker, self.freezing = LossTracker(), Freezing(model)
        self.recordings = StepCache[ReplayedStep]()
        # The outputs' shapes for each kind of batch that has passed the checks.
        self.checked: dict[Hashable, Any] = {}
        # Whether `Model.train_step` has seen to it that every layer has its weights.
        self.has_built_model = False
        # What a user's `compute_metrics` returned last.
        self.reported: dict[str, Any] | None = None
        # A `data_parallel.Share`, while several processes are splitting a batch.
        self.share: Any = None

    @property
    def averages_rows(self) -> bool:
        """Whether the loss is known to be a mean over the rows, and the metrics are updated in our way."""
        is_custom = overrides(self.model, "compute_loss", "compute_metrics")
        return not is_custom and all(term.loss.averages_rows for term in self.objective.terms)

    @property
    def has_additive_metrics(self) -> bool:
        return self.metrics is None or self.metrics.additive

    def train_eagerly(self, batch: Tree) -> Tensor:
        """Make one step as ordinary Python, and return its loss."""
        optimizer, weights = self.model.kerasish_trainer.optimizer, self.model.trainable_weights
        if optimizer.needs_closure:
            surface = BatchSurface(self.model, weights, batch)
            loss = optimizer.minimize_closure(surface, weights)
            self.count(batch, *surface.finish())
            return loss
        gradients, measurement, y_pred = self.differentiate(weights, *batch)
        if self.share is not None:
            gradients = self.share.averaged(weights, gradients)
        loss = optimizer.minimize_closure(lambda: (measurement.total.detach(), gradients), weights)
        self.count(batch, measurement, y_pred)
        return loss

    def differentiate(
        self, weights: list[Tensor], x: Tree, y: Tree, sample_weight: Tree
    ) -> tuple[list[Tensor | None], Measurement, Tree]:
        """Run the forward and the backward pass, and return the gradients, the loss and the predictions."""
        read_by_numpy.ids.clear()
        with torch.enable_grad():
            measurement, y_pred = self.measure(x, y, sample_weight)
            loss = self.model.kerasish_trainer.optimizer.scale_loss(measurement.total)
        gradients: Sequence[Tensor | None] = ()
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss of model '{self.model.name}' does not depend on any trainable weight. Look for a step "
                "without a gradient, such as rounding, `argmax`, NumPy code or `detach`."
            )
        pairs = list(zip(gradients, weights, strict=True))
        for gradient, weight in pairs if read_by_numpy.ids else ():
            if gradient is None and id(weight) in read_by_numpy.ids:
                raise ValueError(
                    f"Weight '{getattr(weight, 'path', '')}' is used only through NumPy, so it gets no gradient. "
                    "Use `kerasish.ops` or torch's functions on it, or make it with `trainable=False`."
                )
        return [None if g is None else in_layout_of(g.to_dense(), w) for g, w in pairs], measurement, y_pred

    def measure(self, x: Tree, y: Tree, sample_weight: Tree) -> tuple[Measurement, Tree]:
        if self.share is not None:
            return self.share.measure(x, y, sample_weight)
        y_pred = self.model(x)
        return self.loss_of(x, y, sample_weight, y_pred), y_pred

    def loss_of(self, x: Tree, y: Tree, sample_weight: Tree, y_pred: Tree) -> Measurement:
        if not overrides(self.model, "compute_loss"):
            self.check_labels_if_own(y, y_pred, "train_step" if self.model.training else "test_step")
            return self.compiled_loss(y, y_pred, sample_weight)
        takes_mode = "training" in Signature.of(type(self.model).compute_loss).names
        mode = {"training": self.model.training} if takes_mode else {}
        x, y, sample_weight = tree.map_structure(copied, (x, y, sample_weight))
        total = self.model.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **mode)
        return Measurement(total.sum() if total.ndim else total, [], [])

    def count(self, batch: Tree, measurement: Measurement, y_pred: Tree, steps: int = 1) -> None:
        """Add one batch, or several that have been concatenated, to the loss tracker and the metrics."""
        x, y, sample_weight = batch
        with torch.no_grad():
            self.tracker.add(measurement, rows := len(tree.flatten(x)[0]) // steps)
            if self.share is not None:
                y, sample_weight = self.share.targets((y, sample_weight), rows, steps)
            if overrides(self.model, "compute_metrics"):
                x, y, sample_weight = tree.map_structure(copied, (x, y, sample_weight))
                self.reported = self.model.compute_metrics(x, y, y_pred, sample_weight)
            elif self.metrics is not None:
                self.metrics.update_state(y, tree.map_structure(tags.detached, y_pred), sample_weight, steps)

    def check_labels_if_own(self, y: Tree, y_pred: Tree, *methods: str) -> None:
        """Data for a user's own step or loss is not validated, and a GPU would assert or read zeros."""
        model = self.model
        if overrides(model, *methods) and (gpu.is_gpu(model.device) or model.device.type == "mps"):
            self.matched_objective(y_pred).check_labels(y, y_pred)

    def matched_objective(self, y_pred: Tree) -> Objective:
        objective = self.objective
        if not objective.is_matched or (len(objective.terms) > 1 and not self.tracker.parts):
            objective.match(y_pred, self.model.output_names)
            self.tracker.track(objective.terms)
        return objective

    def compiled_loss(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> Measurement:
        return self.matched_objective(y_pred).measure(y, y_pred, sample_weight, self.model.losses)

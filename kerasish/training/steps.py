"""What a model does with one batch. A recorded step runs `_differentiate` once, and replays its kernels."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import gpu, tags, tree
from kerasish.core.tree import Tree
from kerasish.core.variable import read_by_numpy
from kerasish.data import unpack_x_y_sample_weight
from kerasish.layers.base import direct_calls
from kerasish.layers.base.calling import Signature
from kerasish.losses.weighting import copied
from kerasish.optimizers.group import in_layout_of
from kerasish.training.objective import Measurement, Objective
from kerasish.training.recordable import Recordable
from kerasish.training.surface import BatchSurface


class Steps(Recordable):
    """The part of a model that turns a batch into a loss, gradients and metrics."""

    def train_step(self, data: Tree) -> dict[str, Any]:
        """Train on one batch, and return the metrics. Override it for a training rule of your own."""
        with self._switched_to(training=True):
            self._train_eagerly(self._batch_in(data))
        return self._or_reported(self._metric_results())

    def test_step(self, data: Tree) -> dict[str, Any]:
        """Evaluate one batch, and return the metrics."""
        batch = self._batch_in(data)
        with self._switched_to(training=False):
            self._count(batch, *self._measure(*batch))
        return self._or_reported(self._metric_results())

    def predict_step(self, data: Tree) -> Tree:
        """Return the predictions for one batch."""
        with self._switched_to(training=False):
            return self(unpack_x_y_sample_weight(data)[0])

    def _switched_to(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """If the model has this mode already, its layers keep the modes that a user's step gave them."""
        return (
            direct_calls.scope.having("mode", training)
            if self.training == training
            else self.in_mode(training)
        )

    def _batch_in(self, data: Tree) -> Tree:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        return x, *tree.map_structure(self._as_extra, (y, sample_weight))

    def _train_eagerly(self, batch: Tree) -> Tensor:
        optimizer, weights = self._required_optimizer(), self.trainable_weights
        if optimizer.needs_closure:
            objective = None if self.overrides("compute_loss") else self._required_compiled().objective
            surface = BatchSurface(
                self, weights, batch, lambda: self._measure(*self.own_copy(batch)), objective
            )
            loss = optimizer.minimize_closure(surface, weights)
            self._count(batch, *surface.finish())
            return loss
        gradients, measurement, y_pred = self._differentiate(weights, *batch)
        if (share := self._required_compiled().share) is not None:
            gradients = share.averaged(weights, gradients)
        loss = optimizer.minimize_closure(lambda: (measurement.total.detach(), gradients), weights)
        self._count(batch, measurement, y_pred)
        return loss

    def _differentiate(
        self, weights: list[Tensor], x: Tree, y: Tree, sample_weight: Tree
    ) -> tuple[list[Tensor | None], Measurement, Tree]:
        read_by_numpy.ids.clear()
        with torch.enable_grad():
            measurement, y_pred = self._measure(x, y, sample_weight)
            loss = self._required_optimizer().scale_loss(measurement.total)
        gradients: Sequence[Tensor | None] = ()
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss of model '{self.name}' does not depend on any trainable weight. Look for a step "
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

    def _measure(self, x: Tree, y: Tree, sample_weight: Tree) -> tuple[Measurement, Tree]:
        if self._compiled is not None and self._compiled.share is not None:
            return self._compiled.share.measure(x, y, sample_weight)
        y_pred = self(x)
        return self._loss_of(x, y, sample_weight, y_pred), y_pred

    def _loss_of(self, x: Tree, y: Tree, sample_weight: Tree, y_pred: Tree) -> Measurement:
        if not self.overrides("compute_loss"):
            self._check_labels_if_own(y, y_pred, "train_step" if self.training else "test_step")
            return self._compiled_loss(y, y_pred, sample_weight)
        takes_mode = "training" in Signature.of(type(self).compute_loss).names
        mode = {"training": self.training} if takes_mode else {}
        x, y, sample_weight = tree.map_structure(copied, (x, y, sample_weight))
        total = self.compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **mode)
        return Measurement(total.sum() if total.ndim else total, [], [])

    def _count(self, batch: Tree, measurement: Measurement, y_pred: Tree, steps: int = 1) -> None:
        """Add one batch, or several that have been concatenated, to the loss tracker and the metrics."""
        compiled, (x, y, sample_weight) = self._required_compiled(), batch
        with torch.no_grad():
            compiled.tracker.add(measurement, rows := len(tree.flatten(x)[0]) // steps)
            if compiled.share is not None:
                y, sample_weight = compiled.share.targets((y, sample_weight), rows, steps)
            if self.overrides("compute_metrics"):
                x, y, sample_weight = tree.map_structure(copied, (x, y, sample_weight))
                compiled.reported = self.compute_metrics(x, y, y_pred, sample_weight)
            elif compiled.metrics is not None:
                compiled.metrics.update_state(
                    y, tree.map_structure(tags.detached, y_pred), sample_weight, steps
                )

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        """Return the loss of a batch: the compiled losses plus `losses`. Override it to train on another."""
        y, y_pred, sample_weight = tree.map_structure(self._as_extra, (y, y_pred, sample_weight))
        self._check_labels_if_own(y, y_pred, "train_step", "test_step", "compute_loss")
        measurement = self._compiled_loss(y, y_pred, sample_weight)
        tracker = self._required_compiled().tracker
        if tracker.parts:
            tracker.add_parts(measurement, len(tree.flatten(y_pred)[0]))
        return measurement.total

    def compute_metrics(self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None) -> dict[str, Any]:
        """Update the compiled metrics with a batch, and return every metric's value."""
        metrics = self._required_compiled("compute_metrics").metrics
        if metrics is not None:
            metrics.update_state(y, y_pred, sample_weight)
        return self._metric_results()

    def _check_labels_if_own(self, y: Tree, y_pred: Tree, *methods: str) -> None:
        """Data for a user's own step or loss passes the door unchecked, and a GPU would assert or read zeros."""
        if self.overrides(*methods) and (gpu.is_gpu(self.device) or self.device.type == "mps"):
            self._matched_objective(y_pred).check_labels(y, y_pred)

    def _matched_objective(self, y_pred: Tree) -> Objective:
        compiled = self._required_compiled()
        objective = compiled.objective
        if objective.outputs is None or (len(objective.terms) > 1 and not compiled.tracker.parts):
            objective.match(y_pred, self.output_names)
            compiled.tracker.track(objective.terms)
        return objective

    def _compiled_loss(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> Measurement:
        return self._matched_objective(y_pred).measure(y, y_pred, sample_weight, self.losses)

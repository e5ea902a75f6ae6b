"""One batch's loss, for optimizers that evaluate it several times a step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kerasish import losses
from kerasish.core import tags, tree
from kerasish.core.tree import Tree
from kerasish.optimizers import curvature
from kerasish.optimizers.curvature import Point, Surface
from kerasish.training.objective import Measurement
from kerasish.training.snapshot import Snapshot
from kerasish.training.user_code import overrides, own_copy

if TYPE_CHECKING:
    from kerasish.models.model import Model


class BatchSurface(Surface):
    """Every evaluation draws the same noise, and only the first counts for state such as moving averages."""

    def __init__(self, model: "Model", weights: Sequence[Tensor], batch: Tree) -> None:
        super().__init__(weights)
        self.chunk = curvature.chunk_for(batch[0])
        self._step, self._model, self._batch = model.kerasish_trainer.step, model, batch
        self._objective = None if overrides(model, "compute_loss") else self._step.objective
        self._before = Snapshot(model)
        self._first: tuple[Snapshot, Measurement, Tree] | None = None

    def evaluate(self) -> Point:
        self._before.restore()
        with torch.enable_grad():
            measurement, self._y_pred = self._step.measure(*own_copy(self._model, self._batch))
            self._first = self._first or (Snapshot(self._model), measurement, self._y_pred)
            return Point(measurement.total, self._judged(self._y_pred), self._model.losses)

    def _judged(self, y_pred: Tree) -> list[Tensor]:
        """The outputs that have a loss."""
        if self._objective is None or not self._objective.is_matched:
            return []
        outputs = self._objective.outputs.flatten(y_pred)
        return [outputs[term.position] for term in self._objective.terms]

    def finish(self) -> tuple[Measurement, Tree]:
        """Leave the state as the first evaluation did, and return what that measured and predicted."""
        assert self._first is not None
        self._first[0].restore()
        return self._first[1:]

    def stiffness(self, point: Point) -> Tensor:
        objective = self._objective
        if objective is None or not objective.terms or not all(_is_squared(t.loss) for t in objective.terms):
            names = ["compute_loss"] if objective is None else [term.loss.name for term in objective.terms]
            raise ValueError(
                f"LevenbergMarquardt minimises squared errors, but the loss is {names}. Compile with 'mse' "
                "or 'half_squared_error', or use `Newton` or `torch.optim.LBFGS`, which take any loss."
            )
        # Autograd knows what sample weights, masks, loss weights and the reduction make of each square.
        y_pred = tree.map_structure(_restarted, self._y_pred)
        outputs = self._judged(y_pred)
        loss = objective.measure(self._batch[1], y_pred, self._batch[2], []).total
        return curvature.gradient(curvature.gradient(loss, outputs, create_graph=True).sum(), outputs)


def _restarted(output: Tensor) -> Tensor:
    fresh = tags.with_mask(output.detach(), tags.get_mask(output))
    return fresh.requires_grad_(output.is_floating_point())


def _is_squared(loss: losses.Loss) -> bool:
    if isinstance(loss, losses.TorchLoss):
        return type(loss.fn) is nn.MSELoss or loss.fn is nn.functional.mse_loss
    return type(loss) in (losses.MeanSquaredError, losses.HalfSquaredError)

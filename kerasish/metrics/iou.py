"""Intersection over union, from a confusion matrix."""

from collections.abc import Sequence

import numpy.typing as npt
from torch import Tensor

from kerasish.core import arguments, registry
from kerasish.core.tensors import DType
from kerasish.losses import checks
from kerasish.losses.weighting import blanked, both, divide_or_zero, shaped_like
from kerasish.metrics.metric import Metric
from kerasish.metrics.task import Task, best_class, has_class_axis, weights_for


@registry.register("metrics")
class IoU(Metric):
    """TP / (TP + FP + FN), averaged over those of `target_class_ids` that occur.

    Targets and outputs are class numbers or, where `sparse_y_true` or `sparse_y_pred` is False, scores along
    `axis`. Given to `compile`, it tells scores from class numbers by itself.
    """

    higher_is_better = has_threshold = True
    _scored = False

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: DType | None = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
    ):
        super().__init__(dtype, name)
        self.num_classes = arguments.integer("num_classes", num_classes)
        self.target_class_ids = [arguments.integer("target_class_ids", i, 0) for i in target_class_ids]
        if not self.target_class_ids or max(self.target_class_ids) >= num_classes:
            raise ValueError(
                f"`target_class_ids` must be classes from 0 to {num_classes - 1}, but got {target_class_ids}."
            )
        self.ignore_class = ignore_class
        self.sparse_y_true = sparse_y_true
        self.sparse_y_pred = sparse_y_pred
        self.axis = axis
        self.total_cm = self._accumulator("total_confusion_matrix", num_classes, num_classes)

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        self._scored = y_pred.is_floating_point() and (task.kind is not None or bool(y_pred.frac().any()))
        actual, _, mask = self._compared(y_true, y_pred)
        checks.check_labels(blanked(actual, mask), self.num_classes, self.name)

    def _classes(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        """Return the true and the predicted class numbers."""
        task, axis = self._task, self.axis if self.axis != -1 else self._task.axis
        if self._scored and self.sparse_y_true and self.sparse_y_pred:
            if has_class_axis(y_true, y_pred, axis):
                return y_true, best_class(y_pred, axis)
            if task.kind != "binary" and y_pred.ndim > 1 and y_pred.shape[axis] == self.num_classes:
                return best_class(y_true, axis), best_class(y_pred, axis)
            if self.num_classes == 2:
                return y_true > 0.5, task.probabilities(y_pred) > 0.5
            return y_true, y_pred.round()
        actual = y_true if self.sparse_y_true else best_class(y_true, axis)
        return actual, y_pred if self.sparse_y_pred else best_class(y_pred, axis)

    def _compared(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        actual, predicted = self._classes(y_true, y_pred)
        hint = "For scores in place of class numbers, pass `sparse_y_pred=False` or `sparse_y_true=False`."
        actual = shaped_like(actual, predicted.shape, self.name, hint).long()
        mask = self._task.mask(y_true, y_pred)
        if self.ignore_class is not None:
            labels = y_true.reshape(actual.shape).long() if y_true.numel() == actual.numel() else actual
            mask = both(mask, labels != self.ignore_class)
        return actual, predicted.long(), mask

    def update_state(
        self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        y_true, y_pred, weight = self._tensors(y_true, y_pred, sample_weight)
        actual, predicted, mask = self._compared(y_true, y_pred)
        known = (actual.minimum(predicted) >= 0) & (actual.maximum(predicted) < self.num_classes)
        cells = blanked(actual * self.num_classes + predicted, known)
        weights = weights_for(cells, weight, both(mask, known))
        self.total_cm.view(-1).scatter_add_(0, cells.flatten(), weights.flatten())

    def result(self) -> Tensor:
        hits = self.total_cm.diagonal()
        union = (self.total_cm.sum(0) + self.total_cm.sum(1) - hits)[self.target_class_ids]
        scores = divide_or_zero(hits[self.target_class_ids], union)
        return self._reported(divide_or_zero(scores.sum(), (union > 0).sum()))


@registry.register("metrics")
class MeanIoU(IoU):
    """`IoU` over all classes."""

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: DType | None = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
    ):
        classes = range(arguments.integer("num_classes", num_classes))
        super().__init__(num_classes, classes, name, dtype, ignore_class, sparse_y_true, sparse_y_pred, axis)


@registry.register("metrics")
class BinaryIoU(IoU):
    """`IoU` for labels 0 and 1, where an output of at least `threshold` predicts 1."""

    def __init__(
        self,
        target_class_ids: Sequence[int] = (0, 1),
        threshold: float = 0.5,
        name: str | None = None,
        dtype: DType | None = None,
    ):
        super().__init__(2, target_class_ids, name, dtype)
        self.threshold = arguments.number("threshold", threshold)

    def _classes(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        actual = y_true > 0.5 if self._task.kind == "binary" else y_true
        return actual, self._task.probabilities(y_pred, [self.threshold]) >= self.threshold


@registry.register("metrics")
class OneHotIoU(IoU):
    """`IoU` for one-hot targets."""

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: DType | None = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ):
        super().__init__(num_classes, target_class_ids, name, dtype, ignore_class, False, sparse_y_pred, axis)


@registry.register("metrics")
class OneHotMeanIoU(MeanIoU):
    """`MeanIoU` for one-hot targets."""

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: DType | None = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ):
        super().__init__(num_classes, name, dtype, ignore_class, False, sparse_y_pred, axis)

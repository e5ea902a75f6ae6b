"""How often the prediction is the label."""

import warnings

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.core import arguments, registry, tags
from kerasish.core.propagation.masks import as_choices
from kerasish.core.tensors import DType, as_float64, to_tensor, torch_dtype
from kerasish.losses import checks
from kerasish.losses.weighting import as_labels, blanked, shaped_like
from kerasish.metrics.reduction import SampleMean
from kerasish.metrics.task import Task, best_class, has_class_axis


class _Matches(SampleMean):
    higher_is_better = True
    _form = "categorical"

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self._form in ("sparse", "categorical"):
            y_pred = as_choices(y_pred, self._task.axis)
        return self._matches(y_true, y_pred), self._task.mask(y_true, y_pred)


def _equal(y_true: Tensor, y_pred: Tensor, owner: str) -> Tensor:
    y_true = shaped_like(y_true, y_pred.shape, owner, "For class scores use 'sparse_categorical_accuracy'.")
    return (y_true.to(y_pred.dtype) if y_pred.is_floating_point() else y_true) == y_pred


def _same_side(y_true: Tensor, y_pred: Tensor, threshold: float, task: Task, owner: str) -> Tensor:
    predicted = task.probabilities(y_pred, [threshold]) > threshold
    if task.kind in (None, "quantity"):
        return _equal(y_true, predicted, owner)
    # The loss vouches for these as labels, be they smoothed, or -1 and 1.
    return torch.eq(*task.positives(y_true, predicted, owner))


def _hot_labels(y_true: Tensor, y_pred: Tensor, axis: int, owner: str) -> Tensor:
    _require_classes(y_pred, axis, owner)
    hint = "For integer labels use the form with 'sparse' in its name."
    return best_class(shaped_like(y_true, y_pred.shape, owner, hint), axis)


def _is_best(y_true: Tensor, y_pred: Tensor, axis: int, owner: str) -> Tensor:
    _require_classes(y_pred, axis, owner)
    return as_labels(y_true, y_pred.shape, axis, owner) == best_class(y_pred, axis)


def _is_among_best(y_true: Tensor, y_pred: Tensor, k: int, axis: int, owner: str) -> Tensor:
    _require_classes(y_pred, axis, owner)
    labels, scores = as_labels(y_true, y_pred.shape, axis, owner).long(), y_pred.movedim(axis, -1)
    safe = labels.clamp(0, scores.shape[-1] - 1)
    own = scores.gather(-1, safe.unsqueeze(-1))
    return ((scores <= own).sum(-1) > max(scores.shape[-1] - k, 0)) & (safe == labels)


def _is_listed(y_true: Tensor, y_pred: Tensor, k: int, owner: str) -> Tensor:
    return (as_labels(y_true, y_pred.shape, -1, owner).unsqueeze(-1) == y_pred[..., :k]).any(-1)


def _require_classes(y_pred: Tensor, axis: int, owner: str) -> None:
    if y_pred.shape[axis] == 1:
        raise ValueError(
            f"'{owner}' picks among several classes, but outputs of shape {tuple(y_pred.shape)} have one. "
            "Use 'binary_accuracy', or give the last layer one unit for each class."
        )


@registry.register("metrics", "acc")
class Accuracy(_Matches):
    """How often y_pred equals y_true. Given to `compile`, it reads scores and labels as the loss does."""

    has_threshold = True
    _form = "equal"

    def __init__(self, name: str | None = "accuracy", dtype: DType | None = None):
        super().__init__(name, dtype)

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        single = y_pred.ndim == 1 or y_pred.shape[task.axis] == 1
        whole = not y_pred.frac().any() if y_pred.is_floating_point() else True
        if has_class_axis(y_true, y_pred, task.axis):
            self._form = "sparse"
        elif not y_pred.is_floating_point() or (task.kind is None and whole and y_pred.max() > 1):
            self._form = "equal"
        elif single or task.kind == "binary" or (task.kind != "categorical" and _is_multi_hot(y_true)):
            self._form = "binary"
            task.refuse_raw_scores(y_pred, [0.5], self.name)
        else:
            self._form = "categorical"
        if task.kind in ("quantity", None) and self._form != "equal":
            self._check_labels(as_float64(blanked(y_true, tags.get_mask(y_pred))), single)

    def _check_labels(self, y_true: Tensor, single: bool) -> None:
        """Targets are in doubt when the loss is not one for classes."""
        hint = "Use a metric such as 'mae' for quantities."
        fractional = bool(y_true.frac().any())
        found = checks.first_outside(y_true, -1, 1)
        if single and fractional and found and self._task.kind == "quantity":
            raise ValueError(f"'{self.name}' needs class labels, but in the targets {found}. {hint}")
        if self._form == "binary":
            doubtful = bool(checks.first_outside(y_true, 0, 1, whole=True))
        else:
            excess = (y_true.sum(-1) - 1) * y_true.any(-1)
            doubtful = self._form == "categorical" and bool(excess.abs().max() > 0.01)
        if doubtful:
            warnings.warn(f"'{self.name}' says little here: the targets are not labels. {hint}", stacklevel=2)

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if self._form == "equal":
            return _equal(y_true, y_pred, self.name)
        if self._form == "binary":
            return _same_side(y_true, y_pred, 0.5, self._task, self.name)
        if self._form == "categorical":
            y_true = _hot_labels(y_true, y_pred, self._task.axis, self.name)
        return _is_best(y_true, y_pred, self._task.axis, self.name)


def _is_multi_hot(y_true: Tensor) -> bool:
    return not checks.first_outside(y_true, 0, 1, whole=True) and bool((y_true.sum(-1) > 1).any())


@registry.register("metrics")
class BinaryAccuracy(_Matches):
    """How often y_pred > `threshold` agrees with a label 0 or 1."""

    has_threshold = True
    _form = "binary"

    def __init__(
        self, name: str | None = "binary_accuracy", dtype: DType | None = None, threshold: float = 0.5
    ):
        super().__init__(name, dtype)
        self.threshold = arguments.number("threshold", threshold)

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        task.refuse_raw_scores(y_pred, [self.threshold], self.name)

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return _same_side(y_true, y_pred, self.threshold, self._task, self.name)


@registry.register("metrics")
class CategoricalAccuracy(_Matches):
    """How often the highest score is where the one-hot target has its 1."""

    def __init__(self, name: str | None = "categorical_accuracy", dtype: DType | None = None):
        super().__init__(name, dtype)

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        axis = self._task.axis
        return _is_best(_hot_labels(y_true, y_pred, axis, self.name), y_pred, axis, self.name)


@registry.register("metrics")
class SparseCategoricalAccuracy(_Matches):
    """How often the highest score is at the integer label."""

    def __init__(self, name: str | None = "sparse_categorical_accuracy", dtype: DType | None = None):
        super().__init__(name, dtype)

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return _is_best(y_true, y_pred, self._task.axis, self.name)


@registry.register("metrics")
class TopKCategoricalAccuracy(_Matches):
    """How often fewer than `k` classes score higher than that of the one-hot target."""

    def __init__(
        self, k: int = 5, name: str | None = "top_k_categorical_accuracy", dtype: DType | None = None
    ):
        super().__init__(name, dtype)
        self.k = arguments.integer("k", k)

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        axis = self._task.axis
        return _is_among_best(_hot_labels(y_true, y_pred, axis, self.name), y_pred, self.k, axis, self.name)


@registry.register("metrics")
class SparseTopKCategoricalAccuracy(_Matches):
    """How often fewer than `k` classes score higher than the integer label.

    With `from_sorted_ids`, y_pred lists classes, the best first, in place of scores.
    """

    def __init__(
        self,
        k: int = 5,
        name: str | None = "sparse_top_k_categorical_accuracy",
        dtype: DType | None = None,
        from_sorted_ids: bool = False,
    ):
        super().__init__(name, dtype)
        self.k = arguments.integer("k", k)
        self.from_sorted_ids = from_sorted_ids

    def _matches(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if self.from_sorted_ids:
            return _is_listed(y_true, y_pred, self.k, self.name)
        return _is_among_best(y_true, y_pred, self.k, self._task.axis, self.name)


def _tensors(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> tuple[Tensor, Tensor]:
    y_pred = to_tensor(y_pred)
    return to_tensor(y_true, device=y_pred.device), y_pred


@registry.register("metrics")
def binary_accuracy(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, threshold: float = 0.5) -> Tensor:
    """Return 1 for each output for which y_pred > `threshold` is the label, else 0."""
    y_true, y_pred = _tensors(y_true, y_pred)
    return _same_side(y_true, y_pred, threshold, Task(), "binary_accuracy").to(torch_dtype(None))


@registry.register("metrics")
def categorical_accuracy(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return 1 for each sample whose highest score is where its one-hot target has its 1, else 0."""
    y_true, y_pred = _tensors(y_true, y_pred)
    return sparse_categorical_accuracy(_hot_labels(y_true, y_pred, -1, "categorical_accuracy"), y_pred)


@registry.register("metrics")
def sparse_categorical_accuracy(y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
    """Return 1 for each sample whose highest score is at its integer label, else 0."""
    y_true, y_pred = _tensors(y_true, y_pred)
    return _is_best(y_true, y_pred, -1, "sparse_categorical_accuracy").to(torch_dtype(None))


@registry.register("metrics")
def top_k_categorical_accuracy(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, k: int = 5) -> Tensor:
    """Return 1 for each sample whose one-hot target is among the `k` highest scores, else 0."""
    y_true, y_pred = _tensors(y_true, y_pred)
    labels = _hot_labels(y_true, y_pred, -1, "top_k_categorical_accuracy")
    return sparse_top_k_categorical_accuracy(labels, y_pred, k)


@registry.register("metrics")
def sparse_top_k_categorical_accuracy(
    y_true: npt.ArrayLike, y_pred: npt.ArrayLike, k: int = 5, from_sorted_ids: bool = False
) -> Tensor:
    """Return 1 for each sample whose integer label is among the `k` highest scores, else 0."""
    (y_true, y_pred), name = _tensors(y_true, y_pred), "sparse_top_k_categorical_accuracy"
    k = arguments.integer("k", k)
    if from_sorted_ids:
        return _is_listed(y_true, y_pred, k, name).to(torch_dtype(None))
    return _is_among_best(y_true, y_pred, k, -1, name).to(torch_dtype(None))

"""Running sums and means: of values as they come, or of a function of targets and outputs."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import losses
from kerasish.core import registry, tags
from kerasish.core.tags import copied
from kerasish.core.tensors import DType, off_mps, to_tensor
from kerasish.losses.builtin import CLASS_OF_FUNCTION, BuiltinLoss
from kerasish.losses.crossentropy import Crossentropy
from kerasish.losses.weighting import (
    blanked,
    both,
    divide_or_zero,
    mask_for,
    paired,
    without_trailing_ones,
)
from kerasish.losses.wrappers import name_of, takes_outputs_first
from kerasish.metrics.metric import Metric
from kerasish.metrics.task import Task, weights_for


@registry.register("metrics")
class Sum(Metric):
    """The weighted sum of the values."""

    def __init__(self, name: str | None = "sum", dtype: DType | None = None):
        super().__init__(dtype, name)
        self.total = self._accumulator("total")

    def update_state(self, values: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None) -> None:
        values, weight, mask = _values_weight_mask(values, sample_weight, self._device)
        self.total.add_((blanked(values, mask) * weights_for(values, weight, mask)).sum())

    def result(self) -> Tensor:
        return self._reported(self.total)


@registry.register("metrics")
class Mean(Metric):
    """The weighted mean of the values, `total` / `count`, and 0 before the first.

    >>> float(Mean()([1, 3], sample_weight=[3, 1]))
    1.5
    """

    def __init__(self, name: str | None = "mean", dtype: DType | None = None):
        super().__init__(dtype, name)
        self.total = self._accumulator("total")
        self.count = self._accumulator("count")

    def update_state(self, values: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None) -> None:
        self._add(*_values_weight_mask(values, sample_weight, self._device))

    def _add(self, values: Tensor, weight: Tensor | None, mask: Tensor | None) -> None:
        """A sample is a row, or a time step where the weights or the mask tell steps apart."""
        if values.numel() == 0:
            return
        depth = max(
            [1, *(len(without_trailing_ones(part.shape)) for part in (weight, mask) if part is not None)]
        )
        share = 1 / values.shape[depth:].numel()
        if weight is None and mask is None:
            self.total.add_(values.sum(dtype=torch.float64), alpha=share)
            self.count.add_(values.shape[:1].numel())
        else:
            weights = weights_for(values, weight, mask)
            self.total.add_((blanked(values, mask) * weights).sum(), alpha=share)
            self.count.add_(weights.sum(), alpha=share)

    def result(self) -> Tensor:
        return self._reported(divide_or_zero(self.total, self.count))


class SampleMean(Mean):
    """The mean of a value that `_values` computes for each sample."""

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the values and the mask of those that count."""
        raise NotImplementedError

    def update_state(  # type: ignore[override]
        self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> None:
        y_true, y_pred, weight = self._tensors(y_true, y_pred, sample_weight, self._device)
        values, mask = self._values(y_true, y_pred, weight)
        if values.ndim == 0 and weight is None and y_pred.ndim > 0:
            # One number for the whole batch stands for all its rows, so a short batch counts for less.
            values = values.expand(len(y_pred))
        self._add(off_mps(values), weight, None if mask is None else off_mps(mask))


class LossMean(SampleMean):
    """The mean of a built-in loss."""

    higher_is_better: bool | None = False
    _loss: BuiltinLoss

    def __init_subclass__(cls, loss: Any = None, name: str | None = None, **kwargs: Any) -> None:
        """A metric without settings states its `loss` class, and its default `name` if that is not the loss's."""
        super().__init_subclass__(**kwargs)
        if loss is None:
            return
        default_name = name or loss().name

        def __init__(self: Any, name: str | None = default_name, dtype: DType | None = None) -> None:
            super(cls, self).__init__(name, dtype)
            self._loss = loss(name=self.name)

        __init__.__qualname__ = f"{cls.__name__}.__init__"
        cls.__init__ = __init__  # type: ignore[method-assign]

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        self._loss = following(self._loss, task, y_pred)

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._loss.sample_losses(y_true, y_pred, weight)


@registry.register("metrics")
class MeanMetricWrapper(SampleMean):
    """The mean of `fn(y_true, y_pred, **kwargs)`, which returns one value for each sample."""

    def __init__(
        self, fn: Callable[..., Any] | str, name: str | None = None, dtype: DType | None = None, **kwargs: Any
    ):
        self.fn = registry.lookup("metrics", fn) if isinstance(fn, str) else fn
        super().__init__(name or name_of(self.fn), dtype)
        self._keywords = kwargs
        self._loss: losses.Loss | None = None
        if inspect.isfunction(self.fn) and self.fn in CLASS_OF_FUNCTION:
            self._loss = CLASS_OF_FUNCTION[self.fn](**kwargs)
        elif not kwargs and (isinstance(self.fn, losses.Loss) or takes_outputs_first(self.fn)):
            self._loss = losses.as_loss(self.fn)
        if self._loss is not None:
            self.higher_is_better = False

    @property
    def additive(self) -> bool:
        return super().additive and self._loss is not None and self._loss.averages_rows

    def follow(self, task: Task, y_true: Tensor, y_pred: Tensor) -> None:
        super().follow(task, y_true, y_pred)
        if isinstance(self._loss, BuiltinLoss) and not self._loss.is_custom:
            self._loss = following(self._loss, task, y_pred)

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self._loss is None:
            if y_pred.ndim == 1 and y_true.ndim == 2:
                y_pred = tags.with_mask(y_pred.unsqueeze(-1), tags.get_mask(y_pred))
            given = map(copied, paired(y_true, y_pred))
            values = to_tensor(self.fn(*given, **self._keywords), device=self._device)
            return values, both(mask_for(values, tags.get_mask(y_pred)), tags.get_mask(values))
        if self._loss.reduction == "sum" or type(self._loss).__call__ is not losses.Loss.__call__:
            return self._loss.measure(y_true, y_pred)[0], None
        return self._loss.sample_losses(y_true, y_pred, weight)

    def get_config(self) -> dict[str, Any]:
        # The function's keywords are the one thing that the signature does not name.
        keywords = self._keywords if type(self).__init__ is MeanMetricWrapper.__init__ else {}
        return super().get_config() | registry.serialize(keywords)


def following(loss: BuiltinLoss, task: Task, y_pred: Tensor) -> BuiltinLoss:
    """Return a cross-entropy or divergence that reads outputs and labels as the model's own loss does."""
    takes_logits = isinstance(loss, losses.KLDivergence) and task.logits and task.kind == "categorical"
    if not (takes_logits or isinstance(loss, Crossentropy)):
        return loss
    loss = copy.copy(loss)
    loss.from_logits = loss.from_logits or task.logits
    if loss.ignore_class is None and loss.target_kind == "sparse":
        loss.ignore_class = task.ignore_class
    loss.check_outputs(y_pred)
    return loss


def _values_weight_mask(
    values: npt.ArrayLike, weight: npt.ArrayLike | None, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    mask, weight = tags.get_mask(values), None if weight is None else to_tensor(weight, torch.float64, device)
    return to_tensor(values, torch.float64, device), weight, None if mask is None else off_mps(mask)

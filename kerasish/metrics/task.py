"""What a loss and a first batch say about how a model's targets and outputs are to be read."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kerasish.core import tags
from kerasish.losses import Loss, checks
from kerasish.losses.loss import TargetKind
from kerasish.losses.weighting import as_labels, blanked, both, leading, shaped_like, without_trailing_ones


class Task(NamedTuple):
    """The default stands for a metric used by itself, which takes its arguments as they come."""

    kind: TargetKind | None = None
    logits: bool = False
    axis: int = -1
    ignore_class: int | None = None
    # Whether a loss has shown how its outputs are meant, so that scores outside [0, 1] are no riddle.
    is_explained: bool = False

    @classmethod
    def of(cls, loss: Loss | None, y_true: Tensor, y_pred: Tensor) -> Self:
        """Follow the loss, and the shapes where the loss leaves a choice."""
        kind = loss.target_kind if loss else None
        axis = getattr(loss, "class_axis", -1)
        labelled = has_class_axis(y_true, y_pred, axis)
        if not labelled and kind == "sparse" and y_pred.ndim > 2 and has_class_axis(y_true, y_pred, 1):
            axis, labelled = 1, True
        softmax = checks.final_activation(y_pred) == "softmax"
        if labelled:
            kind = "sparse"
        elif kind == "sparse" or (kind in ("binary", None) and softmax):
            kind = "categorical"
        is_raw = checks.final_activation(y_pred) is None
        logits = loss is not None and bool(loss.from_logits) and is_raw
        return cls(kind, logits, axis, loss.ignore_class if loss and labelled else None, loss is not None)

    def probing(self, loss: Loss, y_true: Tensor, y_pred: Tensor) -> Self:
        """Find out whether a loss that does not say so takes logits, or scores that are positive above 0.

        It does if it prefers 2 and -2 to outputs that are exactly the labels, or if the labels are 1 and -1.
        """
        if self.logits or checks.final_activation(y_pred) or not y_pred.is_floating_point():
            return self
        is_single = y_pred.ndim == 1 or y_pred.shape[-1] == 1
        may_be_signs = is_single and self.kind in (None, "quantity")
        if may_be_signs and (y_true == -1).any() and (y_true.abs() == 1).all():
            return self._replace(kind="binary", logits=True)
        if loss.target_kind is not None:
            return self
        try:
            labels = self.positives(y_true, y_pred, loss.name)[0].movedim(-1, self.axis).reshape(y_pred.shape)
            exact, sure = (
                float(loss.measure(y_true, tags.with_mask(scores, tags.get_mask(y_pred)))[0])
                for scores in (labels.to(y_pred.dtype), 4 * labels.to(y_pred.dtype) - 2)
            )
        except Exception:  # It may need gradients, or probabilities. The step itself reports any real fault.
            return self
        if not (exact > 1e-3 and 0 <= sure < exact):
            return self
        is_one_hot = self.kind is None and not is_single and _ignores_shift(loss, y_true, y_pred)
        return self._replace(kind="categorical" if is_one_hot else self.kind, logits=True)

    def mask(self, y_true: Tensor, y_pred: Tensor) -> Tensor | None:
        """Return the mask of the samples that are neither padding nor of the ignored class."""
        if self.ignore_class is None:
            return tags.get_mask(y_pred)
        labels = as_labels(y_true, y_pred.shape, self.axis, "ignore_class").long()
        return both(tags.get_mask(y_pred), labels != self.ignore_class)

    def probabilities(self, y_pred: Tensor, thresholds: Sequence[float] = (0.5,)) -> Tensor:
        """Turn logits into probabilities, unless the thresholds are meant for logits, as 0 is."""
        y_pred = y_pred.to(torch.promote_types(y_pred.dtype, torch.float32))
        if not self.logits or not any(0 < threshold < 1 for threshold in thresholds):
            return y_pred
        exclusive = self.kind in ("sparse", "categorical")
        return y_pred.softmax(self.axis) if exclusive else y_pred.sigmoid()

    def ranks(self, y_pred: Tensor) -> Tensor:
        """Return probabilities in float64, which keep the order even of logits that a sigmoid would saturate."""
        scores = y_pred.double()
        if self.logits and self.kind not in ("sparse", "categorical"):
            central = scores.clamp(-20, 20)
            scores = central + (scores - central).asinh()
        return self.probabilities(scores)

    def positives(self, y_true: Tensor, y_pred: Tensor, owner: str) -> tuple[Tensor, Tensor]:
        """Return whether each output's target is "yes", and the outputs, both with the classes last."""
        if self.kind == "sparse":
            labels = as_labels(y_true, y_pred.shape, self.axis, owner).long()
            y_pred = y_pred.movedim(self.axis, -1)
            return labels.unsqueeze(-1) == torch.arange(y_pred.shape[-1], device=labels.device), y_pred
        hint = "Each output needs its own 0 or 1: `utils.to_categorical` makes those from integer labels."
        actual = shaped_like(y_true, y_pred.shape, owner, hint) > 0.5
        if y_pred.ndim < 2:
            return actual.reshape(-1), y_pred.reshape(-1)
        return actual.movedim(self.axis, -1), y_pred.movedim(self.axis, -1)

    def refuse_raw_scores(self, y_pred: Tensor, thresholds: Sequence[float], owner: str) -> None:
        """Refuse to apply thresholds for probabilities to scores that no loss has explained."""
        unexplained = not (self.is_explained or self.logits) and y_pred.is_floating_point()
        if unexplained and any(0 < t < 1 for t in thresholds) and (found := checks.first_improbable(y_pred)):
            raise ValueError(
                f"'{owner}' expects probabilities, but in the outputs {found}. Give `compile` the loss, "
                "which says whether those are logits, or give the metric `from_logits=True` or a threshold of 0."
            )


def _ignores_shift(loss: Loss, y_true: Tensor, y_pred: Tensor) -> bool:
    """Whether a loss sees only the differences within a row, as one that takes a softmax does."""
    return bool(
        torch.isclose(loss.measure(y_true, y_pred)[0], loss.measure(y_true, y_pred + 1)[0], rtol=1e-4)
    )


def has_class_axis(y_true: Tensor, y_pred: Tensor, axis: int) -> bool:
    """Whether there is one target for each row of several scores along `axis`."""
    if y_pred.ndim < 2 or y_pred.shape[axis] == 1:
        return False
    shape = list(y_pred.shape)
    shape[axis] = 1
    if list(y_true.shape) == shape:
        return True
    del shape[axis]
    return without_trailing_ones(y_true.shape) == without_trailing_ones(shape)


def best_class(scores: Tensor, axis: int = -1) -> Tensor:
    """Return the first position of the largest score. On a CPU, `max` finds it sooner than `argmax`."""
    return (scores.byte() if scores.dtype is torch.bool else scores).max(axis).indices


def weights_for(values: Tensor, weight: Tensor | None, mask: Tensor | None) -> Tensor:
    """Return a float64 weight for each of `values`, which is 0 for padding."""
    if weight is None:
        weight = values.new_ones((), dtype=torch.float64)
    return blanked(leading(weight, values.shape).expand_as(values), mask)

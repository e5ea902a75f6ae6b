"""Cross-entropies. They start from logits where those are known, and clip probabilities otherwise."""

import math

import torch.nn.functional as F
from torch import Tensor

from kerasish import config
from kerasish.core import arguments, registry, tags
from kerasish.core.propagation.logits import as_sigmoid
from kerasish.core.propagation.masks import as_choices
from kerasish.core.tensors import DType, off_mps
from kerasish.losses import checks
from kerasish.losses.builtin import BuiltinLoss, function_of
from kerasish.losses.loss import MEAN, TargetKind
from kerasish.losses.weighting import as_labels, blanked, both
from kerasish.ops.crossentropy import floored, log_odds, log_probabilities

# A common recipe for GANs adds noise to labels, which takes them a little outside [0, 1].
LABEL_NOISE = 0.25
_ONE_HOT_HINT = (
    "For integer labels use 'sparse_categorical_crossentropy', or make one-hot rows with "
    "`utils.to_categorical(y, num_classes)`. The last layer needs one unit for each class."
)


class Crossentropy(BuiltinLoss):
    """A loss on the probabilities along `axis` or, with `from_logits`, on the scores that they come from."""

    def __init__(
        self,
        from_logits: bool,
        label_smoothing: float,
        axis: int,
        reduction: str | None,
        name: str | None,
        dtype: DType | None,
    ):
        super().__init__(name, reduction, dtype)
        self.from_logits = arguments.one_of("from_logits", from_logits, (False, True))
        self.label_smoothing = arguments.number("label_smoothing", label_smoothing, 0, 1)
        self.axis = axis

    @property
    def class_axis(self) -> int:
        return self.axis

    def _smoothed(self, y_true: Tensor, classes: int) -> Tensor:
        share = self.label_smoothing
        return y_true * (1 - share) + share / classes if share else y_true


class BinaryLoss(Crossentropy):
    """A loss on independent yes-or-no outputs, whose formula takes logits."""

    target_kind = "binary"
    _activation = "sigmoid"
    _elementwise = True
    _shape_hint = (
        "Each unit needs its own 0 or 1: for two classes use one unit, and for one class out of several use "
        "'sparse_categorical_crossentropy' with labels or 'categorical_crossentropy' with one-hot rows."
    )

    def _operands(self, y_true: Tensor, y_pred: Tensor, split: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        if (logits := tags.get_logits(y_pred, None)) and logits.activation == "softmax":
            y_pred = tags.with_logits(tags.copied(y_pred), tags.Logits(as_sigmoid(y_pred, logits), "sigmoid"))
        return super()._operands(y_true, y_pred, split)

    def _scores(self, outputs: Tensor, are_logits: bool, mask: Tensor | None) -> Tensor:
        return log_odds(blanked(outputs, mask), are_logits)

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if found := checks.first_outside(y_true, -LABEL_NOISE, 1 + LABEL_NOISE, first_row):
            raise ValueError(
                f"'{self.name}' needs targets from 0 to 1, but {found}. Label two classes 0 and 1, "
                "scale pixel values to that range, or use 'sparse_categorical_crossentropy' for more classes."
            )


class CategoricalLoss(Crossentropy):
    """A loss on one class out of several, whose formula takes the logarithms of the probabilities."""

    target_kind: TargetKind = "categorical"
    _activation = "softmax"
    _shape_hint = _ONE_HOT_HINT

    def _aligned(self, y_true: Tensor, shape: tuple[int, ...]) -> Tensor:
        self._require_classes(shape)
        return super()._aligned(y_true, shape)

    def _operands(self, y_true: Tensor, y_pred: Tensor, split: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        return super()._operands(y_true, as_choices(y_pred, self.axis, self.from_logits), split)

    def _check_targets(self, y_true: Tensor, shape: tuple[int, ...], mask: Tensor | None, row: int) -> None:
        is_choice = mask is not None and mask.ndim == len(shape)
        super()._check_targets(y_true, shape, None if is_choice else mask, row)

    def _require_classes(self, shape: tuple[int, ...]) -> None:
        if shape[self.axis] == 1:
            raise ValueError(
                f"'{self.name}' is always 0 on outputs of shape {tuple(shape)}, which have one class. "
                "Give the last layer one unit for each class, or use 'sigmoid' with 'binary_crossentropy'."
            )

    def _scores(self, outputs: Tensor, are_logits: bool, mask: Tensor | None) -> Tensor:
        return log_probabilities(outputs if are_logits else blanked(outputs, mask), are_logits)


class SparseLoss(CategoricalLoss):
    """A categorical loss whose targets are the numbers of classes."""

    target_kind = "sparse"

    def _aligned(self, y_true: Tensor, shape: tuple[int, ...]) -> Tensor:
        self._require_classes(shape)
        return as_labels(y_true, shape, self.axis, self.name)

    def _targets(self, y_true: Tensor, outputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        labels = y_true.long()
        if self.ignore_class is not None:
            mask = both(mask, labels != self.ignore_class)
        return blanked(labels, mask), mask

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if self.ignore_class is not None:
            y_true = off_mps(y_true)
            y_true = blanked(y_true, y_true.double() != self.ignore_class)
        checks.check_labels(y_true, classes, self.name, first_row)


@registry.register("losses")
class BinaryCrossentropy(BinaryLoss):
    """-mean(y log p + (1 - y) log(1 - p)). `label_smoothing` moves the targets y towards ½."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "binary_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        targets = self._smoothed(y_true, 2)
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, self._smoothed(y_true, 2))


@registry.register("losses")
class CategoricalCrossentropy(CategoricalLoss):
    """-sum(y log p), for one-hot or soft targets y. `label_smoothing` moves them towards uniform."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = MEAN,
        name: str | None = "categorical_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        return -(self._smoothed(y_true, scores.shape[-1]) * floored(scores)).sum(-1)

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        total = self._smoothed(y_true, scores.shape[-1]).flatten().dot(floored(scores).flatten())
        return total * (-scores.shape[-1] / scores.numel())


@registry.register("losses")
class SparseCategoricalCrossentropy(SparseLoss):
    """-log p[label], for integer labels. Those equal to `ignore_class` count as padding."""

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: str | None = MEAN,
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str | None = "sparse_categorical_crossentropy",
        dtype: DType | None = None,
    ):
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.ignore_class = ignore_class

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        values, share = -scores.gather(-1, y_true.unsqueeze(-1)).squeeze(-1), self.label_smoothing
        return values * (1 - share) - scores.mean(-1) * share if share else values

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        if self.label_smoothing:
            return super()._mean(y_true, scores)
        if scores.ndim > 2:
            y_true, scores = y_true.flatten(), scores.flatten(end_dim=-2)
        return F.nll_loss(scores, y_true)


@registry.register("losses")
class KLDivergence(BuiltinLoss, name="kl_divergence"):
    """sum(y_true log(y_true / y_pred)), with both clipped to [epsilon, 1] unless the logits are known."""

    target_kind = "categorical"
    _activation = "softmax"
    _shape_hint = _ONE_HOT_HINT

    def _scores(self, outputs: Tensor, are_logits: bool, mask: Tensor | None) -> Tensor:
        if are_logits:
            return outputs.log_softmax(-1).nan_to_num(math.nan, neginf=math.log(config.epsilon()))
        return blanked(outputs, mask).clamp(config.epsilon(), 1).log()

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        y_true = y_true.clamp(config.epsilon(), 1)
        return (y_true * (y_true.log() - scores)).sum(-1)

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        if found := checks.first_outside(y_true, -1e-4, 1 + 1e-4, first_row):
            raise ValueError(
                f"'{self.name}' needs targets that are probabilities, but {found}. "
                "Divide each row by its sum, or apply a softmax to raw scores."
            )


binary_crossentropy = function_of(BinaryCrossentropy, "bce")
categorical_crossentropy = function_of(CategoricalCrossentropy)
sparse_categorical_crossentropy = function_of(SparseCategoricalCrossentropy)
kl_divergence = function_of(KLDivergence, "kld")

"""Metrics that are the mean of a loss over all samples."""

from torch import Tensor

from kerasish import losses
from kerasish.core import registry
from kerasish.core.tensors import DType
from kerasish.losses.weighting import divide_or_zero
from kerasish.metrics.reduction import LossMean


@registry.register("metrics")
class MeanSquaredError(LossMean, loss=losses.MeanSquaredError):
    """The mean of `losses.MeanSquaredError`."""


@registry.register("metrics")
class MeanAbsoluteError(LossMean, loss=losses.MeanAbsoluteError):
    """The mean of `losses.MeanAbsoluteError`."""


@registry.register("metrics")
class MeanAbsolutePercentageError(LossMean, loss=losses.MeanAbsolutePercentageError):
    """The mean of `losses.MeanAbsolutePercentageError`."""


@registry.register("metrics")
class MeanSquaredLogarithmicError(LossMean, loss=losses.MeanSquaredLogarithmicError):
    """The mean of `losses.MeanSquaredLogarithmicError`."""


@registry.register("metrics")
class LogCoshError(LossMean, loss=losses.LogCosh, name="logcosh"):
    """The mean of `losses.LogCosh`."""


@registry.register("metrics")
class Poisson(LossMean, loss=losses.Poisson):
    """The mean of `losses.Poisson`."""


@registry.register("metrics")
class KLDivergence(LossMean, loss=losses.KLDivergence):
    """The mean of `losses.KLDivergence`."""


@registry.register("metrics")
class Hinge(LossMean, loss=losses.Hinge):
    """The mean of `losses.Hinge`."""


@registry.register("metrics")
class SquaredHinge(LossMean, loss=losses.SquaredHinge):
    """The mean of `losses.SquaredHinge`."""


@registry.register("metrics")
class CategoricalHinge(LossMean, loss=losses.CategoricalHinge):
    """The mean of `losses.CategoricalHinge`."""


@registry.register("metrics")
class RootMeanSquaredError(LossMean, loss=losses.MeanSquaredError, name="root_mean_squared_error"):
    """The square root of the mean squared error over all samples."""

    def result(self) -> Tensor:
        return self._reported(divide_or_zero(self.total, self.count).sqrt())


@registry.register("metrics")
class CosineSimilarity(LossMean):
    """The mean cosine of the angle between y_true and y_pred along `axis`. The loss is its negative."""

    higher_is_better = True

    def __init__(self, name: str | None = "cosine_similarity", dtype: DType | None = None, axis: int = -1):
        super().__init__(name, dtype)
        self.axis = axis
        self._loss = losses.CosineSimilarity(axis, name=self.name)

    def _values(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        values, mask = super()._values(y_true, y_pred, weight)
        return -values, mask


@registry.register("metrics")
class BinaryCrossentropy(LossMean):
    """The mean of `losses.BinaryCrossentropy`."""

    def __init__(
        self,
        name: str | None = "binary_crossentropy",
        dtype: DType | None = None,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
    ):
        super().__init__(name, dtype)
        self.from_logits = from_logits
        self._loss = losses.BinaryCrossentropy(from_logits, label_smoothing, name=self.name)
        self.label_smoothing = self._loss.label_smoothing


@registry.register("metrics")
class CategoricalCrossentropy(LossMean):
    """The mean of `losses.CategoricalCrossentropy`."""

    def __init__(
        self,
        name: str | None = "categorical_crossentropy",
        dtype: DType | None = None,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
    ):
        super().__init__(name, dtype)
        self.from_logits = from_logits
        self.axis = axis
        self._loss = losses.CategoricalCrossentropy(from_logits, label_smoothing, axis=axis, name=self.name)
        self.label_smoothing = self._loss.label_smoothing


@registry.register("metrics")
class SparseCategoricalCrossentropy(LossMean):
    """The mean of `losses.SparseCategoricalCrossentropy`."""

    def __init__(
        self,
        name: str | None = "sparse_categorical_crossentropy",
        dtype: DType | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
    ):
        super().__init__(name, dtype)
        self.from_logits = from_logits
        self.ignore_class = ignore_class
        self.axis = axis
        self._loss = losses.SparseCategoricalCrossentropy(
            from_logits, ignore_class, axis=axis, name=self.name
        )

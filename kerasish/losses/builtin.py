"""What the built-in losses share, so that each of them states little more than its formula."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy.typing as npt
from torch import Tensor

from kerasish.core import registry, tags
from kerasish.core.names import snake_case
from kerasish.core.tensors import DType, Shape, to_tensor
from kerasish.losses import checks
from kerasish.losses.loss import MEAN, Loss, reduce_values
from kerasish.losses.weighting import blanked, mask_for, shaped_like
from kerasish.ops.crossentropy import best_source
from kerasish.ops.dispatch import operation

_Function = Callable[..., Tensor]
CLASS_OF_FUNCTION: dict[_Function, type["BuiltinLoss"]] = {}


class BuiltinLoss(Loss):
    """A loss given by `_formula`, which gets targets and scores that are aligned and free of padding."""

    # Whether each output is compared with its own target, so that it could stand as a sample by itself.
    _elementwise = False
    # The activation whose logits the formula can start from. Such a loss needs probabilities otherwise.
    _activation: Literal["sigmoid", "softmax"] | None = None
    _shape_hint = ""

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        """A loss without settings states its default `name`, and gets the usual constructor."""
        super().__init_subclass__(**kwargs)

        def __init__(
            self: Any, reduction: str | None = MEAN, name: str | None = name, dtype: DType | None = None
        ) -> None:
            super(cls, self).__init__(name, reduction, dtype)

        if name is not None:
            __init__.__qualname__ = f"{cls.__name__}.__init__"
            cls.__init__ = __init__  # type: ignore[method-assign, assignment]

    @property
    def class_axis(self) -> int:
        """Internal. The axis of the outputs that the formula sees as the last."""
        return -1

    def _formula(self, y_true: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def _mean(self, y_true: Tensor, scores: Tensor) -> Tensor:
        """The mean of `_formula`, for which some losses have a single kernel."""
        return self._formula(y_true, scores).mean()

    def _scores(self, outputs: Tensor, are_logits: bool, mask: Tensor | None) -> Tensor:
        """Turn the outputs into what the formula takes."""
        return blanked(outputs, mask)

    def _aligned(self, y_true: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Shape the targets for outputs of `shape`, with the class axis last, or refuse them."""
        return _last(shaped_like(y_true, shape, self.name, self._shape_hint), self.class_axis)

    def _targets(self, y_true: Tensor, outputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the targets in the formula's type, and the mask of those that count."""
        return blanked(y_true.to(outputs.dtype), mask), mask

    def _check_values(self, y_true: Tensor, classes: int, first_row: int) -> None:
        """Refuse aligned targets that make no sense for this loss."""

    def _operands(self, y_true: Tensor, y_pred: Tensor, split: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the formula's arguments and their mask. `split` makes a sample of each single output."""
        outputs, are_logits = best_source(y_pred, self.from_logits, self._activation, self.class_axis)
        outputs = self._as_float(outputs)
        if split:
            y_true = shaped_like(y_true, outputs.shape, self.name, self._shape_hint).unsqueeze(-1)
            outputs = outputs.unsqueeze(-1)
        else:
            y_true, outputs = self._aligned(y_true, outputs.shape), _last(outputs, self.class_axis)
        y_true, mask = self._targets(y_true, outputs, tags.get_mask(y_pred))
        return y_true, self._scores(outputs, are_logits, mask), mask

    def _splits(self, y_pred: Tensor, weight: Tensor | None) -> bool:
        """Whether the outputs' last axis runs over samples: rows, or steps with their own mask or weight."""
        if not self._elementwise:
            return False
        mask = tags.get_mask(y_pred)
        weighted = weight is not None and weight.shape == y_pred.shape and y_pred.shape[-1:] != (1,)
        return y_pred.ndim <= 1 or weighted or (mask is not None and mask.ndim == y_pred.ndim)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Return the loss of each sample, with zeros and a mask for padding and ignored labels."""
        split = self._elementwise and y_pred.ndim == 1 and y_true.ndim == 2
        y_true, scores, mask = self._operands(y_true, y_pred, split)
        values = self._formula(y_true, scores)
        mask = mask_for(values, mask)
        return tags.with_mask(blanked(values, mask), mask)

    def sample_losses(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_custom:
            return super().sample_losses(y_true, y_pred, sample_weight)
        y_true, scores, mask = self._operands(y_true, y_pred, self._splits(y_pred, sample_weight))
        values = self._formula(y_true, scores)
        return values, mask_for(values, mask)

    def _reduced(
        self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_custom:
            return super()._reduced(y_true, y_pred, weight, reduction)
        y_true, scores, mask = self._operands(y_true, y_pred, self._splits(y_pred, weight))
        if weight is None and mask is None and reduction not in ("sum", "none") and scores.numel() > 0:
            return self._mean(y_true, scores), None
        values = self._formula(y_true, scores)
        return reduce_values(values, mask_for(values, mask), weight, reduction)

    def check_targets(
        self, y_true: Tensor, output_shape: Shape, mask: Tensor | None = None, first_row: int = 0
    ) -> None:
        if type(self).call is BuiltinLoss.call and type(self).__call__ is Loss.__call__:
            shape = complete_shape(output_shape, y_true)
            self._check_targets(y_true, shape, mask, first_row)

    def _check_targets(self, y_true: Tensor, shape: tuple[int, ...], mask: Tensor | None, row: int) -> None:
        if self._elementwise and len(shape) == 1:
            shape = (*shape, 1)
        self._check_values(blanked(self._aligned(y_true, shape), mask), shape[self.class_axis], row)

    def check_outputs(self, y_pred: Tensor) -> None:
        self._check_outputs(y_pred, self.class_axis)

    def _check_outputs(self, y_pred: Tensor, axis: int | None) -> None:
        """With an `axis`, the outputs are a model's, and what they look like counts as evidence too."""
        checks.check_softmax_width(y_pred)
        if self.from_logits and self._activation is not None:
            checks.check_raw_scores(y_pred, self.name, "pass `from_logits=False`", axis)
        elif self._activation and not tags.get_logits(y_pred):
            found = checks.first_improbable(y_pred)
            if not found and (axis is None or not checks.are_unbounded(y_pred)):
                return
            found = found or "nothing keeps the last layer's values in that range"
            option = ", or pass `from_logits=True` to the loss" if "from_logits" in vars(self) else ""
            raise ValueError(
                f"'{self.name}' expects probabilities from 0 to 1, but in the outputs {found}. "
                f"End the model with a '{self._activation}' activation{option}."
            )

    def _checked(self, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
        if self.is_custom:
            return super()._checked(y_true, y_pred)
        y_pred = to_tensor(y_pred)
        y_pred = y_pred if y_pred.is_floating_point() else self._as_float(y_pred)
        y_true = to_tensor(y_true, device=y_pred.device)
        if y_pred.ndim > 0 and checks.can_read(y_true, y_pred):
            self._check_outputs(y_pred, None)
            self._check_targets(y_true, tuple(y_pred.shape), tags.get_mask(y_pred), 0)
        return y_true, y_pred

    def each(self, y_true: npt.ArrayLike, y_pred: npt.ArrayLike) -> Tensor:
        """Internal. Check arrays, lists or tensors, and return the loss of each sample: the function form."""
        return self.call(*self._checked(y_true, y_pred))


def function_of(kind: type[BuiltinLoss], *aliases: str, is_metric: bool = True) -> _Function:
    """Make and register the function form of a loss class. Like an operation, it takes symbolic tensors.

    After `y_true` and `y_pred` it takes the class's settings, apart from those of the base class `Loss`.
    """
    own = inspect.signature(kind.__init__).parameters.items()
    settings = inspect.Signature([p for key, p in own if key not in ("self", "reduction", "name", "dtype")])

    def function(y_true: npt.ArrayLike, y_pred: npt.ArrayLike, *args: Any, **kwargs: Any) -> Tensor:
        try:
            given = settings.bind(*args, **kwargs).arguments if args or kwargs else {}
        except TypeError as error:
            raise TypeError(f"`{function.__qualname__}`: {error}.") from None
        return kind(**given).each(y_true, y_pred)

    signature = inspect.signature(function)
    shown = [*list(signature.parameters.values())[:2], *settings.parameters.values()]
    vars(function)["__signature__"] = signature.replace(parameters=shown)
    function.__qualname__, function.__module__ = snake_case(kind.__name__), kind.__module__
    function.__doc__ = f"Return `{kind.__name__}` for each sample."
    public = registry.register("losses", *aliases)(operation(function, function.__qualname__, "losses"))
    CLASS_OF_FUNCTION[public] = kind
    return registry.register("metrics", *aliases)(public) if is_metric else public


def complete_shape(output_shape: Shape, y_true: Tensor) -> tuple[int, ...]:
    """Take the number of rows, and any other size that is not known, from the targets."""
    known = (None, *output_shape[1:])
    sizes = (*y_true.shape, *[1] * len(known))
    return tuple(sizes[axis] if size is None else size for axis, size in enumerate(known))


def _last(tensor: Tensor, axis: int) -> Tensor:
    return tensor if axis in (-1, tensor.ndim - 1) else tensor.movedim(axis, -1)

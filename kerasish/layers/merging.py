"""Layers that make one tensor from a list of them, and their function forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from kerasish import ops
from kerasish.core import propagation
from kerasish.core.propagation.masks import combined, derived
from kerasish.core.registry import register
from kerasish.core.tensors import Shape, dtype_name, widened
from kerasish.core.tree import Tree
from kerasish.layers.base import masking, shape_inference, symbolic
from kerasish.layers.base.broadcasting import common_shape, where_real, with_trailing_axes
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import is_size, shapes_of
from kerasish.layers.base.spec import Spec
from kerasish.ops.dispatch import axes_of

Masks = Sequence[Tensor | None]


class Merge(Layer):
    """Combines tensors element by element.

    Sizes of 1 broadcast, and an input of lower rank gains axes after its batch axis. A step of the result is
    padding if it is padding in every input that has a mask.
    """

    takes_two: ClassVar[bool] = False

    def build(self, input_shape: Tree) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Sequence[Tensor], mask: Masks | None = None) -> Tensor:
        if not isinstance(inputs, (list, tuple)) or not inputs or (self.takes_two and len(inputs) != 2):
            self._refuse_count(shapes_of(inputs))
        return self._merge(inputs, mask or [None] * len(inputs))

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: Tree) -> Shape:
        is_list = isinstance(input_shape, (list, tuple)) and input_shape
        if not is_list or (self.takes_two and len(input_shape) != 2):
            self._refuse_count(input_shape)
        if not all(isinstance(s, (list, tuple)) and all(map(is_size, s)) for s in input_shape):
            self._refuse_count(input_shape)
        return self._merged_shape([tuple(shape) for shape in input_shape])

    def _merged_shape(self, shapes: list[Shape]) -> Shape:
        rank = max(map(len, shapes))
        common = common_shape([_widened(shape, rank - len(shape)) for shape in shapes])
        if common is None:
            self._refuse("shapes that broadcast against each other", shapes)
        return common

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Masks | None = None) -> Tensor | None:
        return self._combined(_lined_up_masks(inputs, previous_mask or [None]), inputs)

    def _combined(self, masks: Masks, inputs: Sequence[Tensor]) -> Tensor | None:
        present = [mask for mask in masks if mask is not None]
        if "intersect" in self.mask_rules:
            return functools.reduce(torch.logical_and, present) if present else None
        rank = max([0, *(mask.ndim for mask in present)])
        # A mask of whole rows, or of a single step that is broadcast, says nothing about the other inputs.
        is_one_step = all(math.prod(mask.shape[1:]) == 1 for mask in present)
        is_broadcast = is_one_step and any(math.prod(x.shape[1:rank]) > 1 for x in _lined_up(inputs))
        if "literal" in self.mask_rules or rank < 2:
            return _union(masks)
        return None if is_broadcast else combined([derived(with_trailing_axes(m, rank), m) for m in present])

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not self.kerasish_class.knows_output_shape:
            return super().symbolic_outputs(args, kwargs)
        shape = self.compute_output_shape(shapes_of(args[0]))
        if not self.built:
            self.build_for(args, kwargs)
        # The type and the mask depend on all inputs but not on their sizes, so tiny ones tell.
        tiny = [Spec((2,) * x.ndim, dtype_name(x.dtype), masking.mask_rank(x)) for x in args[0]]
        sample = shape_inference.probe(self, (tiny,), {})
        return symbolic.KerasTensor(Spec(shape, sample.dtype, sample.mask_rank))

    def _refuse_count(self, shapes: Tree) -> NoReturn:
        self._refuse(f"one list of {'two ' * self.takes_two}tensors, as in layer([a, b])", shapes)

    def _refuse(self, expected: str, shapes: Tree) -> NoReturn:
        raise ValueError(f"Layer '{self.name}' ({type(self).__name__}) expects {expected}, but got {shapes}.")


def _widened(shape: Sequence[Any], axes: int) -> tuple[Any, ...]:
    return (*shape[:1], *[1] * axes, *shape[1:])


def _lined_up(inputs: Sequence[Tensor]) -> list[Tensor]:
    rank = max([x.ndim for x in inputs])
    return [x if x.ndim == rank else x.reshape(_widened(x.shape, rank - x.ndim)) for x in inputs]


def _lined_up_masks(inputs: Sequence[Tensor], masks: Masks) -> Masks:
    rank = max([x.ndim for x in inputs])
    return [
        None if mask is None else derived(mask.reshape(_widened(mask.shape, rank - x.ndim)).bool(), mask)
        for x, mask in zip(inputs, masks, strict=False)
    ]


def _union(masks: Masks) -> Tensor | None:
    """Where any input is real. An input without a mask is real everywhere."""
    present = [mask for mask in masks if mask is not None]
    if len(present) < len(masks):
        return None
    rank = max([mask.ndim for mask in present])
    return functools.reduce(torch.logical_or, [with_trailing_axes(mask, rank) for mask in present])


@register("layers")
class Add(Merge):
    """The sum of a list of tensors.

    >>> Add()([torch.ones(1, 2), torch.ones(1, 2)]).tolist()
    [[2.0, 2.0]]
    """

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        return functools.reduce(torch.add, _lined_up(inputs))


@register("layers")
class Subtract(Merge):
    """The first of two tensors minus the second."""

    takes_two = True

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        first, second = _lined_up(inputs)
        return first - second


@register("layers")
class Average(Merge):
    """The mean of a list of tensors."""

    casts_integers = True

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
        mean = functools.reduce(torch.add, map(widened, _lined_up(inputs))) / len(inputs)
        return mean.to(dtype) if dtype.is_floating_point else mean


@register("layers")
class Multiply(Merge):
    """The product of a list of tensors. Padding is left out, and where all are padding the result is zero."""

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        masks = _lined_up_masks(inputs, masks)
        factors = [where_real(mask, x, 1) for x, mask in zip(_lined_up(inputs), masks, strict=True)]
        return where_real(_union(masks), functools.reduce(torch.mul, factors))


def _extreme(pick: Callable[[Tensor, Tensor], Tensor], inputs: Sequence[Tensor], masks: Masks) -> Tensor:
    """Fold the inputs with `pick`. Where one of a pair is padding, the other stands in for it."""
    (best, *others), (seen, *other_masks) = _lined_up(inputs), _lined_up_masks(inputs, masks)
    for x, mask in zip(others, other_masks, strict=True):
        x = where_real(mask, x, best)
        best, seen = pick(where_real(seen, best, x), x), _union([seen, mask])
    return best


@register("layers")
class Maximum(Merge):
    """The largest of a list of tensors, element by element. Padding never wins."""

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        return _extreme(torch.maximum, inputs, masks)


@register("layers")
class Minimum(Merge):
    """The smallest of a list of tensors, element by element. Padding never wins."""

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        return _extreme(torch.minimum, inputs, masks)


@register("layers")
class Concatenate(Merge):
    """Joins a list of tensors along `axis`. Along the steps, their masks are joined too."""

    only_moves = True

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def build(self, input_shape: Tree) -> None:
        self.rows_are_independent = self.axis not in (0, -len(self.compute_output_shape(input_shape)))

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        return propagation.keeping_logits(torch.cat, list(inputs), self.axis)

    def _merged_shape(self, shapes: list[Shape]) -> Shape:
        (axis,) = axes_of(self.axis, len(shapes[0]))
        rest = common_shape([shape[:axis] + shape[axis + 1 :] for shape in shapes], broadcast=False)
        if rest is None or any(len(shape) != len(shapes[0]) for shape in shapes):
            self._refuse(f"shapes that differ only on axis {self.axis}", shapes)
        sizes = [size for shape in shapes if (size := shape[axis]) is not None]
        return *rest[:axis], sum(sizes) if len(sizes) == len(shapes) else None, *rest[axis:]

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Masks | None = None) -> Tensor | None:
        masks, axis = previous_mask or [None], self.axis % inputs[0].ndim
        rank = max([0 if mask is None else mask.ndim for mask in masks])
        if axis >= rank:
            return self._combined(masks, inputs)
        parts = [
            x.new_ones(x.shape[:rank], dtype=torch.bool)
            if mask is None
            else with_trailing_axes(mask, rank).expand(x.shape[:rank])
            for x, mask in zip(inputs, masks, strict=True)
        ]
        return torch.cat(parts, axis)


@register("layers")
class Dot(Merge):
    """For each sample, the products of two tensors summed over `axes`: one axis for both, or one for each.

    With `normalize`, both are first scaled to length 1 along those axes, which gives cosines.

    >>> Dot(axes=(2, 1))([torch.ones(8, 2, 3), torch.ones(8, 3, 4)]).shape
    torch.Size([8, 2, 4])
    """

    takes_two = True
    casts_integers = True
    mixes_steps = True

    def __init__(self, axes: int | Sequence[int], normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(axes, Sequence) and len(axes) != 2:
            raise ValueError(f"`axes` must be one axis or a pair, but got {axes!r}.")
        self.axes = tuple(axes) if isinstance(axes, Sequence) else axes
        self.normalize = normalize

    def _pair(self) -> tuple[int, ...]:
        return self.axes if isinstance(self.axes, tuple) else (self.axes, self.axes)

    def _merge(self, inputs: Sequence[Tensor], masks: Masks) -> Tensor:
        self._merged_shape([x.shape for x in inputs])
        x, y = [x.movedim(axis, -1) for x, axis in zip(inputs, self._pair(), strict=True)]
        if self.normalize:
            x, y = ops.normalize(x), ops.normalize(y)
        if x.ndim == y.ndim == 2:
            return (x * y).sum(1, keepdim=True)
        rows, columns = [t.reshape(t.shape[0], math.prod(t.shape[1:-1]), t.shape[-1]) for t in (x, y)]
        return torch.bmm(rows, columns.mT).view(*x.shape[:-1], *y.shape[1:-1])

    def _merged_shape(self, shapes: list[Shape]) -> Shape:
        (first, second), pair = shapes, self._pair()
        (i,), (j,) = axes_of(pair[0], len(first)), axes_of(pair[1], len(second))
        shared = common_shape([(first[0], first[i]), (second[0], second[j])], broadcast=False)
        if shared is None or 0 in (i, j):
            self._refuse(
                f"equal batches, and equal sizes on axes {pair}, which cannot be the batch's", shapes
            )
        rest = (*first[1:i], *first[i + 1 :], *second[1:j], *second[j + 1 :])
        return shared[0], *(rest or (1,))

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: Masks | None = None) -> None:
        return None


def _function_form(kind: type[Merge]) -> Callable[..., Tree]:
    def function(inputs: Tree, **kwargs: Any) -> Tree:
        return kind(**kwargs)(inputs)

    function.__name__ = function.__qualname__ = kind.__name__.lower()
    function.__doc__ = f"Apply a new `{kind.__name__}` layer."
    return function


add = _function_form(Add)
subtract = _function_form(Subtract)
average = _function_form(Average)
multiply = _function_form(Multiply)
maximum = _function_form(Maximum)
minimum = _function_form(Minimum)


def concatenate(inputs: Tree, axis: int = -1, **kwargs: Any) -> Tree:
    """Apply a new `Concatenate` layer."""
    return Concatenate(axis, **kwargs)(inputs)


def dot(inputs: Tree, axes: int | Sequence[int] = -1, **kwargs: Any) -> Tree:
    """Apply a new `Dot` layer."""
    return Dot(axes, **kwargs)(inputs)

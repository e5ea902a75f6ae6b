"""Shapes, and nests of them."""

import numbers
from collections.abc import Callable

import torch

from kerasish.core import tree
from kerasish.core.tensors import Shape


def shapes_of(value: tree.Tree) -> tree.Tree:
    """Replace each tensor by its shape. A tuple of tensors gives a list, which no one takes for a shape."""
    if isinstance(value, (list, tuple)):
        return [shapes_of(item) for item in value]
    if isinstance(value, dict):
        return {key: shapes_of(item) for key, item in value.items()}
    return tuple(value.shape) if hasattr(value, "shape") else None


def is_size(value: object) -> bool:
    """Whether `value` can be a member of a shape."""
    return value is None or isinstance(value, (numbers.Integral, torch.SymInt))


def map_shapes(function: Callable[[Shape], object], shapes: tree.Tree) -> tree.Tree:
    """Apply `function` to each shape in a nest of shapes."""
    if isinstance(shapes, dict):
        return {key: map_shapes(function, shape) for key, shape in shapes.items()}
    if shapes is None:
        return None
    if all(map(is_size, shapes)):
        return function(tuple(shapes))
    return [map_shapes(function, shape) for shape in shapes]


def without_batch(shapes: tree.Tree) -> tree.Tree:
    """Replace the first size of each shape by None."""
    return map_shapes(lambda shape: (None, *shape[1:]) if shape else shape, shapes)

"""Nested lists, tuples and dicts, whose other members are the leaves. Dicts keep their own order."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any


def flatten(tree: Tree) -> list[Any]:
    """Return the leaves from left to right."""
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (list, tuple)):
        return [tree]
    return [leaf for branch in tree for leaf in flatten(branch)]


def map_structure(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, and to what stands at the same place in `others`."""
    if isinstance(tree, dict):
        return {key: map_structure(function, tree[key], *[other[key] for other in others]) for key in tree}
    if isinstance(tree, (list, tuple)):
        items = [map_structure(function, *branches) for branches in zip(tree, *others, strict=True)]
        if isinstance(tree, list):
            return items
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return function(tree, *others)


def pack_as(tree: Tree, leaves: Iterable[Any]) -> Tree:
    """Arrange `leaves` like `tree`: the inverse of `flatten`."""
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), tree)

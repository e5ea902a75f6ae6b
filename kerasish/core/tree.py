"""Nested lists, tuples and dicts, whose other members are the leaves. Dicts keep their own order."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any
_BRANCHES = (dict, list, tuple)


def flatten(tree: Tree) -> list[Any]:
    """Return the leaves from left to right."""
    if not isinstance(tree, _BRANCHES):
        return [tree]
    leaves = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, _BRANCHES):
            leaves += flatten(branch)
        else:
            leaves.append(branch)
    return leaves


def map_structure(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, and to what stands at the same place in `others`."""
    if not isinstance(tree, _BRANCHES):
        return function(tree, *others)
    if isinstance(tree, dict):
        return {key: map_structure(function, tree[key], *[other[key] for other in others]) for key in tree}
    if others:
        return like(
            tree, [map_structure(function, *branches) for branches in zip(tree, *others, strict=True)]
        )
    return like(tree, [map_structure(function, b) if isinstance(b, _BRANCHES) else function(b) for b in tree])


def map_present(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `function` to each leaf that is not None."""
    return map_structure(lambda leaf: None if leaf is None else function(leaf), tree)


def as_list(value: Tree) -> list[Any]:
    """Return the members of a list or a tuple, and anything else as the only member of a list."""
    return list(value) if isinstance(value, (list, tuple)) else [value]


def like(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """Return `items` as a list, a tuple or a named tuple: whichever `sequence` is."""
    if isinstance(sequence, list):
        return items
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)


def pack_as(tree: Tree, leaves: Iterable[Any]) -> Tree:
    """Arrange `leaves` like `tree`: the inverse of `flatten`."""
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), tree)

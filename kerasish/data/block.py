"""What a source hands to the loop, and Keras's ways of writing one batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kerasish.core.tree import Tree, flatten


class Block(NamedTuple):
    """`batches` consecutive batches of equal size, concatenated along axis 0.

    Each part is a tree of contiguous tensors, with text as NumPy arrays. They may share memory with the
    user's data, so they must not be written to, nor kept beyond the next read.
    """

    x: Tree
    y: Tree
    sample_weight: Tree
    batches: int

    @property
    def rows(self) -> int:
        """The number of rows in all batches together."""
        for leaf in flatten(self.y if self.x is None else self.x):
            if leaf is not None:
                return leaf.shape[0]
        return 0


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf that is not None, with the expression that reaches it, such as "x['age']"."""
    if isinstance(tree, (dict, list, tuple)):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(branch, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def unpack_x_y_sample_weight(data: Tree) -> tuple[Tree, Tree, Tree]:
    """Return `(x, y, sample_weight)` for a batch in any of its forms, with None for what it lacks.

    >>> unpack_x_y_sample_weight((1, 2))
    (1, 2, None)
    """
    if not isinstance(data, (tuple, list)):
        return data, None, None
    if not 1 <= len(data) <= 3:
        raise ValueError(
            f"Expected x, (x,), (x, y) or (x, y, sample_weight), but got a {type(data).__name__} of "
            f"{len(data)} items. Group several inputs or targets like this: ((x1, x2), y)."
        )
    x, y, sample_weight = (*data, None, None)[:3]
    return x, y, sample_weight


def pack_x_y_sample_weight(x: Tree, y: Tree = None, sample_weight: Tree = None) -> Tree:
    """Return the shortest form of a batch that `unpack_x_y_sample_weight` turns back into these three."""
    if sample_weight is not None:
        return x, y, sample_weight
    if y is not None:
        return x, y
    return (x,) if isinstance(x, (tuple, list)) else x

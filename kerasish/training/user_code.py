"""Which of a model's methods are the user's, and how batches are handed to such code."""

from typing import Any

from torch import nn

from kerasish.core import tree
from kerasish.core.registry import is_builtin
from kerasish.core.tags import copied
from kerasish.core.tree import Tree
from kerasish.data import pack_x_y_sample_weight
from kerasish.layers.base.forward_pass import may_write
from kerasish.layers.base.torch_modules import all_modules


def overrides(model: Any, *methods: str) -> bool:
    """Whether a subclass, or an assignment, has replaced any of these methods."""
    is_assigned = not vars(model).keys().isdisjoint(methods)
    return is_assigned or not (
        model.kerasish_class.is_builtin or all(is_builtin(getattr(type(model), name)) for name in methods)
    )


def own_copy(model: nn.Module, data: Tree) -> Tree:
    """Copy a batch if any code could change it in place, since it may be a view of the user's array."""
    return tree.map_structure(copied, data) if may_write(all_modules(model)) else data


def packed(batch: Tree) -> Tree:
    """Return a batch as a user's step expects it. Each gets its own tensors, which it may keep or change."""
    return pack_x_y_sample_weight(*tree.map_structure(copied, batch))

"""The names of the columns that a model was trained on, which also hold for models made from its layers."""

import weakref
from typing import Any

from torch import nn

from kerasish.data.frames import Columns

_read_by: weakref.WeakKeyDictionary[nn.Module, Columns] = weakref.WeakKeyDictionary()


def note_columns(model: Any, columns: Columns | None) -> None:
    """Remember the columns of a model or a classic network, if its data had any."""
    if columns:
        model._run.columns = columns
        if (first := _first_with_weights(model)) is not None:
            _read_by[first] = columns


def inherited_columns(model: nn.Module) -> Columns | None:
    """Return the order that a new model's first weights were trained in. It binds only a frame of those names."""
    first = _first_with_weights(model)
    if first is None or first not in _read_by:
        return None
    return {f"{name} of its layers": names for name, names in _read_by[first].items() if name[0] == "x"}


def _first_with_weights(model: nn.Module) -> nn.Module | None:
    return next((layer for layer in model.children() if next(layer.parameters(), None) is not None), None)

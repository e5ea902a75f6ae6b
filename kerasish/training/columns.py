"""The order of a frame's columns. Layers remember it too, so that it holds for every model made from them."""

from typing import Any

from torch import nn

from kerasish.core.owned import run_of
from kerasish.data.frames import Columns
from kerasish.layers.base.torch_modules import all_modules


def note_columns(model: Any, columns: Columns | None) -> None:
    """Remember the columns that a model or a classic network is trained on, if its data has any."""
    if columns:
        run_of(model).columns = columns
        first = next((part for part in all_modules(model) if any(part._parameters)), None)
        orders = [names for name, names in columns.items() if name[0] == "x"]
        if first is not None and orders and vars(first).get("trained_columns") != orders:
            vars(first)["trained_columns"] = orders


def remembered_by(module: nn.Module) -> dict[str, Any]:
    """Return the attributes in which one module keeps the names of columns and classes."""
    state = vars(module)
    return {
        name: state[name]
        for name in ("adapted_columns", "trained_columns", "trained_classes")
        if state.get(name)
    }


def known_columns(model: Any) -> Columns:
    """Return the model's own columns, and its layers' orders, which bind only a frame of just those names."""
    orders: list[list[str]] = []
    for state in map(vars, all_modules(model)):
        if "adapted_columns" in state or "trained_columns" in state:
            orders += filter(None, [state.get("adapted_columns"), *state.get("trained_columns", ())])
    return (run_of(model).columns or {}) | {f"x of a layer {n}": names for n, names in enumerate(orders)}

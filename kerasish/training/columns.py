"""The order of a frame's columns. Layers remember it too, so that it holds for every model made from them."""

from typing import Any

from kerasish.core.owned import names_known_to, remember_names, run_of
from kerasish.data.frames import Columns
from kerasish.layers.base.torch_modules import all_modules


def note_columns(model: Any, columns: Columns | None) -> None:
    """Remember the columns that a model or a classic network is trained on, if its data has any."""
    if columns:
        run_of(model).columns = columns
        first = next((part for part in all_modules(model) if any(part._parameters)), None)
        orders = [names for name, names in columns.items() if name[0] == "x"]
        if first is not None and orders:
            remember_names(first, trained_columns=orders)


def known_columns(model: Any) -> Columns:
    """Return the model's own columns, and its layers' orders, which bind only a frame of just those names."""
    orders: list[list[str]] = []
    for known in filter(None, map(names_known_to, all_modules(model))):
        orders += filter(None, [known.get("adapted_columns"), *known.get("trained_columns", ())])
    return (run_of(model).columns or {}) | {f"x of a layer {n}": names for n, names in enumerate(orders)}

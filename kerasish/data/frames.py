"""pandas frames and series, handled through their methods so that pandas is never imported."""

import collections
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kerasish.data.convert import TEXT_KINDS, is_instance_of, plain_array, text_at_fault
from kerasish.data.table import Rows, Table, lies_by_columns

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Columns: TypeAlias = dict[str, list[str]]
"""The column names of each frame, under the expression that reaches it: {"x": ["age", "height"]}."""


class FrameTable(Table):
    """A DataFrame of numbers, read in the column order that training used."""

    is_text = False

    def __init__(self, frame: "DataFrame", name: str, remembered: Columns | None) -> None:
        names = [str(column) for column in frame.columns]
        self.order = _column_order(names, name, remembered or {})
        self.columns = names if self.order is None else [names[place] for place in self.order]
        self.index = frame.index
        dtypes, given = set(), frame
        for place, dtype in enumerate(frame.dtypes):
            if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
                values = _numeric_column(frame.iloc[:, place], f"Column {names[place]!r} of {name}")
                if dtype.kind == "O":  # Objects and categories; pandas converts the rest block by block.
                    frame = frame.copy(deep=False) if frame is given else frame
                    frame.isetitem(place, values)
                dtype = values.dtype
            dtypes.add(dtype)
        self.dtype = np.result_type(bool, *dtypes)
        super().__init__(frame, name)

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * max(4, self.dtype.itemsize)

    def _is_slow_to_gather(self) -> bool:
        # A frame that wraps one array gives a view of it. Any other gives its cells column by column.
        return lies_by_columns(self.data.iloc[:2].to_numpy())

    def select(self, rows: Rows) -> np.ndarray:
        piece = self.data.iloc[rows]
        array = piece.to_numpy(self.dtype, **({"na_value": np.nan} if self.dtype.kind == "f" else {}))
        return array if self.order is None else array[:, self.order]


def in_order_of(names: list[str] | None, value: Any) -> Any:
    """Put a DataFrame that has just these columns in their order. Anything else is returned as it is."""
    if not (names and is_instance_of(value, "pandas", "DataFrame")):
        return value
    order = _column_order([str(column) for column in value.columns], "x", {"x elsewhere": names})
    return value if order is None else value.iloc[:, order]


def series_table(series: "Series", name: str, remembered: Columns | None) -> Table:
    """Return the table of a Series or an Index, which may hold text."""
    table = Table(_series_values(series, name), name)
    if name[0] == "x" and len(table.shape) == 1 and (width := len((remembered or {}).get(name, ()))) > 1:
        raise ValueError(
            f"{name} is a Series, but the model was trained on a frame of {width} columns. "
            f"For one row, pass frame.iloc[[row]], with two pairs of brackets."
        )
    table.index = getattr(series, "index", None)
    return table


def _series_values(series: "Series", name: str) -> np.ndarray:
    if not isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf" and series.hasnans:
        return series.to_numpy(np.float64, na_value=np.nan)
    return plain_array(series.to_numpy(), name)


def _numeric_column(column: "Series", name: str) -> np.ndarray:
    values = _series_values(column, name)
    if values.dtype.kind in TEXT_KINDS and len(values):
        raise TypeError(
            f"{name} holds text, such as {text_at_fault(values)}, where numbers are needed. Convert it "
            f"(pd.to_numeric), encode it (pd.get_dummies) or drop it. A model that reads text takes the column "
            f"on its own, or dict(frame) if it has an Input for each column."
        )
    if values.ndim != 1:
        raise TypeError(f"{name} holds an array in each cell. Pass it as an input of its own.")
    return values


def _column_order(names: list[str], name: str, remembered: Columns) -> list[int] | None:
    """Return where each column of training stands in this frame, or None to take it as it is."""
    expected = remembered.get(name)
    if expected is None:  # It may have come under another name, or have been given to a layer's `adapt`.
        others = (known for key, known in remembered.items() if key[0] == name[0])
        expected, *rivals = [known for known in others if sorted(known) == sorted(names)] or [names]
        if rival := next((known for known in rivals if known != expected), None):
            raise ValueError(
                f"Parts of the model were trained on the columns of {name} in different orders: {expected} and "
                f"{rival}. Give each part an input of its own, and pass it an array in its order."
            )
    if names == expected:
        return None
    have, need = collections.Counter(names), collections.Counter(expected)
    if have == need and len(have) == len(names):
        places = {column: place for place, column in enumerate(names)}
        return [places[column] for column in expected]
    # A frame made from a bare array has numbers for names, and is as positional as that array was.
    numbered = [str(place) for place in range(len(names))]
    if not name.startswith("x") or (numbered in (names, expected) and not have & need):
        return None
    changes = {"lacks": need - have, "adds": have - need}
    faults = [f"{fault} {list(columns)}" for fault, columns in changes.items() if columns]
    raise ValueError(
        f"{name} does not have the columns that the model was trained on: it "
        f"{' and '.join(faults) or 'has repeated names in another order'}. Pass the same columns, "
        f"or use .to_numpy() to match them by position."
    )


def require_same_row_order(tables: list[Table]) -> None:
    """Refuse pandas objects whose indexes say that one was reordered without the others."""
    labelled = [table for table in tables if table.index is not None]
    for other in labelled[1:]:
        first = labelled[0]
        if first.index.equals(other.index) or set(first.index) != set(other.index):
            continue
        if list(first.index) != list(other.index):  # Otherwise only their dtypes differ.
            raise ValueError(
                f"{first.name} and {other.name} have the same index labels in different orders, so it is "
                f"unclear which rows belong together. Pair them by label with "
                f"{other.name}.loc[{first.name}.index], or by position with {other.name}.to_numpy()."
            )

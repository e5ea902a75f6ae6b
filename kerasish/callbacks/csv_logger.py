"""A table of each epoch's logs."""

import csv
import os
from pathlib import Path
from typing import Any

from kerasish import processes
from kerasish.callbacks.base import Callback, Logs
from kerasish.files import PathLike, atomic_write
from kerasish.tensors import to_numpy


def _as_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _cell(value: object) -> str:
    array = to_numpy(value)
    return str(array.tolist()) if array.dtype.kind in "biuf" else _as_text(str(value))


class CSVLogger(Callback):
    """Write a row of logs after each epoch, below the file's earlier rows if `append`.

    A quantity that first appears in a later epoch gets a new column, and epochs without it hold "NA".
    """

    def __init__(self, filename: PathLike, separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but got {separator!r}.")
        self.filename = os.fspath(filename)
        self.separator = separator
        self.append = append
        self._start(keep=0)

    def _start(self, keep: int | None) -> None:
        """Begin with the first `keep` rows of the file, or with all of them."""
        self._columns: list[str] = ["epoch"]
        self._rows: list[dict[str, str]] = []
        self._file_is_current = False
        if keep == 0 or not os.path.isfile(self.filename):
            return
        with open(self.filename, newline="", encoding="utf-8-sig") as file:
            header, *rows = [row for row in csv.reader(file, delimiter=self.separator) if row] or [["epoch"]]
        if "epoch" not in header or len(set(header)) < len(header) or any(len(r) > len(header) for r in rows):
            raise ValueError(
                f"Cannot add to {self.filename!r}: expected one table with an 'epoch' column, separated by "
                f"{self.separator!r}. Check `separator`, or choose another file."
            )
        self._columns, self._rows = header, [dict(zip(header, row, strict=False)) for row in rows[:keep]]

    def get_state(self) -> dict[str, Any]:
        return {"rows": len(self._rows)}

    def set_state(self, state: dict[str, Any]) -> None:
        # Epochs after the backup will run again.
        self._start(keep=state["rows"])

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if processes.rank():
            return
        # The file is not emptied yet, since a restored backup may still want its rows.
        Path(self.filename).parent.mkdir(parents=True, exist_ok=True)
        open(self.filename, "a").close()
        self._start(keep=None if self.append else 0)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if processes.rank():
            return
        row = {_as_text(str(name)): _cell(value) for name, value in (logs or {}).items()}
        self._rows.append(row | {"epoch": str(epoch)})
        new_columns = sorted(row.keys() - self._columns)
        self._columns += new_columns
        if self._file_is_current and not new_columns:
            self._write(self.filename, "a", self._rows[-1:])
            return
        with atomic_write(self.filename) as temporary:
            self._write(temporary, "w", [{name: name for name in self._columns}, *self._rows])
        self._file_is_current = True

    def _write(self, path: PathLike, mode: str, rows: list[dict[str, str]]) -> None:
        with open(path, mode, newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, restval="NA", delimiter=self.separator).writerows(rows)

"""A table of each epoch's logs."""

import contextlib
import csv
import io
import os
import warnings
from pathlib import Path
from typing import Any, TypeAlias

from kerasish import processes
from kerasish.callbacks.base import Callback, Logs
from kerasish.core.files import NotReplacedError, PathLike, atomic_write, locked, patiently
from kerasish.core.tensors import to_numpy

Row: TypeAlias = dict[str, str]


def _as_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _cell(value: object) -> str:
    array = to_numpy(value)
    return str(array.tolist()) if array.dtype.kind in "biuf" else _as_text(str(value))


class CSVLogger(Callback):
    """Write a row of logs after each epoch, below the file's earlier rows if `append`.

    A quantity that first appears in a later epoch gets a new column, and epochs without it hold "NA". With
    `append`, several runs may write to one file at the same time. While another program holds the file, as a
    spreadsheet does on Windows, the table is kept beside it with a warning.
    """

    def __init__(self, filename: PathLike, separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but got {separator!r}.")
        self.filename = os.fspath(filename)
        self.separator = separator
        self.append = append
        self._reset()

    def _reset(self) -> None:
        self._columns = ["epoch"]
        # The rows in the file when this run last looked, and how many of those are its own.
        self._count = self._written = 0
        # The file as this run left it. Anything else means that another has written to it.
        self._stamp: tuple[int, ...] | None = None
        self._empties_file = not self.append
        # After a backup is restored: the rows that are younger, and may be those of epochs that run again.
        self._younger: list[Row] = []
        # More than one only while another program holds the file.
        self._unwritten: list[Row] = []

    def _read(self) -> tuple[list[Row], bool]:
        """Return the file's rows, and whether another can simply follow them."""
        text = ""
        if not self._empties_file and os.path.isfile(self.filename):
            text = patiently(Path(self.filename).read_bytes).decode("utf-8-sig")
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=self.separator)
        header, *rows = [row for row in lines if row] or [["epoch"]]
        if "epoch" not in header or len(set(header)) < len(header) or any(len(r) > len(header) for r in rows):
            raise ValueError(
                f"Cannot add to {self.filename!r}: expected one table with an 'epoch' column, separated by "
                f"{self.separator!r}. Check `separator`, or choose another file."
            )
        self._columns, self._count = header, len(rows)
        return [dict(zip(header, row, strict=False)) for row in rows], bool(text.strip()) and text[-1] == "\n"

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        return locked(self.filename) if self.append else contextlib.nullcontext()

    def get_state(self) -> dict[str, Any]:
        return {"rows": self._count, "written": self._written}

    def set_state(self, state: dict[str, Any]) -> None:
        if processes.rank() or not (state["rows"] or self.append):
            return
        self._empties_file, self._stamp = False, None
        self._written = state.get("written", state["rows"])
        with self._locked():
            rows = self._read()[0]
            epochs = [row.get("epoch", "") for row in rows]
            counts_on = all(map(str.isdecimal, epochs)) and sorted(set(epochs), key=int) == epochs
            self._younger = rows[state["rows"] :]
            # Rows are removed only from a file that no other run has written to.
            if self._younger and self._written == state["rows"] > 0 and counts_on:
                self._rewrite(rows[: state["rows"]])
                self._younger = []

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if processes.rank():
            return
        # The file is not emptied yet, since a restored backup may still want its rows.
        Path(self.filename).parent.mkdir(parents=True, exist_ok=True)
        self._reset()
        with self._locked():
            patiently(lambda: open(self.filename, "a").close())
            self._read()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if processes.rank():
            return
        row = {_as_text(str(name)): _cell(value) for name, value in (logs or {}).items()}
        row["epoch"] = str(epoch)
        self._written += 1
        # A resumed run repeats its loss exactly, though not a logged time.
        names = ("epoch", "loss") if "loss" in row else row
        for earlier in self._younger:
            if all(earlier.get(name) == row[name] for name in names):
                self._younger.remove(earlier)
                return
        self._unwritten.append(row)
        self._flush()

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._unwritten:
            self._flush()

    def _flush(self) -> None:
        with self._locked():
            if len(self._unwritten) > 1 or not self._appends(self._unwritten[0]):
                rows = self._read()[0]
                for row in self._unwritten:
                    self._columns += sorted(row.keys() - self._columns)
                try:
                    self._rewrite(rows + self._unwritten)
                except NotReplacedError as error:
                    self._stamp = None
                    warnings.warn(str(error), stacklevel=2)
                    return
        self._unwritten = []

    def _appends(self, row: Row) -> bool:
        """Add a row to the file, unless the whole of that must be written anew."""
        is_as_left = self._stamp is not None and self._stamp == self._stamp_now()
        if not (is_as_left or self._read()[1]) or row.keys() - self._columns:
            return False
        try:
            self._write(self.filename, "a", [row])
        except PermissionError:
            return False
        self._count, self._stamp = self._count + 1, self._stamp_now()
        return True

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self.filename)
        except FileNotFoundError:
            return None
        return (status.st_ino, status.st_size) if status.st_size else ()  # A pipe has no size.

    def _rewrite(self, rows: list[Row]) -> None:
        with atomic_write(self.filename) as temporary:
            self._write(temporary, "w", [{name: name for name in self._columns}, *rows])
        self._count, self._stamp, self._empties_file = len(rows), self._stamp_now(), False

    def _write(self, path: PathLike, mode: str, rows: list[Row]) -> None:
        with open(path, mode, newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, restval="NA", delimiter=self.separator).writerows(rows)

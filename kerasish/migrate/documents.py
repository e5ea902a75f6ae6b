"""Scripts and notebooks, as lists of modules that can be put back without touching any other byte."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import libcst as cst

from kerasish.migrate.context import Note
from kerasish.migrate.magics import Cell

_STRING = r'"(?:[^"\\]|\\.)*"'
Modules: TypeAlias = dict[int, cst.Module]


def _parsed(source: str | bytes) -> cst.Module:
    with warnings.catch_warnings(action="ignore"):  # A user's warnings are not ours to show.
        ast.parse(source)  # Its errors are the ones that people know.
    try:
        return cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(error.message, ("", error.raw_line, 1, "")) from error


def unparsed(cell: int, error: Exception) -> Note:
    """Say why a script or a cell was not read."""
    if isinstance(error, RecursionError):
        return Note(cell, 1, "An expression is too deep to read, so nothing was changed.", True)
    line, cause = (error.lineno, error.msg) if isinstance(error, SyntaxError) else (1, error)
    return Note(cell, line or 1, f"Not valid Python 3, so it was left alone: {cause}.", True)


class Script:
    """A file of Python. `modules` is empty if it cannot be read, and `notes` then says why."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.modules: Modules = {}
        self.notes: list[Note] = []
        try:
            self.modules[0] = _parsed(data)
        except (SyntaxError, ValueError, RecursionError) as error:
            self.notes.append(unparsed(0, error))

    def stale_names(self, saved_as: Mapping[str, str]) -> Iterator[Note]:
        """Point out what still names a file that is now saved under another name, and is no Python."""
        return iter(())

    def programs(self) -> list[Modules]:
        """Return the modules in groups that share their names."""
        return [self.modules]

    def holding(self, modules: Modules) -> bytes:
        """Return the file with these modules in place of its own."""
        if not modules or modules[0].code == self.modules[0].code:
            return self.data
        return modules[0].bytes + b"\r" * self.data.endswith(b"\r")  # libcst loses a last carriage return.


class Notebook(Script):
    """A Jupyter notebook. Its modules are the code cells, numbered among all cells from 1."""

    def __init__(self, data: bytes) -> None:
        self.data, self.modules, self.notes = data, {}, []
        self._spans: dict[int, tuple[int, int]] = {}
        self._cells: dict[int, Cell] = {}
        try:
            self._text = data.decode()
            notebook = json.loads(self._text.removeprefix("\ufeff"))
            sheets = [notebook] if "cells" in notebook else notebook["worksheets"]
            cells = [cell for sheet in sheets for cell in sheet["cells"]]
            sources = [(cell["cell_type"], cell.get("source", cell.get("input"))) for cell in cells]
            self._read(sources)
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            text = f"Not a notebook, so it was left alone: {type(error).__name__}: {error}."
            self.modules, self.notes = {}, [Note(0, 1, text, True)]

    def _read(self, sources: Sequence[tuple[str, str | list[str]]]) -> None:
        starts = (key.end() for key in re.finditer(r'(?<!\\)"(?:source|input)"\s*:\s*', self._text))
        values = ((start, *json.JSONDecoder().raw_decode(self._text, start)) for start in starts)
        for number, (kind, source) in enumerate(sources, 1):
            self._spans[number] = next((start, end) for start, value, end in values if value == source)
            if kind == "code":
                try:
                    self._add_cell(number, Cell("".join(source)))
                except (SyntaxError, ValueError, RecursionError) as error:
                    self.notes.append(unparsed(number, error))

    def _add_cell(self, number: int, cell: Cell) -> None:
        for line, magic in cell.unread:
            self.notes.append(Note(number, line, f"The code behind `{magic}` was not rewritten.", True))
        if cell.is_python:
            self.modules[number], self._cells[number] = _parsed(cell.code), cell

    def stale_names(self, saved_as: Mapping[str, str]) -> Iterator[Note]:
        for number, cell in self._cells.items():
            for old in (old for old in saved_as for command in cell.commands if old in command):
                yield Note(number, 1, f"A command names '{old}', which is now '{saved_as[old]}'.", True)

    def programs(self) -> list[Modules]:
        """The notebook's own cells, and those of each file that it writes, unless that has no imports."""
        own: Modules = {}
        groups, latest = [], dict[str, Modules]()
        for number, module in self.modules.items():
            name, appends = self._cells[number].program, self._cells[number].appends
            if name is not None and not (appends and name in latest):
                latest[name] = own
                if re.search(r"(?m)^\s*(?:from \S+ )?import ", module.code):
                    latest[name] = {}
                    groups.append(latest[name])
            (own if name is None else latest[name])[number] = module
        return [own, *groups]

    def holding(self, modules: Modules) -> bytes:
        text = self._text if modules else ""
        for number in sorted(modules, reverse=True):
            if modules[number].code != self.modules[number].code:
                code = self._cells[number].restored(modules[number].code)
                start, end = self._spans[number]
                text = text[:start] + _as_json(code, text[start:end]) + text[end:]
        return text.encode() or self.data


def _as_json(code: str, old: str) -> str:
    """Write a cell's source as the old one was: one string or a list of lines, and with its escapes."""
    literals = list(re.finditer(_STRING, old))
    known = {json.loads(literal[0]): literal[0] for literal in literals}
    lines = re.findall(r".*\n|.+", code) if old.startswith("[") else [code]
    opening, closing = old[: literals[0].start()], old[literals[-1].end() :]
    between = old[literals[0].end() : literals[1].start()] if len(literals) > 1 else f",{opening[1:]}"
    written = (known.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in lines)
    return opening + between.join(written) + closing

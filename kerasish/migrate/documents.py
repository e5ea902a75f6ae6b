"""Scripts and notebooks, as lists of modules that can be put back without touching any other byte."""

import ast
import json
import re
import warnings
from collections.abc import Sequence

import libcst as cst

from kerasish.migrate.context import Note

_STRING = r'"(?:[^"\\]|\\.)*"'
# IPython's own lines: shell commands, magics and questions. `%time` and its like are followed by Python.
_MAGIC = re.compile(
    r"(?m)^([ \t]*)((?:[\w, ]+= *)?[!%](?!=)[^\s](?:.*\\\r?\n)*.*?|!.*?|\?+\S+|[\w.]+\?\??)(?=\r?$)"
)
_TIMED = re.compile(r"%(?:time|timeit|prun) +(?!-)")
_PYTHON_CELL = re.compile(r"\s*(?!\s|%%)|\s*%%(time|timeit|capture|prun|writefile +\S+\.py)\b")


def _parsed(source: str | bytes) -> cst.Module:
    with warnings.catch_warnings(action="ignore"):  # A user's warnings are not ours to show.
        ast.parse(source)  # Its errors are the ones that people know.
    try:
        return cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(error.message, ("", error.raw_line, 1, "")) from error


def _unparsed(cell: int, error: SyntaxError) -> Note:
    return Note(cell, error.lineno or 1, f"Not valid Python 3, so it was left alone: {error.msg}.", True)


class Script:
    """A file of Python. `modules` is empty if it cannot be read, and `notes` then says why."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.modules: dict[int, cst.Module] = {}
        self.notes: list[Note] = []
        try:
            self.modules[0] = _parsed(data)
        except SyntaxError as error:
            self.notes.append(_unparsed(0, error))
        except ValueError as error:
            self.notes.append(Note(0, 1, f"Not valid Python 3, so it was left alone: {error}.", True))

    def holding(self, modules: dict[int, cst.Module]) -> bytes:
        """Return the file with these modules in place of its own."""
        if not modules or modules[0].code == self.modules[0].code:
            return self.data
        return modules[0].bytes + b"\r" * self.data.endswith(b"\r")  # libcst loses a last carriage return.


class Notebook(Script):
    """A Jupyter notebook. Its modules are the code cells, numbered among all cells from 1."""

    def __init__(self, data: bytes) -> None:
        self.data, self.modules, self.notes = data, {}, []
        self._spans: dict[int, tuple[int, int]] = {}
        self._magics: list[str] = []
        try:
            self._text = data.decode()
            notebook = json.loads(self._text.removeprefix("\ufeff"))
            cells = notebook["cells"] if "cells" in notebook else notebook["worksheets"][0]["cells"]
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
            if kind == "code" and _PYTHON_CELL.match(code := "".join(source)):
                try:
                    self.modules[number] = self._cell(code)
                except SyntaxError as error:
                    self.notes.append(_unparsed(number, error))

    def _cell(self, code: str) -> cst.Module:
        try:
            return _parsed(code)
        except SyntaxError:
            return _parsed(_MAGIC.sub(self._masked, code))

    def _masked(self, line: re.Match[str]) -> str:
        """Put a name in place of a magic, on as many lines."""
        indent, magic = line.groups()
        name = f"__magic_{len(self._magics)}__"
        if timed := _TIMED.match(magic):
            self._magics.append(timed[0])
            return f"{indent}{name}; {magic[timed.end() :]}"
        if asked := re.fullmatch(r"([\w.]+)(\?+)", magic):
            self._magics.append(asked[2])
            return f"{indent}{asked[1]}; {name}"
        self._magics.append(magic)
        return indent + name + "(" + "\n" * magic.count("\n") + ")"

    def holding(self, modules: dict[int, cst.Module]) -> bytes:
        text = self._text if modules else ""
        for number in sorted(modules, reverse=True):
            if modules[number].code != self.modules[number].code:
                code = re.sub(
                    r"(?:; )?__magic_(\d+)__(; |\(\s*\))?",
                    lambda name: self._magics[int(name[1])],
                    modules[number].code,
                )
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

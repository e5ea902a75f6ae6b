"""IPython's syntax in a notebook's cell, hidden while the cell is rewritten and then put back."""

import ast
import re
import warnings
from typing import NamedTuple

# Magics that take Python, and cell magics that take something else. Any other is judged by what follows it.
TAKES_PYTHON = "time|timeit|prun|debug|capture|memit|lprun|mprun|pinfo2?|pdoc|pdef|psource|pfile"
_OTHER_LANGUAGE = re.compile(
    r"%%(?:!|(?:bash|sh|sx|system|shell|cmd|html|javascript|js|latex|markdown|svg|perl|ruby|R|sql)\b"
    r"|script\b(?!.*python)|(?:write)?file\b.*\.(?!py\b)\w+['\"]?\s*$)"
)
_OWN_PROGRAM = re.compile(r"%%(?:(?:write)?file|script|python\d?|pypy)\b(.*)")
_MAGIC = re.compile(
    r"(?m)^(?P<indent>[ \t]*)(?P<target>(?:[^=\n#!%]+=[ \t]*)?)"
    r"(?P<magic>[!%?](?:.*\\\r?\n)*.*?|[^#\n]+\?[ \t]*)(?=\r?$)"
)
_KERAS_CODE = re.compile(r"\b(?:import|from) +(?:keras|tensorflow|tf_keras)\b|[{$](?:keras|tf|tensorflow)\.")


class _Hidden(NamedTuple):
    """What stood around a line's Python. `target` is the `x = ` of an assignment, and part of both."""

    target: str
    before: str
    after: str


class Cell:
    """A code cell. `code` is its Python, on the same lines, and `unread` names what may hide more."""

    def __init__(self, source: str) -> None:
        self.code, self._hidden = source, list[_Hidden]()
        self.unread: list[tuple[int, str]] = []
        header = re.match(r"(?:\s*%%.*)*", source)
        self._cell_magics = [line.strip() for line in header[0].split("\n") if line.strip()] if header else []
        # The file that the cell writes or the process that it starts, which knows none of the notebook's names.
        own = next(filter(None, map(_OWN_PROGRAM.match, self._cell_magics)), None)
        words = own[1].split() if own else []
        self.appends = bool({"-a", "--append"} & {*words})
        self.program = own and " ".join(word for word in words if not word.startswith("-"))
        is_foreign = any(map(_OTHER_LANGUAGE.match, self._cell_magics))
        if not is_foreign:
            self._hide_magics()
        is_known = self.program is not None or all(map(_takes_python, self._cell_magics))
        self.is_python = not is_foreign and (is_known or _error_line(self.code) is None)
        if not self.is_python and (_KERAS_CODE.search(source) or not is_foreign):
            self.unread = [(1, self._cell_magics[-1].split()[0])]

    @property
    def commands(self) -> list[str]:
        """The shell commands and magics, without the Python that they take."""
        return [hidden.before for hidden in self._hidden]

    def _hide_magics(self) -> None:
        # Only where Python stumbles, since a line inside a string or brackets may start with "%" too.
        while line := _error_line(self.code):
            for found in _MAGIC.finditer(self.code):
                first = self.code.count("\n", 0, found.start()) + 1
                if first <= line <= first + found[0].count("\n") and "#__magic_" not in found[0]:
                    before, after = self.code[: found.start()], self.code[found.end() :]
                    self.code = before + self._masked(found, first) + after
                    break
            else:
                return

    def _masked(self, found: re.Match[str], line: int) -> str:
        """Leave a line's Python, with a comment that stands for the rest."""
        indent, target, magic = found.groups()
        before, code, after = _split(magic)
        if code and _error_line(target + code) and not _error_line(code):  # As in `t = %timeit -o x += 1`.
            target, before = "", target + before
        if not code and (_KERAS_CODE.search(magic) or (_takes_python(magic) and "(" in magic)):
            self.unread.append((line, magic.split()[0]))
        self._hidden.append(_Hidden(target, before, after))
        code = code or "__magic__" + " \\\n" * magic.count("\n") + "()"
        return f"{indent}{target}{code}#__magic_{len(self._hidden) - 1}__"

    def restored(self, code: str) -> str:
        """Put the magics back into the rewritten `code`."""

        def line(found: re.Match[str]) -> str:
            target, before, after = self._hidden[int(found[3])]
            python = found[2].removeprefix(target)
            if not python:  # The statement was removed.
                return ""
            return found[1] + target + before + ("" if python.startswith("__magic__") else python) + after

        return re.sub(r"(?m)^([ \t]*)((?:.*\\\r?\n)*.*)#__magic_(\d+)__", line, code)


def _takes_python(magic: str) -> bool:
    return bool(re.match(rf"%%?(?:{TAKES_PYTHON})\b(?!.*\s[!%][a-z])", magic))


def _split(magic: str) -> tuple[str, str, str]:
    """Return what stands before a magic's Python, that Python or "", and what follows it."""
    if question := re.fullmatch(r"(\?*)([^\W\d][\w.]*)(\?*\s*)", magic):
        return question[1], question[2], question[3]
    if not magic.startswith("%") or _OWN_PROGRAM.match(magic) or magic.startswith("%%capture"):
        return magic, "", ""
    # Each magic has its own options. They end where the rest is a statement.
    starts = [gap.end() for gap in re.finditer(r"(?:\s|\\\r?\n)+(?=[^\s#\\])", magic)]
    for start in starts:
        code = magic[start:]
        may_be_python = _takes_python(magic) or re.search(r"\w\(|\bimport ", code)
        if may_be_python and "(" not in magic[:start] and not _error_line(code):
            return magic[:start], code, ""
    if _takes_python(magic) and magic.count("(") > magic.count(")") and starts:
        return magic[: starts[0]], magic[starts[0] :], ""
    return magic, "", ""


def _error_line(code: str) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except SyntaxError as error:
        return error.lineno or 1
    return None

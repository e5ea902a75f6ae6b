"""What the rules share while they rewrite one program: its facts, what must be added, and the notes."""

import ast
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import libcst as cst

from kerasish.migrate import names, syntax
from kerasish.migrate.bindings import imports_in, names_read
from kerasish.migrate.survey import Survey

_MODULES = {"keras": "kerasish", "torch": "torch", "math": "math", "contextlib": "contextlib"}
# helpers.py is read, and never imported. Each helper stands after those that it needs.
HELPER_SOURCE = Path(__file__).with_name("helpers.py").read_text(encoding="utf-8")
_STATEMENTS = ast.parse(HELPER_SOURCE).body
HELPER_NODES = {node.name: node for node in _STATEMENTS if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
_HELPER_IMPORTS = {name: ast.unparse(node) for node in _STATEMENTS for name, _ in imports_in(node)}


class Note(NamedTuple):
    """A remark on a line of the original. It is `left` to the user, or a change that is worth a look."""

    cell: int
    line: int
    text: str
    left: bool


@dataclasses.dataclass
class Context:
    """`others` are the programs that are migrated along with this one."""

    survey: Survey
    others: Sequence[Survey]
    era: str
    place: tuple[int, int] = (0, 1)
    notes: set[Note] = dataclasses.field(default_factory=set)
    # The imports and helpers to add, and the modules that the program has imported so far, by local name.
    imports: dict[str, None] = dataclasses.field(default_factory=dict)
    helpers: dict[str, str] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    needed_at: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    # Where each old path was imported, and the new name of each file that has been saved so far.
    imported_at: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    saved_as: dict[str, str] = dataclasses.field(default_factory=dict)

    def leave(self, text: str) -> None:
        """Note something that could not be translated."""
        self.notes.add(Note(*self.place, text, True))

    def mention(self, text: str) -> None:
        """Note a change in what the program does."""
        self.notes.add(Note(*self.place, text, False))

    def _unused(self, name: str) -> str:
        is_taken = name in self.survey.bound or name in self.survey.imported
        return self._unused(f"{name}_") if is_taken else name

    def module(self, module: str) -> str:
        """Return a name under which the program can use a module, and see that it is imported."""
        if module not in self.modules:
            self.needed_at.add(self.place)
            usual = "keras" if module == "kerasish" else module
            path = self.survey.paths.get(usual, "")
            is_same = names.today(path) == "" and usual not in self.survey.doubtful
            is_same |= usual not in self.survey.bound and (usual, module) in imports_in(self.survey.tree)
            name = self.modules[module] = usual if is_same else self._unused(usual)
            self.imports[f"import {module}" + (f" as {name}" if name != module else "")] = None
        return self.modules[module]

    def helper(self, name: str, local: str | None = None) -> str:
        """Return the local name of a helper, and see that it is copied with all that it needs."""
        if name not in self.helpers:
            self.needed_at.add(self.place)
            self.helpers[name] = local or self._unused(name)
            for needed in sorted(names_read(HELPER_NODES[name])):
                if needed in HELPER_NODES:
                    self.helper(needed)
                elif needed in _HELPER_IMPORTS:
                    self.imports[_HELPER_IMPORTS[needed]] = None
        return self.helpers[name]

    def build(self, template: str, *parts: cst.BaseExpression) -> cst.BaseExpression:
        """Fill in an expression: `{keras}` and `{math}` are modules or helpers, `{0}` and `{1}` the parts."""
        fields = {
            field: self.module(_MODULES[field]) if field in _MODULES else self.helper(field)
            for field in (*_MODULES, *HELPER_NODES)
            if f"{{{field}}}" in template
        }
        return syntax.build(template.format(*(f"_{index}" for index in range(len(parts))), **fields), *parts)

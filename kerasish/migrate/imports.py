"""The last pass: imports lead to kerasish, dead ones go, and what the rules asked for is added."""

import ast
import itertools
import re
from typing import Any

import libcst as cst

from kerasish.migrate import names, syntax, table
from kerasish.migrate.bindings import imports_in
from kerasish.migrate.context import HELPER_NODES, HELPER_SOURCE, Context

_ROOM = cst.Expr(cst.Name("__additions__"))


class Imports(cst.CSTTransformer):
    """Every imported name stays bound as it was, through `as` where need be. `read` are those in use."""

    def __init__(self, context: Context, read: set[str]) -> None:
        self.context = context
        # Another file may reach Keras through `from this_file import *`.
        passed_on = {name for other in context.others for name in other.taken_from_others}
        self.read = read | passed_on
        self.starred = context.survey.from_stars(self.read)

    def on_visit(self, node: cst.CSTNode) -> bool:
        return not isinstance(node, (cst.BaseExpression, cst.BaseSmallStatement))

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(updated_node, (cst.Import, cst.ImportFrom)):
            return self._translated(updated_node)
        if isinstance(updated_node, (cst.Module, cst.IndentedBlock, cst.SimpleStatementSuite)):
            return syntax.tidied(updated_node)
        if isinstance(updated_node, cst.SimpleStatementLine) and len(original_node.body) == 1:
            first, *others = updated_node.body
            keeps_comments = updated_node.body == original_node.body or "#" in syntax.code(first)
            lost = [] if keeps_comments else syntax.comments_in(original_node.body[0])
            line = updated_node.with_changes(body=[first], leading_lines=[*updated_node.leading_lines, *lost])
            return cst.FlattenSentinel([line, *(cst.SimpleStatementLine([one]) for one in others)])
        return updated_node

    def _translated(self, node: cst.Import | cst.ImportFrom) -> Any:
        statement: Any = ast.parse(syntax.code(node)).body[0]
        bindings = list(imports_in(statement))
        if not any(path.partition(".")[0] in names.OLD_ROOTS for _, path in bindings):
            return node
        targets: list[tuple[str, str]] = []
        for alias, (name, path) in zip(statement.names, bindings, strict=True):
            if name == "*":
                targets += self._star(path.removesuffix(".*"))
            elif path.partition(".")[0] not in names.OLD_ROOTS:
                targets.append((alias.asname or alias.name, f":{alias.name}"))
            elif target := self._target(name, path):
                targets.append((name, target))
        modules = {path.rpartition(".")[0] for _, path in targets}
        members = [alias.name for alias in statement.names]
        is_same = [path.rpartition(".")[2] for _, path in targets] == members
        if isinstance(node, cst.ImportFrom) and is_same and len(modules) == 1 and "" not in modules:
            return node.with_changes(module=syntax.build(modules.pop()))
        if targets == bindings and not any("keras" in member for member in members):
            return node
        lines: list[Any] = list(map(cst.parse_statement, _spelled(targets)))
        return cst.FlattenSentinel([line.body[0] for line in lines] or [syntax.REMOVED])

    def _star(self, module: str) -> list[tuple[str, str]]:
        """Name what is used, since a star would bring along submodules such as `input`."""
        if not names.is_under(names.rerooted(module), "keras"):
            if names.is_under(module, "tensorflow"):
                self.context.place = self.context.imported_at.get(f"{module}.*", self.context.place)
                self.context.leave(f"`{module}.*` is TensorFlow's own. Replace what is used of it.")
            return [("*", f"{module}.*")]
        mine = {name: path for name, path in self.starred.items() if path == f"{module}.{name}"}
        mine |= {name: path for name, path in self.starred.items() if path == table.LEAKED_BY_STAR.get(name)}
        for name in mine.keys() & table.LEAKED_BY_STAR.keys():
            del self.starred[name]
        return [(name, target) for name, path in mine.items() if (target := self._target(name, path))]

    def _target(self, name: str, path: str) -> str | None:
        """The full path to import under a name, or None if the import can go."""
        context, new = self.context, names.today(path)
        if new is None:
            return path
        context.place = context.imported_at.get(path, context.place)
        is_used = name in self.read
        is_function = path.endswith(".merge") and name in context.survey.bound
        if names.is_under(new, "tensorflow"):
            if is_used and name in context.survey.read_alone:
                context.leave(f"`{path}` is TensorFlow's own{names.advice(new)}.")
            return path if is_used else None
        if new in table.HELPERS and is_used:
            if context.helper(table.HELPERS[new], name) != name:
                context.leave(f"Use `{context.helper(table.HELPERS[new])}` in place of `{name}`.")
            return None
        if names.is_missing(new) or path.endswith(".merge"):
            if not is_used or is_function:
                return None
            if names.is_missing(new):
                context.leave(f"kerasish has no `{new}`{names.advice(new)}.")
        return f"kerasish.{new}".rstrip(".")


def _spelled(targets: list[tuple[str, str]]) -> list[str]:
    """Import statements that bind each name to its path. A path after ":" is for a plain `import`."""
    groups: dict[str, list[str]] = {}
    for name, path in dict.fromkeys(targets):
        module, _, last = ("", "", path[1:]) if path.startswith(":") else path.rpartition(".")
        groups.setdefault(module, []).append(last if name == last else f"{last} as {name}")
    return [
        f"{f'from {module} ' if module else ''}import {', '.join(parts)}" for module, parts in groups.items()
    ]


def with_room(module: cst.Module, index: int) -> cst.Module:
    """Mark where additions will go: before the statement at `index`, or after the imports that start there."""
    body = list(module.body)
    while index < len(body) and re.match(r"\s*(import|from) ", _first_code(body[index])):
        index += 1
    return module.with_changes(body=[*body[:index], cst.SimpleStatementLine([_ROOM]), *body[index:]])


def _first_code(line: cst.CSTNode) -> str:
    return syntax.code(line.body[0]) if isinstance(line, cst.SimpleStatementLine) else ""


def with_additions(context: Context, module: cst.Module) -> cst.Module:
    """Put the imports and helpers that the rules asked for where `with_room` said."""
    body: list[Any] = list(module.body)
    lines = [_first_code(line) for line in body]
    index = lines.index(syntax.code(_ROOM))
    texts = [text for text in sorted(context.imports) if text not in lines[:index]]
    source = HELPER_SOURCE.splitlines()
    for name, node in HELPER_NODES.items():
        if name in context.helpers:
            first = min(part.lineno for part in [node, *node.decorator_list])
            text = "\n".join(["", "", *source[first - 1 : node.end_lineno]])
            texts.append(re.sub(r"(?<![\w.])\w+", lambda word: context.helpers.get(word[0], word[0]), text))
    after = body[index + 1 :]
    if context.helpers and after:
        comments = itertools.dropwhile(lambda line: not line.comment, after[0].leading_lines)
        after[0] = after[0].with_changes(leading_lines=[*[cst.EmptyLine(False)] * 2, *comments])
    emptied = body[index].with_changes(body=[syntax.REMOVED])
    added = [cst.parse_statement(text + "\n") for text in texts]
    return syntax.tidied(module.with_changes(body=[*body[:index], emptied, *added, *after]))

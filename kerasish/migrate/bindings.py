"""What each name in a program stands for."""

import ast
import builtins
import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TypeVar

from kerasish.migrate import names, table

Node = TypeVar("Node", bound=ast.AST)


def names_read(tree: ast.AST) -> set[str]:
    """Return every name whose value is used."""
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)}


def names_bound(tree: ast.AST) -> collections.Counter[str]:
    """Count how often each name is bound by anything but an import."""
    bound: collections.Counter[str] = collections.Counter()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound[name] += 1
    return bound


def strings_in(nodes: Iterable[ast.AST | None]) -> set[str]:
    """Return the text of each of these nodes that is a string."""
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def imports_in(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the path that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (root, root)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"


class Bindings:
    """A program's imports and assignments. It does not follow the order in which statements run."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._nodes = list(ast.walk(tree))
        self.read, self.bound = names_read(tree), names_bound(tree)
        self.strings = strings_in(self._nodes)
        self.attributes = {node.attr for node in self.all(ast.Attribute)}
        self.functions = {node.name: node for node in self.all(ast.FunctionDef)}
        self.values: dict[str, list[ast.expr]] = collections.defaultdict(list)
        for node in self.all(ast.Assign):
            for target in node.targets:
                self.values[ast.unparse(target)].append(node.value)
        imported = list(imports_in(tree))
        self.imported = {name for name, _ in imported}
        self.stars = [path.removesuffix(".*") for name, path in imported if name == "*"]
        ours = [(name, path) for name, path in imported if names.today(path) is not None]
        self.uses_keras = any(names.is_under(names.rerooted(path), "keras") for _, path in ours) or (
            "keras" in self.attributes and any(names.is_under(path, "tensorflow") for _, path in ours)
        )
        self.uses_kerasish = any(names.is_under(path, "kerasish") for _, path in ours)
        # What each name stands for. A doubtful one also has another meaning somewhere in the program.
        self.paths = {name: path for name, path in ours if name != "*"}
        self.doubtful = {*self.bound, *(name for name, path in imported if names.today(path) is None)}
        self.starred = self.from_stars(self.read)
        self.paths |= {name: path for name, path in self.starred.items() if name not in self.functions}
        for name, values in list(self.values.items()):
            meanings = set(map(self.old_path, values))
            is_alias = self.bound[name] == len(values) and name not in self.paths and len(meanings) == 1
            if is_alias and (path := meanings.pop()):
                self.paths[name] = path
                self.doubtful.discard(name)

    def all(self, kind: type[Node]) -> list[Node]:
        """Return every node of one kind."""
        return [node for node in self._nodes if isinstance(node, kind)]

    def holding(self, test: Callable[[ast.expr], object]) -> set[str]:
        """Return the targets of assignments whose every value passes a test."""
        return {name for name, values in self.values.items() if all(map(test, values))}

    def from_stars(self, wanted: set[str]) -> dict[str, str]:
        """Return the paths of those names that a star import from Keras provides."""
        stars = [star for star in self.stars if names.is_under(names.rerooted(star), "keras")]
        found = {}
        for name in sorted(wanted - self.imported - set(dir(builtins))) if stars else ():
            is_free = name not in self.bound and len(stars) == len(self.stars)
            for star in stars:
                path, home = f"{star}.{name}", names.today(star)
                new = names.new_path(path)
                is_member = callable(names.find(new)) and (is_free or new.rpartition(".")[0] == home)
                is_dataset = home == "datasets" and isinstance(names.find(new), ModuleType)
                if new in table.HELPERS or is_member or (is_dataset and name not in self.bound):
                    found[name] = path
            if name not in found and name not in self.bound and name in table.LEAKED_BY_STAR:
                found[name] = table.LEAKED_BY_STAR[name]
        return found

    def resolve(self, dotted: str) -> str | None:
        """Return the full old path of a dotted name that leads into Keras, TensorFlow or kerasish."""
        root, dot, rest = dotted.partition(".")
        path = self.paths[root] + dot + rest if root in self.paths else None
        return path if path and names.today(path) is not None else None

    def old_path(self, node: ast.AST) -> str | None:
        """The same for a node."""
        is_dotted = isinstance(node, (ast.Name, ast.Attribute)) and re.fullmatch(r"[\w.]+", ast.unparse(node))
        return self.resolve(ast.unparse(node)) if is_dotted else None

    def callee(self, node: ast.AST) -> str:
        """Return today's path of what a call calls, or ""."""
        return names.new_path(self.old_path(node.func)) if isinstance(node, ast.Call) else ""

    def calls_under(self, path: str) -> list[ast.Call]:
        """Return the calls of what is now at this path, or inside it."""
        return [call for call in self.all(ast.Call) if names.is_under(self.callee(call), path)]

    def method_calls(self, *methods: str) -> Iterator[tuple[ast.expr, ast.Call]]:
        """Yield the receiver and the call, for each call of one of these methods."""
        for call in self.all(ast.Call):
            if isinstance(call.func, ast.Attribute) and call.func.attr in methods:
                yield call.func.value, call

    def keyword_values(self, *keywords: str) -> Iterator[ast.AST]:
        """Yield every node inside the values of these keywords."""
        return (part for n in self.all(ast.keyword) if n.arg in keywords for part in ast.walk(n.value))

    @functools.cached_property
    def read_alone(self) -> set[str]:
        """The names that are used other than in front of a dot."""
        owners = {node.value for node in self.all(ast.Attribute)}
        return {node.id for node in self.all(ast.Name) if node not in owners}

    @functools.cached_property
    def taken_from_others(self) -> set[str]:
        """The names that the program uses without binding them, as after `from other_file import *`."""
        has_own_star = any(names.today(star) is None for star in self.stars)
        return self.read - set(self.bound) - self.imported - set(self.starred) if has_own_star else set()

    @functools.cached_property
    def lost_with_stars(self) -> set[str]:
        """The classes that only a star import from Keras can have provided, and that kerasish lacks."""
        if not self.stars or any(names.today(star) is None for star in self.stars):
            return set()
        unbound = self.read - {*self.bound, *self.imported, *self.starred, *dir(builtins)}
        return {name for name in unbound if name[0].isupper()}

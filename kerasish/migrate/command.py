"""Finding files, rewriting them, and saying what was done."""

import ast
import difflib
import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import libcst as cst
from libcst.metadata import PositionProvider

from kerasish.core.files import atomic_write, copy_mode
from kerasish.migrate import imports
from kerasish.migrate.bindings import names_read
from kerasish.migrate.context import Context, Note
from kerasish.migrate.documents import Modules, Notebook, Script, unparsed
from kerasish.migrate.rewriter import Rewriter
from kerasish.migrate.survey import Survey

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages", "dist-packages")


def _tree(modules: Modules) -> ast.Module:
    return ast.Module([line for module in modules.values() for line in ast.parse(module.code).body], [])


def _surveyed(document: Script) -> Iterator[tuple[Modules, Survey, str]]:
    """Yield each program of a file, with its facts and its era."""
    for modules in document.programs():
        try:
            yield modules, (survey := Survey(_tree(modules))), survey.era
        except RecursionError as error:
            document.notes.append(unparsed(min(modules), error))


def migrated(documents: Sequence[Script], era: str | None = None) -> Iterator[tuple[bytes, list[Note]]]:
    """Yield the new contents of each file of a project, and the notes on it."""
    with warnings.catch_warnings(action="ignore"):  # Old programs are full of invalid escapes.
        programs = [[*_surveyed(document)] for document in documents]
        surveys = [survey for found in programs for _, survey, _ in found]
        is_keras_project = any(survey.uses_keras for survey in surveys)
        for document, found in zip(documents, programs, strict=True):
            rewritten, notes = Modules(), {*document.notes}
            for modules, survey, own_era in found:
                context = Context(survey, [other for other in surveys if other is not survey], era or own_era)
                try:
                    if survey.uses_kerasish or is_keras_project:
                        rewritten |= _rewritten(context, modules)
                    notes |= {*context.notes, *document.stale_names(context.saved_as)}
                except (RecursionError, cst.CSTValidationError, SyntaxError) as error:
                    notes.add(Note(*context.place, f"Could not be rewritten: {error}", True))
            yield document.holding(rewritten), sorted(notes)


def _rewritten(context: Context, originals: Modules) -> Modules:
    modules, positions = {}, {}
    for cell, module in originals.items():
        positions[cell] = cst.MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        modules[cell] = module.visit(Rewriter(context, cell, positions[cell]))
    if places := [*context.needed_at, *context.imported_at.values()]:
        read, (cell, line) = names_read(_tree(modules)), min(places)
        earlier = sum(positions[cell][statement].end.line < line for statement in originals[cell].body)
        modules[cell] = imports.with_room(modules[cell], earlier)
        if context.survey.uses_keras:
            translator = imports.Imports(context, read)
            modules = {number: module.visit(translator) for number, module in modules.items()}
        modules[cell] = imports.with_additions(context, modules[cell])
    _tree(modules)  # What does not parse is never written.
    return modules


def _is_skipped(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or (folder / "pyvenv.cfg").exists()


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each named file, and the scripts and notebooks in each folder, outside environments and links."""
    for path in paths:
        if not path.is_dir():
            yield path
        for folder, folders, files in os.walk(path):
            folders[:] = sorted(name for name in folders if not _is_skipped(Path(folder, name)))
            found = (Path(folder, name) for name in sorted(files) if name.lower().endswith((".py", ".ipynb")))
            yield from (file for file in found if file.is_file() and not file.is_symlink())


def _replace(path: Path, old: bytes, new: bytes) -> None:
    if not os.access(path, os.W_OK):
        raise PermissionError("it is read-only")
    endings = itertools.chain([".orig"], (f".orig.{number}" for number in itertools.count(2)))
    backup = next(name for ending in endings if not os.path.lexists(name := f"{path}{ending}"))
    with atomic_write(backup) as temporary:
        copy_mode(path, temporary)
        temporary.write_bytes(old)
    with atomic_write(path) as temporary:
        temporary.write_bytes(new)


def _show_diff(path: Path, old: bytes, new: bytes) -> None:
    name = os.fsencode(path)
    lines = difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), name, name)
    for line in lines:
        sys.stdout.buffer.write(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    sys.stdout.buffer.flush()


def run(paths: Sequence[Path], only_show: bool, era: str | None) -> int:
    """Migrate files and folders. Return 1 if something is left to do by hand, and otherwise 0."""
    report = sys.stderr if only_show else sys.stdout  # A diff can be piped to `patch`.
    documents: dict[Path, Script] = {}
    changed = left = 0
    for path in {file.resolve(): file for file in _files(paths)}.values():
        try:
            documents[path] = (Notebook if path.suffix.lower() == ".ipynb" else Script)(path.read_bytes())
        except OSError as error:
            print(f"{path}: cannot be read: {error}", file=report)
            left += 1
    # A chain of calls takes many frames a link. While parsing, the usual limit keeps libcst from crashing.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(4000)
    try:
        results = [*migrated([*documents.values()], era)]
    finally:
        sys.setrecursionlimit(limit)
    for (path, document), (data, notes) in zip(documents.items(), results, strict=True):
        try:
            if data != document.data:
                (_show_diff if only_show else _replace)(path, document.data, data)
                print(f"{path}: {'would be ' if only_show else ''}rewritten", file=report)
                changed += 1
        except OSError as error:
            print(f"{path}: cannot be written: {error}", file=report)
            left += 1
        for note in notes:
            place = f"{path}:{f'cell {note.cell}:' if note.cell else ''}{note.line}"
            print(f"{place}: {'by hand' if note.left else 'note'}: {note.text}", file=report)
            left += note.left
    verb = "to rewrite" if only_show else "rewritten"
    print(f"{changed} of {len(documents)} files {verb}, {left} things left to do by hand.", file=report)
    return int(left > 0)

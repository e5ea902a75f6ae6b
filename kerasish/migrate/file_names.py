"""Models are saved as ".keras" and weights as ".weights.h5", and old files are still found."""

import re

import libcst as cst

from kerasish.migrate import syntax
from kerasish.migrate.context import Context
from kerasish.migrate.syntax import Call

MODEL, WEIGHTS = ".keras", ".weights.h5"


def endings(context: Context, path: cst.BaseExpression) -> set[str]:
    """Return the texts that a file name may end in, where "" is any."""
    return context.survey.endings(syntax.plain(path))


def _is_current(context: Context, path: cst.BaseExpression, *allowed: str) -> bool:
    return all(text.endswith(allowed) or (not text and context.era == "3") for text in endings(context, path))


def writing(context: Context, call: Call, ending: str, position: int = 0) -> None:
    """Give the `filepath` of a call that saves the ending that it needs."""
    path = call.get("filepath", position)
    if path is None or _is_current(context, path, ending):
        return
    if isinstance(path, cst.SimpleString):
        name = re.sub(r"(\.weights)?(\.h5|\.hdf5)?$", "", path.raw_value, count=1) + ending
        context.saved_as[path.raw_value] = name
        context.mention(f"This now saves to '{name}'.")
        call.set("filepath", syntax.retyped(path, name), position)
    else:
        context.mention(f"This now saves to a name that ends in '{ending}'.")
        call.set("filepath", context.build(f'{{with_ending}}({{0}}, "{ending}")', path), position)


def reading(context: Context, call: Call, keyword: str = "filepath") -> None:
    """Let a call find a file under its new name, or under the old one until it has been saved again."""
    path = call.get(keyword, 0)
    if path is not None and not _is_current(context, path, MODEL, WEIGHTS):
        call.set(keyword, context.build("{saved_file}({0})", path), 0)


def testing(context: Context, call: Call) -> None:
    """Do the same for `os.path.exists`, if the program saves or loads a model under that very name."""
    path = call.get("path", 0)
    if path is not None and syntax.plain_code(path) in context.survey.model_files:
        reading(context, call, "path")

"""Models are saved as ".keras" and weights as ".weights.h5", and old files are still found."""

import libcst as cst

from kerasish.migrate import syntax
from kerasish.migrate.context import Context
from kerasish.migrate.syntax import Call

MODEL, WEIGHTS = ".keras", ".weights.h5"


def _is_current(context: Context, path: cst.BaseExpression, *allowed: str) -> bool:
    endings = context.survey.endings(syntax.plain(path))
    return all(text.endswith(allowed) or (not text and context.era == "3") for text in endings)


def _endings_kept(context: Context) -> set[str]:
    """Today's endings, less one that the program gives to the other kind of file, as Keras 2 allowed."""
    survey = context.survey
    saves_weights = "save_weights" in survey.attributes or any(survey.keyword_values("save_weights_only"))
    saves_model = "save" in survey.attributes or "callbacks.ModelCheckpoint" in survey.used
    needed, other = (WEIGHTS, MODEL) if saves_weights else (MODEL, WEIGHTS)
    is_misused = (saves_weights or saves_model) and not any(text.endswith(needed) for text in survey.strings)
    return {needed} if is_misused else {needed, other}


def writing(context: Context, call: Call, ending: str, position: int = 0, makes_folder: bool = False) -> None:
    """Give the `filepath` of a call that saves the ending that it needs, and the folder that TensorFlow made."""
    path = call.get("filepath", position)
    if path is None or _is_current(context, path, ending):
        return
    if isinstance(path, cst.SimpleString):
        name = path.raw_value.removesuffix(".h5") + ending
        for other in (old for old, new in context.saved_as.items() if new == name and old != path.raw_value):
            context.leave(f"This would overwrite what was saved as '{other}': give one of them another name.")
        context.saved_as[path.raw_value] = name
        context.mention(f"This now saves to '{name}'.")
        new: cst.BaseExpression = syntax.retyped(path, name)
    else:
        context.mention(f"This now saves to a name that ends in '{ending}'.")
        new = context.build(f'{{with_ending}}({{0}}, "{ending}")', path)
    is_bare = isinstance(path, cst.SimpleString) and not {"/", "\\"} & set(path.raw_value)
    if context.era == "tf" and not (is_bare or makes_folder):
        new = context.build("{with_folder}({0})", new)
    call.set("filepath", new, position)


def reading(context: Context, call: Call, keyword: str = "filepath", is_model: bool = False) -> None:
    """Let a call find a file under its new name, or under the old one until it has been saved again."""
    path = call.get(keyword, 0)
    if path is not None and not _is_current(context, path, *_endings_kept(context)):
        only = f', ["{MODEL}"]' if is_model else ""
        call.set(keyword, context.build(f"{{saved_file}}({{0}}{only})", path), 0)


def testing(context: Context, call: Call) -> None:
    """Do the same for `os.path.exists`, if the program saves or loads a model under that very name."""
    path = call.get("path", 0)
    if path is not None and syntax.plain_code(path) in context.survey.model_files:
        reading(context, call, "path")

"""Rules for strings: the names of losses and metrics, the keys of logs, and files that were saved."""

import re
from collections.abc import Sequence

import libcst as cst

from kerasish.migrate import syntax, table
from kerasish.migrate.context import Context
from kerasish.migrate.survey import metric_in


def translate(context: Context, text: str, parents: Sequence[cst.CSTNode]) -> str:
    """Return the new text of a string that stands inside `parents`."""
    argument, assignment = syntax.innermost(parents, cst.Arg), syntax.innermost(parents, cst.Assign)
    keyword = argument.keyword.value if argument and argument.keyword else ""
    callee = syntax.dotted(syntax.innermost(parents, cst.Call).func) if argument and len(text) < 200 else ""
    target = syntax.dotted(assignment.targets[0].target) if assignment and not argument else ""
    if keyword in ("metrics", "weighted_metrics") or "metric" in target.lower():
        return _shared_spelling(context, table.OLD_METRICS.get(text, text))
    if keyword == "loss" or (not keyword and callee.endswith(".compile")):
        return table.OLD_LOSSES.get(text, text)
    if keyword == "monitor" or _is_log_key(context, parents):
        return _log_key(context, text)
    if "{epoch" in text:
        return re.sub(r"(?<={)\w+", lambda field: _log_key(context, field[0]), text)
    if text == "nb_epoch" and context.survey.used & table.HELPERS.keys():
        return "epochs"
    if text == "hard_sigmoid" and context.era != "3":
        context.mention(table.HARD_SIGMOID)
    is_handled = re.search(r"\b(load|save)|exists|isfile|Checkpoint", callee)
    is_passed_on = parents[-1] is argument and not is_handled
    return context.saved_as.get(text, text) if is_passed_on and text.endswith((".h5", ".hdf5")) else text


def _shared_spelling(context: Context, spelling: str) -> str:
    """The one spelling of a metric that `compile` and the readers of its logs will have."""
    pair = next((set(pair) for pair in table.METRIC_SPELLINGS.items() if spelling in pair), set())
    elsewhere = (one for other in context.others if not other.metrics_given for one in other.metrics_read)
    read = pair and (pair & context.survey.metrics_read or pair.intersection(elsewhere))
    return max(read, key=len, default=spelling)


def _is_log_key(context: Context, parents: Sequence[cst.CSTNode]) -> bool:
    match parents[-3:]:
        case [cst.Subscript(value=log), _, cst.Index()]:
            return context.survey.is_log(syntax.plain(log))
        case [_, cst.Call(func=cst.Attribute(value=log, attr=cst.Name("get"))), cst.Arg()]:
            return context.survey.is_log(syntax.plain(log))
    return False


def _log_key(context: Context, key: str) -> str:
    if key == "lr" and "logs['lr']" not in context.survey.values:
        return "learning_rate"
    if not (spelling := metric_in(key)):
        return key
    everyone = (context.survey, *context.others)
    if spelling == "acc" and not any({"acc", "accuracy"} & one.metrics_given for one in everyone):
        context.mention(f"The logs hold '{key}' only if the model is compiled with `metrics=['acc']`.")
    return key.removesuffix(spelling) + _shared_spelling(context, spelling)

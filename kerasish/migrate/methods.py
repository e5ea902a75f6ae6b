"""Rules for the methods of models and layers, which are known by their names."""

import ast

import libcst as cst

from kerasish.migrate import constructors, file_names, syntax, table
from kerasish.migrate.context import Context
from kerasish.migrate.syntax import Call, value_of

# No other library has these, so they are translated in any file of a Keras project.
UNMISTAKABLE = {*table.GENERATOR_METHODS, "predict_classes"}
_LOOP_KEYWORDS = {"epochs", "nb_epoch", "steps", "steps_per_epoch", "validation_data"}
_CHECKED = ("compile", "fit", "evaluate", "predict", "summary", "save", "save_weights", "load_weights")


def translate(context: Context, call: Call, method: cst.Attribute) -> cst.BaseExpression:
    """Return what takes the place of a call of a method."""
    name, receiver, survey = method.attr.value, method.value, context.survey
    old, is_model = name, syntax.dotted(receiver) in survey.models
    if name in table.OLD_METHODS and any(name in one.functions for one in (survey, *context.others)):
        is_inherited = is_model and name not in survey.functions
        if not is_inherited and not (name == "reset_states" and name in survey.overrides):
            return call.node()  # The program's own method of that name.
    if name in table.GENERATOR_METHODS:
        name, parameters = table.GENERATOR_METHODS[name]
        call.name_positional(parameters.split(), 1)
    elif name == "predict_classes" or (name == "predict_proba" and is_model):
        name = "predict"
    call.function = method.with_changes(attr=cst.Name(name))
    if name == "save" and not is_model:
        path = call.get("filepath", 0)
        endings = survey.endings(syntax.plain(path)) if path else {""}
        is_model = all(text.endswith((".h5", ".hdf5")) for text in endings) and len(call.positional) == 1
        if not is_model:
            return call.node()
    is_loop = name in ("fit", "evaluate", "predict")
    if is_loop and not (is_model or old != name or _LOOP_KEYWORDS & set(call.keywords)):
        return call.node()  # Many libraries have these.
    constructors.translate_keywords(context, call, f".{name}")
    if is_loop:
        _steps(context, call)
        if value_of(call.get("class_weight")) in ("auto", "balanced"):
            weighting = syntax.plain_code(call.pop("class_weight"))
            context.mention(f"Dropped `class_weight={weighting}`, which did nothing.")
        if call.get("validation_split") and isinstance(call.get("validation_data"), (cst.Tuple, cst.List)):
            call.pop("validation_split")
            context.mention("Dropped `validation_split`, which Keras ignores beside `validation_data`.")
    elif name == "compile":
        _compile(context, call)
    elif name in ("save", "save_weights"):
        file_names.writing(context, call, file_names.MODEL if name == "save" else file_names.WEIGHTS)
    elif name == "load_weights":
        file_names.reading(context, call)
        if value_of(call.get("by_name", 1)) is True and "save_weights" in survey.attributes:
            context.mention(
                "`by_name` works for old .h5 files only. Files saved from now on match by position."
            )
    elif name in ("get_input_at", "get_output_at") and value_of(call.get("node_index", 0)) == 0:
        return context.build(f"{{0}}.{name.split('_')[1]}", receiver)
    elif name == "pop" and syntax.dotted(receiver) in {f"{model}.layers" for model in survey.models}:
        context.leave(
            "`layers` is a copy, so this removes nothing. Use a Sequential's `pop`, or `layers[-2].output`."
        )
    elif name == "add_weight" and isinstance(call.get("name", 0), cst.BaseString):
        call.name_positional(("name", "shape", "dtype", "initializer"), 0)
    elif name in table.GONE_METHODS:
        context.leave(f"There is no `{name}`: {table.GONE_METHODS[name]}.")
    if is_model and name in _CHECKED and name not in survey.functions:
        constructors.check_keywords(context, call, f".{name}")
    if old == "predict_classes":
        return context.build("{classes_of}({0})", call.node())
    return (None if call.args else _without_arguments(context, name, receiver)) or call.node()


def _without_arguments(
    context: Context, name: str, receiver: cst.BaseExpression
) -> cst.BaseExpression | None:
    is_super = syntax.code(receiver).startswith("super(")
    if name == "reset_states":
        return context.build("{0}.reset_state()" if is_super else "{reset_states}({0})", receiver)
    if name == "numpy" and "torch" not in context.survey.imported and not isinstance(receiver, cst.Attribute):
        return context.build("{keras}.ops.convert_to_numpy({0})", receiver)  # It may carry a gradient.
    if name in ("expect_partial", "assert_consumed") and ".load_weights(" in syntax.code(receiver):
        return receiver
    if name == "get_shape":
        return context.build("{0}.shape", receiver)
    if name == "as_list" and "shape" in syntax.code(receiver):
        return context.build("list({0})", receiver)
    if name == "next" and "next" not in context.survey.bound:
        made_by = context.survey.values.get(syntax.code(receiver), [syntax.plain(receiver)])
        return context.build("next({0})", receiver) if all(map(_is_flow, made_by)) else None
    return None


def attribute(context: Context, node: cst.Attribute) -> cst.BaseExpression:
    """Return what takes the place of an attribute of an optimizer, a layer or a tensor."""
    survey, name = context.survey, node.attr.value
    is_gone = name in table.GONE_ATTRIBUTES and syntax.dotted(node.value) == "self" and survey.overrides
    if is_gone and (f"self.{name}" in survey.values) == name.endswith("weights"):
        context.leave(f"{table.GONE_ATTRIBUTES[name]}.")
    if name not in ("lr", "input_shape", "output_shape", *table.ATTRIBUTES):
        return node
    holder = syntax.plain_code(node.value)
    is_optimizer = any(survey.callee(one).startswith("optimizers.") for one in survey.values.get(holder, []))
    if name == "lr" and (holder.endswith(".optimizer") or is_optimizer):
        return node.with_changes(attr=cst.Name("learning_rate"))
    if name in ("input_shape", "output_shape") and f"{holder}.{name}" not in survey.values:
        is_layer = holder in survey.layers or survey.makes_layer(syntax.plain(node.value))
        return context.build(f"{{0}}.{name.replace('_', '.')}", node.value) if is_layer else node
    is_generator = any(map(_is_flow, survey.values.get(holder, [])))
    if name == "_keras_shape" or (name in table.ATTRIBUTES and is_generator):
        return node.with_changes(attr=cst.Name(table.ATTRIBUTES[name]))
    return node


def _is_flow(node: ast.expr) -> bool:
    """Whether an expression makes the iterator of an ImageDataGenerator."""
    return ".flow" in ast.unparse(node)


def _steps(context: Context, call: Call) -> None:
    for old, (new, source) in table.SAMPLE_COUNTS.items():
        samples, generator = call.get(old), call.get(source, 0 if source == "x" else None)
        if samples is None:
            continue
        size = None if generator is None else _batch_size(context, generator)
        if size is None:
            context.leave(f"`{old}` counted samples. Divide it by the batch size, and pass it as `{new}`.")
        else:
            call.rename(old, new)
            call.set(new, context.build("{0} / {1}", syntax.atom(samples), syntax.atom(size)))
    for keyword in ("steps_per_epoch", "validation_steps", "steps"):
        if (steps := call.get(keyword)) is not None:
            sources = [syntax.plain(steps), *context.survey.values.get(syntax.code(steps), [])]
            if any(isinstance(one, ast.BinOp) and isinstance(one.op, ast.Div) for one in sources):
                call.set(keyword, context.build("{math}.ceil({0})", steps))  # As Keras 2 counted a fraction.


def _batch_size(context: Context, generator: cst.BaseExpression) -> cst.BaseExpression | None:
    if isinstance(generator, cst.Call):
        is_flow = syntax.code(generator.func).endswith(".flow")
        size = Call(generator).get("batch_size", 2 if is_flow else None)
        return size or (cst.Integer("32") if ".flow" in syntax.code(generator.func) else None)
    values = context.survey.values.get(syntax.code(generator), [])
    return context.build("{0}.batch_size", generator) if values and all(map(_is_flow, values)) else None


def _compile(context: Context, call: Call) -> None:
    given = value_of(call.get("optimizer", 0))
    name = table.RENAMED["optimizers"].get(given.lower()) if isinstance(given, str) else None
    if context.era == "2" and name in table.OLD_OPTIMIZERS:
        optimizer = Call(cst.Call(context.build(f"{{keras}}.optimizers.{name}")))
        constructors.optimizer(context, optimizer, name)
        call.set("optimizer", optimizer.node(), 0)
    if context.era != "3":  # `loss_weights` has since moved in front of `metrics`.
        call.name_positional(("metrics", "loss_weights"), 2)

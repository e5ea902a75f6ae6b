"""Rules for calls of Keras's own classes and functions."""

import re

import libcst as cst

from kerasish.migrate import file_names, names, syntax, table
from kerasish.migrate.context import Context
from kerasish.migrate.syntax import Call, value_of


def translate_keywords(context: Context, call: Call, new: str) -> None:
    """Rename and drop keywords as the table says. `new` is today's path, or ".method"."""
    renamed = {old: name for row in names.rows(table.KEYWORDS, new) for old, name in row.items()}
    dropped = " ".join(names.rows(table.DROPPED, new)).split()
    lost = {old: entry for row in names.rows(table.LOST, new) for old, entry in row.items()}
    for keyword in call.keywords:
        if keyword in renamed and renamed[keyword] not in call.keywords:
            call.rename(keyword, renamed[keyword])
        elif keyword in dropped:
            call.pop(keyword)
        elif keyword in lost and value_of(call.pop(keyword)) not in lost[keyword][0]:
            context.mention(f"Dropped `{keyword}`: {lost[keyword][1]}.")


def check_keywords(context: Context, call: Call, new: str) -> None:
    """Note the keywords that kerasish would refuse."""
    known = names.keywords_of(names.find(f"Model{new}" if new.startswith(".") else new))
    for keyword in call.keywords:
        if known is not None and keyword not in known:
            context.leave(f"`{new.rpartition('.')[2]}` has no argument `{keyword}`.")


def translate(context: Context, call: Call, old: str, new: str) -> cst.BaseExpression:
    """Return what takes the place of a call of the old path, which is now `new`."""
    family, _, name = new.rpartition(".")
    if new in table.CALLS:
        return _replaced(context, call, new)
    if old.endswith((".merge", ".Merge")):
        return _merge(context, call, old)
    if family == "layers" and re.search(r"Conv.*[23]D", name):
        _kernel_size(context, call, name, old)
    translate_keywords(context, call, new)
    if isinstance(order := value_of(call.get("data_format")), str) and order in table.DIM_ORDERINGS:
        call.set("data_format", syntax.build(repr(table.DIM_ORDERINGS[order])))
    if family == "layers" or new == "Input":
        _layer(context, call, name, old)
    elif family == "optimizers" and name[0].isupper():
        optimizer(context, call, name)
    elif new == "regularizers.l1_l2" and context.era != "3" and not call.is_open:
        for position, keyword in enumerate(("l1", "l2")):
            if call.get(keyword, position) is None:
                pin(context, call, keyword, table.OLD_L1_L2)
    elif new == "callbacks.ModelCheckpoint":
        only_weights = value_of(call.get("save_weights_only", 4) or cst.Name("False"))
        if only_weights is syntax.UNKNOWN:
            context.leave("`filepath` must end in '.weights.h5' with `save_weights_only`, else in '.keras'.")
        else:
            ending = file_names.WEIGHTS if only_weights else file_names.MODEL
            file_names.writing(context, call, ending, makes_folder=True)
    elif name == "save_model":
        file_names.writing(context, call, file_names.MODEL, 1)
    elif name == "load_model":
        file_names.reading(context, call, is_model=True)
    elif name == "to_categorical" and (dtype := call.pop("dtype", 2)):
        return context.build("{0}.astype({1})", call.node(), dtype)
    elif family == "initializers" and ".initializations." in old:
        return _initializer(context, call, old.rpartition(".")[2], name)
    elif new in table.HELPERS and "nb_epoch" in call.keywords and "epochs" not in call.keywords:
        call.rename("nb_epoch", "epochs")
        context.mention("`nb_epoch` is now `epochs`. Keras 2 ignored it here, and trained for one epoch.")
    return call.node()


def _replaced(context: Context, call: Call, new: str) -> cst.BaseExpression:
    parts = [arg.value for arg in call.args]
    first = value_of(parts[0]) if parts else None
    if new.endswith("devices") and first == "CPU":
        return syntax.build('["cpu"]')
    if new == "tensorflow.device" and "cpu" in str(first).lower():
        context.mention("This no longer picks the CPU: call the model's `to('cpu')` for that.")
    if new == "backend.set_image_dim_ordering" and first in ("th", "tf"):
        return context.build(f'{{keras}}.config.set_image_data_format("{table.DIM_ORDERINGS[first]}")')
    return context.build(table.CALLS[new], *parts) if parts or "{0}" not in table.CALLS[new] else call.node()


def pin(context: Context, call: Call, keyword: str, value: object) -> None:
    """Write an old default out."""
    call.set(keyword, syntax.build(repr(value)))
    context.mention(f"Wrote out the old default `{keyword}={value}`. `--written-for 3` leaves it out.")


def _initializer(context: Context, call: Call, old: str, name: str) -> cst.BaseExpression:
    shape, scale = call.get("shape", 0), call.get("scale", 1)
    if shape is None:
        return call.node()
    made = table.SCALED_INITIALIZERS[old] if scale and old in table.SCALED_INITIALIZERS else f"{name}()"
    return context.build(f"{{keras}}.initializers.{made}({{0}})", shape, syntax.atom(scale or shape))


def with_dtype(parameters: cst.Parameters) -> cst.Parameters:
    """Let a function that initializes weights be called as it now is, with a shape and a `dtype`."""
    params = list(parameters.params)
    if not params or parameters.star_kwarg or any(param.name.value == "dtype" for param in params):
        return parameters
    none = {"default": cst.Name("None"), "equal": syntax.TIGHT}
    params = [p.with_changes(**none) if p.name.value == "name" and not p.default else p for p in params]
    return parameters.with_changes(params=[*params, cst.Param(cst.Name("dtype")).with_changes(**none)])


def optimizer(context: Context, call: Call, name: str) -> None:
    """Keep an optimizer's old defaults, and its `decay`."""
    parameters = table.OPTIMIZER_PARAMETERS.get(name, "").split()
    if context.era == "2" and len(call.positional) > (1 if name == "Adagrad" else 2):
        call.name_positional(parameters, 1)
    if value_of(call.get("epsilon")) is None:
        call.pop("epsilon")
    for position, (keyword, value) in enumerate(table.OLD_OPTIMIZERS.get(name, {}).items()):
        if context.era == "2" and call.get(keyword, position) is None and not call.is_open:
            pin(context, call, keyword, value)
    if name in ("RMSprop", "Adagrad") and call.get("epsilon") and context.era != "3":
        context.mention("`epsilon` is now added under the root. If it was added after it, pass its square.")
    if call.get("decay") is None or (call.is_open and call.get("learning_rate", 0) is None):
        return
    decay = call.pop("decay")
    if decay is None or value_of(decay) in (0, None):
        return
    setters = {"callbacks.LearningRateScheduler", "callbacks.ReduceLROnPlateau", "backend.set_value"}
    is_assigned = any(re.search(r"optimizer\.(lr|learning_rate)$", one) for one in context.survey.values)
    if is_assigned or setters & context.survey.used:
        context.leave(
            f"Dropped `decay={syntax.code(decay)}`, as the program also sets the learning rate itself. "
            "Keras 2 divided that rate by `1 + decay * step`."
        )
        return
    rate = call.get("learning_rate", 0) or syntax.build(repr(table.LEARNING_RATES.get(name, 0.001)))
    schedule = "{keras}.optimizers.schedules.InverseTimeDecay({0}, 1, {1})"
    call.set("learning_rate", context.build(schedule, rate, decay), 0)


def _layer(context: Context, call: Call, name: str, old: str) -> None:
    if name.startswith("Random"):
        context.mention("Outside `fit`, this layer now augments only in a call with `training=True`.")
    shape = call.get("input_shape")
    sizes = [value_of(size.value) for size in shape.elements] if isinstance(shape, cst.Tuple) else []
    is_planar = name.endswith("2D") and len(sizes) == 3 and sizes[0] in (1, 3) and sizes[2] not in (1, 3)
    if is_planar and context.era == "2" and not {"channels_first", "th"} & context.survey.strings:
        context.mention(
            "If the channels come first here, call `config.set_image_data_format('channels_first')`."
        )
    if name in ("SimpleRNN", "LSTM", "GRU", "Conv1D", "Convolution1D") and call.get("input_dim"):
        steps = call.pop("input_length") or cst.Name("None")
        call.rename("input_dim", "input_shape")
        call.set("input_shape", context.build("({0}, {1})", steps, call.get("input_shape") or steps))
    elif name != "Embedding" and call.get("input_shape"):
        call.pop("input_length")
    size = call.get("shape", 0) if name in ("Input", "InputLayer") else None
    if size and context.survey.is_number(syntax.plain(size)):
        call.set("shape", context.build("({0},)", size), 0)
    has_old_gates = name in ("LSTM", "GRU") and context.era == "2" and "CuDNN" not in old
    if has_old_gates and "load_weights" in context.survey.attributes:
        if name == "GRU" and call.get("reset_after") is None and not call.is_open:
            pin(context, call, "reset_after", False)
        if call.get("recurrent_activation", 2) is None:
            context.mention(
                "Before Keras 2.3 the gates were `clip(0.2 * x + 0.5, 0, 1)`. To use weights from then, pass "
                "that as `recurrent_activation`."
            )


def _kernel_size(context: Context, call: Call, name: str, old: str) -> None:
    """Join the sides of a kernel that Keras 1 took one by one, where today's third argument is `strides`."""
    keywords = table.KERNEL_SIDES[re.findall("[23]D", name)[0]]
    if all(map(call.get, keywords)):
        position = None
        sides = [*filter(None, [call.get(keywords[0]), *map(call.pop, keywords[1:])])]
        call.rename(keywords[0], "kernel_size")
    else:
        position, sides = 1, [*call.positional[1 : 1 + len(keywords)]]
        old_keywords = table.KEYWORDS[r"layers\..*"].keys() & set(call.keywords)
        is_sure = "Deconv" in old or "Atrous" in old or old_keywords or call.get("strides")
        is_old = is_sure or (context.era == "2" and not call.get("padding"))
        if len(sides) < len(keywords) or not is_old or context.survey.may_be_tuple(syntax.plain(sides[1])):
            return
        if not is_sure:
            context.mention(
                "Read as the sides of the kernel, as up to Keras 2.3, and not as kernel and stride."
            )
        if "Deconv" in old:
            call.rename("output_shape", "output_shape", 1 + len(keywords))
        for _ in keywords[1:]:
            call.pop("", 2)
    template = f"({', '.join(f'{{{index}}}' for index in range(len(sides)))})"
    call.set("kernel_size", context.build(template, *sides), position)


def _merge(context: Context, call: Call, old: str) -> cst.BaseExpression:
    given = call.get("mode", 1)
    mode = "sum" if given is None else value_of(given)
    parts = call.get("inputs", 0) or call.get("layers")
    is_function = isinstance(given, cst.Lambda) or syntax.plain_code(given) in context.survey.functions
    if parts and is_function and old.endswith("merge") and len(call.positional) == 1:
        call.pop("inputs", 0)
        call.rename("mode", "function")
        call.function = context.build("{keras}.layers.Lambda")
        return context.build("{0}({1})", call.node(), parts)
    if parts is None or mode not in table.MERGE_MODES or len(call.positional) > 2:
        context.leave("Write this merge with `layers.add`, `layers.concatenate` or a `Lambda` layer.")
        return call.node()
    for keyword in ("output_shape", "dot_axes" if mode == "concat" else "concat_axis"):
        call.pop(keyword)
    call.pop("mode", 1)
    call.rename("concat_axis", "axis")
    if table.MERGE_MODES[mode] == "dot":
        call.set("axes", call.pop("dot_axes") or syntax.build("-1"))
    if mode == "cos":
        call.set("normalize", cst.Name("True"))
    function = context.build(f"{{keras}}.layers.{table.MERGE_MODES[mode]}")
    if old.endswith("Merge"):
        call.rename("layers", "models", 0)
        call.set("merge", function)
        function = context.build("{merged_models}")
    call.function = function
    return call.node()


def pop_batch_shape(context: Context, call: Call) -> cst.BaseExpression | None:
    """Take from a layer the batch shape that now goes to an Input."""
    if call.get("batch_size") and (shape := call.pop("input_shape")):
        return context.build("({0}, *{1})", call.pop("batch_size") or shape, syntax.atom(shape))
    return call.pop("batch_input_shape")

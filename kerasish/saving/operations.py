"""A graph's function calls as Keras writes them: a class with settings, called on the tensors."""

import inspect
from collections.abc import Callable
from typing import Any

from kerasish.config import resolve_data_format
from kerasish.core import keras_settings, propagation, registry, torch_names
from kerasish.core.names import suggestion
from kerasish.core.tensors import dtype_name

Call = tuple[tuple[Any, ...], dict[str, Any]]

# The parameters that Keras passes at the call. The others are the operation's config.
_OPERANDS = """
    a atol b beta bias condition constant_values data depthwise_kernel fill_value gamma images indices inputs
    kernel key mask mean offset output output_length pointwise_kernel predictions query rtol scale segment_ids
    sorted_sequence start_indices target target_length targets transform updates value values variable
    variance weights x x1 x2 xs
"""
_SETTINGS = {
    ("affine_transform", "fill_value"),
    ("diagonal", "offset"),
    ("resize", "fill_value"),
    ("sigmoid", "beta"),
    ("squareplus", "b"),
    ("tanh", "beta"),
    ("trace", "offset"),
}
_MODULES = {  # Everything else is in "numpy".
    "core": "cast scatter scatter_update slice slice_update stop_gradient unstack",
    "image": "affine_transform extract_patches resize",
    "linalg": "cholesky det inv norm qr solve svd",
    "math": "erf erfinv fft fft2 ifft2 in_top_k logsumexp rsqrt segment_sum top_k",
    "nn": """
        average_pool batch_normalization celu conv ctc_loss depthwise_conv dot_product_attention elu gelu glu
        hard_shrink hard_sigmoid hard_silu hard_tanh layer_normalization leaky_relu log_sigmoid log_softmax
        max_pool moments multi_hot normalize one_hot relu relu6 rms_normalization selu sigmoid silu
        soft_shrink softmax softplus softsign sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink
        threshold conv_transpose separable_conv binary_crossentropy categorical_crossentropy
        sparse_categorical_crossentropy
    """,
}
_CLASS_NAMES = {
    "batch_normalization": "BatchNorm",
    "ctc_loss": "CTCLoss",
    "fft": "FFT",
    "fft2": "FFT2",
    "ifft2": "IFFT2",
    "layer_normalization": "LayerNorm",
    "rms_normalization": "RMSNorm",
    "searchsorted": "SearchSorted",
    "svd": "SVD",
}
_SYNONYMS = {"abs": "absolute", "amax": "max", "amin": "min", "truedivide": "divide"}
# A file could make these loop for ever.
_CONTROL_FLOW = ("cond", "fori_loop", "vectorized_map", "while_loop")


class MaskDropping:
    """A function of a graph from an older file, which treats padding as data and hands no mask on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = function, function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return propagation.call(self.__wrapped__, args, kwargs, follows_masks=False)


def _class_name(function: Callable[..., Any]) -> str:
    name = function.__name__
    return _CLASS_NAMES.get(name) or "".join(word.capitalize() for word in name.split("_"))


def _operations() -> list[Callable[..., Any]]:
    return [function for function in registry.members("ops") if function.__name__ not in _CONTROL_FLOW]


def _is_known_by_name(function: Any) -> bool:
    ours = [*registry.members("activations"), *filter(inspect.isfunction, registry.members("losses"))]
    return id(function) in torch_names.NAME_OF or function in ours


def _operand_names(function: Callable[..., Any]) -> list[str]:
    operands = _OPERANDS.split()
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if (name in operands and (function.__name__, name) not in _SETTINGS)
        or parameter.kind is parameter.VAR_POSITIONAL
    ]


def _has_many_operands(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(function).parameters.values())


def describe(function: Callable[..., Any], call: Call, name: str) -> tuple[dict[str, Any], Call]:
    """Return the record of a function in a graph, and the arguments that its node keeps."""
    if isinstance(function, MaskDropping):
        record, call = describe(function.__wrapped__, call, name)
        return record | {"drops_mask": True}, call
    formula = inspect.unwrap(function)  # An activation is the operation of the same formula.
    found = next((known for known in _operations() if inspect.unwrap(known) is formula), None)
    if found is None:
        if not _is_known_by_name(function):
            raise ValueError(
                f"The graph calls `{function.__name__}` on a symbolic tensor, and a config cannot name that "
                "function. Use `kerasish.ops`, or move the call into a Lambda or a layer's `call`."
            )
        return registry.function_record(function), call
    bound = inspect.signature(found).bind(*call[0], **call[1])
    given, operands = dict(bound.arguments), _operand_names(found)
    settings = {key: value for key, value in given.items() if key not in operands}
    if found.__name__ == "get_item" and isinstance(given["key"], list):
        given["key"] = (given["key"],)  # JSON has no tuples, so a list in a file is a key for each axis.
    if "data_format" in bound.signature.parameters:  # Keras's pooling takes None for channels first.
        settings["data_format"] = resolve_data_format(settings.get("data_format"))
    args = [given.get(key, bound.signature.parameters[key].default) for key in operands]
    module = next((key for key, names in _MODULES.items() if found.__name__ in names.split()), "numpy")
    if "dtype" in settings and inspect.isclass(settings["dtype"]):
        settings["dtype"] = dtype_name(settings["dtype"])
    record = {
        "module": f"keras.src.ops.{module}",
        "class_name": _class_name(found),
        "config": registry.serialize(settings) | {"name": name},
        "registered_name": _class_name(found),
    }
    return record, (tuple(args[0] if _has_many_operands(found) else args), {})


def is_operation(record: dict[str, Any]) -> bool:
    """Whether an entry of a graph's `layers` is a function."""
    module = record.get("module") or ""
    return record["class_name"] == "function" or module.startswith(
        ("keras.src.ops.", "keras.src.activations")
    )


def rebuild(record: dict[str, Any], call: Call) -> tuple[Callable[..., Any], Call]:
    """Return the function and the arguments that `describe`, or Keras, was given."""
    if record.get("drops_mask"):
        plain, call = rebuild(record | {"drops_mask": False}, call)
        return MaskDropping(plain), call
    if record["class_name"] == "function":
        function = registry.deserialize(record)
        if not _is_known_by_name(function):
            raise ValueError(f"A graph cannot call the function {record['config']!r}.")
        return function, call
    known = {_class_name(function).lower(): function for function in _operations()}
    spelling = record["class_name"].lower()
    if (function := known.get(_SYNONYMS.get(spelling, spelling))) is None:
        raise ValueError(
            f"Keras's operation {record['class_name']!r} is not supported. "
            f"{suggestion(record['class_name'], known)}"
        )
    (args, kwargs), config = call, keras_settings.without_inert(function, record["config"])
    settings = registry.deserialize({key: config[key] for key in config if key != "name"})
    if "dtype" not in inspect.signature(function).parameters:
        settings.pop("dtype", None)
    if _has_many_operands(function):
        first = [settings.pop("subscripts")] if "subscripts" in settings else []
        return function, ((*first, *args), settings | kwargs)
    if function.__name__ == "get_item" and isinstance(args[1], list):
        args = args[0], tuple(args[1])
    names = _operand_names(function)
    given = dict(zip(names[: len(args)], args, strict=True)) | settings | kwargs
    # Positional where possible: masks follow a function's positional arguments.
    bound = inspect.signature(function).bind(**given)
    return function, (bound.args, bound.kwargs)

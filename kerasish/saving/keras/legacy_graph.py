"""The connections and the bare operations in a legacy file's graph, rewritten as Keras 3 has them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerasish import ops
from kerasish.core import arguments, registry, tags, tree
from kerasish.core.names import suggestion
from kerasish.layers.base.layer import Layer
from kerasish.saving import limits

ENDPOINTS = ("input_layers", "output_layers")
_MERGES = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
_OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
# TensorFlow's functions, by the last part of their names, that are the operation of the same name.
_NAMESAKES = """
    abs add cast cos divide elu exp expand_dims gelu leaky_relu log matmul maximum minimum multiply negative relu
    relu6 reshape selu sigmoid silu sin softmax softplus sqrt square squeeze stack subtract tanh transpose
"""
_OPERATIONS = {name: name for name in _NAMESAKES.split()} | {
    "bias_add": "add",
    "clip_by_value": "clip",
    "concat": "concatenate",
    "getitem": "get_item",
    "identity": "copy",
    "pow": "power",
    "truediv": "divide",
    **{f"reduce_{name}": name for name in ("max", "mean", "min", "sum")},
}
_KEYWORDS = {
    "alpha": "negative_slope",
    "b": "x2",
    "bias": "x2",
    "y": "x2",
    "shape": "newshape",
    "perm": "axes",
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
}
# Keywords at the values at which they do nothing.
_INERT = [("conjugate", False), ("data_format", "NHWC"), ("data_format", None)]


@registry.register("legacy")
class UnmaskedOperation(Layer):
    """An operation whose result has no mask, like that of a TensorFlow function in Keras 2."""

    mask_rules = ("drop",)

    def __init__(self, function: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function = arguments.one_of("function", function, _OPERATIONS.values())

    def call(self, *args: Any, **kwargs: Any) -> Tensor:
        return tags.with_mask(getattr(ops, self.function)(*args, **kwargs), None)


@registry.register("legacy")
class IntersectingMerge(Layer):
    """A merge layer as Keras 2 had it: a step of the result is padding if it is in any input."""

    def __init__(self, merge: Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.merge = merge

    def call(self, inputs: list[Tensor]) -> Tensor:
        return self.merge([tags.with_mask(tensor, None) for tensor in inputs])

    def compute_mask(self, inputs: list[Tensor], previous_mask: tree.Tree = None) -> Tensor | None:
        masks = [mask for mask in previous_mask or () if mask is not None]
        return functools.reduce(torch.logical_and, masks) if masks else None


def legacy_record(kind: str, **config: Any) -> dict[str, Any]:
    """Return the record of a class that is registered as "legacy"."""
    return {"module": "keras.legacy", "class_name": kind, "config": config}


def mark_masked_calls(model: dict[str, Any]) -> None:
    """In a Keras 2 model that makes masks, note on each layer of a graph that the old rules apply."""
    members = limits.dicts_in(model)
    if any(member.get("mask_zero") or member.get("class_name") == "Masking" for member in members):
        for member in members:
            if "inbound_nodes" in member:
                member["may_get_masks"] = True


def with_old_masks(record: dict[str, Any]) -> dict[str, Any]:
    """Wrap the record of a merge layer, unless it joins along the steps, which has not changed."""
    if record["class_name"] not in _MERGES or record["config"].get("axis") == 1:
        return record
    merge = {key: record[key] for key in ("module", "class_name", "config")}
    return record | legacy_record("IntersectingMerge", name=record["name"], merge=merge)


def untagged(value: Any) -> Any:
    """Return plain lists for the tuples, shapes and arrays that Keras 2 tags."""
    if isinstance(value, dict):
        if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
            return untagged(value["items"])
        if value.get("type") == "ndarray" and "value" in value:
            return value["value"]
        if value.get("class_name") == "__tuple__":
            return untagged(value["config"])
        return {key: untagged(item) for key, item in value.items()}
    return [untagged(item) for item in value] if isinstance(value, list) else value


def plain_name(name: str) -> str:
    """Return a layer's name without the slashes that Keras 2 allowed."""
    return name.replace("/", "_")


def as_operation(record: dict[str, Any], is_old: bool) -> dict[str, Any] | None:
    """Return the record of an operation, or None for a layer. Legacy files do not say which it is."""
    kind, config = record["class_name"], record["config"]
    if "inbound_nodes" not in record or kind == "InputLayer":
        return None
    if kind in _OPERATION_LAYERS:
        if (function := config["function"].rpartition(".")[2]) not in _OPERATIONS:
            raise ValueError(
                f"Its graph calls TensorFlow's `{config['function']}`, which is not supported. "
                f"{suggestion(function, _OPERATIONS)} Build the model in code, and call its `load_weights`."
            )
        operation = _OPERATIONS[function]
        if record.get("may_get_masks") and function != "getitem":
            return record | legacy_record("UnmaskedOperation", name=record["name"], function=operation)
        kind, config = operation.replace("_", ""), {}
    elif is_old or "trainable" in config or _is_layer(kind, config):
        return None
    return record | {"module": "keras.src.ops.numpy", "class_name": kind, "config": config}


def _is_layer(kind: str, config: dict[str, Any]) -> bool:
    try:
        return not registry.is_builtin(registry.lookup("layers", kind)) or "dtype" in config
    except ValueError:
        return False


def _is_place(value: Any) -> bool:
    """Whether this is [layer, call, output], perhaps followed by the keywords of the call that reads it."""
    is_long_enough = isinstance(value, list) and len(value) in (3, 4)
    return is_long_enough and isinstance(value[0], str) and type(value[1]) is int


def _map_places(function: Callable[[list[Any]], Any], value: Any) -> Any:
    if _is_place(value):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_places(function, item) for key, item in value.items()}
    return [_map_places(function, item) for item in value] if isinstance(value, list) else value


def places_in(value: Any) -> list[list[Any]]:
    """Return each [layer, call, output] in a part of a graph's config, also those among a call's keywords."""
    found: list[list[Any]] = []
    _map_places(found.append, value)
    return [inner for place in found for inner in (place, *places_in(place[3:]))]


def only_member(value: Any) -> Any:
    """Return the member of a list of one, and anything else as it is."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _needed(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The records without those that only `add_loss` and `add_metric` read. An AddLoss stays, uncalled."""
    records = config["layers"]
    if not any(record["class_name"] in ("AddLoss", "AddMetric") for record in records):
        return records
    nodes = {record["name"]: record["inbound_nodes"] for record in records}
    wanted = places_in([config[key] for key in ENDPOINTS])
    for place in wanted:
        wanted += places_in(nodes.pop(place[0], []))
    return [
        record | {"inbound_nodes": []} if record["name"] in nodes else record
        for record in records
        if record["name"] not in nodes or record["class_name"] == "AddLoss"
    ]


def connections(config: dict[str, Any]) -> dict[str, Any]:
    """Return the `layers`, `input_layers` and `output_layers` of a Keras 2 graph."""
    records = _needed(config)
    places = places_in([[record["inbound_nodes"] for record in records], config["output_layers"]])
    # The making of a nested model may count as its first call, to which nothing then refers.
    models = {r["name"]: r for r in records if isinstance(r["config"], list) or "layers" in r["config"]}
    counts_from_one = models.keys() - {place[0] for place in places if place[1] == 0}

    def history(place: list[Any]) -> list[Any]:
        return [plain_name(place[0]), place[1] - (place[0] in counts_from_one), place[2]]

    def tensor(place: list[Any]) -> Any:
        if place[0] == "_CONSTANT_VALUE":
            return place[2]
        return {"class_name": "__keras_tensor__", "config": {"keras_history": history(place)}}

    def endpoint(place: list[Any]) -> list[Any]:
        name, call, output = history(place)
        return [name, call + (place[0] in models and "output_layers" in models[place[0]]["config"]), output]

    def node(record: dict[str, Any], old: Any) -> dict[str, Any]:
        first = places_in(old)[0]
        inputs, kwargs = _map_places(tensor, old), _map_places(tensor, first[3] if len(first) == 4 else {})
        if record["class_name"] in _OPERATION_LAYERS:
            is_gelu = record["config"]["function"].endswith("gelu")  # TensorFlow's is exact by default.
            return _operation_node(inputs, {"approximate": False} | kwargs if is_gelu else kwargs)
        if record["class_name"] not in _MERGES:
            inputs = only_member(inputs)
        if record["class_name"].endswith("Attention") and record["config"].get("causal") is True:
            kwargs["use_causal_mask"] = True
        is_recurrent = re.fullmatch(r"Bidirectional|.*(RNN|LSTM|GRU)(\dD)?", record["class_name"])
        if is_recurrent and isinstance(inputs, list):
            inputs, kwargs["initial_state"] = inputs[0], inputs[1:]
        return {"args": [inputs], "kwargs": kwargs, "keeps_training": True}

    layers = [
        record
        | {"name": plain_name(record["name"])}
        | {"inbound_nodes": [node(record, old) for old in record["inbound_nodes"]]}
        for record in records
    ]
    return {"layers": layers} | {key: _map_places(endpoint, only_member(config[key])) for key in ENDPOINTS}


def _operation_node(inputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if "slice_spec" not in kwargs:
        used = (key for key, item in kwargs.items() if key != "name" and (key, item) not in _INERT)
        return {"args": [inputs], "kwargs": {_KEYWORDS.get(key, key): kwargs[key] for key in used}}
    return {"args": [inputs, list(map(_index, tree.as_list(kwargs["slice_spec"])))], "kwargs": {}}


def _index(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return {"class_name": "__slice__", "config": part} if "start" in part else {"config": {}} | part

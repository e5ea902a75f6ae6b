"""What decides a model's predictions beside its weights, in one form for a model and for a file's config.

An outline is plain data. It has a layer's `class`, `name` and `settings`, and the outlines of its `parts`. That
of a graph or a stack also has `calls`, each the key of a part with the positions of the calls that it reads,
and the positions of its `inputs` and `outputs`.
"""

import collections
import inspect
import re
from collections.abc import Container
from typing import Any, TypeAlias

from torch import Tensor, nn

from kerasish.core import registry, tree
from kerasish.core.names import numbered, snake_case
from kerasish.core.owned import graph_of, is_functional, state_of, topology_of
from kerasish.core.settings import Reading
from kerasish.layers.base import torch_modules
from kerasish.saving import operations
from kerasish.saving.keras import legacy_config, legacy_graph

Outline: TypeAlias = dict[str, Any]

# These change what a layer computes from weights of the same shapes. All others may differ from the file's.
_COMPARED = """
    activation attention_axes axis causal center data_format dilation_rate dims epsilon go_backwards groups
    interpolation invert mask_token mask_value mask_zero mean merge_mode ngrams normalize normalize_first
    num_oov_indices offset output_padding padding recurrent_activation reset_after scale score_mode
    sliding_window split standardize strides variance
"""
_READ = frozenset(f"{_COMPARED} alpha kernel_size max_value negative_slope threshold".split())
_ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "ThresholdedReLU")
_ENDS_IN_ACTIVATION = re.compile(r"Activation|Dense|LocallyConnected2D|\w*Conv\dD(Transpose)?")
UNKNOWN = "unknown"


def _outline(kind: str, name: Any, config: dict[str, Any], parts: dict[str, Outline]) -> Outline:
    if kind == "TimeDistributed" and "layer" in parts:
        return parts["layer"] | {"name": name, "rank": None}
    settings = {key: config[key] for key in _COMPARED.split() if key in config}
    if set(tree.flatten(config.get("kernel_size"))) == {1} or "Pooling" in kind:
        # They make no difference to a single pixel, and a pool's follow the size of the input.
        settings = {key: item for key, item in settings.items() if key not in ("padding", "dilation_rate")}
    if "Pooling" in kind:
        settings.pop("strides", None)
    if "cell" in parts:
        settings, parts = parts["cell"]["settings"] | settings, parts["cell"]["parts"]
    outline = {"class": kind, "name": name, "settings": settings, "parts": parts}
    if kind in _ACTIVATION_LAYERS:
        outline["activation"] = _activation_of(kind, config)
    elif _ENDS_IN_ACTIVATION.fullmatch(kind):
        outline["activation"] = settings.pop("activation", "linear")
    return outline


def _activation_of(kind: str, config: dict[str, Any]) -> str:
    """Spell an activation layer as the function that equals it, if there is one."""
    slope = config.get("negative_slope", config.get("alpha"))
    if kind == "ReLU" and not config.get("threshold") and (not slope or config.get("max_value") is None):
        top = config.get("max_value")
        kind = "LeakyReLU" if slope else "relu" if top is None else f"relu{top:g}"
    if kind in ("LeakyReLU", "ELU") and slope is not None:
        spelling = f"{'elu' if kind == 'ELU' else 'leaky_relu'}({slope:g})"
        return {"elu(1)": "elu", "leaky_relu(0.2)": "leaky_relu"}.get(spelling, spelling)
    return UNKNOWN if kind.endswith("ReLU") and kind != "PReLU" else kind.lower()


def _as_stack(keys: list[str]) -> Outline:
    calls = [[None, []], *([key, [position]] for position, key in enumerate(keys))]
    return {"calls": calls, "inputs": [0], "outputs": [len(keys)]}


def of_layer(layer: Any, loaded: Container[Tensor] = ()) -> Outline:
    """Return the outline of a layer. Those that hold any of the `loaded` weights have their `shapes`."""
    kind: Any = type(layer)
    is_builtin = registry.is_builtin(layer) and isinstance(layer, registry.Configurable)
    graph = graph_of(layer) if is_functional(layer) else None
    lists_layers = (topology := topology_of(layer)) and topology.lists_layers
    if lists_layers:
        kinds = (snake_case(type(member).__name__) for member in layer.layers)
        children = dict(zip(numbered(kinds, 1), layer.layers, strict=True))
    else:
        children = {
            key.removeprefix("forward_"): one for key, one in layer._modules.items() if one is not None
        }
    names = _READ.intersection(registry.constructor_names(kind)) if is_builtin else ()
    config = {key: _plain(getattr(layer, layer.stored_as.get(key, key))) for key in names}
    parts = {key: of_layer(child, loaded) for key, child in children.items()}
    shape = (state := state_of(layer)) and next(iter(state.build_shapes.values()), None)
    outline: Outline = {"rank": len(shape) if isinstance(shape, tuple) else None}
    outline |= _outline(kind.__name__ if is_builtin else UNKNOWN, getattr(layer, "name", None), config, parts)
    weights = list(torch_modules.all_weights(layer)) if loaded else []
    if loaded and (hasattr(layer, "load_assets") or any(weight in loaded for weight in weights)):
        outline["shapes"] = [tuple(weight.shape) for weight in weights]
    if graph is not None:
        keys = {child: key for key, child in children.items()}
        inputs = {id(tensor): position for position, tensor in enumerate(graph.flat_inputs)}
        nodes = {node: position for position, node in enumerate(graph.nodes, len(inputs))}

        def positions(tensors: Any) -> list[int]:
            return [inputs[id(tensor)] if id(tensor) in inputs else nodes[tensor.node] for tensor in tensors]

        calls = [[keys.get(node.operation), positions(node.inputs)] for node in graph.nodes]
        outline |= {"calls": [[None, []]] * len(inputs) + calls, "inputs": list(inputs.values())}
        outline["outputs"] = positions(tree.flatten(_by_sorted_keys(graph.outputs)))
    elif lists_layers:
        outline |= _as_stack(list(children))
    return outline


def _by_sorted_keys(value: Any) -> Any:
    return [value[key] for key in sorted(value)] if isinstance(value, dict) else value


def _plain(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return of_layer(value).get("activation", UNKNOWN)
    if inspect.isfunction(value) and registry.is_builtin(value):
        return value.__name__
    return UNKNOWN if callable(value) or isinstance(value, Reading) else registry.serialize(value)


def of_record(record: dict[str, Any], version: str) -> Outline:
    """Return the outline of a layer's record, as any version of Keras wrote it."""
    kind, config = record["class_name"], record["config"]
    config = {"layers": config} if isinstance(config, list) else config if isinstance(config, dict) else {}
    is_model = kind in ("Functional", "Model", "Sequential") and "layers" in config
    module = (record.get("module") or "keras").partition(".")[0]
    is_builtin = module in ("keras", "tf_keras") and not operations.is_operation(record)
    is_known = kind == "ThresholdedReLU" or any(kind == one.__name__ for one in registry.members("layers"))
    if not (is_model or (is_builtin and is_known)):
        return _outline(UNKNOWN, config.get("name"), {}, {})
    members = config["layers"] if is_model else config.get("cells", [])
    kinds = (
        "" if operations.is_operation(member) else re.sub("^Model$", "Functional", member["class_name"])
        for member in members
    )
    keys = numbered(map(snake_case, kinds), 1) if is_model else map(str, range(len(members)))
    children = dict(zip(keys, members, strict=True))
    children |= {key: config[key] for key in ("backward_layer", "cell", "layer") if config.get(key)}
    settings = {key: _written(key, config[key], version) for key in _READ.intersection(config)}
    parts = {key: of_record(child, version) for key, child in children.items()}
    name = config.get("name") and legacy_graph.plain_name(config["name"])
    if kind == "Bidirectional" and "backward_layer" not in parts:
        forward = parts["layer"]["settings"]
        backward = forward | {"go_backwards": not forward.get("go_backwards")}
        parts["backward_layer"] = parts["layer"] | {"settings": backward}
    outline = _outline("Functional" if kind == "Model" else kind, name, settings, parts)
    if kind == "Sequential":
        return outline | _as_stack([key for key in children if parts[key]["class"] != "InputLayer"])
    return outline | _connections(config, children) if is_model else outline


def _written(key: str, value: Any, version: str) -> Any:
    value = legacy_graph.untagged(value)
    if isinstance(value, dict) and value.get("class_name") == "function":
        is_builtin = (value.get("module") or "").partition(".")[0] in ("builtins", "keras")
        value = value["config"] if is_builtin else UNKNOWN
    if isinstance(value, dict) and value.get("class_name") in ("__numpy__", "__tensor__"):
        return value["config"]["value"]
    if isinstance(value, dict):
        return of_record(value, version).get("activation", UNKNOWN)
    if value == "bilinear" and legacy_config.is_multi_backend(version):
        return "bilinear as in TensorFlow 1, which only `load_model` keeps"
    if not key.endswith("activation"):
        return value
    if value == "hard_sigmoid" and version.startswith("2."):
        value = "legacy_hard_sigmoid"
    try:
        return _plain(registry.lookup("activations", value or "linear"))
    except ValueError:
        return UNKNOWN


def _connections(config: dict[str, Any], records: dict[str, Any]) -> Outline:
    """The calls of a graph's record. An Input counts as one."""
    nodes = [(key, node) for key, record in records.items() for node in record["inbound_nodes"] or [[]]]
    by_name = collections.defaultdict(list)
    for position, (key, _) in enumerate(nodes):
        by_name[records[key]["name"]].append(position)

    def positions(value: Any) -> list[int]:
        # The calls of a nested model may count from 1.
        found = [(by_name[name], call) for name, call, *_ in legacy_graph.places_in(value) if name in by_name]
        return [calls[min(call, len(calls) - 1)] for calls, call in found]

    return {
        "calls": [[key, positions(node)] for key, node in nodes],
        "inputs": positions(config["input_layers"]),
        "outputs": positions(_by_sorted_keys(config["output_layers"])),
    }

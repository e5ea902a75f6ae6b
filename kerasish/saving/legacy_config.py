"""The JSON of a legacy `.h5` file, from Keras 2 or 3, rewritten as that of a `.keras` file."""

import re
from typing import Any, TypeAlias

from torch import Tensor

from kerasish import registry, tree
from kerasish.saving import legacy_graph

Record: TypeAlias = dict[str, Any]

_FAMILIES = {
    "initializer": "initializers",
    "regularizer": "regularizers",
    "constraint": "constraints",
    "learning_rate": "optimizers.schedules",
}
_RECURRENT = r".*(RNN|LSTM|GRU)(\dD|Cell)?"
# For the built-in classes that match, Keras 2's settings that change no result.
_DROPPED = {
    _RECURRENT: "implementation",
    "Embedding": "input_length",
    "Random.*": "rng_type",
    r"(Depthwise|Separable)Conv\dD": "groups kernel_initializer kernel_regularizer kernel_constraint",
    r"Conv\dDTranspose": "groups",
    r"SpatialDropout\dD": "noise_shape",
    "MultiHeadAttention": "query_shape key_shape value_shape softmax_robust_masking",
    "BatchNormalization": "fused",
    "Lambda": "module output_shape_module",
}


@registry.register("legacy")
def legacy_hard_sigmoid(x: Tensor) -> Tensor:
    """clip(0.2 x + 0.5, 0, 1), which is what Keras 2 meant by "hard_sigmoid"."""
    return (x * 0.2 + 0.5).clamp(0, 1)


def model_record(record: Record, keras_version: str) -> Record:
    """Translate a model's description."""
    if keras_version.startswith(("0.", "1.")):
        raise ValueError(
            f"It describes its model as Keras {keras_version} did, and only Keras 2 and 3 are understood. "
            "Build the model in code, and call its `load_weights`."
        )
    record, is_old = _untagged(record), not keras_version.startswith("3.")
    if is_old:
        legacy_graph.mark_masked_calls(record)
    return _translated(record, "layers", is_old)


def _untagged(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
            return _untagged(value["items"])
        return {key: _untagged(item) for key, item in value.items()}
    return [_untagged(item) for item in value] if isinstance(value, list) else value


def _find(family: str, class_name: str) -> tuple[str, Any]:
    """The name under which a class is known, and the class. Keras 2 calls even its own "Custom>Adam"."""
    try:
        return class_name, registry.lookup(family, class_name)
    except ValueError:
        if ">" not in class_name:
            raise
        return _find(family, class_name.rpartition(">")[2])


def _translated(value: Any, family: str, is_old: bool) -> Any:
    if isinstance(value, list):
        return [_translated(item, family, is_old) for item in value]
    if not isinstance(value, dict):
        return value
    if not {"class_name", "config"} <= value.keys():
        return {key: _translated(item, family, is_old) for key, item in value.items()}
    name, config = value["class_name"], value["config"]
    if (
        name == "function"
        or value.get("module") == "keras.legacy"
        or name.startswith("__")
        or name.endswith("Policy")
    ):
        return value
    if family == "layers" and (operation := legacy_graph.as_operation(value, is_old)) is not None:
        return operation
    if name in ("Sequential", "Model", "Functional"):
        name, family = "Functional" if name == "Model" else name, "models"
        config = {"layers": config} if isinstance(config, list) else config
    elif name == "ThresholdedReLU":
        name, config = "ReLU", {"threshold" if key == "theta" else key: config[key] for key in config}
    name, kind = _find(family, name)
    config = dict(config)
    if family in ("layers", "models"):
        config = _any_layer(name, config, is_old)
    if registry.is_builtin(kind) and is_old:
        config = _ADAPTERS.get(family, _without_dtype)(name, config)
    for key, item in config.items():
        inner = next((found for ending, found in _FAMILIES.items() if key.endswith(ending)), "layers")
        config[key] = item if key in legacy_graph.ENDPOINTS else _translated(item, inner, is_old)
    record = {key: value[key] for key in ("inbound_nodes", "shared_object_id") if key in value}
    record |= {"name": legacy_graph.plain_name(value["name"])} if "name" in value else {}
    module = f"keras.{family}" if registry.is_builtin(kind) else None
    record |= {"module": module, "class_name": name, "config": config}
    return legacy_graph.with_old_masks(record) if value.get("may_get_masks") else record


def _any_layer(name: str, config: Record, is_old: bool) -> Record:
    if isinstance(config.get("name"), str):
        config["name"] = legacy_graph.plain_name(config["name"])
    shape = config.pop("batch_input_shape", None)
    if name == "InputLayer" and shape is not None:
        config["batch_shape"] = shape
    if is_old and "output_layers" in config:
        config |= legacy_graph.connections(config)
    elif name == "Sequential" and config["layers"]:
        first = config["layers"][0]
        shape = first["config"].get("batch_input_shape") if isinstance(first["config"], dict) else None
        if first["class_name"] != "InputLayer" and shape is not None:
            declared = {"batch_shape": shape, "dtype": first["config"].get("dtype")}
            config["layers"] = [{"class_name": "InputLayer", "config": declared}, *config["layers"]]
    return config


def _old_layer(name: str, config: Record) -> Record:
    for pattern, keys in _DROPPED.items():
        if re.fullmatch(pattern, name):
            config = {key: item for key, item in config.items() if key not in keys.split()}
    if config.pop("time_major", False):
        raise ValueError(f"Layer '{config['name']}' has `time_major=True`, which is not supported.")
    for key in ("activation", "recurrent_activation"):
        if config.get(key) == "hard_sigmoid":
            config[key] = registry.function_record(legacy_hard_sigmoid)
    if name in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    elif name == "LeakyReLU":
        config["negative_slope"] = config.pop("alpha")
    elif name == "BatchNormalization" and len(axes := tree.flatten(config["axis"])) == 1:
        config["axis"] = axes[0]
    elif name == "Embedding" and "int" in str(config.get("dtype")):  # That was its input's.
        del config["dtype"]
    elif name == "Lambda":
        kind = "function" if config.pop("function_type") == "function" else "__lambda__"
        config["function"] = {"class_name": kind, "config": config["function"], "module": "__main__"}
        if config.pop("output_shape_type") != "raw":
            config["output_shape"] = None
    return config


def _without_dtype(name: str, config: Record) -> Record:
    config.pop("dtype", None)
    return config


def _old_loss(name: str, config: Record) -> Record:
    return {key: item for key, item in config.items() if key != "fn" and (key, item) != ("reduction", "auto")}


def _old_optimizer(name: str, config: Record) -> Record:
    for key in ("jit_compile", "is_legacy_optimizer", "schedule_decay"):
        config.pop(key, None)
    if "lr" in config:
        config["learning_rate"] = config.pop("lr")
    # Nadam's `decay` was its momentum's.
    if (decay := config.pop("decay", 0)) and name != "Nadam":
        rates = {"initial_learning_rate": config["learning_rate"], "decay_steps": 1, "decay_rate": decay}
        config["learning_rate"] = {"class_name": "InverseTimeDecay", "config": rates}
    return config


_ADAPTERS = {"layers": _old_layer, "losses": _old_loss, "optimizers": _old_optimizer}


def _unwrapped(value: Any) -> Any:
    """Keras 2 writes a metric or a loss that was given as a function as a wrapper around its name."""
    if isinstance(value, list):
        return [_unwrapped(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") in ("MeanMetricWrapper", "LossFunctionWrapper"):
        name, function = value["config"]["name"], value["config"]["fn"]
        return name if name in ("accuracy", "acc", "mae", "mape", "mse", "msle") else function
    return value if "class_name" in value else {key: _unwrapped(item) for key, item in value.items()}


def compile_arguments(training: Record, keras_version: str) -> Record:
    """Translate a `training_config` into what `compile_from_config` takes."""
    training, is_old = _untagged(training), not keras_version.startswith("3.")
    translated = {
        "optimizer": _translated(training["optimizer_config"], "optimizers", is_old),
        "loss": _translated(_unwrapped(training.get("loss")), "losses", is_old),
        "loss_weights": training.get("loss_weights"),
    }
    for key in ("metrics", "weighted_metrics"):
        metrics = _translated(_unwrapped(training.get(key) or None), "metrics", is_old)
        is_for_one_output = isinstance(metrics, list) and len(metrics) == 1 and isinstance(metrics[0], list)
        translated[key] = metrics[0] if is_for_one_output else metrics
    return translated

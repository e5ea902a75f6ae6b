"""The JSON of Keras 2, and that of Keras 3's `.h5` files, rewritten as that of today's `.keras` files."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from kerasish.core import registry, tree
from kerasish.saving.keras import legacy_graph

Record: TypeAlias = dict[str, Any]

_FAMILIES = {
    "initializer": "initializers",
    "regularizer": "regularizers",
    "constraint": "constraints",
    "inner_optimizer": "optimizers",
    "learning_rate": "optimizers.schedules",
}
_KEPT = ("build_config", "inbound_nodes", "registered_name", "shared_object_id")
_GONE = ("RandomHeight", "RandomWidth")
_OLD_LOSSES = {
    "cosine": "cosine_similarity",
    "cosine_proximity": "cosine_similarity",
    "huber_loss": "huber",
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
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
    "(Additive)?Attention": "causal",
    r".*Lookup|TextVectorization|CategoryEncoding": "dtype has_input_vocabulary",
    "Lambda": "module output_shape_module",
}


def major_and_minor(keras_version: str) -> tuple[int, ...]:
    """Return (3, 16) for "3.16.0", and () for a file that names no version."""
    return tuple(map(int, re.findall(r"\d+", keras_version)[:2]))


def is_multi_backend(keras_version: str) -> bool:
    """Whether this is Keras 2.0 to 2.3. The copies inside TensorFlow add "-tf" to those numbers."""
    return re.fullmatch(r"2\.[0-3]\.\d+", keras_version) is not None


def model_record(record: Record, keras_version: str) -> Record:
    """Translate a model's description."""
    if keras_version.startswith(("0.", "1.")):
        raise ValueError(
            f"It describes its model as Keras {keras_version} did, and only Keras 2 and 3 are understood. "
            "Build the model in code, and call its `load_weights`."
        )
    record = legacy_graph.untagged(record)
    if not keras_version.startswith("3."):
        legacy_graph.mark_masked_calls(record)
    return _translated(record, "layers", keras_version)


def _find(family: str, record: Record) -> tuple[str, bool]:
    """The name under which a class is known, and whether it is built in. Keras 2 has "Custom>Adam" too."""
    name, module = record["class_name"], record.get("module")
    if module is not None:
        return name, module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
    for spelling in (name, name.rpartition(">")[2]):
        with contextlib.suppress(ValueError):
            return spelling, registry.is_builtin(registry.lookup(family, spelling))
    return name, name in _GONE


def _translated(value: Any, family: str, version: str) -> Any:
    if isinstance(value, list):
        return [_translated(item, family, version) for item in value]
    if not isinstance(value, dict):
        return value
    if not {"class_name", "config"} <= value.keys():
        return {key: _translated(item, family, version) for key, item in value.items()}
    name, config, is_old = value["class_name"], value["config"], not version.startswith("3.")
    is_setting = name == "function" or name.startswith("__") or name.endswith("Policy")
    if is_setting or value.get("module") == "keras.legacy":
        return value
    if family == "layers" and (operation := legacy_graph.as_operation(value, is_old)) is not None:
        return operation
    if name in ("Sequential", "Model", "Functional"):
        name, family = "Functional" if name == "Model" else name, "models"
        config = {"layers": config} if isinstance(config, list) else config
    elif name == "ThresholdedReLU":
        name, config = "ReLU", {"threshold" if key == "theta" else key: config[key] for key in config}
    elif name.startswith(("LossScaleOptimizer", "Custom>LossScaleOptimizer")) and is_old:
        return _translated(config.get("inner_optimizer") or config["optimizer"], family, version)
    name, is_builtin = _find(family, value | {"class_name": name})
    config = dict(config)
    if family in ("layers", "models"):
        config = _any_layer(name, config, is_old)
    if is_builtin and is_old:
        config = _ADAPTERS.get(family, _without_dtype)(name, config)
    for key, item in config.items():
        inner = next((found for ending, found in _FAMILIES.items() if key.endswith(ending)), "layers")
        config[key] = item if key in legacy_graph.ENDPOINTS else _translated(item, inner, version)
    record = {key: value[key] for key in _KEPT if key in value}
    record |= {"name": legacy_graph.plain_name(value["name"])} if "name" in value else {}
    record |= {"module": f"keras.{family}" if is_builtin else None, "class_name": name, "config": config}
    if value.get("compile_config"):
        record["compile_config"] = compile_arguments(value["compile_config"], version)
    if is_builtin and is_multi_backend(version):
        record = _as_multi_backend(record)
    return legacy_graph.with_old_masks(record) if value.get("may_get_masks") else record


def _as_multi_backend(record: Record) -> Record:
    """Give the record what a layer or an optimizer did up to Keras 2.3, and no longer does."""
    name, config = record["class_name"], record["config"]
    if "Dropout" in name and not 0 < config["rate"] < 1:
        config["rate"] = 0.0
    if "clipnorm" in config:
        config["global_clipnorm"] = config.pop("clipnorm")
    if name == "UpSampling2D" and config.get("interpolation") == "bilinear":
        record |= {"module": "keras.legacy", "class_name": "CornerUpSampling2D"}
    return record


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
            config[key] = "legacy_hard_sigmoid"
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
    # Before Keras 2.11 these added epsilon to the root. Under the root, its square does nearly the same.
    if "use_ema" not in config and name in ("Adagrad", "RMSprop") and not config.get("momentum"):
        config["epsilon"] = (config.get("epsilon") or 1e-7) ** 2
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


def _by_output(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each loss, metric or weight, and spell the outputs' names as their layers do."""
    if isinstance(value, dict) and "class_name" not in value:
        return {legacy_graph.plain_name(key): _by_output(item, function) for key, item in value.items()}
    return [_by_output(item, function) for item in value] if isinstance(value, list) else function(value)


def _unwrapped(value: Any, family: str) -> Any:
    """Keras 2 writes a metric or a loss that was given as a function as a wrapper around its name."""
    if isinstance(value, dict) and value["class_name"] in ("MeanMetricWrapper", "LossFunctionWrapper"):
        name, function = value["config"]["name"], value["config"]["fn"]
        value = name if name in ("accuracy", "acc", "mae", "mape", "mse", "msle") else function
    if isinstance(value, str) and (family == "losses" or "cosine" not in value):  # That metric's sign varied.
        return _OLD_LOSSES.get(value, value)
    return value


def compile_arguments(training: Record, keras_version: str) -> Record:
    """Translate a `training_config` or Keras 2's `compile_config` into what `compile_from_config` takes."""

    def part(key: str, family: str) -> Any:
        return _by_output(
            training.get(key) or None, lambda one: _translated(_unwrapped(one, family), family, keras_version)
        )

    training = legacy_graph.untagged(training)
    translated = {
        "optimizer": part("optimizer" if "optimizer" in training else "optimizer_config", "optimizers"),
        "loss": part("loss", "losses"),
        "loss_weights": part("loss_weights", "losses"),
    }
    for key in ("metrics", "weighted_metrics"):
        metrics = part(key, "metrics")
        is_for_one_output = isinstance(metrics, list) and len(metrics) == 1 and isinstance(metrics[0], list)
        translated[key] = metrics[0] if is_for_one_output else metrics
    return translated

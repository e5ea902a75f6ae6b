"""What a model from Keras's files needs in order to compute as it did, and today's layers do not offer."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from kerasish.core import registry, tree
from kerasish.layers.base.layer import Elementwise
from kerasish.layers.preprocessing.scaling import Normalization
from kerasish.layers.spatial import UpSampling2D
from kerasish.optimizers import LossScaleOptimizer
from kerasish.regularizers import Regularizer
from kerasish.saving import limits
from kerasish.saving.keras import legacy_config, legacy_graph
from kerasish.saving.keras.legacy_graph import legacy_record

# The layers that pass their input on outside training.
_NOISE = re.compile(r".*Dropout(\dD)?|GaussianNoise|Random(?!Crop|Fourier)[A-Z]\w+")
_KEEPING_SHAPE = re.compile(rf"InputLayer|Normalization|Rescaling|{_NOISE.pattern}")


@registry.register("legacy")
class InferenceOnly(Elementwise):
    """Stands for a part of a model that acts only in training, and cannot do so here."""

    casts_integers = False

    def __init__(self, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reason = reason

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training:
            raise ValueError(
                f"This model from Keras's file can predict, but not train. {self.reason} To train it, build "
                "it in code and call `load_weights`."
            )
        return inputs


@registry.register("legacy")
class CornerUpSampling2D(UpSampling2D):
    """Bilinear upsampling as in TensorFlow 1, which lines up the first pixels and not the images' edges."""

    def call(self, inputs: Tensor) -> Tensor:
        x = self.checked(inputs)
        for axis, factor in zip(self.spatial_axes, self._factors, strict=True):
            following = torch.cat([x.narrow(axis, 1, x.shape[axis] - 1), x.narrow(axis, -1, 1)], axis)
            between = [x.lerp(following, step / factor) for step in range(factor)]
            x = torch.stack(between, axis + 1).flatten(axis, axis + 1)
        return x


@registry.register("legacy")
class SummedOverBatch(Regularizer):
    """An activity regularizer of Keras 2.0 to 2.3 or 3.0 to 3.13, which is not divided by the batch size."""

    def __init__(self, regularizer: Any) -> None:
        self.regularizer = regularizer

    def __call__(self, x: Tensor) -> Tensor:
        return self.regularizer(x) * x.shape[0]


def accept_unadapted(model: nn.Module, loaded: set[Tensor]) -> None:
    """Keras trains through a Normalization that was never adapted, so its 0 and 1 count as statistics."""
    layer: Any
    for layer in model.modules():
        has_loaded_count = isinstance(layer, Normalization) and getattr(layer, "count", None) in loaded
        if has_loaded_count and not layer.kerasish_has_state():
            layer.count.assign(1)


def refuse_bicubic(model: dict[str, Any]) -> None:
    """Refuse a model that was trained with the bicubic kernel of TensorFlow or JAX."""
    for config in limits.dicts_in(model):
        if config.get("interpolation") == "bicubic":
            raise ValueError(
                f"Layer '{config.get('name')}' was trained with another bicubic kernel than torch's, which gives "
                "other numbers. To accept that, build the model in code and call its `load_weights`."
            )


def make_loadable(model: dict[str, Any], keras_version: str) -> None:
    """Take out of a model's record what we would refuse although it changes no prediction."""
    members, faults, version = limits.dicts_in(model), [], legacy_config.major_and_minor(keras_version)
    for record in filter(_is_builtin, members):
        faults += _drop_faulty_settings(record["class_name"], record["config"])
        if record["class_name"] in ("Attention", "AdditiveAttention"):
            record["attends_across_rows"] = True
        elif record["class_name"] == "LossScaleOptimizer":  # Earlier versions add a base class's defaults.
            known = registry.constructor_names(LossScaleOptimizer)
            record["config"] = {key: value for key, value in record["config"].items() if key in known}
        if legacy_config.is_multi_backend(keras_version) or re.match(r"3\.(\d|1[0-3])\.", keras_version):
            _sum_activity_over_batch(record)
    if (3, 0) <= version < (3, 16):
        drop_default_modes(model)
    for config in members:
        if version >= (3, 16) and config.keys() >= {"args", "kwargs"}:
            config["keeps_training"] = True
        if isinstance(records := config.get("layers"), list) and all(map(_is_record, records)):
            if any(record["class_name"] == "AddLoss" for record in records):
                faults.append("The losses that were added to its graph with `add_loss` are not loaded.")
                records[:] = [record for record in records if record["class_name"] != "AddLoss"]
            _replace_faulty_noise(records)
            for key in config.keys() & legacy_graph.ENDPOINTS:  # Keras reads a list of one as its member.
                config[key] = legacy_graph.only_member(config[key])
    if faults:
        _forbid_training(model, faults[0])


def drop_default_modes(model: dict[str, Any]) -> None:
    """Before 3.16, Keras wrote a layer's default `training` into plain calls, and its loops overrode it."""
    for record in filter(_may_train_by_default, limits.dicts_in(model)):
        for node in record.get("inbound_nodes", ()):
            node["kwargs"].pop("training", None)


def _may_train_by_default(record: dict[str, Any]) -> bool:
    """Whether its `call` may have the default `training=True`, as Keras's augmentations and a user's do."""
    return _is_record(record) and (not _is_builtin(record) or record["class_name"].startswith("Random"))


def _sum_activity_over_batch(record: dict[str, Any]) -> None:
    config = record["config"]
    if record["class_name"] == "ActivityRegularization":
        rates = {key: config.pop(key) for key in ("l1", "l2")}
        record["class_name"] = "Identity"
        config["activity_regularizer"] = {
            "module": "keras.regularizers",
            "class_name": "L1L2",
            "config": rates,
        }
    if inner := config.get("activity_regularizer"):
        config["activity_regularizer"] = legacy_record("SummedOverBatch", regularizer=inner)


def _drop_faulty_settings(kind: str, config: dict[str, Any]) -> list[str]:
    """Return why those are refused that training would need."""
    faults = []
    for key, value in list(config.items()):
        if key.endswith(("_initializer", "_regularizer", "_constraint")) and _is_builtin(value):
            fault = _fault(value)
        elif (kind, key) == ("BatchNormalization", "momentum"):
            fault = None if 0 <= value <= 1 else f"It is {value}."
        elif key.endswith("dropout") and re.search("RNN|LSTM|GRU", kind) and not 0 <= value < 1:
            fault, config[key] = None, 0.0  # Keras skips it then.
        else:
            continue
        if fault:
            del config[key]
            if "initializer" not in key:
                faults.append(f"The `{key}` of '{config.get('name')}' is refused: {fault}")
    return faults


def _forbid_training(model: dict[str, Any], reason: str) -> None:
    """Put an `InferenceOnly` after the model's first input. Its losses are not what they were, either."""
    records = model["config"].get("layers")
    if not records:
        raise ValueError(reason)
    model.pop("compile_config", None)
    guard = legacy_record("InferenceOnly", name="inference_only", reason=reason)
    if "input_layers" in model["config"]:
        source = tree.flatten(model["config"]["input_layers"])[0]
        for tensor in limits.dicts_in([record["inbound_nodes"] for record in records]):
            if tensor.get("keras_history", [None])[0] == source:
                tensor["keras_history"] = ["inference_only", 0, 0]
        tensor = {"class_name": "__keras_tensor__", "config": {"keras_history": [source, 0, 0]}}
        guard |= {"name": "inference_only", "inbound_nodes": [{"args": [tensor], "kwargs": {}}]}
    records.insert(1, guard)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict)


def _is_builtin(value: Any) -> bool:
    return _is_record(value) and (value.get("module") or "").partition(".")[0] == "keras"


def _fault(record: dict[str, Any], shape: Any = None) -> str | None:
    try:
        made = registry.deserialize(record)
        if shape is not None:
            made.compute_output_shape(tuple(shape))
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _replace_faulty_noise(records: list[dict[str, Any]]) -> None:
    shape = None  # Of the model's only input, as long as the layers keep it.
    for position, record in enumerate(records):
        kind, config = record["class_name"], record["config"]
        if kind == "InputLayer" or not _KEEPING_SHAPE.fullmatch(kind):
            shape = None if position else config.get("batch_shape")
        if not (_is_builtin(record) and _NOISE.fullmatch(kind)):
            continue
        given = (record.get("build_config") or {}).get("input_shape", shape)
        if fault := _fault(record, given if len(tree.flatten(given)) > 1 else None):
            reason = f"Its {kind} '{config.get('name')}' is refused: {fault}"
            record |= legacy_record("InferenceOnly", name=config.get("name"), reason=reason)

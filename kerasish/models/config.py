"""A model as the arguments that make it again, and back. `graph_config` describes a graph's connections."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kerasish.core import registry, signatures
from kerasish.core.registry import is_builtin

if TYPE_CHECKING:
    from kerasish.models.model import Model


def describe(model: Model, arguments: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the layers and their connections, or else what `arguments` says that the constructor was given."""
    with registry.session("write"):
        given = _given_by_name(model)
        config = model.kerasish_topology.describe(model, given)
        if config is None:
            config = arguments()
            if "layers" not in given:  # A Sequential's own, which its constructor will make again.
                config.pop("layers", None)
            return config
        own = {"name": model.name, "trainable": model.trainable}
        if model.kerasish_state.half_dtype is not None:
            own["dtype"] = model.dtype_policy.name
        if model.activity_regularizer is not None:
            own["activity_regularizer"] = model.activity_regularizer
        if is_builtin(type(model).get_config):
            own = {key: value for key, value in given.items() if key not in config} | own
        return registry.serialize(own) | config


def _given_by_name(model: Model) -> dict[str, Any]:
    """The arguments that a subclass's own constructor got, with *args under our names for them."""
    if is_builtin(type(model).__init__):
        return {}
    args, kwargs = model.kerasish_arguments
    spec = signatures.names(type(model).__init__)
    ours: Any = next(base for base in type(model).__mro__ if is_builtin(base))
    names = [*spec.args[1:], *signatures.names(ours.__init__).args[1:]]
    return dict(zip(names, args, strict=False)) | kwargs


def passes_arguments_on(model: Model) -> bool:
    """Whether the constructor is ours, or takes *args as if it were."""
    constructor = inspect.unwrap(type(model).__init__)
    return is_builtin(constructor) or signatures.names(constructor).varargs is not None


def model_holding(cls: Any, parts: dict[str, Any], config: dict[str, Any]) -> Any:
    """Make a model of layers that have been rebuilt, with the rest of its config."""
    # Set directly: through the constructor, the model's flag would overwrite those of its layers.
    trainable, name = config.pop("trainable", True), config.pop("name", None)
    model = cls(**parts, **registry.deserialize(config))
    model.kerasish_state.trainable, vars(model)["name"] = bool(trainable), name or model.name
    return model

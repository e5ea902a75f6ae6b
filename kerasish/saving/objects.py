"""Objects to JSON and back, built and compiled as they were."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from kerasish.core import registry
from kerasish.saving import limits
from kerasish.saving.keras import legacy_config, old_layers


def serialize_keras_object(obj: object) -> Any:
    """Describe a model, a layer or any of their settings with plain data."""
    return describe(obj)[0]


def describe(obj: object, compiled: bool = True) -> tuple[Any, registry.Members]:
    """Return the description, and each object or function in it with its record."""
    with registry.session("write") as written:
        start = len(written.objects)
        description = registry.serialize(obj)
        for member, record in written.objects[start:] if compiled else ():
            try:
                arguments = hasattr(type(member), "compile_from_config") and member.get_compile_config()
            except TypeError as error:
                raise ValueError(
                    f"Cannot save how model '{member.name}' is compiled: {error} "
                    "`save(..., include_optimizer=False)` leaves that out."
                ) from error
            if arguments:
                record["compile_config"] = registry.serialize(arguments)
        return description, written.objects[start:]


def deserialize_keras_object(
    config: Any, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True
) -> Any:
    """Rebuild what `serialize_keras_object` described, here or in Keras. Layers get new weights."""
    require_safe_mode(safe_mode)
    with registry.custom_object_scope(custom_objects):
        made, members = construct(config)
        build(members)
        compile_all(members)
    return made


def require_safe_mode(safe_mode: bool) -> None:
    """Refuse Keras's switch for running a file's bytecode."""
    if not safe_mode:
        raise ValueError(
            "`safe_mode=False` is not supported: code in a file is never run. Pass your functions in "
            "`custom_objects`, or rebuild the model in code and call `load_weights`."
        )


def construct(config: Any) -> tuple[Any, registry.Members]:
    """Return the object of a config, and each object in it with its record, the innermost first."""
    with registry.session("read") as read:
        start = len(read.objects)
        return registry.deserialize(config), read.objects[start:]


def build(members: registry.Members) -> None:
    """Build the layers that no graph has called."""
    for member, record in reversed(members):
        if record.get("build_config") and not getattr(member, "built", True):
            member.build_from_config(registry.deserialize(record["build_config"]))


def compile_all(members: registry.Members, from_keras: bool = False) -> None:
    """Compile the models that were, the innermost first."""
    for member, record in members:
        if not (arguments := record.get("compile_config")):
            continue
        if from_keras and "jit_compile" in arguments:
            # Keras writes what "auto" meant on its machine, for a compiler that is not ours. It leaves the
            # optimizer out once the model has been saved as .h5 too.
            arguments = {"optimizer": None} | arguments | {"jit_compile": "auto"}
        try:
            member.compile_from_config(arguments)
        except (ValueError, TypeError) as error:
            if not from_keras:
                raise
            warnings.warn(
                f"Model '{member.name}' was loaded uncompiled, so it can predict but needs `compile` before "
                f"`fit` or `evaluate`. {error}",
                stacklevel=4,
            )


def to_json(description: Any, **options: Any) -> str:
    """Return a description as JSON, unless that would change it."""
    for key in (key for member in limits.dicts_in(description) for key in member):
        if not isinstance(key, str):
            raise ValueError(
                f"A config holds a dict with the key {key!r}, which JSON would turn into a string. "
                "Use strings as keys, or a list of pairs."
            )
    return json.dumps(description, **options)


def model_from_json(json_string: str, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Make a model with new weights from what `model.to_json()` returned."""
    record = limits.parse_json(json_string.encode())
    if isinstance(record, dict) and "keras_version" in record:  # Only Keras 2 writes that.
        with registry.custom_object_scope(custom_objects):
            record = legacy_config.model_record(record, version := record["keras_version"])
            old_layers.make_loadable(record, version)
    elif '"sparse":' in json_string:  # In each Input of Keras 3, whose JSON does not tell its version.
        old_layers.drop_default_modes(record)
    return deserialize_keras_object(record, custom_objects)

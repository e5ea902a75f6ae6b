"""Settings in configs that only one side knows: those that do not exist here, and those that older Keras lacks."""

import functools
from typing import Any

from kerasish.core import signatures

# Each with the values at which it does nothing.
_INERT: dict[str, tuple[Any, ...]] = {
    "attn_logits_soft_cap": (None,),
    "flash_attention": (None, False, True),
    "input_axes": (None,),
    "lora_alpha": (None,),
    "lora_rank": (None,),
    "optional": (False,),
    "output_axes": (None,),
    "quantization_config": (None,),
    "ragged": (False, None),
    "renorm": (False,),
    "renorm_clipping": (None,),
    "renorm_momentum": (0.99,),
    "rms_scaling": (False,),
    "sparse": (False, None),
    "synchronized": (False,),
}
# What Keras has added since 3.8, by class, each with the value that does what it did before.
_RECENT: dict[str, dict[str, Any]] = {
    "initializers.VarianceScaling": {"input_axes": None, "output_axes": None},
    "layers.MultiHeadAttention": {"sliding_window": None, "use_gate": False},
    "layers.Resizing": {"antialias": False},
    "losses.SparseCategoricalCrossentropy": {"axis": -1, "label_smoothing": 0},
    "metrics.SparseCategoricalCrossentropy": {"ignore_class": None},
}


@functools.cache
def _parameters(owner: Any) -> frozenset[str]:
    functions = [base.__init__ for base in getattr(owner, "__mro__", ())] or [owner]
    return frozenset(name for function in functions for name in signatures.of(function).parameters)


def without_inert(owner: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that a class or function lacks if they do nothing, and refuse them otherwise."""
    lacking = [key for key in config if key in _INERT and key not in _parameters(owner)]
    for key in lacking:
        if config[key] not in _INERT[key]:
            raise ValueError(
                f"{owner.__name__} does not support Keras's `{key}={config[key]!r}`. "
                f"Save the model from Keras with `{key}={_INERT[key][0]!r}`."
            )
    if "value_range" in config and "value_range" not in _parameters(owner):
        lacking.append("value_range")  # Keras 3.0 to 3.5 write it for layers that never read it.
    return with_plain_dtype({key: value for key, value in config.items() if key not in lacking})


def for_any_keras(family: str, kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """Drop a built-in class's settings that some version of Keras refuses, where they are at their defaults."""
    unsaid = {"activity_regularizer": None, "trainable": True}  # Some of Keras's layers do not take these.
    for base in kind.__mro__:
        unsaid |= _RECENT.get(f"{family}.{base.__name__}", {})
    return {key: value for key, value in config.items() if (key, value) not in unsaid.items()}


def with_plain_dtype(config: dict[str, Any]) -> dict[str, Any]:
    """Replace a DTypePolicy by its name."""
    if not isinstance(policy := config.get("dtype"), dict):
        return config
    return config | {"dtype": policy["config"].get("name", policy["class_name"])}

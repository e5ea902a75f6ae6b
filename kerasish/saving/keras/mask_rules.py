"""A model from Keras's files, or from our older ones, treats padding masks as it did when it was trained."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from kerasish import layers
from kerasish.core.owned import graph_of, is_functional, is_layer
from kerasish.layers.base import masking
from kerasish.layers.merging import Merge
from kerasish.saving import operations
from kerasish.saving.archive import Contents
from kerasish.saving.keras import legacy_config
from kerasish.saving.weight_paths import Layout

_IGNORING = (
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
    layers.GlobalMaxPooling1D,
    layers.GlobalMaxPooling2D,
    layers.GlobalMaxPooling3D,
)
_OVER_STEPS = (layers.RNN, layers.Bidirectional, layers.TimeDistributed)


def take_rules(layout: Layout, contents: Contents) -> None:
    """Give each layer the `mask_rules` that a file's weights were trained under, beside those that it has."""
    version = legacy_config.major_and_minor(contents.keras_version)
    for path, layer in layout.layers.items():
        if not contents.extra:
            rules = ["literal", *_keras_rules(layer, version)]
        else:
            rules = [*map(str, contents.extra["layers"].get(path, {}).get("mask_rules", ()))]
            rules += ["literal"] if contents.extra["format_version"] == 1 else []
        if rules:
            vars(layer)["mask_rules"] = tuple(dict.fromkeys([*getattr(layer, "mask_rules", ()), *rules]))
    for layer in layout.layers.values():
        spread_rules(layer)


def spread_rules(model: Any) -> None:
    """Hand a model's rules on to its functions and torch modules, which keep them in any model made from it."""
    rules = getattr(model, "mask_rules", ())
    if "literal" not in rules:
        return
    for child in model.children():
        if not is_layer(child):
            vars(child)["mask_rules"] = ("literal",)
    if not is_functional(model):
        return
    graph_of(model).plan()
    is_ours = "drop_in_functions" not in rules
    for node in graph_of(model).nodes:
        if is_ours:  # Format version 1 let code that works in place change what other layers read.
            node.harmless_modes.update((False, True))
        keeps_mask = is_ours and masking.is_elementwise(node.operation)
        if not (keeps_mask or isinstance(node.operation, (nn.Module, operations.MaskDropping))):
            node.operation = operations.MaskDropping(node.operation)


def _keras_rules(layer: nn.Module, version: tuple[int, ...]) -> Iterator[str]:
    """A file of weights alone has no version, so its layers get only the rules that all of Keras 3 shares."""
    if is_functional(layer):
        yield "drop_in_functions"
    elif isinstance(layer, _IGNORING):
        yield "ignore"
    # 3.16 sets `supports_masking = False` on the layers over steps, where earlier versions set True.
    elif isinstance(layer, layers.RMSNormalization) or (
        version == (3, 16) and isinstance(layer, _OVER_STEPS)
    ):
        yield "drop"
    elif isinstance(layer, layers.RNN) and layer.go_backwards and layer.return_sequences and version:
        yield "keep"
    elif isinstance(layer, Merge) and version[:1] == (2,):
        yield "intersect"
    elif isinstance(layer, layers.Softmax):
        yield "last_axes"
    elif isinstance(layer, (layers.Attention, layers.AdditiveAttention)):
        yield "ignore_keys"
    elif isinstance(layer, layers.MultiHeadAttention) and version:
        if version >= (3, 8):
            yield from ("consume", "keras_order")
        # From 3.10 its Softmax gives zeros for a query that sees nothing, but only dropout makes it use that.
        if version < (3, 10) or not layer.dropout:
            yield "average"

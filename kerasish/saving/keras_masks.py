"""Where Keras treats a padding mask otherwise than we do, a model from its files keeps to Keras's way."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from kerasish import layers
from kerasish.saving import limits, operations

_IGNORING = (
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
    layers.GlobalMaxPooling1D,
    layers.GlobalMaxPooling2D,
    layers.GlobalMaxPooling3D,
)
_OVER_STEPS = (layers.RNN, layers.Bidirectional, layers.TimeDistributed)


def mark_operations(record: Any) -> None:
    """Note on each function in the record of a graph that its result has no mask."""
    for level in limits.levels(record):
        for member in level:
            if isinstance(member, dict) and "inbound_nodes" in member and operations.is_operation(member):
                member["drops_mask"] = True


def set_rules(model: nn.Module, keras_version: str) -> None:
    """Give each layer the `mask_rules` that it was trained under."""
    version = tuple(map(int, re.findall(r"\d+", keras_version)[:2]))
    for layer in model.modules():
        if rules := tuple(_rules(layer, version)):
            vars(layer)["mask_rules"] = rules


def _rules(layer: nn.Module, version: tuple[int, ...]) -> Iterator[str]:
    if isinstance(layer, _IGNORING):
        yield "ignore"
    # 3.16 sets `supports_masking = False` on the layers over steps, where earlier versions set True.
    elif isinstance(layer, layers.RMSNormalization) or (
        isinstance(layer, _OVER_STEPS) and version == (3, 16)
    ):
        yield "drop"
    elif isinstance(layer, layers.RNN) and layer.go_backwards and layer.return_sequences:
        yield "keep"
    elif isinstance(layer, (layers.Attention, layers.AdditiveAttention)):
        yield "ignore_keys"
    elif isinstance(layer, layers.MultiHeadAttention):
        if version >= (3, 8):
            yield "consume"
        # From 3.10 its Softmax gives zeros for a query that sees nothing, but only dropout makes it use that.
        if version < (3, 10) or not layer.dropout:
            yield "average"

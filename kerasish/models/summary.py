"""The table that `Model.summary` prints."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from kerasish.core import tree
from kerasish.core.owned import graph_of, state_of
from kerasish.layers.base import torch_modules
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import shapes_of, without_batch
from kerasish.layers.base.symbolic import Node
from kerasish.training.user_code import overrides

_TITLES = ("Layer (type)", "Output shape", "Params", "Connected to", "Trainable")


def lines(model: Any, line_length: int | None, expand_nested: bool, show_trainable: bool) -> Iterator[str]:
    """Yield the lines of a model's summary."""
    shown = [True, True, True, _branches(model), show_trainable]
    rows = [
        [cell for cell, show in zip(row, shown, strict=True) if show]
        for row in (_TITLES, *_rows(model, expand_nested))
    ]
    yield f'Model: "{model.name}"'
    yield from table(rows, line_length)
    yield from totals(model)


def table(rows: Sequence[Sequence[str]], line_length: int | None) -> Iterator[str]:
    """Yield the lines of a table whose first row is the titles. Cells wrap to keep within `line_length`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gaps = 2 * (len(widths) - 1)
    while line_length is not None and sum(widths) + gaps > line_length and max(widths) > 8:
        widths[widths.index(max(widths))] -= 1
    rule = "-" * (sum(widths) + gaps)
    for number, row in enumerate(rows):
        cells = [textwrap.wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
        for parts in zip_longest(*cells, fillvalue=""):
            padded = [
                part.rjust(width) if title == "Params" else part.ljust(width)
                for title, part, width in zip(rows[0], parts, widths, strict=True)
            ]
            yield "  ".join(padded).rstrip()
        if number in (0, len(rows) - 1):
            yield rule


def totals(model: Layer) -> Iterator[str]:
    """Yield the number and the size of all weights, of the trainable ones, and of the rest."""
    groups = {
        "Total": model.weights,
        "Trainable": model.trainable_weights,
        "Non-trainable": model.non_trainable_weights,
    }
    for title, weights in groups.items():
        size = sum(weight.nbytes for weight in weights if not is_lazy(weight))
        amount = f"{size / 2**20:.2f} MB" if size >= 2**20 else f"{size / 2**10:.2f} KB"
        yield f"{title} params: {_count(weights):,} ({amount})"


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if not is_lazy(weight))


def _branches(model: Any) -> bool:
    nodes = graph.nodes if (graph := graph_of(model)) else []
    reads = [id(tensor) for node in nodes for tensor in node.inputs]
    return any(len(node.inputs) > 1 for node in nodes) or len(set(reads)) < len(reads)


def _rows(model: Any, expand_nested: bool, indent: str = "") -> Iterator[tuple[str, ...]]:
    graph = graph_of(model)
    if graph is None:
        entries = [(layer, state.nodes if (state := state_of(layer)) else []) for layer in model.layers]
    else:
        shown = set(model.layers)  # A function has no layer, and stands as its node.
        entries = [(part, nodes) for part, nodes in graph.calls.items() if part in shown or part in nodes]
    for layer, nodes in entries:
        yield _row(layer, nodes, indent)
        if expand_nested and hasattr(layer, "summary"):
            yield from _rows(layer, expand_nested, indent + "> ")


def _row(layer: Any, nodes: list[Node], indent: str) -> tuple[str, ...]:
    shapes = list(dict.fromkeys(str(shapes_of(node.outputs)) for node in nodes))
    graph, state = graph_of(layer), state_of(layer)
    if not shapes and graph and not overrides(layer, "forward"):
        shapes = [str(shapes_of(graph.outputs))]
    if not shapes and state and state.build_shapes and layer.kerasish_class.knows_output_shape:
        shapes = [str(shapes_of(layer.infer_from_config(without_batch(state.build_shapes))))]
    shape = shapes[0] if len(shapes) == 1 else "multiple" if shapes else "?"
    sources = ", ".join(dict.fromkeys(tensor.name for node in nodes for tensor in tree.flatten(node.inputs)))
    if isinstance(layer, Node):
        return f"{indent}{layer.name} (function)", shape, "0", sources, "-"
    weights = set(torch_modules.all_weights(layer))
    is_built = getattr(layer, "built", True) and not any(map(is_lazy, weights))
    count = f"{_count(weights):,}" + ("" if is_built else " (unbuilt)")
    trainable = "-" if not weights else "Y" if any(weight.requires_grad for weight in weights) else "N"
    return f"{indent}{getattr(layer, 'name', '')} ({type(layer).__name__})", shape, count, sources, trainable

"""A picture of a model's graph. Lengths are in points."""

import dataclasses
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from kerasish.core import arguments, tree
from kerasish.core.files import PathLike
from kerasish.core.owned import graph_of
from kerasish.layers import InputLayer
from kerasish.layers.base import torch_modules
from kerasish.layers.base.shapes import shapes_of
from kerasish.layers.base.symbolic import Node, is_symbolic
from kerasish.models import Model
from kerasish.utils.graph_layout import Point, lay_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FONT_SIZE = 9.0
_LETTER, _LINE = 0.61 * _FONT_SIZE, 1.35 * _FONT_SIZE  # Of matplotlib's own monospaced font.
_PADDING = 7.0
_ARROW = 6.0
_HEADINGS = {"TB": (0, 1), "LR": (1, 0), "BT": (0, -1), "RL": (-1, 0)}
_INK = "#333a45"
_FILLS = {"input": "#e3f1e0", "weights": "#dce9f9", "plain": "#f3f3f3", "frame": "none"}
_MOST_PIXELS = 2**16 - 1  # Along a side, for matplotlib and for most viewers.


@dataclasses.dataclass
class Box:
    """A layer's box, or a frame with its parts. Their centres and the routes count from its top left."""

    lines: list[str]
    kind: str
    size: Point = (0.0, 0.0)
    parts: list[tuple[Point, "Box"]] = dataclasses.field(default_factory=list)
    routes: list[list[Point]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Picture:
    """What `plot_model` returns. A notebook displays it."""

    figure: "Figure"

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.figure.savefig(content, format="png", dpi=_affordable_dpi(self.figure, 100))
        return content.getvalue()


@dataclasses.dataclass
class _Style:
    show_shapes: bool
    show_dtype: bool
    show_layer_names: bool
    rankdir: str
    expand_nested: bool
    show_layer_activations: bool
    show_trainable: bool

    def frame(self, model: Model, lines: list[str]) -> Box:
        """A box for each call in a model. The layers of a model without a graph stand side by side."""
        graph = graph_of(model)
        nodes = [*(t.node for t in graph.flat_inputs if t.node), *graph.nodes] if graph else []
        number = {node: index for index, node in enumerate(nodes)}
        edges = list(dict.fromkeys((number[t.node], number[node]) for node in nodes for t in node.inputs))
        boxes = [self.box(node.operation, node) for node in nodes]
        boxes = boxes or [self.box(layer, None) for layer in model.layers]
        width = max((box.size[0] for box in boxes if not box.parts), default=0)
        is_sideways = self.rankdir in ("LR", "RL")
        for box in boxes:
            if not (box.parts or is_sideways):
                box.size = width, box.size[1]
        layout = lay_out([box.size[::-1] if is_sideways else box.size for box in boxes], edges)
        inner = layout.size[::-1] if is_sideways else layout.size
        title = _text_size(lines)
        size = max(inner[0] + 4 * _PADDING, title[0]), title[1] + inner[1] + 2 * _PADDING

        def placed(point: Point) -> Point:
            across, along = point[0], layout.size[1] - point[1] if self.rankdir in ("BT", "RL") else point[1]
            x, y = (along, across) if is_sideways else (across, along)
            return x + (size[0] - inner[0]) / 2, y + title[1]

        parts = list(zip(map(placed, layout.centres), boxes, strict=True))
        return Box(lines, "frame", size, parts, [list(map(placed, route)) for route in layout.routes])

    def box(self, operation: Any, node: Node | None) -> Box:
        is_layer = isinstance(operation, nn.Module)
        weights = list(torch_modules.all_weights(operation)) if is_layer else []
        kind = type(operation).__name__ if is_layer else operation.__name__
        lines = [f"{operation.name} ({kind})" if is_layer and self.show_layer_names else kind]
        activation = getattr(operation, "activation", None)
        if self.show_layer_activations and activation is not None:
            lines.append(f"activation: {getattr(activation, '__name__', type(activation).__name__)}")
        if self.show_shapes and node is not None:
            if node.inputs:
                lines.append(f"in: {', '.join(str(tensor.shape) for tensor in node.inputs)}")
            lines.append(f"out: {shapes_of(node.outputs)}")
        if self.show_dtype and node is not None:
            dtypes = (output.dtype for output in tree.flatten(node.outputs) if is_symbolic(output))
            lines.append(f"dtype: {', '.join(dict.fromkeys(dtypes))}")
        if self.show_trainable and weights:
            lines.append("trainable" if any(weight.requires_grad for weight in weights) else "not trainable")
        lines = [" ".join(line.split()) for line in lines]
        if self.expand_nested and isinstance(operation, Model) and operation.layers:
            return self.frame(operation, lines)
        look = "input" if isinstance(operation, InputLayer) else "weights" if weights else "plain"
        return Box(lines, look, _text_size(lines))


def _text_size(lines: list[str]) -> Point:
    return max(map(len, lines), default=0) * _LETTER + 2 * _PADDING, len(lines) * _LINE + 2 * _PADDING


def _draw(axes: "Axes", box: Box, left: float, top: float, heading: Point) -> None:
    from matplotlib.patches import FancyBboxPatch

    if box.lines:
        outline = FancyBboxPatch((left, top), *box.size, boxstyle="round,pad=0,rounding_size=4")
        outline.set(fc=_FILLS[box.kind], ec=_INK, lw=0.8, ls="--" if box.parts else "-")
        axes.add_artist(outline)
    for index, line in enumerate(box.lines):
        axes.text(
            left + box.size[0] / 2,
            top + _PADDING + (index + 0.75) * _LINE,
            line,
            ha="center",
            va="baseline",
            color=_INK,
            family="DejaVu Sans Mono",
            size=_FONT_SIZE,
            weight="normal" if index else "bold",
            parse_math=False,
            usetex=False,
        )
    for (x, y), part in box.parts:
        _draw(axes, part, left + x - part.size[0] / 2, top + y - part.size[1] / 2, heading)
    for route in box.routes:
        _draw_edge(axes, np.array(route) + (left, top), heading)


def _draw_edge(axes: "Axes", route: np.ndarray, heading: Point) -> None:
    """Straight through each rank, an S between two ranks, and an arrowhead that ends at the box."""
    from matplotlib.patches import PathPatch, Polygon
    from matplotlib.path import Path

    forward, tip = np.array(heading), route[-1].copy()
    route[-2:] -= forward * _ARROW
    points, codes = [route[0], route[1]], [Path.MOVETO, Path.LINETO]
    for start, end, onward in zip(route[1:-1:2], route[2::2], route[3::2], strict=True):
        bend = forward * ((end - start) @ forward) / 2
        points += [start + bend, end - bend, end, onward]
        codes += [Path.CURVE4] * 3 + [Path.LINETO]
    axes.add_artist(PathPatch(Path(points, codes), fc="none", ec=_INK, lw=0.9))
    side = forward[::-1] * _ARROW * 0.45
    axes.add_artist(Polygon([tip, route[-1] + side, route[-1] - side], fc=_INK, lw=0))


def _affordable_dpi(figure: "Figure", dpi: float) -> float:
    return min(dpi, _MOST_PIXELS // max(figure.get_size_inches()))


def plot_model(
    model: Model,
    to_file: PathLike | None = "model.png",
    show_shapes: bool = False,
    show_dtype: bool = False,
    show_layer_names: bool = True,
    rankdir: str = "TB",
    expand_nested: bool = False,
    dpi: float = 200,
    show_layer_activations: bool = False,
    show_trainable: bool = False,
) -> Picture:
    """Draw a built model's layers and connections. A shared layer has a box for each use.

    This needs the "plot" extra, and no Graphviz.

    Args:
        model: The model to draw.
        to_file: Where to save the picture, in a format that matplotlib knows by its suffix. None saves none.
        show_shapes: Whether boxes give the shapes that go in and out.
        show_dtype: Whether they give the output's type.
        show_layer_names: Whether they give the layer's name beside its class.
        rankdir: Where the data flows: "TB" (top to bottom), "LR", "BT" or "RL".
        expand_nested: Whether a nested model is a frame around its own graph.
        dpi: Pixels an inch. It is lowered where a side would exceed 65,535 pixels.
        show_layer_activations: Whether boxes give the activation.
        show_trainable: Whether those of layers with weights say if they train.
    """
    figures = arguments.import_extra("matplotlib.figure", "plot")
    arguments.one_of("rankdir", rankdir, _HEADINGS)
    dpi = arguments.number("dpi", dpi, 0, bounds="(]")
    if not isinstance(model, Model):
        raise TypeError(f"`plot_model` draws a Model, but got {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"Model '{model.name}' is not built: give it an Input, or call it on data first.")
    style = _Style(
        show_shapes,
        show_dtype,
        show_layer_names,
        rankdir,
        expand_nested,
        show_layer_activations,
        show_trainable,
    )
    whole = style.frame(model, []) if model.layers or graph_of(model) else style.box(model, None)
    width, height = whole.size
    figure = figures.Figure(figsize=(width / 72, height / 72), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    _draw(axes, whole, 0, 0, _HEADINGS[rankdir])
    if to_file is not None:
        figure.savefig(to_file, dpi=_affordable_dpi(figure, dpi))
    return Picture(figure)

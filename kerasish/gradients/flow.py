"""How much gradient reaches each layer, and which units let none through."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from kerasish import activations
from kerasish.callbacks import Callback
from kerasish.callbacks.base import Logs
from kerasish.core import arguments, tags, tree
from kerasish.core.registry import is_builtin
from kerasish.core.tensors import as_float64
from kerasish.core.tree import Tree
from kerasish.gradients.batch import Batch, is_float, layer_names
from kerasish.gradients.differences import gradients_of
from kerasish.gradients.functions import SigmoidFunction, TanhFunction
from kerasish.gradients.tables import cell, table
from kerasish.layers import ReLU
from kerasish.layers.base.torch_modules import layers_in
from kerasish.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A gradient that is this many times smaller or larger than at the output has vanished or exploded.
FACTOR = 1e3
# A unit is saturated in this outer share of its range, where a sigmoid keeps less than a tenth of its slope.
MARGIN = 0.025

_RANGES: dict[tuple[int, int], tuple[object, ...]] = {
    (0, 1): (
        *(activations.sigmoid, activations.Sigmoid, SigmoidFunction.apply, torch.sigmoid, nn.Sigmoid),
        *(activations.hard_sigmoid, activations.sparse_sigmoid, activations.saturating_linear),
        activations.unit_step,
    ),
    (-1, 1): (
        *(activations.tanh, activations.Tanh, TanhFunction.apply, torch.tanh, nn.Tanh, activations.softsign),
        *(activations.hard_tanh, activations.symmetric_saturating_linear, activations.symmetric_step),
    ),
}
_RECTIFIERS = (activations.relu, activations.relu6, torch.relu, nn.functional.relu, nn.ReLU, nn.ReLU6, ReLU)


@dataclasses.dataclass
class LayerFlow:
    """One layer's figures. None stands for one that does not apply.

    Attributes:
        gradient: The norm of the gradient for its trainable weights.
        delta: The norm of the gradient for its output.
        saturated: The share of its outputs in a flat end of a bounded activation.
        dead: The share of its ReLU units that are zero for every row.
    """

    name: str
    gradient: float | None
    delta: float
    saturated: float | None
    dead: float | None


@dataclasses.dataclass(repr=False)
class GradientFlow:
    """The outcome of `gradient_flow`, from the first layer to the last. Printing it shows a table."""

    loss: float
    layers: list[LayerFlow]

    @property
    def ratio(self) -> float:
        """The `delta` of the first layer that trains, over that of the last."""
        first, last = _trained(self)[0].delta, _trained(self)[-1].delta
        return first / last if last else 0.0

    @property
    def verdict(self) -> Literal["vanishing", "exploding", "healthy"]:
        """Whether the gradient shrinks or grows a thousandfold on its way back to the first layer."""
        first, last = _trained(self)[0], _trained(self)[-1]
        sizes = [self.loss, *(layer.delta + (layer.gradient or 0) for layer in _trained(self))]
        if not all(map(math.isfinite, sizes)) or self.ratio > FACTOR:
            return "exploding"
        # Large inputs can make up for a small delta.
        is_faint = (first.gradient or 0) <= max(last.gradient or 0, last.delta) / FACTOR
        # `delta` is taken at a layer's output, so it does not show what the layer's own activation stops.
        is_stopped = self.ratio < 1 / FACTOR or (first.saturated or first.dead or 0) > 0.5
        return "vanishing" if is_stopped and is_faint and self.loss != 0 else "healthy"

    def __repr__(self) -> str:
        titles = ("Layer", "Weights' gradient", "Output's gradient", "Saturated", "Dead")
        forms = ("s", ".2e", ".2e", ".0%", ".0%")
        cells = [list(map(cell, dataclasses.astuple(row), forms)) for row in self.layers]
        first, last = _trained(self)[0].name, _trained(self)[-1].name
        finding = f"'{first}' gets {self.ratio:.2g} times the gradient that '{last}' gets."
        if self.loss == 0:
            finding = "the loss is zero, so nothing is left to learn."
        elif self.verdict == "vanishing" and self.ratio >= 1 / FACTOR:
            finding = f"the activation of '{first}' lets next to nothing through to its weights."
        if not all(math.isfinite(row.delta + (row.gradient or 0) + self.loss) for row in self.layers):
            finding = "the loss or a gradient is NaN or infinite."
        advice = {
            "vanishing": " Try ReLU with 'he_normal', residual connections or normalization.",
            "exploding": " Try smaller initial weights, normalization, a lower rate or `clipnorm`.",
            "healthy": "",
        }
        lines = [table(titles, cells), f"Gradients are {self.verdict}: {finding}{advice[self.verdict]}"]
        for state in ("saturated", "dead"):
            if names := [repr(row.name) for row in self.layers[:-1] if (getattr(row, state) or 0) > 0.5]:
                lines.append(f"Most units are {state} in {', '.join(names)}.")
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None, label: str | None = None) -> "Axes":
        """Draw the size of each layer's gradient, and return matplotlib's axes.

        Without `ax`, a second panel shows the shares of saturated and dead units.
        """
        names, places = [row.name for row in self.layers], range(len(self.layers))
        if ax is not None:
            lowest = ax
        else:
            _, (ax, lowest) = _pyplot().subplots(2, sharex=True, layout="constrained", height_ratios=(2, 1))
            for state, offset in (("saturated", -0.2), ("dead", 0.2)):
                shares = [getattr(row, state) or 0 for row in self.layers]
                lowest.bar([place + offset for place in places], shares, 0.4, label=state)
            lowest.set(ylabel="Share of units", ylim=(0, 1))
            lowest.legend()
            ax.set_title(f"Gradients are {self.verdict}")
        trained = [(place, row.gradient) for place, row in enumerate(self.layers) if row.gradient is not None]
        ax.semilogy(*zip(*trained, strict=True), "o-", label=label)
        ax.set_ylabel("Norm of the weights' gradient")
        lowest.set_xticks(places, names, rotation=90, parse_math=False)
        return ax


def _pyplot() -> ModuleType:
    return arguments.import_extra("matplotlib.pyplot", "plot")


def gradient_flow(
    model: Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    loss: Tree = None,
    training: bool = True,
    rows: int = 256,
) -> GradientFlow:
    """Measure each layer on the first `rows` rows of anything that `fit` takes. The model is not changed.

    `loss` defaults to the compiled loss, else to half the squared error, or for labels to the cross-entropy.
    """
    batch = Batch.read(model, x, y, sample_weight, arguments.integer("rows", rows)).with_loss(loss)
    return _measure(batch, training)


def _measure(batch: Batch, training: bool) -> GradientFlow:
    model, names = batch.model, layer_names(batch.model)
    outputs: dict[nn.Module, list[Tensor]] = {}
    values: dict[nn.Module, list[Tensor]] = {}

    def keep(layer: nn.Module, args: tuple[Tree, ...], result: Tree) -> None:
        for tensor in filter(is_float, tree.flatten(result)):
            outputs.setdefault(layer, []).append(tensor)
        for tensor in filter(is_float, tree.flatten(result)[:1]):
            mask = tags.get_mask(tree.flatten(args)[0]) if args else None
            values.setdefault(layer, []).append(_by_unit(layer, tensor.detach(), mask))

    with contextlib.ExitStack() as hooks, batch.differentiating(training):
        for layer in _leaves(model):
            hooks.enter_context(layer.register_forward_hook(keep))
        total = batch.loss()
        watched = [t for tensors in outputs.values() for t in tensors if t.requires_grad]
        # A cross-entropy starts from the logits, and passes the probabilities by.
        logits = {t: found.scores for t in watched if (found := tags.get_logits(t))}
        sources = [*watched, *logits.values(), *model.trainable_weights]
        norms = {t: as_float64(g).norm() for t, g in zip(sources, gradients_of(total, sources), strict=True)}
    norms |= {tensor: norms[scores] for tensor, scores in logits.items() if norms[tensor] == 0}

    def norm(tensors: Iterable[Tensor]) -> float | None:
        found = [float(norms[tensor]) for tensor in tensors if tensor in norms]
        return math.hypot(*found) if found else None

    flows = [
        LayerFlow(names.get(layer, model.name), norm(layer.parameters()), norm(tensors) or 0.0, *shares)
        for layer, tensors in outputs.items()
        for shares in [_shares(layer, values.get(layer, []))]
        if shares != (None, None) or list(layer.parameters())
    ]
    if all(flow.gradient is None for flow in flows):
        raise ValueError(f"Model '{model.name}' has no layer with trainable weights, so no gradient flows.")
    return GradientFlow(total.item(), flows)


def _leaves(module: nn.Module) -> list[nn.Module]:
    """The layers that a user thinks of: models and users' blocks are opened, built-in layers are not."""
    children = list(layers_in(module))
    is_our_layer = is_builtin(module) and not isinstance(module, Model)
    if is_our_layer or isinstance(module, nn.MultiheadAttention) or not children:
        return [module]
    own = [module] if list(module.parameters(recurse=False)) else []
    return list(dict.fromkeys([*(leaf for child in children for leaf in _leaves(child)), *own]))


def _by_unit(layer: nn.Module, output: Tensor, mask: Tensor | None) -> Tensor:
    """Copy an output with one column for each unit, and without padding."""
    is_first = getattr(layer, "data_format", None) == "channels_first" or isinstance(layer, nn.ReLU)
    if output.ndim > 2 + isinstance(layer, nn.ReLU) and is_first:
        output = output.movedim(1, -1)
    if mask is not None and output.shape[: mask.ndim] == mask.shape and output.ndim > mask.ndim:
        output = output[mask]
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1).clone()


def _shares(layer: nn.Module, outputs: list[Tensor]) -> tuple[float | None, float | None]:
    """Return the shares of saturated outputs and of dead units."""
    activation = getattr(layer, "activation", layer)
    kinds = (activation, type(activation))
    for (low, high), members in _RANGES.items():
        if outputs and any(kind in members for kind in kinds):
            position = (torch.cat([output.flatten() for output in outputs]) - low) / (high - low)
            return float(as_float64((position - 0.5).abs() > 0.5 - MARGIN).mean()), None
    if outputs and any(kind in _RECTIFIERS for kind in kinds):
        same = [output for output in outputs if output.shape[1] == outputs[0].shape[1]]
        return None, float(as_float64((torch.cat(same) == 0).all(0)).mean())
    return None, None


class GradientFlowHistory(Callback):
    """Records `gradient_flow` on the given data before training and after every `every` epochs.

    `flows` maps the number of finished epochs to a `GradientFlow`. The other arguments are `gradient_flow`'s.
    """

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, *, every: int = 1, rows: int = 256):
        self.every, self.rows = arguments.integer("every", every), arguments.integer("rows", rows)
        self.flows: dict[int, GradientFlow] = {}
        self._data = x, y, sample_weight

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._batch = Batch.read(self.model, *self._data, self.rows).with_loss()
        self.flows = {}

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.flows:
            self.flows[epoch] = _measure(self._batch, True)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if (epoch + 1) % self.every == 0:
            self.flows[epoch + 1] = _measure(self._batch, True)

    def __str__(self) -> str:
        cells = []
        for epoch, flow in self.flows.items():
            shares = [[getattr(row, state) for row in flow.layers] for state in ("saturated", "dead")]
            most = [cell(max((s for s in column if s is not None), default=None), ".0%") for column in shares]
            cells.append((str(epoch), f"{flow.loss:.4g}", f"{flow.ratio:.1e}", *most, flow.verdict))
        titles = ("Epoch", "Loss", "First / last", "Most saturated", "Most dead", "Verdict")
        return table(titles, cells) if cells else "Nothing is recorded yet."

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each layer's gradient against the epoch, from dark to light, and return matplotlib's axes."""
        if not self.flows:
            raise ValueError("Nothing is recorded yet. Pass this callback to `fit` first.")
        ax = _pyplot().subplots(layout="constrained")[1] if ax is None else ax
        curves: dict[str, dict[int, float | None]] = {}
        for epoch, flow in self.flows.items():
            for row in _trained(flow):
                curves.setdefault(row.name, {})[epoch] = row.gradient
        for place, (name, curve) in enumerate(curves.items()):
            colour = _pyplot().cm.viridis(place / len(curves))
            ax.semilogy(list(curve), list(curve.values()), ".-", color=colour, label=name.replace("$", r"\$"))
        ax.set(xlabel="Epoch", ylabel="Norm of the weights' gradient")
        ax.legend(fontsize="small", ncols=1 + len(curves) // 12)
        return ax


def _trained(flow: GradientFlow) -> list[LayerFlow]:
    return [layer for layer in flow.layers if layer.gradient is not None]

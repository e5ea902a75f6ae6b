"""Which inputs an output depends on: saliency and integrated gradients."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from kerasish.core import arguments, tags, tree
from kerasish.core.tags import copied
from kerasish.core.tensors import to_tensor
from kerasish.core.tree import Tree
from kerasish.gradients.batch import Batch, as_arrays, as_leaf, is_float, layer_names
from kerasish.gradients.differences import gradients_of
from kerasish.losses.weighting import blanked
from kerasish.models import Model
from kerasish.training.snapshot import Snapshot
from kerasish.training.structures import Outputs


def saliency(
    model: Model,
    x: Any,
    target: npt.ArrayLike | None = None,
    *,
    output: int | str | None = None,
    layer: nn.Module | str | None = None,
    logits: bool = False,
    signed: bool = False,
    batch_size: int = 256,
) -> Tree:
    """Return |d score / d x| for each row, arranged like `x`. Integer inputs get None.

    Args:
        model: It runs in eval mode, and is not changed.
        x: Arrays, as `predict` takes them.
        target: The unit on the output's last axis that is the score: one number, or one for each row. By
            default each row's largest. Other axes, such as time, are summed over.
        output: The name or position of the output, if the model has several.
        layer: A layer, or its name, whose output stands in for `x`, such as the Embedding that reads word ids.
        logits: Take the score from before the last sigmoid or softmax.
        signed: Keep the gradient's sign.
        batch_size: How many rows run at a time.
    """

    def attribute(score: _Score, first_row: int) -> list[Tensor]:
        return [gradient if signed else gradient.abs() for gradient in score.gradients()]

    return _for_all_rows(attribute, model, x, target, output, layer, logits, batch_size)


def integrated_gradients(
    model: Model,
    x: Any,
    target: npt.ArrayLike | None = None,
    *,
    baseline: Tree = 0.0,
    steps: int = 50,
    output: int | str | None = None,
    layer: nn.Module | str | None = None,
    logits: bool = False,
    batch_size: int = 256,
) -> Tree:
    """Return (x - baseline) times the score's mean gradient on the line from `baseline` to `x`.

    A row's values add up to score(x) - score(baseline), the more closely the more `steps` there are.
    `baseline` is a number, one sample, or one for each row; for several float inputs, a list or dict like
    `x`. `saliency` describes the other arguments.
    """
    nodes, shares = np.polynomial.legendre.leggauss(arguments.integer("steps", steps))

    def attribute(score: _Score, first_row: int) -> list[Tensor]:
        starts = _baselines(baseline, score, first_row)
        spans = [source.detach() - start for source, start in zip(score.sources, starts, strict=True)]
        totals = [torch.zeros_like(span) for span in spans]
        for node, share in zip((nodes + 1) / 2, shares / 2, strict=True):
            score.move_to([start + float(node) * span for start, span in zip(starts, spans, strict=True)])
            for total, gradient in zip(totals, score.gradients(), strict=True):
                total.add_(gradient, alpha=float(share))
        return [total * span for total, span in zip(totals, spans, strict=True)]

    return _for_all_rows(attribute, model, x, target, output, layer, logits, batch_size)


class _Score:
    """One number for each row, as a function of `sources`: the float inputs, or one layer's output."""

    def __init__(
        self, batch: Batch, all_rows: int, output: int | str | None, layer: nn.Module | None, logits: bool
    ) -> None:
        self.batch, self.all_rows = batch, all_rows
        self.layer, self._output, self._logits = layer, output, logits
        self._start = Snapshot(batch.model)
        seen: list[Tensor] = []

        def keep(result: Tensor) -> Tensor:
            seen.append(as_leaf(result))
            return copied(seen[-1])

        with self._hooked(keep):
            self.values = self._chosen(batch.outputs())
        if layer is not None and not (len(seen) == 1 and is_float(seen[0])):
            raise ValueError("`layer` must be called once in a pass, and return one tensor of floats.")
        self.sources = batch.required_inputs() if layer is None else seen
        self.units = self.values.sum(1).argmax(-1)

    def _hooked(self, change: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[object]:
        if self.layer is None:
            return contextlib.nullcontext()
        return self.layer.register_forward_hook(lambda module, args, result: change(result))

    def _chosen(self, y_pred: Tree) -> Tensor:
        """Return the output with shape (rows, positions, units), and zeros for padding."""
        outputs, names = tree.flatten(y_pred), Outputs(y_pred, self.batch.model.output_names).names
        choice = 0 if self._output is None and len(outputs) == 1 else self._output
        by_key = dict[object, Tensor]([*zip(names, outputs, strict=True), *enumerate(outputs)])
        if choice not in list(by_key):
            raise ValueError(f"`output` must be one of {names}, or its position, but got {self._output!r}.")
        values = by_key[choice]
        mask, logits = tags.get_mask(values), tags.get_logits(values)
        if self._logits:
            if logits is None:
                raise ValueError("`logits=True` needs an output that ends in a sigmoid or a softmax.")
            values = logits.scores
        return blanked(values, mask).reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)

    def move_to(self, points: list[Tensor]) -> None:
        """Run the model again from other `sources`, with the same state and random draws."""
        del self.values  # Frees the last pass's graph.
        self.sources = leaves = [as_leaf(point) for point in points]
        x, remaining = self.batch.x, iter(leaves)
        if self.layer is None:
            x = tree.map_structure(lambda leaf: next(remaining) if is_float(leaf) else leaf, x)
        self._start.restore()
        with self._hooked(lambda result: tags.with_mask(leaves[0].clone(), tags.get_mask(result))):
            self.values = self._chosen(self.batch.model(tree.map_structure(copied, x)))

    def gradients(self) -> list[Tensor]:
        return gradients_of(self.values.sum(1).gather(-1, self.units[:, None]).sum(), self.sources)


def _for_all_rows(
    attribute: Callable[[_Score, int], list[Tensor]],
    model: Model,
    x: Any,
    target: npt.ArrayLike | None,
    output: int | str | None,
    layer: nn.Module | str | None,
    logits: bool,
    batch_size: int,
) -> Tree:
    batch, size = Batch.read(model, x), arguments.integer("batch_size", batch_size)
    names = layer_names(model)
    modules: dict[object, nn.Module] = {name: module for module, name in names.items()}
    wanted = names.get(layer, layer) if isinstance(layer, nn.Module) else layer
    module = None if layer is None else modules[arguments.one_of("layer", wanted, modules)]
    pieces = []
    with batch.differentiating(False):
        for number, part in enumerate(batch.parts(size)):
            score = _Score(part, batch.rows, output, module, logits)
            if target is not None:
                score.units = _units(target, score)[number * size :][:size]
            pieces.append(attribute(score, number * size))
    results = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    return batch.like_x(results) if layer is None else as_arrays(results)[0]


def _units(target: npt.ArrayLike | None, score: _Score) -> Tensor:
    units, count = to_tensor(target, device=score.values.device).reshape(-1), score.values.shape[-1]
    if len(units) not in (1, score.all_rows) or not ((units >= 0) & (units < count) & (units % 1 == 0)).all():
        raise ValueError(
            f"`target` must be a unit from 0 to {count - 1}, or one for each of the {score.all_rows} rows, "
            f"but got {np.array2string(np.asarray(units.cpu()), threshold=6)}."
        )
    return units.long().expand(score.all_rows)


def _baselines(baseline: Tree, score: _Score, first_row: int) -> list[Tensor]:
    x, given = score.batch.x, [baseline] * len(score.sources)
    if score.layer is None and all(isinstance(part, (list, tuple, dict)) for part in (x, baseline)):
        given = []
        tree.map_structure(lambda leaf, value: given.append(value) if is_float(leaf) else None, x, baseline)
    starts = []
    for value, source in zip(given, score.sources, strict=True):
        start, shape = to_tensor(value, source.dtype, source.device), (score.all_rows, *source.shape[1:])
        try:
            starts.append(start.expand(shape)[first_row:][: len(source)])
        except RuntimeError:
            raise ValueError(f"A `baseline` of shape {tuple(start.shape)} does not fit {shape}.") from None
    return starts

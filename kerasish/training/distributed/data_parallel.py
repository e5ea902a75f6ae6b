"""One batch in several processes: each runs the model on some rows, and together they get one process's result.

Every process holds the whole batch. Each makes a loss of its own, weighted so that the mean over the processes
is the loss of the batch. Then so is the mean of their gradients, and of their trackers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerasish import processes
from kerasish.core import settings, tags, tree
from kerasish.core.rollback import Rollback
from kerasish.core.torch_private import foreach_copy_
from kerasish.core.tree import Tree
from kerasish.data import Block
from kerasish.layers.base.torch_modules import all_modules
from kerasish.losses.weighting import divide_or_zero
from kerasish.random import seed_generators
from kerasish.training.checks import cut
from kerasish.training.distributed.split_check import STATISTICS, added_losses, row_count
from kerasish.training.jit.cache import activated
from kerasish.training.objective import Measurement

if TYPE_CHECKING:
    from kerasish.training.trainer import Trainer


class Share:
    """This process's part in the steps of one call. While it is `active`, the model's steps go through it.

    Built-in losses and metrics are taken on this process's rows. Any others may relate rows to each other or
    keep state that cannot be added up, so for them the outputs are gathered, and each process sees them all.
    """

    def __init__(self, trainer: Trainer, summing: list[bool]) -> None:
        self._trainer, self._model, self._compiled = trainer, trainer.model, trainer.step
        metrics = trainer.step.metrics.metrics if trainer.step.metrics is not None else []
        adds_up = trainer.step.averages_rows and all(metric.adds_across_processes for metric in metrics)
        self._gathers, self._summing = not adds_up, summing
        self.key = self._gathers, tuple(summing)
        self._buffers: dict[tuple[int, ...], _GradientBuffer] = {}
        self._streams: list[tuple[torch.Generator, int]] = []
        self._step = 0

    def _own(self, rows: int) -> slice | None:
        """This process's rows, or None if there are too few to go round, and each process takes them all."""
        rank, count = processes.rank(), processes.count()
        return slice(rank * rows // count, (rank + 1) * rows // count) if rows >= count else None

    def measure(self, x: Tree, y: Tree, sample_weight: Tree) -> tuple[Measurement, Tree]:
        """Return this process's loss and the predictions that the metrics get."""
        model, rows, count = self._model, row_count(x), processes.count()
        if (own := self._own(rows)) is None:
            y_pred = model(x)
            return self._compiled.loss_of(x, y, sample_weight, y_pred), y_pred
        with processes.splitting():
            y_pred = model(cut(x, own))
        by_rows, summing = count * (own.stop - own.start) / rows, iter(self._summing)
        for added in added_losses(model):
            added[:] = [loss * (count if next(summing, False) else by_rows) for loss in added]
        if self._gathers:
            y_pred = tree.map_structure(lambda output: _gathered(output, own, rows), y_pred)
            return self._compiled.loss_of(x, y, sample_weight, y_pred), y_pred
        y, sample_weight = cut((y, sample_weight), own)
        total, values, divisors = self._compiled.loss_of(x, y, sample_weight, y_pred)
        for place, (term, divisor) in enumerate(zip(self._compiled.objective.terms, divisors, strict=True)):
            share: Tensor | float = by_rows
            if divisor is not None:
                divisors[place] = everyones = processes.summed(divisor)
                share = divide_or_zero(divisor * count, everyones)
            total = total + settings.times(values[place] * (share - 1), term.weight)
            values[place] = values[place] * share
        return Measurement(total, values, divisors), y_pred

    def targets(self, targets: Tree, rows: int, steps: int) -> Tree:
        """Return the targets and weights that go with `measure`'s predictions, for `steps` batches of `rows`."""
        if self._gathers or (own := self._own(rows)) is None:
            return targets
        return tree.map_present(lambda leaf: leaf.unflatten(0, (steps, rows))[:, own].flatten(0, 1), targets)

    def averaged(self, weights: list[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """End a step: return the gradients of the whole batch, which the next call overwrites."""
        key = tuple(map(id, weights))
        if key not in self._buffers:
            self._buffers = {key: _GradientBuffer(weights)}
        self._step += 1
        self._seed_step()
        return self._buffers[key].averaged(gradients)

    def _seed_step(self) -> None:
        for generator, seed in self._streams:
            generator.manual_seed(hash((seed, self._step)) % 2**63)

    @contextlib.contextmanager
    def _own_noise(self, rank: int) -> Iterator[None]:
        """Draw from seeds that follow from the step and the rank. The generators themselves stay alike in all
        processes, so the first one's backup resumes every one exactly."""
        model, device = self._model, self._model.device
        seeds: dict[Any, int | None] = {torch.default_generator: None}
        if device.type == "cuda":
            seeds[torch.cuda.default_generators[device.index]] = None
        for stream in seed_generators(all_modules(model)):
            if stream.seed is not None:
                seeds[stream.generator(device)] = stream.seed
        with Rollback() as rollback:
            rollback.keep_generators(seeds)
            common = int(torch.randint(2**62, ()))
            self._streams = [(g, hash((common if seed is None else seed, rank))) for g, seed in seeds.items()]
            self._step = self._trainer.optimizer.kerasish_state.calls[0]
            self._seed_step()
            yield

    @contextlib.contextmanager
    def active(self, block: Block, training: bool) -> Iterator[list[Tensor]]:
        """Share a block's steps, then pool the metrics and the moving statistics.

        Tensors that are put in the yielded list are replaced by their mean over the processes.
        """
        model, rows, count = self._model, block.rows // block.batches, processes.count()
        own = self._own(rows)
        before = {id(value): value.detach().clone() for value, _ in self._pooled(own, rows, training)}
        means: list[Tensor] = []
        self._compiled.share = self
        try:
            with self._own_noise(processes.rank() if own else 0) if training else contextlib.nullcontext():
                yield means
        finally:
            self._compiled.share = None
        pooled = [*self._pooled(own, rows, training), *((tensor, 1 / count) for tensor in means)]
        gains = [(v.detach().double() - before.get(id(v), 0)).flatten() * factor for v, factor in pooled]
        processes.add_up(flat := torch.cat([gain.to(model.device) for gain in gains]))
        for (variable, _), gain in zip(pooled, flat.split([len(gain) for gain in gains]), strict=True):
            variable.data.copy_(gain.view(variable.shape).to(variable.device) + before.get(id(variable), 0))

    def _pooled(self, own: slice | None, rows: int, training: bool) -> list[tuple[Tensor, float]]:
        """The state that differs between the processes, each with what this one's change to it counts for."""
        model, outputs, mean = self._model, self._compiled.metrics, 1 / processes.count()
        held = (metric for metric in model.metrics if metric is not outputs)
        found: dict[Tensor, float] = {variable: mean for metric in held for variable in metric.variables}
        if own is not None and not self._gathers and outputs is not None:
            found |= dict.fromkeys(outputs.variables, 1.0)
        if own is not None and training:
            buffers = (module._buffers.get(name) for module in all_modules(model) for name in STATISTICS)
            found |= {buffer: (own.stop - own.start) / rows for buffer in buffers if buffer is not None}
        return list(found.items())


def _gathered(output: Tensor, own: slice, rows: int) -> Tensor:
    """Return all processes' rows of an output, with its logits and its mask."""

    def gather(part: Tensor) -> Tensor:
        above, below = (part.new_zeros(size, *part.shape[1:]) for size in (own.start, rows - own.stop))
        whole = torch.cat([above, part, below])
        return processes.summed(whole.int()) != 0 if part.dtype is torch.bool else processes.summed(whole)

    logits, mask = tags.get_logits(output, None), tags.get_mask(output)
    values, activation = logits or (output, None)
    whole = activated(gather(values), activation, tags.class_axis(output))
    return whole if mask is None else tags.with_mask(whole, gather(mask))


class _GradientBuffer:
    """All gradients side by side, so that one exchange a type serves a step."""

    def __init__(self, weights: list[Tensor]) -> None:
        sizes = dict.fromkeys([(w.dtype, w.device) for w in weights], 0)
        offsets = []
        for weight in weights:
            offsets.append(sizes[kind := (weight.dtype, weight.device)])
            sizes[kind] += (weight.numel() + 15) // 16 * 16  # Fused kernels are faster on aligned memory.
        with torch.inference_mode(False):
            self._flat = {
                (dtype, device): torch.zeros(size + len(weights), dtype=dtype, device=device)
                for (dtype, device), size in sizes.items()
            }
            self._views = [
                self._flat[weight.dtype, weight.device].as_strided(weight.shape, weight.stride(), offset)
                for weight, offset in zip(weights, offsets, strict=True)
            ]
            # Code that branches on its rows may reach a weight in one process and not in another.
            self._unreached = next(iter(self._flat.values()))[-len(weights) :]

    def averaged(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        missing = [place for place, gradient in enumerate(gradients) if gradient is None]
        pairs = [(view, g) for view, g in zip(self._views, gradients, strict=True) if g is not None]
        foreach_copy_([view for view, _ in pairs], [gradient for _, gradient in pairs])
        self._unreached.zero_()
        for place in missing:
            self._views[place].zero_()
            self._unreached[place] = 1
        for flat in self._flat.values():
            processes.add_up(flat)
            flat.div_(processes.count())
        unreached = {place for place in missing if self._unreached[place] == 1}
        return [None if place in unreached else view for place, view in enumerate(self._views)]

"""`fit`, `evaluate` and `predict` in the processes of a `torchrun` job. `data_parallel` has the step itself."""

from __future__ import annotations

import contextlib
import random
import warnings
import zlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data.distributed import DistributedSampler

from kerasish import processes
from kerasish.callbacks import Callback, CallbackList, ProgressBar
from kerasish.callbacks.base import BATCH_HOOKS, Callbacks, Logs
from kerasish.core import tree
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree
from kerasish.data import BatchSource, Block
from kerasish.layers.base.torch_modules import is_stateful
from kerasish.training import inference
from kerasish.training.distributed import data_parallel, split_check
from kerasish.training.feed import Feed
from kerasish.training.jit.cache import ReplayedStep, kind_of
from kerasish.training.jit.forward import Forward, build_on
from kerasish.training.runner import StepRunner
from kerasish.training.user_code import own_copy

if TYPE_CHECKING:
    from kerasish.models.model import Model
    from kerasish.training.trainer import Trainer

_SAMPLED_NUMBERS = 4096


def _warn(message: str) -> None:
    if processes.rank() == 0:
        warnings.warn(message, stacklevel=1)


def _fingerprint(block: Block) -> int:
    checksum = 0
    for leaf in (leaf for leaf in tree.flatten(block[:3]) if leaf is not None):
        flat = leaf.reshape(-1)
        sample = to_numpy(flat[:: len(flat) // _SAMPLED_NUMBERS | 1])
        data = repr(sample.tolist()).encode() if sample.dtype.kind in "OT" else sample.tobytes()
        checksum = zlib.crc32(repr(leaf.shape).encode() + data, checksum)
    return checksum


def _require_same(what: str, hint: str, *numbers: float) -> None:
    if len(set(map(tuple, processes.from_each(*numbers)))) > 1:
        raise ValueError(f"The processes differ in {what}. {hint}")


def _in_any(flag: bool) -> bool:
    return any(theirs for (theirs,) in processes.from_each(bool(flag)))


def take_weights_of_first(model: Model) -> None:
    """Give every process the first one's weights, so that a script need not set a seed."""
    weights = model.weights
    hint = "Each must build the same model."
    _require_same("their models", hint, len(weights), sum(weight.numel() for weight in weights))
    processes.copy_from_first(weights)


@contextlib.contextmanager
def training_together() -> Iterator[None]:
    """Start a call that trains, with the first process's random generators."""
    states = processes.from_first((random.getstate(), np.random.get_state(), torch.get_rng_state()))
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    with processes.busy():
        yield


class SharedFeed(Feed):
    """Gives every process the same blocks: where they read different ones, the first process's."""

    is_shared = True

    def __init__(self, source: BatchSource, *options: Any) -> None:
        super().__init__(source, *options)
        holders = source.data, getattr(source.data, "batch_sampler", None)
        samplers = [getattr(holder, "sampler", None) for holder in holders]
        if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
            raise ValueError(
                "This DataLoader has a DistributedSampler, but kerasish splits each batch among the processes "
                "itself. Drop the sampler, and give the loader the batch size of all processes together."
            )
        hint = "Give each one all of it: kerasish splits the batches."
        _require_same("the size of their data", hint, source.rows or 0, source.batch_size or 0)
        self._must_compare, self._has_differed = True, False

    def _open(self) -> None:
        if self._trains and self.position.pass_seed is None:
            self.position.pass_seed = processes.from_first(int(torch.randint(2**62, ())))
        super()._open()

    def read(self, most_batches: int) -> Block | None:
        block = super().read(most_batches)
        if not self._must_compare:
            return block
        facts = processes.from_each(*((0, 0) if block is None else (block.batches, _fingerprint(block))))
        if len({batches for batches, _ in facts}) > 1:
            raise ValueError("The data ran out in one process before another. Give each one all of it.")
        if len({checksum for _, checksum in facts}) > 1:
            if not self._has_differed:
                _warn(
                    "The processes read different data, so the first one's is sent to the others, which is "
                    "slow. Call `utils.set_random_seed` before you make, split or shuffle the data."
                )
            self._has_differed = True
            on_host = tree.map_structure(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, block)
            block = processes.from_first(on_host)
        # Arrays that begin alike are taken to be alike.
        self._must_compare = self._has_differed or not self.source.at_hand
        return block


class _Agreement(Callback):
    """Keeps the processes together whatever their own callbacks decide. Any one can stop them all."""

    order = 3

    def __init__(self, others: CallbackList) -> None:
        watched = processes.from_each(*map(others.watches_batches, BATCH_HOOKS))
        self._watched = dict(zip(BATCH_HOOKS, map(any, zip(*watched, strict=True)), strict=True))

    def watches_batches(self, phase: str) -> bool:
        return self._watched[phase]

    def _agree(self) -> None:
        optimizer = self.model.optimizer
        rate = 0.0 if optimizer is None else float(optimizer.learning_rate)
        stops, rates = zip(*processes.from_each(bool(self.model.stop_training), rate), strict=True)
        self.model.stop_training = any(stops)
        if rate != rates[0]:
            optimizer.learning_rate = rates[0]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        position, optimizer = self.model.kerasish_trainer.run.position, self.model.optimizer
        hint = "Backups and checkpoints must lie in a folder that all of them can read."
        iterations = 0 if optimizer is None else int(optimizer.iterations)
        _require_same("how far they have trained", hint, position.epoch, position.step, iterations)
        take_weights_of_first(self.model)
        self._agree()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._agree()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._agree()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        take_weights_of_first(self.model)
        self._agree()

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.model.stop_evaluating = _in_any(self.model.stop_evaluating)

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.model.stop_predicting = _in_any(self.model.stop_predicting)

    def on_train_end(self, logs: Logs | None = None) -> None:
        take_weights_of_first(self.model)  # No process goes on before the first has finished its files.


class SharedCallbacks(CallbackList):
    """The callbacks of one process, and after them the one that makes all processes agree."""

    def __init__(self, callbacks: Callbacks = None, model: Any = None, **params: Any) -> None:
        super().__init__(callbacks, model, **params)
        self.append(_Agreement(self))


def _share(trainer: Trainer, first: Block, step: str) -> data_parallel.Share | None:
    obstacle = split_check.obstacle(trainer, first, step)
    summing = [] if obstacle else split_check.summing_penalties(trainer, first, step == "train_step")
    obstacle, summing = processes.from_first((obstacle, summing))
    if obstacle and step == "train_step":
        _warn(
            f"Model '{trainer.model.name}' {obstacle}, so its batches cannot be split. Every process computes all "
            "rows, which gives the result of one process and is no faster."
        )
    return None if obstacle else data_parallel.Share(trainer, summing)


def runner_for(trainer: Trainer, first: Block) -> StepRunner:
    """Return a runner that splits the batches, or a plain one if the model does not allow that."""
    share = _share(trainer, first, "train_step")
    return StepRunner(trainer, first) if share is None else _SharedRunner(trainer, first, share)


def for_one_batch(trainer: Trainer, source: BatchSource) -> tuple[StepRunner, Block]:
    """Return the runner and the block for `train_on_batch`."""
    with training_together():
        block = SharedFeed(source).read(1)
        assert block is not None
        take_weights_of_first(trainer.model)
        return runner_for(trainer, block), block


class _SharedRunner(StepRunner):
    def __init__(self, trainer: Trainer, first: Block, share: data_parallel.Share) -> None:
        super().__init__(trainer, first)
        self._share, self._compiled = share, trainer.step
        self._group_sizes: dict[Hashable, int] = {}

    def train(self, block: Block) -> Tensor:
        if self._compiled.share is not None:  # One batch of a block that is being shared.
            return super().train(block)
        with self._share.active(block, training=True) as means:
            means.append(losses := super().train(block).detach().double().clone())
        # All must read blocks of one length, although their programs differ with their rows.
        if (kind := kind_of(block)) not in self._group_sizes:
            self._group_sizes[kind] = int(min(processes.from_each(self.group_size))[0])
        self.group_size = self._group_sizes[kind]
        return losses

    def _replayed(self, block: Block) -> tuple[ReplayedStep | None, Any]:
        step, update = super()._replayed(block)
        if step is None or self._plan is None:
            return step, update
        weights = self._plan.weights

        def update_together(gradients: list[Tensor]) -> None:
            given = iter(gradients)
            own = [next(given) if is_reached else None for is_reached in step.reached]
            averages = self._share.averaged(weights, own)
            update([mean for mean, is_reached in zip(averages, step.reached, strict=True) if is_reached])

        return step, update_together

    def explain(self, block: Block) -> None:
        share, self._compiled.share = self._compiled.share, None
        try:
            super().explain(block)
        finally:
            self._compiled.share = share


class SharedEvaluation(inference.Evaluation):
    """An evaluation in which each process takes some rows of every batch."""

    def __init__(self, trainer: Trainer, feed: Feed, what: str, may_widen: bool) -> None:
        super().__init__(trainer, feed, what, may_widen)
        take_weights_of_first(trainer.model)
        self._share = _share(trainer, feed.source.peek(), "test_step")

    def _test(self, block: Block) -> dict[str, Any] | None:
        if self._share is None:
            return super()._test(block)
        with self._share.active(block, training=False):
            batch = own_copy(self.model, block[:3])
            self.trainer.step.count(batch, *self.trainer.step.measure(*batch))
        return None


def predict_all(
    trainer: Trainer, feed: Feed, callbacks: CallbackList, verbose: int | str, may_widen: bool
) -> Tree:
    """Return all predictions in every process. The processes take turns at the batches."""
    model = trainer.model
    build_on(model, feed.source)
    take_weights_of_first(model)
    if is_stateful(model) or callbacks.watches_batches("predict"):
        return inference.predict_all(trainer, feed, callbacks, verbose, may_widen)
    forward = Forward(model, feed.source, "predict_step", may_widen)
    pieces: dict[int, Tree] = {}
    rows = 0
    callbacks.on_predict_begin()
    with ProgressBar(verbose, feed.steps) as bar:
        while (block := feed.read(1)) is not None:
            if (step := feed.position.step) % processes.count() == processes.rank():
                try:
                    pieces[step] = inference.predict_block(trainer, feed.source, block, rows, forward.replay)
                except ValueError as error:  # Every process must raise it.
                    pieces[step] = error
            rows += block.rows
            bar.advance(1)
        bar.finish(None)
    pieces = {step: piece for own in processes.objects_from_each(pieces) for step, piece in own.items()}
    in_order = [pieces[step] for step in sorted(pieces)]
    for failure in (piece for piece in in_order if isinstance(piece, ValueError)):
        raise failure
    callbacks.on_predict_end()
    return inference.join(in_order)

"""Recordings of the training step and of the forward pass, and the store that keeps them."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kerasish import activations, compiler, config, fusion
from kerasish.core import gpu, tags, threads, tree
from kerasish.core.tree import Tree
from kerasish.data import Block
from kerasish.optimizers.recorded import AfterStep, RecordedUpdate
from kerasish.training.jit.assumptions import Assumptions
from kerasish.training.objective import Measurement, block_of

MOST_PROGRAMS = 8
# Above this, a step's time goes to arithmetic, and buffers of its own would only hold on to memory.
MOST_BYTES = 2**28
LARGEST_UNFUSED = 2**25
# A recording costs as much as many eager steps. The first few are free, and later ones are earned.
FREE_RECORDINGS = 4
MISSES_TO_EARN_ONE = 500
_MOST_COUNTED = 4096
# A second thread costs more than it gives where no kernel has this many multiplications.
WORK_FOR_TWO_THREADS = 2**21

AnyProgram = compiler.Program | compiler.GraphProgram
# From the weights and a batch (x, y, sample_weight) to the gradients, the loss and the predictions.
Differentiate = Callable[[list[Tensor], Tree, Tree, Tree], tuple[list[Tensor | None], Measurement, Tree]]


class Prediction(NamedTuple):
    """An output without its tags. A final sigmoid or softmax is left for later, and done for many steps at once."""

    values: Tensor
    activation: str | None
    mask: Tensor | None
    class_axis: int


def activated(values: Tensor, activation: str | None, class_axis: int) -> Tensor:
    """Apply a final sigmoid or softmax again, which notes its logits."""
    if activation is None:
        return values
    return activations.softmax(values, class_axis) if activation == "softmax" else activations.sigmoid(values)


class ReplayedStep:
    """The gradients of one batch shape as a program. `reached` says which weights get one.

    With a `recorded_update`, the program makes the optimizer's step too.
    """

    def __init__(
        self,
        differentiate: Differentiate,
        weights: list[Tensor],
        block: Block,
        keeps_predictions: bool,
        native: bool,
        recorded_update: RecordedUpdate | None = None,
    ) -> None:
        self.reached: list[bool] = []
        self._recorded_update = recorded_update

        def step(batch: Tree) -> tuple[list[Tensor], Tree]:
            gradients, measurement, y_pred = differentiate(weights, *batch)
            self.reached = [gradient is not None for gradient in gradients]
            found = [gradient for gradient in gradients if gradient is not None]
            kept = measurement, _untagged(y_pred if keeps_predictions else [], True)
            if recorded_update is None:
                return found, kept
            recorded_update.record([*itertools.compress(weights, self.reached)], found, compiler.MOST_STEPS)
            return [], kept

        with contextlib.nullcontext() if recorded_update is None else recorded_update.being_recorded():
            self.program = _program_of(step, block, native)

    def run(self, block: Block, update: AfterStep) -> tuple[Measurement, Tree]:
        """Train on a block. Returns each step's loss and, if they are kept, all steps' predictions."""
        recorded = self._recorded_update
        stepping = contextlib.nullcontext(update) if recorded is None else recorded.steps(block.batches)
        is_small = self.program.largest_work < WORK_FOR_TWO_THREADS
        with config.threads(1 if is_small else None), stepping as after_step:
            measurement, predictions = self.program.run(_tensors(block), block.batches, after_step)
        return measurement, _joined(predictions)


class ReplayedForward:
    """The outputs for one batch shape as generated code. Several threads may use it."""

    def __init__(self, call: Callable[[Tree], Tree], block: Block, keeps_logits: bool) -> None:
        self.program = _program_of(lambda batch: ([], _untagged(call(batch[0]), keeps_logits)), block, True)
        self._lock = threads.Lock()

    def run(self, block: Block) -> Tree:
        """Return the outputs of all of a block's batches, joined, in memory of their own."""
        with self._lock:
            return _joined(self.program.run(_tensors(block), block.batches, len, copy=True))


def _untagged(outputs: Tree, keeps_logits: bool) -> Tree:
    def untag(output: Any) -> Prediction:
        if not (isinstance(output, Tensor) and output.ndim):
            raise compiler.Unrecordable("an output has no batch axis")
        values, activation = (keeps_logits and tags.get_logits(output, None)) or (output, None)
        mask = tags.get_mask(output) if keeps_logits else None
        return Prediction(values, activation, mask, tags.class_axis(output))

    return tree.map_structure(untag, outputs)


def _joined(predictions: Tree) -> Tree:
    """Return the outputs of all steps, from tensors that have a first axis for the step."""
    if isinstance(predictions, Prediction):
        values, activation, mask, class_axis = predictions
        output = activated(values.flatten(0, 1), activation, class_axis)
        return output if mask is None else tags.with_mask(output, mask.flatten(0, 1))
    if isinstance(predictions, dict):
        return {key: _joined(value) for key, value in predictions.items()}
    return tree.like(predictions, list(map(_joined, predictions)))


def kind_of(block: Block) -> Hashable:
    """Return the arrangement, shapes and types of a block's batches."""
    return tuple([_kind(part, block.batches) for part in block[:3]])


def _kind(part: Tree, batches: int) -> Hashable:
    if isinstance(part, (dict, list, tuple)):
        items = part.items() if isinstance(part, dict) else enumerate(part)
        return type(part), *((key, _kind(item, batches)) for key, item in items)
    return None if part is None else (part.shape[0] // batches, part.shape[1:], part.dtype)


Kept = TypeVar("Kept", bound=ReplayedStep | ReplayedForward)


class StepCache(Generic[Kept]):
    """A bounded store of recordings. Where shapes or settings never repeat, it soon stops making them."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, tuple[Kept | None, Assumptions]] = {}
        self._misses: collections.Counter[int] = collections.Counter()
        self._free = FREE_RECORDINGS
        self._first: Hashable = None
        self._lock = threads.Lock()

    def renew(self) -> None:
        """Allow a few more recordings at first sight, as each epoch does."""
        self._free, self._first = FREE_RECORDINGS, None

    def is_first_of_epoch(self, settings: Hashable) -> bool:
        """Whether these equal the first that were asked about since `renew`."""
        self._first = self._first or settings
        return settings == self._first

    def get(
        self, assumptions: Assumptions, kind: Hashable, make: Callable[[], Kept], is_likely: bool = True
    ) -> Kept | None:
        """Return the recording for this kind of batch, made now if need be, or None to run it eagerly."""
        key = assumptions.key, kind
        with self._lock:
            entry = self._steps.pop(key, None)
            if entry is None:
                if not self._is_worth_recording(hash(key), is_likely):
                    return None
                entry = _affordable(make), assumptions
                self._make_room(entry[0])
            self._steps[key] = entry  # Last in the order, as the most recently used.
        return entry[0]

    def _is_worth_recording(self, key: int, is_likely: bool) -> bool:
        if self._free and is_likely:
            self._free -= 1
            return True
        if len(self._misses) > _MOST_COUNTED:
            self._misses.clear()
        self._misses[key] += 1
        return self._misses[key] % MISSES_TO_EARN_ONE == 0

    def _make_room(self, new: Kept | None) -> None:
        """Drop the recordings that were used longest ago."""
        sizes = {key: step.program.size if step else 0 for key, (step, _) in self._steps.items()}
        room = MOST_BYTES - (new.program.size if new else 0)
        while sizes and (len(sizes) >= MOST_PROGRAMS or sum(sizes.values()) > room):
            oldest = next(iter(sizes))
            del sizes[oldest], self._steps[oldest]

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCache, ()  # Recordings point at this model's memory, so a copy starts without any.


def _program_of(function: Callable[[Tree], Tree], block: Block, native: bool) -> AnyProgram:
    """Record a function of (x, y, sample_weight) on a block's first batch."""
    examples = _tensors(first := block_of(block, 0))
    if not all(isinstance(leaf, Tensor) for leaf in examples):
        raise compiler.Unrecordable("the batch holds text")

    def of_tensors(*tensors: Tensor) -> Tree:
        remaining = iter(tensors)
        return function(tree.map_present(lambda _: next(remaining), first[:3]))

    record = functools.partial(compiler.record, of_tensors, examples)
    on_gpu = gpu.is_gpu(examples[0].device)
    if on_gpu or native:
        recording = record() if on_gpu else _decomposed(record)
        try:
            program = compiler.GraphProgram(recording) if on_gpu else compiler.Program(recording, native)
            compiler.verify(program, recording)
            return program
        except compiler.CompileError as error:
            compiler.warn_of_fallback(error)
            if on_gpu:
                raise compiler.Unrecordable(str(error)) from error
    return compiler.Program(record(False, MOST_BYTES))


def _decomposed(record: Callable[[bool, int], compiler.Recording]) -> compiler.Recording:
    """Generated code does best with recurrent layers and attention written out in full."""
    with contextlib.suppress(compiler.TooLarge), fusion.unfused_layers():
        return record(True, LARGEST_UNFUSED)
    return record(True, MOST_BYTES)


def _affordable(make: Callable[[], Kept]) -> Kept | None:
    try:
        step = make()
    except (compiler.Unrecordable, torch.OutOfMemoryError):  # An eager step needs less memory.
        return None
    return step if step.program.size <= MOST_BYTES else None


def _tensors(block: Block) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(block[:3]) if leaf is not None]

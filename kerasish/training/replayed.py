"""Run the standard training step from a recording."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from kerasish import activations, fusion, replay, tags, tree
from kerasish.data import Block
from kerasish.training.assumptions import Assumptions
from kerasish.training.objective import Measurement
from kerasish.tree import Tree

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

# From a batch (x, y, sample_weight) to the gradients, the loss and the predictions.
Differentiate = Callable[[Tree, Tree, Tree], tuple[list[Tensor | None], Measurement, Tree]]


class Prediction(NamedTuple):
    """An output without its tags. A final sigmoid or softmax is left for later, and done for many steps at once."""

    values: Tensor
    activation: str | None
    mask: Tensor | None

    @classmethod
    def of(cls, output: Tensor) -> "Prediction":
        values, activation = tags.get_logits(output) or (output, None)
        return cls(values, activation, tags.get_mask(output))

    def joined(self) -> Tensor:
        """Return the output of all steps, from tensors that have a first axis for the step."""
        values = self.values.flatten(0, 1)
        output = values if self.activation is None else activations.get(self.activation)(values)
        return output if self.mask is None else tags.with_mask(output, self.mask.flatten(0, 1))


class ReplayedStep:
    """The gradients of one batch shape as a program. `reached` says which weights get one."""

    def __init__(
        self, differentiate: Differentiate, batch: Tree, keeps_predictions: bool, native: bool
    ) -> None:
        self.reached: list[bool] = []
        self._structure: Tree = None

        def step(*tensors: Tensor) -> tuple[list[Tensor], Tree]:
            remaining = iter(tensors)
            arguments = tree.map_structure(lambda leaf: None if leaf is None else next(remaining), batch)
            gradients, measurement, y_pred = differentiate(*arguments)
            self.reached = [gradient is not None for gradient in gradients]
            self._structure = tree.map_structure(lambda _: None, y_pred)
            outputs = tree.flatten(y_pred) if keeps_predictions else []
            if not all(isinstance(output, Tensor) and output.ndim for output in outputs):
                raise replay.Unrecordable("an output has no batch axis")
            return [g for g in gradients if g is not None], (measurement, list(map(Prediction.of, outputs)))

        self.program = program_of(step, _tensors(batch), native)

    def run(self, block: Block, update: Callable[[list[Tensor]], Any]) -> tuple[Measurement, Tree]:
        """Train on a block. Returns each step's loss and, if they are kept, all steps' predictions."""
        with _threads(1 if self.program.largest_work < WORK_FOR_TWO_THREADS else None):
            measurement, predictions = self.program.run(_tensors(block[:3]), block.batches, update)
        return measurement, tree.pack_as(
            self._structure, map(Prediction.joined, predictions)
        ) if predictions else None


def kind_of(block: Block) -> Hashable:
    """Return the arrangement, shapes and types of a block's batches."""

    def describe(part: Tree) -> Hashable:
        if isinstance(part, (dict, list, tuple)):
            items = part.items() if isinstance(part, dict) else enumerate(part)
            return type(part), *((key, describe(item)) for key, item in items)
        return None if part is None else (part.shape[0] // block.batches, part.shape[1:], part.dtype)

    return describe(block.x), describe(block.y), describe(block.sample_weight)


class Replayed(Protocol):
    """Anything that holds a program."""

    program: replay.Program


Kept = TypeVar("Kept", bound=Replayed)


class StepCache(Generic[Kept]):
    """A bounded store of recordings. Where shapes or settings never repeat, it soon stops making them."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, tuple[Kept | None, Assumptions]] = {}
        self._misses: collections.Counter[int] = collections.Counter()
        self._free = FREE_RECORDINGS

    def renew(self) -> None:
        """Allow a few more recordings at first sight, as each epoch does."""
        self._free = FREE_RECORDINGS

    def get(self, assumptions: Assumptions, kind: Hashable, make: Callable[[], Kept]) -> Kept | None:
        """Return the recording for this kind of batch, made now if need be, or None to run it eagerly."""
        key = assumptions.key, kind
        entry = self._steps.pop(key, None)
        if entry is None:
            if not self._is_worth_recording(hash(key)):
                return None
            entry = _affordable(make), assumptions
            self._make_room(entry[0])
        self._steps[key] = entry  # Last in the order, as the most recently used.
        return entry[0]

    def _is_worth_recording(self, key: int) -> bool:
        if self._free:
            self._free -= 1
            return True
        if len(self._misses) > _MOST_COUNTED:
            self._misses.clear()
        self._misses[key] += 1
        return self._misses[key] % MISSES_TO_EARN_ONE == 0

    def _make_room(self, new: Kept | None) -> None:
        def size() -> int:
            return sum(
                step.program.size for step in (new, *(step for step, _ in self._steps.values())) if step
            )

        while self._steps and (len(self._steps) >= MOST_PROGRAMS or size() > MOST_BYTES):
            del self._steps[next(iter(self._steps))]

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCache, ()  # Recordings point at this model's memory, so a copy starts without any.


def program_of(function: Callable[..., Tree], inputs: list[Tensor], native: bool) -> replay.Program:
    """Record a function. Generated code does best with recurrent layers and attention written out in full."""
    if native:
        with contextlib.suppress(replay.TooLarge), fusion.unfused():
            return replay.Program(replay.record(function, inputs, True, LARGEST_UNFUSED), native)
    return replay.Program(replay.record(function, inputs, native, MOST_BYTES), native)


def _affordable(make: Callable[[], Kept]) -> Kept | None:
    try:
        step = make()
    except replay.Unrecordable:
        return None
    return step if step.program.size <= MOST_BYTES else None


def _tensors(batch: Sequence[Tree]) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(batch) if leaf is not None]


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)

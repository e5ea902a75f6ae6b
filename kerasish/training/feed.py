"""Epochs of blocks from a batch source, and the place in a run from which it can be resumed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kerasish import processes, random
from kerasish.core import arguments
from kerasish.data import BatchSource, Block
from kerasish.data.frames import Columns
from kerasish.training.metric_state import MetricState
from kerasish.training.resume import Loaded

# The random states that calls without epochs have gone on from, so that two loaded copies draw differently.
_taken_up: set[int] = set()


@dataclasses.dataclass
class Position:
    """The next step to make. A pass over the data is an epoch, unless `steps_per_epoch` cuts them otherwise."""

    epoch: int = 0
    step: int = 0
    pass_seed: int | None = None
    pass_step: int = 0


@dataclasses.dataclass
class RunState:
    """What a model remembers of its training beyond weights and optimizer, so that resuming is exact."""

    position: Position = dataclasses.field(default_factory=Position)
    # torch's generators as the last `fit` left them, by kind of device.
    random_state: dict[str, Tensor] | None = None
    # The names of the columns that it was trained on.
    columns: Columns | None = None
    # Whether the last call that trained had no `initial_epoch`: `train_on_batch`, or a classic network's.
    by_batches: bool = False
    # Set by a loader, until the next call that trains.
    loaded: Loaded | None = None
    # Whether the call that is training took over from a file.
    is_resumed: bool = False
    # `random.seeding()` at the load. While that holds, calls that continue the run draw from `random_state`.
    seeding: tuple[int, int] | None = None
    # During such a call: the program's own generators, which it gets back, and `random.seeding()` meanwhile.
    set_aside: tuple[dict[str, Tensor], tuple[int, int]] | None = None
    # The `Fingerprint` of the running `fit` if it makes backups, or of the last if it left one.
    fingerprint: Any = None
    # A checksum of the first batch that the running `fit` is scored on, if it keeps its best model.
    scored_on: int | None = None
    # Set by a backup: the running `fit` goes on from `position`, with this `state_of` its metrics.
    metric_values: MetricState | None = None
    # What the batch hooks were last given: the epoch's logs, if a backup resumes after its last step.
    batch_logs: dict[str, Any] | None = None
    # The callbacks of the running `fit`.
    callbacks: Any = None
    # Its data, which may have generators of its own.
    feed: "Feed | None" = None
    # How the running `fit` cuts its data into steps. A backup's position means nothing under another.
    data_setup: dict[str, Any] = dataclasses.field(default_factory=dict)

    def start_at(self, epoch: int, source: BatchSource) -> Position:
        """Return where a `fit` begins. If the last one stopped at this epoch inside a pass, the pass goes on."""
        last, setup = self.position, self.data_setup
        rows = source.rows if source.at_hand else None
        is_same_data = (setup.get("rows"), setup.get("batch_size")) == (rows, source.batch_size)
        is_inside = source.restartable and 0 < last.pass_step < (source.steps or 0)
        is_loaded = self.loaded is not None  # A file does not say how its data was cut.
        fits = (is_inside and (is_same_data or is_loaded)) or (is_loaded and source.steps is None)
        goes_on = (last.epoch, last.step) == (epoch, 0) and fits
        return dataclasses.replace(last) if goes_on else Position(epoch)

    def note_resets(self) -> None:
        """Call this before a batch is tried out, which looks like a reset of the layers' states."""
        if self.loaded is not None:
            self.loaded.note_resets()

    def begin(self, model: Any, initial_epoch: int | None) -> None:
        """Decide whether a call that trains continues the run that was loaded, or starts one of its own."""
        goes_on = self.by_batches if initial_epoch is None else initial_epoch > 0
        loaded, self.loaded, self.by_batches = self.loaded, None, initial_epoch is None
        if loaded is not None:
            has_its_optimizer = loaded.optimizer is vars(model).get("optimizer")
            loaded.settle(goes_on := goes_on and has_its_optimizer)
            is_whole_model = has_its_optimizer and not loaded.loans
            if is_whole_model and self.feed is not None and self.random_state is not None:
                # After `load_model` the optimizer goes on in any case, and so does a loader with the run's seed.
                self.feed.source.set_random_state(self.random_state)
        self.is_resumed = goes_on and loaded is not None
        if not goes_on or (self.is_resumed and self.by_batches and not self._claim_random_state()):
            self.seeding = None

    def _claim_random_state(self) -> bool:
        """Without an `initial_epoch`, only the run's own seed says that its random numbers are wanted."""
        if self.random_state is None or random.seed_of(self.random_state["cpu"]) != torch.initial_seed():
            return False
        key = hash((random.seeding(), self.random_state["cpu"].numpy().tobytes()))
        is_first = key not in _taken_up
        _taken_up.add(key)
        return is_first

    def take_up_random_state(self, device: torch.device) -> None:
        """Draw on from where a continued run stopped, unless the program has set a seed since loading it."""
        if self.seeding is None:
            return
        is_wanted = self.seeding == random.seeding()
        if self.feed is not None and self.feed.is_shared:
            is_wanted = processes.from_first(is_wanted)
        if not is_wanted or self.random_state is None:
            self.seeding = None
            return
        own = random.global_state(device)
        self.set_generators(device, also_of_data=self.is_resumed)
        if own["cpu"].equal(self.random_state["cpu"]):  # The program is where the run stopped.
            self.seeding = None
        else:
            self.set_aside = own, random.seeding()

    def set_generators(self, device: torch.device, also_of_data: bool) -> None:
        """Put the generators where `random_state` says."""
        if self.random_state is not None:
            random.set_global_state(device, self.random_state)
            if also_of_data and self.feed is not None:
                self.feed.source.set_random_state(self.random_state)

    def current_random_state(self, device: torch.device) -> dict[str, Tensor] | None:
        """Return the state to save: the live one during `fit`, otherwise the one that training left."""
        if self.callbacks is not None:
            self._note_random_state(device)
        return self.random_state

    def _note_random_state(self, device: torch.device) -> None:
        if self.seeding is None or self.set_aside is not None:  # Otherwise the run's own is still waiting.
            self.random_state = random.global_state(device) | (self.feed.random_state() if self.feed else {})

    def keep_random_state(self, device: torch.device) -> None:
        """End a call that trains. Other models draw as if a continued run had not been there."""
        self._note_random_state(device)
        if self.set_aside is not None:
            (own, seeding), self.set_aside = self.set_aside, None
            if seeding == random.seeding():
                random.set_global_state(device, own)

    @contextlib.contextmanager
    def without_epochs(self, model: Any) -> Iterator[None]:
        """Surround a call that trains and has no `initial_epoch`."""
        if self.callbacks is not None:  # A callback's call is part of the running `fit`.
            yield
            return
        self.begin(model, None)
        self.take_up_random_state(model.device)
        try:
            yield
        finally:
            self.keep_random_state(model.device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("callbacks", "feed", "set_aside", "fingerprint"))


class Feed:
    """Reads an epoch at a time. With `steps`, an epoch has that many, and passes run on across epochs."""

    # Whether several processes read it together.
    is_shared = False

    def __init__(
        self, source: BatchSource, steps: Any = None, argument: str = "steps", start: Position | None = None
    ) -> None:
        if isinstance(steps, float) and steps.is_integer():  # What `np.ceil(rows / 32)` gives.
            steps = int(steps)
        self.source, self.position, self._argument = source, start or Position(), argument
        self._steps = None if steps is None else arguments.integer(argument, steps)
        self._trains = start is not None
        self._is_open = False
        self._state_at_opening: dict[str, Tensor] = {}

    @property
    def steps(self) -> int | None:
        """The steps in an epoch, if that is known."""
        asked, available = self._steps, self.source.steps
        if asked is None:
            return available
        return asked if available is None or self._trains else min(asked, available)

    def require_epochs(self, count: int) -> None:
        """Refuse at once a generator that cannot last."""
        if count > 1 and self._steps is None and not self.source.restartable:
            raise ValueError(
                f"A generator can be read only once, so it would run dry after the first of {count} epochs. Pass a "
                f"list, a PyDataset or a DataLoader, or let the generator loop for ever and give `{self._argument}`."
            )

    def read(self, most_batches: int) -> Block | None:
        """Return the epoch's next block, or None at its end."""
        position, steps = self.position, self._steps
        if steps is not None:
            most_batches = min(most_batches, steps - position.step)
        if most_batches == 0:
            return None
        if not self._is_open:
            self._open()
        block = self.source.read(most_batches)
        if block is None and steps is not None and self._trains and self.source.restartable:
            self._close()
            self._open()
            block = self.source.read(most_batches)
        if block is None:
            if position.step == 0 or (steps is not None and (self._trains or not self.source.restartable)):
                raise ValueError(
                    f"The data ran dry after {position.step} of {steps or 'its'} steps in epoch {position.epoch + 1}. "
                    f"A generator must yield `{self._argument}` batches for every epoch: let it loop, or ask for fewer."
                )
            return None
        position.step += block.batches
        position.pass_step += block.batches
        return block

    def random_state(self) -> dict[str, Tensor]:
        """The state of the data's own generators from which the current pass began, or the next one will."""
        return self._state_at_opening if self._is_open else self.source.random_state()

    def end_epoch(self) -> None:
        position = self.position
        if self._steps is None or not self._trains or position.pass_step == self.source.steps:
            self._close()
        position.epoch, position.step = position.epoch + 1, 0

    def _open(self) -> None:
        if self.position.pass_seed is None:
            self.position.pass_seed = int(torch.randint(2**62, ())) if self._trains else 0
        self._state_at_opening = self.source.random_state()
        self.source.start_pass(self.position.pass_seed, self.position.pass_step)
        self._is_open = True

    def _close(self) -> None:
        self.position.pass_seed, self.position.pass_step, self._is_open = None, 0, False

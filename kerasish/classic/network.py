"""The base class of networks that learn by a rule of their own rather than by a gradient step."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from kerasish.callbacks import BackupAndRestore, Callback, CallbackList, History, LambdaCallback, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.classic import inputs
from kerasish.classic.inputs import Pair
from kerasish.classic.state import NetworkState
from kerasish.core import arguments
from kerasish.core.registry import is_builtin
from kerasish.core.tensors import Shape, to_numpy, to_tensor
from kerasish.data import Block
from kerasish.data.convert import is_instance_of
from kerasish.saving import fingerprint
from kerasish.training.guards import Divergence
from kerasish.training.loop import EpochLoop

# A tensor if the network has `targets`, and otherwise None. Each subclass knows which.
Targets = Any


class LearningRate:
    """An attribute that is checked whenever it is set, since callbacks set it too."""

    def __init__(self, highest: float = math.inf) -> None:
        self.highest = highest

    def __get__(self, network: object, owner: type | None = None) -> float:
        return vars(self if network is None else network).get("learning_rate", self)

    def __set__(self, network: object, rate: float) -> None:
        vars(network)["learning_rate"] = arguments.number("learning_rate", rate, 0, self.highest)


class _Standing(Callback):
    """Gives a backup what a `fit` changes beside the weights and the history."""

    def get_state(self) -> dict[str, Any]:
        names = ("converged", "learning_rate") if self.model.optimizer else ("converged",)
        return {name: getattr(self.model, name) for name in names}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self.get_state():
            setattr(self.model, name, state[name])


class Network(NetworkState):
    """A torch module with a learning rule, and `Model`'s data handling, callbacks, History and files.

    A subclass defines `build`, `learn` and `call`. As it needs, it also defines `check`, `start`,
    `begin_fit`, `end_epoch`, `end_fit` and `measure`. Training calls them without autograd, on tensors of the
    network's type and device.

    Attributes:
        targets: Whether `fit` takes y: "none", "required" or "labels". Labels are of any kind,
            and reach the rule as their int64 places in `classes`. `call` answers with such places.
        flattens: Whether the rule sees x and y as matrices, whatever the shape of a row.
        shuffles: Whether each epoch has a new order, unless `fit` is told.
        incremental: Whether new data adds to what was learnt. Otherwise there is no `partial_fit`.
        step_rows: How many rows `learn` gets at a time, or None for all. The bar and callbacks count these.
        predict_rows: The same for `call` in `predict`.
        converged: The rule sets this when more epochs would change nothing, which ends `fit`.
    """

    targets: Literal["none", "required", "labels"] = "none"
    flattens = True
    shuffles = False
    incremental = True
    step_rows: int | None = None
    predict_rows: int | None = 4096
    classes: list[Any] | None = None
    converged = stop_training = False
    history: History | None = None

    def row_shape(self, data: Tensor) -> Shape:
        """Return what must stay the same in the shape of x, or of y, from one call to the next."""
        return tuple(data.shape[1:])

    def check(self, x: Tensor, y: Targets) -> None:
        """Refuse values that the network cannot take. All data passes here first, even before `build`."""

    def start(self, x: Tensor, y: Targets) -> None:
        """Set the values that come from the first data, just after `build`. Loading does not call this."""

    def begin_fit(self, x: Tensor, y: Targets, epochs: int | None) -> None:
        """Prepare for some epochs on this data. `epochs` is None in `partial_fit`."""

    def learn(self, x: Tensor, y: Targets) -> Logs:
        """Apply the rule to the rows of one step, and return quantities that are means over those rows."""
        raise NotImplementedError(f"{type(self).__name__} must define `learn`.")

    def end_epoch(self, x: Tensor, y: Targets, logs: Logs) -> Logs:
        """Return the epoch's logs, given all the data and the means of what `learn` returned."""
        return logs

    def end_fit(self, x: Tensor, y: Targets) -> None:
        """Finish a `fit` that ran at least one epoch and did not diverge."""

    def measure(self, x: Tensor, y: Targets) -> Logs:
        """Return what `evaluate` and validation report. No weight may change."""
        raise TypeError(f"{type(self).__name__} has nothing to evaluate. Use `predict`.")

    def call(self, x: Tensor) -> Tensor:
        """Return the network's answer for each row."""
        raise NotImplementedError(f"{type(self).__name__} must define `call`.")

    def divergence_advice(self, x: Tensor) -> str:
        """Say what to do about weights that became NaN or infinite on this data."""
        return "Lower the learning rate, or scale the data."

    def forward(self, x: Any) -> Tensor:
        if is_instance_of(x, "pandas", "DataFrame"):  # Its columns go by name.
            return self.call(self.read(x))
        self.require_built()
        return self.call(self._admitted(to_tensor(x, self.torch_dtype, self.device), None)[0])

    @property
    def optimizer(self) -> Self | None:
        """Where callbacks look for the learning rate: the network is its own optimizer."""
        return self if getattr(self, "learning_rate", None) is not None else None

    def require_built(self) -> None:
        """Refuse a network that has seen no data."""
        if not self.built:
            raise RuntimeError(
                f"{type(self).__name__} '{self.name}' has learnt nothing yet. Call `fit` first."
            )

    def read(self, x: Any) -> Tensor:
        """Return any input that `predict` accepts as the checked tensor that `call` takes."""
        self.require_built()
        data = inputs.read_all(x, None, self.torch_dtype, self.kerasish_run.columns, "data", labelled=False)
        return self._admitted(data.x.to(self.device), None)[0]

    def _read_pair(self, x: Any, y: Any, what: str, trains: bool) -> Pair:
        kind, labelled = type(self).__name__, self.targets == "labels"
        if y is not None and self.targets == "none":
            raise ValueError(f"{kind} learns without targets here, so `y` must be left out.")
        x, y, columns = inputs.read_all(x, y, self.torch_dtype, self.kerasish_run.columns, what, labelled)
        if self.targets == "none":
            y = None  # A dataset cannot leave its labels out.
        elif y is None:
            raise ValueError(f"{kind} needs targets: pass `y`, or let the dataset give (x, y).")
        shapes = self.row_shape(x), None if y is None or labelled else self.row_shape(y)
        if labelled:
            self.classes = self.classes or inputs.classes_in(y)
            y, shapes = inputs.class_numbers(y, self.classes), (shapes[0], (len(self.classes),))
        x, y = self._admitted(x.to(self.device), None if y is None else y.to(self.device))
        if trains:
            self.kerasish_run.columns = columns or self.kerasish_run.columns
            self.build_for(*shapes)
        return x, y

    def _begin(
        self, x: Any, y: Any, epochs: int | None, validation_data: Any = None, validation_split: float = 0.0
    ) -> tuple[Pair, Pair | None]:
        """Read the data for training and for validation, and get ready to learn."""
        is_new, held_out = not self.built, None
        pair = self._read_pair(x, y, "training data", trains=True)
        if validation_data is not None:
            if validation_split:
                raise ValueError("Pass either `validation_data` or `validation_split`, not both.")
            # Without targets, a list holds rows.
            is_pair = isinstance(validation_data, tuple if pair[1] is None else (tuple, list))
            parts = validation_data if is_pair else (validation_data,)
            if len(parts) not in (1, 2):
                raise ValueError(f"`validation_data` must be x or (x, y), but has {len(parts)} parts.")
            held_out = self._read_pair(parts[0], (*parts, None)[1], "validation data", trains=False)
        elif validation_split:
            pair, held_out = inputs.split(*pair, validation_split, self.targets == "labels")
        if held_out is not None and type(self).measure is Network.measure:
            raise ValueError(
                f"{type(self).__name__} has nothing to evaluate, so it takes no validation data."
            )
        if is_new:
            self.start(*pair)
        self.stop_training = self.converged = False
        self.begin_fit(*pair, epochs)
        return pair, held_out

    def _admitted(self, x: Tensor, y: Tensor | None) -> Pair:
        if not is_builtin(self):  # A user's rule may change its data in place.
            x, y = x.clone(), None if y is None else y.clone()
        x = self.shaped(x, "x", self.input_shape)
        if y is not None and self.targets != "labels":
            y = self.shaped(y, "y", self.target_shape)
        self.check(x, y)
        return x, y

    def shaped(self, data: Tensor, name: str, wanted: Shape | None) -> Tensor:
        """Refuse rows of another shape than the network was built for, and flatten them if it `flattens`."""
        found = self.row_shape(data)
        if self.built and (data.ndim == 0 or (wanted is not None and (found or (1,)) != (wanted or (1,)))):
            hint = f" Pass a single row as `{name}[None]`." if tuple(data.shape) == wanted else ""
            raise ValueError(
                f"{type(self).__name__} '{self.name}' takes rows of shape {wanted} as {name}, but {name} has "
                f"shape {tuple(data.shape)}.{hint}"
            )
        return data.reshape(len(data), math.prod(data.shape[1:])) if self.flattens else data

    def unflattened(self, matrix: Tensor, shape: Shape | None) -> Tensor:
        """Give each row the `input_shape` or the `target_shape` again. With None they stay flat."""
        return matrix if shape is None else matrix.reshape(len(matrix), *(size or -1 for size in shape))

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | None = None,
    ) -> History:
        """Learn from the data, going on from the present weights, and return the history.

        Args:
            x: Anything that `Model.fit` takes. A dataset or generator is read into memory once, so feed one
                that is too large, or endless, to `partial_fit` batch by batch.
            y: The targets, if the rule has any and `x` does not yield them.
            epochs: The most passes to make. A rule that has converged stops sooner.
            verbose: 0 is silent, 1 draws a bar where it can, and 2 prints a line an epoch.
            callbacks: A list of `Callback`s.
            validation_split: The share of the rows, from the end, to keep for validation.
            validation_data: `(x, y)` or x alone, to `evaluate` after each epoch.
            shuffle: Whether each epoch takes the rows in a new order. None leaves it to the network.

        Raises:
            FloatingPointError: If a weight or a logged value turns NaN or infinite. That epoch is undone.
        """
        epochs, history = arguments.integer("epochs", epochs, 0), History()
        hooks = CallbackList([callbacks, history, _Standing()], self, verbose=verbose, epochs=epochs)
        self._require_trainable(hooks)
        with self.kerasish_run.without_epochs(self):
            with self.undone_on_error(), torch.no_grad():
                (x, y), held_out = self._begin(x, y, epochs, validation_data, validation_split)
                self.history = history
            shuffle = bool(self.shuffles if shuffle is None else shuffle)
            self.kerasish_run.data_setup = {"rows": len(x), "shuffle": shuffle}
            with fingerprint.taken(self, hooks, None, Block(x, y, None, 1)):
                hooks.params["steps"] = steps = -(-len(x) // (self.step_rows or len(x)))
                _Fit(self, hooks, (x, y), held_out, shuffle).all_epochs(epochs, steps, verbose)
        return history

    def partial_fit(self, x: Any, y: Any = None) -> Logs:
        """Add these rows to what was learnt, in one silent pass in their order, and return its logs."""
        return self._pass(x, y, self.step_rows)

    def _pass(
        self, x: Any, y: Any, step_rows: int | None, after_step: Callable[[], None] | None = None
    ) -> Logs:
        if not self.incremental:
            raise TypeError(f"{type(self).__name__} learns from all its data at once. Pass it all to `fit`.")
        hooks = CallbackList(after_step and LambdaCallback(on_train_batch_end=lambda *_: after_step()))
        self._require_trainable(hooks)
        with self.kerasish_run.without_epochs(self), self.undone_on_error(), torch.no_grad():
            (x, y), _ = self._begin(x, y, None)
            return self._epoch(x, y, step_rows or len(x), False, hooks, ProgressBar(0, None))

    def _require_trainable(self, hooks: CallbackList) -> None:
        kind = type(self).__name__
        if not self.trainable:
            raise ValueError(f"{kind} '{self.name}' is frozen. Set `trainable = True` to train it.")
        for callback in hooks:
            if isinstance(callback, BackupAndRestore) and callback.save_freq != "epoch":
                raise ValueError(f"{kind} resumes only at the end of an epoch. Leave `save_freq` at 'epoch'.")
            if self.optimizer is None and "learning_rate" in (callback.added_logs() or ()):
                raise ValueError(f"{kind} has no learning rate for {type(callback).__name__} to set.")

    def _epoch(
        self, x: Tensor, y: Tensor | None, size: int, shuffle: bool, hooks: CallbackList, bar: ProgressBar
    ) -> Logs:
        go_back, is_watched = self.snapshot(), hooks.watches_batches("train")
        order = torch.randperm(len(x), generator=self.generator, device=self.device) if shuffle else None
        totals: Logs = {}
        done = 0

        def means() -> Logs:
            return {name: total / done for name, total in totals.items()}

        def part(data: Tensor, start: int) -> Tensor:
            rows = slice(start, start + size)
            return data[rows] if order is None else data.index_select(0, order[rows])

        for step, start in enumerate(range(0, len(x), size)):
            if is_watched:
                with torch.enable_grad():
                    hooks.on_train_batch_begin(step)
            rows = min(size, len(x) - start)
            for name, mean in self.learn(part(x, start), None if y is None else part(y, start)).items():
                totals[name] = totals.get(name, 0.0) + float(mean) * rows
            done += rows
            bar.advance(1, means)
            if is_watched:
                with torch.enable_grad():
                    hooks.on_train_batch_end(step, means())
                if self.stop_training:
                    break
        logs = _plain(self.end_epoch(x, y, means()))
        spoilt = [name for name, value in logs.items() if not np.isfinite(value).all()]
        if not all(math.isfinite(w.detach().sum()) or w.isfinite().all() for w in self.weights):
            spoilt = ["weights"]
        if spoilt:
            advice = self.divergence_advice(x)
            go_back()
            raise Divergence(
                f"The {spoilt[0]} of {type(self).__name__} '{self.name}' became NaN or infinite, so training "
                f"stopped and this epoch was undone. {advice}"
            )
        return logs

    def evaluate(self, x: Any, y: Any = None, verbose: int | str = 0) -> Logs:
        """Return the network's measures of quality on this data, by name."""
        self.require_built()
        with torch.no_grad(), ProgressBar(verbose, 1) as bar:
            logs = _plain(self.measure(*self._read_pair(x, y, "data", trains=False)))
            bar.advance(1)
            bar.finish(logs)
        return logs

    def predict(self, x: Any, verbose: int | str = "auto") -> np.ndarray:
        """Return the network's answer for each row, as a NumPy array."""
        x = self.read(x)
        pieces, answers = x.split(self.predict_rows or len(x)), []
        with torch.no_grad(), ProgressBar(verbose, len(pieces)) as bar:
            for piece in pieces:
                answers.append(self.call(piece))
                bar.advance(1)
            bar.finish(None)
            answer = to_numpy(torch.cat(answers))
        return np.asarray(self.classes)[answer] if self.targets == "labels" else answer

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"classes": self.classes and list(self.classes)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.classes = state["classes"] and list(state["classes"])


class _Fit(EpochLoop):
    """One call of `Network.fit`."""

    def __init__(
        self, network: Network, hooks: CallbackList, data: Pair, held_out: Pair | None, shuffle: bool
    ) -> None:
        super().__init__(network, network.kerasish_run, hooks)
        self._data, self._held_out, self._shuffle = data, held_out, shuffle
        self._history: Any = network.history

    def remaining_epochs(self, epochs: int) -> Iterator[int]:
        for epoch in range(len(self._history.epoch), epochs):  # A backup may have brought back a history.
            if self.model.stop_training or self.model.converged:
                return
            self.callbacks.on_epoch_begin(epoch)
            yield epoch

    @torch.no_grad()
    def train_epoch(self, epoch: int, bar: ProgressBar) -> Logs:
        size = self.model.step_rows or len(self._data[0])
        return self.model._epoch(*self._data, size, self._shuffle, self.callbacks, bar)

    @torch.no_grad()
    def validate(self, epoch: int) -> Logs:
        return {} if self._held_out is None else _plain(self.model.measure(*self._held_out))

    @torch.no_grad()
    def finish(self, has_diverged: bool) -> None:
        if self._history.epoch and not has_diverged:
            self.model.end_fit(*self._data)


def _plain(logs: Logs) -> Logs:
    return {name: value.item() if isinstance(value, Tensor) else value for name, value in logs.items()}

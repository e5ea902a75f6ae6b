"""The base class of networks that learn by a rule of their own rather than by a gradient step."""

import copy
import math
import reprlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import processes
from kerasish.callbacks import BackupAndRestore, Callback, CallbackList, History, ProgressBar
from kerasish.callbacks.base import Logs
from kerasish.classic import inputs
from kerasish.classic.inputs import Pair
from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.registry import is_builtin
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import DType, Shape, off_mps, to_numpy, to_tensor
from kerasish.core.tree import Tree
from kerasish.data import Block
from kerasish.data.convert import is_instance_of
from kerasish.layers import Flatten, Input
from kerasish.layers.base import load_limits, shape_inference
from kerasish.layers.base.attributes import replaceable
from kerasish.layers.base.layer import Layer
from kerasish.models import Sequential, summary
from kerasish.random import SeedGenerator
from kerasish.saving import api, backups, fingerprint
from kerasish.training.feed import RunState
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


class Network(Layer, is_plain_module=True):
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
        growing: The attributes that hold weights which `resize` may give another shape.
        remembered: The attributes other than weights that training sets: numbers, strings, lists, arrays.
        input_shape: The shape of one row of x, once the network is built. None stands for any size.
        target_shape: The same for y, or None if there was none.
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
    growing: tuple[str, ...] = ()
    remembered: tuple[str, ...] = ()
    input_shape: Shape = ()
    target_shape: Shape | None = None
    not_in_config: tuple[str, ...] = ()
    always_in_config = ()
    losses = replaceable(Layer.losses.fget)  # type: ignore[attr-defined]  # A rule may keep its own.

    def __init__(
        self,
        *,
        seed: int | None = None,
        trainable: bool = True,
        dtype: DType | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(trainable=trainable, dtype=dtype, name=name)
        arguments.one_of("dtype", self.dtype, ("float32", "float64"))
        self.seed_generator = SeedGenerator(seed)
        self.seed = self.seed_generator.seed
        self.kerasish_run = RunState()
        self.kerasish_state.placement = off_mps(self.kerasish_state.placement)

    # What a subclass defines

    def build(self) -> None:
        """Make the weights with `add_weight`, from the settings and shapes alone. Loading does this too."""

    def row_shape(self, data: Tensor) -> Shape:
        """Internal. Return what must stay the same in the shape of x, or of y, from one call to the next."""
        return tuple(data.shape[1:])

    def check(self, x: Tensor, y: Targets) -> None:
        """Internal. Refuse values that the network cannot take. All data passes here first, even before `build`."""

    def start(self, x: Tensor, y: Targets) -> None:
        """Internal. Set the values that come from the first data, just after `build`. Loading does not call this."""

    def begin_fit(self, x: Tensor, y: Targets, epochs: int | None) -> None:
        """Internal. Prepare for some epochs on this data. `epochs` is None in `partial_fit`."""

    def learn(self, x: Tensor, y: Targets) -> Logs:
        """Internal. Apply the rule to the rows of one step, and return quantities that are means over those rows."""
        raise NotImplementedError(f"{type(self).__name__} must define `learn`.")

    def end_epoch(self, x: Tensor, y: Targets, logs: Logs) -> Logs:
        """Internal. Return the epoch's logs, given all the data and the means of what `learn` returned."""
        return logs

    def end_fit(self, x: Tensor, y: Targets) -> None:
        """Internal. Finish a `fit` that ran at least one epoch and did not diverge."""

    def measure(self, x: Tensor, y: Targets) -> Logs:
        """Internal. Return what `evaluate` and validation report. No weight may change."""
        raise TypeError(f"{type(self).__name__} has nothing to evaluate. Use `predict`.")

    def call(self, x: Tensor) -> Tensor:
        """Return the network's answer for each row."""
        raise NotImplementedError(f"{type(self).__name__} must define `call`.")

    def divergence_advice(self, x: Tensor) -> str:
        """Internal. Say what to do about weights that became NaN or infinite on this data."""
        return "Lower the learning rate, or scale the data."

    # Calls

    __call__ = torch.nn.Module.__call__  # `forward` converts and checks the data, and only `fit` builds.

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return shape_inference.probe(self, args, kwargs)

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
        """Internal. Refuse a network that has seen no data."""
        if not self.built:
            raise RuntimeError(
                f"{type(self).__name__} '{self.name}' has learnt nothing yet. Call `fit` first."
            )

    def read(self, x: Any) -> Tensor:
        """Internal. Return any input that `predict` accepts as the checked tensor that `call` takes."""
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
        """Internal. Refuse rows of another shape than the network was built for, and flatten them if it `flattens`."""
        found = self.row_shape(data)
        if self.built and (data.ndim == 0 or (wanted is not None and (found or (1,)) != (wanted or (1,)))):
            hint = f" Pass a single row as `{name}[None]`." if tuple(data.shape) == wanted else ""
            raise ValueError(
                f"{type(self).__name__} '{self.name}' takes rows of shape {wanted} as {name}, but {name} has "
                f"shape {tuple(data.shape)}.{hint}"
            )
        return data.reshape(len(data), math.prod(data.shape[1:])) if self.flattens else data

    def unflattened(self, matrix: Tensor, shape: Shape | None) -> Tensor:
        """Internal. Give each row the `input_shape` or the `target_shape` again. With None they stay flat."""
        return matrix if shape is None else matrix.reshape(len(matrix), *(size or -1 for size in shape))

    # Training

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
            with self.snapshot().on_error(), torch.no_grad():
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

    def _pass(self, x: Any, y: Any, step_rows: int | None, callback: Callback | None = None) -> Logs:
        if not self.incremental:
            raise TypeError(f"{type(self).__name__} learns from all its data at once. Pass it all to `fit`.")
        hooks = CallbackList(callback)
        self._require_trainable(hooks)
        with self.kerasish_run.without_epochs(self), self.snapshot().on_error(), torch.no_grad():
            (x, y), _ = self._begin(x, y, None)
            return self.run_epoch(x, y, step_rows or len(x), False, hooks, ProgressBar(0, None))

    def _require_trainable(self, hooks: CallbackList) -> None:
        kind = type(self).__name__
        if not self.trainable:
            raise ValueError(f"{kind} '{self.name}' is frozen. Set `trainable = True` to train it.")
        for callback in hooks:
            if isinstance(callback, BackupAndRestore) and callback.save_freq != "epoch":
                raise ValueError(f"{kind} resumes only at the end of an epoch. Leave `save_freq` at 'epoch'.")
            if self.optimizer is None and "learning_rate" in (callback.added_logs() or ()):
                raise ValueError(f"{kind} has no learning rate for {type(callback).__name__} to set.")

    def run_epoch(
        self, x: Tensor, y: Tensor | None, size: int, shuffle: bool, hooks: CallbackList, bar: ProgressBar
    ) -> Logs:
        """Internal. Pass over the data once, `size` rows a step. An epoch that diverges is undone."""
        before, is_watched = self.snapshot(), hooks.watches_batches("train")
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
            before.restore()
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

    # Weights, whose sizes come from the first data and may grow afterwards

    @property
    def generator(self) -> torch.Generator | None:
        """What to pass as `generator=` to a draw on this network's device."""
        return self.seed_generator.generator(self.device)

    @property
    def features(self) -> int:
        """How many numbers one row of x holds."""
        return math.prod(size or 1 for size in self.input_shape)

    @property
    def outputs(self) -> int:
        """How many numbers one row of y holds."""
        return math.prod(size or 1 for size in self.target_shape or ())

    def build_for(
        self, input_shape: Sequence[int | None], target_shape: Sequence[int | None] | None = None
    ) -> None:
        """Make the weights for rows of these shapes, unless that has been done."""
        if not self.built:
            self.input_shape = _checked_shape(input_shape)
            self.target_shape = None if target_shape is None else _checked_shape(target_shape)
            self.build()
            self.built = True

    def resize(self, weight: Tensor, value: Tensor) -> None:
        """Give one of the `growing` weights new contents of any shape. It stays the same object."""
        with torch.inference_mode(False):
            weight.data, weight.grad = value.detach().to(weight).clone(), None

    def count_params(self) -> int:
        """Return how many numbers the weights hold."""
        return sum(weight.numel() for weight in self.weights)

    def summary(
        self, line_length: int | None = None, print_fn: Callable[[str], object] | None = None
    ) -> None:
        """Print the settings, and a table of the weights."""
        config = self.get_config() if is_builtin(self) else {}  # A user's class may have none.
        settings = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in config.items() if key != "name")
        lines = [f'{type(self).__name__}: "{self.name}"', *textwrap.wrap(settings, line_length or 100)]
        if self.built:
            named = *self.named_parameters(), *self.named_buffers()
            rows = [(name, str(tuple(weight.shape)), f"{weight.numel():,}") for name, weight in named]
            lines += summary.table([("Weight", "Shape", "Params"), *rows], line_length)
            lines += summary.totals(self)
        else:
            lines.append("It has no weights yet: call `fit`.")
        for line in lines:
            (print_fn or processes.say)(line)

    def _empty_sequential(self) -> Sequential:
        """Return a model that takes the same rows, and only flattens them."""
        flatten = [] if len(self.input_shape) == 1 else [Flatten(dtype=self.dtype)]
        return Sequential([Input(self.input_shape, dtype=self.dtype), *flatten], dtype=self.dtype)

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Overwrite every weight, or none if a shape does not fit. One that grows may change its size."""
        with self.snapshot().on_error():
            grows = {id(getattr(self, name)) for name in self.growing if self.built}
            for weight, value in zip(self.weights, weights, strict=False):
                if id(weight) in grows:
                    self._resize_to(weight, np.shape(value))
            super().set_weights(weights)

    def _resize_to(self, weight: Tensor, shape: Sequence[int]) -> None:
        """Only the first axis grows: any other misfit is left for the caller to report."""
        if len(shape) == weight.ndim > 0 and tuple(shape[1:]) == weight.shape[1:] and shape[0] != len(weight):
            sizes = arguments.integers("shape", shape, weight.ndim, 0)
            load_limits.claim(self.name, sizes)
            self.resize(weight, weight.new_zeros(sizes))

    def snapshot(self) -> Rollback:
        """Internal. Return what takes the network back to what it is now, even to being unbuilt."""
        rollback = Rollback()
        rollback.keep_tensors(self.weights)
        for network in (module for module in self.modules() if isinstance(module, Network)):
            attributes, run = vars(network), network.kerasish_run
            remembered = {key: attributes[key] for key in network.remembered if key in attributes}
            rollback.add(attributes.update, copy.deepcopy(remembered))
            rollback.add(setattr, run, "columns", run.columns)
            for table in (attributes, vars(network.kerasish_state), *attributes.values()):
                if isinstance(table, (dict, set)):
                    rollback.keep_contents(table)
        return rollback

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stay on the CPU in place of Apple's GPU: the rules need float64."""
        return self if fn(self.kerasish_state.placement.float()).is_mps else super()._apply(fn, recurse)

    # Files

    def get_build_config(self) -> dict[str, Any]:
        """Return what `make_room` needs."""
        if not self.built:
            return {}
        grown = {name: list(getattr(self, name).shape) for name in self.growing}
        return {"input_shape": self.input_shape, "target_shape": self.target_shape, "grown": grown}

    def make_room(self, config: dict[str, Any]) -> None:
        """Internal. Have weights of the sizes that `get_build_config` described, for a loader to fill."""
        self.build_for(config["input_shape"], config["target_shape"])
        for name in self.growing:
            self._resize_to(getattr(self, name), config["grown"][name])

    build_from_config = make_room

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "build_config": self.get_build_config(),
            "remembered": copy.deepcopy({name: getattr(self, name) for name in self.remembered}),
            "classes": self.classes and list(self.classes),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in self.remembered:
            setattr(self, name, copy.deepcopy(state["remembered"][name]))
        self.classes = state["classes"] and list(state["classes"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if config := state_dict.get(f"{prefix}_extra_state", {}).get("build_config"):
            self.make_room(config)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def save(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the settings and all that was learnt to a `.keras` file, for `saving.load_model`."""
        api.save_model(self, filepath, overwrite)

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write all that was learnt to a `.weights.h5` file."""
        api.save_weights(self, filepath, overwrite)

    def load_weights(self, filepath: PathLike) -> None:
        """Take what a network with the same settings has learnt. Nothing changes unless it all fits."""
        with self.snapshot().on_error():
            api.load_weights(self, filepath)

    def save_backup(self, filepath: PathLike) -> None:
        """Internal. During `fit`, write all that it needs to go on after this epoch. BackupAndRestore calls this."""
        backups.save(self, filepath)

    def restore_backup(self, filepath: PathLike) -> None:
        """Internal. At the start of `fit`, go to where `save_backup` left off."""
        with self.snapshot().on_error():
            backups.restore(self, filepath)

    def notes_in(self, filepath: PathLike) -> dict[str, Any]:
        """Internal. Return the `file_notes` that callbacks held when a file was saved."""
        return api.read_notes(filepath)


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
        return self.model.run_epoch(*self._data, size, self._shuffle, self.callbacks, bar)

    @torch.no_grad()
    def validate(self, epoch: int) -> Logs:
        return {} if self._held_out is None else _plain(self.model.measure(*self._held_out))

    @torch.no_grad()
    def finish(self, has_diverged: bool) -> None:
        if self._history.epoch and not has_diverged:
            self.model.end_fit(*self._data)


def _checked_shape(shape: Sequence[int | None]) -> Shape:
    return tuple(None if size is None else arguments.integer("The size of an axis", size) for size in shape)


def _plain(logs: Logs) -> Logs:
    return {name: value.item() if isinstance(value, Tensor) else value for name, value in logs.items()}

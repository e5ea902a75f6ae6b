"""The base class of callbacks, and the list through which a loop calls them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from kerasish.core import registry
from kerasish.core.names import numbered, suggestion

Logs: TypeAlias = dict[str, Any]

BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}


def missing_log(owner: object, name: str, known: Iterable[str]) -> ValueError:
    """Return the error for a callback that needs a quantity which is not logged."""
    known = list(known)
    if name.startswith("val_") and not any(other.startswith("val_") for other in known):
        hint = "Pass `validation_data` or `validation_split` to `fit`, or use one of those."
    else:
        hint = f"{suggestion(name, known)} A callback that adds it must come earlier in the list."
    return ValueError(f"{type(owner).__name__} needs {name!r}, but the logs hold only {known}. {hint}")


class Callback:
    """Override any of the `on_*` hooks to act during `fit`, `evaluate` or `predict`.

    `self.model` is the model, and `self.params` holds `epochs`, `steps` and `verbose`. Epochs and batches
    count from 0. Set `self.model.stop_training = True` to end `fit`.
    """

    model: Any = None
    params: dict[str, Any] = {}
    # Callbacks run by rising `order`, and then as they were listed.
    order: int = 0
    # The attributes that a backup keeps.
    state_attributes: tuple[str, ...] = ()
    # Whether `fit` ends with `on_non_finite_loss` rather than an error when the loss is NaN or infinite.
    stops_on_non_finite_loss: bool = False

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def get_state(self) -> dict[str, Any]:
        """Return what a resumed run needs: values that fit in JSON, and lists of NumPy arrays."""
        return {name: getattr(self, name) for name in self.state_attributes}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` returned. This is called after `on_train_begin`."""
        for name in self.state_attributes:
            setattr(self, name, state[name])

    def watches_batches(self, phase: str) -> bool:
        """Internal. Whether a batch hook of "train", "test" or "predict" does anything."""
        return any(
            name in vars(self) or not registry.is_builtin(getattr(type(self), name))
            for name in BATCH_HOOKS[phase]
        )

    def needed_logs(self) -> list[str]:
        """Internal. Return the quantities that this callback reads, so that a wrong name is refused before training."""
        return []

    def added_logs(self) -> list[str] | None:
        """Internal. Return the quantities that this callback adds to the logs, or None if it could add any."""
        return [] if registry.is_builtin(self) else None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Called when `fit` starts."""

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Called with the last epoch's logs when `fit` ends, but not after an error or Ctrl-C."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Called before each epoch, but not again when a backup resumes in the middle of one."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Called after an epoch and its validation. Later callbacks and History see changes to `logs`."""

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each training step."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each training step, with the epoch's running means."""
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_end`."""

    def on_test_begin(self, logs: Logs | None = None) -> None:
        """Called when `evaluate` or a validation starts."""

    def on_test_end(self, logs: Logs | None = None) -> None:
        """Called with the results when `evaluate` or a validation ends."""

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each evaluation step."""

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each evaluation step, with the running means."""

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        """Called when `predict` starts."""

    def on_predict_end(self, logs: Logs | None = None) -> None:
        """Called when `predict` ends."""

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each prediction step."""

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each prediction step, with its results in `logs["outputs"]`."""

    def on_non_finite_loss(self, message: str) -> None:
        """Internal. Called if `stops_on_non_finite_loss` is set, once the weights are finite again."""


Callbacks: TypeAlias = "Callback | CallbackList | Sequence[Callbacks] | None"


def _flatten(given: object) -> Iterator[Callback]:
    if isinstance(given, Callback):
        yield given
    elif isinstance(given, (list, tuple, CallbackList)):
        for item in given:
            yield from _flatten(item)
    elif isinstance(given, type) and issubclass(given, Callback):
        raise TypeError(
            f"`callbacks` holds the class {given.__name__}. Pass an instance: {given.__name__}()."
        )
    elif given is not None:
        raise TypeError(
            f"`callbacks` must hold instances of kerasish.callbacks.Callback, but got {given!r}. "
            "Subclass it, or wrap a function: LambdaCallback(on_epoch_end=function)."
        )


class CallbackList:
    """Passes each hook on to several callbacks.

    `params` are `epochs`, `steps` and `verbose`, and in `fit` also `validation_freq` and `metrics`: the names
    that an epoch's logs will hold, or None if they are not known yet.
    """

    def __init__(self, callbacks: Callbacks = None, model: Any = None, **params: Any) -> None:
        self.callbacks: list[Callback] = []
        self.model, self.params = model, params
        for callback in _flatten(callbacks):
            self.append(callback)

    def __iter__(self) -> Iterator[Callback]:
        return iter(self.callbacks)

    def append(self, callback: Callback) -> None:
        """Add a callback, and hand it the model and the parameters."""
        callback.set_params(self.params)
        if self.model is not None:
            callback.set_model(self.model)
        self.callbacks = sorted([*self.callbacks, callback], key=lambda member: member.order)

    def set_model(self, model: Any) -> None:
        self.model = model
        for callback in self.callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params
        for callback in self.callbacks:
            callback.set_params(params)

    def watches_batches(self, phase: str) -> bool:
        """Internal. Whether the batch hooks of "train", "test" or "predict" have to be called."""
        return any(callback.watches_batches(phase) for callback in self.callbacks)

    def get_state(self) -> dict[str, dict[str, Any]]:
        """Return every callback's state, under keys such as "EarlyStopping_0"."""
        return {key: callback.get_state() for key, callback in self._by_key()}

    def set_state(self, states: dict[str, dict[str, Any]]) -> None:
        """Hand out what `get_state` returned. A callback that is new since then starts afresh."""
        for key, callback in self._by_key():
            if key in states:
                callback.set_state(states[key])

    def _by_key(self) -> Iterator[tuple[str, Callback]]:
        return zip(numbered(type(callback).__name__ for callback in self), self, strict=True)

    def _check_needed_logs(self) -> None:
        sources = [self.params.get("metrics"), *(callback.added_logs() for callback in self.callbacks)]
        if any(names is None for names in sources):
            return
        known = list(dict.fromkeys(name for names in sources for name in names or ()))
        for callback in self.callbacks:
            for name in callback.needed_logs():
                if name not in known:
                    raise missing_log(callback, name, known)

    def _call(self, hook: str, logs: Logs | None, *position: int) -> None:
        logs = {} if logs is None else logs
        for callback in self.callbacks:
            getattr(callback, hook)(*position, logs)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._check_needed_logs()
        self._call("on_train_begin", logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._call("on_train_end", logs)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._call("on_epoch_begin", logs, epoch)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._call("on_epoch_end", logs, epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_train_batch_begin", logs, batch)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_train_batch_end", logs, batch)

    on_batch_begin, on_batch_end = on_train_batch_begin, on_train_batch_end

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._call("on_test_begin", logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._call("on_test_end", logs)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_test_batch_begin", logs, batch)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_test_batch_end", logs, batch)

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self._call("on_predict_begin", logs)

    def on_predict_end(self, logs: Logs | None = None) -> None:
        self._call("on_predict_end", logs)

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_predict_batch_begin", logs, batch)

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._call("on_predict_batch_end", logs, batch)

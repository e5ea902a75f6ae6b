"""The deep belief network."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from kerasish import layers
from kerasish.callbacks import CallbackList, EarlyStopping, History
from kerasish.callbacks.base import Logs
from kerasish.callbacks.monitor import MonitorCallback
from kerasish.classic.boltzmann import BoltzmannStack
from kerasish.core import arguments, tree
from kerasish.core.registry import register
from kerasish.models import Sequential


@register("classic")
class DBN(BoltzmannStack):
    """A stack of restricted Boltzmann machines, trained greedily from the bottom without labels.

    `units` holds each machine's number of hidden units, and the other arguments are those of `RBM`. `predict`
    gives the top units' chances, and `to_sequential` a model to fine-tune. `partial_fit` trains every machine.
    """

    def __init__(
        self,
        units: Sequence[int] = (256, 256),
        learning_rate: float = 0.1,
        batch_size: int = 10,
        gibbs_steps: int = 1,
        persistent: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, batch_size, gibbs_steps, persistent, **kwargs)
        if not isinstance(units, Sequence) or not units:
            raise ValueError(f"`units` must list each machine's size, such as (256, 64), but got {units!r}.")
        self.units = self.sizes = arguments.integers("units", units, len(units))

    def fit(self, x: Any, y: Any = None, *, epochs: int = 1, **options: Any) -> History:
        """Train each machine in turn for `epochs` epochs. The logs describe the one numbered `level`.

        EarlyStopping watches the top machine's turn. The other arguments are those of `Network.fit`.
        """
        epochs = arguments.integer("epochs", epochs, 0)
        given = options.get("callbacks")
        with contextlib.ExitStack() as stack:
            # Until then the stack's measures say nothing, and a stop would leave random machines in it.
            for hook in given if isinstance(given, CallbackList) else tree.flatten(given):
                if isinstance(hook, EarlyStopping):
                    stack.callback(setattr, hook, "start_from_epoch", hook.start_from_epoch)
                    hook.start_from_epoch = max(hook.start_from_epoch, epochs * (len(self.units) - 1))
            return super().fit(x, y, epochs=epochs * len(self.units), **options)

    def _require_trainable(self, hooks: CallbackList) -> None:
        super()._require_trainable(hooks)
        for callback in hooks if len(self.units) > 1 else ():
            name = callback.monitor if isinstance(callback, MonitorCallback) else None
            if name in ("pseudo_likelihood", "reconstruction_error") and name in callback.needed_logs():
                raise ValueError(
                    f"{type(callback).__name__} would compare the {name!r} of different machines of the DBN. "
                    "Pass validation data and monitor 'val_reconstruction_error', which is the whole stack's."
                )

    def begin_fit(self, x: Tensor, y: None, epochs: int | None) -> None:
        self._epochs_each = epochs and epochs // len(self.units)

    def _levels(self) -> Sequence[int]:
        """The machines that this epoch trains."""
        if self._epochs_each is None or self.history is None:
            return range(len(self.units))
        return [len(self.history.epoch) // self._epochs_each]

    def learn(self, x: Tensor, y: None) -> Logs:
        for level in self._levels():
            self.train_level(level, x)
        return {}

    def end_epoch(self, x: Tensor, y: None, logs: Logs) -> Logs:
        level = self._levels()[-1]
        return {"level": level} | self.level_logs(level, x)

    def end_fit(self, x: Tensor, y: None) -> None:
        last = self.history.history["level"][-1] if self.history else 0
        if last < len(self.units) - 1:
            warnings.warn(
                f"Training stopped at machine {last} of the DBN, so this `fit` left those above it untrained. "
                "`stop_training` ends the whole `fit`, not one machine's turn.",
                stacklevel=7,
            )

    def measure(self, x: Tensor, y: None) -> Logs:
        return {"reconstruction_error": (self._through_and_back(x) - x).square().mean()}

    def to_sequential(self, *head: nn.Module) -> Sequential:
        """Return a sigmoid Dense layer with a copy of each machine's weights, followed by the layers of `head`."""
        machines, model = self.machines, self._empty_sequential()
        for units, (kernel, _, bias) in zip(self.units, machines, strict=True):
            model.add(layers.Dense(units, "sigmoid", dtype=self.dtype, weights=[kernel, bias]))
        model.to(self.device, self.torch_dtype)
        for layer in head:
            model.add(layer)
        return model

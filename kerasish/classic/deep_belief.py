"""The deep belief network."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from kerasish import arguments, layers
from kerasish.callbacks import History
from kerasish.callbacks.base import Logs
from kerasish.classic.boltzmann import BoltzmannStack
from kerasish.models import Sequential
from kerasish.registry import register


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

        The other arguments are those of `Network.fit`.
        """
        return super().fit(x, y, epochs=arguments.integer("epochs", epochs, 0) * len(self.units), **options)

    def begin_fit(self, x: Tensor, y: Tensor | None, epochs: int | None) -> None:
        levels = range(len(self.units))
        # For each epoch to come, the machines that it trains.
        self._turns = (
            [[*levels]] if epochs is None else [[i] for i in levels for _ in range(epochs // len(levels))]
        )

    def learn(self, x: Tensor, y: Tensor | None) -> Logs:
        for level in self._turns[0]:
            self.train_level(level, x)
        return {}

    def end_epoch(self, x: Tensor, y: Tensor | None, logs: Logs) -> Logs:
        level = self._turns.pop(0)[-1]
        return {"level": level} | self.level_logs(level, x)

    def end_fit(self, x: Tensor, y: Tensor | None) -> None:
        last = self.history.history["level"][-1] if self.history else 0
        if last < len(self.units) - 1:
            warnings.warn(
                f"Training stopped at machine {last} of the DBN, so this `fit` left those above it untrained. "
                "A callback such as EarlyStopping ends the whole `fit`, not one machine's turn.",
                stacklevel=4,
            )

    def measure(self, x: Tensor, y: Tensor | None) -> Logs:
        return {"reconstruction_error": (self._through_and_back(x) - x).square().mean()}

    def to_sequential(self, *head: nn.Module) -> Sequential:
        """Return a sigmoid Dense layer with a copy of each machine's weights, followed by the layers of `head`."""
        machines, kind = self.machines, self.dtype
        model = Sequential([layers.Input(self.input_shape, dtype=kind)], dtype=kind)
        if len(self.input_shape) != 1:
            model.add(layers.Flatten(dtype=kind))
        for units, machine in zip(self.units, machines, strict=True):
            model.add(
                layers.Dense(units, "sigmoid", dtype=kind, weights=[machine.kernel, machine.hidden_bias])
            )
        model.to(self.device, self.torch_dtype)
        for layer in head:
            model.add(layer)
        return model

"""The record of a training run, and its picture."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasish.callbacks.base import Callback, Logs
from kerasish.core import arguments, registry
from kerasish.core.files import PathLike
from kerasish.core.tensors import to_numpy

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(Callback):
    """What `fit` returns: `history` maps each logged name to its values, and `epoch` lists the epochs run."""

    order = 1
    state_attributes = ("history", "epoch", "_logged_at")

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        # With `validation_freq`, not every quantity has a value in every epoch.
        self._logged_at: dict[str, list[int]] = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.history, self.epoch, self._logged_at = {}, [], {}

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)
            self._logged_at.setdefault(name, []).append(epoch)

    def get_state(self) -> dict[str, Any]:
        return registry.serialize(super().get_state())

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(registry.deserialize(state))

    def _curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the epochs, counted from 1, and a column of values for each component of a quantity."""
        values = np.array([to_numpy(value).ravel() for value in self.history[name]])
        epochs = self._logged_at.get(name, [])
        # Users join the histories of several runs by extending these lists.
        return np.array(epochs if len(epochs) == len(values) else range(len(values))) + 1, values

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draw a panel for each quantity, with its training and validation curves, and return the figure.

        With `path` the figure is saved there. Without, it is left open for `matplotlib.pyplot.show()`.
        """
        pyplot = arguments.import_extra("matplotlib.pyplot", "plot")
        panels: dict[str, list[str]] = {}
        for name, values in self.history.items():
            if len(values) and all(to_numpy(value).dtype.kind in "biuf" for value in values):
                panels.setdefault(name.removeprefix("val_"), []).append(name)
        if not panels:
            raise ValueError("There is nothing to plot: no epoch has finished.")
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
        for position, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, position)
            for name in names:
                label, style = ("training", "C0-") if name == title else ("validation", "C1--")
                epochs, curves = self._curve(name)
                lines = axes.plot(epochs, curves, style, marker="." if len(epochs) <= 40 else "")
                lines[0].set_label(label)
            axes.set_title(title, parse_math=False, usetex=False)
            axes.set_xlabel("epoch")
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
            if names != [title]:
                axes.legend()
        if path is not None:
            figure.savefig(path, dpi=150)
            pyplot.close(figure)
        return figure

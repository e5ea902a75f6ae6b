"""The perceptron."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.callbacks.base import Logs
from kerasish.classic.linear import BiasedLayer
from kerasish.classic.row_by_row import correct_errors
from kerasish.core import registry
from kerasish.core.tensors import to_numpy


@registry.register("classic")
class Perceptron(BiasedLayer):
    """Rosenblatt's classifier. For a row with t (x · w + b) <= 0, where t is ±1: w += rate t x, b += rate t.

    Two classes share one unit, which answers the second at x · w + b >= 0. More get a unit each, against the
    rest. Labels are of any kind; `classes` lists them if the first data may lack some. Weights start at zero.
    `fit` stops after an epoch without mistakes, and warns if it ends before the classes are separated.

    >>> gate = Perceptron()
    >>> _ = gate.fit([[0, 0], [0, 1], [1, 0], [1, 1]], ["off", "off", "off", "on"], epochs=20, verbose=0)
    >>> gate.predict([[1, 1], [1, 0]]).tolist()
    ['on', 'off']
    """

    targets = "labels"

    def __init__(
        self,
        learning_rate: float = 1.0,
        use_bias: bool = True,
        initial_kernel: npt.ArrayLike | None = None,
        initial_bias: npt.ArrayLike | None = None,
        classes: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, use_bias, initial_kernel, initial_bias, **kwargs)
        self.classes = None if classes is None else np.unique(to_numpy(classes)).tolist()

    def build(self) -> None:
        if self.outputs < 2:
            raise ValueError(
                f"A Perceptron needs at least two classes, but has only {self.classes}. "
                "If later data brings the others, name them all with `classes=`."
            )
        self._add_weights(1 if self.outputs == 2 else self.outputs)

    def _signs(self, y: Tensor) -> Tensor:
        units = torch.arange(self.outputs, device=y.device)[-self.kernel.shape[1] :]
        return (y[:, None] == units).to(self.torch_dtype) * 2 - 1

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        errors = correct_errors(x, self._signs(y), self.kernel, self.bias, self.learning_rate, True)
        return {"error_rate": errors.any(1).double().mean()}

    def end_epoch(self, x: Tensor, y: Tensor, logs: Logs) -> Logs:
        self.converged = logs["error_rate"] == 0 and not self.stop_training
        return logs

    def end_fit(self, x: Tensor, y: Tensor) -> None:
        if self.converged or self.stop_training:
            return
        wrong = int((self._net(x) * self._signs(y) <= 0).any(1).sum())
        self.converged = not wrong
        if wrong:
            warnings.warn(
                f"The Perceptron did not converge: {wrong} of {len(x)} rows are still on the wrong side of a "
                "boundary. Raise `epochs`; if no straight boundary separates the classes, as with XOR, only "
                "a network with a hidden layer will do.",
                stacklevel=6,
            )

    def call(self, x: Tensor) -> Tensor:
        net = self._net(x)
        return (net[:, 0] >= 0).long() if net.shape[1] == 1 else net.argmax(1)

    def decision_function(self, x: Any) -> np.ndarray:
        """Return x · w + b: one number a row for two classes, and otherwise one for each class."""
        return to_numpy(self._net(self.read(x)).squeeze(1))

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        return {"accuracy": (self.call(x) == y).double().mean()}

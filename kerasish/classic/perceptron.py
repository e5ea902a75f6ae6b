"""The perceptron, and two exact ways to apply its rule without a Python step for every row."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import registry
from kerasish.callbacks.base import Logs
from kerasish.classic.linear import BLOCK, BiasedLayer
from kerasish.tensors import to_numpy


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
        initial_kernel: Any = None,
        initial_bias: Any = None,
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
        self._add_weights(1 if self.outputs == 2 else self.outputs, self.use_bias, self.initial_bias)

    def _signs(self, y: Tensor) -> Tensor:
        units = torch.arange(self.outputs, device=y.device)[-self.kernel.shape[1] :]
        return (y[:, None] == units).to(self.torch_dtype) * 2 - 1

    def learn(self, x: Tensor, y: Any) -> Logs:
        # Each row waits for the one before, so the cost of a call counts most, and NumPy's is the lowest.
        kernel, signs = to_numpy(self.kernel).copy(), to_numpy(self._signs(y))
        bias = np.zeros_like(kernel[0]) if self.bias is None else to_numpy(self.bias).copy()
        rule = _from_mistake_to_mistake if kernel.shape[1] == 1 else _block_by_block
        with np.errstate(all="ignore"):
            mistakes = rule(to_numpy(x), signs, kernel, bias, self.learning_rate, float(self.use_bias))
        self.kernel.copy_(torch.from_numpy(kernel))
        if self.bias is not None:
            self.bias.copy_(torch.from_numpy(bias))
        return {"error_rate": mistakes / len(x)}

    def end_epoch(self, x: Tensor, y: Any, logs: Logs) -> Logs:
        self.converged = logs["error_rate"] == 0 and not self.stop_training
        return logs

    def end_fit(self, x: Tensor, y: Any) -> None:
        if self.converged or self.stop_training:
            return
        wrong = int((self._net(x) * self._signs(y) <= 0).any(1).sum())
        self.converged = not wrong
        if wrong:
            warnings.warn(
                f"The Perceptron did not converge: {wrong} of {len(x)} rows are still on the wrong side of a "
                "boundary. Raise `epochs`; if no straight boundary separates the classes, as with XOR, only "
                "a network with a hidden layer will do.",
                stacklevel=3,
            )

    def call(self, x: Tensor) -> Tensor:
        net = self._net(x)
        return (net[:, 0] >= 0).long() if net.shape[1] == 1 else net.argmax(1)

    def decision_function(self, x: Any) -> np.ndarray:
        """Return x · w + b: one number a row for two classes, and otherwise one for each class."""
        return to_numpy(self._net(self.read(x)).squeeze(1))

    def measure(self, x: Tensor, y: Any) -> Logs:
        return {"accuracy": (self.call(x) == y).double().mean()}


def _from_mistake_to_mistake(
    x: np.ndarray, signs: np.ndarray, kernel: np.ndarray, bias: np.ndarray, rate: float, bias_input: float
) -> int:
    """Train one unit in place: score the rows ahead, and jump to the first that is wrong."""
    weights, signs, offset = kernel[:, 0], signs[:, 0], float(bias[0])
    start = mistakes = 0
    while start < len(x):
        stop = start + 8 + min(start // (2 * mistakes + 1), 256)  # Half the usual gap wastes few products.
        wrong = (x[start:stop].dot(weights) + offset) * signs[start:stop] <= 0
        if wrong[first := wrong.argmax()]:
            stop, step = start + int(first) + 1, rate * float(signs[start + first])
            weights += step * x[stop - 1]
            offset += step * bias_input
            mistakes += 1
        start = stop
    bias[0] = offset
    return mistakes


def _block_by_block(
    x: np.ndarray, signs: np.ndarray, kernel: np.ndarray, bias: np.ndarray, rate: float, bias_input: float
) -> int:
    """Train several units in place: guess a block's mistakes, and correct the guess by its own effects.

    A row feels only earlier rows, so each round settles at least one more, and the end is the exact result.
    """
    mistakes, earlier = 0, np.tri(BLOCK, k=-1, dtype=x.dtype) * rate
    for start in range(0, len(x), BLOCK):
        rows, wanted = x[start : start + BLOCK], signs[start : start + BLOCK]
        net = rows.dot(kernel) + bias
        steps = (net * wanted <= 0) * wanted
        if not steps.any():
            continue
        effects = (rows.dot(rows.T) + bias_input) * earlier[: len(rows), : len(rows)]
        for _ in rows:
            guess, steps = steps, ((effects.dot(steps) + net) * wanted <= 0) * wanted
            if guess.tobytes() == steps.tobytes():
                break
        wrong = steps.any(1)
        steps = steps[wrong] * rate
        kernel += rows[wrong].T.dot(steps)
        bias += steps.sum(0) * bias_input
        mistakes += len(steps)
    return mistakes

"""Single layers of neurons: the McCulloch-Pitts unit, Adaline and Hebb's rule."""

import warnings
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import activations
from kerasish.callbacks import LambdaCallback
from kerasish.callbacks.base import Logs
from kerasish.classic import inputs
from kerasish.classic.network import LearningRate, Network
from kerasish.classic.row_by_row import correct_errors
from kerasish.core import arguments, registry
from kerasish.core.registry import Identifier


@registry.register("classic")
class MPNeuron(Network):
    """McCulloch and Pitts's unit: 1 where x · weights >= threshold, and 0 elsewhere. It does not learn.

    `weights` is a vector, or a matrix with a column for each of several neurons.

    >>> MPNeuron([-1, 1], threshold=2).predict([[2, 3]]).tolist()
    [0.0]
    """

    stored_as = {"weights": "given_weights", "threshold": "given_threshold"}

    def __init__(self, weights: npt.ArrayLike, threshold: npt.ArrayLike = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.given_weights = inputs.numbers("weights", weights)
        self.given_threshold = inputs.numbers("threshold", threshold)
        shape, thresholds = np.shape(self.given_weights), np.shape(self.given_threshold)
        if len(shape) not in (1, 2) or thresholds not in ((), shape[1:]):
            raise ValueError(
                "`weights` must have shape (inputs,) or (inputs, neurons), with one `threshold` or one for "
                f"each neuron, but their shapes are {shape} and {thresholds}."
            )
        self.build_for(shape[:1], shape[1:])

    def build(self) -> None:
        kernel, threshold = np.array(self.given_weights), np.array(self.given_threshold)
        self.kernel = self.add_weight(kernel.shape, kernel, trainable=False, name="kernel")
        self.threshold = self.add_weight(threshold.shape, threshold, trainable=False, name="threshold")

    def call(self, x: Tensor) -> Tensor:
        # Decimal weights can meet the threshold exactly on paper, as 0.1 + 0.7 does 0.8.
        rounding = torch.finfo(x.dtype).eps * (x.abs() @ self.kernel.abs())
        return activations.unit_step(x @ self.kernel - self.threshold + rounding)

    def fit(self, *args: object, **kwargs: Any) -> NoReturn:
        raise TypeError("An MPNeuron's weights are set by hand. To learn them, use a Perceptron.")

    partial_fit = fit


class Trace(NamedTuple):
    """The weights after each row: kernels of shape (rows, inputs, units), and biases or None."""

    kernels: np.ndarray
    biases: np.ndarray | None


class OneLayer(Network):
    """x @ kernel + bias, adjusted after every row."""

    step_rows = 2048
    learning_rate = LearningRate()
    kernel: Tensor
    bias: Tensor | None

    def __init__(self, learning_rate: float, initial_kernel: npt.ArrayLike | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.learning_rate = learning_rate
        self.initial_kernel = inputs.numbers("initial_kernel", initial_kernel)

    def _add_starting_at(self, values: npt.ArrayLike | None, shape: tuple[int, ...], name: str) -> Tensor:
        weight = self.add_weight(shape, "zeros", name=name)
        if values is not None:
            given = np.array(values)
            if given.shape not in ((), shape, shape[:-1] if shape[-1] == 1 else shape):
                raise ValueError(
                    f"`initial_{name}` must have shape {shape} for this data, not {given.shape}."
                )
            weight.assign(given.reshape(shape) if given.ndim else np.full(shape, given))
        return weight

    def _net(self, x: Tensor) -> Tensor:
        return x @ self.kernel if self.bias is None else torch.addmm(self.bias, x, self.kernel)

    def trace(self, x: Any, y: Any = None) -> Trace:
        """Learn as `partial_fit` does, and return the weights after each row."""
        seen = []
        self._pass(x, y, 1, LambdaCallback(on_train_batch_end=lambda *_: seen.append(self.get_weights())))
        kernels, *biases = map(np.stack, zip(*seen, strict=True))
        return Trace(kernels, biases[0] if biases else None)


class BiasedLayer(OneLayer):
    """A layer whose rule also adjusts a bias, as the weight of an input that is always 1."""

    def __init__(
        self,
        learning_rate: float = 0.01,
        use_bias: bool = True,
        initial_kernel: npt.ArrayLike | None = None,
        initial_bias: npt.ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, initial_kernel, **kwargs)
        self.use_bias, self.initial_bias = bool(use_bias), inputs.numbers("initial_bias", initial_bias)
        if initial_bias is not None and not use_bias:
            raise ValueError("`initial_bias` needs `use_bias=True`.")

    def _add_weights(self, units: int) -> None:
        self.kernel = self._add_starting_at(self.initial_kernel, (self.features, units), "kernel")
        self.bias = self._add_starting_at(self.initial_bias, (units,), "bias") if self.use_bias else None


@registry.register("classic")
class Adaline(BiasedLayer):
    """Widrow and Hoff's LMS rule. After each row, with e = y - x · w - b: w += rate e x, b += rate e.

    Weights start at zero, and with a small rate they tend to those of least squares. A rate below
    2 / (|x|² + 1) for every row is stable. One that makes the error grow is named in a warning, or in an
    error once the weights overflow. The logged loss is the mean of e², each taken before its update.
    """

    targets = "required"

    def build(self) -> None:
        self._add_weights(self.outputs)

    def begin_fit(self, x: Tensor, y: Tensor, epochs: int | None) -> None:
        longest = float(torch.linalg.vector_norm(x, dim=1).max()) ** 2 + self.use_bias
        self._stable_below = 2 / max(longest, 1e-300)
        self._alarming_loss = 2 * max(float(self.measure(x, y)["loss"]), float(y.square().mean()))

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        errors = correct_errors(x, y, self.kernel, self.bias, self.learning_rate, False)
        return {"loss": errors.double().square().mean()}

    def end_epoch(self, x: Tensor, y: Tensor, logs: Logs) -> Logs:
        is_risky = self.learning_rate > self._stable_below and bool(self.kernel.isfinite().all())
        if is_risky and float(self.measure(x, y)["loss"]) > self._alarming_loss:
            self._alarming_loss = float("inf")  # Once is enough.
            warnings.warn(f"The Adaline's error is growing. {self.divergence_advice(x)}", stacklevel=7)
        return logs

    def divergence_advice(self, x: Tensor) -> str:
        return (
            f"The learning rate of {self.learning_rate:g} is unstable on this data: any below "
            f"{self._stable_below:.3g} is stable. Lower it, or scale x."
        )

    def call(self, x: Tensor) -> Tensor:
        return self.unflattened(self._net(x), self.target_shape)

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        return {"loss": (self._net(x) - y).double().square().mean()}


@registry.register("classic")
class Hebb(OneLayer):
    """Weights grow with the product of input and output, row by row, and stop at ±`saturation`.

    With the output a = activation(x · w), each row adds to w:

    - "plain": rate a x.
    - "supervised": rate y x, with the target y in place of the output.
    - "oja": rate a (x - w a). On centred data, w tends to the first principal component, and several units
      span the leading ones.

    Weights start as small random numbers, or at zero if supervised. There is one unit, or one for each
    column of y, unless `units` says otherwise. `saturation=None` lets the weights grow without bound.
    """

    step_rows = 1024

    def __init__(
        self,
        units: int | None = None,
        learning_rate: float = 0.01,
        rule: str = "plain",
        activation: Identifier = None,
        saturation: float | None = 1.0,
        initial_kernel: npt.ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, initial_kernel, **kwargs)
        self.units = None if units is None else arguments.integer("units", units)
        self.rule = arguments.one_of("rule", rule, ("plain", "supervised", "oja"))
        self.activation = activations.get(activation)
        self.saturation = (
            None if saturation is None else arguments.number("saturation", saturation, 0, bounds="()")
        )
        self.targets = "required" if rule == "supervised" else "none"
        if self.saturation is not None and np.abs(self.initial_kernel or 0).max() > self.saturation:
            raise ValueError(
                f"`initial_kernel` goes beyond the `saturation` of {self.saturation:g}. Raise that limit."
            )

    def build(self) -> None:
        if self.rule == "supervised" and self.units not in (None, self.outputs):
            raise ValueError(f"`units` is {self.units}, but each row of y has {self.outputs} values.")
        shape = self.features, self.units or self.outputs
        self.kernel, self.bias = self._add_starting_at(self.initial_kernel, shape, "kernel"), None

    def start(self, x: Tensor, y: Tensor | None) -> None:
        if self.initial_kernel is None and y is None:
            reach = 0.05 * min(1.0, self.saturation or 1.0)
            self.kernel.uniform_(-reach, reach, generator=self.generator)

    def learn(self, x: Tensor, y: Tensor | None) -> Logs:
        kernel, rate, limit = self.kernel.detach(), self.learning_rate, self.saturation
        if y is not None and (limit is None or (kernel.abs() + rate * x.abs().T @ y.abs()).max() <= limit):
            kernel.addmm_(x.T, y, alpha=rate)  # No weight can meet the limit, so the order does not matter.
            return {}
        for index, row in enumerate(x):
            output = self.activation((row @ kernel)[None])[0] if y is None else y[index]
            kernel.addr_(row - kernel @ output if self.rule == "oja" else row, output, alpha=rate)
            if limit is not None:
                kernel.clamp_(-limit, limit)
        return {}

    def end_epoch(self, x: Tensor, y: Tensor | None, logs: Logs) -> Logs:
        logs = {"weight_norm": self.kernel.double().norm()}
        if self.saturation is not None:
            logs["saturated"] = (self.kernel.abs() >= self.saturation).double().mean()
        return logs

    def divergence_advice(self, x: Tensor) -> str:
        return "Set a `saturation`, or lower the learning rate."

    def call(self, x: Tensor) -> Tensor:
        return self.unflattened(self.activation(self._net(x)), self.target_shape)

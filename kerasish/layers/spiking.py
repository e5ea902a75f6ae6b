"""Spiking neurons, and the layers that turn values into spike trains and back. Time is axis 1."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasish import constraints, initializers, random
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.core.tensors import Shape, to_tensor, widened
from kerasish.layers.base.layer import Layer


class _Surrogate(NamedTuple):
    """A smooth step and its derivative, as functions of the distance to the threshold and the slope."""

    default_slope: float
    step: Callable[[Tensor, float], Tensor]
    derivative: Callable[[Tensor, float], Tensor]


def _logistic_derivative(u: Tensor, slope: float) -> Tensor:
    step = (u * slope).sigmoid()
    return step * (1 - step) * slope


_SURROGATES = {
    "atan": _Surrogate(
        2.0,
        lambda u, k: (u * (math.pi * k / 2)).atan() / math.pi + 0.5,
        lambda u, k: (u * u * (math.pi**2 * k / 2) + 2 / k).reciprocal(),
    ),
    "fast_sigmoid": _Surrogate(
        25.0, lambda u, k: u / (u.abs() * k + 1) + 1 / k, lambda u, k: (u.abs() * k + 1).square().reciprocal()
    ),
    "sigmoid": _Surrogate(25.0, lambda u, k: (u * k).sigmoid(), _logistic_derivative),
}


@register("layers")
class LIF(Layer):
    """Leaky integrate-and-fire neurons, one for each feature of a current (batch, steps, ...).

    u[t] = beta * u[t-1] + current[t] - threshold * s[t-1], and s[t] = 1 where u[t] > threshold. Every call
    starts from u = 0. The backward pass uses a surrogate for the derivative of s, and ignores the reset.

    Args:
        beta: The share of the potential that is left after a step.
        threshold: The potential above which a neuron fires.
        steps: Take a current without a time axis, and hold it for so many steps.
        reset: After a spike, "subtract" the threshold, return to "zero", or do nothing ("none").
        surrogate: With d = u - threshold and k = `slope`, ds/du is (k/2) / (1 + (πkd/2)²) for "atan",
            1 / (1 + k|d|)² for "fast_sigmoid", and the derivative of sigmoid(kd) for "sigmoid".
        slope: By default 2 for "atan" and 25 for the others.
        learn_beta: Train one `beta`, kept in [0, 1], for each position of the last axis.
        return_potential: Return u in place of s.
        smooth: Return the smooth step whose derivative the surrogate is, as `check_gradients` does.

    >>> LIF(beta=0.5, steps=6)(torch.tensor([[0.7]])).flatten().tolist()
    [0.0, 1.0, 0.0, 0.0, 1.0, 0.0]
    """

    casts_integers = True
    may_mix = False  # 16 bits would round away a slow leak, and weak currents.

    def __init__(
        self,
        beta: float = 0.9,
        threshold: float = 1.0,
        steps: int | None = None,
        reset: str = "subtract",
        surrogate: str = "atan",
        slope: float | None = None,
        learn_beta: bool = False,
        return_potential: bool = False,
        smooth: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.beta = arguments.number("beta", beta, 0, 1)
        self.threshold = arguments.number("threshold", threshold, 0, bounds="()")
        self.steps = None if steps is None else arguments.integer("steps", steps)
        self.reset = arguments.one_of("reset", reset, ("subtract", "zero", "none"))
        self.surrogate = arguments.one_of("surrogate", surrogate, _SURROGATES)
        self.slope = None if slope is None else arguments.number("slope", slope, 0, bounds="()")
        self.learn_beta = learn_beta
        self.return_potential = return_potential
        self.smooth = smooth

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        if self.learn_beta:
            self.betas = self.add_weight(
                input_shape[-1:],
                initializers.Constant(self.beta),
                constraint=constraints.Clip(0, 1),
                name="betas",
            )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, minimum=2)
        if self.steps is None and (len(input_shape) == 2 or input_shape[1] == 0):
            raise ValueError(
                f"Layer '{self.name}' (LIF) expects shape (batch, steps, features), but got {input_shape}. "
                "Give it `steps` to hold a constant current, or put a `RateEncoder` first."
            )
        if self.built and self.learn_beta:
            self.require_size(input_shape, -1, len(self.betas))
        return input_shape if self.steps is None else (input_shape[0], self.steps, *input_shape[1:])

    def call(self, inputs: Tensor) -> Tensor:
        self.compute_output_shape((None, *inputs.shape[1:]))
        currents = inputs.unbind(1) if self.steps is None else (inputs,) * self.steps
        potentials = [currents[0]]
        for current in currents[1:]:
            potentials.append(self._next_potential(potentials[-1], current))
        potential = torch.stack(potentials, 1)
        return potential if self.return_potential else self._spikes(potential)

    def _fired(self, potential: Tensor) -> Tensor:
        return (potential > self.threshold).to(potential.dtype)

    def _next_potential(self, potential: Tensor, current: Tensor) -> Tensor:
        kept = potential * (1 - self._fired(potential)) if self.reset == "zero" else potential
        charged = current.addcmul(kept, self.betas) if self.learn_beta else current.add(kept, alpha=self.beta)
        return (
            charged.sub(self._fired(potential), alpha=self.threshold) if self.reset == "subtract" else charged
        )

    def _spikes(self, potential: Tensor) -> Tensor:
        surrogate, level = _SURROGATES[self.surrogate], potential.detach()
        distance, slope = level - self.threshold, self.slope or surrogate.default_slope
        spikes = surrogate.step(distance, slope) if self.smooth else self._fired(level)
        # The added term is zero, or NaN where the potential is, and has the surrogate as its derivative.
        return spikes.addcmul(potential - level, surrogate.derivative(distance, slope))


class _Encoder(Layer):
    """Turns values in [0, 1] into trains of `steps` steps."""

    casts_integers = True

    def __init__(self, steps: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.steps = arguments.integer("steps", steps)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, minimum=2)
        return input_shape[0], self.steps, *input_shape[1:]

    def check_values(self, inputs: Tensor) -> None:
        values = to_tensor(inputs)
        if values.numel() and (values.min() < 0 or values.max() > 1):
            raise ValueError(
                f"Layer '{self.name}' ({type(self).__name__}) expects values in [0, 1], but they run from "
                f"{float(values.min()):g} to {float(values.max()):g}. Rescale them first."
            )

    def _times(self, inputs: Tensor) -> Tensor:
        times = torch.arange(self.steps, device=inputs.device)
        return times.view(-1, *[1] * (inputs.ndim - 1))


@register("layers")
class RateEncoder(_Encoder):
    """Gives each value in [0, 1] a train of `steps` steps in which it is the share of spikes.

    In training each step fires with that chance. Otherwise the spikes are evenly spaced, so that predictions
    are repeatable. No gradient passes.

    >>> RateEncoder(4)(torch.tensor([[0.5]])).flatten().tolist()
    [1.0, 0.0, 1.0, 0.0]
    """

    def __init__(self, steps: int, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(steps, **kwargs)
        self.seed = seed
        self.seed_generator = random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        rates = widened(inputs).detach().clamp(0, 1).unsqueeze(1)
        if training:
            shape = (inputs.shape[0], self.steps, *inputs.shape[1:])
            draws = random.uniform(shape, dtype=rates.dtype, seed=self.seed_generator, device=inputs.device)
            return (rates - draws).ceil().abs().to(inputs.dtype)
        times = self._times(inputs)
        return ((rates * (times + 1) + 0.5).floor() - (rates * times + 0.5).floor()).to(inputs.dtype)


@register("layers")
class LatencyEncoder(_Encoder):
    """Gives each value x in (0, 1] one spike, at step round((1 - x) * (steps - 1)). Zero stays silent.

    No gradient passes.

    >>> LatencyEncoder(3)(torch.tensor([[1.0, 0.5, 0.0]]))[0].tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    """

    def call(self, inputs: Tensor) -> Tensor:
        values = widened(inputs).detach().clamp(0, 1).unsqueeze(1)
        spike_times = ((1 - values) * (self.steps - 1)).round()
        return (spike_times == self._times(inputs)) * values.ceil().to(inputs.dtype)


@register("layers")
class SpikeCount(Layer):
    """Counts each neuron's spikes: a sum over axis 1. With `rate`, divides by the number of steps."""

    casts_integers = True

    def __init__(self, rate: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate

    def call(self, inputs: Tensor) -> Tensor:
        if inputs.ndim < 3:
            self.require_rank(tuple(inputs.shape), minimum=3)
        return inputs.mean(1) if self.rate else inputs.sum(1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.require_rank(input_shape, minimum=3)
        return input_shape[0], *input_shape[2:]

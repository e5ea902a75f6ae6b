"""Learning rates that depend on the step, which counts batches from 0."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import number
from kerasish.core.registry import serialize as serialize
from kerasish.core.tensors import to_numpy

FAMILY = "optimizers.schedules"


class LearningRateSchedule(registry.Configurable):
    """The base of schedules: define `__call__(step)`, which gets an integer tensor and returns the rate."""

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(self, step)`.")


class _Formula(LearningRateSchedule):
    """A schedule in Python floats, which also maps over an array or a tensor of steps."""

    def __call__(self, step: Any) -> Any:
        if isinstance(step, (int, float)):
            return self._rate(step)
        rates = np.vectorize(self._rate, [float])(to_numpy(step).astype(float))
        return torch.as_tensor(rates, device=step.device) if isinstance(step, Tensor) else rates[()]

    def _rate(self, step: float) -> float:
        raise NotImplementedError


def _positive(name: str, value: object) -> float:
    """Check a count of steps. A whole number stays one in the config."""
    steps = number(name, value, 0, bounds="()")
    return int(steps) if steps.is_integer() else steps


class _Decay(_Formula):
    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        name: str | None = None,
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate, 0)
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.decay_rate = number("decay_rate", decay_rate, 0)
        self.staircase = staircase
        self.name = name or type(self).__name__

    def _periods(self, step: float) -> float:
        return step // self.decay_steps if self.staircase else step / self.decay_steps


@registry.register(FAMILY)
class ExponentialDecay(_Decay):
    """`initial_learning_rate * decay_rate ** (step / decay_steps)`; `staircase` rounds the quotient down.

    >>> ExponentialDecay(0.1, decay_steps=100, decay_rate=0.5)(200)
    0.025
    """

    def _rate(self, step: float) -> float:
        return self.initial_learning_rate * self.decay_rate ** self._periods(step)


@registry.register(FAMILY)
class InverseTimeDecay(_Decay):
    """`initial_learning_rate / (1 + decay_rate * step / decay_steps)`; `staircase` floors the quotient."""

    def _rate(self, step: float) -> float:
        return self.initial_learning_rate / (1 + self.decay_rate * self._periods(step))


@registry.register(FAMILY)
class PiecewiseConstantDecay(_Formula):
    """`values[i]` up to and including step `boundaries[i]`, and the last value after that."""

    def __init__(
        self, boundaries: Sequence[float], values: Sequence[float], name: str = "PiecewiseConstant"
    ) -> None:
        self.boundaries = to_numpy(boundaries).tolist()
        self.values = [number("values", value, 0) for value in values]
        self.name = name
        if len(values) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} `boundaries` need {len(boundaries) + 1} `values`, but got {len(values)}."
            )
        if self.boundaries != sorted(self.boundaries):
            raise ValueError(f"`boundaries` must be in rising order, but got {self.boundaries}.")

    def _rate(self, step: float) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]


@registry.register(FAMILY)
class PolynomialDecay(_Formula):
    """`end + (initial - end) * (1 - step / decay_steps) ** power`, and `end` afterwards.

    With `cycle`, `decay_steps` is replaced by its first multiple that reaches `step`.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        name: str = "PolynomialDecay",
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate, 0)
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.end_learning_rate = number("end_learning_rate", end_learning_rate, 0)
        self.power = number("power", power, 0)
        self.cycle = cycle
        self.name = name

    def _rate(self, step: float) -> float:
        cycles = max(math.ceil(step / self.decay_steps), 1) if self.cycle else 1
        left = max(1 - step / (cycles * self.decay_steps), 0)
        end = self.end_learning_rate
        return end + (self.initial_learning_rate - end) * left**self.power


def _half_cosine(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2


@registry.register(FAMILY)
class CosineDecay(_Formula):
    """Half a cosine wave over `decay_steps`, from the peak rate down to `alpha` times the peak.

    The peak is `initial_learning_rate`, or `warmup_target` after a straight rise over `warmup_steps`.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        alpha: float = 0.0,
        name: str = "CosineDecay",
        warmup_target: float | None = None,
        warmup_steps: float = 0,
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate, 0)
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.alpha = number("alpha", alpha, 0)
        self.name = name
        self.warmup_target = None if warmup_target is None else number("warmup_target", warmup_target, 0)
        self.warmup_steps = _positive("warmup_steps", warmup_steps) if warmup_steps else 0
        if warmup_steps and warmup_target is None:
            raise ValueError("`warmup_steps` has no effect without `warmup_target`, the rate to rise to.")

    def _rate(self, step: float) -> float:
        initial = self.initial_learning_rate
        peak = initial if self.warmup_target is None else self.warmup_target
        if step < self.warmup_steps:
            return initial + (peak - initial) * step / self.warmup_steps
        wave = _half_cosine(min((step - self.warmup_steps) / self.decay_steps, 1))
        return peak * ((1 - self.alpha) * wave + self.alpha)


@registry.register(FAMILY)
class CosineDecayRestarts(_Formula):
    """Cosine decay that restarts, each period `t_mul` times as long and `m_mul` times as high as the last."""

    def __init__(
        self,
        initial_learning_rate: float,
        first_decay_steps: float,
        t_mul: float = 2.0,
        m_mul: float = 1.0,
        alpha: float = 0.0,
        name: str = "SGDRDecay",
    ) -> None:
        self.initial_learning_rate = number("initial_learning_rate", initial_learning_rate, 0)
        self.first_decay_steps = _positive("first_decay_steps", first_decay_steps)
        self.t_mul = number("t_mul", t_mul, 0, bounds="()")
        self.m_mul = number("m_mul", m_mul, 0)
        self.alpha = number("alpha", alpha, 0)
        self.name = name

    def _rate(self, step: float) -> float:
        elapsed = step / self.first_decay_steps
        if self.t_mul == 1:
            restarts, fraction = divmod(elapsed, 1)
        elif (growth := 1 + elapsed * (self.t_mul - 1)) > 0:
            # The margin keeps a restart on its step when the logarithm falls a rounding error short.
            restarts = math.floor(math.log(growth, self.t_mul) + 1e-12)
            fraction = (growth / self.t_mul**restarts - 1) / (self.t_mul - 1)
        else:  # Shrinking periods have a finite sum, and it has passed.
            restarts, fraction = 0, 1
        wave = self.m_mul**restarts * _half_cosine(fraction)
        return self.initial_learning_rate * ((1 - self.alpha) * wave + self.alpha)


def deserialize(
    config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None
) -> LearningRateSchedule:
    """Rebuild the schedule that `serialize` described."""
    return registry.deserialize(config, custom_objects, FAMILY)


def __dir__() -> list[str]:
    """The public names alone, since programs list this module to find the schedules."""
    built_in = [member.__name__ for member in registry.members(FAMILY)]
    return [*built_in, "LearningRateSchedule", "deserialize", "serialize"]

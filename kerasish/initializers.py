"""First values for weights. An initializer is called with a shape and a type, and returns a CPU tensor.

Without a seed, each call draws afresh from torch's global generator. An integer seed repeats its draw.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import random
from kerasish.core import arguments, registry
from kerasish.core.tensors import DType, off_mps, to_tensor, torch_dtype
from kerasish.random import Seed

_CPU = torch.device("cpu")
# The standard deviation that a unit normal keeps once it is cut off at -2 and 2.
_TRUNCATED_STDDEV = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))


class Initializer(registry.Configurable):
    """The base class. A subclass defines `__call__(shape, dtype=None)`."""

    def __init__(self) -> None:
        """Take no arguments, so that a stray one is refused."""

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(shape, dtype=None)`.")


@registry.register("initializers", "zeros", "zero")
class Zeros(Initializer):
    """All zeros."""

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype), device=_CPU)


@registry.register("initializers", "ones", "one")
class Ones(Initializer):
    """All ones."""

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        return torch.ones(shape, dtype=torch_dtype(dtype), device=_CPU)


@registry.register("initializers", "constant")
class Constant(Initializer):
    """A number, or an array that broadcasts to the weight's shape."""

    def __init__(self, value: npt.ArrayLike = 0.0) -> None:
        self.value = value

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        value = to_tensor(self.value, torch_dtype(dtype), _CPU).detach()
        try:
            return value.expand(shape).clone(memory_format=torch.contiguous_format)
        except RuntimeError:
            raise ValueError(
                f"A Constant of shape {tuple(value.shape)} cannot fill a weight of shape {tuple(shape)}."
            ) from None


@registry.register("initializers", "identity", "IdentityInitializer")
class Identity(Initializer):
    """The identity matrix times `gain`."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = arguments.number("gain", gain)

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        if len(shape) != 2:
            raise ValueError(f"Identity fills a matrix, but the weight has shape {tuple(shape)}.")
        return Zeros()(shape, dtype).fill_diagonal_(self.gain)


class _Random(Initializer):
    def __init__(self, seed: Seed = None) -> None:
        self.seed = random.checked_seed(seed)

    def __call__(self, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
        if not (kind := torch_dtype(dtype)).is_floating_point:
            raise ValueError(f"{type(self).__name__} draws floats, but the weight has dtype {dtype!r}.")
        precise = torch.promote_types(kind, torch.float32)
        return self._draw(tuple(shape), dtype=precise, seed=self.seed, device=_CPU).to(kind)

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        raise NotImplementedError


class _Bell(_Random):
    def __init__(self, mean: float = 0.0, stddev: float = 0.05, seed: Seed = None) -> None:
        super().__init__(seed)
        self.mean = arguments.number("mean", mean)
        self.stddev = arguments.number("stddev", stddev, 0)


@registry.register("initializers", "random_normal", "normal")
class RandomNormal(_Bell):
    """A normal distribution."""

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        return random.normal(shape, self.mean, self.stddev, **source)


@registry.register("initializers", "truncated_normal")
class TruncatedNormal(_Bell):
    """A normal distribution that is cut off at mean ± 2 * stddev."""

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        return random.truncated_normal(shape, self.mean, self.stddev, **source)


@registry.register("initializers", "random_uniform", "uniform")
class RandomUniform(_Random):
    """A uniform distribution on [minval, maxval)."""

    def __init__(self, minval: float = -0.05, maxval: float = 0.05, seed: Seed = None) -> None:
        super().__init__(seed)
        self.minval = arguments.number("minval", minval)
        self.maxval = arguments.number("maxval", maxval, self.minval)

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        return random.uniform(shape, self.minval, self.maxval, **source)


@registry.register("initializers", "orthogonal", "OrthogonalInitializer")
class Orthogonal(_Random):
    """`gain` times a matrix with orthonormal columns, or rows if those are fewer.

    All axes but the last count as rows.
    """

    def __init__(self, gain: float = 1.0, seed: Seed = None) -> None:
        super().__init__(seed)
        self.gain = arguments.number("gain", gain)

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"Orthogonal needs at least two axes, but the weight has shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        noise = random.normal((max(rows, columns), min(rows, columns)), **source)
        q, r = torch.linalg.qr(off_mps(noise))
        # QR's convention for signs would favour some orthogonal matrices over others.
        q = torch.where(r.diagonal() < 0, -q, q) * self.gain
        return (q.T if rows < columns else q).reshape(shape).contiguous().to(noise.device)


@registry.register("initializers", "variance_scaling")
class VarianceScaling(_Random):
    """Mean 0 and variance scale / n, where n is the fan-in, the fan-out or their average.

    The last two axes are the input and the output, and the others multiply both, unless `input_axes` and
    `output_axes` say which are which.
    """

    def __init__(
        self,
        scale: float = 1.0,
        mode: str = "fan_in",
        distribution: str = "truncated_normal",
        seed: Seed = None,
        input_axes: Sequence[int] | None = None,
        output_axes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(seed)
        self.scale = arguments.number("scale", scale, 0, bounds="()")
        self.mode = arguments.one_of("mode", mode, ("fan_in", "fan_out", "fan_avg"))
        distribution = "truncated_normal" if distribution.lower() == "normal" else distribution.lower()
        self.distribution = arguments.one_of(
            "distribution", distribution, ("truncated_normal", "untruncated_normal", "uniform")
        )
        if (input_axes is None) != (output_axes is None):
            raise ValueError("Give both `input_axes` and `output_axes`, or neither.")
        self.input_axes = input_axes
        self.output_axes = output_axes

    def _fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        if self.input_axes is not None and self.output_axes is not None:
            return math.prod(shape[i] for i in self.input_axes), math.prod(shape[i] for i in self.output_axes)
        if len(shape) < 2:
            return math.prod(shape), math.prod(shape)
        return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]

    def _draw(self, shape: tuple[int, ...], **source: Any) -> Tensor:
        fan_in, fan_out = self._fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]
        stddev = math.sqrt(self.scale / max(fan, 1))
        if self.distribution == "uniform":
            return random.uniform(shape, -math.sqrt(3) * stddev, math.sqrt(3) * stddev, **source)
        if self.distribution == "truncated_normal":
            return random.truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, **source)
        return random.normal(shape, 0.0, stddev, **source)


class _Preset(VarianceScaling):
    _settings: tuple[float, str, str]

    def __init__(
        self,
        seed: Seed = None,
        input_axes: Sequence[int] | None = None,
        output_axes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(*self._settings, seed, input_axes, output_axes)


@registry.register("initializers", "glorot_uniform")
class GlorotUniform(_Preset):
    """Uniform, with variance 2 / (fan_in + fan_out)."""

    _settings = 1.0, "fan_avg", "uniform"


@registry.register("initializers", "glorot_normal")
class GlorotNormal(_Preset):
    """Truncated normal, with variance 2 / (fan_in + fan_out)."""

    _settings = 1.0, "fan_avg", "truncated_normal"


@registry.register("initializers", "he_uniform")
class HeUniform(_Preset):
    """Uniform, with variance 2 / fan_in."""

    _settings = 2.0, "fan_in", "uniform"


@registry.register("initializers", "he_normal")
class HeNormal(_Preset):
    """Truncated normal, with variance 2 / fan_in."""

    _settings = 2.0, "fan_in", "truncated_normal"


@registry.register("initializers", "lecun_uniform")
class LecunUniform(_Preset):
    """Uniform, with variance 1 / fan_in."""

    _settings = 1.0, "fan_in", "uniform"


@registry.register("initializers", "lecun_normal")
class LecunNormal(_Preset):
    """Truncated normal, with variance 1 / fan_in."""

    _settings = 1.0, "fan_in", "truncated_normal"


zeros, ones, constant = Zeros, Ones, Constant
identity = IdentityInitializer = Identity
orthogonal = OrthogonalInitializer = Orthogonal
random_normal, truncated_normal, random_uniform = RandomNormal, TruncatedNormal, RandomUniform
variance_scaling = VarianceScaling
glorot_uniform, glorot_normal = GlorotUniform, GlorotNormal
he_uniform, he_normal = HeUniform, HeNormal
lecun_uniform, lecun_normal = LecunUniform, LecunNormal


def get(identifier: object) -> Any:
    """Return the initializer for a name, a config, a class or a callable. None stays None."""
    return registry.get_callable("initializers", identifier, "An initializer")


def serialize(initializer: registry.Identifier) -> Any:
    """Return a config that `deserialize` turns back."""
    return registry.serialize(initializer)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Rebuild what `serialize` described."""
    with registry.custom_object_scope(custom_objects):
        return get(config)

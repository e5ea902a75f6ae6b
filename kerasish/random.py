"""Seeding and random tensors.

A `seed` is None (torch's global generator), an integer (the same draw at every call) or a `SeedGenerator`
(a repeatable stream of its own). New tensors go to `device`, or to the default device.
"""

import math
import numbers
import random as python_random
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish import config, fusion
from kerasish.core import arguments, registry, threads, torch_private
from kerasish.core.tensors import DType, device_for, to_tensor, torch_dtype

Device: TypeAlias = torch.device | str | None
Size: TypeAlias = Sequence[int] | int

_GPUS: dict[str, Any] = {"cuda": torch.cuda, "mps": torch.mps}
_times_seeded = 0


def set_random_seed(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    global _times_seeded
    seed = arguments.integer("seed", seed, minimum=0)
    torch.manual_seed(seed)
    python_random.seed(seed)
    np.random.seed(seed % 2**32)
    _times_seeded += 1


def times_seeded() -> int:
    """Internal. Return how often `set_random_seed` has been called."""
    return _times_seeded


def seeding() -> tuple[int, int]:
    """Internal. Return a value that changes when the program sets a seed, here or with `torch.manual_seed`."""
    return _times_seeded, torch.initial_seed()


def seed_of(state: Tensor, kind: str = "cpu") -> int:
    """Internal. Return the seed from which a generator on this kind of device came to this state."""
    start = 28 if kind == "mps" else 0  # There it follows seven words of Philox's.
    return int.from_bytes(state[start : start + 8].numpy().tobytes(), sys.byteorder)


def global_state(device: torch.device) -> dict[str, Tensor]:
    """Internal. Return the state of torch's generators for the CPU and for this device, under their kinds."""
    state = {"cpu": torch.get_rng_state()}
    if device.type in _GPUS:
        state[device.type] = _GPUS[device.type].get_rng_state(device)
    return state


def set_global_state(device: torch.device, state: Mapping[str, Tensor]) -> None:
    """Internal. Go back to what `global_state` returned, which may have been on another kind of device."""
    torch.set_rng_state(state["cpu"].cpu())
    if device.type in _GPUS and device.type in state:
        _GPUS[device.type].set_rng_state(state[device.type].cpu(), device)


@registry.register("random")
class SeedGenerator(registry.Configurable):
    """A stream of random numbers that advances with each draw. Without a seed it is torch's global stream.

    >>> first, second = SeedGenerator(7), SeedGenerator(7)
    >>> torch.equal(normal((3,), seed=first), normal((3,), seed=second))
    True
    """

    def __init__(self, seed: int | None = None, name: str | None = None) -> None:
        self.seed = None if seed is None else _whole_seed(seed)
        if seed is not None:
            fusion.refuse_recording("a generator that is made in a step starts afresh at each call")
        self.name = name
        self._generators: dict[str, torch.Generator] = {}
        # States wait here for the first draw, since this machine may not have their device.
        self._restored: dict[str, Tensor] = {}
        self._take_ticket()

    def _take_ticket(self) -> None:
        """A compiled graph cannot hold a generator, so it holds a tensor that names this stream."""
        self.ticket = None
        if self.seed is not None:
            _streams[id(self)] = self
            with torch.inference_mode(False):
                self.ticket = torch.tensor(id(self), device=_CPU)

    def generator(self, device: torch.device | str) -> torch.Generator | None:
        """Return what to pass as `generator=` to a torch function that draws on this device."""
        if self.seed is None or (kind := torch.device(device).type) == "meta":
            return None
        if kind not in self._generators:
            self._generators[kind] = torch.Generator(device)
            self._rewind(kind, self.seed)
        return self._generators[kind]

    def get_state(self) -> dict[str, Tensor]:
        """Return the position of the stream, as bytes for each kind of device that it has drawn on."""
        return self._restored | {kind: generator.get_state() for kind, generator in self._generators.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go back to what `get_state` returned. Generators that were handed out earlier follow."""
        if self.seed is None:
            if state:
                raise ValueError("A SeedGenerator without a seed has no state to set. Give it a `seed`.")
            return
        self._restored = {kind: to_tensor(data, "uint8", _CPU).clone() for kind, data in state.items()}
        for kind in self._generators:
            self._rewind(kind, self.seed)

    def _rewind(self, kind: str, seed: int) -> None:
        if kind in self._restored:
            self._generators[kind].set_state(self._restored.pop(kind).cpu())
        else:
            self._generators[kind].manual_seed(seed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": {}, "_restored": self.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_ticket()


Seed: TypeAlias = int | SeedGenerator | None
_CPU = torch.device("cpu")
_streams: weakref.WeakValueDictionary[int, SeedGenerator] = weakref.WeakValueDictionary()


def seed_generators(owners: Iterable[object]) -> list[SeedGenerator]:
    """Internal. Return the streams among the attributes of these objects."""
    return [value for owner in owners for value in vars(owner).values() if isinstance(value, SeedGenerator)]


def _whole_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise ValueError(f"`seed` must be an integer, but got {seed!r}.")
    return int(seed)


def checked_seed(seed: object) -> Seed:
    """Internal. Require None, an integer or a `SeedGenerator`."""
    return seed if seed is None or isinstance(seed, SeedGenerator) else _whole_seed(seed)


def _place(dtype: torch.dtype, device: Device) -> torch.device:
    return device_for(dtype, torch.device(device or config.default_device()))


def _source(seed: Seed, device: Device) -> dict[str, Any]:
    """The `device` and `generator` keywords of a draw. torch.compile objects even to `generator=None`."""
    device = device or config.default_device()
    if seed is None or (isinstance(seed, SeedGenerator) and seed.seed is None):
        generator = threads.generator_for(device)
    elif isinstance(seed, SeedGenerator):
        generator = seed.generator(device)
    else:
        fusion.refuse_recording("an integer seed starts its generator afresh at each call")
        is_meta = torch.device(device).type == "meta"
        generator = None if is_meta else torch.Generator(device).manual_seed(_whole_seed(seed))
    return {"device": device} if generator is None else {"device": device, "generator": generator}


# Declared as changing the ticket, so that a compiler neither merges two draws nor swaps them.
@torch.library.custom_op("kerasish::seeded_noise", mutates_args=["ticket"])
def _seeded_noise(
    ticket: Tensor, is_normal: bool, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    draw = torch.randn if is_normal else torch.rand
    return draw(shape, dtype=dtype, **_source(_streams[int(ticket)], device))


_seeded_noise.register_fake(
    lambda _, __, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device)
)


def _noise(is_normal: bool, shape: Sequence[int], dtype: torch.dtype, seed: Seed, device: Device) -> Tensor:
    """Standard normal or uniform numbers."""
    place = _place(dtype, device)
    if torch.compiler.is_compiling() and isinstance(seed, SeedGenerator) and seed.ticket is not None:
        return _seeded_noise(seed.ticket, is_normal, shape, dtype, place)
    return (torch.randn if is_normal else torch.rand)(shape, dtype=dtype, **_source(seed, place))


def _size(shape: Size) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, (int, np.integer)) else tuple(shape)


def _float_type(dtype: DType | None) -> torch.dtype:
    if not (found := torch_dtype(dtype)).is_floating_point:
        raise ValueError(f"This distribution needs a floating-point `dtype`, but got {dtype!r}.")
    return found


def _stretch(noise: Tensor, scale: Tensor | float, offset: Tensor | float) -> Tensor:
    """noise * scale + offset, without the steps that change nothing."""
    scale, offset = (
        value if isinstance(value, (int, float)) else to_tensor(value, noise.dtype, noise.device)
        for value in (scale, offset)
    )
    if isinstance(scale, Tensor) or scale != 1:
        noise = noise * scale
    return noise + offset if isinstance(offset, Tensor) or offset != 0 else noise


def normal(
    shape: Size,
    mean: float | Tensor = 0.0,
    stddev: float | Tensor = 1.0,
    dtype: DType | None = None,
    seed: Seed = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw from a normal distribution."""
    return _stretch(_noise(True, _size(shape), _float_type(dtype), seed, device), stddev, mean)


def truncated_normal(
    shape: Size,
    mean: float | Tensor = 0.0,
    stddev: float | Tensor = 1.0,
    dtype: DType | None = None,
    seed: Seed = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw from a normal distribution that is cut off two standard deviations from its mean."""
    dtype, edge = _float_type(dtype), math.erf(math.sqrt(2))
    levels = uniform(shape, -edge, edge, torch.promote_types(dtype, torch.float32), seed, device=device)
    return _stretch((levels.erfinv() * math.sqrt(2)).clamp(-2, 2), stddev, mean).to(dtype)


def uniform(
    shape: Size,
    minval: float | Tensor = 0.0,
    maxval: float | Tensor = 1.0,
    dtype: DType | None = None,
    seed: Seed = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw evenly from [minval, maxval)."""
    noise = _noise(False, _size(shape), _float_type(dtype), seed, device)
    return _stretch(noise, maxval - minval, minval)


def randint(
    shape: Size, minval: int, maxval: int, dtype: DType = "int32", seed: Seed = None, *, device: Device = None
) -> Tensor:
    """Draw whole numbers evenly from [minval, maxval)."""
    if (kind := torch_dtype(dtype)).is_floating_point:
        raise ValueError(f"`randint` needs an integer `dtype`, but got {dtype!r}.")
    return torch.randint(minval, maxval, _size(shape), dtype=kind, **_source(seed, device))


def categorical(logits: npt.ArrayLike, num_samples: int, dtype: DType = "int32", seed: Seed = None) -> Tensor:
    """Draw `num_samples` classes for each row of logits, with replacement."""
    logits = to_tensor(logits)
    if logits.ndim != 2:
        raise ValueError(f"`logits` must have shape (batch, classes), but has shape {tuple(logits.shape)}.")
    chances = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    generator = _source(seed, logits.device).get("generator")
    return chances.multinomial(num_samples, replacement=True, generator=generator).to(torch_dtype(dtype))


def shuffle(x: npt.ArrayLike, axis: int = 0, seed: Seed = None) -> Tensor:
    """Return the slices of `x` along an axis in random order."""
    x = to_tensor(x)
    return x.index_select(axis, torch.randperm(x.shape[axis], **_source(seed, x.device)))


def _parameter(
    name: str, value: npt.ArrayLike, shape: Size, device: Device, high: float = math.inf
) -> Tensor:
    if isinstance(value, numbers.Real):
        arguments.number(name, value, 0, high)
    return to_tensor(value, "float64", _place(torch.float64, device)).expand(_size(shape))


def gamma(
    shape: Size, alpha: npt.ArrayLike, dtype: DType | None = None, seed: Seed = None, *, device: Device = None
) -> Tensor:
    """Draw from a gamma distribution of shape `alpha` and scale 1."""
    alphas, kind = _parameter("alpha", alpha, shape, device), _float_type(dtype)
    draws = torch_private.standard_gamma(alphas, _source(seed, alphas.device).get("generator"))
    return draws.to(_place(kind, device), kind)


def beta(
    shape: Size,
    alpha: npt.ArrayLike,
    beta: npt.ArrayLike,
    dtype: DType | None = None,
    seed: Seed = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw from a beta distribution."""
    both = torch.stack([_parameter("alpha", alpha, shape, device), _parameter("beta", beta, shape, device)])
    first, second = gamma(both.shape, both, "float64", seed, device=device)
    kind = _float_type(dtype)
    return (first / (first + second)).to(_place(kind, device), kind)


def binomial(
    shape: Size,
    counts: npt.ArrayLike,
    probabilities: npt.ArrayLike,
    dtype: DType | None = None,
    seed: Seed = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw the number of successes in `counts` trials."""
    trials = _parameter("counts", counts, shape, device)
    chances = _parameter("probabilities", probabilities, shape, device, high=1)
    draws = torch.binomial(trials, chances, _source(seed, trials.device).get("generator"))
    kind = torch_dtype(dtype)
    return draws.to(_place(kind, device), kind)


def dropout(
    inputs: npt.ArrayLike, rate: float, noise_shape: Sequence[int | None] | None = None, seed: Seed = None
) -> Tensor:
    """Zero each element with probability `rate`, and divide the others by 1 - rate.

    Along an axis where `noise_shape` is 1, elements are dropped together. None stands for the input's size.
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"`rate` must be a number in [0, 1], but got {rate!r}.")
    if not isinstance(inputs, Tensor):
        inputs = to_tensor(inputs)
    if rate == 0:
        return inputs
    if rate == 1:
        return inputs * 0.0
    shape = inputs.shape if noise_shape is None else _noise_shape(noise_shape, inputs.shape)
    if _suits_words(inputs, rate):
        return inputs * _mask_from_words(shape, rate, inputs.dtype, _source(seed, _CPU).get("generator"))
    is_seeded = (seed.seed if isinstance(seed, SeedGenerator) else seed) is not None
    if noise_shape is None and not is_seeded and inputs.is_floating_point():
        threads.note_draw()
        return torch.dropout(inputs, rate, True)
    return inputs * (_noise(False, shape, torch.float32, seed, inputs.device) >= rate) / (1 - rate)


def _noise_shape(wanted: Sequence[int | None], shape: Sequence[int]) -> tuple[int, ...]:
    # A shorter noise shape lines up with the last axes, as in broadcasting.
    pairs = list(zip(reversed(wanted), reversed(shape), strict=False))[::-1]
    if len(wanted) > len(shape) or any(size not in (None, 1, full) for size, full in pairs):
        raise ValueError(
            f"`noise_shape` {tuple(wanted)} does not fit inputs of shape {tuple(shape)}: "
            "each size must be 1, None or the input's."
        )
    return tuple(full if size is None else size for size, full in pairs)


def _suits_words(inputs: Tensor, rate: float) -> bool:
    return (
        not torch.compiler.is_compiling()
        and inputs.is_cpu
        and inputs.dtype in (torch.float32, torch.float64)
        and 2**-8 <= rate <= 1 - 2**-8
        and not torch_private.inside_func_transform()
    )


def _mask_from_words(
    shape: Sequence[int], rate: float, dtype: torch.dtype, generator: torch.Generator | None
) -> Tensor:
    """Zeros and 1 / (1 - rate), four from each 64-bit draw: the CPU's generator is the slow part."""
    count = math.prod(shape)
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device=_CPU)
    levels = words.random_(-(2**63), None, generator=generator).view(torch.int16)[:count].view(shape)
    # The rate falls between two of the 65,536 levels. A random cut between them meets it on average.
    edge = rate * 2**16 - 2**15
    cut = torch.empty((), dtype=torch.float32, device=_CPU).uniform_(edge - 1, edge, generator=generator)
    # The mask stays in floats, because torch's kernels that read or write booleans are not vectorised.
    return levels.to(dtype).ge_(cut).mul_(1 / (1 - rate))

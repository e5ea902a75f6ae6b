"""The safety net for machines that kerasish has never run on: a program must first repeat the recorded step."""

import contextlib
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kerasish import fusion, random
from kerasish.compiler.graph import Memory, Recording, operands_in
from kerasish.compiler.interpreter import run_call, tensor_of
from kerasish.compiler.trace import generator_device
from kerasish.core import tree
from kerasish.core.rollback import Rollback

# Among many ReLUs, rounding is sure to tip some, which moves the gradients by a share that grows with their number.
_SHARE_FOR_A_KINK, _MOST_FOR_KINKS = 5e-9, 0.03
_KINKS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward")
# The noise that stands in for the rounding of float32 sums, and how much further a program may move a result.
_NOISE, _MARGIN = 4e-6, 4
_NOISE_OF_A_TERM = 1e-8  # Equal terms, as from equal rows, are all rounded the same way.
_NOISY_PAIRS = 3
_SUMS = ("mm", "sum", "mean", "norm", "convolution", "softmax", "rnn", "attention", "index_add")
_FUNCTIONS = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "rsqrt", "div", "reciprocal"}


class CompileError(Exception):
    """A faster form of a recording could not be made, or gives other results."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Turn whatever goes wrong in loading or running LLVM into a CompileError."""
    try:
        yield
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {str(error).strip()[:300]}") from error


class Replayer(Protocol):
    """A `Program` or a `GraphProgram`."""

    def run(
        self, inputs: Sequence[Tensor], steps: int, hand_on: Callable[[list[Tensor]], object]
    ) -> tree.Tree: ...


def verify(program: Replayer, recording: Recording) -> None:
    """Raise CompileError unless one step gives the recorded results up to rounding. It leaves no trace."""
    handed_on: list[Tensor] = []
    expected, state = recording.results, recording.state
    with _trial(recording) as before:
        start = random.global_state(generator_device(recording.examples))
        kept = program.run([x.clone() for x in recording.examples], 1, handed_on.extend)
        if _lost_its_draws(recording, start):
            return
        outputs = [*handed_on, *(leaf[0] for leaf in tree.flatten(kept) if isinstance(leaf, Tensor))]
        errors = list(map(_distance, [*outputs, *state], expected))
        lengths = list(map(_length, expected))
        # A weight's update is judged by its own size, which is far less than the weight's.
        changes = [*lengths[: len(outputs)], *map(_distance, before, expected[len(outputs) :])]
        sizes = list(map(min, lengths, changes))
    # A gradient that should be zero, as a bias's before a normalization, is all rounding.
    least = sorted(sizes or [0])[len(sizes) // 2] / 100
    kinks = sum(call.uses[0].numel for call in recording.calls if call.name in _KINKS)
    tipped = min(kinks * _SHARE_FOR_A_KINK, _MOST_FOR_KINKS)
    limits = []
    for place, precision in enumerate(map(_precision, expected)):
        is_forward = len(handed_on) <= place < len(outputs)
        share = max(math.sqrt(precision) / 3, 0 if is_forward else tipped)
        limits.append(share * max(sizes[place], least) + precision * lengths[place])
    if all(map(float.__le__, errors, limits)):
        return
    # In a small step one tipped ReLU or maximum can weigh more. Noise of both signs tips whatever is that close.
    for seed, sign in itertools.product(range(_NOISY_PAIRS), (1, -1)):
        spreads = (_MARGIN * spread for spread in _spread(recording, seed, sign))
        if all(map(float.__le__, errors, limits := list(map(max, limits, spreads)))):
            return
    raise CompileError("its first step differs from the eager one by more than rounding")


_has_warned = False


def warn_of_fallback(error: CompileError) -> None:
    """Say, once in a process, that torch's kernels take over."""
    global _has_warned
    has_warned, _has_warned = _has_warned, True
    if not has_warned:
        warnings.warn(
            f"kerasish could not use the code that it compiled on this machine: {error}. It goes on with torch's "
            "kernels, which give the right results more slowly. Please report this, with your CPU or GPU and "
            "your versions of torch and llvmlite.",
            RuntimeWarning,
            stacklevel=2,
        )


def _draws_globally(recording: Recording) -> bool:
    return any(call.is_random and not call.generators for call in recording.calls)


def _lost_its_draws(recording: Recording, start: dict[str, Tensor]) -> bool:
    """After a trial: whether another thread has taken random numbers, so that it could not repeat the step."""
    if threading.active_count() == 1 or not _draws_globally(recording):
        return False
    now = random.global_state(generator_device(recording.examples))
    # A program that drew nothing has no such excuse.
    return not any(all(old[kind].equal(now[kind]) for kind in now) for old in (recording.drawn_to, start))


@contextlib.contextmanager
def _trial(recording: Recording) -> Iterator[list[Tensor]]:
    """Run a step that draws what the recorded one drew and involves no other process, and undo it."""
    with Rollback() as rollback, fusion.recording(), torch.no_grad():
        rollback.keep_generators({each for call in recording.calls for each in call.generators})
        rollback.keep_draws(generator_device(recording.examples), may_hide_draws=_draws_globally(recording))
        yield rollback.keep_tensors(recording.state)


def _spread(recording: Recording, seed: int, sign: int) -> list[float]:
    """Return how far each result moves, on torch's kernels, if every sum and function is a little off."""
    blocks: dict[Memory, Tensor] = {
        operand.memory: x.clone() for operand, x in zip(recording.inputs, recording.examples, strict=True)
    }
    generator = torch.Generator("cpu").manual_seed(seed)
    with _trial(recording), torch.enable_grad():  # Some kernels keep less for their backward pass without it.
        for call in recording.calls:
            run_call(call, blocks)
            is_sum = any(word in call.name for word in _SUMS)
            terms = max([1, *(size for operand in call.uses for size in operand.shape)]) if is_sum else 1
            share = max(_NOISE, terms * _NOISE_OF_A_TERM)
            for out in call.writes if is_sum or call.name.removesuffix("_") in _FUNCTIONS else ():
                if out.dtype.is_floating_point and out.numel:
                    result = tensor_of(out, blocks)
                    noise = torch.randn(out.shape, generator=generator, device="cpu").to(result)
                    # A sum's error goes by its terms, and not by what is left when they cancel.
                    size = (result != 0) * (_length(result) / out.numel**0.5) if is_sum else result
                    result += noise * size * (sign * max(share, _precision(result)))
        outputs = [tensor_of(operand, blocks) for operand in operands_in(recording.outputs)]
        return list(map(_distance, [*outputs, *recording.state], recording.results))


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The Euclidean distance, over the elements that should be finite."""
    if expected.dtype is torch.float32 and math.isfinite(quick := torch.dist(actual, expected).item()):
        return quick
    return torch.where(expected.isfinite(), actual.double() - expected.double(), 0).norm().item()


def _length(tensor: Tensor) -> float:
    return _distance(tensor.new_zeros(()), tensor)


def _precision(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0

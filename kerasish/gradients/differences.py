"""Autograd against central differences, for any function of some tensors.

Moving all of a tensor's elements at once tests all of its gradient in four evaluations. Each difference comes
with a bound on its own error, so that neither a kink nor rounding is taken for a fault.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from kerasish.core.rollback import Rollback

Verdict: TypeAlias = Literal["ok", "wrong", "not finite", "too small to measure", "not smooth", "frozen"]
# Returns a vector. A fixed combination of its elements is what is differentiated.
Function: TypeAlias = Callable[[], Tensor]

TOLERANCE = 1e-4
# Some of torch's float64 kernels hold float32 constants, whose error does not shrink with a small gradient.
SHARE_OF_LARGEST = 1e-7
STEPS = tuple(10.0**-power for power in range(5, 14))
NUDGE = 1e-3


class Difference(NamedTuple):
    """A slope from five points, and how far kinks and curvature, and rounding, may have moved it."""

    slope: float
    roughness: float
    rounding: float
    step: float

    @property
    def uncertainty(self) -> float:
        return self.roughness + self.rounding


@dataclasses.dataclass
class Probe:
    """The derivative along one direction, found in both ways. `size` is what errors are relative to."""

    direction: Tensor
    autograd: float
    difference: Difference
    size: float
    is_wrong: bool = False

    @property
    def gap(self) -> float:
        return abs(self.autograd - self.difference.slope)

    @property
    def is_sharp(self) -> bool:
        return self.difference.uncertainty < 10 * TOLERANCE * self.size

    @property
    def is_rough(self) -> bool:
        return self.difference.roughness > max(30 * self.difference.rounding, TOLERANCE * self.size / 100)


@dataclasses.dataclass
class Comparison:
    """What was found for one tensor: at the element `index`, or without one along a mixture of elements."""

    name: str
    shape: tuple[int, ...]
    verdict: Verdict
    index: tuple[int, ...] | None = None
    autograd: float | None = None
    differences: float | None = None
    by_hand: float | None = None
    error: float | None = None

    @property
    def ok(self) -> bool:
        return self.verdict not in ("wrong", "not finite")


class Prober:
    """Probes the gradient of `function() @ mixture` for one tensor, at the tensor's present value."""

    def __init__(
        self, function: Function, centre: Tensor, mixture: Tensor, tensor: Tensor, gradient: Tensor
    ) -> None:
        self.function, self.centre, self.mixture, self.tensor = function, centre, mixture, tensor
        self.gradient = gradient.flatten()
        self.start = tensor.detach().clone()
        self.slack = SHARE_OF_LARGEST * float(self.gradient.abs().max())

    def _change(self, move: Tensor) -> Tensor:
        with torch.no_grad():
            self.tensor.copy_(self.start + move.view(self.start.shape))
        try:
            return (self.function().detach().double() - self.centre).nan_to_num(1e100, 1e100, -1e100)
        finally:
            with torch.no_grad():
                self.tensor.copy_(self.start)

    def difference(self, direction: Tensor, step: float) -> Difference:
        changes = torch.stack([self._change(direction * (k * step)) for k in (-2, -1, 1, 2)]) * self.mixture
        far_left, left, right, far_right = changes
        slope = (8 * (right - left) - (far_right - far_left)).sum() / 12
        # These vanish for a parabola, and no single kink can make both of them vanish.
        third, fourth = far_right - far_left - 2 * (right - left), far_right + far_left - 4 * (right + left)
        values = torch.where(changes.any(0), self.centre * self.mixture, 0)
        moved = self.gradient * self.start.flatten().nan_to_num(0, 0, 0) * (direction != 0)
        rounding = 8 * torch.finfo(self.centre.dtype).eps * (values.norm() + moved.norm())
        if not changes.any():  # The change may have been lost in rounding.
            rounding += 8 * torch.finfo(self.centre.dtype).eps * (self.centre * self.mixture).norm()
        roughness = 4 * (third.norm() + fourth.norm())
        return Difference(float(slope) / step, float(roughness) / step, float(rounding) / step, step)

    def best_difference(self, direction: Tensor) -> Difference:
        """Shorten the step until it crosses no kink, or until that no longer helps."""
        best = self.difference(direction, STEPS[0])
        for step in STEPS[1:]:
            if best.roughness <= 10 * best.rounding or step < best.step / 300:
                break
            found = self.difference(direction, step)
            if found.slope == found.roughness == 0:
                break
            best = min(best, found, key=lambda difference: difference.uncertainty)
        return best

    def probe(self, direction: Tensor) -> Probe:
        terms, best = self.gradient * direction, self.best_difference(direction)
        autograd = float(terms.sum())
        probe = Probe(direction, autograd, best, max(float(terms.norm()), abs(autograd), abs(best.slope)))
        allowed = TOLERANCE * probe.size + self.slack * float(direction.norm())

        def refutes(difference: Difference) -> bool:
            return abs(autograd - difference.slope) > allowed + difference.uncertainty

        if refutes(best):
            # A real fault looks the same at other steps. Noise does not.
            others = [self.difference(direction, best.step * factor) for factor in (0.37, 3.1, 290)]
            probe.is_wrong = any(map(refutes, others[:2])) and all(
                refutes(other) or abs(other.slope - best.slope) <= other.uncertainty + best.uncertainty
                for other in others
            )
        return probe

    def probes(self, generator: torch.Generator) -> Iterator[Probe]:
        """Yield a random direction, the steepest element, and then whatever those leave in doubt."""
        scale = self.start.flatten().abs().nan_to_num(0, 0, 0).clamp(min=1)
        direction = _signed_noise(scale, generator) * scale
        whole = self.probe(direction)
        yield whole
        yield self.probe(self._only(int(self.gradient.abs().argmax()), scale))
        if not whole.is_sharp:
            yield self.probe(direction.abs() * self.gradient.sign())
            for index in torch.randperm(len(scale), generator=generator)[: 4 * whole.is_rough].tolist():
                yield self.probe(self._only(index, scale))
        # A gap too small to condemn the whole tensor may all come from one element: halve towards it.
        suspect, low, high = whole, 0, len(scale)
        while high - low > 1 and suspect.gap > suspect.difference.uncertainty:
            middle = (low + high) // 2
            halves = [
                (self.probe(self._only(slice(*bounds), direction)), *bounds)
                for bounds in ((low, middle), (middle, high))
            ]
            suspect, low, high = max(halves, key=lambda half: half[0].gap)
            yield suspect

    @staticmethod
    def _only(where: int | slice, direction: Tensor) -> Tensor:
        part = torch.zeros_like(direction)
        part[where] = direction[where]
        return part


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float64).to(like.device)


def _signed_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random numbers between ½ and 1 in size, so that every element counts."""
    noise = _noise(like, generator) - 0.5
    return noise + torch.where(noise < 0, -0.5, 0.5)


@torch.no_grad()
def _nudge(tensors: Sequence[Tensor], generator: torch.Generator) -> None:
    """Move off kinks and ties: towards zero, and up from zero, which keeps to the usual domains."""
    for tensor in tensors:
        share = NUDGE * (0.1 + 0.9 * _noise(tensor, generator))
        tensor.copy_(torch.where(tensor == 0, share, tensor * (1 - share)))


def gradients_of(total: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return dense gradients, with zeros where `total` does not depend on a tensor."""
    if not (total.requires_grad and tensors):
        return [torch.zeros_like(tensor) for tensor in tensors]
    return [gradient.to_dense() for gradient in torch.autograd.grad(total, tensors, materialize_grads=True)]


def compare(
    function: Function,
    tensors: dict[str, Tensor],
    nudges: Sequence[Sequence[Tensor]],
    generator: torch.Generator,
    by_hand: Callable[[], dict[Tensor, Tensor]] = dict,
    nudge_all: bool = False,
) -> list[Comparison]:
    """Compare the gradient for each tensor.

    Where that is in doubt, or always with `nudge_all`, it is done with each list of `nudges` moved in turn.
    """
    found: dict[str, Comparison] = {}
    pending = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    for nudge in ((), *nudges):
        with Rollback() as rollback:
            rollback.keep_tensors(nudge)
            _nudge(nudge, generator)
            values = function()
            if nudge and not values.isfinite().all():
                continue
            centre, mixture = values.detach(), _signed_noise(values, generator)
            mixture = mixture if len(mixture) > 1 else torch.ones_like(mixture)
            gradients = gradients_of(values.double() @ mixture, list(pending.values()))
            derived = by_hand()
            for (name, tensor), gradient in zip(list(pending.items()), gradients, strict=True):
                if not gradient.isfinite().all():
                    index = _index(~gradient.isfinite(), tensor.shape)
                    found[name] = Comparison(name, tuple(tensor.shape), "not finite", index, math.nan)
                    del pending[name]
                elif nudge or not nudge_all:
                    prober = Prober(function, centre, mixture, tensor, gradient)
                    found[name], is_settled = _judge(name, prober, derived.get(tensor), generator)
                    if is_settled:
                        del pending[name]
        if not pending:
            break
    return [found[name] for name in tensors if name in found]


def _judge(
    name: str, prober: Prober, by_hand: Tensor | None, generator: torch.Generator
) -> tuple[Comparison, bool]:
    """Return the comparison, and whether it is beyond the suspicion of resting on a kink."""
    probes: list[Probe] = []
    for probe in prober.probes(generator):
        probes.append(probe)
        if probe.is_wrong and probe.direction.count_nonzero() == 1:
            break
    wrong, sharp = [p for p in probes if p.is_wrong], [p for p in probes if p.is_sharp]
    is_rough = probes[0].is_rough
    verdict: Verdict = (
        "wrong" if wrong else "ok" if sharp else "not smooth" if is_rough else "too small to measure"
    )
    shown = wrong[-1] if wrong else probes[1] if probes[1].is_sharp or not sharp else sharp[0]
    shape, direction = prober.tensor.shape, shown.direction
    index = _index(direction != 0, shape) if direction.count_nonzero() == 1 else None
    length = float(direction.sum() if index is not None else direction.norm()) or 1.0
    slopes = shown.autograd / length, shown.difference.slope / length
    comparison = Comparison(name, tuple(shape), verdict, index, *slopes)
    if verdict in ("ok", "wrong"):
        comparison.error = shown.gap / shown.size
    if by_hand is not None:
        comparison.by_hand = float(by_hand.flatten() @ direction) / length
        noise = probes[0].difference.rounding
        if not torch.allclose(by_hand.flatten(), prober.gradient, TOLERANCE, prober.slack + noise):
            comparison.verdict = "wrong"
    return comparison, comparison.ok and not is_rough


def _index(marks: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(marks.flatten().byte().argmax()), tuple(shape))))

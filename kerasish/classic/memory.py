"""Associative memories: Hopfield's two networks and Kosko's bidirectional memory."""

import collections
import math
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kerasish.callbacks.base import Logs
from kerasish.classic import inputs
from kerasish.classic.network import Network
from kerasish.core import arguments, registry
from kerasish.core.tensors import to_numpy

Coding = list[float]
"""The two values that patterns are written in, the lower first."""
BIPOLAR = [-1.0, 1.0]
MOST_SWEEPS = 1000


def _coding_of(patterns: Tensor, name: str, known: Coding | None) -> Coding:
    low, high = float(patterns.min()), float(patterns.max())
    if low == high and not known:
        low, high = (0.0, 1.0) if low == 0 else (-abs(low), abs(low))
    low, high = known or (low, high)
    if (strays := (patterns != low) & (patterns != high)).any():
        row = int(strays.any(1).nonzero()[0])
        raise ValueError(
            f"Patterns must be written in two values, here {low:g} and {high:g}, but {name} has "
            f"{float(patterns[strays][0]):g} at row {row}. Threshold it, as in `{name} > {name}.mean()`."
        )
    return [low, high]


def _to_bipolar(values: Tensor, coding: Coding | None) -> Tensor:
    """Map the coding to -1 and 1. Its midpoint becomes 0, which is "unknown"."""
    low, high = coding or BIPOLAR
    # A cue in one of the usual codings would be misread if the patterns were in another.
    if ((values == 0) | (values.abs() == 1)).all():
        off, is_all_off = int(values.min()), (low + high) / 2 > 1 and low != 1 and (values == 1).any()
        if off < 0 <= low or is_all_off:
            raise ValueError(
                f"The patterns were stored as {low:g} and {high:g}, but the cue is in {min(off, 0)} and 1."
            )
    states = ((values - low) / (high - low) * 2 - 1).clamp(-1, 1)
    return states.where(states.abs() > 1e-6, 0)


def _from_bipolar(states: Tensor, coding: Coding | None) -> Tensor:
    low, high = coding or BIPOLAR
    return low * (1 - states) / 2 + high * (1 + states) / 2


def _tie(kernel: Tensor) -> float:
    """The size below which a field is rounding. Hebb's whole numbers are exact, and never that small."""
    return min(0.5, 64 * torch.finfo(kernel.dtype).eps * float(kernel.detach().abs().max()))


def _decided(fields: Tensor, states: Tensor, tie: float) -> Tensor:
    """Each unit takes the sign of its field. At a tie it keeps its own, which is + if it was unknown."""
    return (fields.where(fields.abs() > tie, states) >= 0).to(states.dtype) * 2 - 1


def _least_squares_map(keys: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.pinv(keys.double()) @ values.double()


class _Memory(Network):
    """Stores two-valued patterns in one pass. They are kept, as ±1, so that more can be added."""

    growing: tuple[str, ...] = ("patterns",)
    remembered: tuple[str, ...] = ("coding",)
    coding: Coding | None = None

    def __init__(self, storage: str = "hebb", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.storage = arguments.one_of("storage", storage, ("hebb", "pseudo_inverse"))

    def _add_patterns(self, width: int) -> Tensor:
        return self.add_weight((0, width), "zeros", trainable=False, name="patterns")

    def _as_x(self, states: Tensor) -> Tensor:
        return self.unflattened(_from_bipolar(states, self.coding), self.input_shape)

    def _keep(self, kept: Tensor, new: Tensor, coding: Coding | None) -> Tensor:
        self.resize(kept, torch.cat([kept, _to_bipolar(new, coding)]))
        return kept.detach()

    def _stable(self) -> Tensor:
        """Whether each stored pattern is a fixed point."""
        raise NotImplementedError

    def end_epoch(self, x: Tensor, y: Tensor | None, logs: Logs) -> Logs:
        self.converged = True
        stable = self._stable()
        return {"patterns": len(stable), "stable": stable.double().mean()}

    def end_fit(self, x: Tensor, y: Tensor | None) -> None:
        if not (stable := self._stable()).all():
            warnings.warn(
                f"{int((~stable).sum())} of the {len(stable)} stored patterns are not stable, so they will be "
                "recalled with errors. They are too many or too much alike"
                + (": `storage='pseudo_inverse'` holds more." if self.storage == "hebb" else "."),
                stacklevel=6,
            )

    def _warn_unsettled(self, rows: int, why: str) -> None:
        warnings.warn(f"{type(self).__name__} did not settle for {rows} cue(s). {why}", stacklevel=2)


class _AutoAssociator(_Memory):
    """Units that are all connected, symmetrically."""

    @classmethod
    def from_weights(cls, kernel: npt.ArrayLike, bias: npt.ArrayLike = 0.0, **settings: Any) -> Self:
        """Make a network of ±1 units with weights of your own, such as those of an optimisation problem."""
        kernel, network = np.array(inputs.numbers("kernel", kernel)), cls(**settings)
        if kernel.ndim != 2 or kernel.shape != kernel.T.shape or not np.allclose(kernel, kernel.T):
            raise ValueError(
                f"`kernel` must be a symmetric matrix, but this one of shape {kernel.shape} is not."
            )
        if isinstance(network, Hopfield) and kernel.diagonal().any():
            raise ValueError("`kernel` must have a zero diagonal, or the energy could rise.")
        network.build_for(kernel.shape[:1])
        network.kernel.assign(kernel)
        network.bias.assign(np.broadcast_to(inputs.numbers("bias", bias), len(kernel)))
        return network

    def build(self) -> None:
        if self.features < 2:
            raise ValueError("A pattern needs at least two values. Pass a single pattern as `x[None]`.")
        self.kernel = self.add_weight((self.features,) * 2, "zeros", name="kernel")
        self.bias = self.add_weight((self.features,), "zeros", name="bias")
        self.patterns = self._add_patterns(self.features)

    def begin_fit(self, x: Tensor, y: Tensor | None, epochs: int | None) -> None:
        if not len(self.patterns) and (self.kernel.any() or self.bias.any()):
            raise ValueError(
                "Storing patterns would overwrite the weights that were given. Use a new network."
            )
        self.coding = _coding_of(x, "x", self.coding)

    def learn(self, x: Tensor, y: Tensor | None) -> Logs:
        patterns = self._keep(self.patterns, x, self.coding)
        kernel = self._hebbian(patterns) if self.storage == "hebb" else _least_squares_map(patterns, patterns)
        self.kernel.copy_(((kernel + kernel.T) / 2).fill_diagonal_(0))
        return {}

    def _hebbian(self, patterns: Tensor) -> Tensor:
        return patterns.T @ patterns

    def _stable(self) -> Tensor:
        fields = self.patterns @ self.kernel + self.bias
        return (_decided(fields, self.patterns, _tie(self.kernel)) == self.patterns).all(1)

    def _relax(self, states: Tensor) -> Iterator[Tensor]:
        """Yield the states at the start and after each step, until they are stable. They change in place."""
        raise NotImplementedError

    def _energy(self, states: Tensor) -> Tensor:
        return -((states @ self.kernel.double() / 2 + self.bias.double()) * states).sum(1)

    @torch.no_grad()
    def call(self, x: Tensor) -> Tensor:
        *_, states = self._relax(_to_bipolar(x, self.coding))
        return self._as_x(states)

    @torch.no_grad()
    def trajectory(self, x: Any) -> np.ndarray:
        """Return the cues, and then their states after each step of recall, along a new first axis."""
        steps = self._relax(_to_bipolar(self.read(x), self.coding))
        return to_numpy(torch.stack([self._as_x(states) for states in steps]))

    def energy(self, x: Any) -> np.ndarray:
        """Return the energy of each state, which recall never raises."""
        return to_numpy(self._energy(_to_bipolar(self.read(x), self.coding).double()))


@registry.register("classic")
class Hopfield(_AutoAssociator):
    """Recalls a stored pattern from a noisy or partial cue.

    Patterns are written in any two values, and answers come in the same two. A cue may have values between
    them; the midpoint means "unknown". With the patterns X as ±1, `storage` "hebb" sets W = XᵀX and holds
    about 0.138 N random patterns in N units. "pseudo_inverse" sets W = X⁺X, which keeps any fewer than N
    stable, however alike. The diagonal is zero. A step of recall is a sweep in which each unit in turn takes
    the sign of its input, which never raises the energy -s W s / 2 - b s.

    >>> memory = Hopfield()
    >>> _ = memory.fit([[1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 1, 0]], verbose=0)
    >>> memory.predict([[0.5, 1, 1, 0.5, 0, 0]]).tolist()
    [[1.0, 1.0, 1.0, 0.0, 0.0, 0.0]]
    """

    def _relax(self, states: Tensor) -> Iterator[Tensor]:
        yield states
        kernel, tie = self.kernel.detach(), _tie(self.kernel)
        for _ in range(MOST_SWEEPS):
            fields = torch.addmm(self.bias, states, kernel)
            active = (_decided(fields, states, tie) != states).any(1).nonzero()[:, 0]
            if not len(active):
                return
            states[active] = _sweep(states[active], fields[active], kernel, tie)
            yield states
        self._warn_unsettled(len(active), "Its kernel must be symmetric, with a zero diagonal.")


def _sweep(states: Tensor, fields: Tensor, kernel: Tensor, tie: float) -> Tensor:
    """Update each unit in turn. Every row jumps to its next unit that would change."""
    units = torch.arange(len(kernel), device=states.device)
    rows, last = torch.arange(len(states), device=states.device), units.new_full((len(states), 1), -1)
    result = states.clone()
    while len(rows):
        changes = (_decided(fields, states, tie) - states) * (units > last)
        goes_on, last = (changes != 0).max(1, keepdim=True)
        change = changes.gather(1, last)
        states.scatter_(1, last, (states.gather(1, last) + change).round())
        fields.addcmul_(change, kernel[last[:, 0]])
        if not goes_on.all():
            result[rows] = states
            rows, states, fields, last = (part[goes_on[:, 0]] for part in (rows, states, fields, last))
    return result


@registry.register("classic")
class ContinuousHopfield(_AutoAssociator):
    """Hopfield's network of graded units: dn/dt = -n + a W + b, with the outputs a = f(gain n).

    f is "tanh", or "arctan" for (2/π) atan(πu/2). Patterns are stored as in `Hopfield`, with Hebb's weights
    divided by N - 1. Answers lie between the patterns' two values, and nearer to them at a higher `gain`.
    Euler's steps are `time_step` long, or shorter where the energy -a W a / 2 - b a + Σ ∫ f⁻¹ / gain could
    otherwise rise. Recall ends when every |dn/dt| is within `tolerance`, or with a warning at `max_steps`.
    """

    def __init__(
        self,
        gain: float = 10.0,
        storage: str = "hebb",
        activation: str = "tanh",
        time_step: float = 0.1,
        tolerance: float = 1e-5,
        max_steps: int = 10_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(storage, **kwargs)
        self.gain = arguments.number("gain", gain, 0, bounds="()")
        self.activation = arguments.one_of("activation", activation, ("tanh", "arctan"))
        self.time_step = arguments.number("time_step", time_step, 0, 1, "(]")
        self.tolerance = arguments.number("tolerance", tolerance, 0, bounds="()")
        self.max_steps = arguments.integer("max_steps", max_steps)

    def _hebbian(self, patterns: Tensor) -> Tensor:
        return patterns.T @ patterns / (self.features - 1)

    def _output(self, u: Tensor) -> Tensor:
        return u.tanh() if self.activation == "tanh" else (u * (math.pi / 2)).atan() * (2 / math.pi)

    def _inverse(self, a: Tensor) -> Tensor:
        return a.atanh() if self.activation == "tanh" else (a * (math.pi / 2)).tan() * (2 / math.pi)

    def _energy(self, states: Tensor) -> Tensor:
        if self.activation == "tanh":
            integrals = ((1 + states).xlogy(1 + states) + (1 - states).xlogy(1 - states)) / 2
        else:
            integrals = -((2 / math.pi) ** 2) * (states * (math.pi / 2)).cos().log()
        return super()._energy(states) + integrals.sum(1) / self.gain

    def _relax(self, states: Tensor) -> Iterator[Tensor]:
        # In float32, short steps would round to nothing before the tolerance is met.
        kernel, bias = self.kernel.double(), self.bias.double()
        outputs = states.double().clamp(-0.999, 0.999)  # ±1 lies at infinity.
        net = self._inverse(outputs) / self.gain
        inhibition = max(0.0, -float(torch.linalg.eigvalsh(kernel)[0]))
        step = min(self.time_step, 1 / (1 + self.gain * inhibition))
        active = torch.arange(len(net), device=net.device)
        for _ in range(self.max_steps + 1):
            states[active] = outputs.to(states.dtype)
            yield states
            slopes = torch.addmm(bias, outputs, kernel) - net
            moves = slopes.abs().amax(1) > self.tolerance
            active, net = active[moves], net.add(slopes, alpha=step)[moves]
            if not len(active):
                return
            outputs = self._output(net * self.gain)
        self._warn_unsettled(len(active), "Raise `max_steps` or `tolerance`.")


@registry.register("classic")
class BAM(_Memory):
    """Kosko's bidirectional memory of pairs: `predict` recalls y from x, and `predict_backward` x from y.

    Each side has its own two values, as in `Hopfield`. The sides update each other in turn until neither
    changes. With the patterns as ±1, "hebb" stores W = XᵀY for both directions, and the energy -x W y never
    rises. "pseudo_inverse" stores X⁺Y and Y⁺X: it is exact for independent patterns, but has no energy.
    """

    targets = "required"
    growing = ("patterns", "partners")
    remembered = ("coding", "partner_coding")
    partner_coding: Coding | None = None

    def build(self) -> None:
        self.kernel = self.add_weight((self.features, self.outputs), "zeros", name="kernel")
        if self.storage != "hebb":
            self.backward_kernel = self.add_weight(self.kernel.shape[::-1], "zeros", name="backward_kernel")
        self.patterns, self.partners = self._add_patterns(self.features), self._add_patterns(self.outputs)

    def _kernels(self) -> tuple[Tensor, Tensor]:
        return self.kernel, self.kernel.T if self.storage == "hebb" else self.backward_kernel

    def begin_fit(self, x: Tensor, y: Tensor, epochs: int | None) -> None:
        self.coding = _coding_of(x, "x", self.coding)
        self.partner_coding = _coding_of(y, "y", self.partner_coding)

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        x, y = self._keep(self.patterns, x, self.coding), self._keep(self.partners, y, self.partner_coding)
        if self.storage == "hebb":
            self.kernel.copy_(x.T @ y)
        else:
            self.kernel.copy_(_least_squares_map(x, y))
            self.backward_kernel.copy_(_least_squares_map(y, x))
        return {}

    def _stable(self) -> Tensor:
        x, y, (forth, back) = self.patterns, self.partners, self._kernels()
        keeps_y, keeps_x = _decided(x @ forth, y, _tie(forth)) == y, _decided(y @ back, x, _tie(back)) == x
        return keeps_y.all(1) & keeps_x.all(1)

    def _resonate(self, cues: Tensor, forth: Tensor, back: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield both sides after each update of the far one."""
        answers, ties = cues.new_zeros(len(cues), forth.shape[1]), (_tie(forth), _tie(back))
        for _ in range(MOST_SWEEPS):
            answers = _decided(cues @ forth, answers, ties[0])
            yield cues, answers
            before, cues = cues, _decided(answers @ back, cues, ties[1])
            if torch.equal(before, cues):
                return
        self._warn_unsettled(int((before != cues).any(1).sum()), "Store fewer pairs, or use Hebb's storage.")

    def _recall(self, cues: Tensor, forth: Tensor, back: Tensor) -> Tensor:
        return collections.deque(self._resonate(cues, forth, back), maxlen=1)[0][1]

    def _as_y(self, states: Tensor) -> Tensor:
        return self.unflattened(_from_bipolar(states, self.partner_coding), self.target_shape)

    def call(self, x: Tensor) -> Tensor:
        return self._as_y(self._recall(_to_bipolar(x, self.coding), *self._kernels()))

    def predict_backward(self, y: Any) -> np.ndarray:
        """Return the x that belongs to each y."""
        self.require_built()
        names = (self.kerasish_run.columns or {}).get("y")
        columns = {"x": names} if names else None
        data = inputs.read_all(y, None, self.torch_dtype, columns, "data", labelled=False)
        cues = _to_bipolar(self.shaped(data.x.to(self.device), "y", self.target_shape), self.partner_coding)
        return to_numpy(self._as_x(self._recall(cues, *self._kernels()[::-1])))

    def trajectory(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return x and y after each round of recall, along a new first axis."""
        rounds = list(self._resonate(_to_bipolar(self.read(x), self.coding), *self._kernels()))
        xs, ys = [self._as_x(x) for x, _ in rounds], [self._as_y(y) for _, y in rounds]
        return to_numpy(torch.stack(xs)), to_numpy(torch.stack(ys))

    def energy(self, x: Any, y: Any) -> np.ndarray:
        """Return -x W y for each pair, which recall never raises."""
        if self.storage != "hebb":
            raise ValueError("Pseudo-inverse storage has a matrix for each direction, and so no energy.")
        self.require_built()
        x, y = self._read_pair(x, y, "data", trains=False)
        fields = _to_bipolar(x, self.coding).double() @ self.kernel.double()
        return to_numpy(-(fields * _to_bipolar(y, self.partner_coding)).sum(1))

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        return {"accuracy": (self.call(x).reshape(y.shape) == y).all(1).double().mean()}

"""The echo state network."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish import random
from kerasish.callbacks import History
from kerasish.callbacks.base import Logs
from kerasish.classic.readout import ReadoutNetwork
from kerasish.core import arguments, threads
from kerasish.core.registry import register
from kerasish.core.tensors import Shape, to_numpy

_STATES_AT_A_TIME = 512  # More would leave the cache.
# Up to this many units, or above this share of connections, dense kernels are the faster ones.
_DENSE_UNITS, _DENSE_SHARE = 128, 0.2


def _for_products(matrix: Tensor) -> Tensor:
    """Return a matrix in the form that multiplies vectors fastest."""
    if len(matrix) <= _DENSE_UNITS or matrix.count_nonzero() > _DENSE_SHARE * matrix.numel():
        return matrix.contiguous()
    with threads.ignoring_warnings("Sparse "):
        sparse = matrix.contiguous().to_sparse_csr()
        # torch would otherwise convert the indices to int32 at every product.
        indices = sparse.crow_indices().int(), sparse.col_indices().int()
        return torch.sparse_csr_tensor(*indices, sparse.values(), matrix.shape, check_invariants=False)


def spectral_radius(matrix: Tensor) -> float:
    """Return the largest size of an eigenvalue.

    A large matrix's outermost eigenvectors lie in the span of some snapshots of a power iteration.
    """
    if len(matrix) > 400:
        operator, vector, snapshots = _for_products(matrix), torch.ones_like(matrix[0]), []
        scale = 1 / (float(matrix.norm()) / len(matrix) ** 0.5 or 1)
        for _ in range(48):
            for _ in range(24):
                vector = torch.addmv(vector, operator, vector, beta=0, alpha=scale)
            snapshots.append(vector := vector / vector.norm().clamp(min=1e-300))
        basis = torch.linalg.qr(torch.stack(snapshots, 1)).Q
        images = matrix @ basis
        values, vectors = torch.linalg.eig(basis.T @ images)
        value, vector = values[top := values.abs().argmax()], vectors[:, top]
        if (images.to(vector) @ vector - value * (basis.to(vector) @ vector)).norm() < 1e-7 * value.abs():
            return float(value.abs())
    return float(torch.linalg.eigvals(matrix).abs().max())


@register("classic")
class EchoStateNetwork(ReadoutNetwork):
    """A fixed random recurrent reservoir with a ridge-regression readout. Float64 by default.

    state = (1 - leak_rate) * state + leak_rate * tanh(x @ kernel + state @ recurrent_kernel + bias)

    x and y are one series, (steps,) or (steps, features), or several, (series, steps, features). Every series
    starts from a state of zeros, so the first steps of `predict` are poor. `fit` solves for the readout afresh.
    `partial_fit` adds to it, and takes a single series as the continuation of the last one.

    Args:
        units: The size of the reservoir.
        spectral_radius: That of `recurrent_kernel`. Memory lengthens as it nears or passes 1.
        leak_rate: Lower it for series that change slowly.
        input_scaling: `kernel` is drawn evenly within plus and minus this.
        bias_scaling: The same for `bias`.
        connectivity: The share of `recurrent_kernel` that is not zero.
        ridge: The penalty on the readout's squared weights.
        washout: How many steps at the start of a series are neither learnt nor evaluated.
        use_bias: Whether the readout has a constant term.
    """

    flattens = False
    predict_rows = None
    remembered = (*ReadoutNetwork.remembered, "steps_seen")
    steps_seen = 0

    def __init__(
        self,
        units: int = 300,
        spectral_radius: float = 0.9,
        leak_rate: float = 1.0,
        input_scaling: float = 1.0,
        bias_scaling: float = 0.5,
        connectivity: float = 0.1,
        ridge: float = 1e-7,
        washout: int = 50,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(ridge, use_bias, **kwargs)
        self.units = arguments.integer("units", units)
        self.spectral_radius = arguments.number("spectral_radius", spectral_radius, 0)
        self.leak_rate = arguments.number("leak_rate", leak_rate, 0, 1, "(]")
        self.input_scaling = arguments.number("input_scaling", input_scaling, 0, bounds="()")
        self.bias_scaling = arguments.number("bias_scaling", bias_scaling, 0)
        self.connectivity = arguments.number("connectivity", connectivity, 0, 1, "(]")
        self.washout = arguments.integer("washout", washout, 0)

    def row_shape(self, data: Tensor) -> Shape:
        return tuple(data.shape[1:][-1:])

    def check(self, x: Tensor, y: Tensor | None) -> None:
        if x.ndim > 3 or 0 in x.shape:
            raise ValueError(
                "x must have shape (steps,), (steps, features) or (series, steps, features), "
                f"but has shape {tuple(x.shape)}."
            )
        if y is not None and (y.ndim > 3 or _by_step(y).shape[:2] != _by_step(x).shape[:2]):
            raise ValueError(
                f"y needs a target for each step of x, and a last axis if x holds several series, but x has "
                f"shape {tuple(x.shape)} and y has shape {tuple(y.shape)}."
            )

    def build(self) -> None:
        self.kernel = self.add_weight((self.features, self.units), "zeros", name="kernel")
        self.recurrent_kernel = self.add_weight(
            (self.units, self.units), "zeros", name="recurrent_kernel", memory_order=(1, 0)
        )
        self.bias = self.add_weight((self.units,), "zeros", name="bias")
        self.add_readout(self.units)
        self.state = self.add_weight((1, self.units), "zeros", trainable=False, name="state")

    def start(self, x: Tensor, y: Tensor) -> None:
        self.kernel.uniform_(-self.input_scaling, self.input_scaling, generator=self.generator)
        self.bias.uniform_(-self.bias_scaling, self.bias_scaling, generator=self.generator)
        size, stream, device = (self.units, self.units), self.seed_generator, self.device
        connected = random.uniform(size, dtype="float32", seed=stream, device=device) < self.connectivity
        values = random.normal(int(connected.sum()), dtype="float64", seed=stream, device=device)
        matrix = values.new_zeros(size).masked_scatter_(connected, values)
        if (radius := spectral_radius(matrix)) < 1e-6:
            raise ValueError(
                f"A reservoir of {self.units} units with connectivity {self.connectivity} came out without "
                "loops, so it has no spectral radius to scale. Raise `units` or `connectivity`."
            )
        self.recurrent_kernel.copy_(matrix.mul_(self.spectral_radius / radius).T)

    def begin_fit(self, x: Tensor, y: Tensor, epochs: int | None) -> None:
        self._starts_afresh = epochs is not None
        if self._starts_afresh or x.ndim == 3:
            self._require_steps_after_washout(x)

    def _require_steps_after_washout(self, x: Tensor) -> None:
        if len(_by_step(x)) <= self.washout:
            raise ValueError(
                f"The first {self.washout} steps of a series are washed out, but x has only {len(_by_step(x))}. "
                "Lower `washout`. Time is the first axis, or the second of three."
            )

    def fit(self, x: Any, y: Any = None, *, shuffle: bool | None = None, **options: Any) -> History:
        """Solve for the readout, in one epoch. The other arguments are those of `Network.fit`."""
        if shuffle:
            raise ValueError(
                "An EchoStateNetwork reads its rows as steps in time, so it cannot `shuffle` them."
            )
        return super().fit(x, y, **options)

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        if self._starts_afresh:
            self.forget_rows()
        if self._starts_afresh or x.ndim == 3:
            self.steps_seen = 0
            self.state.zero_()
        targets, done = _by_step(y), 0
        for states in self._run_from(self.state, _by_step(x)):
            skipped = max(self.washout - self.steps_seen - done, 0)
            if skipped < len(states):
                kept = targets[done + skipped : done + len(states)]
                self.add_rows(states[skipped:].flatten(0, 1), kept.flatten(0, 1))
            done += len(states)
        self.state.copy_(states[-1, -1:])
        self.steps_seen, self.converged = self.steps_seen + done, True
        return {"loss": self.solve()} if self.rows_seen else {}

    def _run_from(self, state: Tensor, inputs: Tensor) -> Iterator[Tensor]:
        """Yield the states (steps, series, units) for inputs (steps, series, features), a stretch at a time."""
        matrix, series = self.recurrent_kernel.detach().T, inputs.shape[1]
        operator, state = _for_products(matrix), state.detach().expand(series, -1)
        for stretch in inputs.detach().split(max(_STATES_AT_A_TIME // series, 1)):
            # Each step's input is overwritten by its state.
            states = (stretch @ self.kernel.detach()).add_(self.bias.detach())
            with torch.inference_mode():
                state = state.reshape(-1) if series == 1 else state
                for row in (states[:, 0] if series == 1 else states).unbind():
                    (row.addmv_(operator, state) if series == 1 else row.addmm_(state, matrix.T)).tanh_()
                    state = row if self.leak_rate == 1 else row.lerp_(state, 1 - self.leak_rate)
            yield states

    def _stretches(self, x: Tensor) -> Iterator[Tensor]:
        return self._run_from(torch.zeros_like(self.state), _by_step(x))

    def call(self, x: Tensor) -> Tensor:
        return _like(x, torch.cat([self.read_out(states) for states in self._stretches(x)]))

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        self._require_steps_after_washout(x)
        return {"loss": _by_step(self.call(x).reshape(y.shape) - y)[self.washout :].square().mean()}

    def states(self, x: Any) -> np.ndarray:
        """Return the reservoir's state after each step of x."""
        x = self.read(x)
        return to_numpy(_like(x, torch.cat(list(self._stretches(x)))))

    @torch.no_grad()
    def forecast(self, steps: int, x: Any = None) -> np.ndarray:
        """Run freely for `steps` steps, with each output as the next input: y must have been x one step later.

        The forecast follows the series `x`, or without one the series that was learnt last.
        """
        self.require_built()
        if self.outputs != self.features:
            raise ValueError(
                f"To feed outputs back, y needs the {self.features} features of x, but it had {self.outputs}."
            )
        state: Tensor = self.state
        if x is not None:
            for states in self._stretches(x := self.read(x)):
                state = states[-1]
        operator, outputs = _for_products(self.recurrent_kernel.T), []
        for _ in range(arguments.integer("steps", steps)):
            outputs.append(self.read_out(state))
            drive = torch.addmm(self.bias, outputs[-1].view(len(state), -1), self.kernel)
            state = state.lerp((drive + (operator @ state.T).T).tanh(), self.leak_rate)
        return to_numpy(_like(self.state if x is None else x, torch.stack(outputs)))


def _by_step(data: Tensor) -> Tensor:
    """Return one series or several as (steps, series, features)."""
    return data.transpose(0, 1) if data.ndim == 3 else data.reshape(len(data), 1, -1)


def _like(x: Tensor, by_step: Tensor) -> Tensor:
    return by_step.transpose(0, 1) if x.ndim == 3 else by_step[:, 0]

"""Kohonen's self-organising map."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerasish.callbacks.base import Logs
from kerasish.classic.network import LearningRate, Network
from kerasish.core import arguments, registry
from kerasish.core.tensors import to_numpy

_BLOCK = 48
_ROWS_AT_A_TIME = 1024
# A share below this changes no weight, and would make subnormal numbers, which are very slow.
_NEGLIGIBLE = 1e-24


@registry.register("classic")
class SOM(Network):
    """A grid of units whose weights spread over the data, so that neighbours stand for similar rows.

    The winner of a row is the unit nearest to it. A unit at grid distance d from the winner has the share
    h = exp(-d² / (2 sigma²)) in it. In `mode` "online" each row moves every unit by rate h (x - w). In
    "batch" each epoch moves every unit by `rate` towards the h-weighted mean of the rows.

    The units start as rows of the data. With `decay`, the rate and sigma are divided by 1 + 2t / T after t
    updates. Each `fit` starts at t = 0, with T its number of updates, and `partial_fit` goes on from there.
    `decay_steps` fixes T instead, and t then never restarts.

    `kernel` has shape (rows, columns, features), and `predict` gives each row's winner as (row, column).
    """

    remembered = ("updates", "horizon")
    updates = horizon = 0
    learning_rate = LearningRate(highest=1)
    predict_rows = _ROWS_AT_A_TIME

    def __init__(
        self,
        shape: tuple[int, int],
        sigma: float = 1.0,
        learning_rate: float = 0.5,
        mode: str = "online",
        decay: bool = True,
        decay_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if np.ndim(shape) == 0:  # In `SOM(10, 10)`, the second number would become sigma.
            raise ValueError(f"`shape` must be (rows, columns), as in `SOM((10, 10))`, but got {shape!r}.")
        self.shape = arguments.integers("shape", shape, 2)
        self.sigma = arguments.number("sigma", sigma, 0, bounds="()")
        self.learning_rate = learning_rate
        self.mode = arguments.one_of("mode", mode, ("online", "batch"))
        self.decay = bool(decay)
        self.decay_steps = None if decay_steps is None else arguments.integer("decay_steps", decay_steps)
        if decay_steps is not None and not decay:
            raise ValueError("`decay_steps` needs `decay=True`.")
        self.shuffles = mode == "online"
        self.step_rows = 32 * _BLOCK if mode == "online" else None

    def build(self) -> None:
        self.kernel = self.add_weight((*self.shape, self.features), "zeros", name="kernel")

    @property
    def _units(self) -> Tensor:
        return self.kernel.detach().flatten(0, 1)

    def start(self, x: Tensor, y: None) -> None:
        count = len(self._units)
        # No row is taken twice while another is left: equal units would tie.
        order = torch.randperm(max(len(x), count), generator=self.generator, device=self.device)
        self._units.copy_(x[order[:count] % len(x)])

    def begin_fit(self, x: Tensor, y: None, epochs: int | None) -> None:
        if self.decay_steps is not None:
            self.horizon = self.decay_steps
        elif epochs is not None or not self.horizon:
            planned = 1 if epochs is None else epochs
            self.updates, self.horizon = 0, planned * (len(x) if self.mode == "online" else 1)

    def _schedule(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rate and sigma of the next updates."""
        times, self.updates = np.arange(self.updates, self.updates + count), self.updates + count
        divisors = 1 + self.decay * times / (self.horizon / 2)
        return self.learning_rate / divisors, self.sigma / divisors

    def learn(self, x: Tensor, y: None) -> Logs:
        return {"quantization_error": self._online(x) if self.mode == "online" else self._batch(x)}

    def _online(self, x: Tensor) -> float:
        # Distances come from products, which lose digits far from the origin.
        centre = self._units.mean(0)
        units, total = self._units - centre, 0.0
        for rows in (x - centre).split(_BLOCK):
            lengths = torch.linalg.vector_norm(units, dim=1).square()
            products = (to_numpy(part).astype(float) for part in (rows @ units.T, rows @ rows.T, lengths))
            with np.errstate(all="ignore"):
                mixture, distances = _online_block(self.shape, *self._schedule(len(rows)), *products)
            shares = torch.from_numpy(mixture).to(units)
            units.mul_(shares[0, :, None]).addmm_(shares[1:].T, rows)
            total += distances
        torch.add(units, centre, out=self._units)
        return total / len(x)

    def _batch(self, x: Tensor) -> float:
        (rate,), (sigma,) = self._schedule(1)
        units, total = self._units, 0.0
        sums = units.new_zeros(len(units), self.features + 1, dtype=torch.float64)
        # Of units that start from the same row, the first wins. Their distances may differ by rounding.
        firsts: dict[bytes, int] = {}
        twins = [firsts.setdefault(unit.tobytes(), number) for number, unit in enumerate(to_numpy(units))]
        first_twin = torch.tensor(twins, device=units.device)
        for rows in x.split(_ROWS_AT_A_TIME):
            winners = first_twin[self._nearest(rows)[:, 0]]
            sums[:, :-1] += torch.zeros_like(units).index_add_(0, winners, rows)
            sums[:, -1] += winners.bincount(minlength=len(units))
            total += float(self._misses(rows, winners).sum())
        down, across = (torch.from_numpy(_bell(size, sigma)).to(sums) for size in self.shape)
        pooled = (across @ (down @ sums.view(self.shape[0], -1)).view(*self.shape, -1)).flatten(0, 1)
        reached = pooled[:, -1:] > torch.finfo(pooled.dtype).tiny
        units.lerp_((pooled[:, :-1] / pooled[:, -1:]).to(units).where(reached, units), float(rate))
        return total / len(x)

    def divergence_advice(self, x: Tensor) -> str:
        return f"Squared distances overflow {self.dtype}: scale the data."

    def _nearest(self, x: Tensor, count: int = 1) -> Tensor:
        """Return the numbers of the units that are nearest to each row."""
        centre = self._units.mean(0)
        units, found = self._units - centre, []
        lengths = torch.linalg.vector_norm(units, dim=1).square()
        for rows in x.split(_ROWS_AT_A_TIME):
            gaps = torch.addmm(lengths, rows - centre, units.T, alpha=-2)
            found.append(gaps.min(1, keepdim=True)[1] if count == 1 else gaps.topk(count, largest=False)[1])
        return torch.cat(found)

    def _misses(self, x: Tensor, winners: Tensor) -> Tensor:
        return torch.linalg.vector_norm(self._units.index_select(0, winners).sub_(x), dim=1).double()

    def _places(self, units: Tensor) -> Tensor:
        return torch.stack([units // self.shape[1], units % self.shape[1]], -1)

    def call(self, x: Tensor) -> Tensor:
        return self._places(self._nearest(x)[:, 0])

    def measure(self, x: Tensor, y: None) -> Logs:
        nearest = self._nearest(x, min(2, len(self._units)))
        places = self._places(nearest)
        return {
            "quantization_error": self._misses(x, nearest[:, 0]).mean(),
            "topographic_error": ((places[:, 0] - places[:, -1]).abs() > 1).any(1).double().mean(),
        }

    def quantization_error(self, x: Any) -> float:
        """Return the mean distance from a row to its winner."""
        return self.evaluate(x)["quantization_error"]

    def topographic_error(self, x: Any) -> float:
        """Return the share of rows whose two nearest units do not touch, even at a corner."""
        return self.evaluate(x)["topographic_error"]

    def quantize(self, x: Any) -> np.ndarray:
        """Return the weights of each row's winner, in the shape of the row."""
        return to_numpy(self.unflattened(self._units[self._nearest(self.read(x))[:, 0]], self.input_shape))

    def hits(self, x: Any) -> np.ndarray:
        """Return how many rows each unit wins, on the grid."""
        winners = self._nearest(self.read(x))[:, 0]
        return to_numpy(winners.bincount(minlength=len(self._units)).view(self.shape))

    def u_matrix(self) -> np.ndarray:
        """Return each unit's mean distance to the up to eight around it. Ridges divide clusters."""
        self.require_built()
        (rows, columns), kernel = self.shape, self.kernel.detach()
        around = torch.nn.functional.pad(kernel, (0, 0, 1, 1, 1, 1), value=torch.nan)
        shifts = [(down, across) for down in range(3) for across in range(3) if (down, across) != (1, 1)]
        gaps = [(around[i : i + rows, j : j + columns] - kernel).norm(dim=-1) for i, j in shifts]
        return to_numpy(torch.stack(gaps).nanmean(0).nan_to_num())


def _bell(size: int, sigma: float) -> np.ndarray:
    places = np.arange(size)
    return np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)


def _online_block(
    shape: tuple[int, ...], rates: np.ndarray, sigmas: np.ndarray, *products: np.ndarray
) -> tuple[np.ndarray, float]:
    """Apply the online rule to a block of rows, knowing only their products with the units and one another.

    Every unit stays a mixture of its old self (row 0 of the first result) and the block's rows (the others),
    so the weights need to change only once a block. The second result sums the distances to the winners.
    """
    with_units, with_rows, lengths = products
    height, width = shape
    reach = max(shape) - 1
    bells = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigmas[:, None]) ** 2)
    bells[bells < _NEGLIGIBLE] = 0
    scaled_bells = (bells * rates[:, None])[:, :, None]
    with_units *= -2
    minus_twice, own_lengths = with_rows * -2, with_rows.diagonal().tolist()
    mixture, total = np.empty((len(rates) + 1, len(lengths))), 0.0
    mixture[0], grids = 1, mixture.reshape(-1, height, width)
    for row, own_length in enumerate(own_lengths):
        # |w|² - 2 x·w, which is the squared distance less |x|².
        gaps = minus_twice[row, :row].dot(mixture[1 : row + 1])
        gaps += with_units[row] * mixture[0]
        gaps += lengths
        winner = int(gaps.argmin())
        total += max(gaps[winner] + own_length, 0.0) ** 0.5
        top, left = reach - winner // width, reach - winner % width
        np.multiply(scaled_bells[row, top : top + height], bells[row, left : left + width], grids[row + 1])
        moved = mixture[row + 1]
        kept = 1 - moved
        mixture[: row + 1] *= kept
        # |(1 - h) w + h x|² = (1 - h) (|w|² - h gaps) + h² |x|²
        lengths = kept * (lengths - moved * gaps) + own_length * moved * moved
    mixture[mixture < _NEGLIGIBLE] = 0
    return mixture, total

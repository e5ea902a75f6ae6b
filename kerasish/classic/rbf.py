"""The radial basis function network."""

from typing import Any

import torch
from torch import Tensor

from kerasish import layers
from kerasish.callbacks.base import Logs
from kerasish.classic.readout import ReadoutNetwork, solve_ridge
from kerasish.core import arguments
from kerasish.core.registry import register
from kerasish.layers.radial import squared_distances
from kerasish.models import Sequential

_ROWS = 4096
_MOST_ITERATIONS = 50
_NEGLIGIBLE_MISS = 1e-8  # A mean squared error, as a share of the targets' variance.
# Interpolation solves a dense system with a row for each row of the data.
MOST_POINTS = 20_000


def k_means(x: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Return `count` centers: a k-means++ start, then Lloyd's iterations until no row changes its center."""
    x, middle = x - x.mean(0), x.mean(0)
    norms, gaps, picks = x.square().sum(1), torch.ones_like(x[:, 0]), list[Tensor]()
    for _ in range(count):
        chances = gaps.clamp(min=torch.finfo(x.dtype).tiny)
        picks.append(pick := torch.multinomial(chances, 1, generator=generator)[0])
        distances = torch.addmv(norms + norms[pick], x, x[pick], alpha=-2)
        gaps = distances if len(picks) == 1 else gaps.minimum(distances)
    centers, owners = x[torch.stack(picks)], None
    for _ in range(_MOST_ITERATIONS):
        lengths, before = centers.square().sum(1), owners
        owners = torch.cat(
            [torch.addmm(lengths, rows, centers.T, alpha=-2).argmin(1) for rows in x.split(_ROWS)]
        )
        if before is not None and torch.equal(owners, before):
            break
        sizes = torch.bincount(owners, minlength=count)[:, None]
        centers = (torch.zeros_like(centers).index_add_(0, owners, x) / sizes).where(sizes > 0, centers)
    return centers + middle


@register("classic")
class RBFNetwork(ReadoutNetwork):
    """A weighted sum of Gaussians exp(-|x - center|² / (2 * width²)), fitted in one pass. Float64 by default.

    `fit` places the centers and solves for the readout afresh. `partial_fit` keeps the centers and adds rows.
    For classes, give one-hot targets and take the `argmax`.

    Args:
        units: How many centers k-means places. None puts one on each row and interpolates, as SciPy's
            `RBFInterpolator` does with `smoothing=ridge`.
        width: By default twice the mean distance from a center to its nearest neighbour. Interpolation tries a
            larger one first, which suits unevenly spread rows, and keeps it if it meets y. `sigma` holds it.
        ridge: The penalty on the readout's squared weights.
        use_bias: Whether the readout has a constant term.

    >>> network = RBFNetwork()
    >>> _ = network.fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], verbose=0)
    >>> network.predict([[0, 1]]).round(3).tolist()
    [1.0]
    """

    def __init__(
        self,
        units: int | None = None,
        width: float | None = None,
        ridge: float = 1e-8,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(ridge, use_bias, **kwargs)
        self.units = None if units is None else arguments.integer("units", units)
        self.width = None if width is None else arguments.number("width", width, 0, bounds="()")
        self.incremental = units is not None
        self.growing = () if self.incremental else ("centers", "readout")

    def build(self) -> None:
        self.centers = self.add_weight((self.units or 0, self.features), "zeros", name="centers")
        self.sigma = self.add_weight((), "ones", name="sigma")
        self.add_readout(self.units or 0)

    def begin_fit(self, x: Tensor, y: Tensor, epochs: int | None) -> None:
        self._places_centers = epochs is not None or not self.rows_seen
        if self.units is None and len(x) > MOST_POINTS:
            raise ValueError(
                f"RBFNetwork interpolates at most {MOST_POINTS:,} rows, but got {len(x):,}. Give it `units`."
            )
        if self._places_centers and len(x) < (self.units or 0):
            raise ValueError(f"k-means needs at least `units`={self.units} rows, but got {len(x)}.")

    def learn(self, x: Tensor, y: Tensor) -> Logs:
        self.converged = True
        if self._places_centers:
            self.forget_rows()
            self.resize(self.centers, x if self.units is None else k_means(x, self.units, self.generator))
            usual, wide = (self.width,) * 2 if self.width else self._widths(x)
            self.sigma.fill_(usual)
        if self.units is None:
            # Rough targets cannot be met with wide Gaussians.
            for width in dict.fromkeys((wide, usual)):
                self.sigma.fill_(width)
                loss = self._interpolate(self.hidden(x).double(), y.double())
                if loss <= _NEGLIGIBLE_MISS * y.var(0, correction=0).mean():
                    break
            return {"loss": loss}
        for rows, targets in zip(x.split(_ROWS), y.split(_ROWS), strict=True):
            self.add_rows(self.hidden(rows), targets)
        return {"loss": self.solve()}

    def _widths(self, x: Tensor) -> tuple[float, float]:
        """Return the usual width, and one that spans the holes between scattered centers, outliers apart."""
        distinct = self.centers.unique(dim=0)
        if len(distinct) == 1:
            return (2 * float((x - distinct).norm(dim=1).mean()) or 2.0,) * 2
        gaps = squared_distances(distinct, distinct).fill_diagonal_(torch.inf).amin(1).sqrt()
        usual = 2 * float(gaps.mean())
        return usual, min(2 * float(gaps.max()), 4 ** (1 / self.features) * usual)

    def _interpolate(self, kernel: Tensor, y: Tensor) -> Tensor:
        """With a bias, the weights must sum to zero, which centering both sides of the kernel brings about."""
        means = kernel.mean(0) * self.use_bias
        centered, level = kernel - means - means[:, None] + means.mean(), y.mean(0) * self.use_bias
        weights = solve_ridge(centered, y - level, self.ridge)
        weights -= weights.mean(0) * self.use_bias
        self.resize(self.readout, weights)
        self.readout_bias.copy_(level - means @ weights)
        return (kernel @ weights + self.readout_bias - y).square().mean()

    def hidden(self, x: Tensor) -> Tensor:
        """Return each Gaussian's value for the rows of a matrix."""
        return (squared_distances(x, self.centers) * (-0.5 / self.sigma.square())).exp()

    def call(self, x: Tensor) -> Tensor:
        return self.read_out(self.hidden(x))

    def measure(self, x: Tensor, y: Tensor) -> Logs:
        outputs = torch.cat([self.call(rows) for rows in x.split(_ROWS)])
        return {"loss": (outputs.reshape(len(x), -1) - y).square().mean()}

    def to_sequential(self) -> Sequential:
        """Return an `RBF` and a `Dense` layer with copies of the weights, to go on with by gradient descent."""
        self.require_built()
        units, kind = len(self.centers), self.dtype
        model = self._empty_sequential()
        model.add(layers.RBF(units, dtype=kind))
        model.add(layers.Dense(self.outputs, dtype=kind))
        if len(shape := [size or 1 for size in self.target_shape or ()]) > 1:
            model.add(layers.Reshape(shape, dtype=kind))
        model.set_weights([self.centers, self.sigma.log().expand(units), self.readout, self.readout_bias])
        return model.to(self.device)

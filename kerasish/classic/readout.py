"""Networks with fixed hidden units and a linear readout that is solved for, in float64."""

from typing import Any

import torch
from torch import Tensor

from kerasish.classic.network import Network
from kerasish.core import arguments

_BLOCK = 128


def solve_ridge(gram: Tensor, right: Tensor, ridge: float) -> Tensor:
    """Solve (gram + ridge I) w = right. Where that is singular, return the smallest solution."""
    matrix = gram.clone()
    matrix.diagonal().add_(ridge)
    # A smaller ridge drowns in the matrix's rounding, and Cholesky may then succeed on noise.
    if ridge > float(gram.trace()) * 1e-16:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return torch.cholesky_solve(right, factor)
    values, vectors = torch.linalg.eigh(matrix)
    inverses = values.reciprocal().where(values > values[-1] * 1e-13, 0)
    return vectors @ (inverses[:, None] * (vectors.T @ right))


class ReadoutNetwork(Network):
    """`hidden @ readout + readout_bias`, with the least squared error plus `ridge` * |readout|².

    It keeps the mean and the scatter matrix of the hidden values and targets seen so far, so rows can be added.
    """

    targets = "required"
    remembered: tuple[str, ...] = ("rows_seen",)
    rows_seen = 0

    def __init__(self, ridge: float, use_bias: bool, **kwargs: Any) -> None:
        super().__init__(dtype=kwargs.pop("dtype", None) or "float64", **kwargs)
        self.ridge = arguments.number("ridge", ridge, 0)
        self.use_bias = use_bias

    def add_readout(self, units: int) -> None:
        """Internal. Make the readout's weights, as part of `build`."""
        self.readout = self.add_weight((units, self.outputs), "zeros", name="readout")
        self.readout_bias = self.add_weight((self.outputs,), "zeros", name="readout_bias")
        size = units + self.outputs if self.incremental else 0
        self.mean = self.add_weight((size,), "zeros", "float64", trainable=False, name="mean")
        self.scatter = self.add_weight((size, size), "zeros", "float64", trainable=False, name="scatter")

    def forget_rows(self) -> None:
        """Internal. Start the sums afresh."""
        self.rows_seen = 0
        self.mean.zero_()
        self.scatter.zero_()

    def add_rows(self, hidden: Tensor, y: Tensor) -> None:
        """Internal. Add to the sums. Only the upper triangle of `scatter` is kept up, which halves the work."""
        rows = torch.cat([hidden, y], 1).to(self.scatter.dtype)
        own_mean, share = rows.mean(0), len(rows) / (self.rows_seen + len(rows))
        shift = own_mean - self.mean
        rows.sub_(own_mean)
        for start in range(0, rows.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            self.scatter[block, start:].addmm_(rows[:, block].T, rows[:, start:])
        self.scatter.addr_(shift, shift, alpha=self.rows_seen * share)
        self.mean.add_(shift, alpha=share)
        self.rows_seen += len(rows)

    def solve(self) -> float:
        """Set the readout from the sums, and return its mean squared error on all the rows seen."""
        units, mean = len(self.readout), self.mean.double()
        moments = self.scatter.double().triu()
        moments += self.scatter.triu(1).T
        if not self.use_bias:
            moments.addr_(mean, mean, alpha=self.rows_seen)
        gram, right = moments[:units, :units], moments[:units, units:]
        weights = solve_ridge(gram, right, self.ridge)
        self.readout.copy_(weights)
        self.readout_bias.copy_((mean[units:] - mean[:units] @ weights) * self.use_bias)
        error = moments[units:, units:].trace() + (weights * (gram @ weights - 2 * right)).sum()
        return max(float(error), 0.0) / (self.rows_seen * self.outputs)

    def read_out(self, hidden: Tensor) -> Tensor:
        """Internal. Return the outputs for hidden values, with the shape that a row of y had."""
        outputs = hidden @ self.readout + self.readout_bias
        return outputs.reshape(*hidden.shape[:-1], *(size or 1 for size in self.target_shape or ()))

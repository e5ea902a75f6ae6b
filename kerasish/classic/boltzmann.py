"""The restricted Boltzmann machine, and what stacks of them share."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from kerasish.callbacks.base import Logs
from kerasish.classic.network import LearningRate, Network
from kerasish.core import arguments, torch_private
from kerasish.core.registry import register
from kerasish.core.tensors import to_numpy

MOST_ENUMERATED = 24
_BATCHES_OF_A_STEP = 64
_ROWS_TO_LOG = 500
_WORK_FOR_ONEDNN = 2**20


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """torch leaves products to MKL, which has half of oneDNN's speed on AMD's CPUs."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_large = len(left) * right.numel() >= _WORK_FOR_ONEDNN
    return is_large and left.is_cpu and left.dtype is torch.float32 and bool(is_on)


def _chances(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_watched = torch.is_grad_enabled() or torch_private.operations_are_intercepted()
    if is_watched or torch.compiler.is_compiling() or not _suits_onednn(left, right):
        return torch.addmm(bias, left, right).sigmoid()
    return torch_private.onednn_product(left, right, bias).sigmoid_()


class Machine(NamedTuple):
    """The weights of one machine, with E(v, h) = -v @ kernel @ h - v @ visible_bias - h @ hidden_bias."""

    kernel: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor

    def up(self, visible: Tensor) -> Tensor:
        """Return each hidden unit's chance of being on."""
        return _chances(self.hidden_bias, visible, self.kernel)

    def down(self, hidden: Tensor) -> Tensor:
        """Return each visible unit's chance of being on."""
        return _chances(self.visible_bias, hidden, self.kernel.T)

    def free_energy(self, visible: Tensor) -> Tensor:
        """Return -log Σ_h exp(-E(v, h))."""
        inputs = torch.addmm(self.hidden_bias, visible, self.kernel)
        return logsigmoid(-inputs).sum(1) - visible @ self.visible_bias

    def log_partition(self) -> Tensor:
        """Return log Σ exp(-E), by a sum over every state of the smaller side."""
        mirrored = Machine(self.kernel.T, self.hidden_bias, self.visible_bias)
        side = min(self, mirrored, key=lambda machine: len(machine.kernel))
        if (size := len(side.kernel)) > MOST_ENUMERATED:
            raise ValueError(
                f"The exact likelihood needs a side of at most {MOST_ENUMERATED} units, but the smaller one has "
                f"{size}. `evaluate` gives the pseudo-likelihood of any machine."
            )
        bits, numbers = (torch.arange(count, device=side.kernel.device) for count in (size, 2**size))
        states = ((part[:, None] >> bits & 1).to(side.kernel.dtype) for part in numbers.split(2**14))
        return torch.stack([(-side.free_energy(part)).logsumexp(0) for part in states]).logsumexp(0)

    def measures(self, visible: Tensor) -> Logs:
        """The pseudo-likelihood is estimated from one unit of each row, and the units take turns."""
        rows, size = visible.shape
        places = torch.arange(rows, device=visible.device)
        units = places % size if rows >= size else places * size // rows
        changes = 1 - 2 * visible[places, units]
        inputs = torch.addmm(self.hidden_bias, visible, self.kernel)
        flipped = inputs.addcmul(changes[:, None], self.kernel[units])
        rises = (logsigmoid(-flipped) - logsigmoid(-inputs)).sum(1) - changes * self.visible_bias[units]
        return {
            "pseudo_likelihood": size * logsigmoid(rises).mean(),
            "reconstruction_error": (self.down(inputs.sigmoid()) - visible).square().mean(),
        }


class BoltzmannStack(Network):
    """Machines of binary units, each of which models the hidden units of the one below."""

    shuffles = True
    learning_rate = LearningRate()
    sizes: tuple[int, ...]

    def __init__(
        self, learning_rate: float, batch_size: int, gibbs_steps: int, persistent: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.learning_rate = learning_rate
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.gibbs_steps = arguments.integer("gibbs_steps", gibbs_steps)
        self.persistent = persistent
        self.step_rows = self.batch_size * _BATCHES_OF_A_STEP

    def _attribute(self, name: str, level: int) -> str:
        return name if level == 0 else f"{name}_{level}"

    def build(self) -> None:
        for level, (below, units) in enumerate(zip((self.features, *self.sizes), self.sizes, strict=False)):
            shapes = {"kernel": (below, units), "visible_bias": (below,), "hidden_bias": (units,)}
            for name, shape in (shapes | {"chains": (self.batch_size, units)}).items():
                key = self._attribute(name, level)
                setattr(self, key, self.add_weight(shape, "zeros", trainable=name in shapes, name=key))

    @property
    def machines(self) -> list[Machine]:
        """Internal. The weights of each machine, from the bottom."""
        self.require_built()
        return [
            Machine(*(getattr(self, self._attribute(name, level)) for name in Machine._fields))
            for level in range(len(self.sizes))
        ]

    def check(self, x: Tensor, y: None) -> None:
        low, high = map(float, x.detach().aminmax())
        if low < 0 or high > 1:
            raise ValueError(
                f"{type(self).__name__} has binary units, so x must lie in [0, 1], but it runs from {low:g} to "
                f"{high:g}. Rescale it, as with `x / 255` for pixels."
            )

    def start(self, x: Tensor, y: None) -> None:
        for machine in self.machines:
            machine.kernel.normal_(0, 0.01, generator=self.generator)
        self.machines[0].visible_bias.copy_(x.mean(0).logit(0.01))

    def noise_like(self, chances: Tensor) -> Tensor:
        """Internal. Return the uniform numbers that decide which units are on."""
        return torch.empty_like(chances).uniform_(generator=self.generator)

    def _drawn(self, chances: Tensor) -> Tensor:
        return self.noise_like(chances).lt_(chances)

    def train_level(self, level: int, x: Tensor) -> None:
        """Internal. Apply contrastive divergence to one machine, batch by batch."""
        machine, chains = self.machines[level], getattr(self, self._attribute("chains", level))
        for batch in self.lifted(x, level).split(self.batch_size):
            rows, rate = len(batch), self.learning_rate / len(batch)
            hidden = chains[:rows] if self.persistent else self._drawn(machine.up(batch))
            for _ in range(self.gibbs_steps - 1):
                hidden = self._drawn(machine.up(self._drawn(machine.down(hidden))))
            # The data and the model's own samples go through each product together, the latter negated.
            visible = torch.cat([batch, self._drawn(machine.down(hidden))])
            hidden = machine.up(visible)
            if self.persistent:
                chains[:rows] = self._drawn(hidden[rows:])
            hidden[rows:].neg_()
            if _suits_onednn(visible.T, hidden):
                machine.kernel.add_(torch_private.onednn_product(visible.T, hidden, None), alpha=rate)
            else:
                machine.kernel.addmm_(visible.T, hidden, alpha=rate)
            machine.hidden_bias.add_(hidden.sum(0), alpha=rate)
            machine.visible_bias.add_((batch - visible[rows:]).sum(0), alpha=rate)

    def lifted(self, x: Tensor, level: int) -> Tensor:
        """Internal. Return the chances of the units above `level` machines."""
        for machine in self.machines[:level]:
            x = machine.up(x)
        return x

    def level_logs(self, level: int, x: Tensor) -> Logs:
        """Internal. Measure one machine on a few rows from all over the data."""
        return self.machines[level].measures(self.lifted(x[:: max(len(x) // _ROWS_TO_LOG, 1)], level))

    def call(self, x: Tensor) -> Tensor:
        return self.lifted(x, len(self.sizes))

    def _as_data(self, rows: Tensor) -> np.ndarray:
        return to_numpy(self.unflattened(rows, self.input_shape))

    def _through_and_back(self, x: Tensor) -> Tensor:
        values = self.call(x)
        for machine in reversed(self.machines):
            values = machine.down(values)
        return values

    @torch.no_grad()
    def reconstruct(self, x: Any) -> np.ndarray:
        """Return the visible units' chances after one pass up and down, without sampling."""
        return self._as_data(self._through_and_back(self.read(x)))

    @torch.no_grad()
    def sample(self, count: int, steps: int = 1000, start: Any = None, binary: bool = True) -> np.ndarray:
        """Draw `count` rows: `steps` Gibbs steps in the top machine, then one pass down.

        Each chain begins at a row of `start`, or at random. Without `binary`, return the last units' chances.
        """
        *lower, top = self.machines
        count = arguments.integer("count", count)
        if start is None:
            chances = top.visible_bias.sigmoid().expand(count, -1)
        else:
            rows = self.lifted(self.read(start), len(lower))
            chances = rows[torch.arange(count, device=self.device) % len(rows)]
        for _ in range(arguments.integer("steps", steps)):
            chances = top.down(self._drawn(top.up(self._drawn(chances))))
        for machine in reversed(lower):
            chances = machine.down(self._drawn(chances))
        return self._as_data(self._drawn(chances) if binary else chances)


@register("classic")
class RBM(BoltzmannStack):
    """A restricted Boltzmann machine for data in [0, 1]. `predict` gives the hidden units' chances of being on.

    Each batch moves `kernel` by `learning_rate` * (mean of v hᵀ over the data - that over the model's samples).

    Args:
        units: How many hidden units.
        learning_rate: The size of a step.
        batch_size: The rows of an update, and the number of Markov chains.
        gibbs_steps: How far the chains advance for each update.
        persistent: Whether the chains go on from the last update, as in scikit-learn, or restart at the batch.
    """

    def __init__(
        self,
        units: int = 256,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        gibbs_steps: int = 1,
        persistent: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, batch_size, gibbs_steps, persistent, **kwargs)
        self.units = arguments.integer("units", units)
        self.sizes = (self.units,)

    def learn(self, x: Tensor, y: None) -> Logs:
        self.train_level(0, x)
        return {}

    def end_epoch(self, x: Tensor, y: None, logs: Logs) -> Logs:
        return self.level_logs(0, x)

    def measure(self, x: Tensor, y: None) -> Logs:
        return self.machines[0].measures(x)

    @torch.no_grad()
    def free_energy(self, x: Any) -> np.ndarray:
        """Return each row's negative log-likelihood, up to a constant. Unusual rows score high."""
        return to_numpy(self.machines[0].free_energy(self.read(x)))

    @torch.no_grad()
    def log_likelihood(self, x: Any) -> np.ndarray:
        """Return each binary row's exact log-probability. One side must have at most 24 units."""
        machine, rows = Machine(*(weight.double() for weight in self.machines[0])), self.read(x).double()
        if (rows != rows.round()).any():
            raise ValueError("Only rows of 0 and 1 have a probability. Binarize x, or use `free_energy`.")
        return to_numpy(-machine.free_energy(rows) - machine.log_partition())

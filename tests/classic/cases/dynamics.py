import functools

import numpy as np

from kerasish import classic
from tests.classic.contract import Case


def curve(rng):
    x = rng.uniform(-1, 1, (24, 2))
    return x, np.sin(3 * x[:, 0]) * x[:, 1]


def several_series(rng):
    x = rng.normal(size=(6, 8, 2))
    return x, x.cumsum(1)


def bits(rng):
    return rng.integers(0, 2, (24, 6)).astype(float)


def bars(rng):
    upright, places = np.arange(12) % 2, rng.integers(1, 7, 12)
    images = np.eye(8)[places][:, :, None] * np.ones(8)
    return np.where(upright[:, None, None], images.swapaxes(1, 2), images), np.array(["-", "|"])[upright]


reservoir = functools.partial(
    classic.EchoStateNetwork, 10, leak_rate=0.5, connectivity=0.5, ridge=1e-3, washout=3
)
CASES = [
    Case("RBFNetwork", functools.partial(classic.RBFNetwork, 5), curve),
    Case("RBFNetwork-interpolating", classic.RBFNetwork, curve),
    Case("EchoStateNetwork", reservoir, curve, additive=True),
    Case("EchoStateNetwork-several", reservoir, several_series, additive=True),
    Case("RBM", functools.partial(classic.RBM, 4, batch_size=5), bits),
    Case("DBN", functools.partial(classic.DBN, (4, 3), batch_size=8), bits),
    Case("Neocognitron", functools.partial(classic.Neocognitron, (3, 4), kernel_size=3), bars),
]

"""How a network is entered in the contract test: a `Case` in the `CASES` of a module in `cases/`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

import numpy as np

from tests.classic import cases


@dataclasses.dataclass
class Case:
    """`make(**kwargs)` passes `seed` and `dtype` on to the constructor. `data(rng)` gives x or (x, y).

    With `additive`, `partial_fit` on two halves of the data must equal one `partial_fit` on the whole.
    """

    id: str
    make: Callable
    data: Callable
    additive: bool = False
    learns: bool = True

    def arrays(self, seed=0):
        data = self.data(np.random.default_rng(seed))
        return data if isinstance(data, tuple) else (data, None)

    def fitted(self, **kwargs):
        network = self.make(**{"seed": 1} | kwargs)
        if self.learns:
            network.fit(*self.arrays(), epochs=2, verbose=0)
        return network


def all_cases():
    modules = [module.name for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}.")]
    return [case for name in modules for case in importlib.import_module(name).CASES]


def assert_same_weights(first, second, tolerance=0.0):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)

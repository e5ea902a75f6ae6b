"""House prices around Boston in the 1970s, by David Harrison and Daniel Rubinfeld.

The feature "B" assumes that racial segregation raises prices. Prefer `california_housing`.
"""

from kerasish.core import arguments
from kerasish.datasets import arrays, sources


def load_data(path: str = "boston_housing.npz", test_split: float = 0.2, seed: int = 113) -> arrays.Splits:
    """Return 13 features of 506 districts, and their median house prices in thousands of dollars.

    The rows are shuffled by `seed`, and the fraction `test_split` is set aside for testing.
    """
    test_split = arguments.number("test_split", test_split, 0, 1, "[)")
    pair = arrays.read_pair(sources.fetch("boston_housing.npz", path))
    return arrays.split(arrays.shuffled(pair, seed=seed)[0], test_split)

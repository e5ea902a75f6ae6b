"""House prices in California from the 1990 census, by Kelley Pace and Ronald Barry."""

from kerasish.core import arguments
from kerasish.datasets import arrays, sources


def load_data(
    version: str = "large", path: str = "california_housing.npz", test_split: float = 0.2, seed: int = 113
) -> arrays.Splits:
    """Return 8 features of 20,640 districts, or of the first 600 if "small", and their median house prices.

    The rows are shuffled by `seed`, and the fraction `test_split` is set aside for testing.
    """
    rows = slice(600 if arguments.one_of("version", version, ("large", "small")) == "small" else None)
    test_split = arguments.number("test_split", test_split, 0, 1, "[)")
    x, y = arrays.read_pair(sources.fetch("california_housing.npz", path))
    return arrays.split(arrays.shuffled((x[rows], y[rows]), seed=seed)[0], test_split)

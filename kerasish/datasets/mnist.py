"""MNIST, by Yann LeCun and Corinna Cortes: handwritten digits."""

from kerasish.datasets import arrays, sources


def load_data(path: str = "mnist.npz") -> arrays.Splits:
    """Return 60,000 training and 10,000 test images of shape (28, 28), and labels from 0 to 9, as uint8.

    `path` is the file's name in the cache.
    """
    return arrays.read_splits(sources.fetch("mnist.npz", path))

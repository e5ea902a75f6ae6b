"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando: pictures of clothes.

Labels 0 to 9 mean T-shirt or top, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot.
"""

from pathlib import Path

import numpy as np

from kerasish.datasets import arrays, sources


def _read_idx(name: str) -> np.ndarray:
    import gzip

    with gzip.open(sources.fetch(name)) as file:
        rank = file.read(4)[3]
        values = np.empty(np.frombuffer(file.read(4 * rank), ">u4"), "uint8")
        # In pieces, since gzip would make a second copy of the whole.
        for piece in np.array_split(values.reshape(-1), 64):
            piece[:] = np.frombuffer(file.read(len(piece)), "uint8")
    return values


def _read(part: str) -> arrays.Pair:
    return _read_idx(f"{part}-images-idx3-ubyte.gz"), _read_idx(f"{part}-labels-idx1-ubyte.gz")


def load_data() -> arrays.Splits:
    """Return 60,000 training and 10,000 test images of shape (28, 28), and labels from 0 to 9, as uint8."""
    return _read("train"), _read("t10k")


def load_sample() -> arrays.Splits:
    """Return 5,000 training and 1,000 test images, as `load_data` would but without a download.

    They are the first 500 and 100 of each class, in a fixed random order, and ship with the package.
    """
    train, test = arrays.read_splits(Path(__file__).with_name("sample") / "fashion_mnist.npz")
    # As stored, the last rows are of the class that filled up last, which would skew `validation_split`.
    train, test = arrays.shuffled(train, test, seed=0)
    return train, test

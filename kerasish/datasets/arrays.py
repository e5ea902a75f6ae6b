"""Reading, shuffling and splitting the arrays of a data set. No file can make these readers run code."""

import pickle
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from kerasish import config

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]
Splits: TypeAlias = tuple[Pair, Pair]

_make_array = np.empty(0).__reduce__()[0]
_ARRAY_PARTS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _make_array,
    ("numpy._core.multiarray", "_reconstruct"): _make_array,
}


class ArrayUnpickler(pickle.Unpickler):
    """Reads a pickle that holds nothing but NumPy arrays, plain containers, numbers and text."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"A data set may hold only arrays, but this names {module}.{name}.")
        return _ARRAY_PARTS[module, name]


def _read_npy(file: IO[bytes]) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    if read_header(file)[2].hasobject:
        return ArrayUnpickler(file).load()
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read_pair(path: Path, suffix: str = "") -> Pair:
    """Return the arrays "x" and "y" of an .npz file, with `suffix` added to their names."""
    import zipfile

    with zipfile.ZipFile(path) as npz, npz.open(f"x{suffix}.npy") as x, npz.open(f"y{suffix}.npy") as y:
        return _read_npy(x), _read_npy(y)


def read_splits(path: Path) -> Splits:
    """Return the training and test arrays of an .npz file."""
    return read_pair(path, "_train"), read_pair(path, "_test")


def read_cifar(path: Path, train: list[str], test: list[str], label_key: str, dtype: str) -> Splits:
    """Join an archive's named batches into a training and a test set, without unpacking them to disk."""
    import tarfile

    batches = {}
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in train + test and (file := archive.extractfile(member)):
                # Python 2 wrote these, and its strings are bytes.
                batches[name] = ArrayUnpickler(file, encoding="bytes").load()

    def join(names: list[str]) -> Pair:
        images = np.concatenate([batches[name][b"data"] for name in names]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batches.pop(name)[label_key.encode()] for name in names])
        if config.image_data_format() == "channels_last":
            images = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        return images, labels.astype(dtype)[:, None]

    return join(train), join(test)


def shuffled(*pairs: Pair, seed: int) -> list[Pair]:
    """Put the rows of each pair in a random order. Keras's splits come from NumPy's legacy generator."""
    random = np.random.RandomState(seed)
    orders = [random.permutation(len(x)) for x, _ in pairs]
    return [(x[order], y[order]) for (x, y), order in zip(pairs, orders, strict=True)]


def split(pair: Pair, test_split: float) -> Splits:
    """Set the last rows aside for testing."""
    x, y = pair
    cut = int(len(x) * (1 - test_split))
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])

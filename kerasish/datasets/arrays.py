"""Reading, shuffling and splitting the arrays of a data set. No file can make these readers run code."""

import pickle
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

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


def shuffle(pair: Pair, random: "np.random.RandomState") -> Pair:
    """Put the rows in a random order. Keras's splits come from NumPy's legacy generator."""
    order = random.permutation(len(pair[0]))
    return pair[0][order], pair[1][order]


def split(pair: Pair, test_split: float) -> Splits:
    """Set the last rows aside for testing."""
    x, y = pair
    cut = int(len(x) * (1 - test_split))
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])

import numpy as np
import pandas as pd
import pytest
import torch

from kerasish.data import open_source, table
from tests.data.reading import joined

X = np.arange(600, dtype="float32").reshape(100, 6)


def mapped(path):
    np.save(path / "x.npy", np.asfortranarray(X))
    return np.load(path / "x.npy", mmap_mode="r")


def is_copied(x, shuffle=True):
    source = open_source(x, shuffle=shuffle)
    assert torch.equal(joined(source, seed=1), joined(open_source(X, shuffle=shuffle), seed=1))
    return source._samples.x._by_rows is not None


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X, "float64"),
        pd.DataFrame(np.asfortranarray(X)),
        pd.DataFrame(X).astype({2: "Int64"}),
        torch.tensor(X.T.copy()).T,
    ],
)
def test_column_major_data_is_copied_for_shuffling_if_it_is_small_enough(x, monkeypatch):
    monkeypatch.setattr(table, "_PIECE_BYTES", 1000)
    assert is_copied(x) and not is_copied(x, shuffle=False)
    monkeypatch.setattr(table, "MOST_COPIED_BYTES", X.nbytes - 1)
    assert not is_copied(x)


def test_row_major_data_and_mapped_files_are_never_copied(tmp_path):
    file = mapped(tmp_path)
    assert not any(map(is_copied, [X, torch.tensor(X), pd.DataFrame(X, copy=False)]))
    assert not any(map(is_copied, [file, pd.DataFrame(file, copy=False)]))

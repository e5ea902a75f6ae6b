import decimal
import io
import json
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish.data import open_source, pack_x_y_sample_weight, unpack_x_y_sample_weight
from tests.data.reading import joined, one_pass

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def record_field(x):
    records = np.zeros(len(x), [("flag", "u1"), ("value", "f4", x.shape[1:])])
    records["value"] = x
    return records["value"]


def in_hdf5(x):
    return h5py.File(io.BytesIO(), "w").create_dataset("x", data=x.astype(">f8"))


def mixed_frame(x):
    frame = pd.DataFrame(x, index=[f"r{-row}" for row in range(len(x))])
    return frame.astype(dict(enumerate(["Int64", "category", "object", "Float32", "int8"][: x.shape[1]])))


KINDS = {
    **{
        name: lambda x, name=name: x.astype(name)
        for name in ["f2", "f8", ">f4", "g", "i1", ">i4", "u1", "u8"]
    },
    "lists": lambda x: x.tolist(),
    "tuples": lambda x: tuple(map(tuple, x.tolist())),
    "array rows": list,
    "tensor rows": lambda x: list(torch.tensor(x)),
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "record field": record_field,
    "read-only": read_only,
    "matrix": lambda x: x.view(np.matrix),
    "masked": lambda x: np.ma.array(x, mask=False),
    "objects": lambda x: x.astype(object),
    "object rows": lambda x: np.fromiter(x, object),
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "tensor": torch.tensor,
    "parameter": lambda x: torch.nn.Parameter(torch.tensor(x).double()),
    "transposed tensor": lambda x: torch.tensor(x.T.copy()).T,
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "int16 tensor": lambda x: torch.tensor(x).short(),
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "frame": pd.DataFrame,
    "mixed frame": mixed_frame,
    "series of rows": lambda x: pd.Series(x.tolist()),
    "hdf5": in_hdf5,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@given(st.integers(1, 20), st.integers(1, 5), st.integers(1, 8), st.integers(1, 4), st.booleans())
def test_every_kind_gives_the_blocks_of_a_clean_array(rows, width, batch_size, max_batches, shuffle):
    x = np.random.default_rng(rows).integers(0, 100, (rows, width)).astype("float32")
    order = np.random.default_rng(5).permutation(rows) if shuffle else np.arange(rows)
    for name, make in KINDS.items():
        if rows == 1 and name in ("array rows", "tensor rows"):
            continue  # A list of one array is the model's one input.
        source = open_source(make(x), np.arange(rows), batch_size=batch_size, shuffle=shuffle, input_count=1)
        blocks = one_pass(source, 5, max_batches=max_batches)
        assert torch.cat([block.x for block in blocks]).tolist() == x[order].tolist(), name
        assert torch.cat([block.y for block in blocks]).tolist() == order.tolist(), name
        assert sum(block.batches for block in blocks) == source.steps == -(-rows // batch_size)
        for block in blocks:
            assert type(block.x) is torch.Tensor and block.x.is_contiguous() and not block.x.requires_grad
            assert block.x.dtype in (torch.float32, torch.int64, torch.uint8), name
            assert block.batches <= max_batches
            assert block.rows == block.batches * batch_size or (block is blocks[-1] and block.batches == 1)


@pytest.mark.parametrize("float_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, pd.Series, pd.DataFrame])
def test_dtypes(float_dtype, wrap):
    results = {"f8": float_dtype, "f4": float_dtype, "u1": torch.uint8, "?": torch.bool, "u2": torch.int64}
    for name, result in results.items():
        block = open_source(wrap(np.ones(2, name)), None, [1, 2], float_dtype=float_dtype).read()
        assert (block.x.dtype, block.sample_weight.dtype) == (result, float_dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 2)), np.ones(4)), "x has 3, y has 4"),
        (({"a": np.ones(3), "b": np.ones(2)},), r"x\['b'\] has 2"),
        ((np.ones((0, 2)),), "no data"),
        (([],), "no data"),
        (({},), "at least one array"),
        ((3.0,), "single value"),
        (("data.csv",), "single value"),
        ((None,), "got NoneType"),
        (([[1, 2], [3]],), "row 1 has shape .1,.*pad_sequences"),
        (([[[1], [2, 3]]],), "ragged"),
        ((np.array([[1, 2], [3]], object),), "pad_sequences"),
        ((np.ma.array([1, 2], mask=[0, 1]),), "1 masked cells"),
        ((np.array([1e300]),), "too large for float32"),
        ((torch.tensor([1e300, np.inf], dtype=torch.float64),), "too large for float32"),
        ((np.array([2**63], "u8"),), "too large for int64"),
        ((torch.tensor([2**63], dtype=torch.uint64),), "too large for int64.* as floats"),
        ((pd.DataFrame({"a": [np.ones(2)], "b": [1]}),), "array in each cell"),
        ((torch.utils.data.Dataset(),), "must define __len__"),
        ((np.ones(2, complex),), "real numbers"),
        ((torch.ones(2, dtype=torch.complex64),), "real numbers"),
        (([[1, "a"]],), "mixes text"),
        ((np.ones(2), ["cat", "dog"]), "y must hold numbers"),
        ((np.ones(2), iter([1, 2])), "y must be an array"),
        ((np.ones(2), np.ones(2), [1, np.inf]), "inf at row 1"),
        ((np.ones(2), np.ones(2), [np.nan, 1]), "nan at row 0"),
        ((pd.DataFrame({"age": [1], "town": ["Ulm"]}),), "Column 'town' of x holds text"),
        ((pd.DataFrame({"town": pd.Categorical(["Ulm"])}),), "Column 'town'"),
        ((pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}),), "Column 'day'"),
        ((pd.DataFrame({"day": pd.to_datetime(["2020-01-01"], utc=True)}),), "Column 'day'"),
        ((pd.DataFrame({"a": [1, 2]}), pd.Series([1, 2], index=[1, 0])), r"y.loc\[x.index\]"),
    ],
)
def test_bad_data_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        open_source(*arguments).read()


@pytest.mark.parametrize("batch_size", [0, -1, 2.5, True])
def test_bad_batch_size(batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        open_source(np.ones(3), batch_size=batch_size)


def test_counts_settle_what_a_list_means():
    a, b = np.zeros((2, 3)), np.ones((2, 3))
    assert [leaf.shape for leaf in open_source([a, b]).read().x] == [(2, 3)] * 2
    assert open_source([a, b], input_count=1).read().x.shape == (2, 2, 3)
    assert open_source([a], input_count=1).read().x.shape == (2, 3)
    assert open_source([[1, 2, 3], [4, 5, 6]]).read().x.shape == (2, 3)
    assert [leaf.tolist() for leaf in open_source([[1, 2], [4, 5]], input_count=2).read().x] == [
        [1, 2],
        [4, 5],
    ]
    block = open_source({"p": a, "q": [7, 8]}, (a, None), ([1, 2], None), output_count=2).read()
    assert (
        block.x["q"].tolist() == [7, 8] and block.y[1] is None and block.sample_weight[0].tolist() == [1, 2]
    )
    assert open_source(a, [a, b], [3, 4]).read().sample_weight.tolist() == [3, 4]
    with pytest.raises(ValueError, match="must hold 3 arrays, one for each input"):
        open_source([a, b], input_count=3)


@pytest.mark.parametrize(
    "wrap", [list, np.array, pd.Series, lambda texts: pd.Series(texts, dtype="category")]
)
def test_text_passes_through(wrap):
    (block,) = one_pass(open_source(wrap(["a", "b c", "d"]), [0, 1, 2], shuffle=True), 3)
    assert isinstance(block.x, np.ndarray)
    assert block.x.tolist() == [["a", "b c", "d"][row] for row in block.y]


def test_missing_values_become_nan_and_the_frame_is_untouched():
    frame = pd.DataFrame(
        {
            "a": pd.array([1, None], "Int64"),
            "b": pd.array([True, None]),
            "c": pd.Categorical([3, None]),
            "d": [decimal.Decimal("0.5"), pd.NA],
        }
    )
    before = frame.copy()
    np.testing.assert_array_equal(open_source(frame).read().x, [[1, 1, 3, 0.5], [np.nan] * 4])
    pd.testing.assert_frame_equal(frame, before)


def test_unrelated_indexes_pair_by_position():
    frame = pd.DataFrame({"a": [1, 2]}, index=[7, 3])
    assert open_source(frame, pd.Series([5, 6])).read().y.tolist() == [5, 6]


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0], 3: [3.0]})
    columns = json.loads(json.dumps(open_source(frame).columns))
    assert open_source(frame[[3, "a", "b"]], columns=columns).read().x.tolist() == [[1, 2, 3]]
    assert open_source([frame[[3, "a", "b"]]], columns=columns).read().x[0].tolist() == [[1, 2, 3]]
    assert open_source(pd.DataFrame([[4, 5, 6]]), columns=columns).read().x.tolist() == [[4, 5, 6]]
    with pytest.raises(ValueError, match=r"lacks \['b'\] and adds \['c'\]"):
        open_source(frame.rename(columns={"b": "c"}), columns=columns)
    assert open_source(np.ones(2), columns=columns).columns is None


def test_passes():
    source = open_source(np.arange(50), batch_size=4, shuffle=True)
    first = joined(source, seed=1)
    assert not first.equal(joined(source, seed=2))
    assert first[12:].equal(joined(source, seed=1, skip=3, max_batches=5))
    source = open_source(np.arange(50), batch_size=4)
    source.read()
    source.batch_size = 20
    assert source.peek().x[0] == 0
    assert source.read().x.tolist() == list(range(4, 24)) and source.steps == 3


def test_blocks_are_bounded_and_views():
    x = np.zeros((3000, 784), "float32")
    source = open_source(x, np.arange(3000))
    block = source.read(1000)
    assert block.batches == 2**22 // (32 * (784 * 4 + 8)) and np.shares_memory(block.x.numpy(), x)
    pieces = list(source.scan())
    assert len(pieces) > 1 and sum(block.rows for _, block in pieces) == 3000
    assert all(block.y[0] == row and np.shares_memory(block.x.numpy(), x) for row, block in pieces)
    assert [(block.x, block.rows) for _, block in source.scan(targets_only=True)] == [(None, 3000)]
    assert open_source(x, batch_size=2000).read(5).rows == 2000


@pytest.mark.parametrize(("dtype", "order"), [("float32", "C"), ("float64", "C"), ("float32", "F")])
def test_a_huge_memmap_is_not_read_whole(tmp_path, dtype, order):
    shape = (2**16, 2**16) if order == "C" else (2**18, 2**6)
    np.memmap(tmp_path / "x", dtype, "w+", shape=shape).flush()
    x = np.memmap(tmp_path / "x", dtype, "r", shape=shape, order=order)
    tracemalloc.start()
    training, validation = open_source(x, batch_size=4, shuffle=True).split(0.5)
    training.start_pass(0)
    blocks = [training.read(8), validation.peek(), next(training.scan())[1]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "x").unlink()
    assert peak < 2**24 and all(block.x.shape[1] == shape[1] for block in blocks)


def test_find_non_finite():
    def find(x, part="x"):
        source = open_source(x, x)
        return source.find_non_finite(source.read(), part, first_row=16)

    assert find(np.full((2, 2), 3e38)) is None and find([1, 2]) is None
    assert find(pd.DataFrame({"id": [1, 2], "age": [1, None]})) == "NaN in x at row 17, column 'age'"
    assert find({"a": [1.0], "b": [[0, np.inf]]}) == "infinity in x['b'] at row 16, column 1"
    assert find([0, -np.inf], "y") == "-infinity in y at row 17"
    assert find([[[0, np.nan]]]) == "NaN in x at row 16, index (0, 1)"


def test_packing():
    for parts in [(1, None, None), ((1, 2), None, None), (1, 2, None), (1, 2, 3), (1, None, 3)]:
        assert unpack_x_y_sample_weight(pack_x_y_sample_weight(*parts)) == parts
    with pytest.raises(ValueError, match="4 items"):
        unpack_x_y_sample_weight([1, 2, 3, 4])


def test_optional_packages_are_not_imported():
    code = (
        "import sys; from kerasish.data import open_source; open_source([[1.0]], range(1)).read();"
        "print({'pandas', 'scipy', 'h5py', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_same_index_in_another_dtype_is_the_same_order():
    x = pd.DataFrame({"a": [1, 2]}, index=pd.Index([0, 1], dtype="Int64"))
    assert open_source(x, pd.Series([3, 4])).read().y.tolist() == [3, 4]

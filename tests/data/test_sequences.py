import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish.data import open_source, pad_sequences, timeseries_dataset_from_array
from tests.data.reading import joined

SIDES = st.sampled_from(["pre", "post"])


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1), st.none() | st.integers(1, 8), SIDES, SIDES
)
def test_padding_equals_keras(keras, sequences, maxlen, padding, truncating):
    for data, dtype in [(sequences, "int32"), ([np.outer(row, [0.5, 1]) for row in sequences], "float32")]:
        arguments = (data, maxlen, dtype, padding, truncating, -1)
        np.testing.assert_array_equal(
            pad_sequences(*arguments), keras.utils.pad_sequences(*arguments), strict=True
        )


@pytest.mark.parametrize("dtype", [object, str])
def test_padding_keeps_whole_words(dtype):
    assert pad_sequences([["one"], ["two", "three"]], dtype=dtype, value="").tolist() == [
        ["", "one"],
        ["two", "three"],
    ]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([[0.5]], "float32"),
        ([[2**40]], "int64"),
        ([1], "one sequence"),
        ([["a"]], "object"),
        ([[[1]], [1]], "shape"),
    ],
)
def test_bad_sequences(sequences, message):
    with pytest.raises(ValueError, match=message):
        pad_sequences(sequences)


@given(*[st.integers(1, 4)] * 4, st.integers(0, 5), st.integers(20, 30), st.integers(10, 30))
def test_windows(length, stride, rate, batch_size, start, end, target_count):
    data = np.random.rand(30, 2)
    starts = [at for at in range(start, target_count, stride) if at + (length - 1) * rate < end]
    for wrap in (np.asarray, pd.DataFrame, torch.tensor):
        dataset = timeseries_dataset_from_array(
            wrap(data),
            range(target_count),
            length,
            stride,
            rate,
            batch_size,
            start_index=start,
            end_index=end,
        )
        windows, targets = map(torch.cat, zip(*dataset, strict=True))
        assert targets.tolist() == starts and len(dataset) == -(-len(starts) // batch_size)
        assert windows.tolist() == [data[at::rate][:length].tolist() for at in starts]


def test_only_fit_reshuffles_and_only_if_asked():
    def order(dataset, shuffle, seed):
        return joined(open_source(dataset, shuffle=shuffle), seed=seed)[:, 0].tolist()

    fixed = timeseries_dataset_from_array(range(31), None, 2, batch_size=None)
    assert order(fixed, True, 1) == list(range(30)) and fixed[-1].tolist() == [29, 30]
    mixed = timeseries_dataset_from_array(range(31), None, 2, batch_size=4, shuffle=True, seed=0)
    first = order(mixed, True, 1)
    assert order(mixed, True, 2) != first == order(mixed, True, 1) and sorted(first) == list(range(30))
    assert order(mixed, False, 1) == torch.cat(list(mixed))[:, 0].tolist() != list(range(30))


def test_a_series_that_is_too_short():
    with pytest.raises(ValueError, match="spans 5 steps"):
        timeseries_dataset_from_array(range(4), None, 3, sampling_rate=2)


def test_the_end_must_lie_in_the_series():
    with pytest.raises(ValueError, match="only 5 steps"):
        timeseries_dataset_from_array(np.ones(5), None, 2, end_index=6)


def test_wide_integers_are_kept():
    for series in (np.array([1, 40000, 65535], "uint16"), np.array([1, 2**53 + 1, 2**53 + 2])):
        assert timeseries_dataset_from_array(series, None, 3)[0].tolist() == [series.tolist()]
        assert pad_sequences([series], dtype="int64").tolist() == [series.tolist()]
    with pytest.raises(ValueError, match="holds 16777217"):
        pad_sequences([[2**24 + 1]], dtype="float32")

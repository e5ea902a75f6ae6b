"""Corners where Keras's back ends differ among themselves, so NumPy or a formula decides."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kerasish import ops
from tests.ops.oracle import floats

X = floats(3, 4, 5)
needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 is no oracle for this")


def same(actual, expected):
    assert tuple(actual.shape) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "prod", "var", "std", "median", "all"])
@given(shape=arrays.array_shapes(min_dims=0, max_dims=3, max_side=3), keepdims=st.booleans(), data=st.data())
@settings(max_examples=15)
def test_reductions_over_any_axes(name, shape, keepdims, data):
    x, axis = floats(*shape), data.draw(st.none() | arrays.valid_tuple_axes(len(shape)))
    expected = getattr(np, name)(x, axis=axis, keepdims=keepdims)
    same(getattr(ops, name)(x, axis=axis, keepdims=keepdims), expected)


@given(arrays.basic_indices(X.shape, allow_newaxis=True))
@settings(max_examples=150)
def test_get_item_with_any_slices(key):
    same(ops.get_item(X, key), X[key])


@needs_numpy_2
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=2),
    st.sampled_from(["constant", "reflect", "symmetric"]),
    st.integers(1, 3),
)
def test_pad_wider_than_the_tensor(widths, mode, rows):
    same(ops.pad(X[:rows, 0], widths, mode), np.pad(X[:rows, 0], widths, mode))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.pad(X, 1),
        lambda m: m.pad(X, (1, 2)),
        lambda m: m.pad(X, [[1, 2]]),
        lambda m: m.pad(X, np.array([[0, 1], [1, 0], [2, 2]])),
        lambda m: m.roll(X, 1, (0, 2)),
        lambda m: m.roll(X, (1, 2), 1),
        lambda m: m.clip(X, None, 0.5),
        lambda m: m.clip(X, X[0], None),
        lambda m: m.take(X, -1),
        lambda m: m.take_along_axis(X, np.array([[[1, -1]]]), -1),
        pytest.param(lambda m: m.average(X, (2, 0), np.abs(floats(5, 3))), marks=needs_numpy_2),
        lambda m: m.split(X, np.array([1, 3]), 2)[1],
        lambda m: m.concatenate([X, X[0]], None),
        lambda m: m.linspace(X[0, 0], 5.0, 4, axis=1),
        lambda m: m.linspace(0, 49, 50, dtype="int32"),
        lambda m: m.linspace(0, 1, 1),
        lambda m: m.max(X[:, :0], axis=1, initial=3.0),
        lambda m: m.argmax(X, keepdims=True),
        lambda m: m.round(np.array([15, 24]), -1),
        lambda m: m.dot(2, X),
        lambda m: m.zeros(np.int64(3)),
        lambda m: m.arange(np.int64(3)),
        lambda m: m.full((2, 5), X[0, 0]),
    ],
)
def test_numpy_forms(call):
    same(call(ops), call(np))


def test_inspection():
    assert (ops.shape(X), ops.shape([[1, 2]]), ops.ndim(X), int(ops.size(X))) == ((3, 4, 5), (1, 2), 3, 60)
    assert (ops.dtype(X), ops.dtype(torch.ones(1).bool()), ops.dtype([1])) == ("float32", "bool", "int32")
    assert ops.is_tensor(ops.array(X)) and not ops.is_tensor(X)


@given(arrays.arrays("f", (3, 9), elements=st.sampled_from([0, 1, 2, np.inf, np.nan])), st.integers(0, 9))
def test_top_k_breaks_ties_as_a_stable_sort_does(x, k):
    expected = np.argsort(-np.nan_to_num(x, nan=4, posinf=3), kind="stable")[:, :k]
    assert ops.top_k(x, k)[1].tolist() == expected.tolist()


def test_conversions_do_not_share_memory():
    weight, array = torch.ones(2, requires_grad=True), np.ones(2, "float32")
    ops.convert_to_numpy(weight)[:] = 0
    ops.convert_to_tensor(array).zero_()
    assert weight.tolist() == array.tolist() == [1, 1]


def test_promotion_loses_nothing():
    pixels, zero = torch.tensor([200], dtype=torch.uint8), torch.zeros((), dtype=torch.float64)
    assert ops.less(pixels, 256).item() and ops.greater(pixels, -1).item()
    assert ops.add(pixels, 1).dtype is torch.uint8
    assert ops.add(zero, torch.ones(2)).dtype is torch.float64
    assert [ops.add(zero, tenth).item() for tenth in (0.1, [0.1], np.array(0.1), np.float64(0.1))] == [
        0.1
    ] * 4
    assert ops.convert_to_tensor([2**40]).item() == ops.sum(np.array([2**40])).item() == 2**40


def test_large_numbers_beside_half_precision():
    x = torch.tensor([1000.0, 2000.0], dtype=torch.float16)
    assert ops.where(x > 1500, x, -1e9).tolist() == [-np.inf, 2000]
    torch.testing.assert_close(ops.divide(x, 1e5), torch.tensor([0.01, 0.02], dtype=torch.float16))


def test_attention_joins_bias_mask_and_causality():
    query, bias = torch.tensor(floats(1, 3, 1, 4)), torch.tensor(floats(3, 3))
    mask = torch.tensor([False, True, True])
    rows = query[0, :, 0]
    scores = (rows @ rows.T / 2 + bias).masked_fill(~(mask & torch.ones(3, 3).tril().bool()), -torch.inf)
    actual = ops.dot_product_attention(query, query, query, bias, mask, is_causal=True)
    same(actual[0, :, 0], (scores.softmax(-1).nan_to_num() @ rows).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.squeeze(X, 0), "not 1"),
        (lambda: ops.sum(X, 3), "no axis 3"),
        (lambda: ops.split(X, 2), "equal sections"),
        (lambda: ops.unstack(X, 2), "`num` is 2"),
        (lambda: ops.slice(X, (0, 2, 0), (1, 3, 1)), "does not fit"),
        (lambda: ops.pad(X, [(1, 1), (1, 1)]), "each of 3 axes"),
        (lambda: ops.pad(X, 1, "reflect", 1), "constant_values"),
        (lambda: ops.zeros((None, 5)), "zeros_like"),
        (lambda: ops.where(X > 0, X), "both"),
        (lambda: ops.top_k(X, 6), "top 6"),
        (lambda: ops.tensordot(X, X[0, :1], 1), "Cannot contract"),
        (lambda: ops.average(X, 0, X[0, 0]), "fit neither"),
        (lambda: ops.conv(X, floats(2, 3, 1)), "does not fit"),
        (lambda: ops.image.resize(X[0], (2, 2)), "channel axis"),
        (lambda: ops.image.resize(X, (2, 2), "lanczos3"), "interpolation"),
        (lambda: ops.image.resize(X, 2), "height, width"),
        (
            lambda: ops.image.resize(X, (2, 2), crop_to_aspect_ratio=True, pad_to_aspect_ratio=True),
            "not both",
        ),
        (lambda: ops.take_along_axis(X, [0], 1), "rank of x"),
        (lambda: ops.fft(X), "pair of tensors"),
        (lambda: ops.dot_product_attention(X, X, X), "heads, depth"),
        (lambda: ops.glu(X), "must be even"),
        (lambda: ops.max_pool(X[0], 2), "spatial axes"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("index", [5, -6])
def test_indices_out_of_range_do_not_wrap(index):
    with pytest.raises((IndexError, RuntimeError)):
        ops.take(X, [index], axis=2)
    with pytest.raises((IndexError, RuntimeError)):
        ops.take_along_axis(X, [[[index]]], axis=2)


def test_flat_indices_and_all_digits_of_a_range():
    assert ops.take_along_axis(X, [7, -1]).tolist() == np.take_along_axis(X, np.array([7, -1]), None).tolist()
    assert ops.linspace(0, 0.1, 3, dtype="float64").tolist() == [0, 0.05, 0.1]

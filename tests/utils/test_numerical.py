import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from kerasish.utils import normalize, to_categorical


@given(
    hnp.arrays(
        st.sampled_from(["uint8", "int64", "float32"]),
        hnp.array_shapes(min_dims=0, max_side=3),
        elements=st.integers(0, 255),
    ),
    st.sampled_from([None, 300]),
)
def test_to_categorical_matches_keras(keras, labels, num_classes):
    expected = keras.utils.to_categorical(labels, num_classes).astype("float32")
    np.testing.assert_array_equal(to_categorical(labels, num_classes), expected, strict=True)
    assert torch.equal(to_categorical(torch.tensor(labels), num_classes), torch.tensor(expected))


@pytest.mark.parametrize("labels", [[False, True], ["0", "1"], np.array([0, 1], object), range(2)])
def test_other_spellings_of_labels(labels):
    assert to_categorical(labels).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "labels, num_classes, message",
    [
        ([0, -1], None, r"not be negative, but the one at \[1\] is -1"),
        ([0.5], None, "whole numbers"),
        ([np.nan], 2, "whole numbers"),
        ([np.inf], None, "whole numbers"),
        ([1, 2, 3], 3, r"below `num_classes`, 3, but the one at \[2\] is 3"),
        (["cat"], None, "np.unique"),
        ([], None, "Pass `num_classes`"),
    ],
)
def test_bad_labels(labels, num_classes, message):
    with pytest.raises(ValueError, match=message):
        to_categorical(labels, num_classes)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("axis, order", [(-1, 2), (1, 1), (0, np.inf), (None, None)])
def test_normalize_matches_keras(keras, dtype, axis, order):
    x = np.random.randint(0, 255, (3, 4, 5)).astype(dtype)
    x[0] = 0
    expected = keras.utils.normalize(x, axis, order)
    np.testing.assert_allclose(normalize(x, axis, order), expected, rtol=1e-6)
    np.testing.assert_allclose(normalize(torch.tensor(x), axis, order), expected, rtol=1e-6)


def test_normalize_does_not_overflow_in_half_precision():
    np.testing.assert_array_equal(normalize(np.float16([300, 400])), np.float16([0.6, 0.8]), strict=True)


def test_a_column_of_labels_loses_its_axis():
    assert to_categorical([[1], [0]]).tolist() == [[0, 1], [1, 0]]

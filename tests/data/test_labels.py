import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerasish.data import open_source
from tests.data.reading import joined

SORTED = np.repeat([0, 1, 2], 10)


def weights(y, class_weight, class_count, sample_weight=None):
    source = open_source(np.zeros(len(y)), y, sample_weight, class_weight=class_weight, batch_size=2)
    source.check_class_weight(class_count)
    return joined(source, "sample_weight").tolist()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_every_form_of_label_gets_its_weight(labels):
    y = np.array([1, *labels])
    one_hot = np.eye(4)[y]
    for form in (y, y.astype("f"), y.astype("u1")[:, None], one_hot, one_hot > 0, one_hot * 0.8 + 0.05):
        assert weights(form, {1: 2, np.int64(3): 0.5}, 4) == [[1, 2, 1, 0.5][label] for label in y]


def test_time_steps_and_sample_weights():
    y = np.array([[0, 1, 0], [1, 0, 0]])  # It looks one-hot, but the model has two classes.
    for form in (y, y[..., None], np.eye(2)[y]):
        assert weights(form, {1: 3}, 2, [1, 2]) == [[1, 3, 1], [6, 2, 2]]
    assert weights([0, 1], {1: 3}, 1, [[2], [2]]) == [[2], [6]]
    assert weights([0.1, 0.9], {1: 3}, 1) == [1, 3]
    assert weights([-1, 1], {-1: 3}, 1) == [3, 1]
    assert weights([0, 1], {0: 2, 4: 9}, 5) == [2, 1]


@pytest.mark.parametrize(
    ("y", "class_weight", "message"),
    [
        ([0, 1], {"0": 1}, "'0' is a str"),
        ([0, 1], [1, 2], "enumerate"),
        ([0, 1], {0: -1}, r"class_weight\[0\]"),
        ([0, 1], {1: 1, 3: 1}, r"keys \[3\]"),
        ([0, 1], {2: 5}, "No key"),
        ([0, 2.5], {0: 5}, "holds 2.5"),
        ([[1, 1, 0], [0, 0, 1]], {0: 5}, "several labels"),
        ([np.ones(2), np.ones(2)], {0: 5}, "exactly one array"),
    ],
)
def test_bad_class_weights(y, class_weight, message):
    with pytest.raises((ValueError, TypeError), match=message):
        weights(y, class_weight, 3)


def test_part_of_the_data_may_lack_a_class():
    batch = (np.zeros(2), np.zeros(2))
    for source in (open_source(*batch, class_weight={1: 5}), open_source(iter([batch]), class_weight={1: 5})):
        source.check_class_weight(2, one_batch=source.at_hand)
        assert source.read().sample_weight.tolist() == [1, 1]


@given(st.integers(10, 60), st.floats(0.05, 0.85))
def test_split_takes_the_tail(rows, fraction):
    source = open_source(
        np.arange(rows), np.arange(rows) % 2, shuffle=True, class_weight={0: 2}, batch_size=4
    )
    training, validation = source.split(fraction)
    cut = math.floor(rows * (1 - fraction))
    assert sorted(joined(training, seed=0).tolist()) == list(range(cut))
    assert joined(validation, seed=0).tolist() == list(range(cut, rows))
    assert training.peek().sample_weight[0] == 2 and validation.peek().sample_weight is None
    assert [(row, block.x[0]) for row, block in validation.scan()] == [(cut, cut)]


@pytest.mark.parametrize("y", [SORTED, SORTED[::-1], SORTED[:, None] * 1.0, np.eye(3)[SORTED], SORTED == 2])
def test_sorted_classes_are_refused(y):
    source = open_source(np.zeros(30), y)
    with pytest.raises(ValueError, match="sorted by class.*Shuffle x and y"):
        source.split(0.4, classification=True)
    assert source.split(0.4, classification=False)[0].rows == 18
    assert source.split(0.2, classification=True)[0].rows == 24


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [[0, 1] * 14 + [2, 2], np.arange(30), SORTED / 4, SORTED[:, None].repeat(4, 1)])
def test_other_targets_are_split(y):
    assert open_source(np.zeros(30), y).split(0.2, classification=True)[1].rows == 6


@pytest.mark.parametrize("y", [[0, 1] * 20 + [2] * 10, [0, 1] * 450 + [0, 2] * 20 + [1] * 60])
def test_a_common_class_that_comes_only_late_is_refused(y):
    with pytest.raises(ValueError, match=r"classes \[2\].*Shuffle"):
        open_source(np.zeros(len(y)), y).split(0.2, classification=True)


@given(st.integers(0, 10**6), st.integers(10, 3000), st.floats(1.1, 3), st.floats(0.1, 0.5))
def test_shuffled_rows_are_split_however_rare_some_classes_are(seed, rows, exponent, fraction):
    y = np.random.default_rng(seed).zipf(exponent, rows) % 5000
    training, _ = open_source(np.zeros(rows), y).split(fraction, classification=True)
    assert training.rows == math.floor(rows * (1 - fraction))


def test_impossible_splits():
    for data, fraction in [(np.ones(3), 0.9), (np.ones(3), 1.5), (iter([np.ones(3)]), 0.5)]:
        with pytest.raises(ValueError, match="validation_split"):
            open_source(data).split(fraction)


def test_sample_weights_must_fit_the_weighed_labels():
    with pytest.raises(ValueError, match="do not fit the labels"):
        weights(np.zeros((2, 3)), {0: 2}, 2, np.ones((2, 2)))

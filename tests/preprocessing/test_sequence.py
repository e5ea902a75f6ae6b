import numpy as np
import pytest

from kerasish.preprocessing import sequence

DATA, TARGETS = np.arange(60.0).reshape(30, 2), np.arange(30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling_rate": 2, "stride": 3, "reverse": True},
        {"start_index": 4, "end_index": 20, "stride": 2},
    ],
)
def test_windows_are_keras_s(theirs, options):
    ours, keras = (
        module.TimeseriesGenerator(DATA, TARGETS, 5, batch_size=4, **options)
        for module in (sequence, theirs("sequence"))
    )
    np.testing.assert_equal(list(ours), [keras[index] for index in range(len(keras))])


def test_a_shuffled_epoch_has_each_window_once():
    windows = sequence.TimeseriesGenerator(DATA, TARGETS, 5, stride=2, shuffle=True, batch_size=4)
    seen = np.concatenate([y for _, y in windows]).tolist()
    assert seen != sorted(seen) == list(range(5, 30, 2))
    with pytest.raises(ValueError, match="end_index"):
        sequence.TimeseriesGenerator(DATA, TARGETS, 30)


def test_skipgrams(theirs):
    words, keras = [1, 2, 0, 3, 4], theirs("sequence")
    true_pairs = keras.skipgrams(words, 9, 2, 0, shuffle=False)[0]
    pairs, labels = sequence.skipgrams(words, 9, 2, negative_samples=2, seed=1)
    assert sorted(pair for pair, label in zip(pairs, labels, strict=True) if label) == sorted(true_pairs)
    assert labels.count(0) == 2 * len(true_pairs)
    assert sequence.skipgrams(words, 9, 2, negative_samples=2, seed=1) == (pairs, labels)
    np.testing.assert_allclose(sequence.make_sampling_table(99, 0.01), keras.make_sampling_table(99, 0.01))


def test_targets_must_be_as_long_as_the_series():
    with pytest.raises(ValueError, match="5 steps, but `targets` has 4"):
        sequence.TimeseriesGenerator(np.ones(5), np.ones(4), 2)

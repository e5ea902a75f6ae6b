"""At their defaults, the metrics on curves equal those of the exact curve."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from kerasish import metrics


def drawn(seed, centre, spread, rows=4000, positives=40):
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) < positives
    return labels, (centre + spread * (rng.normal(size=rows) + labels)).astype("float32")


@given(st.integers(0, 99), st.floats(-30, 10), st.floats(0.1, 3))
def test_auc_of_probabilities(seed, centre, spread):
    labels, logits = drawn(seed, centre, spread)
    scores = torch.sigmoid(torch.tensor(logits)).numpy()
    assert float(metrics.AUC()(labels, scores)) == pytest.approx(sk.roc_auc_score(labels, scores), abs=0.002)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-5), (-7.5, 0.01), (0, 300), (40, 5), (-200, 30)])
def test_auc_of_crowded_or_saturated_logits(centre, spread):
    labels, logits = drawn(0, centre, spread)
    found = metrics.AUC(from_logits=True)(labels, logits)
    assert float(found) == pytest.approx(sk.roc_auc_score(labels, logits), abs=0.003)


@pytest.mark.parametrize("columns", [3, 500])
def test_auc_of_many_rare_labels(columns):
    labels, logits = (
        np.stack(part, 1) for part in zip(*(drawn(n, -9, 1, 200, 5) for n in range(columns)), strict=True)
    )
    found = metrics.AUC(multi_label=True)(labels, torch.sigmoid(torch.tensor(logits)))
    assert float(found) == pytest.approx(sk.roc_auc_score(labels, logits), abs=0.001)


def test_precision_and_recall_of_rare_positives():
    labels, logits = drawn(0, -9, 1, 100_000, 2000)
    scores = torch.sigmoid(torch.tensor(logits))
    precision, recall, _ = sk.precision_recall_curve(labels, logits)
    false_positives, true_positives, _ = sk.roc_curve(labels, logits)
    for metric, expected in [
        (metrics.AUC(curve="PR"), sk.average_precision_score(labels, logits)),
        (metrics.PrecisionAtRecall(0.3), precision[recall >= 0.3].max()),
        (metrics.RecallAtPrecision(0.1), recall[precision >= 0.1].max()),
        (metrics.SensitivityAtSpecificity(0.9), true_positives[false_positives <= 0.1].max()),
        (metrics.SpecificityAtSensitivity(0.9), 1 - false_positives[true_positives >= 0.9].min()),
    ]:
        assert float(metric(labels, scores)) == pytest.approx(expected, abs=0.002)


def test_the_default_goes_through_a_config_that_keras_reads(keras):
    record = metrics.serialize(metrics.AUC())
    assert metrics.deserialize(record).num_thresholds is None
    assert keras.metrics.deserialize(record).num_thresholds == 200

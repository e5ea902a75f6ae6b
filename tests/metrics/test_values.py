import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from kerasish import metrics
from kerasish.core import registry, tags
from tests.losses import cases

CASES = [
    ("Accuracy", "labels", {}),
    ("BinaryAccuracy", "binary", {"threshold": 0.3}),
    ("CategoricalAccuracy", "one-hot", {}),
    ("SparseCategoricalAccuracy", "sparse", {}),
    ("TopKCategoricalAccuracy", "one-hot", {"k": 2}),
    ("SparseTopKCategoricalAccuracy", "sparse", {"k": 3}),
    ("SparseTopKCategoricalAccuracy", "ranked", {"k": 2, "from_sorted_ids": True}),
    *[
        (name, "real", {})
        for name in (
            "MeanSquaredError",
            "RootMeanSquaredError",
            "MeanAbsoluteError",
            "MeanAbsolutePercentageError",
            "MeanSquaredLogarithmicError",
            "LogCoshError",
            "CosineSimilarity",
            "R2Score",
        )
    ],
    ("R2Score", "real", {"class_aggregation": "variance_weighted_average", "num_regressors": 2}),
    ("Poisson", "positive", {}),
    ("Hinge", "signs", {}),
    ("SquaredHinge", "signs", {}),
    ("CategoricalHinge", "one-hot", {}),
    ("KLDivergence", "one-hot", {}),
    ("BinaryCrossentropy", "binary", {"label_smoothing": 0.1}),
    ("CategoricalCrossentropy", "one-hot", {"from_logits": True}),
    ("SparseCategoricalCrossentropy", "sparse", {}),
    ("TruePositives", "binary", {}),
    ("TrueNegatives", "binary", {"thresholds": [0.7, 0.2, 0.4]}),
    ("FalsePositives", "binary", {"thresholds": 0.3}),
    ("FalseNegatives", "binary", {}),
    ("Precision", "binary", {"thresholds": [0.6, 0.3]}),
    ("Precision", "one-hot", {"top_k": 2}),
    ("Recall", "one-hot", {"top_k": 2, "class_id": 1, "thresholds": 0.3}),
    ("AUC", "binary", {"num_thresholds": 200}),
    (
        "AUC",
        "binary",
        {"num_thresholds": 200, "curve": "PR", "from_logits": True, "label_weights": [1, 2, 3, 4]},
    ),
    ("AUC", "binary", {"curve": "PR", "summation_method": "minoring", "thresholds": [0.6, 0.3]}),
    (
        "AUC",
        "binary",
        {
            "num_thresholds": 200,
            "multi_label": True,
            "summation_method": "majoring",
            "label_weights": [1, 2, 3, 4],
        },
    ),
    ("SensitivityAtSpecificity", "binary", {"specificity": 0.41, "num_thresholds": 200}),
    ("SpecificityAtSensitivity", "binary", {"sensitivity": 0.41, "num_thresholds": 200, "class_id": 2}),
    ("PrecisionAtRecall", "binary", {"recall": 0.41, "num_thresholds": 200}),
    ("RecallAtPrecision", "binary", {"precision": 0.41, "num_thresholds": 200}),
    ("F1Score", "one-hot", {}),
    ("F1Score", "binary", {"average": "micro", "threshold": 0.4}),
    ("FBetaScore", "one-hot", {"average": "weighted", "beta": 2.0}),
    ("IoU", "labels", {"num_classes": 4, "target_class_ids": [0, 2]}),
    ("MeanIoU", "sparse", {"num_classes": 4, "sparse_y_pred": False, "ignore_class": 1}),
    ("BinaryIoU", "binary", {"threshold": 0.4}),
    ("OneHotIoU", "one-hot", {"num_classes": 4, "target_class_ids": [1, 3]}),
    ("OneHotMeanIoU", "one-hot", {"num_classes": 4}),
]
each_case = pytest.mark.parametrize(("name", "form", "settings"), CASES)


def draw(form, shape, settings):
    if form in ("labels", "ranked"):
        y_true, scores = cases.draw("sparse", shape)
        return y_true, scores.argmax(-1) if form == "labels" else scores.argsort(-1)
    return cases.draw(form, shape, settings.get("from_logits"))


def close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), np.asarray(theirs), rtol=2e-5, atol=2e-6)


def test_the_cases_cover_every_metric():
    names = {kind.__name__ for kind in registry.members("metrics") if isinstance(kind, type)}
    assert names == {"Mean", "Sum", "MeanMetricWrapper", *(case[0] for case in CASES)}


@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")
@each_case
def test_results_and_configs_are_those_of_keras(keras, name, form, settings):
    ours, theirs = getattr(metrics, name)(**settings), getattr(keras.metrics, name)(**settings)
    close(
        metrics.get(keras.metrics.serialize(theirs))(*(batch := draw(form, (30, 4), settings))),
        theirs(*batch),
    )
    twin = keras.metrics.deserialize(json.loads(json.dumps(metrics.serialize(ours))))
    close(ours(*batch), twin(*batch))
    y_true, y_pred = draw(form, (20, 4), settings)
    weight = torch.randint(1, 4, (20, 1) if form in ("binary", "one-hot") and "IoU" not in name else (20,))
    their_weight = weight[:, None].repeat(1, 4) if name == "BinaryIoU" else weight
    close(ours(y_true.numpy(), y_pred.tolist(), weight), theirs(y_true, y_pred, their_weight))


@each_case
def test_padding_and_batch_sizes_change_nothing(name, form, settings):
    metric = getattr(metrics, name)(**settings)
    assert metric.additive and metric.higher_is_better is not None
    assert not metric.result().any()
    (y_true, y_pred), mask = draw(form, (7, 5, 4), settings), torch.rand(7, 5) > 0.4
    with torch.inference_mode():
        expected = metric(y_true[mask], y_pred[mask]).clone()
    addresses = [variable.data_ptr() for variable in metric.variables]
    metric.reset_state()
    y_true, y_pred = y_true.float(), y_pred.float()
    y_true[~mask] = y_pred[~mask] = math.nan
    y_pred.requires_grad_()
    for rows in torch.arange(7).split(3):
        metric.update_state(y_true[rows], tags.with_mask(y_pred[rows], mask[rows]))
    assert addresses == [variable.data_ptr() for variable in metric.variables]  # As a CUDA graph needs.
    assert all(v.dtype == torch.float64 and not v.requires_grad for v in metric.variables)
    for twin in (metric, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        close(twin.result(), expected)


@given(st.integers(0, 1000))
def test_against_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels, weight = np.arange(60) % 2, random.random(60)
    scores = (random.integers(70, size=60) + 30 * labels + 0.5) / 100
    for metric, oracle in [
        (metrics.Precision, sk.precision_score),
        (metrics.Recall, sk.recall_score),
        (metrics.F1Score, sk.f1_score),
    ]:
        close(metric()(labels, scores[:, None], weight), oracle(labels, scores > 0.5, sample_weight=weight))
    close(metrics.AUC()(labels, scores, weight), sk.roc_auc_score(labels, scores, sample_weight=weight))
    close(metrics.R2Score()(labels, scores, weight), sk.r2_score(labels, scores, sample_weight=weight))
    close(
        metrics.BinaryIoU([1])(labels, scores, weight),
        sk.jaccard_score(labels, scores > 0.5, sample_weight=weight),
    )


def test_r2_with_a_large_mean_and_with_constant_targets():
    y_true = torch.randn(50, dtype=torch.float64) + 1e9
    close(metrics.R2Score()(y_true, y_true + 0.5), sk.r2_score(y_true.numpy(), y_true.numpy() + 0.5))
    assert metrics.R2Score()([0.1] * 7, [0.2] * 7) == 0


def test_functions_are_those_of_keras(keras):
    for name, form in [
        ("binary", "binary"),
        ("categorical", "one-hot"),
        ("sparse_categorical", "sparse"),
        ("top_k_categorical", "one-hot"),
        ("sparse_top_k_categorical", "sparse"),
    ]:
        batch = cases.draw(form, (20, 9))
        close(
            getattr(metrics, f"{name}_accuracy")(*batch), getattr(keras.metrics, f"{name}_accuracy")(*batch)
        )


def test_mean_and_sum(keras):
    for name in ("Mean", "Sum"):
        ours, theirs = getattr(metrics, name)(), getattr(keras.metrics, name)()
        for batch in [(2.0,), (3.0, 5), (torch.rand(4, 3),), (torch.rand(3, 3), torch.rand(3))]:
            close(ours(*batch), theirs(*batch))


def test_small_values_survive_a_large_total():
    mean = metrics.Mean()
    first = mean(2.0**30)
    mean.update_state(1.0)
    assert (first, float(mean.total)) == (2**30, 2**30 + 1)


class Hits(metrics.Metric):
    def __init__(self, name="hits", **kwargs):
        super().__init__(name=name, **kwargs)
        self.hits = self.add_weight(name="hits", initializer="zeros")
        self.inner = [metrics.Mean()]

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.hits += (y_true * y_pred).sum()
        self.inner[0].update_state(y_pred)

    def result(self):
        return self.hits


def test_a_subclass():
    metric = Hits()
    assert metric(torch.ones(3), torch.ones(3, requires_grad=True)) == 3
    assert not metric.additive and not metric.hits.requires_grad
    assert [float(variable) for variable in metric.variables] == [3, 3, 3]
    metric.reset_state()
    assert [float(variable) for variable in metric.variables] == [0, 0, 0]
    assert metrics.get(metrics.serialize(Hits("other"))).name == "other"


def test_a_wrapped_function():
    def shifted(y_true, y_pred, by):
        return (y_pred - y_true).mean() + by

    metric = metrics.get(metrics.serialize(metrics.MeanMetricWrapper(shifted, by=1)))
    metric.update_state(torch.tensor([0, 1, 2]), torch.tensor([[0.0], [1.0], [2.0]]))
    assert metric([0], [[4.0]]) == 2
    assert (metric.name, metric.additive, metric.higher_is_better) == ("shifted", False, None)


@pytest.mark.parametrize(
    ("metric", "y_true", "y_pred", "message"),
    [
        (metrics.CategoricalAccuracy(), [0, 1], [[0.1, 0.9]] * 2, "sparse"),
        (metrics.SparseCategoricalAccuracy(), [[0, 1]], [[0.1, 0.9]], "one-hot"),
        (metrics.SparseCategoricalAccuracy(), [0, 1], [[0.1], [0.9]], "binary_accuracy"),
        (metrics.MeanAbsoluteError(), [0, 1], [[0.1, 0.9]] * 2, "shape"),
        (metrics.Precision(class_id=2), [[0, 1]], [[0.1, 0.9]], "class_id=2"),
        (metrics.AUC(multi_label=True, num_labels=3), [[0, 1]], [[0.1, 0.9]], "3 outputs"),
    ],
)
def test_wrong_shapes_are_refused(metric, y_true, y_pred, message):
    with pytest.raises(ValueError, match=message):
        metric(y_true, y_pred)


def test_a_result_is_not_changed_by_later_updates():
    metric = metrics.Sum(dtype="float64")
    first = metric([1, 2])
    assert metric([4]) == 7 and first == 3


@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")
def test_an_output_at_the_threshold(keras):
    for name in ("BinaryIoU", "BinaryAccuracy", "Precision", "Recall"):
        batch = torch.tensor([1.0, 1, 0, 1]), torch.tensor([0.5, 0.5, 0.25, 1])
        close(*(getattr(module, name)()(*batch) for module in (metrics, keras.metrics)))

import pytest
import torch
from sklearn import metrics as sk

from kerasish import Variable, losses, metrics
from tests.losses.cases import activated, draw

SPARSE = "sparse_categorical_crossentropy"
LOGITS = losses.BinaryCrossentropy(from_logits=True)
pytestmark = pytest.mark.filterwarnings("error")


def score(identifier, loss, y_true, y_pred):
    y_true, y_pred = (v if isinstance(v, torch.Tensor) else torch.tensor(v) for v in (y_true, y_pred))
    metric = metrics.for_output(identifier, loss and losses.as_loss(loss), y_true, y_pred)
    return float(metric(y_true, y_pred))


@pytest.mark.parametrize("identifier", ["accuracy", "acc", metrics.Accuracy])
@pytest.mark.parametrize(
    ("loss", "y_true", "y_pred", "expected"),
    [
        ("bce", [1, 0], [[0.7], [0.6]], 0.5),
        ("bce", [0.9, 0.1], [[0.7], [0.2]], 1),
        (LOGITS, [1, 0], [[0.2], [-0.2]], 1),
        (torch.nn.BCEWithLogitsLoss(), [1, 0], [0.2, -0.2], 1),
        ("bce", [[1, 1, 0, 0]], [[0.9, 0.2, 0.1, 0.1]], 0.75),
        ("bce", [[0, 1, 0]], activated(torch.tensor([[0.0, 0.1, 0.0]]), "softmax"), 1),
        ("hinge", [1, -1], [[0.2], [-0.2]], 1),
        ("categorical_crossentropy", [[0, 1, 0]], [[0.3, 0.4, 0.3]], 1),
        (SPARSE, [[1], [0]], [[0.4, 0.6]] * 2, 0.5),
        (SPARSE, [[1, 0]], [[[0.4, 0.6]] * 2], 0.5),
        (losses.SparseCategoricalCrossentropy(ignore_class=9), [1, 9], [[0.4, 0.6]] * 2, 1),
        (losses.SparseCategoricalCrossentropy(True, axis=1), [[1, 1]], [[[0.0, 2], [1, 3]]], 1),
        (torch.nn.CrossEntropyLoss(), [1, -100], [[-1.0, 2.0]] * 2, 1),
        ("mse", [1, 0], [[0.7], [0.6]], 0.5),
        ("mse", [[0, 1, 0]], [[0.3, 0.4, 0.3]], 1),
        (None, [1, 0], [[0.4, 0.6]] * 2, 0.5),
        (None, [3, 4], [3, 5], 0.5),
    ],
)
def test_accuracy_follows_the_loss(identifier, loss, y_true, y_pred, expected):
    assert score(identifier, loss, y_true, y_pred) == expected


def test_accuracy_on_quantities():
    with pytest.raises(ValueError, match="holds 21.5.*'mae'"):
        score("accuracy", "mse", [21.5, 30.0], [[20.0], [25.0]])
    with pytest.warns(UserWarning, match="not labels"):
        assert score("accuracy", "mse", [0.25, 0.75], [[0.2], [0.7]]) == 0
    with pytest.warns(UserWarning, match="not labels"):
        assert score("accuracy", "mse", [[0.3, 0.9, 0.6]], [[0.2, 0.8, 0.6]]) == 1


@pytest.mark.parametrize(
    "make",
    [
        metrics.BinaryAccuracy,
        metrics.Precision,
        metrics.Recall,
        metrics.AUC,
        metrics.BinaryIoU,
        metrics.F1Score,
        metrics.BinaryCrossentropy,
        lambda: metrics.PrecisionAtRecall(0.5),
    ],
)
def test_objects_read_logits_when_the_loss_does(make):
    y_true, scores = draw("binary", (50, 1), from_logits=True)
    assert score(make(), LOGITS, y_true, scores) == pytest.approx(float(make()(y_true, scores.sigmoid())))


def test_settings_made_for_logits_are_not_applied_twice():
    y_true, scores = draw("binary", (50, 1), from_logits=True)
    for metric, plain in [
        (metrics.BinaryAccuracy(threshold=0), metrics.BinaryAccuracy()),
        (metrics.Recall(0), metrics.Recall()),
        (metrics.AUC(from_logits=True), metrics.AUC()),
    ]:
        assert score(metric, LOGITS, y_true, scores) == float(plain(y_true, scores.sigmoid()))


def test_scores_that_no_loss_explains_are_refused_where_a_threshold_meets_them():
    with pytest.raises(ValueError, match="expects probabilities"):
        score("precision", None, [0, 1], [[-2.0], [3.0]])
    assert score("auc", None, [0, 1, 0, 1], [[-2.0], [3.0], [-5.0], [-1.0]]) == 1


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda y, z: torch.nn.functional.binary_cross_entropy_with_logits(z, y, reduction="none"), 1),
        (lambda y, z: losses.binary_focal_crossentropy(y, z, from_logits=True, label_smoothing=0.1), 1),
        (lambda y, z: (1 - (2 * y - 1) * z).relu(), 1),
        (lambda y, p: (y - p) ** 2, 0.75),
        (lambda y, p: 1 - 2 * (y * p).sum() / (y.sum() + p.sum()), 0.75),
        (lambda y, p: -(y * p.log() + (1 - y) * (1 - p).log()), 0.75),
    ],
)
def test_your_own_loss_shows_whether_it_takes_logits(loss, expected):
    assert score("accuracy", loss, [1.0, 0, 1, 0], [[0.2], [-0.2], [3.0], [-1.0]]) == expected


def test_your_own_loss_on_class_logits():
    labels, scores = draw("one-hot", (60, 4), from_logits=True)
    expected = sk.precision_score(labels.numpy().ravel(), scores.softmax(-1).numpy().ravel() > 0.5)
    found = score("precision", lambda y, z: -(y * z.log_softmax(-1)).sum(-1), labels, scores)
    assert found == pytest.approx(expected)


def test_labels_of_one_and_minus_one_are_split_at_zero():
    assert score("accuracy", "mse", [1.0, -1, -1, 1], [[0.2], [-0.2], [0.3], [0.9]]) == 0.75


def test_labels_and_scores_for_metrics_that_take_neither():
    labels, scores = draw("sparse", (60, 4), from_logits=True)
    loss, best = losses.SparseCategoricalCrossentropy(True), scores.argmax(-1)
    for metric, oracle in [(metrics.F1Score("macro"), sk.f1_score), (metrics.MeanIoU(4), sk.jaccard_score)]:
        assert score(metric, loss, labels, scores) == pytest.approx(oracle(labels, best, average="macro"))
    assert score("ce", loss, labels, scores) == pytest.approx(float(loss(labels, scores)))
    assert score(metrics.MeanIoU(2), "bce", [[0, 1]], [[0.2, 0.8]]) == 1
    with pytest.raises(ValueError, match="holds 255"):
        score(metrics.MeanIoU(4), None, [255], [[0.1, 0.2, 0.3, 0.4]])


def test_names_and_objects():
    def mine(y_true, y_pred):
        return y_pred

    batch, own = draw("binary"), metrics.AUC(name="area")
    identifiers = [
        "acc",
        "mae",
        "AUC",
        "crossentropy",
        "huber",
        "dice",
        metrics.binary_accuracy,
        losses.log_cosh,
        mine,
        own,
    ]
    made = [metrics.for_output(identifier, losses.as_loss("bce"), *batch) for identifier in identifiers]
    assert [m.name for m in made] == [*identifiers[:6], "binary_accuracy", "log_cosh", "mine", "area"]
    assert [m.name for m in made if not m.additive] == ["dice", "mine"]
    assert made[-1] is own
    assert type(metrics.get("mse")) is metrics.MeanSquaredError
    assert metrics.get("cosine_similarity")([[1.0, 0.0]], [[2.0, 0.0]]) == 1


def test_a_divergence_reads_logits_as_the_loss_does():
    y_true, scores = draw("one-hot", from_logits=True)
    found = score("kld", losses.CategoricalCrossentropy(from_logits=True), y_true, scores)
    assert found == pytest.approx(score("kld", "categorical_crossentropy", y_true, scores.softmax(-1)))


def test_trying_a_loss_leaves_its_state_alone():
    tracker, calls = metrics.Mean(), Variable(0.0, trainable=False)

    def watched(y_true, y_pred):
        calls.assign_add(1)
        tracker.update_state(y_pred)
        return (1 - (2 * y_true - 1) * y_pred).relu()

    assert score("accuracy", watched, [1.0, 0], [[0.2], [-0.2]]) == 1
    assert (float(calls), float(tracker.count)) == (0, 0)

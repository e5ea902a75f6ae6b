"""Every built-in loss with settings, and data that suits it."""

import pytest
import torch
import torch.nn.functional as F

from kerasish.core import tags


def activated(scores, activation):
    outputs = scores.sigmoid() if activation == "sigmoid" else scores.softmax(-1)
    return tags.with_logits(outputs, tags.Logits(scores, activation))


def draw(form, shape=(6, 4), from_logits=False):
    """Return (y_true, y_pred) in float32."""
    scores, labels = torch.randn(shape), torch.randint(shape[-1], shape[:-1])
    bits = (torch.rand(shape) > 0.5).float()
    if form == "real":
        return torch.randn(shape), scores
    if form == "positive":
        return torch.rand(shape) * 3, scores.exp()
    if form == "signs":
        return bits * 2 - 1, scores
    if form == "binary":
        return bits, scores if from_logits else scores.sigmoid()
    y_true = labels if form == "sparse" else F.one_hot(labels, shape[-1]).float()
    return y_true, scores if from_logits else scores.softmax(-1)


CASES = [
    ("MeanSquaredError", "real", {}),
    ("MeanAbsoluteError", "real", {}),
    ("MeanAbsolutePercentageError", "real", {}),
    ("MeanSquaredLogarithmicError", "real", {}),
    ("Huber", "real", {"delta": 0.7}),
    ("LogCosh", "real", {}),
    ("CosineSimilarity", "real", {}),
    ("Poisson", "positive", {}),
    ("Hinge", "signs", {}),
    ("SquaredHinge", "binary", {}),
    ("CategoricalHinge", "one-hot", {}),
    ("KLDivergence", "one-hot", {}),
    ("BinaryCrossentropy", "binary", {}),
    ("BinaryCrossentropy", "binary", {"from_logits": True, "label_smoothing": 0.2}),
    ("BinaryFocalCrossentropy", "binary", {}),
    ("BinaryFocalCrossentropy", "binary", {"label_smoothing": 0.2}),
    ("BinaryFocalCrossentropy", "binary", {"from_logits": True, "apply_class_balancing": True, "gamma": 0.5}),
    ("CategoricalCrossentropy", "one-hot", {}),
    ("CategoricalCrossentropy", "one-hot", {"from_logits": True, "label_smoothing": 0.2}),
    ("CategoricalFocalCrossentropy", "one-hot", {"alpha": [0.1, 0.2, 0.3, 0.4], "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "sparse", {}),
    ("SparseCategoricalCrossentropy", "sparse", {"from_logits": True, "ignore_class": 1}),
    ("SparseCategoricalCrossentropy", "sparse", {"from_logits": True, "label_smoothing": 0.2}),
    ("SparseCategoricalFocalCrossentropy", "sparse", {"alpha": [0.1, 0.2, 0.3, 0.4], "ignore_class": 0}),
    ("Dice", "binary", {"axis": -1}),
    ("Tversky", "binary", {"alpha": 0.3, "beta": 0.8, "axis": -1}),
]
each_case = pytest.mark.parametrize(("name", "form", "settings"), CASES)

"""A discriminator that is frozen inside a stacked model, and trains in its own calls."""

import numpy as np
import pytest
from torch import nn

from kerasish import Input, Sequential, layers

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
LABELS = X[:, :1] > 0


def gan(*first):
    discriminator = Sequential([Input((4,)), *first, layers.Dense(1, "sigmoid")])
    discriminator.compile("adam", "binary_crossentropy")
    discriminator.trainable = False
    stacked = Sequential([Input((4,)), layers.Dense(4), discriminator])
    stacked.compile("adam", "binary_crossentropy")
    return discriminator, stacked


def moved_by(model, watched):
    before = watched.get_weights()
    model.train_on_batch(X, LABELS)
    return [not np.array_equal(*pair) for pair in zip(before, watched.get_weights(), strict=True)]


@pytest.mark.parametrize("toggles", [False, True])
def test_what_was_frozen_before_compile_stays_frozen(toggles):
    discriminator, stacked = gan(
        nn.Linear(4, 4).requires_grad_(False) if not toggles else layers.Identity(), nn.BatchNorm1d(4)
    )
    fixed = [] if toggles else [False, False]
    for _ in range(2):
        discriminator.trainable = toggles
        assert moved_by(discriminator, stacked) == [False, False, *fixed] + [True] * 7
        discriminator.trainable = False
        assert moved_by(stacked, stacked) == [True, True, *fixed] + [False] * 7


def test_alternating_calls_survey_each_model_once():
    models = gan()
    surveys = []
    for model in models * 3:
        model.train_on_batch(X, LABELS)
        surveys.append(model.recordings.assumptions)
    assert surveys[2:4] == surveys[4:]


def test_a_discriminator_left_trainable_is_reported():
    discriminator, stacked = gan()
    discriminator.trainable = True
    discriminator.train_on_batch(X, LABELS)
    with pytest.warns(UserWarning, match="trains it too"):
        assert moved_by(stacked, discriminator) == [True, True]

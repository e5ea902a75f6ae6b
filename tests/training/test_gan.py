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
        surveys.append(model.kerasish_trainer.jit._assumptions)
    assert surveys[2:4] == surveys[4:]


@pytest.mark.parametrize("compiles_last", [False, True])
def test_a_discriminator_left_trainable_trains_only_in_its_own_calls(compiles_last):
    discriminator, stacked = gan(layers.BatchNormalization())
    discriminator.trainable = True
    if compiles_last:
        discriminator.compile("adam", "binary_crossentropy")
        assert moved_by(stacked, stacked) == [True, True] + [False] * 6
    for _ in range(2):
        assert moved_by(discriminator, stacked) == [False, False] + [True] * 6
        assert moved_by(stacked, stacked) == [True, True] + [False] * 6
    assert discriminator.trainable and len(discriminator.trainable_weights) == 4


def test_a_thaw_that_could_be_meant_for_either_model_is_refused():
    discriminator, stacked = gan()
    discriminator.trainable = True
    with pytest.raises(ValueError, match="compile that again.*discriminator"):
        stacked.train_on_batch(X, LABELS)
    stacked.compile("adam", "binary_crossentropy")
    assert all(moved_by(stacked, stacked))


def test_a_compiled_base_that_is_thawed_for_fine_tuning_trains():
    base, stacked = gan()
    for model in (base, stacked):
        model.train_on_batch(X, LABELS)
    base.trainable = True
    assert all(moved_by(stacked, stacked))
    base.train_on_batch(X, LABELS)
    with pytest.raises(ValueError, match="compile that again"):
        stacked.train_on_batch(X, LABELS)


def test_a_discriminator_that_is_compiled_through_a_wrapper():
    discriminator = Sequential([Input((4,)), layers.Dense(1)])
    wrapper, stacked = Sequential([discriminator]), Sequential([Input((4,)), layers.Dense(4), discriminator])
    wrapper.compile("sgd", "mse")
    discriminator.trainable = False
    stacked.compile("sgd", "mse")
    discriminator.trainable = True
    assert moved_by(wrapper, stacked) == [False, False, True, True]
    assert moved_by(stacked, stacked) == [True, True, False, False]


def test_two_stacks_of_the_same_parts_each_train_their_own():
    generator, critic = (Sequential([Input((4,)), layers.Dense(units)]) for units in (4, 1))
    stacks = []
    for trained, frozen in [(critic, generator), (generator, critic)]:
        trained.trainable, frozen.trainable = True, False
        stacks.append(Sequential([Input((4,)), generator, critic]))
        stacks[-1].compile("sgd", "mse")
    for _ in range(2):
        assert moved_by(stacks[0], stacks[0]) == [False, False, True, True]
        assert moved_by(stacks[1], stacks[0]) == [True, True, False, False]

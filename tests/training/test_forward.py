"""`predict` and `evaluate` give eager results by every route."""

import concurrent.futures
import math

import numpy as np
import pytest
import torch

import kerasish
from kerasish import layers, ops
from kerasish.training.jit import forward
from tests.layers.contract import assert_close

TOKENS = np.random.default_rng(0).integers(0, 5, (1100, 6))


def tagger(**options):
    kerasish.utils.set_random_seed(0)
    model = kerasish.Sequential(
        [
            kerasish.Input((6,)),
            layers.Embedding(5, 4, mask_zero=True),
            layers.GRU(3, return_sequences=True),
            layers.Dense(5, "softmax", kernel_regularizer="l2", **options),
        ]
    )
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize("activity_regularizer", [None, "l2"])
def test_generated_code_over_a_whole_set(batch_size, activity_regularizer, monkeypatch):
    model = tagger(activity_regularizer=activity_regularizer)
    expected = model.predict_on_batch(TOKENS), model.test_on_batch(TOKENS, TOKENS)
    monkeypatch.setattr(forward, "_WORK_TO_GENERATE_CODE", 0)
    assert_close(model.predict(TOKENS, batch_size), expected[0])
    assert_close(model.evaluate(TOKENS, TOKENS, batch_size, verbose=0), expected[1])
    recorded = [step for step, _ in model.kerasish_trainer.jit.forward._steps.values() if step is not None]
    assert len(recorded) == (activity_regularizer is None)


@pytest.mark.parametrize("generates", [False, True])
def test_a_users_metric_gets_each_batch_with_its_mask(generates, monkeypatch):
    def size_of_the_batch(y_true, y_pred):
        """Padding would add to it."""
        return torch.full(y_pred.shape[:2], len(y_pred)) + 100.0 * (y_true == 0)

    model, tokens = tagger(), TOKENS[:200]
    model.compile("sgd", model.loss, metrics=[size_of_the_batch])
    monkeypatch.setattr(forward, "_WORK_TO_GENERATE_CODE", 0 if generates else math.inf)
    assert model.evaluate(tokens, tokens, 10, verbose=0)[1] == pytest.approx(10)


def test_one_row_follows_every_change():
    model = tagger()
    changes = [
        lambda: model.set_weights([weight + 0.1 for weight in model.get_weights()]),
        lambda: setattr(model.layers[2], "activation", kerasish.activations.tanh),
        lambda: setattr(model.layers[2].bias, "data", model.layers[2].bias.data + 1),
        lambda: model.layers[1].register_forward_hook(lambda layer, inputs, outputs: -outputs),
        lambda: model.pop(),
    ]
    for change in changes:
        before = model.predict(TOKENS[:1])
        change()
        assert_close(model.predict(TOKENS[:1]), model(TOKENS[:1]))
        assert before.shape != model(TOKENS[:1]).shape or not np.allclose(before, model.predict(TOKENS[:1]))


def test_threads_can_share_a_model():
    model = tagger()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: model.predict(row[None])[0], TOKENS))
    assert_close(np.stack(rows), model(TOKENS))


def test_a_graph_that_mixes_rows_keeps_its_batches():
    inputs = kerasish.Input((6,))
    centred = kerasish.Model(inputs, inputs - ops.mean(inputs, axis=0)).predict(TOKENS)
    assert_close(centred[:32], TOKENS[:32] - TOKENS[:32].mean(0))


def test_a_repeated_row_is_checked_like_the_first():
    model, row = tagger(), TOKENS[:1].astype("float32")
    first = model.predict(row)
    assert_close(model.predict(row), first, 0)
    assert not np.shares_memory(model.predict(row), first)
    for value, message in ((np.nan, "the id nan"), (5, "input_dim")):
        row[0, 2] = value
        with pytest.raises(ValueError, match=message):
            model.predict(row)

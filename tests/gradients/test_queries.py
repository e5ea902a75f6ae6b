import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kerasish import Input, Model, gradients, layers, ops
from kerasish.core import tree
from kerasish.layers import Dense
from tests.gradients.helpers import normal, stack
from tests.layers.contract import all_cases, assert_close


def attention():
    inputs = Input((3, 2))
    return Model(inputs, Dense(1)(layers.Flatten()(layers.MultiHeadAttention(1, 2)(inputs, inputs))))


sequence_models = pytest.mark.parametrize(
    "make",
    [
        lambda: stack(layers.LSTM(2), Dense(1), shape=(3, 2)),
        lambda: stack(layers.Bidirectional(layers.GRU(1)), Dense(1), shape=(3, 2)),
        lambda: stack(layers.SimpleRNN(2), layers.LayerNormalization(), Dense(1), shape=(3, 2)),
        attention,
    ],
    ids=["lstm", "gru", "rnn", "attention"],
)


def test_closed_forms_of_a_linear_model():
    model, x, y = stack(Dense(1, use_bias=False)).double(), normal(6, 4), normal(6, 1, seed=1)
    (w,), weights = model.get_weights(), np.arange(6.0)
    errors = x @ w - y
    with torch.inference_mode():
        assert_allclose(gradients.weight_gradients(model, x, y, weights)[0], x.T * weights @ errors / 6)
    assert_allclose(gradients.input_gradients(model, x, y, loss="mse"), 2 * errors @ w.T / 6)
    assert_allclose(gradients.per_sample_gradients(model, x, y)[0], (x * errors)[..., None])
    assert_allclose(gradients.hessian(model, x, y), x.T @ x / 6)
    assert_allclose(gradients.saliency(model, x), np.tile(abs(w.T), (6, 1)))
    assert_allclose(
        gradients.integrated_gradients(model, x, baseline=x[::-1], batch_size=4), (x - x[::-1]) * w.T
    )


def assert_rows_match(model, *data, **options):
    each = gradients.per_sample_gradients(model, *data, **options)
    for row in (0, len(each[0]) - 2, len(each[0]) - 1):
        alone = tree.map_structure(lambda part, row=row: part[row : row + 1], data)
        assert_close([rows[row] for rows in each], gradients.weight_gradients(model, *alone, **options), 1e-4)


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "stateful" not in case.label], ids=lambda case: case.id
)
def test_samples_through_every_layer(case):
    inner = case.model()
    outputs = tree.flatten(inner(inner.inputs))[0]
    if outputs.dtype != "string":
        model = Model(inner.inputs, Dense(1)(outputs))
        x = case.data()
        assert_rows_match(model, x, np.ones(tuple(model(x).shape)), loss="mse")


@pytest.mark.parametrize("rows", [65, 70])
def test_samples_with_penalties_and_shared_or_frozen_weights(rows):
    shared, inputs = Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1"), Input((4,))
    hidden = Dense(4, trainable=False)(shared(shared(inputs)))
    data = normal(rows, 4), np.arange(rows) % 3, np.arange(rows) + 1.0
    assert_rows_match(Model(inputs, Dense(3, "softmax")(hidden)), *data)
    assert_rows_match(Model(inputs, Dense(3, "softmax")(hidden * shared.bias)), *data)
    kernel = shared.kernel
    model = stack(shared, shared, stack(shared), tied := Dense(4), Dense(3, "softmax"))
    tied.kernel = kernel
    assert_rows_match(model, *data)
    assert shared.kernel is tied.kernel is kernel


def test_samples_share_a_pass_unless_they_draw_noise(monkeypatch):
    inputs, x, passes = Input((40,)), np.ones((3, 40)), []
    noisy = Model(inputs, Dense(1)(layers.Dropout(0.5)(inputs, training=True)))
    first, second, _ = gradients.per_sample_gradients(noisy, x, normal(3))[0] == 0
    assert (first != second).any()
    loss = gradients.batch.Batch.loss
    monkeypatch.setattr(gradients.batch.Batch, "loss", lambda batch: passes.append(batch.rows) or loss(batch))
    for activation, expected in (("tanh", []), (lambda x: x * 2, [1, 1, 1])):
        gradients.per_sample_gradients(stack(Dense(1, activation)), normal(3, 4), normal(3))
        assert passes == expected


@sequence_models
def test_hessian_and_samples_through_fused_kernels(make):
    model, x, y = make(), normal(4, 3, 2), normal(4)
    single = gradients.hessian(model, x, y)
    each = gradients.per_sample_gradients(model, x, y)
    for rows, whole in zip(each, gradients.weight_gradients(model, x, y), strict=True):
        assert_allclose(rows.mean(0), whole, atol=1e-5)
    start = model.double().get_weights()
    direction = [normal(*w.shape, seed=seed) for seed, w in enumerate(start)]

    def moved(step):
        model.set_weights([w + step * d for w, d in zip(start, direction, strict=True)])
        return np.concatenate([g.ravel() for g in gradients.weight_gradients(model, x, y)])

    expected = (moved(1e-6) - moved(-1e-6)) / 2e-6
    product = single @ np.concatenate([d.ravel() for d in direction])
    assert_allclose(product, expected, atol=1e-3 * abs(expected).max())


@sequence_models
def test_saliency_through_fused_kernels(make):
    model, x, direction = make(), normal(4, 3, 2), normal(4, 3, 2, seed=1)
    found = (gradients.saliency(model, x, signed=True) * direction).sum((1, 2))
    ahead, behind = (model.double().predict(x + step * direction)[:, 0] for step in (1e-6, -1e-6))
    assert_allclose(found, (ahead - behind) / 2e-6, atol=1e-4)


@pytest.mark.parametrize("target", [None, 2, [0, 1, 2, 0, 1]])
def test_integrated_gradients_add_up(target):
    model, x = stack(Dense(5, "tanh"), layers.Dropout(0.5), Dense(3, "softmax")).double(), normal(5, 4)
    ends = model.predict(x)
    change = (ends - model.predict(0 * x))[range(5), ends.argmax(1) if target is None else target]
    assert_allclose(gradients.integrated_gradients(model, x, target, steps=20, batch_size=3).sum(1), change)


def test_logits_pixels_and_named_inputs_and_outputs():
    pixels, ids = Input((4,), name="pixels"), Input((1,), dtype="int32", name="ids")
    head = Dense(3, "softmax", name="kind")
    joined = ops.concatenate([pixels, layers.Flatten()(layers.Embedding(3, 1)(ids))], axis=-1)
    model = Model([pixels, ids], [Dense(1)(pixels), head(joined)])
    x = {"ids": np.array([[1], [2]]), "pixels": np.ones((2, 4), "uint8")}
    found = gradients.saliency(model, x, 1, output="kind", logits=True, signed=True)
    assert found["ids"] is None
    assert_allclose(found["pixels"][0], head.kernel.numpy()[:4, 1])
    baseline = {"pixels": -1, "ids": None}
    spread = gradients.integrated_gradients(model, x, 1, baseline=baseline, output=1, logits=True, steps=1)
    assert_allclose(spread["pixels"], 2 * found["pixels"])
    with pytest.raises(ValueError, match="`output` must be one of"):
        gradients.saliency(model, x)


def test_words_through_their_embedding():
    model = stack(layers.Embedding(5, 3, mask_zero=True, name="words"), layers.LSTM(2), Dense(1), shape=(4,))
    ids = np.array([[1, 2, 0, 0], [4, 3, 2, 1]])
    found = gradients.integrated_gradients(model, ids, layer="words", steps=5)
    assert found.shape == (2, 4, 3) and not found[0, 2:].any()
    scores = model.predict(ids)
    model.layers[0].embeddings.assign(np.zeros((5, 3)))
    assert_allclose(found.sum((1, 2)), (scores - model.predict(ids))[:, 0], atol=1e-6)


def test_training_mode_leaves_no_trace():
    model = stack(layers.BatchNormalization(), layers.Dropout(0.5), Dense(1))
    before, state, data = model.get_weights(), torch.get_rng_state(), (normal(8, 4), normal(8))
    noisy = gradients.weight_gradients(model, *data, training=True)
    assert not np.allclose(noisy[0], gradients.weight_gradients(model, *data)[0])
    np.testing.assert_equal(model.get_weights(), before)
    assert torch.equal(state, torch.get_rng_state()) and not model.training


def test_bad_input():
    model, x = stack(Dense(3)), normal(2, 4)
    words = layers.Embedding(5, 3)
    for call, message in [
        (lambda: gradients.hessian(model, x, [0, 1], max_weights=9), "at most 9 weights, but got 15.*1.8 kB"),
        (lambda: gradients.weight_gradients(model, x), "no loss"),
        (lambda: gradients.weight_gradients(model, iter([(x, x)])), "arrays or tensors"),
        (lambda: gradients.weight_gradients(words, x), "Expected a Model"),
        (lambda: gradients.saliency(model, x, 3), "from 0 to 2"),
        (lambda: gradients.saliency(model, x, logits=True), "sigmoid or a softmax"),
        (lambda: gradients.saliency(model, x, layer="nowhere"), "nowhere"),
        (lambda: gradients.saliency(Model(i := Input((2,), dtype="int32"), words(i)), [[1, 2]]), "`layer`"),
        (lambda: gradients.integrated_gradients(model, x, baseline=[1, 2, 3]), "does not fit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_layer_can_be_given_in_place_of_its_name():
    model = stack(Dense(3), Dense(1))
    found = gradients.saliency(model, normal(1, 4), layer=model.layers[0], signed=True)
    assert_allclose(found, model.layers[1].kernel.numpy().T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda x: gradients.weight_gradients(stack(Dense(4, trainable=False)), x, x),
            "no trainable weights",
        ),
        (lambda x: gradients.saliency(twice(), x, layer="shared"), "called once"),
        (lambda x: gradients.check_gradients(torch.sin, x, loss="mse"), "apply to models"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(normal(3, 4))


def twice():
    inputs, shared = Input((4,)), Dense(4, name="shared")
    return Model(inputs, shared(shared(inputs)))

"""The expected values are those of `tensorflow.keras.backend`, kept as formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import kerasish
from kerasish import backend, layers
from kerasish.core import tags

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.normal(size=(2, 3, 4)).astype("float32") for _ in range(2))
P = np.exp(A) / np.exp(A).sum(-1, keepdims=True)
T = np.eye(4, dtype="float32")[B.argmax(-1)]
IMAGES = A[..., None]
# Of the paths through two steps, "0 0", "0 -" and "- 0" spell the label 0.
SPELT = P[:, 0, 0] * (P[:, 1, 0] + P[:, 1, 3]) + P[:, 0, 3] * P[:, 1, 0]
CASES = [
    ("sqrt", (A,), np.sqrt(A.clip(0))),
    ("pow", (A, 2), A**2),
    ("mean", (A > 0, -1), (A > 0).mean(-1)),
    ("sum", (A, 1, True), A.sum(1, keepdims=True)),
    ("std", (A, 1), A.std(1)),
    ("clip", (A, 0.1, None), A.clip(0.1)),
    ("relu", (A, 0.1, 0.5), np.where(A > 0, A.clip(max=0.5), 0.1 * A)),
    ("hard_sigmoid", (A,), (0.2 * A + 0.5).clip(0, 1)),
    ("l2_normalize", (A,), A / np.sqrt((A**2).sum())),
    ("argmax", (A,), A.argmax(-1)),
    ("argmin", (A,), A.argmin(-1)),
    ("cumsum", (A,), A.cumsum(0)),
    ("cumprod", (A,), A.cumprod(0)),
    ("concatenate", ([A, B],), np.concatenate([A, B], -1)),
    ("expand_dims", (A,), IMAGES),
    ("permute_dimensions", (A, (1, 0, 2)), A.swapaxes(0, 1)),
    ("transpose", (A,), A.T),
    ("flatten", (A,), A.ravel()),
    ("batch_flatten", (A,), A.reshape(2, 12)),
    ("tile", (A, (1, 2, 1)), np.tile(A, (1, 2, 1))),
    ("repeat", (A[0], 2), np.stack([A[0], A[0]], 1)),
    ("repeat_elements", (A, 2, 1), A.repeat(2, 1)),
    ("reverse", (A, 1), A[:, ::-1]),
    ("gather", (A, [1, 1]), A[[1, 1]]),
    ("in_top_k", (A[0], [0, 1, 2], 1), A[0].argmax(1) == [0, 1, 2]),
    ("switch", (A[..., 0] > 0, A, B), np.where(A[..., :1] > 0, A, B)),
    ("constant", (2, None, (1, 2)), [[2, 2]]),
    ("constant", ([1, 2],), [1, 2]),
    ("zeros", ((2,),), [0, 0]),
    ("eye", (2,), np.eye(2)),
    ("cast_to_floatx", (torch.ones(1).long(),), [1]),
    ("dot", (A, B.swapaxes(1, 2)), np.tensordot(A, B.swapaxes(1, 2), (-1, -2))),
    ("batch_dot", (A, B.swapaxes(1, 2)), A @ B.swapaxes(1, 2)),
    ("batch_dot", (A, B, 1), A.swapaxes(1, 2) @ B),
    ("batch_dot", (A[0], B[0]), (A[0] * B[0]).sum(1, keepdims=True)),
    ("batch_dot", (A, B[:, 0], (2, 1)), (A * B[:, :1]).sum(2)),
    ("pool2d", (IMAGES, (1, 2)), np.maximum(IMAGES[:, :, 1:], IMAGES[:, :, :-1])),
    ("conv2d", (IMAGES, np.ones((1, 2, 1, 1), "float32")), IMAGES[:, :, 1:] + IMAGES[:, :, :-1]),
    ("binary_crossentropy", (T, P), -T * np.log(P) - (1 - T) * np.log(1 - P)),
    ("binary_crossentropy", (T, A, True), np.log1p(np.exp(A)) - T * A),
    ("categorical_crossentropy", (T, 2 * P), -(T * np.log(P)).sum(-1)),
    ("sparse_categorical_crossentropy", (B.argmax(-1), A, True), -(T * np.log(P)).sum(-1)),
    ("ctc_batch_cost", ([[0], [0]], P, [[2], [2]], [[1], [1]]), -np.log(SPELT)[:, None]),
]


@pytest.mark.parametrize("name, args, expected", CASES, ids=[case[0] for case in CASES])
def test_values(name, args, expected):
    result = backend.get_value(getattr(backend, name)(*args))
    assert result.shape == np.shape(expected)
    assert_allclose(result, expected, atol=1e-5)


def test_symbolic_tensors_and_function():
    x = kerasish.Input((3, 4))
    hidden = layers.Dense(2)(backend.batch_flatten(backend.l2_normalize(backend.batch_dot(x, x, 2), -1)))
    assert backend.int_shape(hidden) == (None, 2) and backend.is_keras_tensor(hidden)
    expected = kerasish.Model(x, hidden).predict(A)
    (result,) = backend.function([x], [hidden])([A])
    assert_allclose(result, expected, atol=1e-6)
    assert_allclose(backend.function(x, hidden)(A), expected, atol=1e-6)
    with pytest.raises(TypeError, match="symbolic"):
        backend.gradients(hidden, x)


def test_variables_and_gradients():
    weight = backend.variable([1, 2])
    backend.set_value(weight, [3, 4])
    assert backend.gradients(backend.square(weight), [weight])[0].tolist() == [6, 8]
    optimizer = kerasish.optimizers.SGD(0.5)
    backend.set_value(optimizer.learning_rate, backend.get_value(optimizer.learning_rate) / 2)
    assert backend.eval(optimizer.learning_rate) == 0.25


def test_a_saturated_unit_keeps_its_gradient():
    score = torch.tensor([40.0], requires_grad=True)
    backend.binary_crossentropy(0.0, backend.sigmoid(score)).backward()
    assert score.grad.item() == 1


def test_a_class_that_is_ruled_out_adds_nothing():
    assert backend.categorical_crossentropy([1.0, 0.0], [0.0, -np.inf], from_logits=True).item() == 0


def test_a_crossentropy_in_a_graph_keeps_the_mask():
    ids = kerasish.Input((3,), dtype="int64")
    shares = kerasish.layers.Dense(3, "softmax")(kerasish.layers.Embedding(3, 2, mask_zero=True)(ids))
    model = kerasish.Model(ids, backend.sparse_categorical_crossentropy(ids, shares))
    assert tags.get_mask(model(np.array([[1, 2, 0]]))).tolist() == [[True, True, False]]


def test_a_seed_starts_a_sequence():
    draws = []
    for _ in range(2):
        kerasish.utils.set_random_seed(0)
        draws.append([backend.random_normal((2,), seed=7).tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_several_variables_at_once():
    weights = [backend.zeros((2,)), backend.zeros((1, 3))]
    backend.batch_set_value(zip(weights, ([1, 2], [[3, 4, 5]]), strict=True))
    assert [value.tolist() for value in backend.batch_get_value(weights)] == [[1, 2], [[3, 4, 5]]]
    assert backend.count_params(A) == 24


@pytest.mark.parametrize(
    ("name", "args", "low", "mean", "high"),
    [
        ("truncated_normal", ((4000,), 1, 0.5), 0, 1, 2),
        ("random_uniform", ((4000,), 2, 3), 2, 2.5, 3),
        ("random_bernoulli", ((4000,), 0.2), 0, 0.2, 1),
        ("dropout", (torch.ones(4000), 0.2), 0, 1, 1.25),
    ],
)
def test_draws(name, args, low, mean, high):
    draws = getattr(backend, name)(*args, seed=1)
    assert_allclose([draws.min(), draws.mean(), draws.max()], [low, mean, high], atol=0.05)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [("repeat", (A, 2), "repeat_elements"), ("batch_dot", (A, B, 0), "after the batch's")],
)
def test_mistakes(name, args, message):
    with pytest.raises(ValueError, match=message):
        getattr(backend, name)(*args)

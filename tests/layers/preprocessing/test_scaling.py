from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader, TensorDataset

from kerasish import Input, Model, Sequential, Variable, config, layers, models
from tests.layers.contract import assert_close

X = np.random.default_rng(0).normal([1e6, -2, 0], [0.5, 3, 1], (50, 3))
KINDS = {
    "array": lambda: X,
    "lists": X.tolist,
    "frame": lambda: pd.DataFrame(X),
    "sparse": lambda: scipy.sparse.csr_matrix(X),
    "generator": lambda: ((X[i : i + 7], np.zeros(len(X[i : i + 7]))) for i in range(0, 50, 7)),
    "loader": lambda: DataLoader(TensorDataset(torch.tensor(X)), batch_size=8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_adapt_is_accurate_for_every_kind_of_data(kind):
    layer = layers.Normalization()
    layer.adapt(KINDS[kind]())
    np.testing.assert_allclose(layer.mean, X.mean(0, keepdims=True), rtol=1e-7)
    np.testing.assert_allclose(layer.variance, X.var(0, keepdims=True), rtol=1e-7)
    assert layer.count == 50 and layer.get_config()["mean"] is None


@pytest.mark.parametrize("axis", [-1, 1, (2, 1), None])
@pytest.mark.parametrize("invert", [False, True])
def test_adapt_matches_keras(keras, axis, invert):
    x = np.random.normal(3, 2, (9, 2, 3, 4)).astype("float32")
    ours, theirs = (library.Normalization(axis, invert=invert) for library in (layers, keras.layers))
    ours.adapt(x), theirs.adapt(x)
    assert_close([ours(x), ours.mean, *ours.weights[:2]], [theirs(x), theirs.mean, *theirs.get_weights()[:2]])
    assert [w.name for w in ours.weights] == [w.name for w in theirs.weights]


def test_steps_end_an_endless_stream_and_a_vector_is_one_feature():
    layer = layers.Normalization()
    layer.adapt((np.array([i, i + 1]) for i in range(0, 10**9, 2)), steps=2)
    assert_close(layer(np.array([1.5, 4.0])), np.array([0, 2.5 / 1.25**0.5]))


class Subclassed(Model):
    def __init__(self):
        super().__init__()
        self.dense, self.scaler = layers.Dense(3), layers.Normalization()

    def call(self, x):
        return self.scaler(self.dense(x))


@pytest.mark.parametrize("make", [Subclassed, lambda: Sequential([layers.Normalization()])])
def test_a_model_refuses_to_run_without_statistics_but_builds_and_loads(make):
    model, x = make(), X[:, [1, 2, 1]]
    model.compile("sgd", "mse")
    for run in (lambda: model.fit(x, x), lambda: model.evaluate(x, x), lambda: model.predict(x)):
        with pytest.raises(ValueError, match="no statistics.*adapt"):
            run()
    with pytest.warns(UserWarning, match="no statistics"):
        before = model(x)
    for call in (model, layers.Normalization(), layers.IntegerLookup()):
        with pytest.raises(ValueError, match="no (statistics|vocabulary).*adapt"):
            call(x)
    model.set_weights(
        [*model.get_weights()[:-3], np.ones(3), np.full(3, 4.0), 0]
    )  # Keras leaves the count 0.
    assert_close(model.predict(x, verbose=0), (before - 1) / 2)


def adapted(data, **options):
    layer = layers.Normalization(**options)
    layer.adapt(data)
    return layer


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: adapted(pd.DataFrame({"a": [1, 2], "b": [1, np.nan]})), "NaN in x at row 1, column 'b'"),
        (lambda: adapted(iter([])), "no data"),
        (lambda: adapted({"a": X}), "one input"),
        (lambda: adapted(["a"]), "needs numbers"),
        (lambda: adapted(X, axis=0), "batch axis"),
        (lambda: adapted(X * 1e30), "too large"),
        (lambda: adapted(X, mean=0, variance=1), "cannot be adapted"),
        (lambda: adapted(X)(X[:, :1]), "expects size 3"),
        (lambda: adapted(X[:, :1])(X), "expects size 1"),
        (lambda: adapted(X).adapt(X[:, :2]), "expects size 3"),
        (lambda: layers.Normalization(mean=0), "both"),
        (lambda: layers.Normalization(mean=[0, 1], variance=1), "one shape"),
        (lambda: layers.Normalization(mean=0, variance=-1), "negative"),
        (lambda: layers.Rescaling([1, 2, 3])(X[:, :1]), "do not fit"),
        (lambda: layers.Rescaling(np.inf), "finite number"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_rescaling_follows_the_channel_axis(monkeypatch):
    monkeypatch.setattr(config, "_image_data_format", "channels_first")
    result = layers.Rescaling([1, 2], [10, 20])(np.ones((1, 2, 2, 2), "uint8"))
    assert result.flatten().tolist() == [11] * 4 + [22] * 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_features_are_only_shifted(dtype):
    jitter = np.nextafter(np.full(50, 0.3, dtype), np.arange(50, dtype=dtype) % 2)
    x = np.stack([np.zeros(50), np.full(50, 0.1), jitter, 1e-17 * X[:, 2], 1e-5 * X[:, 2]], 1).astype(dtype)
    expected = [[1, 1, 1, 1, 1 / x[:, 4].std()]]
    for layer in (adapted(x), layers.Normalization(mean=x.mean(0), variance=x.var(0, np.float64))):
        for each in (layer, layers.Normalization.from_config(layer.get_config())):
            each.build((None, 5))
            each.set_weights(layer.get_weights())
            np.testing.assert_allclose(each(x.mean(0, keepdims=True) + 1), expected, rtol=1e-5)


def test_a_version_1_file_still_divides_by_epsilon():
    model = models.load_model(Path(__file__).parents[2] / "saving/files/version_1_constant_feature.keras")
    for output in model.predict(np.array([[1.0, 3.0]]), verbose=0):
        np.testing.assert_allclose(output, [[1e7, 2]], rtol=1e-6)


def test_a_list_of_batches():
    images = np.random.default_rng(0).normal(size=(10, 3, 3, 2))
    for data, axis, expected in [
        (np.split(images, [4, 8]), 1, images.mean((0, 2, 3))),
        (np.split(images, 2), -1, images.mean((0, 1, 2))),
        (list(images), 3, images.mean((0, 1, 2))),
        (np.split(X[:, 1], [20, 40]), -1, X[:, 1].mean()),
        ([pd.DataFrame(part) for part in np.split(X, [30])], -1, X.mean(0)),
    ]:
        np.testing.assert_allclose(adapted(data, axis=axis).mean.ravel(), expected, rtol=1e-5)
    for data in (np.split(images, 2), list(images)):
        with pytest.raises(ValueError, match="np.concatenate.*np.stack"):
            adapted(data, axis=1)
        Sequential([Input((3, 3, 2)), layer := layers.Normalization(axis=1)])
        layer.adapt(data)
        np.testing.assert_allclose(layer.mean.ravel(), images.mean((0, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize("offset", [1.0, [1.0, 1.0]])
def test_rescaling_follows_a_variable(offset):
    layer = layers.Rescaling(scale := Variable(2.0, trainable=False), offset)
    scale.assign(3.0)
    assert layer(torch.ones(1, 2)).tolist() == [[4, 4]]

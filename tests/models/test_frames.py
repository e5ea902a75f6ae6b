"""A direct call matches a DataFrame's columns by name, as `predict` does."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import kerasish
from kerasish import layers

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 3)), columns=["a", "b", "c"])
SHUFFLED = FRAME[["c", "a", "b"]]


def trained(model, x):
    model.compile("sgd", "mse")
    model.fit(x, np.ones(4), verbose=0)
    return model


def test_one_frame():
    model = trained(kerasish.Sequential([kerasish.Input((3,)), layers.Dense(1)]), FRAME)
    values = torch.tensor(FRAME.to_numpy("float32"))
    expected = model(values)
    traced = torch.compile(model, backend="eager", fullgraph=True)
    for found in (model(SHUFFLED), model([SHUFFLED]), model(inputs=SHUFFLED), traced(values)):
        torch.testing.assert_close(found, expected)
    for other in (FRAME.rename(columns={"b": "z"}), [FRAME.rename(columns={"b": "z"})]):
        with pytest.raises(ValueError, match=r"lacks \['b'\] and adds \['z'\]"):
            model(other)


@pytest.mark.parametrize("pack", [lambda *both: list(both), lambda p, q: {"p": p, "q": q}])
def test_each_input_has_its_own_order(pack):
    inputs = [kerasish.Input((3,), name=name) for name in "pq"]
    model = trained(
        kerasish.Model(inputs, layers.Dense(1)(layers.concatenate(inputs))), pack(FRAME, SHUFFLED)
    )
    torch.testing.assert_close(model(pack(SHUFFLED, FRAME)), model([FRAME.to_numpy(), SHUFFLED.to_numpy()]))


def test_loaded_weights_bring_their_own_order(tmp_path):
    saved, other = (trained(kerasish.Sequential([layers.Dense(1)]), frame) for frame in (FRAME, SHUFFLED))
    saved.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(other.predict(FRAME), saved.predict(FRAME))


@pytest.mark.parametrize(
    "cut",
    [
        lambda model: kerasish.Model(model.inputs, model.layers[0].output),
        lambda model: kerasish.Sequential(model.layers[:1]),
    ],
)
def test_a_model_made_from_trained_layers_keeps_their_order(cut, tmp_path):
    def reloaded(model):
        model.save(tmp_path / "model.keras")
        return kerasish.models.load_model(tmp_path / "model.keras")

    model = trained(kerasish.Sequential([kerasish.Input((3,)), layers.Dense(2), layers.Dense(1)]), FRAME)
    expected = cut(model).predict(FRAME.to_numpy())
    for part in (cut(model), cut(reloaded(model))):
        np.testing.assert_array_equal(part.predict(SHUFFLED), expected)
        np.testing.assert_array_equal(reloaded(part).predict(SHUFFLED), expected)
        np.testing.assert_array_equal(part.predict(FRAME.set_axis(list("xyz"), axis=1)), expected)


def test_an_encoder_that_was_made_before_training_follows_the_order():
    inputs = kerasish.Input((3,))
    code = layers.Dense(2)(inputs)
    encoder = kerasish.Model(inputs, code)
    trained(kerasish.Model(inputs, layers.Dense(1)(code)), FRAME)
    for model in (encoder, copy.deepcopy(encoder)):
        np.testing.assert_array_equal(model.predict(SHUFFLED), encoder.predict(FRAME.to_numpy()))
        torch.testing.assert_close(model(SHUFFLED), encoder(FRAME.to_numpy()))


def test_the_order_of_adapt_is_saved(tmp_path):
    def make():
        return kerasish.Sequential([kerasish.Input((3,)), layers.Normalization(), layers.Dense(1)])

    model, twin = make(), make()
    model.layers[0].adapt(FRAME)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    twin.load_weights(tmp_path / "model.weights.h5")
    for loaded in (twin, kerasish.models.load_model(tmp_path / "model.keras")):
        np.testing.assert_array_equal(loaded.predict(SHUFFLED), model.predict(FRAME.to_numpy()))


def test_parts_that_were_trained_in_different_orders_refuse_a_frame():
    parts = [trained(kerasish.Sequential([layers.Dense(1)]), frame) for frame in (FRAME, SHUFFLED)]
    inputs = kerasish.Input((3,))
    with pytest.raises(ValueError, match="different orders"):
        kerasish.Model(inputs, layers.average([part(inputs) for part in parts])).predict(FRAME)

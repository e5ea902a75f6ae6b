"""Models whose own methods take part in building, compiling or predicting."""

import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers, ops
from tests.saving.helpers import assert_equal, data, reloaded

X = data()[0]


class Scaled(layers.Layer):
    def build(self, input_shape):
        self.scale = self.add_weight(shape=input_shape[-1:])

    def get_build_config(self):
        return {"width": len(self.scale)}

    def build_from_config(self, config):
        self.build((None, config["width"]))

    def call(self, x):
        return x * self.scale


class Bridge(layers.Layer):
    def build(self, left_shape, right_shape):
        self.kernel = self.add_weight(shape=(left_shape[-1], right_shape[-1]))

    def call(self, left, right):
        return left @ self.kernel + right


class Net(Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.scaled, self.bridge = Scaled(), Bridge()

    def call(self, x):
        return self.bridge(self.scaled(x), x[:, :2])

    def compile(self, rate):
        super().compile(kerasish.optimizers.SGD(rate), "mse")

    def predict_step(self, data):
        return -self(data)


def test_your_own_ways_to_build_and_compile(tmp_path):
    (model := Net()).compile(0.1)
    expected = model.predict(X)
    with pytest.warns(UserWarning, match="has its own `compile`"):
        loaded = reloaded(model, tmp_path, custom_objects={"Net": Net})
    assert not loaded.compiled
    assert_equal(loaded.predict(X), expected)


def test_export_writes_your_predict_step(tmp_path):
    expected = (model := Net()).predict(X)
    model.export(tmp_path / "net.pt2", input_signature=X)
    exported = torch.export.load(tmp_path / "net.pt2").module()(torch.tensor(X).float())
    torch.testing.assert_close(exported, torch.tensor(expected))


def test_a_list_as_an_index_and_a_class_as_a_type(tmp_path):
    model = Model(x := Input((4,)), ops.cast(x[[1, 0]] * 9, int))
    assert_equal(reloaded(model, tmp_path).predict(X), (X[[1, 0]] * 9).astype(int))


def test_a_clone_draws_the_weights_of_torchs_modules_anew():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.rand(2))

        def forward(self, x):
            return x + self.shift

    model = Sequential([Input((4,)), nn.Linear(4, 2), Bare()])
    with pytest.raises(ValueError, match="Bare has no `reset_parameters`"):
        kerasish.models.clone_model(model)
    model.layers[-1].requires_grad_(False)
    clone = kerasish.models.clone_model(model)
    assert [a.equal(b) for a, b in zip(model.weights, clone.weights, strict=True)] == [False, False, True]

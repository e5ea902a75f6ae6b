"""Weights and layers in plain containers, layers that are made in a call, and frozen torch modules."""

import copy
import pickle

import pytest
import torch
from torch import nn

from kerasish import Input, Sequential, layers
from tests.layers.contract import assert_close

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


class Listed(layers.Layer):
    """Reaches every weight through a container."""

    def build(self, input_shape):
        self.dense = layers.Dense(3, use_bias=False)
        self.dense.build(input_shape)
        self.named = self.add_weight((3,), "uniform")
        self.gains = [self.add_weight((3,), "uniform"), nn.Parameter(torch.rand(3)), self.named]
        self.more = {"tied": (self.dense.kernel,), "shift": self.add_weight((), "ones", trainable=False)}

    def call(self, inputs):
        assert len(self.weights) == 5
        first, second, third = self.gains
        return (inputs * first + second * third) @ self.more["tied"][0] + self.more["shift"]


class Reader(layers.Layer):
    """Reads its child's list without calling the child."""

    def build(self, input_shape):
        self.child = Listed()
        self.child.build(input_shape)

    def call(self, inputs):
        return inputs * self.child.gains[0]


@pytest.mark.parametrize("kind", [Listed, Reader])
@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_functional_call_reaches_weights_in_containers(kind, wrap):
    model = Sequential([Input((3,)), kind()])
    twin, before, weights = copy.deepcopy(model), model(X), model.weights
    twin.set_weights([weight + 1 for weight in twin.get_weights()])
    given = {key: wrap(value) for key, value in twin.state_dict().items()}
    assert_close(torch.func.functional_call(model, given, X), twin(X), 0)
    assert_close(model(X), before, 0)
    assert list(map(id, model.weights)) == list(map(id, weights))


def test_func_gradients_and_export_reach_weights_in_containers():
    model = Sequential([Input((3,)), Listed()])
    weights = dict(model.named_parameters())
    gradients = torch.func.grad(lambda given: torch.func.functional_call(model, given, X).sum())(weights)
    assert_close(gradients, torch.autograd.grad(model(X).sum(), list(weights.values())), 1e-6)
    assert not [c for c in torch.export.export(model, (X,)).constants.values() if c.numel()]


def test_a_weight_that_loses_its_name_stays_in_the_list():
    layer = Listed()
    layer(X)
    layer.named, layer.call = layer.add_weight((3,), "ones"), lambda inputs: layer.gains[2]
    assert layer(X) is layer.gains[2] is not layer.named
    assert len(layer.weights) == 6


class Late(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = []

    def call(self, inputs):
        if not self.parts:
            self.parts.append(layers.BatchNormalization(momentum=0))
        for part in self.parts:
            inputs = part(inputs)
        return inputs


def test_a_layer_made_in_a_training_call_trains_at_once():
    layer = Late()
    layer(X, training=True)
    assert len(layer.state_dict()) == 4 and not layer.parts[0].training
    assert_close(layer.parts[0].moving_mean, X.mean(0), 1e-6)


def test_a_layer_appended_later_follows_the_mode():
    model = Sequential([Input((3,)), Late()])
    model.layers[0].parts.append(layers.Dropout(0.9))
    assert (model(X, training=True) == 0).any() and (model(X) != 0).all()


def test_a_dropout_made_in_each_call_follows_its_caller():
    inner = layers.Lambda(lambda x: layers.Dropout(0.9)(x))
    assert (inner(X, training=True) == 0).any() and (inner(X) != 0).all()
    assert (layers.Lambda(lambda x: inner(x, training=False))(X, training=True) != 0).all()
    assert not layers.Dropout(0.9).training


def trained_parts(base):
    return [part.weight.requires_grad for part in base]


def base_and_model():
    base = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    return base, Sequential([Input((3,)), base])


@pytest.mark.parametrize("copied", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_torch_module_freezes_and_thaws_at_once(copied):
    base, model = copied(base_and_model())
    base.trainable = False
    assert trained_parts(base) == [False, False]
    base.trainable = True
    base[0].requires_grad_(False)
    model(X)
    assert trained_parts(base) == [False, True]


def test_a_torch_module_that_its_owner_froze_whole_stays_frozen():
    base, model = base_and_model()
    base.requires_grad_(False)
    model.trainable = False
    model.trainable = True
    assert not model.trainable_weights


def test_a_part_that_is_frozen_inside_a_frozen_module_thaws_by_itself():
    base, model = base_and_model()
    base[0].trainable = False
    model(X)
    base.trainable = False
    base[1].trainable = False
    base.trainable = True
    assert trained_parts(base) == [False, False]
    base[1].trainable = True
    assert trained_parts(base) == [False, True]


def test_other_modules_of_the_same_class_are_left_alone():
    Sequential([Input((3,)), nn.Linear(3, 3)])
    other = nn.Linear(3, 3)
    assert not hasattr(other, "trainable")
    other.trainable = False
    assert other.trainable is False and other.weight.requires_grad
    del other.trainable
    assert not hasattr(other, "trainable")


def test_children_that_a_frozen_layer_gains_are_frozen():
    layer = layers.Layer(trainable=False)
    layer.dense, layer.more = layers.Dense(2), nn.ModuleList([nn.Linear(2, 2)])
    layer.dense(X)
    assert len(layer.weights) == 4 and not layer.trainable_weights

import copy

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers

X = torch.rand(8, 6, 6, 3, generator=torch.Generator().manual_seed(0)) * 255


class Wrapper(layers.Layer):
    def __init__(self):
        super().__init__()
        self.turn = layers.RandomRotation(0.3, seed=1)

    def call(self, images, training=None):
        return self.turn(images, training=training)


def functional():
    inputs = Input((6, 6, 3))
    return Model(inputs, layers.RandomZoom(0.3, seed=1)(inputs))


every_kind = pytest.mark.parametrize(
    "make",
    [
        lambda: layers.RandomFlip(seed=1),
        lambda: layers.RandomCrop(4, 4, seed=1),
        lambda: layers.RandomBrightness(0.3, seed=1),
        lambda: Sequential([layers.Rescaling(0.5), Sequential([layers.RandomContrast(0.3, seed=1)])]),
        functional,
        Wrapper,
    ],
)


@every_kind
def test_a_direct_call_augments(make):
    layer, twin = make(), make()
    for images in (X.numpy(), X, X):
        assert layer(images).equal(twin(images, training=True))
    plain = layer(X, training=False)
    assert not layer(X).equal(plain) and layer(X, False).equal(plain)
    assert copy.deepcopy(layer.eval())(X).equal(plain)


@every_kind
def test_a_network_is_deterministic_and_its_augmentation_still_augments(make):
    augment = make()
    model = Sequential([Input((6, 6, 3)), augment, layers.Flatten(), layers.Dense(1)])
    model.compile(kerasish.optimizers.SGD(0.0), "mse", run_eagerly=True)
    model.fit(X, np.zeros(8), validation_split=0.25, verbose=0)
    plain = augment(X, training=False)
    model.trainable = False
    assert model(X).equal(model.layers[-1](plain.flatten(1)))
    alone = Sequential([augment])
    alone.compile("sgd", "mse")
    assert np.array_equal(alone.predict(X), plain) and alone.evaluate(X, plain) == 0
    assert not augment(X).equal(plain) and not alone(X).equal(plain)


def test_the_call_that_builds_a_network_does_not_augment():
    class Network(Model):
        def __init__(self):
            super().__init__()
            self.flip, self.dense = layers.RandomFlip(), layers.Dense(1)

        def call(self, images):
            return self.dense(self.flip(images))

    model = Network()
    assert model(X).equal(model(X, training=False))


def test_a_torch_module_augments_until_eval():
    module = nn.Sequential(layers.RandomFlip(), Sequential([layers.RandomRotation(0.3)]))
    assert not module(X).equal(X)
    assert module.eval()(X).equal(X)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_augmentation_that_a_model_calls_but_does_not_hold(run_eagerly):
    shift = layers.RandomBrightness((0.5, 0.5))
    model = Sequential([layers.Lambda(lambda images: shift(images)), layers.Dense(3, use_bias=False)])
    model.compile(kerasish.optimizers.SGD(0.0), "mae", run_eagerly=run_eagerly)
    images = np.full((400, 1, 1, 3), 10.0)
    model.build(images.shape)
    model.set_weights([np.eye(3)])
    assert model.fit(images, images, verbose=0).history["loss"] == [127.5]
    assert model.evaluate(images, images, verbose=0) == 0


def test_an_export_does_not_augment(tmp_path):
    functional().export(tmp_path / "m.pt2")
    assert torch.export.load(tmp_path / "m.pt2").module()(X).equal(X)


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.turns = [layers.RandomRotation(0.4, seed=1) for _ in range(2)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [turn(X[0]) for turn in self.turns]


def test_seeded_layers_stay_paired_in_workers_and_do_not_repeat():
    loader = torch.utils.data.DataLoader(Pairs(), num_workers=2)
    images, masks = map(torch.cat, zip(*loader, *loader, strict=True))
    assert images.equal(masks) and len(images.unique(dim=0)) == 8

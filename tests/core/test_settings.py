"""A Variable in place of a number is followed: every float setting of every built-in is tried."""

import copy
import pickle

import numpy as np
import pytest
import torch

import kerasish
from kerasish import Input, Model, Sequential, Variable, constraints, layers, losses, optimizers, regularizers
from tests.layers import contract
from tests.training.helpers import count_eager_steps

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(1, keepdims=True)
P = torch.sigmoid(torch.tensor(X))
HOT = torch.eye(4)[torch.arange(32) % 4]


def regressor(*middle, optimizer="sgd", loss="mse", **dense):
    model = Sequential([Input((4,)), layers.Dense(4, **dense), *middle, layers.Dense(1)])
    model.compile(optimizer, loss)
    return model


def two_outputs(weight):
    inputs = Input((4,))
    model = Model(inputs, [layers.Dense(1)(inputs), layers.Dense(1)(inputs)])
    model.compile("sgd", ["mse", "mae"], loss_weights=[weight, 1.0])
    return model


# Each makes a model from a number, and assigns that number to it.
MODELS = {
    "penalty": (
        lambda v: regressor(kernel_regularizer=regularizers.L1L2(0.1, v)),
        lambda model, v: setattr(model.layers[0].kernel.regularizer, "l2", v),
    ),
    "dropout": (lambda v: regressor(layers.Dropout(v)), lambda model, v: setattr(model.layers[1], "rate", v)),
    "loss": (lambda v: regressor(loss=losses.Huber(v)), lambda model, v: setattr(model.loss, "delta", v)),
    "momentum": (
        lambda v: regressor(optimizer=optimizers.SGD(0.01, v)),
        lambda model, v: setattr(model.optimizer, "momentum", v),
    ),
    "beta": (
        lambda v: regressor(optimizer=optimizers.Adam(0.01, v)),
        lambda model, v: setattr(model.optimizer, "beta_1", v),
    ),
    "rate": (
        lambda v: regressor(optimizer=optimizers.RMSprop(v)),
        lambda model, v: setattr(model.optimizer, "learning_rate", v),
    ),
}


def trained(make, change, start):
    kerasish.utils.set_random_seed(0)
    model = make(start)
    changing = kerasish.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: change(model, 0.25 / (epoch + 1))
    )
    return model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=[changing]).history["loss"]


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_a_variable_as_it_follows_an_assignment(name):
    make, assign = MODELS[name]
    variable = Variable(0.5)
    followed = trained(make, lambda model, value: variable.assign(value), variable)
    assert followed == pytest.approx(trained(make, assign, 0.5), rel=1e-4)
    assert followed != pytest.approx(trained(make, lambda model, value: None, 0.5), rel=1e-4)


def test_a_loss_weight_is_followed_by_a_recorded_step():
    weight = Variable(1.0)
    model = two_outputs(weight)
    with count_eager_steps() as eager_steps:
        for value in (3.0, 0.0, 0.5):
            weight.data = torch.tensor(value) if value == 0.5 else weight.data.fill_(value)
            before = model.get_weights()[0]
            total, first, second = model.train_on_batch(X, [Y, Y])
            assert total == pytest.approx(value * first + second)
            assert np.array_equal(before, model.get_weights()[0]) == (value == 0)
    assert not eager_steps


def test_a_loss_weight_that_the_model_holds_is_learnt():
    model = two_outputs(weight := Variable(1.0))
    model.balance = weight
    _, first, _ = model.train_on_batch(X, [Y, Y])
    assert float(weight) == pytest.approx(1 - 0.01 * first)


def test_class_weights_and_copies_and_files(tmp_path):
    variable = Variable(0.5)
    model = regressor(layers.Dropout(variable), optimizer=optimizers.SGD(0.0))
    variable.assign(0.25)
    model.save(tmp_path / "model.keras")
    twins = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        kerasish.models.load_model(tmp_path / "model.keras"),
    )
    assert [(twin.layers[1].rate, len(twin.weights)) for twin in twins] == [(0.25, 4)] * 3
    model.layers[1].rate = 0.0
    zeroing = kerasish.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: variable.assign(0))
    history = model.fit(X, np.ones(32), epochs=2, class_weight={1: variable}, callbacks=[zeroing], verbose=0)
    assert history.history["loss"][0] > 0 == history.history["loss"][1]


def layer_cases():
    for case in contract.all_cases():

        def run(layer, case=case):
            kerasish.utils.set_random_seed(0)
            with layer.in_mode(True):
                outputs = case.call(
                    layer, *(x if x.dtype.kind in "OU" else torch.tensor(x) for x in case.data())
                )
            return outputs, layer.losses, layer.weights

        if isinstance(layer := case.layer(), layers.Layer):
            yield layer, run


def other_cases():
    for kind in kerasish.core.registry.members("losses"):
        if isinstance(kind, type) and kind not in (losses.LossFunctionWrapper, losses.TorchLoss):
            loss = kind()
            yield (
                loss,
                lambda loss: loss(
                    HOT.argmax(-1) if loss.target_kind == "sparse" else HOT, P / P.sum(-1, True)
                ),
            )
    for family in ("regularizers", "constraints", "activations"):
        for kind in kerasish.core.registry.members(family):
            if isinstance(kind, type) and kind is not constraints.Pruned:
                yield kind(), lambda function: function(torch.tensor(X))

    def steps(optimizer):
        weight = torch.nn.Parameter(P.clone())
        for gradient in (X, X[::-1] * 2, X**2):
            optimizer.apply([torch.tensor(gradient.copy())], [weight])
        return weight

    for name in "SGD RMSprop Adam AdamW Adamax Nadam Adagrad Adadelta".split():
        yield getattr(optimizers, name)(weight_decay=0.1, clipnorm=1.0), steps
    schedules = optimizers.schedules
    for schedule in [
        schedules.ExponentialDecay(0.1, 2.5, 0.5),
        schedules.PolynomialDecay(0.1, 10),
        schedules.CosineDecay(0.1, 10, 0.1, warmup_target=0.2, warmup_steps=2),
        schedules.CosineDecayRestarts(0.1, 2),
    ]:
        yield schedule, lambda schedule: [torch.tensor(schedule(step)) for step in (1, 5)]
    metrics = kerasish.metrics
    for metric in [
        metrics.BinaryAccuracy(),
        metrics.Precision(0.5),
        metrics.FBetaScore("micro", threshold=0.5),
        metrics.BinaryIoU(),
        metrics.PrecisionAtRecall(0.9),
        metrics.BinaryCrossentropy(label_smoothing=0.1),
    ]:
        yield metric, lambda metric: metric(HOT, P)


def test_every_float_setting_follows_a_variable_or_refuses_it():
    tried, stale = set(), []
    for original, run in (*layer_cases(), *other_cases()):
        kind, config = type(original), original.get_config()
        for name in (
            name for name, value in config.items() if type(value) is float and (kind, name) not in tried
        ):
            tried.add((kind, name))
            variable, new = Variable(config[name], dtype="float64"), config[name] * 0.5 + 0.125
            try:
                following = kind.from_config(config | {name: variable})
            except TypeError as error:
                assert f"`{name}`" in str(error) and "Variable" in str(error)
                continue
            variable.assign(new)
            results = (
                kerasish.core.tree.flatten(run(one))
                for one in (following, kind.from_config(config | {name: new}))
            )
            if not all(torch.equal(*pair) for pair in zip(*results, strict=True)):
                stale.append((kind.__name__, name))
    assert len(tried) > 100
    assert stale == []


def test_a_variable_is_followed_at_the_end_of_a_long_list():
    last = Variable(0.5)
    schedule = optimizers.schedules.PiecewiseConstantDecay(range(100), [1] * 100 + [last])
    last.assign(0.25)
    assert schedule(1000) == 0.25

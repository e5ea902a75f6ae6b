"""Freezing, names and modes, where torch modules and layers hold each other."""

import collections
import copy

import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, callbacks, layers, models, optimizers

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)) + 3


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(collections.OrderedDict(linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)))
        self.last_norm, self.shift = nn.BatchNorm1d(4, affine=False), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.last_norm(self.stem(x)) + self.shift


def under_a_head(use, optimizer="sgd", loss="mse"):
    inputs = Input((4,))
    model = Model(inputs, layers.Dense(1)(use(inputs)))
    model.compile(optimizer, loss, run_eagerly=True)
    return model


def changed_by_fit(model, module, **options):
    before = copy.deepcopy(module.state_dict())
    model.fit(X, X[:, 0], verbose=0, **options)
    return {key for key, value in module.state_dict().items() if not value.equal(before[key])}


def in_keras_way(module, trainable):
    module.trainable = trainable


def in_torchs_way(module, trainable):
    module.requires_grad_(trainable).eval()


@pytest.mark.parametrize("switch", [in_keras_way, in_torchs_way])
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_freezing_holds_until_it_is_undone(switch, is_early, method):
    backbone = copy.deepcopy(Backbone())
    if is_early:
        switch(backbone, False)
    model = under_a_head(getattr(backbone, method))
    if not is_early:
        switch(backbone, False)
    assert len(model.trainable_weights) == 2 and not changed_by_fit(model, backbone)
    switch(backbone, True)
    assert changed_by_fit(model, backbone) >= {"shift", "stem.linear.weight", "last_norm.running_mean"}


def test_neither_way_undoes_the_other():
    backbone = Backbone()
    model = under_a_head(backbone)
    in_torchs_way(backbone.stem, False)
    model.trainable = False
    model.trainable = True
    assert {key.partition(".")[0] for key in changed_by_fit(model, backbone)} == {"shift", "last_norm"}
    assert model.get_config()["layers"][1]["trainable"] is True


def test_statistics_move_if_only_the_weights_were_frozen():
    norm = nn.BatchNorm1d(4).requires_grad_(False)
    assert "running_mean" in changed_by_fit(under_a_head(norm), norm)


@pytest.mark.parametrize("switch", [in_keras_way, in_torchs_way])
def test_a_module_that_is_thawed_during_fit_trains_from_then_on(switch):
    switch(norm := nn.BatchNorm1d(4), False)
    thaw = callbacks.LambdaCallback(on_epoch_end=lambda *_: switch(norm, True))
    changed_by_fit(under_a_head(norm), norm, epochs=2, callbacks=[thaw])
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_weights_go_by_their_torch_names(method):
    optimizer, backbone = optimizers.AdamW(0.1, weight_decay=1.0), Backbone()
    optimizer.exclude_from_weight_decay(var_names=[r"stem\.linear", "shift"])
    model = under_a_head(getattr(backbone, method), optimizer, lambda _, outputs: 0 * outputs)
    assert changed_by_fit(model, backbone) & dict(backbone.named_parameters()).keys() == {"stem.norm.weight"}


class Dropping(Backbone):
    def features(self, x):
        return torch.relu(nn.functional.dropout(self.stem.linear(x) * 0 + 1, 0.5, self.training))

    def branching(self, x):
        return self.stem(x) if self.training else self.last_norm(x)

    def passing(self, x):
        return torch.dropout(x, 0.5, self.training)

    @torch.no_grad()
    def encode(self, x):
        return self.stem.linear(x) * 2


def graph_of(use):
    return Model(inputs := Input((4,)), use(inputs))


def reloaded(model, folder, **custom_objects):
    model.save(folder / "model.keras")
    return models.load_model(folder / "model.keras", custom_objects=custom_objects)


@pytest.mark.parametrize("module", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.RReLU().eval()])
def test_forward_of_torchs_own_modules_follows_the_mode(module):
    assert graph_of(module.forward).layers[1:] == [module]
    assert not getattr(module, "num_batches_tracked", 0)


def test_dropout_in_a_method_follows_the_mode():
    model = graph_of((backbone := Dropping()).features)
    assert model(X).all() and not model(X, training=True).all()
    backbone.trainable = False
    assert model(X, training=True).all()


@pytest.mark.parametrize("method", ["branching", "passing"])
def test_other_uses_of_the_mode_are_refused(method):
    with pytest.raises(ValueError, match=f"Dropping.{method}` reads"):
        graph_of(getattr(Dropping(), method))


def test_no_grad_around_part_of_a_graph_holds(tmp_path):
    model = under_a_head(Dropping().encode)
    with torch.no_grad():
        twins = [reloaded(model, tmp_path, Linear=nn.Linear(4, 4)), models.clone_model(model)]
    for twin in (model, *twins):
        twin.compile("sgd", "mse")
        assert not changed_by_fit(twin, twin.layers[1]) and changed_by_fit(twin, twin.layers[-1])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_model_that_is_made_without_gradients_trains(context):
    first, second, stack = nn.Linear(4, 4), nn.Linear(4, 4), Sequential([layers.Dense(4)])
    with context():
        base, outputs = graph_of(first), second(inputs := Input((4,)))
        stack(X)
    made = [Model(m.input, layers.Dense(1)(m.output)) for m in (base, stack)]
    for model in (*made, Model(inputs, outputs)):
        model(X).sum().backward()
        assert all(weight.grad is not None for weight in model.weights)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_part_of_a_frozen_module_can_be_thawed(is_early, method, tmp_path):
    backbone = Backbone()
    model = None if is_early else under_a_head(getattr(backbone, method))
    backbone.trainable = False
    backbone.stem.norm.trainable = True
    model = model or under_a_head(getattr(backbone, method))
    thawed = {f"stem.norm.{key}" for key in backbone.stem.norm.state_dict()}
    if method == "__call__":
        twin = reloaded(model, tmp_path, Backbone=Backbone)
        assert changed_by_fit(twin, twin.layers[1]) == thawed
    assert changed_by_fit(model, backbone) == thawed
    backbone.trainable = True
    assert all(weight.requires_grad for weight in backbone.parameters())
    backbone.trainable = False
    assert not changed_by_fit(model, backbone)


def test_a_thawed_part_stays_so_in_a_copy_from_a_config():
    model = under_a_head(backbone := Backbone())
    backbone.trainable, backbone.stem.norm.trainable = False, True
    assert len(Model.from_config(model.get_config()).trainable_weights) == 4


def test_a_discriminator_that_has_trained_while_frozen_can_be_thawed():
    discriminator = under_a_head(Backbone())
    discriminator.trainable = False
    stack = Sequential([Input((4,)), layers.Dense(4), discriminator])
    stack.compile("sgd", "mse", run_eagerly=True)
    discriminator.train_on_batch(X, X[:, 0])
    discriminator.trainable = True
    assert all(weight.requires_grad for weight in discriminator.parameters())


def test_a_layer_in_a_frozen_module_can_be_thawed():
    model = under_a_head(module := nn.Sequential(nn.Linear(4, 4), layers.BatchNormalization()))
    module.trainable = False
    module[1].trainable = True
    assert changed_by_fit(model, module) == {f"1.{key}" for key in module[1].state_dict()}


def test_a_modules_name_does_not_replace_an_activation(tmp_path):
    linear, relu = nn.Linear(4, 4), nn.ReLU()
    linear.name, relu.name = "linear", "relu"
    model = Sequential([Input((4,)), layers.Dense(4, "relu"), linear, relu, layers.Dense(4)])
    assert reloaded(model, tmp_path, linear=lambda: nn.Linear(4, 4), relu=nn.ReLU)(X).equal(model(X))


def test_shared_weights_and_parts_stay_shared(tmp_path):
    whole, other = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)
    other.weight = whole[0].weight
    model = under_a_head(lambda x: other(whole(x)) + whole[0](x))
    made = {"Linear": nn.Linear(4, 4), whole.name: lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())}
    loaded, clone = reloaded(model, tmp_path, **made), models.clone_model(model)
    assert len(loaded.weights) == len(clone.weights) == 5 and loaded(X).equal(model(X))
    assert set(clone.weights).isdisjoint(model.weights)


def test_a_model_that_has_been_used_keeps_its_mode_in_a_torch_parent(tmp_path):
    fresh, called, fitted, given = (under_a_head(layers.Dropout(0.5)) for _ in range(4))
    called(X), changed_by_fit(fitted, fitted), given.set_weights(fresh.get_weights())
    parent = nn.Sequential(fresh, called, fitted, given, reloaded(fresh, tmp_path))
    assert [model.training for model in parent] == [True, False, False, False, False]


def test_errors_name_the_weights_of_a_copy():
    model = copy.deepcopy(Sequential([Input((4,)), Backbone()]))
    with pytest.raises(ValueError, match=r"\(0\.shift\)"):
        model.set_weights([0] * len(model.weights))


def test_a_layer_takes_the_mode_of_its_first_torch_parent_unless_it_has_one():
    fresh, chosen, held = layers.Dropout(0.5), layers.Dropout(0.5).eval(), layers.Dropout(0.5)
    Sequential([held])
    parent = nn.Sequential(fresh, chosen, held)
    assert [layer.training for layer in parent] == [True, False, False]
    assert not parent.eval()[:1][0].training


def test_a_lambda_may_use_the_weights_of_a_torch_parent():
    linear = nn.Linear(4, 2)
    parent = nn.Sequential(linear, Sequential([layers.Lambda(lambda code: code @ linear.weight)]))
    assert parent(X).equal(linear(X) @ linear.weight)

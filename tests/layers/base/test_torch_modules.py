"""Freezing, names and modes, where torch modules and layers hold each other."""

import collections
import copy

import pytest
import torch
from torch import nn

from kerasish import Input, Model, Sequential, callbacks, layers, optimizers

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


def test_a_method_that_reads_the_mode_is_reported(recwarn):
    class Dropping(Backbone):
        def features(self, x):
            return nn.functional.dropout(self.last_norm(self.stem(x)), training=self.training)

    backbone = Dropping()
    under_a_head(backbone), under_a_head(backbone.stem)
    assert not recwarn
    with pytest.warns(UserWarning, match="Dropping.features"):
        under_a_head(backbone.features)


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

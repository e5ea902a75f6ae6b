"""A model is an ordinary torch module, and an ordinary torch module is a layer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import kerasish
from kerasish import Input, Model, Sequential, layers
from tests.layers.contract import assert_close

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


class Block(layers.Layer):
    def __init__(self, depth):
        super().__init__()
        self.parts = {"dense": []}
        for _ in range(depth):
            self.parts["dense"].append(layers.Dense(4))

    def build(self, input_shape):
        self.gains = [self.add_weight((4,), "ones")]
        self.count = self.add_weight((), "zeros", trainable=False)

    def forward(self, inputs):
        self.count.assign_add(1)
        for dense in self.parts["dense"]:
            inputs = dense(inputs)
        return inputs * self.gains[0]


def test_layers_and_weights_in_plain_containers_are_tracked():
    model = Sequential([Input((4,)), Block(2)])
    assert len(list(model.parameters())) == 5 and len(model.state_dict()) == len(model.weights) == 6
    assert float(model.layers[0].count) == 0, "finding the output shape leaves no trace"


def test_placement_before_the_build_holds():
    model = Sequential([Block(1), layers.Dense(2)]).double()
    assert model(X).dtype is torch.float64
    assert all(w.dtype is torch.float64 and isinstance(w, kerasish.Variable) for w in model.weights)


def test_a_build_in_inference_mode_can_be_trained():
    model = Sequential([layers.Dense(2)])
    with torch.inference_mode():
        model(X)
    model(X).sum().backward()
    assert model.weights[0].grad is not None


def test_two_layers_do_not_start_with_the_same_weights():
    first, second = Sequential([Input((4,)), Block(1), Block(1)]).layers
    assert not np.allclose(first.get_weights()[2], second.get_weights()[2])


def test_added_losses_belong_to_the_last_call():
    model = Sequential([Input((4,)), layers.Dense(2, activity_regularizer="l2")])
    model(X * 5)
    outputs = model(X)
    assert_close(model.losses, [0.01 * outputs.square().sum() / 32])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(4, 3),
        lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 5)),
        lambda: nn.Sequential(
            layers.Dense(4), nn.Unflatten(1, (2, 2)), nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        ),
    ],
)
@pytest.mark.parametrize("functional", [False, True])
def test_a_torch_module_is_a_layer(make, functional):
    module, inputs = make(), Input((4,))
    model = Model(inputs, module(inputs)) if functional else Sequential([inputs, module])
    assert model.layers[-1] is module and model.output_shape == (None, *module(X).shape[1:])
    assert all(
        int(part.num_batches_tracked) == 0 for part in module.modules() if isinstance(part, nn.BatchNorm1d)
    )
    assert_close(model.predict(X), module(X), 1e-6)
    before = model.get_weights()
    model.compile("sgd", "mse")
    model.fit(X, np.ones(module(X).shape), verbose=0)
    assert not np.allclose(before[0], model.get_weights()[0])


def test_a_torch_module_with_several_outputs_in_a_graph():
    inputs, lstm = Input((None, 4)), nn.LSTM(4, 3, batch_first=True)
    sequence, (state, _) = lstm(inputs)
    assert_close(Model(inputs, sequence[:, -1])(X[None]), lstm(X[None])[0][:, -1], 1e-6)
    assert_close(Model(inputs, state)(X[None]), lstm(X[None])[1][0], 1e-6)


def test_a_frozen_torch_module_keeps_its_statistics():
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    base[0].bias.requires_grad_(False)
    model = Sequential([Input((4,)), base, layers.Dense(1)])
    model.compile("sgd", "mse")
    before, base.trainable = model.get_weights()[:-2], False
    model.fit(X, X[:, 0], verbose=0)
    assert_close(model.get_weights()[:-2], before, 0)
    base.trainable = True
    model.fit(X, X[:, 0], verbose=0)
    moved = [not np.array_equal(old, new) for old, new in zip(before, model.get_weights(), strict=False)]
    assert moved == [True, False, True, True, True, True, True]


def test_subclassing_a_builtin_layer():
    class AlwaysDropout(layers.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    assert (Sequential([AlwaysDropout(0.5)]).predict(X) == 0).mean() > 0.3


def test_errors_say_which_layer():
    class Broken(layers.Layer):
        def call(self, inputs):
            return inputs.view(7)

    with pytest.raises(RuntimeError, match=r"(?s)layer 'culprit' \(Broken\), called on shape \(32, 4\)"):
        Broken(name="culprit")(X)
    with pytest.raises(TypeError, match="no argument `activaton`. Did you mean 'activation'"):
        layers.Dense(1, activaton="relu")


def graph_model():
    inputs = Input((4,))
    inner = Sequential([layers.Dense(4, "relu"), layers.Dropout(0.5)])
    return Model(inputs, layers.Dense(3, "softmax")(inner(inputs) + inputs))


def test_torch_compile_makes_one_graph():
    model = graph_model()
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(X), model(X), 1e-6)


def test_torch_compile_takes_a_sequential_that_was_never_called():
    model = kerasish.Sequential([kerasish.Input(X.shape[1:]), kerasish.layers.Dense(2)])
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), model(X), 0)


def test_a_compiled_layer_draws_from_its_own_seed():
    model = kerasish.Sequential(
        [kerasish.Input(X.shape[1:]), kerasish.layers.GaussianNoise(1, seed=1)]
    ).train()
    twin = copy.deepcopy(model)
    compiled = torch.compile(lambda x: [twin(x), twin(x)], backend="aot_eager", fullgraph=True)
    assert_close(compiled(X) + compiled(X), [model(X) for _ in range(4)], 0)


def test_torch_export_with_any_batch_size():
    model = graph_model()
    program = torch.export.export(model, (X,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(program.module()(X[:5]), model(X[:5]), 1e-6)


def test_torch_func():
    model = graph_model()
    gradients = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, X)[:, 0].sum())(
        dict(model.named_parameters())
    )
    assert_close(gradients, torch.autograd.grad(model(X)[:, 0].sum(), list(model.parameters())), 1e-6)


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = graph_model()
        nn.parallel.DistributedDataParallel(model)(X)[:, 0].sum().backward()
        expected = torch.autograd.grad(model(X)[:, 0].sum(), list(model.parameters()))
        assert_close([weight.grad for weight in model.parameters()], expected, 1e-6)
    finally:
        torch.distributed.destroy_process_group()


def test_a_part_of_a_torch_module_can_be_frozen():
    early = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    backbone = torch.nn.Sequential(early, torch.nn.Linear(3, 1))
    model = kerasish.Sequential([kerasish.Input((3,)), backbone])
    model.compile("sgd", "mse")

    def what_changes():
        before = model.get_weights()
        model.fit(torch.randn(8, 3), torch.randn(8, 1), verbose=0)
        return [not (old == new).all() for old, new in zip(before, model.get_weights(), strict=True)]

    backbone.trainable = False
    assert not model.trainable_weights
    backbone.trainable, early.trainable = True, False
    assert what_changes() == [False] * 7 + [True] * 2
    early.trainable = True
    assert sum(what_changes()) >= 8  # The bias before the normalization has no gradient.

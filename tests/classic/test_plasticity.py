import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import prune as torch_prune

import kerasish
from kerasish import Input, Model, Sequential, classic, constraints, layers, optimizers
from kerasish.layers import Dense
from tests.layers.contract import assert_close
from tests.training.helpers import count_eager_steps

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype(int)


def stack(optimizer="adam", **options):
    first, second = Dense(10, "sigmoid", name="a", **options), Dense(8, "tanh", name="b")
    model = Sequential([Input((4,)), first, second, Dense(2, "softmax", name="out")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def branching():
    inputs = Input((4,))
    hidden = layers.PReLU()(layers.BatchNormalization()(Dense(10, name="a")(inputs)))
    return Model(inputs, [Dense(2)(layers.Dropout(0.5)(hidden)), Dense(3, use_bias=False)(hidden)])


def convolutional():
    front = [layers.Reshape((4, 1)), layers.Conv1D(10, 1, activation="sigmoid", name="a"), layers.MaxPool1D()]
    return Sequential([Input((4,)), *front, layers.Flatten(), layers.BatchNormalization(), Dense(2)])


def nested():
    return Sequential([Input((4,)), stack()])


def disturbed(make):
    model = make()
    model.set_weights([w + np.random.uniform(0.1, 0.5, w.shape) for w in model.get_weights()])
    return model


def zeros_of(model):
    return [(weight == 0).tolist() for weight in model.get_weights()]


@pytest.mark.parametrize("make", [stack, branching, convolutional, nested])
def test_widening_and_shrinking_keep_the_outputs(make):
    model = disturbed(make)
    wide = classic.widen(model, "a", 27, seed=0)
    assert wide.count_params() > model.count_params() and not {*wide.parameters()} & {*model.parameters()}
    assert_close(wide(X), model(X))
    classic.kill_units(wide, "a", range(3, 20))
    narrow = classic.shrink(classic.widen(wide, "a", 30))
    assert narrow.count_params() == classic.widen(model, "a", 13).count_params()
    assert_close(narrow(X), wide(X))


def test_copied_units_grow_apart():
    wide = classic.widen(stack("sgd"), "a", 20, seed=0)
    assert len(wide.layers[0].kernel.unique(dim=1).T) == 10
    wide.fit(X, Y, verbose=0)
    assert len(wide.layers[0].kernel.unique(dim=1).T) == 20


def test_a_dead_unit_is_a_deleted_unit():
    model = disturbed(stack)
    kernel, bias, following, *rest = model.get_weights()
    classic.kill_units(model, "a", [0, 1, 2])
    deleted = Sequential([Input((4,)), Dense(7, "sigmoid"), Dense(8, "tanh"), Dense(2, "softmax")])
    deleted.set_weights([kernel[:, 3:], bias[3:], following[3:], *rest])
    assert_close(model(X), deleted(X))


def test_the_mask_is_that_of_torchs_global_pruning():
    model = stack()
    twins = [torch.nn.ParameterDict({"w": layer.kernel.detach().clone()}) for layer in model.layers]
    torch_prune.global_unstructured([(twin, "w") for twin in twins], torch_prune.L1Unstructured, amount=0.6)
    for share in (0.3, 0.6, 0.1):
        classic.prune(model, share, pooled=True)
    assert_close([layer.kernel for layer in model.layers], [twin.w for twin in twins], 0)
    classic.prune(model := stack(), 0.75)
    assert set(classic.sparsity(model).values()) == {0.75}


def test_the_weakest_units_go_first():
    model = stack()
    model.layers[0].kernel.data[:, 3] *= 1e-3
    model.layers[1].kernel.data[7] *= 1e-3
    classic.prune(model, 0.2, "units", "a")
    assert (model.layers[1].kernel == 0).all(1).nonzero().flatten().tolist() == [3, 7]
    assert classic.sparsity(model) == {"a": 0.2, "b": 0.2, "out": 0}


@pytest.mark.parametrize("of", ["weights", "units"])
def test_pruning_survives_recorded_steps_averages_and_files(of, tmp_path):
    model = stack(optimizers.Adam(0.01, use_ema=True), kernel_constraint="unit_norm")
    model.fit(X, Y, verbose=0)
    classic.prune(model, 0.5, of)
    zeros, before = zeros_of(model), model.get_weights()
    model.save(tmp_path / "pruned.keras")
    twins = [kerasish.saving.load_model(tmp_path / "pruned.keras"), copy.deepcopy(model).double()]
    for one in (model, *twins):
        with count_eager_steps() as eager:
            one.fit(X, Y, verbose=0, shuffle=False)
        assert not eager and zeros_of(one) == zeros
        assert_close(one.get_weights(), model.get_weights(), 1e-4)
    assert not any(map(np.array_equal, before, model.get_weights()))
    classic.release(model)
    assert isinstance(model.layers[0].kernel.constraint, constraints.UnitNorm)
    assert set(classic.sparsity(model).values()) == {0}


def test_pruning_holds_under_a_torch_optimizer_and_beside_another_constraint():
    model = stack(kernel_constraint="unit_norm")
    model.compile(torch.optim.SGD(model.parameters(), 0.1), "sparse_categorical_crossentropy")
    classic.kill_weights(model, "a", np.eye(4, 10, dtype=bool))
    model.fit(X, Y, verbose=0)
    kernel = model.layers[0].kernel
    assert_close([kernel == 0, kernel.norm(dim=0)], [np.eye(4, 10), np.ones(10)])
    assert not classic.widen(model, "b", 9).compiled


def test_faults_cost_accuracy_and_repair_wins_it_back():
    model = classic.widen(stack(optimizers.Adam(0.03)), "b", 16)
    model.fit(X, Y, epochs=25, verbose=0)
    sound, config = model.get_weights(), model.to_json()
    for of in ("units", "weights"):
        accuracy = classic.fault_tolerance(model, X, Y, [0, 0.1, 0.8], of, trials=6, seed=0)["accuracy"]
        assert (accuracy[0] == model.evaluate(X, Y, verbose=0)[1]).all() and accuracy[1].std() > 0
        assert accuracy[0].mean() > accuracy[1].mean() > accuracy[2].mean()
    assert_close(model.get_weights(), sound, 0)
    assert model.to_json() == config
    classic.damage(model, 0.5, seed=1)
    assert model.evaluate(X, Y, verbose=0)[1] < accuracy[0, 0] - 0.1
    kernel = model.layers[2].kernel.data
    kernel[kernel == kernel.max()] = torch.nan
    dead = [(~(abs(weight) > 0)).tolist() for weight in model.get_weights()]
    assert classic.repair(model, X, Y, epochs=25, verbose=0).history["accuracy"][-1] > 0.9
    assert zeros_of(model) == dead


def test_failing_weights_scale_a_linear_layers_mean_output():
    model = Sequential([Input((50,)), Dense(200, use_bias=False, kernel_initializer="ones")])
    classic.damage(model, 0.3, "weights", seed=0)
    outputs = model.predict(np.ones((1, 50)))
    assert outputs.mean() == pytest.approx(35) and outputs.std() == pytest.approx((50 * 0.21) ** 0.5, rel=0.2)


def test_units_that_cannot_be_told_apart_are_refused():
    shared = Dense(4, name="a")
    for parts, reason in [
        ([Dense(3, name="a")], "they are outputs"),
        ([Dense(3, "softmax", name="a"), Dense(1)], "'a' may mix"),
        ([Dense(3, name="a"), layers.LayerNormalization(name="n"), Dense(1)], "'n' may mix"),
        ([shared, shared, Dense(1)], "more than once"),
    ]:
        with pytest.raises(ValueError, match=reason):
            classic.widen(Sequential([Input((4,)), *parts]), "a", 9)
    for call, reason in [
        (lambda model: classic.widen(model, "a", 9), "at least 10"),
        (lambda model: classic.prune(model, 0.5, layers="c"), "matches 0"),
        (lambda model: classic.kill_units(model, "a", [10]), "from 0 to 9"),
        (lambda model: classic.kill_weights(model, "a", [True]), r"shape \(4, 10\)"),
        (lambda model: constraints.Pruned((10**9, 10**9), "AA=="), "holds 8 bits"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call(stack())


def test_a_subclass_keeps_its_masks_in_a_file(tmp_path):
    class Own(Model):
        def __init__(self):
            super().__init__()
            self.inner = Dense(3)

        def call(self, x):
            return self.inner(x)

    (model := Own())(X)
    classic.prune(model, 0.5)
    zeros = model.get_weights()[0] == 0
    for _ in range(2):
        model.save(tmp_path / "a.keras")
        model = kerasish.models.load_model(tmp_path / "a.keras", {"Own": Own})
        model.compile("sgd", "mse")
        model.fit(X, X[:, :3], verbose=0)
        assert zeros.sum() == 6 and np.array_equal(model.get_weights()[0] == 0, zeros)

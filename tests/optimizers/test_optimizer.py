import copy
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish import optimizers
from tests.optimizers.cases import OPTIONS, RULES, assert_identical, gradients_for, make_weights, train

EVERY = RULES + [("Adam", options) for options in OPTIONS]
every_optimizer = pytest.mark.parametrize(("name", "settings"), EVERY, ids=str)
every_rule = pytest.mark.parametrize(("name", "settings"), RULES, ids=str)


def make(name, settings):
    return getattr(optimizers, name)(**{"learning_rate": 0.1} | settings)


@every_optimizer
def test_update_equals_apply_and_leaves_gradients_alone(name, settings):
    weights, twins = make_weights(), make_weights()
    optimizer, twin = make(name, settings), make(name, settings)
    with torch.inference_mode():
        update = optimizer.prepare(weights)
    for step in range(4):
        gradients = gradients_for(weights, step)
        with torch.inference_mode(step < 2), torch.no_grad():  # Inference tensors would fail the later steps.
            update(gradients)
        assert_identical(gradients, gradients_for(weights, step))
        twin.apply_gradients(zip([g.contiguous().double() for g in gradients], twins, strict=True))
    assert_identical(weights, twins)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("SGD", {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"beta_1": 0.5, "beta_2": 0.7, "epsilon": 0.1, "amsgrad": True, "clipvalue": 0.2}),
        ("RMSprop", {"rho": 0.5, "epsilon": 0.1, "learning_rate": 0.3}),
    ],
)
def test_settings_are_read_live(name, changes):
    weights, twins, optimizer = make_weights(), make_weights(), make(name, {})
    update = optimizer.prepare(weights)
    for key, value in changes.items():
        setattr(optimizer, key, value)
    with torch.inference_mode():
        for step in range(3):
            update(gradients_for(weights, step))
    train(make(name, changes), twins, range(3))
    assert_identical(weights, twins)


@every_rule
def test_a_late_weight_trains_as_with_a_new_optimizer(name, settings):
    weights, twins, optimizer = make_weights(), make_weights(), make(name, settings)
    train(optimizer, weights[:1], range(5))
    optimizer.state_in_keras_order(weights)  # Saving does not start a weight's clock.
    train(optimizer, weights[:1], range(5))
    train(optimizer, weights, range(3))
    train(make(name, settings), twins, range(3))
    assert_identical(weights[1:], twins[1:])


@every_rule
def test_slots_follow_a_moved_weight(name, settings):
    weights, twins = make_weights(), make_weights()
    optimizer, twin = make(name, settings), make(name, settings)
    train(optimizer, weights, range(3))
    weights[0].data = weights[0].data.double().contiguous()
    train(optimizer, weights, range(3, 6))
    train(twin, twins, range(6))
    for weight, expected in zip(weights, twins, strict=True):
        torch.testing.assert_close(weight.detach().float(), expected.detach())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@every_optimizer
def test_a_copy_goes_on_alone(name, settings, clone):
    weights, optimizer = make_weights(), make(name, settings)
    optimizer.exclude_from_weight_decay([weights[1]])
    train(optimizer, weights, range(4))
    twin, twins = clone((optimizer, weights))
    for each, group in ((optimizer, weights), (twin, twins)):
        each.learning_rate.assign(each.learning_rate / 2)
        train(each, group, range(4, 8))
    assert_identical(weights, twins)


@every_optimizer
def test_resuming_is_exact_with_frozen_and_late_weights(name, settings):
    weights, optimizer = make_weights("float64"), make(name, settings)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    train(optimizer, weights[:1], range(3))
    train(optimizer, weights[:2], range(4))
    weights[0].requires_grad_(False)
    optimizer.learning_rate = 0.1 / 3
    arrays = [tensor.numpy().copy() for tensor in optimizer.state_in_keras_order(weights[1:])]
    exact = {
        key: value.clone().contiguous() if torch.is_tensor(value) else json.loads(json.dumps(value))
        for key, value in optimizer.exact_state(weights).items()
    }
    twins, twin = copy.deepcopy(weights), make(name, settings)
    update = twin.prepare(twins)  # It outlives the loading.
    twin.load_state_in_keras_order(twins[1:], arrays)
    twin.load_exact_state(twins, exact)
    train(optimizer, weights, range(5))
    with torch.no_grad():
        for step in range(5):
            update(gradients_for(twins, step))
    assert_identical(weights, twins)


def test_state_that_does_not_fit_changes_nothing():
    weights, optimizer = make_weights(), optimizers.Adam()
    train(optimizer, weights, range(2))
    before = [tensor.clone() for tensor in optimizer.state_in_keras_order(weights)]
    other = [tensor + 1 for tensor in before]
    with pytest.raises(ValueError, match="keeps 8 arrays .* got 7"):
        optimizer.load_state_in_keras_order(weights, other[:-1])
    with pytest.raises(ValueError, match=r"Array 7 .* shape \(5,\)"):
        optimizer.set_weights([*other[:-1], np.ones(5)])
    with pytest.raises(ValueError, match="learning_rate"):
        optimizer.set_weights([other[0], np.nan, *other[2:]])
    with pytest.raises(ValueError, match="slot 'momentum'"):
        optimizer.load_exact_state(
            weights, optimizer.exact_state(weights) | {"learning_rate": 1.0, "slot.0.momentum": torch.ones(1)}
        )
    assert_identical(optimizer.state_in_keras_order(weights), before)
    optimizer.set_weights(other)
    assert_identical(optimizer.state_in_keras_order(weights), other)


@every_rule
def test_a_diverged_weight_starts_afresh(name, settings):
    weights, optimizer = make_weights(), make(name, settings)
    train(optimizer, weights, range(2))
    optimizer.apply([torch.full_like(weights[1], np.inf)], weights[1:2])
    twins = make_weights()
    weights[1].assign(twins[1])
    optimizer.reset_non_finite_state()
    train(optimizer, weights, range(3))
    train(make(name, settings), twins, range(3))
    assert_identical(weights[1:2], twins[1:2])


@every_rule
def test_slots_do_not_decay_into_denormals(name, settings):
    weight, optimizer = torch.nn.Parameter(torch.ones(2)), make(name, settings)
    optimizer.apply([torch.tensor([1e-15, 1e-30])], [weight])
    update, zeros = optimizer.prepare([weight]), [torch.zeros(2)]
    with torch.no_grad():
        for _ in range(255):
            update(zeros)
    for slot in optimizer.variables:
        assert ((slot == 0) | (slot.abs() >= torch.finfo(torch.float32).tiny)).all()


@given(st.floats(0, 0.999), st.floats(-12, 0), st.floats(-9, 6))
def test_fused_rmsprop_follows_the_formula(rho, log_epsilon, log_scale):
    epsilon, rng = 10**log_epsilon, np.random.default_rng(0)
    weight = torch.nn.Parameter(torch.zeros(37))
    optimizer, v = optimizers.RMSprop(1.0, rho, epsilon=epsilon), 0.0
    for step in range(30):
        g = (rng.normal(size=37) * 10**log_scale * (step % 5 < 3)).astype("float32")
        v = rho * v + (1 - rho) * g.astype(float) ** 2
        weight.data.zero_()
        optimizer.apply([g], [weight])
        np.testing.assert_allclose(weight.detach(), -g / np.sqrt(v + epsilon), rtol=1e-5)


def test_centered_rmsprop_survives_a_steady_gradient():
    weight, optimizer = torch.nn.Parameter(torch.zeros(50)), optimizers.RMSprop(rho=0.5, centered=True)
    for _ in range(60):
        optimizer.apply([torch.linspace(10, 100, 50)], [weight])
    assert weight.isfinite().all()


def quadratic(w):
    return (torch.tensor([1.0, 4.0, 9.0]) * (w - 1) ** 2).sum()


def valley(w):
    return ((1 - w[0]) ** 2) + (2 * (w[1:] - w[:-1] ** 2) ** 2).sum()


def logistic(w):
    x = torch.tensor([[1.0, 2, 0], [-1, 1, 1], [0, -1, 2], [2, 0, -1]])
    return torch.nn.functional.softplus(-4 * x @ w).mean()


@pytest.mark.parametrize("problem", [quadratic, valley, logistic])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"learning_rate": 0.02, "momentum": 0.8}),
        ("RMSprop", {"learning_rate": 0.02}),
        ("Adam", {}),
        ("AdamW", {}),
        ("Adagrad", {"learning_rate": 0.5}),
        ("Adadelta", {"learning_rate": 0.05, "epsilon": 0.1}),
        ("Adamax", {}),
        ("Nadam", {}),
    ],
)
def test_every_optimizer_solves_every_problem(name, settings, problem):
    w, optimizer = torch.nn.Parameter(torch.zeros(3)), make(name, settings)
    for _ in range(150):
        optimizer.apply(torch.autograd.grad(problem(w), w), [w])
    assert problem(w) < 0.05 * problem(torch.zeros(3))


def test_learning_rate_as_callbacks_use_it():
    optimizer = optimizers.Adam(0.1)
    rate = optimizer.learning_rate
    assert float(rate) == rate.numpy() == np.array(rate) == round(rate, 3) == 0.1
    assert f"{rate:.2e} {rate} {rate * 2:.1f}" == "1.00e-01 0.1 0.2"
    rate.assign(rate * 0.5)
    optimizer.learning_rate *= 0.5
    assert float(rate) == optimizer.get_config()["learning_rate"] == 0.025
    for bad in (-1, np.nan, "0.1", None):
        with pytest.raises(ValueError, match="learning_rate"):
            rate.assign(bad)
    with pytest.raises(AttributeError, match="learning_rate"):
        optimizer.lr = 0.5
    optimizer.learning_rate = optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    optimizer.iterations.assign(2)
    assert optimizer.learning_rate == 0.25
    with pytest.raises(TypeError, match="follows a schedule"):
        optimizer.learning_rate.assign(0.1)
    assert float(optimizers.SGD(lambda: 0.3).learning_rate) == 0.3


def test_averages_of_untrained_weights_are_not_used():
    weights, optimizer = make_weights(), optimizers.SGD(use_ema=True)
    optimizer.build(weights)
    optimizer.apply([gradients_for(weights, 0)[0], None, None])
    weights[1].assign(np.ones(4))
    optimizer.finalize_variable_values(weights)
    assert weights[1].tolist() == [1.0] * 4


def test_sparse_and_broadcast_gradients():
    weights, twins = make_weights()[:2], make_weights()[:2]
    optimizers.Adam().apply([torch.tensor(2.0).expand(2, 3, 3, 4), torch.eye(4)[1].to_sparse()], weights)
    optimizers.Adam().apply([torch.full((2, 3, 3, 4), 2.0), torch.eye(4)[1]], twins)
    assert_identical(weights, twins)


@every_rule
def test_autograd_notices_an_update(name, settings):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    make(name, settings).apply([torch.ones(2)], [weight])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_overrides_of_a_built_in_are_used():
    class Doubled(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient.mul_(2), variable, learning_rate)

    class DoubledEarly(optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([2 * gradient for gradient in grads], trainable_variables)

    expected = make_weights()
    train(optimizers.SGD(0.5, 0.9), expected, range(3))
    for kind in (Doubled, DoubledEarly):
        weights = make_weights()
        train(kind(0.25, 0.9), weights, range(3))
        assert_identical(weights, expected)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda w: optimizers.get("adm"), "Did you mean 'Adam'"),
        (lambda w: optimizers.get(None), "Expected an optimizer"),
        (lambda w: optimizers.Adam(lr=0.1), "Write `learning_rate`"),
        (lambda w: optimizers.SGD(decay=0.1), "InverseTimeDecay"),
        (lambda w: optimizers.SGD(loss_scale_factor=8), "loss_scale_factor"),
        (lambda w: optimizers.Adam(beta_1=1), "beta_1"),
        (lambda w: optimizers.Adam(clipnorm=1, clipvalue=1), "only one"),
        (lambda w: optimizers.Adam().set_weights([]), "build"),
        (lambda w: optimizers.Adam().apply([torch.ones(4)]), "1 gradients for 0 weights"),
        (lambda w: optimizers.Adam().apply([None], [w]), "Every gradient is None"),
        (lambda w: optimizers.Adam().apply([torch.ones(1)], [w]), r"\(1,\) for the weight 'bias'"),
        (lambda w: optimizers.Adam().prepare([w, w]), "listed twice"),
        (lambda w: optimizers.Adam().prepare([torch.nn.Parameter(torch.ones(6)[::2])]), "gaps"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act(make_weights()[1])


def test_a_prepared_update_takes_gradients_of_any_layout():
    weight, gradient = torch.nn.Parameter(torch.zeros(2, 3)), torch.tensor([[1.0, -1], [-1, -1], [1, 1]]).T
    with torch.no_grad():
        optimizers.Adam(0.5).prepare([weight])([gradient])
    torch.testing.assert_close(weight.detach(), -0.5 * gradient)

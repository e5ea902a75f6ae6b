import copy
import json
import pickle

import pytest
import torch

from kerasish import optimizers
from tests.optimizers.cases import assert_identical, gradients_for, make_weights, train

MAKERS = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.1, fused=True),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True, foreach=True),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1),
    "groups": lambda weights: torch.optim.RMSprop(
        [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.3}]
    ),
}
every_maker = pytest.mark.parametrize("maker", MAKERS.values(), ids=MAKERS)


def resumed(optimizer, weights, maker):
    twins = copy.deepcopy(weights)
    twin = optimizers.get(maker(twins))
    twin.load_state_in_keras_order(twins, optimizer.state_in_keras_order(weights))
    exact = {
        key: value.contiguous() if torch.is_tensor(value) else json.loads(json.dumps(value))
        for key, value in optimizer.exact_state(weights).items()
    }
    twin.load_exact_state(twins, exact)
    return twin, twins


@every_maker
def test_steps_are_those_of_a_plain_torch_loop(maker):
    weights, twins = make_weights(), make_weights()
    optimizer, plain = optimizers.get(maker(weights)), maker(twins)
    update = optimizer.prepare(weights)
    for step in range(3):
        with torch.inference_mode():
            gradients = gradients_for(weights, step)
            update(gradients)
        assert_identical(gradients, gradients_for(weights, step))
        for twin, gradient in zip(twins, gradients_for(twins, step), strict=True):
            twin.grad = gradient
        plain.step()
    assert_identical(weights, twins)
    assert all(weight.grad is None for weight in weights)
    assert int(optimizer.iterations) == 3 and not optimizer.needs_closure


@every_maker
def test_resuming_and_pickling_are_exact(maker):
    weights = make_weights()
    optimizer = optimizers.get(maker(weights))
    train(optimizer, weights, range(3))
    optimizer.learning_rate = 0.1 / 3
    copies = [resumed(optimizer, weights, maker), pickle.loads(pickle.dumps((optimizer, weights)))]
    train(optimizer, weights, range(3))
    for twin, twins in copies:
        train(twin, twins, range(3))
        assert_identical(weights, twins)


@every_maker
def test_it_trains_on_after_diverging_and_moving(maker):
    weights = make_weights()
    optimizer = optimizers.get(maker(weights))
    optimizer.apply([gradient * torch.nan for gradient in gradients_for(weights, 0)], weights)
    optimizer.reset_non_finite_state()
    for dtype in ("float32", "float64"):
        for weight, fresh in zip(weights, make_weights(dtype), strict=True):
            weight.data = fresh.data
        train(optimizer, weights, range(2))
        assert all(weight.isfinite().all() for weight in weights)


def test_the_rate_keeps_the_ratios_of_the_groups_through_zero():
    inner = MAKERS["groups"](make_weights())
    optimizer = optimizers.get(inner)
    optimizer.learning_rate = 0
    optimizer.learning_rate.assign(0.1)
    assert [group["lr"] for group in inner.param_groups] == pytest.approx([0.1, 3.0])
    inner.param_groups[0]["lr"] = 0.7
    assert float(optimizer.learning_rate) == 0.7


def test_the_ratios_survive_resuming_at_a_rate_of_zero():
    weights = make_weights()
    optimizer = optimizers.get(MAKERS["groups"](weights))
    optimizer.learning_rate = 0
    twin, _ = resumed(
        optimizer, weights, lambda twins: torch.optim.RMSprop([{"params": twins[:1]}, {"params": twins[1:]}])
    )
    twin.learning_rate = 0.1
    assert [group["lr"] for group in twin.optimizer.param_groups] == pytest.approx([0.1, 3.0])


def test_constraints_clipping_and_a_frozen_weight():
    weights = make_weights()
    weights[0].constraint = torch.relu
    weights[2].grad = torch.tensor(5.0)
    optimizer = optimizers.TorchOptimizer(torch.optim.SGD(weights, 1.0), clipvalue=0.25)
    optimizer.apply([torch.ones_like(weight) for weight in weights[:2]], weights[:2])
    kernel, bias, scalar = make_weights()
    assert_identical(weights, [(kernel - 0.25).relu(), bias - 0.25, scalar])


def test_lbfgs_takes_a_closure_and_resumes():
    def maker(weights):
        return torch.optim.LBFGS(weights, max_iter=3)

    def step(optimizer, weights):
        def closure():
            loss = (torch.arange(1, 5) * (weights[0] - 2) ** 2).sum()
            return loss, torch.autograd.grad(loss, weights)

        return optimizer.minimize_closure(closure, weights)

    weights = [torch.nn.Parameter(torch.zeros(4))]
    optimizer = optimizers.get(maker(weights))
    assert optimizer.needs_closure
    assert step(optimizer, weights) == 40
    twin, twins = resumed(optimizer, weights, maker)
    for _ in range(4):
        assert step(optimizer, weights) == step(twin, twins)
    assert weights[0].tolist() == pytest.approx([2] * 4, abs=1e-3)
    assert weights[0].grad is None
    with pytest.raises(TypeError, match="minimize_closure"):
        optimizer.apply([torch.ones(4)], weights)


def test_mistakes_are_named():
    weights = make_weights()
    optimizer = optimizers.get(torch.optim.SGD(weights))
    with pytest.raises(ValueError, match="holds none of the weights"):
        optimizer.prepare(make_weights())
    with pytest.raises(TypeError, match="save_weights"):
        optimizer.get_config()
    with pytest.raises(ValueError, match="not that of torch's Adam"):
        resumed(optimizer, weights, MAKERS["adam"])


def test_a_class_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"LBFGS\(model.parameters\(\)\)"):
        optimizers.get(torch.optim.LBFGS)

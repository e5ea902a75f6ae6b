import json

import numpy as np
import pytest
import torch

from kerasish import optimizers
from kerasish.optimizers import schedules
from tests.optimizers.cases import make_weights, train

CASES = [
    ("ExponentialDecay", (0.1, 7, 0.5)),
    ("ExponentialDecay", (0.1, 7, 0.5, True)),
    ("InverseTimeDecay", (0.1, 7, 0.5)),
    ("InverseTimeDecay", (0.1, 7, 0.5, True)),
    ("PiecewiseConstantDecay", ([3, 10], [1.0, 0.5, 0.1])),
    ("PolynomialDecay", (0.1, 7)),
    ("PolynomialDecay", (0.1, 7, 0.01, 0.5, True)),
    ("CosineDecay", (0.1, 20, 0.1)),
    ("CosineDecay", (0.0, 20, 0.1, "warm", 0.3, 5)),
    ("CosineDecayRestarts", (0.1, 4)),
    ("CosineDecayRestarts", (0.1, 4, 1.0, 0.5, 0.1)),
    ("CosineDecayRestarts", (0.1, 17, 0.6, 0.9)),
]


@pytest.mark.parametrize(("name", "args"), CASES, ids=str)
def test_rates_and_config_are_those_of_keras(keras, name, args):
    ours, theirs = (getattr(module, name)(*args) for module in (schedules, keras.optimizers.schedules))
    rates = [ours(step) for step in range(32)]
    assert {type(rate) for rate in rates} == {float}
    np.testing.assert_allclose(rates, [float(theirs(step)) for step in range(32)], rtol=1e-5, atol=1e-7)
    assert ours(np.arange(32)).tolist() == ours(torch.arange(32)).tolist() == rates
    assert ours.get_config() == theirs.get_config()
    assert schedules.deserialize(json.loads(json.dumps(schedules.serialize(ours))))(9) == rates[9]


@pytest.mark.parametrize("t_mul", [2, 3, 10])
def test_restarts_fall_on_their_steps(t_mul):
    schedule = schedules.CosineDecayRestarts(1.0, 5, t_mul)
    for restart in np.cumsum([5 * t_mul**i for i in range(7)]).tolist():
        assert schedule(restart) == pytest.approx(1)
        assert schedule(restart - 1) < 0.1


def test_a_users_schedule_gets_a_tensor():
    class WarmUp(schedules.LearningRateSchedule):
        def __init__(self, steps):
            self.steps = steps

        def __call__(self, step):
            return torch.minimum(torch.rsqrt(step + 1), (step + 1) / self.steps)

    optimizer = optimizers.SGD(WarmUp(4))
    assert float(optimizer.learning_rate) == 0.25
    train(optimizer, make_weights(), range(15))
    assert float(optimizer.learning_rate) == 0.25
    record = json.loads(json.dumps(optimizers.serialize(optimizer)))
    assert optimizers.deserialize(record, {"WarmUp": WarmUp}).get_config() == optimizer.get_config()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.ExponentialDecay(0.1, 0, 0.5), "decay_steps"),
        (lambda: schedules.PiecewiseConstantDecay([1, 2], [0.1, 0.2]), "need 3 `values`"),
        (lambda: schedules.PiecewiseConstantDecay([2, 1], [0.1, 0.2, 0.3]), "rising order"),
        (lambda: schedules.CosineDecay(0.1, 10, warmup_steps=5), "warmup_target"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_module_lists_the_names_that_keras_does(keras):
    assert dir(schedules) == [name for name in dir(keras.optimizers.schedules) if not name.startswith("_")]


def test_shrinking_restarts_end_at_the_floor():
    schedule = schedules.CosineDecayRestarts(1.0, 10, t_mul=0.5, alpha=0.1)  # 10 + 5 + 2.5 + ... = 20
    assert [float(schedule(step)) for step in (15, 20, 99)] == pytest.approx([1, 0.1, 0.1])

"""The update inside generated code, against the eager one."""

from unittest import mock

import numpy as np
import pytest

import kerasish
from kerasish import callbacks, layers, optimizers
from kerasish.optimizers.update import NEGLIGIBLE, Update
from tests.layers.contract import assert_close
from tests.optimizers.cases import OPTIONS, RULES
from tests.training.helpers import count_eager_steps

X = np.random.default_rng(0).normal(size=(80, 5)).astype("float32")


def trained(optimizer, x=X, hooks=lambda model: [], **options):
    kerasish.utils.set_random_seed(0)
    model = kerasish.Sequential([kerasish.Input((5,)), layers.Dense(19, "tanh"), layers.Dense(2)])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse", **options)
    model.fit(x, np.sin(X[:, :2]), 8, 2, callbacks=hooks(model), verbose=0)
    return model


def state(model):
    return [*model.get_weights(), *model.optimizer.variables]


@pytest.mark.parametrize(
    ("name", "settings"), [*RULES, *(("RMSprop", options) for options in OPTIONS)], ids=str
)
def test_each_rule_follows_its_schedule(name, settings):
    def make():
        return getattr(optimizers, name)(optimizers.schedules.CosineDecay(0.01, 25), **settings)

    with mock.patch.object(Update, "step", autospec=True, side_effect=Update.step) as in_python:
        model = trained(make())
    stays_outside = name in ("Adam", "AdamW") or "use_ema" in settings
    assert in_python.call_count == 20 * stays_outside
    assert_close(state(model), state(trained(make(), run_eagerly=True)), 2e-5)


def test_a_schedule_is_asked_only_for_steps_that_are_made():
    class Listed(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            asked.append(int(step))
            return 0.01

    asked = []
    trained(optimizers.SGD(Listed()))
    assert asked == list(range(20))


def test_a_cycled_momentum_takes_effect_and_is_still_replayed():
    def cycling(model):
        def cycle(step, logs):
            model.optimizer.momentum = 0.9 - 0.04 * int(model.optimizer.iterations)

        return [callbacks.LambdaCallback(on_train_batch_begin=cycle)]

    with count_eager_steps() as eager:
        model = trained(optimizers.SGD(0.1, 0.9), hooks=cycling)
    assert not eager
    assert_close(
        state(model), state(trained(optimizers.SGD(0.1, 0.9), hooks=cycling, run_eagerly=True)), 1e-5
    )


def test_slots_do_not_linger_near_zero():
    model = trained(optimizers.RMSprop(rho=0.001))
    model.fit(X * [0, 1, 1, 1, 1], X[:, :2], 8, verbose=0, steps_per_epoch=12)
    velocity = model.optimizer.variables[2].numpy()
    assert not velocity[0].any() and (velocity[1:] > NEGLIGIBLE).all()

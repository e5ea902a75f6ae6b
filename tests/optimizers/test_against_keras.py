import json

import numpy as np
import pytest
import torch

from kerasish import optimizers
from kerasish.core.tensors import to_numpy
from tests.optimizers.cases import OPTIONS, RULES, arrays, make_weights, train

# Keras's own conversion of a tensor.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")


def twins(keras, name, settings, dtype="float32"):
    settings = {"learning_rate": 0.0625} | settings
    names = ["kernel", "bias", "scalar"]
    variables = [
        keras.Variable(a, dtype=dtype, name=n) for a, n in zip(arrays(999, dtype), names, strict=True)
    ]
    ours, theirs = (getattr(module, name)(**settings) for module in (optimizers, keras.optimizers))
    return ours, make_weights(dtype), theirs, variables


def assert_close(ours, theirs, tolerance=2e-5, floor=0.0):
    """Each array agrees, relative to its largest element."""
    for mine, expected in zip(ours, theirs, strict=True):
        expected = to_numpy(expected.value)
        assert mine.shape == expected.shape
        atol = tolerance * np.abs(expected).max() + floor
        np.testing.assert_allclose(to_numpy(mine), expected, rtol=0, atol=atol)


def step_both(ours, weights, theirs, variables, dtype="float32", scale=1.0, steps=range(9)):
    for step in steps:
        if step in (4, 6, 7):
            ours.learning_rate = theirs.learning_rate = {4: 0.25, 6: 0.0, 7: 0.03125}[step]
        gradients = arrays(step, dtype, scale)
        ours.apply([torch.from_numpy(gradient.copy()) for gradient in gradients], weights)
        theirs.apply([torch.from_numpy(gradient) for gradient in gradients], variables)
        assert_close(weights, variables)
    assert int(ours.iterations) == int(theirs.iterations)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1.0), ("float32", 1e-6), ("float64", 1.0)])
@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_rules_and_their_saved_state(keras, name, settings, dtype, scale):
    ours, weights, theirs, variables = twins(keras, name, settings, dtype)
    step_both(ours, weights, theirs, variables, dtype, scale)
    # RMSprop knows its velocity as precisely as the velocity plus epsilon, which is all that it uses.
    floor = 2e-6 * ours.epsilon if name == "RMSprop" else 0.0
    assert_close(ours.state_in_keras_order(weights), theirs.variables, floor=floor)
    assert_close(ours.variables, theirs.variables, floor=floor)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", ["SGD", "Nadam", "Adam"])
def test_options(keras, name, options):
    ours, weights, theirs, variables = twins(keras, name, options)
    step_both(ours, weights, theirs, variables, steps=range(10))
    assert_close(ours.state_in_keras_order(weights), theirs.variables)
    ours.finalize_variable_values(weights)
    theirs.finalize_variable_values(variables)
    assert_close(weights, variables)


def test_exclusions_and_constraints(keras):
    ours, weights, theirs, variables = twins(keras, "AdamW", {"weight_decay": 0.5})
    for optimizer, group in ((ours, weights), (theirs, variables)):
        optimizer.exclude_from_weight_decay(var_list=[group[2]], var_names=["^bi"])
        group[0].constraint = lambda weight: keras.ops.clip(weight, -0.5, 0.5)
    step_both(ours, weights, theirs, variables)
    assert weights[0].abs().max() <= 0.5


@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_continuing_from_keras_config_and_state(keras, name, settings):
    first, weights, theirs, variables = twins(keras, name, settings)
    step_both(first, weights, theirs, variables, steps=range(3))
    ours = optimizers.get(json.loads(json.dumps(keras.optimizers.serialize(theirs))))
    ours.load_state_in_keras_order(weights, [to_numpy(variable.value) for variable in theirs.variables])
    step_both(ours, weights, theirs, variables, steps=range(3, 6))
    back = keras.optimizers.deserialize(json.loads(json.dumps(optimizers.serialize(ours))))
    assert back.get_config() == theirs.get_config()


@pytest.mark.parametrize("name", sorted({name for name, _ in RULES}))
def test_defaults(keras, name):
    expected = getattr(keras.optimizers, name)(name="n").get_config()
    del expected["loss_scale_factor"]
    assert getattr(optimizers, name)(name="n").get_config() == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}])
def test_a_schedule_sees_the_same_steps(keras, options):
    _, weights, _, variables = twins(keras, "Adam", {})
    ours, theirs = (
        module.Adam(module.schedules.ExponentialDecay(0.1, 2, 0.5), **options)
        for module in (optimizers, keras.optimizers)
    )
    train(ours, weights, range(6))
    for step in range(6):
        theirs.apply([torch.from_numpy(gradient) for gradient in arrays(step)], variables)
    assert_close(weights, variables)
    assert_close(ours.state_in_keras_order(weights), theirs.variables)
    assert float(ours.learning_rate) == pytest.approx(float(theirs.learning_rate))


def test_a_missing_gradient_keeps_the_shared_step_count(keras):
    ours, weights, theirs, variables = twins(keras, "Adam", {})
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        for step in range(5):
            gradients = [torch.from_numpy(gradient) for gradient in arrays(step)]
            gradients[step % 3] = None
            ours.apply(gradients, weights)
            theirs.apply(gradients, variables)
    assert_close(weights, variables)


def test_a_subclass_written_for_keras(keras):
    def define(base):
        class Heavy(base):
            def __init__(self, learning_rate=0.1, momentum=0.5, **kwargs):
                super().__init__(learning_rate=learning_rate, **kwargs)
                self.momentum = momentum

            def build(self, variables):
                if self.built:
                    return
                super().build(variables)
                self.means = [self.add_variable_from_reference(v, "mean", "ones") for v in variables]

            def update_step(self, gradient, variable, learning_rate):
                mean = self.means[self._get_variable_index(variable)]
                self.assign(mean, mean * self.momentum + gradient)
                self.assign_sub(variable, mean * learning_rate)

        return Heavy

    _, weights, _, variables = twins(keras, "SGD", {})
    ours = define(optimizers.Optimizer)(clipvalue=1.0)
    theirs = define(keras.optimizers.Optimizer)(clipvalue=1.0)
    step_both(ours, weights, theirs, variables)
    assert_close(ours.state_in_keras_order(weights), theirs.variables)
    twin = type(ours).from_config(ours.get_config())
    twin.load_state_in_keras_order(weights, ours.state_in_keras_order(weights))
    step_both(twin, weights, theirs, variables, steps=[10])
    with pytest.raises(ValueError, match="built without"):
        train(ours, make_weights(), [0])

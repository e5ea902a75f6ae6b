import inspect
import json

import numpy as np
import pytest
import torch

from kerasish import activations
from kerasish.core import registry, tags
from tests.ops.oracle import assert_same, floats

X = floats(3, 4, 6, low=-8, high=8)
SETTINGS = [
    ("relu", {"negative_slope": 0.1}),
    ("relu", {"max_value": 2.0}),
    ("relu", {"threshold": -1.0}),
    ("relu", {"negative_slope": 0.1, "max_value": 3.0, "threshold": 1.0}),
    ("leaky_relu", {"negative_slope": 0.5}),
    ("elu", {"alpha": 0.5}),
    ("celu", {"alpha": 0.5}),
    ("gelu", {"approximate": True}),
    ("squareplus", {"b": 1}),
    *[(name, {"threshold": 2.0}) for name in ("soft_shrink", "hard_shrink")],
    *[(name, {"axis": 1}) for name in ("glu", "softmax", "log_softmax", "sparsemax")],
]


def test_every_keras_activation(keras):
    names = {name for name, member in vars(keras.activations).items() if inspect.isfunction(member)}
    for name in sorted(names - {"get", "serialize", "deserialize", "linear"}):
        ours, theirs = getattr(activations, name), getattr(keras.activations, name)
        assert_same(ours, theirs, X, *((1.0, -2.0) if name == "threshold" else ()))
        assert activations.get(name) is ours
        assert activations.serialize(ours) == keras.activations.serialize(theirs)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_settings(keras, name, settings):
    assert_same(getattr(activations, name), getattr(keras.activations, name), X, **settings)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (activations.unit_step, lambda u: u >= 0),
        (activations.symmetric_step, lambda u: np.where(u >= 0, 1, -1)),
        (activations.saturating_linear, lambda u: np.clip(u, 0, 1)),
        (activations.symmetric_saturating_linear, lambda u: np.clip(u, -1, 1)),
        (activations.radial_basis, lambda u: np.exp(-(u**2) / 2)),
        (activations.RadialBasis(1, 3), lambda u: np.exp(-((u - 1) ** 2) / 18)),
        (activations.Sigmoid(2), lambda u: 1 / (1 + np.exp(-2 * u))),
        (activations.Tanh(0.5), lambda u: np.tanh(u / 2)),
    ],
)
def test_classic_formulas_also_after_saving(activation, formula):
    u = np.array([-3, -1, -0.4, -1e-30, -0.0, 0, 0.4, 1, 3])
    restored = activations.deserialize(json.loads(json.dumps(activations.serialize(activation))))
    for function in (activation, restored):
        np.testing.assert_allclose(function(torch.tensor(u)), formula(u), rtol=1e-12)


@pytest.mark.parametrize("step", [activations.unit_step, activations.symmetric_step])
def test_steps_have_zero_gradient_and_keep_nan(step):
    x = torch.tensor([-torch.inf, -0.5, 0.0, 2.0], requires_grad=True)
    step(x).sum().backward()
    assert x.grad.tolist() == [0] * 4
    assert step(torch.tensor(torch.nan)).isnan()


def test_gradients_match_finite_differences():
    x = torch.tensor(X[0, :2], dtype=torch.float64, requires_grad=True)
    for member in set(registry.members("activations")) - {activations.threshold}:
        assert torch.autograd.gradcheck(activations.get(member), x), member


def test_sparsemax_has_its_gradient_with_tied_scores():
    x = torch.tensor([0.3, 0.3, 0.1, -2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(activations.sparsemax, x)


def test_logits_travel_with_probabilities():
    x = torch.tensor(X)
    for axis in (-1, 2, (2,)):
        logits = tags.get_logits(activations.softmax(x, axis))
        assert logits.scores is x and logits.activation == "softmax"
    assert tags.get_logits(activations.softmax(x, 1)) is None
    logits = tags.get_logits(activations.Sigmoid(2)(x))
    assert torch.equal(logits.scores, 2 * x) and logits.activation == "sigmoid"


def test_get():
    assert activations.get(None) is activations.linear and activations.linear(X) is X
    assert activations.get(torch.sin) is torch.sin
    assert activations.deserialize("wave", {"wave": torch.sin}) is torch.sin
    with pytest.raises(ValueError, match="Did you mean 'relu'"):
        activations.get("rellu")
    with pytest.raises(TypeError, match="callable"):
        activations.get(3)
    for make in (lambda: activations.RadialBasis(width=0), lambda: activations.radial_basis(X, width=0)):
        with pytest.raises(ValueError, match="width"):
            make()

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerasish.gradients import SigmoidFunction, TanhFunction
from kerasish.layers import Activation, Dense
from tests.gradients.helpers import check, normal, stack

both = pytest.mark.parametrize(
    ("function", "builtin"), [(SigmoidFunction, torch.sigmoid), (TanhFunction, torch.tanh)]
)


@both
@given(point=st.floats(-8, 8), beta=st.floats(-3, 3))
def test_hand_autograd_and_differences_agree(function, builtin, point, beta):
    x = torch.tensor(point, dtype=torch.float64, requires_grad=True)
    (by_hand,) = torch.autograd.grad(function.apply(x, beta), x)
    (automatic,) = torch.autograd.grad(builtin(beta * x), x)
    differences = (builtin(beta * (x + 1e-6)) - builtin(beta * (x - 1e-6))) / 2e-6
    assert abs(by_hand - automatic) < 1e-14
    assert abs(by_hand - differences) < 1e-8


@both
@pytest.mark.parametrize("beta", [(), (2.0,)])
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # torch's forward mode calls it.
def test_second_derivatives_and_forward_mode(function, builtin, beta):
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert check(function, (x, *beta)).ok
    assert torch.autograd.gradcheck(function.apply, (x, *beta), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function.apply, (x, *beta), check_fwd_over_rev=True)


@both
def test_func_transforms(function, builtin):
    x = torch.randn(4, dtype=torch.float64)
    for transform in (
        torch.func.vmap,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.vmap(torch.func.grad(f)),
    ):
        torch.testing.assert_close(transform(function.apply)(x), transform(builtin)(x))


@both
def test_extreme_inputs(function, builtin):
    x = torch.tensor([-torch.inf, -3e38, -1e4, 1e4, 3e38, torch.inf], requires_grad=True)
    y = function.apply(x, 2.0)
    assert torch.equal(y, builtin(x))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros(6))


@both
def test_trains_like_the_builtin(function, builtin):
    results = []
    for activation in (function.apply, builtin):
        torch.manual_seed(0)
        model = stack(Dense(3), Activation(activation), Dense(1), loss="mse")
        model.fit(normal(16, 4), normal(16), batch_size=4, verbose=0)
        results.append(model.get_weights()[0])
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_tensor_beta_is_refused():
    with pytest.raises(TypeError, match="`beta` must be a number"):
        SigmoidFunction.apply(torch.ones(2), torch.ones((), requires_grad=True))

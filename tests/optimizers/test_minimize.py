import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kerasish.core import registry
from kerasish.optimizers import SGD, LevenbergMarquardt, LossScaleOptimizer, Newton, minimize
from kerasish.optimizers.minimize import FunctionSurface

NEED_MORE = {"LevenbergMarquardt", "LossScaleOptimizer"}  # A vector of errors, and an inner optimizer.


def bowl(x):
    return x[0] ** 2 + 25 * x[1] ** 2


def quartic(x):
    return (x[1] - x[0]) ** 4 + 8 * x[0] * x[1] - x[0] + x[1] + 3


def test_steepest_descent_digit_for_digit():
    start = np.array([0.5, 0.5])
    path = minimize(bowl, start, SGD(0.01), steps=2)
    assert_allclose(path, [[0.5, 0.5], [0.49, 0.25], [0.4802, 0.125]], rtol=1e-15)
    assert path.dtype == np.float64 and (start == 0.5).all()


def test_stable_below_two_over_the_largest_eigenvalue():
    assert abs(minimize(bowl, [0.5, 0.5], SGD(0.039))[-1, 1]) < 0.01
    assert abs(minimize(bowl, [0.5, 0.5], SGD(0.041))[-1, 1]) > 10


@pytest.mark.parametrize("damped", [True, False])
def test_newton_solves_a_quadratic_in_one_step(damped):
    assert_allclose(minimize(bowl, [0.5, 0.5], Newton(damped=damped), 3)[1:], 0, atol=1e-15)
    assert_allclose(minimize(bowl, [0.5, 0.5], Newton(0.5, damped), 1)[1], 0.25)


@pytest.mark.parametrize(
    ("start", "end"), [((1.5, 0), 0.55358), ((-1.5, 0), -0.418783), ((0.75, 0.75), -0.134797)]
)
def test_pure_newton_on_the_quartic(start, end):
    assert_allclose(minimize(quartic, start, Newton(damped=False), 12)[-1], [end, -end], atol=1e-6)


def test_damping_avoids_the_saddle():
    path = minimize(quartic, (0.75, 0.75), Newton(), 25)
    assert min(abs(path[-1, 0] - 0.55358), abs(path[-1, 0] + 0.418783)) < 1e-6
    assert (np.diff(quartic(path.T)) < 1e-14).all()


def test_levenberg_marquardt_on_rosenbrock():
    path = minimize(lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], LevenbergMarquardt(), 40)
    assert_allclose(path[-1], 1, rtol=1e-12)


@pytest.mark.parametrize(
    "optimizer",
    [
        *sorted({kind.__name__ for kind in registry.members("optimizers")} - NEED_MORE),
        LossScaleOptimizer(SGD()),
        SGD,
        torch.optim.LBFGS,
        lambda x: torch.optim.Adam(x, lr=0.1),
    ],
)
def test_every_optimizer_descends(optimizer):
    path = minimize(lambda x: x.cosh().sum(), np.ones((2, 3)), optimizer, 3)
    assert path.shape == (4, 2, 3) and (abs(path[-1]) < 1).all()


@pytest.mark.parametrize(
    ("f", "optimizer", "message"),
    [
        (lambda x: x, "sgd", "one number"),
        (bowl, LevenbergMarquardt(), "vector of errors"),
        (lambda x: x.round().sum().item(), "sgd", "does not depend"),
        (lambda x: (-x).log().sum(), "newton", "nan at `x0`"),
        (lambda x: x[0] ** 2, Newton(damped=False), "singular"),
        (lambda x: (x - 1).abs().sqrt().sum(), Newton(), "NaN or infinity in its derivatives"),
        (bowl, 3, "Expected a name"),
    ],
)
def test_bad_input(f, optimizer, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        minimize(f, [1.0, 1.0], optimizer)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "newton", "levenberg_marquardt", torch.optim.LBFGS])
@pytest.mark.parametrize("x0", [[1.0, 1.0], [0.0, 1.0]])
def test_terms_that_autograd_misses_are_descended(optimizer, x0):
    def path(cos):
        def errors(x):
            return [cos(x[0]) + x[0] / 2 - 2, x[1] - x[0], x[1] / 3]

        f = errors if optimizer == "levenberg_marquardt" else lambda x: sum(e**2 for e in errors(x))
        return minimize(f, x0, optimizer, 6)

    assert_allclose(path(math.cos), path(torch.cos), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_function_that_autograd_misses_whole():
    assert_allclose(minimize(lambda x: math.cos(x), 2.0, "newton", 9)[-1], math.pi)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x0", [[0.0, 0.0], [1.0, 1.0], [1e4, -1e-6]])
def test_kinks_noise_and_float32_are_not_taken_for_missed_terms(x0):
    for f in (
        torch.abs,
        torch.relu,
        torch.sin,
        lambda x: x**3,
        torch.Tensor.float,
        lambda x: x + torch.randn(2),
    ):
        assert not FunctionSurface(lambda x, f=f: f(x).sum(), x0).autograd_misses_terms()


def test_numpy_in_the_function_is_explained():
    with pytest.raises(RuntimeError, match="torch's operations rather than NumPy's"):
        minimize(lambda x: x @ np.eye(2) @ x, [1.0, 1.0])


def test_a_start_on_the_edge_of_the_domain_is_not_refused():
    path = minimize(lambda x: -torch.distributions.Exponential(1.0).log_prob(x) - 2 * x, 0.0, SGD(0.5), 1)
    assert path.tolist() == [0, 0.5]

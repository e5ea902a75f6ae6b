"""The RBF network and the echo state network."""

import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator
from sklearn.linear_model import Ridge

from kerasish.classic import EchoStateNetwork, RBFNetwork
from kerasish.classic.echo_state import spectral_radius
from tests.layers.contract import assert_close

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-1, 1, (2, 60, 2))
Y = np.sin(3 * X) + 2


@pytest.mark.parametrize("ridge", [0, 0.1])
@pytest.mark.parametrize("use_bias", [False, True])
def test_a_center_on_each_row_gives_scipys_interpolant(use_bias, ridge):
    network = RBFNetwork(width=0.25, ridge=ridge, use_bias=use_bias)
    network.fit(X, Y, verbose=0)
    peer = RBFInterpolator(X, Y, None, ridge, "gaussian", 1 / (0.25 * 2**0.5), use_bias - 1)
    assert_close(network.predict(NEW), peer(NEW), 1e-7)


def test_repeated_rows_are_averaged():
    network = RBFNetwork(ridge=0)
    network.fit([0, 0, 1, 2], [1, 3, 5, 0], verbose=0)
    assert_close(network.predict([0, 1, 2]), np.array([2, 5, 0]), 1e-7)


@pytest.mark.parametrize("use_bias", [False, True])
def test_centers_are_k_means_and_the_readout_is_ridge_regression(use_bias):
    network = RBFNetwork(7, ridge=0.01, use_bias=use_bias, seed=0)
    network.fit(X[:40], Y[:40], verbose=0)
    loss = network.partial_fit(X[40:], Y[40:])["loss"]
    centers = network.centers.numpy()
    squares = ((X[:, None] - centers) ** 2).sum(-1)
    assert_close(centers, np.array([X[:40][squares[:40].argmin(1) == k].mean(0) for k in range(7)]), 1e-12)
    hidden = np.exp(-squares / (2 * float(network.sigma) ** 2))
    expected = Ridge(0.01, fit_intercept=use_bias).fit(hidden, Y).predict(hidden)
    assert_close([network.predict(X), network.to_sequential().predict(X)], [expected] * 2, 1e-9)
    assert loss == pytest.approx(((expected - Y) ** 2).mean()) == network.evaluate(X, Y)["loss"]


def fitted_reservoir(x=X, y=Y, units=150):
    network = EchoStateNetwork(units, 0.8, 0.3, ridge=0.01, washout=5, seed=0)
    network.fit(x, y, verbose=0)
    return network


@pytest.mark.parametrize("units", [20, 300])
def test_states_and_readout_follow_the_formulas(units):
    x = RNG.normal(size=(2100, 2))
    network = fitted_reservoir(x, np.roll(x, 1, 0), units)
    kernel, recurrent, bias = network.get_weights()[:3]
    states = [np.zeros(units)]
    for row in x:
        states.append(0.7 * states[-1] + 0.3 * np.tanh(row @ kernel + states[-1] @ recurrent + bias))
    states = np.array(states[1:])
    assert_close(
        [network.states(x), network.states(np.stack([x[9:18], x[:9]]))[1]], [states, states[:9]], 1e-12
    )
    assert_close(network.predict(x), Ridge(0.01).fit(states[5:], x[4:-1]).predict(states), 1e-8)
    assert abs(np.linalg.eigvals(recurrent)).max() == pytest.approx(0.8)


def test_states_and_outputs_are_reservoirpys():
    nodes = pytest.importorskip("reservoirpy.nodes")
    network = fitted_reservoir()
    kernel, recurrent, bias = network.get_weights()[:3]
    states = nodes.Reservoir(lr=0.3, W=recurrent.T, Win=kernel.T, bias=bias).run(X)
    assert_close(network.states(X), states, 1e-12)
    assert_close(network.predict(X), nodes.Ridge(0.01).fit(states, Y, warmup=5).run(states), 1e-9)


@pytest.mark.parametrize("connectivity", [0.003, 0.1, 1])
def test_the_radius_of_a_large_matrix(connectivity):
    matrix = RNG.normal(size=(450, 450)) * (RNG.random((450, 450)) < connectivity)
    assert spectral_radius(torch.tensor(matrix)) == pytest.approx(abs(np.linalg.eigvals(matrix)).max(), 1e-6)


def test_a_free_run_feeds_outputs_back():
    network, series = fitted_reservoir(X[:-1], X[1:]), X[:-1]
    for _ in range(4):
        series = np.concatenate([series, network.predict(series)[-1:]])
    several = network.forecast(4, np.stack([NEW[:-1], X[:-1]]))
    assert_close([network.forecast(4), network.forecast(4, X[:-1]), several[1]], [series[-4:]] * 3, 1e-10)


def test_mistakes_are_named():
    for call, reason in [
        (lambda: EchoStateNetwork().fit(X[:50], Y[:50]), "Lower `washout`"),
        (lambda: EchoStateNetwork().fit(X, Y, shuffle=True), "cannot `shuffle`"),
        (lambda: EchoStateNetwork().fit(X[..., None], Y), "a target for each step"),
        (lambda: EchoStateNetwork(2, connectivity=1e-9).fit(X, Y), "without loops"),
        (lambda: fitted_reservoir(X, Y[:, 0]).forecast(1), "feed outputs back"),
        (lambda: RBFNetwork(61).fit(X, Y), "at least `units`=61 rows"),
        (lambda: RBFNetwork().fit(np.zeros(20_001), np.zeros(20_001)), "Give it `units`"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


def test_the_default_width_spans_the_holes_between_scattered_rows():
    sites, network = np.random.default_rng(0).uniform(0, 6, 300), RBFNetwork()
    network.fit(sites, np.sin(sites), verbose=0)
    between = np.linspace(sites.min(), sites.max(), 999)
    assert abs(network.predict(between) - np.sin(between)).max() < 1e-2


def test_the_default_width_still_meets_rough_targets():
    (*sites, heights), network = np.random.default_rng(0).normal(size=(4, 200)), RBFNetwork()
    network.fit(np.transpose(sites), heights, verbose=0)
    assert abs(network.predict(np.transpose(sites)) - heights).max() < 0.05


def test_an_echo_state_network_is_judged_after_its_washout():
    x, y = np.random.randn(2, 30, 1)
    network = EchoStateNetwork(8, washout=5)
    network.fit(x, y, verbose=0)
    errors = network.predict(x, verbose=0) - y
    assert network.evaluate(x, y)["loss"] == pytest.approx((errors[5:] ** 2).mean(), rel=1e-4)


def test_one_center_and_targets_with_two_axes():
    x, network = np.random.randn(6, 4), RBFNetwork(1)
    network.fit(x, np.random.randn(6, 2, 3), verbose=0)
    assert_close(network.to_sequential()(x), network.predict(x, verbose=0), 1e-4)

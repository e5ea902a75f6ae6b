import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

from kerasish import compiler
from kerasish.classic import Adaline, Hebb, MPNeuron, Perceptron

BITS = np.array(list(itertools.product([0, 1], repeat=2)))
FRUIT = [[1, -1, -1], [1, 1, -1]]


def test_the_mp_neuron_fires_from_its_threshold_on():
    assert MPNeuron([-1, 1], 2).predict([[2, 3], [2, 4], [2, 5]]).tolist() == [0, 1, 1]


def test_logic_gates_and_xor_from_three_neurons():
    both, or_and_nand = MPNeuron([1, 1], 2), MPNeuron([[1, -1], [1, -1]], [1, -1])
    assert both.predict(BITS).tolist() == [0, 0, 0, 1]
    assert or_and_nand.predict(BITS).T.tolist() == [[0, 1, 1, 1], [1, 1, 1, 0]]
    assert MPNeuron([-1], 0).predict([0, 1]).tolist() == [1, 0]
    assert torch.nn.Sequential(or_and_nand, both)(BITS).tolist() == [0, 1, 1, 0]


def test_the_mp_neuron_refuses_learning_and_bad_settings():
    with pytest.raises(TypeError, match="use a Perceptron"):
        MPNeuron([1, 1]).fit(BITS, [0, 0, 0, 1])
    with pytest.raises(ValueError, match=r"shapes are \(2,\) and \(2,\)"):
        MPNeuron([1, 1], [1, 2])
    with pytest.raises(ValueError, match="finite numbers"):
        MPNeuron([1, np.nan])


def test_the_perceptrons_worked_examples():
    steps = Perceptron(use_bias=False, initial_kernel=[1, -0.8]).trace([[1, 2], [-1, 2], [0, -1]], [1, 0, 0])
    assert_allclose(steps.kernels[..., 0], [[2, 1.2], [3, -0.8], [3, 0.2]], atol=1e-6)
    assert steps.biases is None
    steps = Perceptron(initial_kernel=[0.5, -1, -0.5], initial_bias=0.5).trace([*FRUIT, FRUIT[0]], [0, 1, 0])
    assert steps.kernels[..., 0].tolist() == [[-0.5, 0, 0.5], [0.5, 1, -0.5], [-0.5, 2, 0.5]]
    assert steps.biases[:, 0].tolist() == [-0.5, 0.5, -0.5]


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize(
    ("classes", "use_bias", "ties"), list(itertools.product([2, 5], *[[True, False]] * 2))
)
def test_the_perceptron_has_scikit_learns_weights(classes, use_bias, ties):
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 3, (2100, 6)) * 1.0 if ties else rng.normal(size=(2100, 6))
    y = (x @ rng.normal(size=(6, classes)) + rng.normal(0, 0.3, (2100, classes))).argmax(1)
    peer = linear_model.Perceptron(eta0=0.5, fit_intercept=use_bias, shuffle=False, tol=None, max_iter=3).fit(
        x, y
    )
    network = Perceptron(0.5, use_bias, dtype="float64")
    network.fit(x, y, epochs=3, verbose=0)
    assert_allclose(network.kernel.numpy().T, peer.coef_, atol=1e-10)
    assert_allclose(network.decision_function(x), peer.decision_function(x), atol=1e-10)
    if not ties:
        assert network.evaluate(x, y) == {"accuracy": peer.score(x, y)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [(0, 1), (7, -3), (True, False), (0.1, 0.2), ("yes", "no")])
def test_the_perceptron_takes_any_two_labels_and_stops_once_converged(labels):
    y, network = np.array(labels)[[0, 0, 0, 1]], Perceptron()
    history = network.fit(BITS, y, epochs=100, verbose=0)
    assert history.history["error_rate"][-1] == 0 and len(history.epoch) < 20
    assert_array_equal(network.predict(BITS), y, strict=True)


def test_the_perceptron_warns_on_xor_but_not_after_a_last_correction(recwarn):
    Perceptron().fit([[1], [-1]], [1, 0], epochs=1, verbose=0)
    assert not recwarn
    with pytest.warns(UserWarning, match="did not converge") as caught:
        assert len(Perceptron().fit(BITS, [0, 1, 1, 0], epochs=30, verbose=0).epoch) == 30
    assert caught[0].filename == __file__


def test_the_perceptrons_classes():
    network = Perceptron()
    with pytest.raises(ValueError, match="at least two classes"):
        network.partial_fit(BITS[:1], ["a"])
    with pytest.raises(ValueError, match="argmax"):
        network.partial_fit(BITS, np.eye(4))
    with pytest.raises(ValueError, match="NaN in y at row 1"):
        network.partial_fit(BITS, [0, np.nan, 1, 1])
    with pytest.raises(ValueError, match="different orders"):
        network.partial_fit(pd.DataFrame(BITS), pd.Series(list("aabb"))[::-1])
    network.partial_fit(pd.DataFrame(BITS), pd.Series(list("aabb"), dtype="category"))
    with pytest.raises(ValueError, match="label 'c'.*`classes=`"):
        network.partial_fit(BITS[:1], ["c"])
    told = Perceptron(classes=["c", "a", "b"])
    told.partial_fit([[1, 1]], ["c"])
    assert told.predict([[1, 1]]).tolist() == ["c"] and told.kernel.shape == (2, 3)


def test_the_lms_worked_example():
    network = Adaline(0.4, use_bias=False)
    steps = network.trace([*FRUIT, FRUIT[0]], [-1, 1, -1]).kernels[..., 0]
    assert_allclose(steps, [[-0.4, 0.4, 0.4], [0.16, 0.96, -0.16], [0.016, 1.104, -0.016]], atol=1e-6)
    network.fit(FRUIT, [-1, 1], epochs=30, verbose=0)
    assert_allclose(network.kernel.numpy()[:, 0], [0, 1, 0], atol=1e-5)


@pytest.mark.parametrize("rows", [5, 64, 2100])
def test_adaline_has_scikit_learns_weights(rows):
    x, y = np.random.randn(rows, 4), np.random.randn(rows, 2)
    network = Adaline(0.02, dtype="float64")
    network.fit(x, y, epochs=2, verbose=0)
    for unit in range(2):
        peer = linear_model.SGDRegressor(
            penalty=None, learning_rate="constant", eta0=0.02, shuffle=False, tol=None, max_iter=2
        )
        assert_allclose(network.predict(x)[:, unit], peer.fit(x, y[:, unit]).predict(x), atol=1e-12)


@pytest.mark.filterwarnings("error")
def test_adaline_tends_to_least_squares():
    x = np.random.randn(200, 3)
    y = x @ [1, -2, 0.5] + 3 + np.random.randn(200) * 0.3
    network = Adaline(0.001)
    network.fit(x, y, epochs=60, verbose=0)
    best = np.linalg.lstsq(np.c_[x, np.ones(200)], y, rcond=None)[0]
    assert_allclose(np.append(*network.get_weights()), best, atol=5e-3)
    assert network.predict(x).shape == (200,)


def test_an_unstable_rate_is_named():
    with pytest.warns(UserWarning, match="rate of 0.9 is unstable.*below 0.5 is stable"):
        Adaline(0.9).fit(FRUIT, [-1, 1], epochs=5, verbose=0)
    network = Adaline(0.9)
    with pytest.raises(FloatingPointError, match="rate of 0.9 is unstable"):
        network.fit(FRUIT * 500, [-1, 1] * 500, verbose=0)
    assert not network.kernel.any()


@pytest.mark.parametrize(
    ("activation", "weights"),
    [("symmetric_step", [1, -3.5, 4.5, 0.5]), (None, [1.75, -14.9375, 18.0625, -9.71875])],
)
def test_hebbs_worked_example(activation, weights):
    network = Hebb(learning_rate=1, activation=activation, saturation=None, initial_kernel=[1, -1, 0, 0.5])
    network.fit([[1, -2, 1.5, 0], [1, -0.5, -2, -1.5], [0, 1, -1, 1.5]], verbose=0)
    assert network.kernel[:, 0].tolist() == weights


def test_hebbs_weights_start_small_and_saturate():
    x, network = np.tile([1.0, -1.0], (500, 1)), Hebb(learning_rate=0.5, saturation=2)
    network.fit(x, epochs=0)
    assert 0 < network.kernel.abs().min() <= network.kernel.abs().max() <= 0.05
    assert network.fit(x, verbose=0).history["saturated"] == [1]
    assert sorted(network.kernel[:, 0].tolist()) == [-2, 2]
    with pytest.raises(FloatingPointError, match="Set a `saturation`"):
        Hebb(learning_rate=0.5, saturation=None).fit(x, verbose=0)
    with pytest.raises(ValueError, match="beyond the `saturation`"):
        Hebb(initial_kernel=[3, 0])


def test_supervised_hebb_recalls_orthonormal_keys_and_saturates_at_each_step():
    keys, values = np.linalg.qr(np.random.randn(6, 4))[0].T, np.random.randn(4, 3)
    network = Hebb(learning_rate=1, rule="supervised", saturation=None)
    network.fit(keys, values, verbose=0)
    assert_allclose(network.predict(keys), values, atol=1e-5)
    network = Hebb(learning_rate=1, rule="supervised")
    network.fit([1, 1, 1, 1], [1, 1, 1, -1], verbose=0)
    assert network.kernel.item() == 0


@pytest.mark.parametrize("units", [1, 2])
def test_ojas_rule_finds_the_leading_components(units):
    x = np.random.randn(500, 4) * [2, 1.2, 0.3, 0.2] @ np.linalg.qr(np.random.randn(4, 4))[0]
    network = Hebb(units, 0.003, "oja")
    network.fit(x, epochs=5, verbose=0)
    kernel, components = network.kernel.numpy(), np.linalg.svd(x, full_matrices=False)[2][:units]
    assert_allclose(kernel @ kernel.T, components.T @ components, atol=0.1)


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize(("features", "dtype"), [(1, "float64"), (64, "float32"), (301, "float64")])
def test_both_rules_have_scikit_learns_weights_at_any_width(features, dtype, has_compiler, monkeypatch):
    monkeypatch.setattr(compiler, "HAS_COMPILER", has_compiler)
    rng, same = np.random.default_rng(0), {"shuffle": False, "tol": None, "max_iter": 1}
    x, y = np.asfortranarray(rng.integers(-8, 9, (130, features)) / 8), rng.integers(3, size=130)
    perceptron, adaline = Perceptron(dtype=dtype), Adaline(0.004, dtype=dtype)
    perceptron.fit(x, y, verbose=0)
    assert_array_equal(perceptron.kernel.numpy().T, linear_model.Perceptron(**same).fit(x, y).coef_)
    adaline.fit(x, np.eye(3)[y], verbose=0)
    peer = linear_model.SGDRegressor(penalty=None, learning_rate="constant", eta0=0.004, **same)
    assert_allclose(adaline.predict(x)[:, 2], peer.fit(x, y == 2).predict(x), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimal_weights_meet_their_threshold(dtype):
    weights = np.array(list(itertools.product(range(-9, 10), repeat=2))).T
    for gap, output in [(0, 1), (0.001, 0)]:
        neurons = MPNeuron(weights / 10, weights.sum(0) / 10 + gap, dtype=dtype)
        assert (neurons.predict([[1, 1]]) == output).all()


def test_quantities_are_not_taken_for_classes():
    with pytest.raises(ValueError, match="30 different values.*Adaline"):
        Perceptron().fit(np.random.randn(30, 2), np.random.randn(30))


def test_labels_in_a_frame_of_one_column():
    network = Perceptron()
    network.fit([[-1], [1]], pd.DataFrame({"kind": ["no", "yes"]}), verbose=0)
    assert network.predict([[2], [-2]], verbose=0).tolist() == ["yes", "no"]

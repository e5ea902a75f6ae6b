from functools import partial

import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

from kerasish.classic import BAM, ContinuousHopfield, Hopfield

pytestmark = pytest.mark.filterwarnings("error")
STORAGES = ["hebb", "pseudo_inverse"]
seeds = strategies.integers(0, 10**6)


def bipolar(*shape, seed=0):
    return np.random.default_rng(seed).choice([-1.0, 1.0], shape)


def holding(network, *patterns):
    network.partial_fit(*patterns)
    return network


def spoilt(patterns):
    """A cue with a tenth of its values flipped, and one with half of them unknown."""
    flipped = np.where(np.random.rand(*patterns.shape) < 0.1, -patterns, patterns)
    return flipped, patterns * (np.random.rand(*patterns.shape) < 0.5)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (0, 255)])
@pytest.mark.parametrize("kind", [Hopfield, ContinuousHopfield])
def test_recall_from_noisy_and_partial_cues_in_the_patterns_coding(kind, storage, low, high):
    def coded(states):
        return low + (states + 1) / 2 * (high - low)

    patterns, network = bipolar(5, 10, 12), kind(storage=storage)
    assert network.fit(coded(patterns), epochs=3, verbose=0).history == {"patterns": [5], "stable": [1]}
    for cues in spoilt(patterns):
        assert_allclose(
            network.predict(coded(cues)), coded(patterns), atol=(kind is not Hopfield) * 0.01 * high
        )


@given(seeds)
def test_recall_is_the_textbook_sweep(seed):
    patterns, cues = bipolar(4, 13, seed=seed), np.random.default_rng(seed + 1).integers(-1, 2, (5, 13))
    network, kernel = holding(Hopfield(), patterns), patterns.T @ patterns - 4 * np.eye(13)
    assert_array_equal(network.kernel.numpy(), kernel)
    expected = cues.copy()
    for state in expected:
        for unit in list(range(13)) * 20:
            state[unit] = np.sign(kernel[unit] @ state) or state[unit] or 1
    assert_array_equal(network.predict(cues), expected)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "make", [Hopfield, ContinuousHopfield, partial(ContinuousHopfield, 30, activation="arctan")]
)
def test_energy_never_rises(make, storage):
    settings = {} if make is Hopfield else {"time_step": 1, "tolerance": 0.01}
    network = holding(make(storage=storage, dtype="float64", **settings), bipolar(12, 30))
    cues = np.random.uniform(-1, 1, (20, 30))
    states = network.trajectory(cues)
    energies = network.energy(states.reshape(-1, 30)).reshape(len(states), -1)
    assert np.diff(energies, axis=0).max() < 1e-9 and (energies[-1] < energies[0]).all()
    assert_array_equal(states[-1], network.predict(cues))


def test_capacity_is_near_0_138_n():
    def overlap(load):
        patterns = bipolar(round(load * 600), 600)
        return (holding(Hopfield(), patterns).predict(patterns[:25]) * patterns[:25]).mean()

    assert overlap(0.1) > 0.99 and overlap(0.138) > 0.9 and overlap(0.2) < 0.6


def test_the_pseudo_inverse_holds_what_hebb_warns_of():
    patterns = bipolar(30, 40)
    with pytest.warns(UserWarning, match="of the 30 stored patterns are not stable.*pseudo_inverse"):
        Hopfield().fit(patterns, verbose=0)
    assert_array_equal(holding(Hopfield("pseudo_inverse"), patterns).predict(patterns), patterns)


def test_other_codings_are_refused():
    network = holding(Hopfield(), np.array([[True, False, True]]))
    with pytest.raises(ValueError, match="here 0 and 1, but x has -1 at row 0"):
        network.partial_fit([[1, -1, 1]])
    with pytest.raises(ValueError, match="stored as 0 and 1, but the cue is in -1 and 1"):
        network.predict([[1, -1, 1]])
    with pytest.raises(ValueError, match=r"single row as `x\[None\]`"):
        network.predict([1, 0, 1])
    with pytest.raises(ValueError, match="two values.*0.5 at row 1"):
        Hopfield().fit([[0, 1], [0.5, 1]])
    with pytest.raises(ValueError, match=r"single pattern as `x\[None\]`"):
        Hopfield().fit([0, 1, 1])


def test_given_weights():
    network = Hopfield.from_weights([[0, -1], [-1, 0]], bias=[-2, 0])
    assert network.predict([[1, 1], [1, -1]]).tolist() == [[-1, 1]] * 2
    assert network.energy([[-1, 1]]).tolist() == [-3]
    with pytest.raises(ValueError, match="overwrite"):
        network.fit([[1, -1]])
    with pytest.raises(ValueError, match="symmetric"):
        Hopfield.from_weights([[0, 1], [-1, 0]])
    with pytest.raises(ValueError, match="zero diagonal"):
        Hopfield.from_weights(np.eye(2))
    network.set_weights([[[0, 1], [-1, 0]], [0, 0], np.zeros((0, 2))])
    with pytest.warns(UserWarning, match="did not settle"):
        network.predict([[1, 1]])


def test_the_continuous_networks_known_attractors():
    network = ContinuousHopfield.from_weights([[0, 1], [1, 0]], gain=1.4, activation="arctan", tolerance=1e-7)
    assert_allclose(network.predict([[0.9, -0.2], [-0.3, 0.1]]), [[0.572873] * 2, [-0.572873] * 2], atol=2e-6)
    network.max_steps = 3
    with pytest.warns(UserWarning, match="did not settle for 1 cue.*`max_steps`"):
        network.predict([[0.9, -0.2]])


def test_the_continuous_network_follows_its_equation():
    network = holding(ContinuousHopfield(2, tolerance=0.01, dtype="float64"), bipolar(2, 8))
    cue, kernel = np.random.uniform(-0.5, 0.5, 8), network.kernel.numpy()
    exact = solve_ivp(
        lambda t, n: kernel @ np.tanh(2 * n) - n, (0, 1), np.arctanh(cue) / 2, rtol=1e-10, atol=1e-12
    )
    at_time_one = []
    for steps in (100, 200):
        network.time_step = 1 / steps
        at_time_one.append(network.trajectory([cue])[steps, 0])
    # Euler's error is proportional to the step, so this cancels it.
    assert_allclose(2 * at_time_one[1] - at_time_one[0], np.tanh(2 * exact.y[:, -1]), atol=1e-4)


@pytest.mark.parametrize("storage", STORAGES)
def test_the_bam_recalls_both_ways(storage):
    x, y = bipolar(4, 100), bipolar(4, 80, seed=1)
    network = holding(BAM(storage), x, y > 0)
    for x_cues, y_cues in zip(spoilt(x), spoilt(y), strict=True):
        assert_array_equal(network.predict(x_cues), y > 0)
        assert_array_equal(network.predict_backward((y_cues + 1) / 2), x)
    assert_allclose(network.kernel.numpy(), (x.T if storage == "hebb" else np.linalg.pinv(x)) @ y, atol=1e-6)


def test_the_bams_pseudo_inverse_is_exact_for_independent_keys():
    x, y = bipolar(15, 24), bipolar(15, 20, seed=1)
    assert holding(BAM(), x, y).evaluate(x, y)["accuracy"] < 0.5
    network = holding(BAM("pseudo_inverse"), x, y)
    assert network.evaluate(x, y) == {"accuracy": 1}
    with pytest.raises(ValueError, match="no energy"):
        network.energy(x, y)


@given(seeds)
def test_the_bams_energy_never_rises(seed):
    network = holding(BAM(), bipolar(8, 20, seed=seed), bipolar(8, 15, seed=seed + 1))
    xs, ys = network.trajectory(bipolar(10, 20, seed=seed + 2))
    energies = [network.energy(x, y) for x, y in zip(xs, ys, strict=True)]
    assert len(energies) > 1 and np.diff(energies, axis=0).max() <= 0
    assert_array_equal(energies[0], -((xs[0] @ network.kernel.numpy()) * ys[0]).sum(1))


@pytest.mark.parametrize(("high", "cue"), [(255, [1, 1, 0, 0]), (1, [1, 0, -1, -1])])
def test_a_cue_in_another_coding_is_refused(high, cue):
    memory = holding(Hopfield(), [[high, high, 0, 0]])
    with pytest.raises(ValueError, match=f"stored as 0 and {high}, but the cue is in {min(cue)} and 1"):
        memory.predict([cue])
    assert memory.predict([[high, high / 2, 0, 0]]).tolist() == [[high, high, 0, 0]]


@pytest.mark.parametrize(("value", "flipped"), [(1, -1), (0, 1)])
def test_a_pattern_of_one_value_is_recalled(value, flipped):
    network = Hopfield()
    network.fit([[value] * 4], verbose=0)
    assert network.predict([[flipped, value, value, value]], verbose=0).tolist() == [[value] * 4]

import itertools

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.neural_network import BernoulliRBM

from kerasish import layers
from kerasish.callbacks import EarlyStopping, LambdaCallback, LearningRateScheduler
from kerasish.classic import DBN, RBM
from tests.layers.contract import assert_close

PATTERNS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]], float)
X = PATTERNS[np.arange(300) % 3]


def states(size):
    return np.array(list(itertools.product([0.0, 1.0], repeat=size)))


def at_random(network, visible):
    network.build_for((visible,))
    network.set_weights([np.random.normal(size=weight.shape) for weight in network.weights])
    return network


def log_joint(machine):
    kernel, a, b = (weight.numpy() for weight in machine)
    v, h = map(states, kernel.shape)
    table = v @ kernel @ h.T + (v @ a)[:, None] + h @ b
    return table - logsumexp(table)


def frequencies(rows):
    return np.bincount((rows @ 2 ** np.arange(rows.shape[1])[::-1]).astype(int)) / len(rows)


@pytest.mark.parametrize("units", [2, 6])
def test_likelihoods_are_those_of_the_whole_table(units):
    network, rows = at_random(RBM(units, dtype="float64"), 4), states(4)
    expected = logsumexp(log_joint(network.machines[0]), 1)
    assert_close(network.log_likelihood(rows), expected, 1e-12)
    assert np.ptp(network.free_energy(rows) + expected) < 1e-12
    conditionals = [expected[5] - np.logaddexp(expected[5], expected[5 ^ bit]) for bit in (1, 2, 4, 8)]
    assert network.evaluate(rows[[5] * 4])["pseudo_likelihood"] == pytest.approx(sum(conditionals))


def test_samples_follow_the_model():
    network = at_random(RBM(3, seed=0), 3)
    assert_close(frequencies(network.sample(20_000, 25)), np.exp(network.log_likelihood(states(3))), 0.015)
    deep = at_random(DBN((2, 3), seed=0), 3)
    lower, top = (np.exp(log_joint(machine)) for machine in deep.machines)
    assert_close(frequencies(deep.sample(20_000, 25, states(3))), lower / lower.sum(0) @ top.sum(1), 0.015)


def test_the_same_draws_give_scikit_learns_weights():
    peer, stream = BernoulliRBM(5, n_iter=2, random_state=0).fit(X), np.random.RandomState(0)
    network = RBM(5, dtype="float64")
    network.build_for((6,))
    network.kernel.assign(stream.normal(0, 0.01, (5, 6)).T)
    network.noise_like = lambda chances: torch.tensor(stream.uniform(size=chances.shape))
    network.fit(X, epochs=2, shuffle=False, verbose=0)
    expected = [peer.components_.T, peer.intercept_visible_, peer.intercept_hidden_, peer.h_samples_]
    assert_close([network.get_weights(), network.predict(X)], [expected, peer.transform(X)], 1e-12)


@pytest.mark.parametrize("options", [{}, {"persistent": False, "gibbs_steps": 3}])
def test_training_reaches_the_likelihood_of_the_source(options):
    network, noisy = RBM(8, 0.5, 32, seed=0, **options), abs(X - (np.random.rand(300, 6) < 0.1))
    network.fit(noisy, epochs=100, verbose=0, callbacks=[LearningRateScheduler(lambda _, rate: rate * 0.98)])
    flips = abs(noisy[:, None] - PATTERNS).sum(2)
    of_the_source = np.log((0.1**flips * 0.9 ** (6 - flips)).mean(1)).mean()
    assert network.log_likelihood(noisy).mean() == pytest.approx(of_the_source, abs=0.1)
    np.testing.assert_array_equal(network.reconstruct(PATTERNS).round(), PATTERNS)


def test_a_dbn_is_machines_trained_one_after_another():
    deep, x = at_random(DBN((5, 4), dtype="float64"), 6), X
    machines = [[weight.numpy() for weight in machine] for machine in deep.machines]
    torch.manual_seed(1)
    assert deep.fit(X, epochs=2, verbose=0).history["level"] == [0, 0, 1, 1]
    torch.manual_seed(1)
    for weights in machines:
        single = at_random(RBM(len(weights[2]), persistent=False, dtype="float64"), x.shape[1])
        single.set_weights([*weights, single.chains])
        single.fit(x, epochs=2, verbose=0)
        x = single.predict(x)
    assert_close([deep.predict(X), deep.to_sequential().predict(X)], [x, x], 1e-10)


def test_a_pretrained_stack_is_fine_tuned_as_a_copy():
    deep, images = DBN((8, 8), 0.5, seed=0), X.reshape(-1, 2, 3)
    deep.fit(images, epochs=8, verbose=0)
    before, model = deep.get_weights(), deep.to_sequential(layers.Dense(3, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.fit(images, np.arange(300) % 3, 5, epochs=12, verbose=0).history["accuracy"][-1] == 1
    assert_close(deep.get_weights(), before, 0)
    assert deep.sample(2, 1).shape == (2, 2, 3)


def test_mistakes_are_named():
    for call, reason in [
        (lambda: RBM().fit(X * 255), "x / 255"),
        (lambda: at_random(RBM(25), 25).log_likelihood(np.ones((1, 25))), "at most 24"),
        (lambda: at_random(RBM(2), 6).log_likelihood(X / 2), "Binarize"),
        (lambda: DBN(64), "must list"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


def test_large_float32_products_give_the_float64_weights():
    x, found = np.random.default_rng(0).random((64, 200)), []
    for dtype in ("float32", "float64"):
        network, stream = RBM(170, batch_size=32, dtype=dtype), np.random.default_rng(1)
        network.build_for((200,))
        network.set_weights([stream.normal(0, 0.1, weight.shape) for weight in network.weights])
        network.noise_like = lambda like, stream=stream: like.new_tensor(stream.random(like.shape))
        network.fit(x, shuffle=False, verbose=0)
        found.append([*network.get_weights(), network.predict(x)])
    for single, double in zip(*found, strict=True):
        np.testing.assert_allclose(single, double, atol=1e-5)
    assert network.float()(x).requires_grad


def test_early_stopping_leaves_no_machine_of_a_dbn_untrained():
    stopping = EarlyStopping("val_reconstruction_error", 1, restore_best_weights=True)
    stopped, whole = DBN((4, 3), seed=0), DBN((4, 3), seed=0)
    history = stopped.fit(X, epochs=5, verbose=0, validation_data=X, callbacks=[stopping])
    whole.fit(X, epochs=5, verbose=0)
    assert history.history["level"] == [0] * 5 + [1] * 2 and stopping.start_from_epoch == 0
    assert torch.equal(stopped.machines[0].kernel, whole.machines[0].kernel)


def test_a_dbn_that_is_stopped_early_says_what_is_untrained():
    network = DBN((4, 3))
    stopping = LambdaCallback(on_epoch_end=lambda *_: setattr(network, "stop_training", True))
    with pytest.warns(UserWarning, match="stopped at machine 0") as caught:
        network.fit(X, epochs=5, verbose=0, callbacks=[stopping])
    assert caught[0].filename == __file__


def test_the_logs_of_different_machines_are_not_compared():
    stopping = EarlyStopping("reconstruction_error", patience=99, restore_best_weights=True)
    with pytest.raises(ValueError, match="different machines"):
        DBN((4, 3)).fit(X, callbacks=[stopping])
    assert DBN((4,)).fit(X, verbose=0, callbacks=[stopping]).epoch == [0]

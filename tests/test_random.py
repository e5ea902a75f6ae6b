import copy
import pickle
import random as python_random

import numpy as np
import pytest
import torch
from scipy import stats

from kerasish import random
from kerasish.random import SeedGenerator

N = 20000
DRAWS = {
    "normal": lambda seed: random.normal((N,), 1, 2, seed=seed),
    "truncated_normal": lambda seed: random.truncated_normal((N,), 1, 2, seed=seed),
    "uniform": lambda seed: random.uniform((N,), -1, 3, seed=seed),
    "gamma": lambda seed: random.gamma((N,), 0.7, seed=seed),
    "beta": lambda seed: random.beta((N,), 2, 0.5, seed=seed),
    "randint": lambda seed: random.randint((N,), -2, 3, seed=seed),
    "binomial": lambda seed: random.binomial((N,), 4, 0.3, seed=seed),
    "categorical": lambda seed: random.categorical(np.log([[1, 3]]), N, seed=seed)[0],
    "shuffle": lambda seed: random.shuffle(np.arange(50), seed=seed),
    "dropout": lambda seed: random.dropout(torch.ones(50), 0.3, seed=seed),
    "half dropout": lambda seed: random.dropout(torch.ones(50).half(), 0.3, seed=seed),
}


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("normal", stats.norm(1, 2)),
        ("truncated_normal", stats.truncnorm(-2, 2, 1, 2)),
        ("uniform", stats.uniform(-1, 4)),
        ("gamma", stats.gamma(0.7)),
        ("beta", stats.beta(2, 0.5)),
    ],
)
def test_continuous_distributions(name, law):
    draws, (low, high) = DRAWS[name](None), law.support()
    assert draws.dtype is torch.float32 and low <= draws.min() and draws.max() <= high
    assert stats.kstest(draws, law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("randint", stats.randint(-2, 3)),
        ("binomial", stats.binom(4, 0.3)),
        ("categorical", stats.bernoulli(0.75)),
    ],
)
def test_discrete_distributions(name, law):
    values, counts = np.unique(DRAWS[name](None), return_counts=True)
    assert stats.chisquare(counts, law.pmf(values.astype(int)) * N).pvalue > 1e-3


def test_shuffle_moves_whole_slices():
    x = torch.arange(40).reshape(2, 20)
    shuffled = random.shuffle(x, axis=1)
    assert not torch.equal(shuffled, x) and torch.equal(shuffled[:, shuffled[0].argsort()], x)


def test_parameters_may_be_tensors_that_learn():
    mean = torch.zeros(3, requires_grad=True)
    random.normal((2, 3), mean, np.ones(3)).sum().backward()
    assert mean.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_three_kinds_of_seed(draw):
    before, stream = torch.get_rng_state(), SeedGenerator(5)
    assert torch.equal(draw(5), draw(5)) and not torch.equal(draw(5), draw(6))
    assert torch.equal(draw(stream), draw(SeedGenerator(5))) and not torch.equal(draw(stream), draw(stream))
    assert torch.equal(torch.get_rng_state(), before)
    first = draw(None)
    assert not torch.equal(first, draw(None))
    torch.set_rng_state(before)
    assert torch.equal(first, draw(SeedGenerator()))


def test_set_random_seed():
    def draws():
        random.set_random_seed(np.int64(3))
        return python_random.random(), np.random.rand(), torch.rand(()).item()

    calls = random.times_seeded()
    assert draws() == draws() and random.times_seeded() == calls + 2


def test_copies_and_states_continue_the_stream():
    stream, restored = SeedGenerator(1), SeedGenerator(2)
    start, first = stream.get_state(), random.normal(4, seed=stream)
    restored.set_state({kind: state.numpy() for kind, state in stream.get_state().items()})
    twins = [copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)), restored]
    second = random.normal(4, seed=stream)
    assert all(torch.equal(random.normal(4, seed=twin), second) for twin in twins)
    held = stream.generator("cpu")
    stream.set_state(start)
    assert torch.equal(torch.randn(4, generator=held), first)


def test_state_for_a_missing_device_is_kept():
    stream = SeedGenerator(1)
    stream.set_state({"cuda": torch.arange(16, dtype=torch.uint8)})
    random.normal(1, seed=stream, device="cpu")
    assert set(copy.deepcopy(stream).get_state()) == {"cpu", "cuda"}


@pytest.mark.parametrize("rate", [1e-5, 0.004, 0.1, 0.5, 0.99, 1 - 1e-5])
def test_dropout_rate_scale_and_gradient(rate):
    x = torch.ones(250000, 4, requires_grad=True)
    y = random.dropout(x, rate)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())
    np.testing.assert_allclose(y.detach()[y != 0], 1 / (1 - rate), rtol=1e-6)
    assert stats.binomtest(int((y == 0).sum()), x.numel(), rate).pvalue > 1e-3
    # The four columns are the four quarters of a random word.
    assert all(stats.binomtest(int(count), len(x), rate).pvalue > 1e-4 for count in (y == 0).sum(0))


def test_dropout_meets_a_rate_between_two_levels(monkeypatch):
    # With every draw on level 0, only the random cut decides.
    monkeypatch.setattr(torch.Tensor, "random_", lambda words, *bounds, generator: words.zero_())
    dropped = sum(int(random.dropout(torch.ones(1), 0.5 + 0.25 / 2**16) == 0) for _ in range(500))
    assert stats.binomtest(dropped, 500, 0.25).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("noise_shape", [(None, 1, 7), (1, None)])
def test_dropout_shares_its_mask_along_axes(dtype, noise_shape):
    y = random.dropout(torch.ones(3, 5, 7, dtype=dtype), 0.5, noise_shape)
    assert y.dtype is dtype and y.unique().tolist() == [0, 2] and (y == y[:, :1]).all()


def test_dropout_edges():
    x = torch.ones(3, requires_grad=True)
    assert random.dropout(x, 0) is x and random.dropout(x[:0], 0.5).shape == (0,)
    assert random.dropout(x, 1).tolist() == [0, 0, 0] and random.dropout(x, 1).requires_grad
    assert random.dropout(x[0], 0.5).item() in (0, 2)


@pytest.mark.parametrize("noise_shape", [None, (None,)])
def test_dropout_under_vmap_and_compile(noise_shape):
    def function(x):
        return random.dropout(x, 0.5, noise_shape, SeedGenerator())

    rows = torch.vmap(function, randomness="different")(torch.ones(2, 99))
    assert not torch.equal(*rows) and rows.unique().tolist() == [0, 2]
    stream = SeedGenerator()
    compiled = torch.compile(
        lambda x: random.dropout(x, 0.5, noise_shape, stream), backend="eager", fullgraph=True
    )
    assert compiled(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.dropout(torch.ones(2), 1.5), "rate"),
        (lambda: random.dropout(torch.ones(1, 3), 0.5, (4, 3)), "noise_shape"),
        (lambda: random.normal((2,), seed="a"), "seed"),
        (lambda: random.uniform((2,), dtype="int32"), "floating"),
        (lambda: random.randint((2,), 0, 2, dtype="float32"), "integer"),
        (lambda: random.categorical([0.5, 0.5], 1), "batch, classes"),
        (lambda: random.binomial((2,), 3, 1.5), "probabilities"),
        (lambda: random.set_random_seed(-1), "seed"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import math

import numpy as np
import pytest
import torch

import kerasish
from kerasish import Input, Sequential
from kerasish.layers import LIF, RBF, Dense, LatencyEncoder, RateEncoder, Softmax, SpikeCount
from tests.layers.contract import assert_close

SLOPES = {
    "atan": lambda d: 1 / (1 + (math.pi * d) ** 2),
    "fast_sigmoid": lambda d: 1 / (1 + 25 * abs(d)) ** 2,
    "sigmoid": lambda d: 25 / (2 * np.cosh(12.5 * d)) ** 2,
}
RESETS = ["subtract", "zero", "none"]


def spikes_and_gradients(run, *weights):
    rng = np.random.default_rng(0)
    current, mixture = torch.tensor(rng.normal(0.3, 0.5, (2, 4, 12, 3)))
    spikes = run(current.requires_grad_())
    assert 0.05 < spikes.mean() < 0.95
    return current.detach(), mixture, spikes, *torch.autograd.grad(spikes, [current, *weights], mixture)


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("surrogate", SLOPES)
def test_spikes_and_gradients_follow_the_formulas(surrogate, reset):
    layer = LIF(0.8, 0.7, reset=reset, surrogate=surrogate, dtype="float64")
    current, mixture, spikes, gradient = spikes_and_gradients(layer)
    u, potentials, back = np.zeros((4, 3)), [], 0
    for step in current.numpy().swapaxes(0, 1):
        fired = u > 0.7
        u = 0.8 * u * ~(fired & (reset == "zero")) + step - 0.7 * fired * (reset == "subtract")
        potentials.append(u)
    for t, u in reversed(list(enumerate(potentials))):
        back = 0.8 * back * ~((u > 0.7) & (reset == "zero")) + mixture[:, t].numpy() * SLOPES[surrogate](
            u - 0.7
        )
        assert_close([spikes[:, t], gradient[:, t]], [(u > 0.7) * 1.0, back], 1e-12)
    layer.return_potential = True
    assert_close(layer(current), np.stack(potentials, 1), 1e-12)


@pytest.mark.parametrize("reset, surrogate", list(zip(RESETS, SLOPES, strict=True)))
def test_spikes_and_gradients_are_snntorchs(reset, surrogate):
    snn = pytest.importorskip("snntorch")
    betas = torch.full((3,), 0.75, dtype=torch.float64)
    peer = snn.Leaky(betas, 0.5, getattr(snn.surrogate, surrogate)(), learn_beta=True, reset_mechanism=reset)
    layer = LIF(0.75, 0.5, reset=reset, surrogate=surrogate, learn_beta=True, dtype="float64")
    layer.build((None, 12, 3))
    expected = spikes_and_gradients(
        lambda x: torch.stack([peer(step)[0] for step in x.unbind(1)], 1), peer.beta
    )
    assert_close(spikes_and_gradients(layer, layer.betas), expected, 1e-6)


def test_a_held_current_fires_with_the_textbook_period():
    tau, level = 200, 1.5
    beta = math.exp(-1 / tau)
    times = LIF(beta, steps=700, reset="zero")(torch.tensor([[level * (1 - beta)]])).flatten().nonzero()
    assert times.flatten().diff().tolist() == [math.ceil(tau * math.log(level / (level - 1)))] * 2


def test_nan_is_not_taken_for_silence():
    for layer in (LIF(steps=2), RateEncoder(2), LatencyEncoder(2)):
        for training in (False, True):
            assert layer(torch.tensor([[math.nan]]), training=training).isnan().all()


def test_rate_codes_have_the_rate():
    rates, layer = torch.tensor([[0, 0.03, 0.5, 0.77, 1]]), RateEncoder(4000, seed=0)
    for training, tolerance in ((False, 1 / 4000), (True, 0.03)):
        spikes = layer(rates, training=training)
        assert spikes.unique().tolist() == [0, 1] and spikes[0, :, [0, -1]].sum(0).tolist() == [0, 4000]
        assert_close(SpikeCount(rate=True)(spikes), rates, tolerance)
        assert torch.equal(spikes, layer(rates, training=training)) != training


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Give it `steps`"):
        Sequential([Input((3,)), LIF()])
    with pytest.raises(ValueError, match="at least 3 axes"):
        SpikeCount()(torch.ones(2, 3))
    with pytest.raises(ValueError, match="run from 255 to 255"):
        Sequential([Input((3,)), RateEncoder(4)]).predict(np.full((2, 3), 255, "uint8"))
    for layer in (LIF(steps=2, learn_beta=True), RBF(2)):
        layer(torch.ones(2, 3))
        with pytest.raises(ValueError, match="expects size 3"):
            layer(torch.ones(2, 1))


def test_a_spiking_sequential_learns_and_is_saved(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (512, 2))
    y = x[:, 0] * x[:, 1] > 0
    model = Sequential([Dense(32), LIF(steps=6, learn_beta=True), Dense(2), LIF(), SpikeCount(), Softmax()])
    model.compile(kerasish.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.fit(x, y, epochs=10, verbose=0).history["accuracy"][-1] > 0.85
    betas = model.layers[1].betas
    assert 0 <= betas.min() < betas.max() <= 1
    model.save(tmp_path / "spiking.keras")
    assert_close(kerasish.saving.load_model(tmp_path / "spiking.keras").predict(x), model.predict(x), 0)


def test_rbf_is_accurate_far_from_the_origin():
    rng = np.random.default_rng(0)
    x, centers = (rng.normal(5000, 1, (rows, 3)).astype("float32") for rows in (6, 4))
    widths = np.array([0.5, 1, 2, 3])
    expected = np.exp(-((x[:, None] - centers) ** 2).sum(-1) / (2 * widths**2))
    assert_close(RBF(4, weights=[centers, np.log(widths)])(x), expected)

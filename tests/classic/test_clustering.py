import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from kerasish.callbacks import EarlyStopping
from kerasish.classic import ART1, SOM, FuzzyART


def som_from(start, **settings):
    network = SOM(start.shape[:2], **{"dtype": "float64"} | settings)
    network.build_for(start.shape[2:])
    network.set_weights([start])
    return network


def shares(kernel, row, sigma):
    distances = np.linalg.norm(kernel - row, axis=-1)
    offsets = np.indices(distances.shape).T - np.unravel_index(distances.argmin(), distances.shape)
    return np.exp(-(offsets**2).sum(-1).T / (2 * sigma**2))[..., None]


@pytest.mark.parametrize(("shape", "sigma", "rate"), [((4, 6), 2, 0.5), ((7, 1), 0.1, 1), ((1, 1), 1, 0.1)])
def test_the_som_follows_its_rules(shape, sigma, rate):
    x, start = np.random.rand(130, 3), np.random.rand(*shape, 3)
    online, batch = start.copy(), start.copy()
    for time, row in enumerate([*x, *x]):
        decay = 1 + time / 130
        online += rate / decay * shares(online, row, sigma / decay) * (row - online)
    for decay in (1, 2):
        pulls = np.array([shares(batch, row, max(sigma, 0.5) / decay) for row in x])
        batch += rate / decay * ((pulls * x[:, None, None]).sum(0) / pulls.sum(0) - batch)
    for mode, width, expected in [("online", sigma, online), ("batch", max(sigma, 0.5), batch)]:
        network = som_from(start, sigma=width, learning_rate=rate, mode=mode)
        network.fit(x, epochs=2, shuffle=False, verbose=0)
        assert_allclose(network.kernel.numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("mode", ["online", "batch"])
def test_the_som_has_minisoms_weights_and_measures(mode):
    x, peer = np.random.rand(1600, 4), pytest.importorskip("minisom").MiniSom(5, 7, 4, 1.5, random_seed=0)
    peer.random_weights_init(x)
    peer.get_weights()[4, 4:] = peer.get_weights()[0, :3]  # Units may start from the same row.
    network = som_from(peer.get_weights().copy(), sigma=1.5, mode=mode)
    network.fit(x, epochs=2, shuffle=False, verbose=0)
    peer.train(x, 3200) if mode == "online" else peer.train_batch_offline(x, 2)
    assert_allclose(network.kernel.numpy(), peer.get_weights(), atol=1e-12)
    assert network.quantization_error(x) == pytest.approx(peer.quantization_error(x))
    assert network.topographic_error(x) == pytest.approx(peer.topographic_error(x))
    assert_allclose(network.u_matrix() / network.u_matrix().max(), peer.distance_map("mean"))
    assert_array_equal(network.hits(x), peer.activation_response(x))


def test_the_soms_measures_by_hand():
    network, x = som_from(np.array([[[0.0], [10.0], [1.0]]])), [0.25, 9, 0.75, 12]
    assert network.predict(x).tolist() == [[0, 0], [0, 1], [0, 2], [0, 1]]
    assert network.quantize(x).ravel().tolist() == [0, 10, 1, 10]
    assert network.evaluate(x) == {"quantization_error": 0.875, "topographic_error": 0.5}
    assert network.u_matrix().tolist() == [[10, 9.5, 9]] and network.hits(x).tolist() == [[1, 2, 1]]


def test_a_narrow_batch_som_is_k_means():
    x = np.random.rand(200, 2)
    network = som_from(x[:6].reshape(2, 3, 2), sigma=0.01, learning_rate=1, mode="batch", decay=False)
    network.fit(x, epochs=40, verbose=0)
    centres = KMeans(6, init=x[:6], n_init=1, tol=0).fit(x).cluster_centers_
    assert_allclose(network.kernel.numpy().reshape(6, 2), centres, atol=1e-12)


def test_the_som_starts_from_different_rows():
    x, network = np.random.rand(12, 3).astype("float32"), SOM((3, 4))
    network.fit(x, epochs=0)
    assert sorted(network.kernel.flatten(0, 1).tolist()) == sorted(x.tolist())


def test_partial_fit_goes_on_with_the_soms_decay():
    x, start = np.random.rand(100, 3), np.random.rand(3, 3, 3)
    whole, parts = som_from(start), som_from(start, decay_steps=100)
    whole.fit(x, shuffle=False, verbose=0)
    for part in np.split(x, [1, 70]):
        parts.partial_fit(part)
    assert_allclose(parts.kernel.numpy(), whole.kernel.numpy(), atol=1e-12)


@pytest.mark.parametrize("mode", ["online", "batch"])
def test_the_som_is_accurate_far_from_the_origin_and_names_an_overflow(mode):
    x, errors = np.random.rand(300, 2), []
    for offset in (0, 5000):
        network = SOM((4, 4), mode=mode, seed=0)
        network.fit(x + offset, epochs=2, verbose=0)
        errors.append(network.quantization_error(x + offset))
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
    with pytest.raises(FloatingPointError, match="scale the data"):
        network.fit(x * 1e25, verbose=0)


def plain_art(rows, vigilance, offset, rate=1.0):
    templates = []
    for row in rows:
        overlaps = [np.minimum(row, template).sum() for template in templates]
        for j in sorted(range(len(templates)), key=lambda j: -overlaps[j] / (offset + templates[j].sum())):
            if overlaps[j] / row.sum() >= vigilance:
                templates[j] = rate * np.minimum(row, templates[j]) + (1 - rate) * templates[j]
                break
        else:
            templates.append(row)
    return np.array(templates)


def complemented(x):
    return np.hstack([x, 1 - x])


@given(strategies.integers(0, 10**6), strategies.sampled_from([0, 0.3, 0.6, 0.8, 1]), strategies.booleans())
def test_art_is_the_textbook_search(seed, vigilance, complements):
    x = np.random.default_rng(seed).integers(1, 17, (45, 10)) / 16
    x[:, 0] = 1
    x[40:] = x[:5]
    for network, data, offset, rate in [
        (ART1(vigilance, 3, complements), x.round(), 2, 1),
        (FuzzyART(vigilance, 0.125, 0.5, complements, dtype="float64"), x, 0.125, 0.5),
    ]:
        network.fit(data, verbose=0)
        expected = plain_art(complemented(data) if complements else data, vigilance, offset, rate)
        assert_allclose(network.templates.numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("vigilance", [0.5, 0.8, 1])
@pytest.mark.parametrize("kind", [ART1, FuzzyART])
def test_matches_meet_the_vigilance_and_a_second_pass_changes_nothing(kind, vigilance):
    x = np.random.rand(150, 20)
    x = x.round() if kind is ART1 else x
    network = kind(vigilance, 1.001 if kind is ART1 else 1e-6, complement_coding=True)
    history = network.fit(x, epochs=9, verbose=0).history
    assert history["changed"][1:] == [0] and history["categories"] == [network.categories] * 2
    labels = network.predict(x)
    assert labels.min() >= 0 and network.evaluate(x) == {"matched": 1}
    assert (
        np.minimum(complemented(x), network.templates.numpy()[labels]).sum(1).min() / 20 >= vigilance - 1e-6
    )


def test_art_has_artlibs_templates():
    peer, fuzzy_peer = (
        getattr(pytest.importorskip(f"artlib.optimized.backends.cpp.{name}"), name)
        for name in ("ART1", "FuzzyART")
    )
    x = np.random.randint(0, 257, (200, 12)) / 256
    fuzzy, binary = FuzzyART(0.6), ART1(0.6, 1e5, True)
    fuzzy.fit(x, verbose=0)
    assert_array_equal(fuzzy.templates.numpy(), fuzzy_peer(0.6, 1e-3, 1.0).fit(complemented(x)).W)
    # artlib counts a row's length where the rule counts its ones. So its vigilance is half of ours, and
    # its new categories rank as ours only at a large `choice`.
    binary.fit(x.round(), verbose=0)
    weights = np.array(peer(0.3, 1e5).fit(complemented(x.round())).W)
    assert_array_equal(binary.templates.numpy(), weights[:, 24:])


def test_art_refuses_values_outside_its_range():
    with pytest.raises(ValueError, match="zeros and ones, but x has 0.5 at row 1, column 0"):
        ART1().fit([[1, 0], [0.5, 1]])
    with pytest.raises(ValueError, match="Row 1 of x is all zeros"):
        ART1().fit([[1, 0], [0, 0]])
    with pytest.raises(ValueError, match="from 0 to 1, but x has 255 at row 0, column 1"):
        FuzzyART().fit([[0, 255]])


def test_art_without_categories_matches_nothing():
    for network in (ART1(), FuzzyART()):
        network.fit([[1, 0], [0, 1]], epochs=0)
        assert network.predict([[1, 0], [0, 1]]).tolist() == [-1, -1]


def test_early_stopping_restores_fewer_templates():
    x, network = np.random.rand(200, 12).round(), ART1(0.6)
    x[:, 0] = 1
    stopping = EarlyStopping("categories", mode="min", patience=9, restore_best_weights=True)
    counts = network.fit(x, epochs=9, verbose=0, callbacks=[stopping]).history["categories"]
    assert network.categories == counts[0] < counts[-1]


def test_a_second_side_is_not_taken_for_sigma():
    with pytest.raises(ValueError, match=r"SOM\(\(10, 10\)\)"):
        SOM(10, 10)

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from kerasish.classic import Neocognitron
from tests.layers.contract import assert_close

DIGITS = load_digits()
X, Y = (
    np.pad(zoom(DIGITS.images[:300] / 16, (1, 2, 2), order=1), ((0, 0), (4, 4), (4, 4))),
    DIGITS.target[:300],
)


def bell(size, spread):
    line = np.exp(-0.5 * ((np.arange(size) - size // 2) / spread) ** 2)
    return np.outer(line, line) / line.sum() ** 2


def windows(planes, size):
    return sliding_window_view(np.pad(planes, [(size // 2,) * 2] * 2 + [(0, 0)]), (size, size), (0, 1))


def test_cells_follow_the_formulas():
    network = Neocognitron((4,), 0.6, dtype="float64", seed=0)
    network.fit(X[:20], Y[:20], verbose=0)
    found = {name: planes[0] for name, planes in network.responses(X[20:21]).items()}
    a, c, x = network.kernel_0.numpy(), bell(5, 5 / 3), windows(found["contrast"], 5)
    v, b = np.sqrt((c * x**2).sum((2, 3, 4))), np.sqrt(np.einsum("ijkp,ij->p", a**2, 1 / c))
    s = 1.5 * np.maximum((1 + np.einsum("hwkij,ijkp->hwp", x, a)) / (1 + 0.6 * b * v[..., None]) - 1, 0)
    u = (windows(s, 7) * bell(7, 5 / 3)).sum((3, 4))[::2, ::2]
    assert s.any() and a.min() >= 0
    assert_close([found["S1"], found["C1"]], [s, u / (1 + u)], 1e-10)


def test_a_seed_cell_adds_its_patch():
    network = Neocognitron((1,), dtype="float64")
    network.fit(X[:1], [0], verbose=0)
    x, c = windows(network.responses(X[:1])["contrast"][0], 5).reshape(-1, 2, 5, 5), bell(5, 5 / 3)
    strongest = x[(c * x**2).sum((1, 2, 3)).argmax()]
    assert_close(network.kernel_0[..., 0].movedim(-1, 0), c * strongest, 1e-12)


def test_shifts_that_defeat_pixel_matching_are_tolerated():
    network = Neocognitron((12, 32), seed=0)
    network.fit(X[:200], Y[:200], epochs=5, verbose=0)
    assert network.converged
    pixels = KNeighborsClassifier(1).fit(X[:200].reshape(200, -1), Y[:200])
    for shift, least, most_by_pixels in [(0, 0.85, 1), (2, 0.85, 0.5), (3, 0.7, 0.3)]:
        moved = np.roll(X[200:], (shift, -shift), (1, 2))
        assert network.evaluate(moved, Y[200:])["accuracy"] > least
        assert pixels.score(moved.reshape(100, -1), Y[200:]) <= most_by_pixels


def test_odd_sizes_colours_and_late_classes():
    images = np.stack([X[:2, 3:-4, 2:-3]] * 3, -1)
    network = Neocognitron((4, 4), classes=["one", "zero"])
    network.partial_fit(images[:1], ["zero"])
    network.partial_fit(images[1:], ["one"])
    assert network.predict(images).tolist() == ["zero", "one"]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="images, height, width"):
        Neocognitron().fit(DIGITS.data, DIGITS.target)
    with pytest.raises(ValueError, match="no contrast"):
        Neocognitron().fit(np.full((2, 8, 8), 0.3), [0, 1])

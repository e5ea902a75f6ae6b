import runpy
from pathlib import Path

import pytest

from kerasish import models, utils
from kerasish.datasets import fashion_mnist
from kerasish.utils import download

SCRIPT = Path(__file__).parents[2] / "examples" / "quickstart.py"


@pytest.fixture(scope="module")
def quickstart():
    utils.set_random_seed(0)
    return runpy.run_path(str(SCRIPT), run_name="__main__")


def test_it_runs_and_learns(quickstart):
    assert quickstart["accuracy"] > 0.82


def test_its_model_passes_84_5_percent_on_all_of_fashion_mnist(quickstart, monkeypatch):
    def skip(name, *_, **__):
        pytest.skip(f"No copy of Fashion-MNIST's {name} is on disk, and tests never download.")

    monkeypatch.setattr(download, "get_file", skip)
    (x, y), (x_test, y_test) = fashion_mnist.load_data()
    x, x_test = (images.reshape(-1, 784).astype("float32") / 255 for images in (x, x_test))
    model = models.clone_model(quickstart["model"])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.evaluate(x_test, y_test, verbose=0)[1] < 0.3
    model.fit(x, y, epochs=5, verbose=0)
    assert model.evaluate(x_test, y_test, verbose=0)[1] > 0.845

import os

os.environ["KERAS_BACKEND"] = "torch"
os.environ["MPLBACKEND"] = "Agg"

import gc
import random
import sys

import hypothesis
import numpy as np
import pytest
import torch

from kerasish import mixed_precision

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_configure(config):
    """Every other run is a run on the CPU, also on a machine with a GPU. CUDA reads this at its first use."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk through all that the test modules have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `pytest -m cuda`")


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_policy_afterwards():
    """A global policy, ours or Keras's, would change the layers of every later test."""
    yield
    mixed_precision.set_global_policy(None)
    if keras := sys.modules.get("keras"):
        keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(scope="session")
def keras():
    """Real Keras on its torch back end: the oracle."""
    import keras

    return keras

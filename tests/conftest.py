import os

os.environ["KERAS_BACKEND"] = "torch"
os.environ["MPLBACKEND"] = "Agg"

import random

import hypothesis
import numpy as np
import pytest
import torch

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def keras():
    """Real Keras on its torch back end: the oracle."""
    import keras

    return keras

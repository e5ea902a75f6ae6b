import importlib

import pytest


@pytest.fixture(scope="session")
def theirs(keras):
    """The modules behind `tensorflow.keras.preprocessing`, which need no TensorFlow."""
    return lambda name: importlib.import_module(f"keras.src.legacy.preprocessing.{name}")

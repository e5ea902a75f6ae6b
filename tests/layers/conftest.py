import warnings

import pytest


@pytest.fixture(autouse=True)
def _without_the_warning_from_keras():
    warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword")

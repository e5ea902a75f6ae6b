import pytest

import kerasish
from tests.devices.helpers import cpu_as_card, default_device


@pytest.fixture(params=["posing", pytest.param("cuda", marks=pytest.mark.cuda)])
def card(request):
    """A context manager, outside of which everything is on the CPU."""
    with default_device("cpu"):
        yield cpu_as_card if request.param == "posing" else lambda: default_device("cuda")
    kerasish.utils.clear_session()

import pytest

import kerasish
from tests.devices.helpers import cpu_as_gpu, default_device


@pytest.fixture(params=["posing", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu_mode(request):
    """A context manager, outside of which everything is on the CPU."""
    with default_device("cpu"):
        yield cpu_as_gpu if request.param == "posing" else lambda: default_device("cuda")
    kerasish.utils.clear_session()

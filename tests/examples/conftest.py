import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_small(name, **sizes):
        monkeypatch.chdir(tmp_path)
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**sizes)
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        return result

    return run_small

"""docs/api.md lists every public name, as the package has it today."""

import inspect
import runpy
from pathlib import Path

import pytest

import kerasish

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "make_api.py"))


def test_the_page_is_current():
    written, expected = SCRIPT["PAGE"].read_text(encoding="utf-8"), SCRIPT["page"]()
    assert written.splitlines() == expected.splitlines(), "Run `python docs/make_api.py`."


def test_a_public_name_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(kerasish.layers.Dense, "__doc__", None)
    with pytest.raises(ValueError, match="`Dense` has no docstring"):
        SCRIPT["page"]()


def test_each_module_that_the_package_imports_has_a_section():
    imported = inspect.getsource(kerasish).partition("from kerasish import (")[2].partition(")")[0]
    sections = {module.split(".")[1] for module in SCRIPT["MODULES"] if "." in module}
    assert {"layers"} <= set(imported.replace(",", " ").split()) <= sections

import importlib

import pytest

from tests.paths import ROOT


@pytest.fixture
def import_example(monkeypatch):
    """Imports a script from examples/, with its sibling modules on the path as when it is run."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module

"""The fixtures refer to a features extractor by the module path that it had when they were written."""

import sys

import pytest
from helpers import models


@pytest.fixture(autouse=True)
def register_fixture_modules(monkeypatch):
    for name in ("conformance", "conformance.support"):
        monkeypatch.setitem(sys.modules, name, models)

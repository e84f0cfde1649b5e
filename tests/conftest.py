import gc
import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
# Commands under test must neither use nor fill the user's cache of compiled programs.
os.environ["JAXREF_CACHE"] = ""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tracing creates many objects and little garbage. The default thresholds cost about 7% of the time.
gc.set_threshold(50_000, 20, 20)


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture(scope="session")
def needs():
    """Skip a test whose corpus or peer is absent, except in CI, where it must run."""

    def require_resource(is_present, description):
        if not is_present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{description} is absent")

    return require_resource


@pytest.fixture(scope="session")
def corpus(needs):
    directory = Path(os.environ.get("JAXREF_CORPUS", ROOT.parent / "shared" / "corpus"))
    needs(directory.is_dir(), "the corpus of outside models")
    return directory


@pytest.fixture(scope="session")
def peer(needs):
    """Import an optional package: ``peer("torch")``."""

    def import_peer(module):
        needs(importlib.util.find_spec(module.partition(".")[0]), f"the package {module}")
        return importlib.import_module(module)

    return import_peer


@pytest.fixture
def isolated_registry():
    """Remove the operators and variants that a test registers."""
    from jaxref.ops.core import decorators, record

    tables = record.OPERATORS, record.CATALOGUE, decorators._DEFINING_MODULES
    saved = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, saved, strict=True):
        table.clear()
        table.update(entries)

import pytest

from frcnn.data.dataset import load_for_training
from tests.helpers import settings


@pytest.fixture
def load(tmp_path):
    """Reads the dataset that a test wrote to `tmp_path`."""
    return lambda *overrides: load_for_training(settings(f"data.root={tmp_path}", *overrides))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))

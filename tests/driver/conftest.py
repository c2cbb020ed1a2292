import pytest

from o2bjax.engine import _driver


@pytest.fixture
def single_steps(monkeypatch):
    """Makes every chunk one step long."""
    monkeypatch.setattr(_driver, "CHUNK_SECONDS", 0.0)
    monkeypatch.setattr(_driver, "OVERHEAD", float("inf"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"

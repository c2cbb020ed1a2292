import pytest

from o2bjax.driver import _chunks


@pytest.fixture
def single_steps(monkeypatch):
    """Makes every chunk one step long."""
    monkeypatch.setattr(_chunks, "CHUNK_SECONDS", 0.0)
    monkeypatch.setattr(_chunks, "OVERHEAD", float("inf"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"

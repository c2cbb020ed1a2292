import pytest

from o2bjax.datasets import read


@pytest.fixture
def load(tmp_path):
    """Reads text or bytes as the contents of a file."""

    def load(content, name="data.txt", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return load

import pytest

from o2bjax.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calls `o2bjax run` in an empty folder, with `config` as the config's text. Returns status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, config=None):
        if config is not None:
            (tmp_path / "my.toml").write_text(config, encoding="utf-8")
        status = main(["run", *["my.toml"] * (config is not None), *map(str, arguments)])
        return status, *capsys.readouterr()

    return call

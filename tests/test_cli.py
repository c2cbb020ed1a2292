"""What the command sets up for its own process."""

import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")]


def run(out, cache, **variables):
    inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    command = [sys.executable, "-m", "o2bjax", "run", "--steps", "100", "--seeds", "2", "--out", out]
    subprocess.run(command, env=inherited | {"XDG_CACHE_HOME": str(cache), **variables}, check=True)
    return (out / "curve.csv").read_bytes()


def test_a_repeated_command_reuses_its_programs_and_gives_the_same_bytes(tmp_path):
    folder = tmp_path / "cache" / "o2bjax"
    cold = run(tmp_path / "off", folder.parent, JAX_ENABLE_COMPILATION_CACHE="false")
    assert not folder.exists()
    assert run(tmp_path / "first", folder.parent) == cold
    programs = set(folder.glob("*-cache"))
    assert programs and folder.stat().st_mode & 0o077 == 0
    assert run(tmp_path / "second", folder.parent) == cold
    assert set(folder.glob("*-cache")) == programs


def test_a_cache_folder_that_cannot_be_made_stops_nothing(tmp_path):
    (tmp_path / "o2bjax").write_text("a file in the way")
    assert run(tmp_path / "out", tmp_path)
    assert (tmp_path / "o2bjax").read_text() == "a file in the way"

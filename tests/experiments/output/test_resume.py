import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import tqdm

from o2bjax.cli import main
from o2bjax.experiments.output import Folder, claimed

LONG = "--steps", "500000", "--seeds", "4"
LAST_CHECKPOINT = Path("out/checkpoint-7.safetensors")


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main(["run", *LONG, "--out", str(out)]) == 0
    return out


@pytest.mark.slow
def test_a_killed_run_carries_on_to_the_same_bytes(run, unbroken):
    command = [sys.executable, "-m", "o2bjax", "run", *LONG, "--out", "out"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path().glob("out/checkpoint-[67].*")):
            time.sleep(0.001)
        process.kill()
    assert not Path("out/curve.csv").exists()
    status, _, errors = run(*LONG, "--out", "out")
    assert status == 0 and "Carrying on" in errors
    assert contents()["curve.csv"] == contents(unbroken)["curve.csv"] and contents().keys() == contents(unbroken).keys()


@pytest.mark.slow
def test_ctrl_c_a_full_disk_and_a_truncated_checkpoint_lose_nothing(run, unbroken, monkeypatch):
    def interrupt(bar, steps):
        if steps and LAST_CHECKPOINT.exists():
            raise KeyboardInterrupt

    def fill_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(tqdm.tqdm, "update", interrupt)
        assert run(*LONG, "--out", "out")[0] == 130
    saved = contents()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_disk)
        status, _, errors = run(*LONG, "--out", "out")
    assert status == 1 and os.strerror(errno.ENOSPC) in errors and contents() == saved
    for path in LAST_CHECKPOINT, Path("out/progress.json"):
        path.write_bytes(saved[path.name][:-9])
        status, _, errors = run(*LONG, "--out", "out")
        assert status == 1 and f"{path} is truncated" in errors
        path.write_bytes(saved[path.name])
        assert contents() == saved
    assert run(*LONG, "--out", "out")[0] == 0 and contents()["curve.csv"] == contents(unbroken)["curve.csv"]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "cause"), [(("--seeds", 5), "other seeds"), (("--data", "rows"), "other data")])
def test_another_run_is_refused_the_folder(run, unbroken, change, cause):
    Path("rows").write_text("1 1:1\n-1 1:2\n")
    shutil.copytree(unbroken, "out")
    status, _, errors = run(*LONG, *change, "--out", "out")
    assert status == 1 and cause in errors and contents() == contents(unbroken)


def test_results_of_unknown_origin_are_not_overwritten(run):
    Path("curve.csv").write_text("mine")
    status, _, errors = run("--out", ".")
    assert status == 1 and "holds curve.csv" in errors and contents(".") == {"curve.csv": b"mine"}


def test_version_1_of_the_progress_file_loads_and_an_edited_one_does_not(tmp_path):
    text = (Path(__file__).parents[1] / "samples" / "progress-1.json").read_text()
    identity = json.loads(text)["identity"]
    (tmp_path / "progress.json").write_text(text)
    assert [point.horizon for point in Folder(tmp_path, identity).points] == [100, 1000]
    (tmp_path / "progress.json").write_text(text.replace('"horizon": 1000', '"horizon": 1001'))
    with pytest.raises(ValueError, match="checksum"):
        Folder(tmp_path, identity)


def test_a_folder_takes_one_job_at_a_time(run):
    with claimed(Path("deep/out")):
        status, _, errors = run("--out", "deep/out")
        assert status == 1 and "another job is writing to deep/out" in errors
    assert os.listdir() == []


def test_an_unused_folder_is_removed_where_a_held_lock_cannot_be_unlinked(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError

    class AsOnWindows(filelock.FileLock):
        def release(self, *arguments, **options):
            was_held = self.is_locked
            super().release(*arguments, **options)
            if was_held and os.path.exists(self.lock_file):
                os.remove(self.lock_file)

    monkeypatch.setattr(filelock, "FileLock", AsOnWindows)
    with claimed(tmp_path / "deep" / "out"):
        monkeypatch.setattr(Path, "unlink", refuse)
    assert not (tmp_path / "deep").exists()

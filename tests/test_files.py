import contextlib
import errno
import itertools
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from o2bjax._files import write_atomically

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def test_an_atomic_write_has_ordinary_permissions_and_clears_what_a_kill_left(tmp_path):
    (tmp_path / "ordinary").write_bytes(b"")
    (tmp_path / ".atomic.partial").write_bytes(b"half")
    write_atomically(tmp_path / "atomic", b"whole")
    assert (tmp_path / "atomic").read_bytes() == b"whole"
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["atomic", "ordinary"]


@posix
def test_a_file_keeps_its_mode_and_its_folder_is_synced_after_the_rename(tmp_path, monkeypatch):
    (path := tmp_path / "secret").touch(0o600)
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda each: synced.append((stat.S_ISDIR(os.fstat(each).st_mode), path.read_bytes()))
    )
    write_atomically(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert synced == [(False, b""), (True, b"new")]


@posix
def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(path.read_bytes)
        write_atomically(path, b"through")
    assert received.result() == b"through" and path.is_fifo()


@posix
def test_a_mount_that_cannot_change_owners_or_modes_still_gets_a_private_file(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    (path := tmp_path / "secret").touch(0o600)
    monkeypatch.setattr(os, "fchown", refuse)
    monkeypatch.setattr(os, "fchmod", refuse)
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new" and stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(("refusals", "content"), [(2, b"new"), (100, b"old")])
def test_a_reader_on_windows_is_waited_for_but_not_for_ever(refusals, content, tmp_path, monkeypatch):
    in_use, replace, attempts = PermissionError(errno.EACCES, "Access is denied"), os.replace, itertools.count()
    in_use.winerror = 5

    def replace_unless_open(source, target):
        if next(attempts) < refusals:
            raise in_use
        replace(source, target)

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(OSError, match="is unchanged") if content == b"old" else contextlib.nullcontext():
        write_atomically(path, b"new")
    assert path.read_bytes() == content and os.listdir(tmp_path) == ["model"]

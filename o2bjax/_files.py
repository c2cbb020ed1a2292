"""Opening the library's safetensors files, and writing any file so that a kill or a full disk loses nothing."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

_IN_USE = 5, 32  # Windows gives these errors while a reader, or a virus scanner, has a file open.
_WAITS = 0.01, 0.03, 0.1, 0.3, 1.0, 3.0  # The seconds to wait between attempts to replace a file in use.


def read_tensors(
    path: str | os.PathLike[str], kind: str, newest: int, refusal: Callable[[str], Exception]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata and the tensors of a safetensors file that o2bjax wrote.

    Args:
        path: The file.
        kind: What it should hold, such as "model". Its `format` is "o2bjax" and this word.
        newest: The newest format version that the caller can read. Versions count from 1.
        refusal: Makes the exception to raise. It gets the rest of a sentence that starts with the file's name.
    """
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # The system's own message is the clearest for a file that cannot be read.
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"o2bjax {kind}":
                raise refusal(f"is some other kind of safetensors file, not an o2bjax {kind}")
            if (version := metadata.get("version")) not in [str(number) for number in range(1, newest + 1)]:
                raise refusal(f"has format version {version}, and this release reads up to {newest}. Upgrade o2bjax")
            return metadata, file.get_tensors()
    except SafetensorError as error:
        raise refusal(f"is truncated, damaged or not an o2bjax {kind} ({error})") from None


def write_atomically(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    """Replaces the file at `path` in one step, and keeps its permissions. A pipe or a device is written through.

    Only one process at a time may write to a given path.

    Raises:
        OSError: With a message that names the file and the cause. Whatever was at `path` is untouched.
    """
    pieces = [content] if isinstance(content, bytes) else content
    if os.path.exists(path) and not os.path.isfile(path):
        with Path(path).open("wb") as file:
            file.writelines(pieces)
        return
    target = Path(os.path.realpath(path))
    # The name is fixed, so whatever a killed writer left is cleared by the next one.
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        _create(partial, pieces, target.stat() if target.exists() else None)
        _rename_over(partial, target)
        _sync_folder(target.parent)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}. Any earlier file is unchanged.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _rename_over(source: Path, target: Path) -> None:
    for seconds in _WAITS:
        try:
            return os.replace(source, target)
        except OSError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        time.sleep(seconds)
    os.replace(source, target)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, on the systems that can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create(path: Path, pieces: Iterable[bytes], replaced: os.stat_result | None) -> None:
    """Writes a new file. With O_TMPFILE it gets its name only once it is complete, so a kill leaves nothing."""
    # Others can never read more of the new file than of the old, even where its mode cannot be changed afterwards.
    mode = 0o666 if replaced is None else stat.S_IMODE(replaced.st_mode) | stat.S_IRUSR | stat.S_IWUSR
    try:
        descriptor, named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode), False
    except (AttributeError, OSError):
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0)
        descriptor, named = os.open(path, flags, mode), True
    with open(descriptor, "wb") as file:
        if replaced is not None and os.name == "posix":
            with contextlib.suppress(OSError):  # Only some users and file systems can change a file's owner.
                os.fchown(descriptor, replaced.st_uid, replaced.st_gid)
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                os.fchmod(descriptor, stat.S_IMODE(replaced.st_mode))
        file.writelines(pieces)
        file.flush()
        os.fsync(descriptor)
        if not named:
            # Any `src_dir_fd` makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)

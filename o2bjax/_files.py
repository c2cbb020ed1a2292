"""Writing a file so that a kill, a crash or a full disk leaves either the old one or the new one."""

import contextlib
import os
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file at `path` in one step. Only one process at a time may write to a given path.

    Raises:
        OSError: With a message that names the file and the cause. Whatever was at `path` is untouched.
    """
    target = Path(os.path.realpath(path))
    # The name is fixed, so whatever a killed writer left is cleared by the next one.
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        _create(partial, content)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}. Any earlier file is unchanged.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _create(path: Path, content: bytes) -> None:
    """Where the system allows it, the file gets its name only once it is complete, so a kill leaves nothing."""
    try:
        descriptor, named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except (AttributeError, OSError):
        descriptor, named = (
            os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0), 0o666),
            True,
        )
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
        if not named:
            # Any `src_dir_fd` makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)

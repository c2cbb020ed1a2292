"""A text file that is read once from start to end, by lines or by blocks of them."""

import bz2
import collections
import contextlib
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from o2bjax.datasets._schema import DataError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_SIZE = 1 << 16
_HEAD_LINES, _HEAD_SIZE = 1000, 1 << 22  # A format shows itself within this many lines or characters.
_LEAST_HEAD_LINES = 3  # However long the lines are, the head has a header and two rows to compare.
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Text:
    """The lines that have not been read yet.

    Attributes:
        line: The number of the next one, from 1.
        head: The file's first lines that are not blank.
    """

    def __init__(self, file: IO[str], encoding: str | None) -> None:
        self._file, self._encoding, self._waiting, self.line = file, encoding, collections.deque[str](), 1
        self.head: list[str] = []
        size = 0
        while (
            len(self.head) < _HEAD_LINES
            and (size < _HEAD_SIZE or len(self.head) < _LEAST_HEAD_LINES)
            and (block := self._read(_READ_SIZE))
        ):
            lines = (block if size else block.removeprefix("\ufeff")).split("\n")[:-1]
            self._waiting += lines
            self.head += filter(str.strip, lines)
            size += len(block)
        if not self.head:
            raise DataError("the file is empty")

    def _read(self, size: int) -> str:
        advice = "give its --encoding, such as cp1252 or utf-16, or save it as UTF-8 ('CSV UTF-8')"
        try:
            block = self._file.read(size) + self._file.readline()
        except UnicodeError:
            raise DataError(f"it is not {self._encoding or 'UTF-8'} text; {advice}") from None
        if ("\0" in block or not block.isascii()) and (fault := _UNDECODED.search(block)):
            line = self.line + len(self._waiting) + block.count("\n", 0, fault.start())
            cause = "holds a NUL byte, so it is damaged or" if fault[0] == "\0" else "is"
            raise DataError(f"line {line} {cause} not {self._encoding or 'UTF-8'} text; {advice}")
        return block if block.endswith("\n") or not block else block + "\n"

    def lines(self) -> Iterator[str]:
        """Takes each line only when it is asked for, so that `block` can go on from there."""
        while True:
            if not self._waiting:
                self._waiting += self._read(_READ_SIZE).split("\n")[:-1]
            if not self._waiting:
                return
            self.line += 1
            yield self._waiting.popleft()

    def block(self, size: int) -> str:
        """Whole lines of at least `size` characters in all, or fewer if the file ends."""
        waiting = "".join(line + "\n" for line in self._waiting)
        block = waiting + self._read(max(size - len(waiting), 0))
        self._waiting.clear()
        self.line += block.count("\n")
        return block

    def blocks(self, size: int) -> Iterator[tuple[str, int]]:
        """Each block that is left, with the number of its first line."""
        while True:
            first, block = self.line, self.block(size)
            if not block:
                return
            yield block, first

    def put_back(self, block: str) -> None:
        """Undoes the last call of `block`."""
        self._waiting += block.split("\n")[:-1]
        self.line -= len(self._waiting)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[Text]:
    # A byte that cannot be decoded becomes a surrogate, by which `Text` finds its line.
    opener = _OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding=encoding or "utf-8", errors="surrogateescape") as file:
        yield Text(file, encoding)

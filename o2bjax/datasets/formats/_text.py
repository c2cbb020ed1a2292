"""A text file in blocks of whole lines. It is read once from start to end, since it may be a pipe."""

import bz2
import gzip
import itertools
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from o2bjax.datasets._schema import DataError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEAD_SIZE, _HEAD_LINES = 1 << 14, 20  # The format is detected from this many characters plus this many lines.
_UNDECODED = re.compile("[\0\udc80-\udcff]")


def open_text(path: Path, encoding: str) -> TextIO:
    # A byte that cannot be decoded becomes a surrogate, by which `Text` finds its line.
    return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding, errors="surrogateescape")  # type: ignore[no-any-return]


class Text:
    """`head` has the first lines that are not blank. `ahead` is the start of the next block, and empty at the end."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._line = file, 1
        self.ahead = "".join([*file.readlines(_HEAD_SIZE), *itertools.islice(file, _HEAD_LINES)]).removeprefix("\ufeff")
        self.head = list(filter(str.strip, self.ahead.split("\n")))
        if not self.head:
            raise DataError("the file is empty")

    def blocks(self, size: int) -> Iterator[tuple[str, int]]:
        """Whole lines of about `size` characters in all, with the number of the first."""
        while block := self.ahead:
            block += self._file.read(size - len(block)) + self._file.readline() if len(block) < size else ""
            lines = list(itertools.islice(self._file, _HEAD_LINES))
            # The last few lines join this block, so that a row of totals stays with the rows above it.
            block, self.ahead = (block, "".join(lines)) if len(lines) == _HEAD_LINES else (block + "".join(lines), "")
            first, self._line = self._line, self._line + block.count("\n")
            if ("\0" in block or not block.isascii()) and (fault := _UNDECODED.search(block)):
                line = first + block.count("\n", 0, fault.start())
                cause = "holds a NUL byte, so it is damaged or" if fault[0] == "\0" else "is"
                raise UnicodeError(f"line {line} {cause} not {self._file.encoding} text")
            yield block if block.endswith("\n") else block + "\n", first

"""What the driver asks of a reader, and the reader for data that is in memory."""

from jax import Array

from o2bjax.driver._fingerprint import digest
from o2bjax.engine.data import Source


class Reader:
    """Gives the driver a source of examples for each chunk. This one has a single source that serves every step."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def open(self, key: Array, start: int, step: int, end: int) -> None:
        """Gets ready to serve the steps from `step` to `end`. `start` is below `step` if a checkpoint was restored."""
        self.start, self.end = start, end

    def at(self, step: int) -> tuple[Source, int]:
        """A source that serves `step`, and the first step that it does not serve. If they are equal, the data ended."""
        return self.source, self.end

    def digest(self) -> str:
        """A digest of the data, by which a checkpoint recognises it."""
        return digest(getattr(self.source, "arrays", None))

    def bookmark(self, step: int) -> str:
        """A digest of the rows before `step`. Only an iterator needs one, since its `digest` sees one batch.

        A run with a checkpoint must ask for it at the end of every chunk, while those rows are in memory.
        """
        return ""

    def close(self) -> None:
        """Ends any work in the background."""

    def check(self) -> None:
        """Raises `ValueError` for a fault in the data that shows only when the run has ended."""

    def warning(self, step: int) -> str | None:
        """What the user must be told about the data if the run ends after `step` steps."""
        return None

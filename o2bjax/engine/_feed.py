"""What the driver takes its examples from."""

from jax import Array

from o2bjax.engine._fingerprint import digest
from o2bjax.engine._sources import Source


class Feed:
    """Hands the driver a source for each stretch of steps. This one has a single source for all of them."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def open(self, key: Array, start: int, step: int, end: int) -> None:
        """Gets ready to serve the steps from `step` to `end`, of a call that first began at `start`."""
        self.start, self.end = start, end

    def at(self, step: int) -> tuple[Source, int]:
        """A source for `step`, and the step before which it runs out. If that is `step`, the data has ended."""
        return self.source, self.end

    def digest(self) -> str:
        """Tells this data from other data."""
        return digest(getattr(self.source, "arrays", None))

    def bookmark(self, step: int) -> str:
        """Tells the batch before `step` from another, if `digest` does not cover it."""
        return ""

    def close(self) -> None:
        """Ends any work in the background."""

    def remark(self, step: int) -> str | None:
        """What the user must be told about the data if the run ends after `step` steps."""
        return None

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
        self.end = end

    def at(self, step: int) -> tuple[Source, int]:
        """A source for `step`, and the step before which it runs out. If that is `step`, the data has ended."""
        return self.source, self.end

    def digest(self) -> str:
        """Tells this data from other data."""
        return digest(getattr(self.source, "arrays", None))

    def bookmark(self, step: int) -> str:
        """Tells the data just before `step` from other data, where `digest` cannot."""
        return ""

    def close(self, step: int) -> None:
        """Ends the work after `step` steps."""

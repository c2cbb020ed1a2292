"""Settings for a process that only runs the command. The library itself changes none of them."""

import atexit
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # More would save little time, and let garbage hold memory for longer.


def collect_garbage_seldom() -> None:
    """Makes garbage collection rarer, since imports and tracing create millions of long-lived objects to rescan."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.freeze()
    atexit.register(gc.freeze)  # The last collection, at exit, then has nothing to search.

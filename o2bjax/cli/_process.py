"""Settings for a process that only runs the command. The library itself changes none of them."""

import atexit
import contextlib
import gc
import os

import jax
import platformdirs

_CACHE_BYTES = 1 << 28  # Beyond this size, JAX drops the programs that were used longest ago.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # More would save little time, and let garbage hold memory for longer.


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache in the user's cache folder, unless the user has set that cache up."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    folder = platformdirs.user_cache_path("o2bjax", appauthor=False)
    with contextlib.suppress(OSError):  # Without a writable home, the command only compiles again.
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Whoever can write a program there can run code as the user.
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def collect_garbage_seldom() -> None:
    """Imports and tracing make millions of lasting objects, which Python would otherwise search again and again."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.freeze()
    atexit.register(gc.freeze)  # The last collection, at exit, then has nothing to search.

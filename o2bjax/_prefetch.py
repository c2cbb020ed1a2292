"""Advancing an iterator in the background."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import jax

Item = TypeVar("Item")


class Prefetch(Generic[Item]):
    """Makes the next item of an iterator while the caller works on the last one, and never more than that."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._closed = threading.Event()
        self._ready: queue.SimpleQueue[tuple[Item | None, BaseException | None]] = queue.SimpleQueue()
        self._wanted = threading.Semaphore(1)
        wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        # The thread is a daemon, since an iterator that waits for ever must not keep the process alive.
        self._thread = threading.Thread(target=self._work, args=(items, wide), name="o2bjax stream", daemon=True)
        self._thread.start()

    def _work(self, items: Iterator[Item], wide: Any) -> None:
        with jax.enable_x64(wide):  # A caller's context does not reach other threads.
            while self._wanted.acquire() and not self._closed.is_set():
                try:
                    self._ready.put((next(items, None), None))
                except BaseException as error:
                    self._ready.put((None, error))

    def take(self) -> Item | None:
        """The next item, or None after the last. An exception of the iterator is raised here."""
        item, error = self._ready.get()
        self._wanted.release()
        if error is not None:
            raise error
        return item

    def close(self) -> None:
        self._closed.set()
        self._wanted.release()
        self._thread.join(timeout=1)

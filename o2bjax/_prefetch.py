"""Advancing an iterator in the background."""

import queue
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from o2bjax._threads import with_callers_settings

Item = TypeVar("Item")


class Prefetch(Generic[Item]):
    """Makes the next item of an iterator while the caller works on the last one, and never more than that."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._closed = threading.Event()
        self._ready: queue.SimpleQueue[tuple[Item | None, BaseException | None]] = queue.SimpleQueue()
        self._wanted = threading.Semaphore(1)
        work = with_callers_settings(self._work)
        # The thread is a daemon, since an iterator that waits for ever must not keep the process alive.
        self._thread = threading.Thread(target=work, args=(items,), name="o2bjax stream", daemon=True)
        self._thread.start()

    def _work(self, items: Iterator[Item]) -> None:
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

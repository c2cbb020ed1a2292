"""Shares work on the host between the cores that BLAS would have used."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_THREADS = 8  # The passes are limited by memory, so more threads would only queue for the interpreter.
_threads = contextvars.ContextVar("threads", default=1)


class _Loan:
    """Holds BLAS to one thread for as long as any caller, on any thread, needs that."""

    def __init__(self) -> None:
        self._lock, self._borrowers = threading.Lock(), 0

    @functools.cached_property
    def _blas(self) -> Any:
        import scipy.linalg  # noqa: F401 (SciPy has a BLAS of its own, which must be loaded to be found.)
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def take(self) -> int:
        """Returns how many threads BLAS had."""
        with self._lock:
            if not self._borrowers:
                self._count: int = min((library.num_threads for library in self._blas.lib_controllers), default=1)
                self._limit = self._blas.limit(limits=1)
            self._borrowers += 1
            return self._count

    def give_back(self) -> None:
        with self._lock:
            self._borrowers -= 1
            if not self._borrowers:
                self._limit.restore_original_limits()


_LOAN = _Loan()


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """Hands the threads of BLAS to `in_parallel`. Its idle ones would spin on the cores that other work needs."""
    token = _threads.set(min(_LOAN.take(), _MOST_THREADS))
    try:
        yield
    finally:
        _threads.reset(token)
        _LOAN.give_back()


def thread_count() -> int:
    """How many threads `in_parallel` may use. It is 1 outside `own_threads`, and inside `in_parallel` itself."""
    return _threads.get()


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """`function` of each item, in order. It gains only if `function` releases the interpreter, as NumPy does."""
    count = min(thread_count(), len(items))
    if count <= 1:
        return list(map(function, items))

    def share(number: int) -> list[Answer]:
        _threads.set(1)
        return list(map(function, items[number * len(items) // count : (number + 1) * len(items) // count]))

    with ThreadPoolExecutor(count - 1) as pool:
        others = [pool.submit(contextvars.copy_context().run, share, number) for number in range(1, count)]
        return contextvars.copy_context().run(share, 0) + [answer for other in others for answer in other.result()]

"""Work on other threads: with the caller's settings, and on the cores that BLAS would have used."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_THREADS = 8  # Passes over the data are limited by memory bandwidth, so more threads would only wait for the GIL.
_threads = contextvars.ContextVar("threads", default=1)
_CHANGING_BLAS = threading.Lock()
# JAX's public configuration options share one class. `thread_guard` is left out, since only one thread may set it.
_JAX_SWITCHES = [
    each for each in vars(jax).values() if isinstance(each, type(jax.enable_x64)) and each is not jax.thread_guard
]


def with_callers_settings(function: Callable[..., Answer]) -> Callable[..., Answer]:
    """Makes `function` run on any thread under the settings that hold here, which other threads would not see.

    Those are JAX's switches, such as `enable_x64` and `default_device`, its mesh, and context variables such as NumPy's
    `errstate`.
    """
    switches = [(switch, switch.value) for switch in _JAX_SWITCHES]
    is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()
    context = contextvars.copy_context()

    def call(*arguments: Any) -> Answer:
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.disable_jit(is_jit_disabled))
            if mesh is not None:
                stack.enter_context(jax.set_mesh(mesh))
            for switch, value in switches:
                if switch.value != value:
                    stack.enter_context(switch(value))
            return context.copy().run(function, *arguments)

    return call


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (SciPy has a BLAS of its own, which must be loaded to be found.)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """Limits BLAS to one thread and gives its cores to `in_parallel`, since idle BLAS threads would spin on them.

    Only the thread that set a limit can lift it, so a caller that finds BLAS already limited leaves it alone.
    """
    with contextlib.ExitStack() as stack:
        with _CHANGING_BLAS:
            count = min((library.num_threads for library in _blas().lib_controllers), default=1)
            if count > 1:
                stack.enter_context(_blas().limit(limits=1))
        stack.callback(_threads.reset, _threads.set(max(min(count, _MOST_THREADS), _threads.get())))
        yield


def thread_count() -> int:
    """How many threads `in_parallel` may use. It is 1 outside `own_threads`, and inside `in_parallel` itself."""
    return _threads.get()


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """`function` of each item, in order. It is faster only if `function` releases the GIL, as NumPy does."""
    count = min(thread_count(), len(items))
    if count <= 1:
        return list(map(function, items))

    @with_callers_settings
    def share(number: int) -> list[Answer]:
        _threads.set(1)
        return list(map(function, items[number * len(items) // count : (number + 1) * len(items) // count]))

    with ThreadPoolExecutor(count - 1) as pool:
        others = [pool.submit(share, number) for number in range(1, count)]
        return share(0) + [answer for other in others for answer in other.result()]

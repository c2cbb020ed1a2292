import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from o2bjax._prefetch import Prefetch
from o2bjax._threads import in_parallel, own_threads, thread_count


def blas_threads():
    return [library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_blas_gets_its_threads_back_whichever_of_two_callers_ends_first(first_to_end):
    with own_threads():  # This loads SciPy's BLAS.
        pass
    if min(before := blas_threads(), default=1) == 1:
        pytest.skip("BLAS has one thread")
    started, may_end = threading.Semaphore(0), [threading.Event(), threading.Event()]

    def fit(number):
        with own_threads():
            started.release()
            may_end[number].wait(60)

    with ThreadPoolExecutor(2) as pool:
        fits = []
        for number in 0, 1:
            fits.append(pool.submit(fit, number))
            started.acquire()
        during = blas_threads()
        for number in first_to_end, 1 - first_to_end:
            may_end[number].set()
            fits[number].result()
        assert blas_threads() == before
        with own_threads():  # The pool's threads, which are still alive, must not keep others from setting a limit.
            assert set(blas_threads()) == {1} and thread_count() == min(*before, 8)
    assert set(during) <= {1, *before}


def test_other_threads_work_under_the_callers_settings():
    def observed(_=None):
        bits = jax.random.bits(jax.random.key(0), 4)
        return bits.tolist(), jax.config.jax_default_device, jax.config.jax_disable_jit, np.geterr()

    with (
        jax.threefry_partitionable(False),
        jax.enable_x64(True),
        jax.default_device(jax.devices("cpu")[0]),
        jax.disable_jit(),
        np.errstate(all="raise"),
        own_threads(),
    ):
        ahead = Prefetch(map(observed, [0]))
        assert [ahead.take(), *in_parallel(observed, [0, 1])] == [observed()] * 3
        ahead.close()


def test_another_thread_gets_the_callers_mesh():
    mesh = jax.make_mesh((1,), ("rows",))
    with jax.set_mesh(mesh):
        ahead = Prefetch(jax.sharding.get_mesh() for _ in range(1))
    assert ahead.take() == mesh
    ahead.close()

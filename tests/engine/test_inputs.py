"""Nothing that a user passes is narrowed, broadcast or ignored in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driver.problem import GRID, PLAIN, WATCHED, X, Y, loss, method

import o2bjax as o2b
from o2bjax import learners as L

MILLISECONDS = 1_700_000_000_000 + np.arange(101)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (MILLISECONDS, "int64 values that do not fit in int32"),
        (MILLISECONDS.astype(np.uint64), "uint64 values that do not fit in uint32"),
        (np.full(101, 1e300), "float64 values that do not fit in float32"),
        (np.ma.masked_less(Y, 0), "masked entries"),
    ],
)
def test_data_that_jax_would_change_is_refused(labels, message):
    with pytest.raises(ValueError, match=rf"data\[1\] h.* {message}"):
        o2b.minimize(**PLAIN | {"data": (X, labels)}, steps=1)
    with pytest.raises(ValueError, match=message):
        o2b.shard_rows((X, labels))
    with pytest.raises(ValueError, match=f"batch 1 .*{message}"):
        o2b.drive(loss, X[0], iter([(X, labels)]), method())
    with pytest.raises(ValueError, match=message):
        o2b.minimize(**PLAIN | {"x0": labels}, steps=1)


def test_a_late_row_of_a_memory_map_is_checked_too(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.int64, "w+", shape=1000)
    rows[998] = MILLISECONDS[0]
    with pytest.raises(ValueError, match="do not fit in int32"):
        o2b.drive(lambda x, row: x * row.astype(float), 0.0, rows, method(), steps=1000, sampling="sequential")


def test_integers_that_fit_and_an_empty_mask_change_nothing():
    expected = o2b.minimize(**PLAIN, steps=50).x
    np.testing.assert_array_equal(o2b.minimize(**PLAIN | {"data": (X, np.ma.masked_less(Y, -5))}, steps=50).x, expected)
    assert o2b.shard_rows(np.array([2**31 - 1, -(2**31)])).arrays.tolist() == [2**31 - 1, -(2**31)]


def test_seeds_that_would_repeat_a_run_are_refused():
    with pytest.raises(ValueError, match=r"below 2\^32"):
        o2b.sweep(**GRID | {"seeds": [1, 2**32 + 1]}, steps=1)
    with pytest.raises(ValueError, match=r"below 2\^32"):
        o2b.non_convex(L.OGD(0.1), discount=0.9, key=2**32)


def test_a_sweep_is_not_resumed_under_other_seeds():
    arguments = PLAIN.copy()
    del arguments["key"]
    with pytest.raises(ValueError, match="other seeds"):
        o2b.sweep(**arguments, steps=1, seeds=[0, 2], resume=o2b.sweep(**arguments, steps=1, seeds=2))


def test_complex_parameters_are_refused():
    start = jnp.zeros((), jnp.complex64)
    with pytest.raises(TypeError, match="real and imaginary parts"):
        o2b.minimize(lambda w, _: jnp.abs(w - (1 + 2j)) ** 2, start, None, method(), steps=1)
    with pytest.raises(TypeError, match="real and imaginary parts"):
        o2b.schedule_free_adamw().init(start)


def test_a_gradient_or_a_radius_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"grad must be shaped like the point, \(5,\), but has the shapes \(1,\)"):
        method().update(method().init(X[0]), X[0, :1])
    with pytest.raises(ValueError, match="radius must be one number"):
        o2b.domains.Ball(np.ones(5)).project(X[0])


def test_an_argument_that_has_no_effect_gets_a_warning():
    with pytest.warns(UserWarning, match="no effect with data=None"):
        jax.eval_shape(lambda: o2b.minimize(lambda x, _: x, 0.0, None, method(), steps=1, batch_size=8))
    with pytest.warns(UserWarning, match="checkpoint_every has no effect"):
        o2b.drive(**PLAIN, steps=1, checkpoint_every=5)
    with pytest.warns(UserWarning, match="OGD ignores hints"):
        jax.eval_shape(lambda: o2b.play(jnp.multiply, 0.0, Y, L.OGD(0.1), hint=jnp.negative))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["plain", "watched"])
def test_a_run_without_jit_is_the_compiled_run(name):
    arguments = {"plain": PLAIN, "watched": WATCHED | {"record_at": [2]}}[name] | {"steps": 2}
    with jax.disable_jit():
        eager = o2b.minimize(**arguments)
    for found, expected in zip(*map(jax.tree.leaves, (eager, o2b.minimize(**arguments))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_the_other_entry_points_work_without_jit(tmp_path):
    arguments = {name: value for name, value in PLAIN.items() if name != "key"} | {"steps": 3, "seeds": 2}
    expected = o2b.sweep(**arguments).x, o2b.play(loss, X[0], (X[:3], Y[:3]), method().learner).losses
    with jax.disable_jit():
        np.testing.assert_allclose(o2b.sweep(**arguments).x, expected[0], atol=1e-6)
        np.testing.assert_allclose(o2b.drive(**arguments, checkpoint=tmp_path / "run").x, expected[0], atol=1e-6)
        np.testing.assert_allclose(
            o2b.play(loss, X[0], (X[:3], Y[:3]), method().learner).losses, expected[1], atol=1e-6
        )

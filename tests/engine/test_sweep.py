import chex
import jax
import numpy as np
import optax
import pytest
import scipy.stats

import o2bjax as o2b

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3)).astype(np.float32)
PROBLEM = o2b.losses.Squared(), np.zeros(3, np.float32), (X, X @ [1, 2, 3] + rng.normal(size=30))


def method(size):
    return o2b.classic(o2b.learners.OGD(size))


def first(x):
    return x[0]


@pytest.fixture(scope="module")
def runs():
    return o2b.sweep(*PROBLEM, [method(0.01), method(0.1), method(50)], steps=300, seeds=5, record=first)


def test_each_run_is_that_of_minimize(runs):
    assert runs.x.shape == (3, 5, 3)
    for seed in (0, 4):
        alone = o2b.minimize(*PROBLEM, method(0.1), steps=300, key=jax.random.key(seed))
        np.testing.assert_allclose(runs.x[1, seed], alone.x, rtol=1e-6)


def test_a_diverging_setting_harms_no_other(runs):
    np.testing.assert_array_equal(runs.ok.sum(axis=1), [5, 5, 0])
    np.testing.assert_array_equal(np.isnan(runs.band().mean[:, -1]), [False, False, True])


def test_band_is_students_interval(runs):
    band = runs.band(confidence=0.9)
    expected = scipy.stats.ttest_1samp(np.asarray(runs.history.values[0, :, -1], float), 0).confidence_interval(0.9)
    np.testing.assert_allclose([band.low[0, -1], band.high[0, -1]], expected)


def test_one_nan_gradient_harms_no_other_seed():
    spoilt = np.where(np.arange(30)[:, None] == 0, np.nan, X), PROBLEM[2][1]
    runs = o2b.sweep(*PROBLEM[:2], spoilt, method(0.1), steps=20, seeds=20)
    assert 0 < runs.ok.sum() < 20
    np.testing.assert_allclose(runs.band(runs.x, skip_failed=True).mean, runs.x[runs.ok].mean(axis=0), rtol=1e-5)


def test_resuming_and_other_numbers(compilations):
    sweep = lambda size, steps, **options: o2b.sweep(*PROBLEM, method(size), steps=steps, seeds=[3, 1, 4], **options)
    chex.assert_trees_all_equal(sweep(0.1, 900, resume=sweep(0.1, 600)).x, sweep(0.1, 1500).x)
    compilations.clear()
    sweep(0.2, 50)
    assert compilations == []


def test_a_grid_of_different_kinds_is_refused():
    with pytest.raises(ValueError, match="only in their numbers"):
        o2b.sweep(*PROBLEM, [method(0.1), o2b.classic(o2b.learners.AdaGrad())], steps=1, seeds=1)


def descent(*settings, conversion=o2b.classic, **options):
    return conversion(o2b.learners.OGD(*settings), **options)


@pytest.mark.parametrize(
    ("grid", "named"),
    [
        ([descent(0.1), o2b.classic(o2b.learners.KT())], "learner is OGD in one and KT in another"),
        ([descent(0.1), descent(0.2, o2b.domains.Ball())], "learner.domain is None in one and Ball in another"),
        ([descent(0.1), descent(0.2, average_only=True)], "average_only is False in one and True in another"),
        ([descent(lambda t: 0.1), descent(lambda t: 0.2)], "another learner.step_size .the function"),
        ([descent(0.1), descent(0.1, conversion=o2b.last_iterate)], "method is classic in one and last_iterate"),
        ([o2b.classic(o2b.from_optax(optax.sgd(rate))) for rate in (1, 2)], "from_optax.optax.adam, learning_rate="),
        ([o2b.classic(o2b.from_optax(each, learning_rate=1)) for each in (optax.sgd, optax.adam)], "sgd in one"),
    ],
)
def test_a_grid_error_names_the_setting_that_differs(grid, named):
    with pytest.raises(ValueError, match=named) as raised:
        o2b.sweep(lambda x, _: x, 0.0, None, grid, steps=1, seeds=1)
    assert "Interpolated" not in str(raised.value)

"""Standard errors, against statsmodels, closed forms and coverage in simulation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from solver.problems import ZEROS, X, Y, slow, squared

import o2bjax as o2b

BEST = np.linalg.lstsq(X, Y)[0]
GROUPS = np.arange(300) % 25


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_least_squares_has_whites_covariance_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    rows, y = X * 10 ** rng.uniform(-4, 4, 6), Y * np.exp(rng.normal(size=300)) * 10 ** rng.uniform(-4, 4)
    hat = np.linalg.pinv(X) * (X[0] / rows[0])[:, None]
    found = o2b.uncertainty(squared, hat @ y, (rows, y))
    np.testing.assert_allclose(found.covariance, (hat * (y - rows @ hat @ y) ** 2) @ hat.T, rtol=1e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(found)).standard_errors ** 2, found.covariance.diagonal())


def test_coordinates_that_are_not_identified_are_named_and_the_others_keep_their_errors():
    rows = np.column_stack([X[:, :4], X[:, 1] - X[:, 2], 0 * Y])
    with pytest.warns(RuntimeWarning, match=r"not identified: x\[1\], x\[2\], x\[4\], x\[5\]\."):
        found = o2b.uncertainty(squared, np.linalg.lstsq(rows, Y)[0], (rows, Y)).standard_errors
    hat = np.linalg.pinv(X[:, :4])
    expected = np.sqrt(hat**2 @ (Y - X[:, :4] @ hat @ Y) ** 2)
    np.testing.assert_allclose(found, [expected[0], np.inf, np.inf, expected[3], np.inf, np.inf])


def test_a_point_that_is_not_the_minimiser_is_warned_of():
    with pytest.warns(RuntimeWarning, match=r"standard errors away along x\[1\],"):
        o2b.uncertainty(squared, BEST + 0.3 * np.eye(6)[1], (X, Y))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"data": None}, ValueError, "0 rows"),
        ({"data": (X, Y * np.nan)}, FloatingPointError, r"data\[1\]"),
        ({"clusters": GROUPS[1:]}, ValueError, "each of the 300 rows"),
        ({"clusters": 0 * GROUPS}, ValueError, "one label"),
        ({"clusters": np.where(GROUPS == 3, np.nan, GROUPS)}, ValueError, "row 3"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        o2b.uncertainty(**{"loss": squared, "x": BEST, "data": (X, Y)} | changes)


@slow
def test_it_agrees_with_statsmodels():
    import statsmodels.api as sm

    weights, names = np.random.default_rng(0).exponential(size=300), pd.Series(GROUPS).map("firm {}".format)
    fit = sm.WLS(Y, sm.add_constant(X), weights).fit(cov_type="cluster", cov_kwds={"groups": GROUPS})
    x = {"b": fit.params[0], "w": fit.params[1:]}
    found = o2b.uncertainty(lambda x, e: (e[0] @ x["w"] + x["b"] - e[1]) ** 2, x, (X, Y), names, 7 * weights)
    np.testing.assert_allclose(found.covariance, fit.cov_params(), rtol=1e-7)
    assert found.standard_errors["b"] == pytest.approx(fit.bse[0])

    fit = sm.Logit(Y > 0, X).fit(cov_type="HC0", disp=False)
    found = o2b.uncertainty(o2b.losses.Logistic(), fit.params, (sparse.csr_array(X), Y > 0))
    np.testing.assert_allclose(found.standard_errors, fit.bse, rtol=1e-7)


@slow
@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_intervals_of_a_quantile_regression_cover_under_vmap(is_clustered):
    rng, (samples, rows, level) = np.random.default_rng(0), (200, 1000, 0.8)
    clusters = np.arange(rows) // 10
    features = rng.normal(size=(samples, rows, 3)) * [0, 1, 100] + [1, 0, 0]
    errors = rng.normal(size=(samples, rows))
    errors = (errors + rng.normal(size=(samples, rows))[:, clusters]) / 2**0.5 if is_clustered else errors
    y = (errors - stats.norm.ppf(level)) * (1 + 0.5 * np.abs(features[..., 1]))

    def pinball(w, example):
        residual = example[1] - example[0] @ w
        return jnp.maximum(level * residual, (level - 1) * residual)

    def z_scores(data, labels):
        w = o2b.solve(pinball, ZEROS[:3], data, rtol=1e-5).x
        return w / o2b.uncertainty(pinball, w, data, labels if is_clustered else None).standard_errors

    with jax.enable_x64():
        covers = np.abs(np.asarray(jax.jit(jax.vmap(z_scores, (0, None)))((features, y), clusters))) < 1.96
    # Each coordinate's count is binomial, and may be three of its standard deviations off.
    assert np.all(np.abs(covers.mean(axis=0) - 0.95) <= 3 * (0.95 * 0.05 / samples) ** 0.5)


@slow
def test_a_median_has_its_asymptotic_error():
    values = np.random.default_rng(0).normal(size=200_000)
    found = o2b.uncertainty(lambda x, value: jnp.abs(x - value), np.median(values), values)
    assert found.standard_errors == pytest.approx((np.pi / 2 / len(values)) ** 0.5, rel=0.05)


@slow
def test_a_rare_category_at_a_kink_is_named_and_spares_the_others():
    from statsmodels.regression.quantile_regression import QuantReg

    def pinball(w, example):
        error = example[1] - example[0] @ w
        return jnp.maximum(0.9 * error, -0.1 * error)

    errors, rng = [], np.random.default_rng(0)
    for _ in range(12):
        rows, y = np.column_stack([np.ones(400), rng.normal(size=(400, 2)), np.arange(400) < 3]), rng.normal(size=400)
        with pytest.warns(RuntimeWarning) as caught:
            errors.append(o2b.uncertainty(pinball, QuantReg(y, rows).fit(0.9).params, (rows, y)).standard_errors[:3])
        assert any("Too few rows determine x[3] for" in str(each.message) for each in caught)
    assert np.isfinite(errors).all()
    np.testing.assert_allclose(np.median(errors), 0.3 / stats.norm.pdf(stats.norm.ppf(0.9)) / 400**0.5, rtol=0.3)

"""The confidence interval of one run, against its formula in float64 and by its coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driver.problem import assert_same_bits
from scipy import stats

import o2bjax as o2b
from o2bjax.learners import OGD


def decaying(count):
    return 0.3 * (1.0 + count) ** -0.6


METHOD = o2b.classic(OGD(decaying))
ROWS = np.random.default_rng(0).normal(size=(200_000, 2)).astype(np.float32) + np.float32([0, 50])


def distance(x, row):
    return jnp.sum((x - row) ** 2) / 2


@pytest.mark.parametrize("share", [1.0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_it_follows_the_formula_in_float64_with_the_tabulated_critical_values(share):
    method = o2b.classic(OGD(decaying), o2b.weights.Suffix(len(ROWS), share), average_only=True)
    x, path = ROWS[0].astype(float), []
    for count, row in enumerate(ROWS):
        path.append(x)
        x = x - decaying(count) * (x - row)
    path = path[-int(share * len(ROWS)) :]
    counts = np.arange(1, len(path) + 1)[:, None]
    averages = np.cumsum(path, axis=0) / counts
    error = np.linalg.norm(counts * (averages - averages[-1]), axis=0) / len(path) ** 1.5
    for level, critical in (0.95, 6.747), (0.9, 5.323), (0.8, 3.875):  # These are from Abadir and Paruolo (1997).
        low, high = o2b.minimize(
            distance, ROWS[0], ROWS, method, steps=len(ROWS), sampling="sequential", interval=level
        ).interval
        np.testing.assert_allclose((high - low) / 2, critical * error, rtol=0.01)
        np.testing.assert_allclose((high + low) / 2, averages[-1], atol=2e-5)


def pinball(w, example):
    residual = example[1] - example[0] @ w
    return jnp.maximum(0.75 * residual, -0.25 * residual)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "quantile"])
def test_it_covers_the_minimiser(name):
    truth, seeds, steps = jnp.array([0.5, -1, 0.25]), 400, 200_000

    def sample(key):
        of_row, of_noise = jax.random.split(key)
        row = jax.random.normal(of_row, (3,)).at[0].set(1)
        if name == "logistic":
            return row, jnp.sign(row @ truth + jax.random.logistic(of_noise))
        return row, row @ truth + (jax.random.normal(of_noise) - float(stats.norm.ppf(0.75))) * (
            1 + jnp.abs(row[1]) / 2
        )

    loss = o2b.losses.Logistic() if name == "logistic" else pinball
    method = o2b.classic(OGD(lambda t: (1.0 + t) ** -0.505))  # This is the step size of Lee et al. (2022).
    low, high = map(
        np.asarray, o2b.sweep(loss, jnp.zeros(3), sample, method, steps=steps, seeds=seeds, interval=0.95).interval
    )
    coverage = ((low <= np.asarray(truth)) & (np.asarray(truth) <= high)).mean(axis=0)
    # Each coordinate's count is binomial, and may be three of its standard deviations off.
    assert np.all(np.abs(coverage - 0.95) <= 3 * (0.95 * 0.05 / seeds) ** 0.5), coverage


@pytest.mark.slow
def test_it_resumes_exactly_and_reads_a_stream():
    options = {"sampling": "sequential", "interval": 0.95}
    whole = o2b.minimize(distance, ROWS[0], ROWS[:3000], METHOD, steps=3000, **options)
    first = o2b.minimize(distance, ROWS[0], ROWS[:3000], METHOD, steps=1100, **options)
    assert_same_bits(o2b.minimize(distance, ROWS[0], ROWS[:3000], METHOD, steps=1900, resume=first, **options), whole)
    streamed = o2b.drive(distance, ROWS[0], iter(np.split(ROWS[:3000], 6)), METHOD, interval=0.95)
    np.testing.assert_allclose(streamed.interval, whole.interval, atol=1e-5)
    with pytest.raises(ValueError, match="every step"):
        o2b.minimize(distance, ROWS[0], ROWS[:3000], METHOD, steps=1, resume=first, sampling="sequential")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": o2b.anytime(OGD(decaying))}, "only for averaged SGD"),
        ({"method": o2b.last_iterate(OGD(decaying))}, "only for averaged SGD"),
        ({"method": o2b.classic(o2b.learners.AdaGrad())}, "only for averaged SGD"),
        ({"method": o2b.classic(OGD(0.1))}, "power 0,"),
        ({"method": o2b.classic(OGD(lambda t: 1 / (1.0 + t)))}, "power 1,"),
        ({"method": o2b.classic(OGD(lambda t: (1.0 + t) ** -0.5))}, "power 0.5,"),
        ({"method": o2b.classic(OGD(decaying), o2b.weights.Polynomial(1))}, "equal weights"),
        ({"method": o2b.classic(OGD(decaying, o2b.domains.Ball()))}, "no domain"),
        ({"penalty": o2b.penalties.L1(0.1)}, "sparse"),
        ({"oracle": o2b.oracles.Clipped(1)}, "oracle"),
        ({"data": ROWS[:1]}, "exact"),
        ({"sampling": "shuffle", "steps": 101}, "one pass has 100"),
        ({"interval": 95}, "between 0 and 1"),
    ],
)
def test_it_is_refused_where_it_is_not_valid(options, words):
    usual = {"loss": distance, "x0": ROWS[0], "data": ROWS[:100], "method": METHOD, "steps": 10, "interval": 0.95}
    with pytest.raises(ValueError, match=words):
        o2b.minimize(**usual | options, key=jax.random.key(0))

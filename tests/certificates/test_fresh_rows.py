import jax
import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax.certificates import HighProbability

FRESH = HighProbability(1.0, failure_probability=0.2, fresh_rows=True)
METHOD = o2b.classic(o2b.learners.AdaGradNorm(domain=o2b.domains.Box(0.0, 1.0)))
ROWS = np.float32(np.random.default_rng(0).random(2000))


def distance(x, row):
    return jnp.abs(x - row)


def run(rows=ROWS, certificate=FRESH, **options):
    return o2b.minimize(distance, 0.0, rows, METHOD, certificate=certificate, **{"sampling": "sequential"} | options)


def test_coverage_of_the_populations_risk_by_simulation():
    # The rows are coins with a slight bias, which a table can get backwards, so that its minimiser is the worst point.
    tables = np.float32(np.random.default_rng(0).random((500, 2000)) < 0.52)
    runs = jax.vmap(lambda rows: run(rows, steps=2000, record=lambda x: 0.04 * (1 - x), record_at=8))(tables)
    excess, gaps = runs.history.values, runs.history.certificate.gap
    assert np.mean(np.any(excess > gaps, axis=1)) <= 0.2
    # With G = D = 1, the regret is at most √(2T), and no round's swing exceeds 1.
    bets = 0.5 ** np.arange(1, 17)
    noise = np.min((np.log(16 / 0.2) + (-np.log1p(-bets) - bets) * 2000) / bets)
    assert runs.certificate.holds == "with probability" and gaps[:, -1].max() <= (4000**0.5 + noise) / 2000


@pytest.mark.slow
def test_it_is_the_bound_that_a_sampler_of_the_same_rows_gets():
    draw = lambda step: jax.random.uniform(jax.random.fold_in(jax.random.key(3), step))
    sampled = run(jax.random.uniform, FRESH.replace(fresh_rows=False), sampling="iid", key=jax.random.key(3), steps=500)
    np.testing.assert_allclose(
        run(jax.vmap(draw)(np.arange(500)), steps=500).certificate.gap, sampled.certificate.gap, rtol=1e-5
    )


def test_the_second_pass_claims_nothing():
    result = run(steps=700, batch_size=3, sampling="shuffle", key=jax.random.key(0), record_at=[666, 667, 700])
    assert np.isfinite(result.history.certificate.gap).tolist() == [True, False, False]
    assert "no longer fresh" in result.certificate.reason


@pytest.mark.slow
def test_a_stream_repeats_no_row_and_may_go_on_with_new_ones(tmp_path):
    options = {"certificate": FRESH, "batch_size": 3}
    with pytest.warns(RuntimeWarning, match="unused 1 rows"):
        first = o2b.drive(distance, 0.0, iter(np.split(ROWS[:1000], 10)), METHOD, **options)
    rest = o2b.drive(distance, 0.0, iter([ROWS[999:1998]]), METHOD, resume=first, **options)
    np.save(tmp_path / "rows.npy", ROWS)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    on_disk = o2b.drive(distance, 0.0, mapped, METHOD, steps=666, sampling="sequential", **options)
    for result in rest, on_disk:
        np.testing.assert_allclose(result.certificate.gap, run(steps=666, batch_size=3).certificate.gap, rtol=1e-5)
    stopped = o2b.drive(distance, 0.0, (ROWS[i : i + 1] for i in range(2000)), METHOD, certificate=FRESH, tolerance=0.3)
    assert stopped.step < 2000 and stopped.certificate.gap <= 0.3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampling": "iid", "key": jax.random.key(0)}, "no row twice"),
        ({"variance_reduction": True}, "none would be fresh"),
        ({"certificate": HighProbability(1.0)}, "fresh_rows=True"),
    ],
)
def test_rows_that_are_not_fresh_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        run(steps=5, **options)

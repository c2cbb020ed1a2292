"""Float64 numbers that differ only in the digits which float32 drops are refused, and no others are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax._inputs import checked_arrays, checked_rows

TIMES = 1.7e9 + np.arange(50)
LEARNER = o2b.learners.AdaGradNorm(domain=o2b.domains.Ball(100.0))
METHOD, KEY = o2b.classic(LEARNER), jax.random.key(0)
rng = np.random.default_rng(0)


def loss(x, row):
    return jnp.abs(x - (row - 1.7e9))


def mapped(rows, folder):
    np.save(folder / "rows.npy", rows)
    return np.load(folder / "rows.npy", mmap_mode="r")


CALLS = {
    "minimize": lambda _: o2b.minimize(loss, 0.0, TIMES, METHOD, steps=9, key=KEY),
    "sweep": lambda _: o2b.sweep(loss, 0.0, TIMES, METHOD, steps=9, seeds=2),
    "compare": lambda _: o2b.compare(loss, 0.0, TIMES, {"one": METHOD}, steps=9, seeds=2),
    "drive": lambda _: o2b.drive(loss, 0.0, TIMES, METHOD, steps=9, key=KEY),
    "a memory map": lambda folder: o2b.drive(loss, 0.0, mapped(TIMES, folder), METHOD, steps=9, key=KEY),
    "an iterator": lambda _: o2b.drive(loss, 0.0, iter(TIMES[:, None]), METHOD),
    "play": lambda _: o2b.play(loss, 0.0, TIMES, LEARNER),
    "minimax": lambda _: o2b.minimax(lambda x, y, row: loss(x, row), 0.0, 0.0, TIMES, LEARNER, LEARNER, steps=9),
    "shard_rows": lambda _: o2b.shard_rows(TIMES),
    "a start": lambda _: o2b.minimize(lambda x, _: x.sum(), TIMES, None, METHOD, steps=9),
    "a comparator": lambda _: o2b.minimize(lambda x, _: x.sum(), np.zeros(50), None, METHOD, steps=9, regret=TIMES),
}


@pytest.mark.parametrize("name", CALLS)
def test_unix_times_within_a_minute_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"runs from 17000000\d\d\.0 to .*Subtract an offset .* jax_enable_x64"):
        CALLS[name](tmp_path)


@pytest.mark.slow
def test_either_remedy_gives_the_median():
    options = {"steps": 50_000, "key": KEY}
    assert 23.5 < o2b.minimize(lambda x, row: jnp.abs(x - row), 0.0, TIMES - 1.7e9, METHOD, **options).x < 25.5
    with jax.enable_x64(True):
        assert 23.5 < o2b.minimize(loss, 0.0, TIMES, METHOD, **options).x < 25.5


@pytest.mark.parametrize(
    "column",
    [
        np.resize(TIMES, 500),
        1 + 1e-9 * np.arange(500),
        -1.7e9 - np.arange(500),
        np.where(np.arange(500) % 7, 1.7e9 + np.arange(500), 0),
        np.where(np.arange(500) % 7, 1.7e9 + np.arange(500), np.nan),
    ],
    ids=["times", "near 1", "negative", "0 for missing", "NaN for missing"],
)
def test_the_column_is_named(column):
    table = rng.normal(size=(500, 4))
    table[:, 2] = column
    with pytest.raises(ValueError, match=r"column 2 of data\['x'\] runs from"):
        checked_rows("data", {"x": table, "y": table[:, 0]})


ORDINARY = {
    "constant": np.full(500, 0.1),
    "constant but for rounding": rng.dirichlet(np.ones(9), 500).sum(axis=1) / 3,
    "exact": 1.6e7 + np.arange(500) % 3,
    "a day of times": 1.7e9 + rng.uniform(0, 86400, 500),
    "latitudes in a town": rng.normal(48.85, 0.01, 500),
    "nearly always saturated": np.r_[1 - 1e-9 * rng.random(4999), 0.3],
    "underflowing": np.exp(-200 * (1 + rng.random(500))),
    "two wide rows": rng.normal(size=(2, 1_000_000)),
    "sparse": rng.normal(size=(40, 50_000)) * (rng.random((40, 50_000)) < 0.05),
    "no columns": np.zeros((500, 0)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_columns_are_only_rounded(name):
    np.testing.assert_array_equal(checked_rows("data", ORDINARY[name]), ORDINARY[name].astype(np.float32), strict=True)


def test_ordinary_starts_are_only_rounded():
    for start in (
        1 / 3 + 1e-9 * rng.normal(size=3),
        np.full(3, 1e12),
        np.float64(1.7e9 + 0.5),
        np.array([1.7e9 + 1, 0.1]),
    ):
        np.testing.assert_array_equal(checked_arrays("x0", start), np.float32(start))


@given(st.integers(0, 1000), st.integers(3, 300), st.integers(-20, 20), st.integers(-11, 0))
def test_the_verdict_follows_the_share_of_the_range_that_is_lost(seed, count, size, spread):
    column = 10.0**size * (1.234 + 10.0**spread * np.random.default_rng(seed).random(count))
    share = np.abs(np.float32(column) - column).max() / np.ptp(column)
    if share > 0.1:
        with pytest.raises(ValueError, match="Subtract an offset"):
            checked_rows("data", column)
    elif share <= 0.01:
        checked_rows("data", column)


def test_a_stream_is_judged_whole_and_not_by_its_batches():
    bursts = 1.7e9 + 86400 * np.arange(10)[:, None] + np.arange(5)
    assert o2b.drive(loss, 0.0, iter(bursts), METHOD).step == 50

"""Touching rows ahead of their steps changes only the time that a run takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.engine.loop import scan

ROWS, PRIME = 40_000, 65_521
TABLE = np.random.default_rng(0).integers(0, PRIME, (ROWS, 5, 7), np.int32)


@jax.jit
def checksum(table, start, stop, tables):
    def step(total, row):
        return (3 * total + table[row].sum()) % PRIME

    return scan(step, jnp.int32(1), start, stop, draw=lambda steps: steps * 7919 % ROWS, tables=tables)


@given(start=st.integers(0, 2100), steps=st.integers(0, 1100))
def test_every_step_is_made_once_and_in_order(start, steps):
    expected = 1
    for t in range(start, start + steps):
        expected = (3 * expected + int(TABLE[t * 7919 % ROWS].sum())) % PRIME
    assert checksum(TABLE, start, start + steps, TABLE) == expected


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Older releases do not prefetch.")
def test_the_compiler_keeps_the_reads_of_a_large_table_and_a_small_one_gets_none():
    def loops(tables):
        return checksum.lower(TABLE, 0, 1, tables).compile().as_text().count(" while(")

    assert loops(None) == loops(TABLE[:1000]) < loops(TABLE) == loops((TABLE, TABLE)) - 1


@pytest.mark.parametrize("sampling", ["iid", "shuffle"])
def test_a_large_table_that_the_loss_ignores_changes_no_bit(sampling):
    X = np.random.default_rng(1).normal(size=(ROWS, 3)).astype(np.float32)
    method = o2b.schedule_free(o2b.learners.AdaGradNorm(domain=o2b.domains.Ball(3.0)))

    def run(*data):
        options = {"steps": 2500, "key": jax.random.key(0), "sampling": sampling, "loop": "cpu"}
        return o2b.minimize(lambda w, row: jnp.sum((w - row[0]) ** 2), jnp.ones(3), data, method, **options)

    result = run(X, jnp.full((ROWS, 40), jnp.nan))
    assert result.ok
    np.testing.assert_array_equal(result.x, run(X).x)

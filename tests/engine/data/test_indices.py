import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from o2bjax.engine.data import _indices

KEY = jax.random.key(0)


def epochs(rows, count):
    draw = lambda: _indices.shuffled_rows(KEY, *_indices.positions(jnp.arange(rows * count), 1, rows), rows)
    return np.asarray(jax.jit(draw)()).reshape(count, rows)


@pytest.mark.parametrize("rows", [1, 2, 10, 1031])
def test_each_epoch_is_a_permutation(rows):
    np.testing.assert_array_equal(np.sort(epochs(rows, 5)), np.tile(np.arange(rows), (5, 1)))


def test_permutations_are_uniform():
    _, counts = np.unique(epochs(5, 12_000), axis=0, return_counts=True)
    assert len(counts) == 120
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_neighbours_in_a_large_permutation_are_unrelated():
    order = epochs(40_000, 2)
    assert scipy.stats.kstest(np.diff(order[0]) % 40_000 / 40_000, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(order)[0, 1]) < 0.02


@pytest.mark.parametrize(("rows", "batch_size"), [(7, 1), (1_500_000_000, 4)])
def test_independent_rows_are_uniform(rows, batch_size):
    drawn = np.asarray(_indices.independent_rows(KEY, jnp.arange(30_000), batch_size, rows), np.int64)
    assert scipy.stats.chisquare(np.bincount(drawn.ravel() * 7 // rows, minlength=7)).pvalue > 1e-3


def test_independent_rows_are_unrelated_across_steps_slots_and_keys():
    a, b = (np.asarray(_indices.independent_rows(jax.random.key(s), jnp.arange(200_000), 2, 16)) for s in (0, 1))
    for left, right in (a[1:, 0], a[:-1, 0]), (a[1024:, 0], a[:-1024, 0]), (a[:, 0], a[:, 1]), (a[:, 0], b[:, 0]):
        assert scipy.stats.chisquare(np.bincount(16 * left + right)).pvalue > 1e-3


def test_positions_survive_32_bit_overflow():
    step, batch_size, rows = 2**31 - 5, 1000, 987_654_321
    assert tuple(map(int, _indices.first_position(jnp.array(step), batch_size, rows))) == divmod(
        step * batch_size, rows
    )

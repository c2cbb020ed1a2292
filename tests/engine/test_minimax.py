import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driver.problem import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.domains import Ball, Box, Simplex

OPTIMISTIC, KEY = L.OptimisticOGD(domain=Simplex()), jax.random.key(0)


def bilinear(x, y, payoff):
    return x @ payoff @ y


def pair(x, y):
    return x, y


def true_gap(payoff, x, y):
    return np.max(np.float64(x) @ payoff, axis=-1) - np.min(np.float64(y) @ payoff.T, axis=-1)


def rounding(payoff):
    """The certificate of a bilinear game is its gap but for rounding, which is relative to the sum of the payoffs."""
    return 100 * np.finfo(np.float32).eps * np.abs(payoff).sum()


def play(payoffs, learner=OPTIMISTIC, **options):
    return o2b.minimax(bilinear, np.zeros(4), np.zeros(5), payoffs, learner, learner, key=KEY, **options)


def test_optimists_close_a_matrix_game_as_one_over_t():
    payoff = np.float32(np.random.default_rng(0).normal(size=(4, 5)))
    rate, rounds = 1 / (2 * np.linalg.norm(payoff, 2)), np.array([10, 100, 10_000])
    game = play(payoff[None], L.OptimisticOGD(rate, Simplex()), steps=10_000, record=pair, record_at=rounds)
    gaps, certified = true_gap(payoff, *game.history.values), game.history.certificate.gap
    # At this rate the hints' errors cancel against the moves (Rakhlin and Sridharan 2013), all but the first round's.
    first_error = np.sum(payoff.mean(axis=0) ** 2) + np.sum(payoff.mean(axis=1) ** 2)
    assert np.all(gaps <= (1 / rate + rate * first_error) / rounds)
    assert game.certificate.holds == "always" and np.all((gaps <= certified) & (certified <= gaps + rounding(payoff)))
    value = optimize.linprog(
        np.r_[np.zeros(4), 1],
        np.c_[payoff.T, -np.ones(5)],
        np.zeros(5),
        [[1, 1, 1, 1, 0]],
        [1],
        [(0, 1)] * 4 + [(None, None)],
    ).fun
    assert abs(bilinear(game.x, game.y, payoff) - value) <= game.certificate.gap


@given(seed=st.integers(0, 1000), steps=st.integers(1, 300), scale=st.sampled_from([1e-6, 1, 1e6]))
@pytest.mark.slow
def test_the_gap_on_sampled_rows_holds_always(seed, steps, scale):
    payoffs = np.float32(scale * np.random.default_rng(seed).normal(size=(7, 4, 5)))
    game = play(payoffs, steps=steps)
    truth = true_gap(payoffs.mean(axis=0, dtype=float), game.x, game.y)
    assert game.certificate.holds == "always" and truth <= game.certificate.gap <= truth + rounding(payoffs[0])


@pytest.mark.slow
def test_under_a_sampler_the_gap_holds_in_expectation():
    # The learners barely move, so that the best responses, and not the regrets, carry the noise.
    payoff, learner = np.float32(np.random.default_rng(0).normal(size=(4, 5))), L.OGD(0.01, Simplex())
    sampler = lambda key: payoff + 3 * jax.random.normal(key, (4, 5))
    run = lambda key: o2b.minimax(bilinear, np.zeros(4), np.zeros(5), sampler, learner, learner, steps=2000, key=key)
    games = jax.vmap(run)(jax.random.split(KEY, 30))
    assert games.certificate.holds == "in expectation"
    assert (
        true_gap(payoff, games.x, games.y).mean() <= games.certificate.gap.mean() < np.ptp(payoff)
    )  # No gap is larger.


def test_regret_certifies_a_game_with_kinks():
    loss, learner = (lambda x, y, _: jnp.abs(x - 0.3) - jnp.abs(y + 0.2)), L.AdaGradNorm(domain=Box())
    game = o2b.minimax(loss, 0.0, 0.0, None, learner, learner, steps=5000)
    assert abs(game.x - 0.3) + abs(game.y + 0.2) <= game.certificate.gap <= 2 * 2**1.5 / 5000**0.5  # √2 D √T each


@pytest.mark.parametrize("loss", [lambda x, y, _: x**2 + y**2, lambda x, y, _: -(x**2) - y**2], ids=["y", "x"])
def test_a_side_that_bends_the_wrong_way_gets_no_bound(loss):
    certificate = o2b.minimax(loss, 0.0, 0.0, None, *[L.OGD(0.1, Ball())] * 2, steps=50).certificate
    assert certificate.gap == np.inf and "concave in y" in certificate.reason


def test_free_players_find_the_saddle_but_get_no_bound():
    loss = lambda x, y, _: (x - 1) ** 2 + x * y - y**2
    game = o2b.minimax(loss, 0.0, 0.0, None, L.OGD(0.1), L.OGD(0.1), steps=3000)
    assert np.allclose([game.x, game.y], [0.8, 0.4], atol=0.01) and "bounded domain" in game.certificate.reason


def test_resuming_is_exact():
    payoffs = np.float32(np.random.default_rng(0).normal(size=(7, 4, 5)))
    assert_same_bits(play(payoffs, steps=30, resume=play(payoffs, steps=20)), play(payoffs, steps=50))


def test_a_method_is_no_learner():
    with pytest.raises(TypeError, match="max_learner"):
        o2b.minimax(bilinear, 0.0, 0.0, None, OPTIMISTIC, o2b.classic(OPTIMISTIC), steps=1)


OFFSET_PAYOFF = np.float32(1000 + np.array([[1, -1], [-1, 1]]))
ORDERS = {"rows first": bilinear, "columns first": lambda x, y, payoff: x @ (payoff @ y)}


@pytest.mark.parametrize(
    ("domain", "dual_order", "order"),
    [
        (Ball(), 2, "rows first"),
        pytest.param(Ball(), 2, "columns first", marks=pytest.mark.slow),
        pytest.param(Box(), 1, "rows first", marks=pytest.mark.slow),
        pytest.param(Box(), 1, "columns first", marks=pytest.mark.slow),
    ],
)
def test_large_terms_that_cancel_are_not_taken_for_a_bend(domain, dual_order, order):
    rng, learner = np.random.default_rng(0), L.OptimisticOGD(domain=domain)
    starts = [np.array([[0.5, -0.5], [0.3, -0.3]]), np.array([[1.0, 0], [0, 1]]), *rng.uniform(-0.7, 0.7, (10, 2, 2))]
    for start, steps in itertools.product(starts, (1, 30, 3000)):
        game = o2b.minimax(ORDERS[order], *start, OFFSET_PAYOFF[None], learner, learner, steps=steps, key=KEY)
        truth = sum(np.linalg.norm(OFFSET_PAYOFF @ np.float64(point), dual_order) for point in (game.x, game.y))
        assert truth <= game.certificate.gap <= truth + rounding(OFFSET_PAYOFF)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.domains import Ball, Box, Simplex
from o2bjax.testing import check_learner


def itself(x):
    return x


def squared(x, target):
    return jnp.sum((x - target) ** 2) / 2


class Entropy(L.MirrorMap):
    def value(self, x):
        return jnp.sum(jax.scipy.special.xlogy(x, x))

    def to_primal(self, dual):
        return jax.nn.softmax(dual)

    def dual_norm(self, grad):
        return jnp.abs(grad).max()

    @property
    def feasible_set(self):
        return Simplex()


GRADS = np.random.default_rng(0).normal(size=(20, 3))


def test_a_p_norm_step_solves_its_definition():
    p, x0 = 1.3, np.array([1.0, -2.0, 0.5])
    psi = lambda x: np.linalg.norm(x, p) ** 2 / 2
    slope = optimize.approx_fprime(x0, psi)
    expected = optimize.minimize(lambda u: 0.7 * GRADS[0] @ u + psi(u) - slope @ u, x0, tol=1e-10).x
    played = o2b.play(jnp.dot, x0, GRADS, L.MirrorDescent(0.7, L.PNorm(p)), record=itself).values
    np.testing.assert_allclose(played[1], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("mirror_map", "twin"), [(L.PNorm(2), L.OGD(0.3)), (Entropy(), L.ExponentiatedGradient(0.3))], ids=["2", "entropy"]
)
def test_mirror_descent_holds_the_familiar_learners(mirror_map, twin):
    ours, theirs = (
        o2b.play(jnp.dot, np.zeros(3), GRADS, each, record=itself, comparator=np.array([0.2, 0.3, 0.5]))
        for each in (L.MirrorDescent(0.3, mirror_map), twin)
    )
    np.testing.assert_allclose(ours.values, theirs.values, atol=1e-5)
    assert np.all(ours.linearised_regret <= ours.bound) and ours.bound[-1] < 4.1 * theirs.bound[-1]


def test_an_entry_that_underflowed_under_the_entropy_comes_back():
    losses = np.repeat(np.eye(2), [150, 600], axis=0)
    learners = L.MirrorDescent(1.0, Entropy()), L.ExponentiatedGradient(1.0)
    ours, theirs = (o2b.play(jnp.dot, np.full(2, 0.5), losses, each).linearised_regret for each in learners)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
def test_a_mirror_map_of_ones_own_conforms():
    check_learner(L.MirrorDescent(0.1, Entropy()), np.array([0.2, 0.3, 0.5]), rounds=100, skip="far_start")


@pytest.mark.slow
def test_metagrad_has_logarithmic_regret_on_curved_losses_and_is_not_told_so():
    targets = np.random.default_rng(0).choice([-0.3, 0.7], size=(16_000, 2))
    best = targets.mean(axis=0)
    meta, plain = (
        o2b.play(squared, np.zeros(2), targets, learner, comparator=best)
        for learner in (L.MetaGrad(Ball(1.0), 2.0, experts=6), L.AdaGradNorm(domain=Ball(1.0)))
    )
    # Four times the rounds add a constant to a logarithm, and double a square root.
    (first, second), (plain_first, plain_second) = (
        np.diff(game.regret[np.array([999, 3999, -1])]) for game in (meta, plain)
    )
    assert second < 1.5 * first and plain_second > 1.8 * plain_first and meta.regret[-1] < plain.regret[-1]
    assert np.all(meta.linearised_regret <= meta.bound) and np.isfinite(meta.bound[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner", [L.MetaGrad(Box(-1.0, 2.0), experts=3), L.Ader(Ball(2.0))], ids=["MetaGrad", "Ader"]
)
def test_the_bound_survives_gradients_above_the_stated_bound(learner):
    check_learner(learner, rounds=60, gradient_norm=30.0, skip="far_start")


def moving_targets(seed, switches):
    random = np.random.default_rng(seed)
    path = np.repeat(random.uniform(-0.7, 0.7, size=(switches, 2)), 4000 // switches, axis=0)
    return path, path + random.choice([-0.3, 0.3], size=path.shape)


@pytest.mark.parametrize("learner", [L.Ader(Ball(1.0), 2.0), L.OGD(0.05, Ball(1.0))], ids=["Ader", "OGD"])
@given(seed=st.integers(0, 1000), switches=st.sampled_from([1, 10, 400, 4000]))
def test_dynamic_regret_is_within_its_bound(learner, seed, switches):
    path, targets = moving_targets(seed, switches)
    game = o2b.play(squared, np.zeros(2), targets, learner, comparator=path)
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    assert np.all(game.linearised_regret <= game.bound)
    # This is the order of Ader's bound, G√(T(D² + DP)), and the formula for gradient descent.
    formula = 2 * np.sqrt(4000 * (4 + 2 * length)) if isinstance(learner, L.Ader) else (2 + 2 * length) / 0.05 + 400
    assert game.bound[-1] <= 1.5 * formula


def test_ader_follows_a_path_that_a_fixed_rate_misses_and_claims_nothing_outside_its_domain():
    path, targets = moving_targets(0, 40)
    play = lambda learner, path: o2b.play(squared, np.zeros(2), targets, learner, comparator=path)
    ader = L.Ader(Ball(1.0), 2.0)
    assert play(ader, path).regret[-1] < play(L.OGD(1 / 4000**0.5, Ball(1.0)), path).regret[-1] / 2
    path[2000] = 5
    assert np.isinf(play(ader, path).bound).tolist() == [False] * 2000 + [True] * 2000


def test_each_block_plays_as_its_learner_would_alone():
    learners = {"free": L.KT(gradient_bound=5), "mixture": L.AdaHedge()}
    x0, u = dict.fromkeys(learners, np.zeros(3)), dict.fromkeys(learners, np.array([0.2, 0.3, 0.5]))
    loss = lambda x, g: (x["free"] + x["mixture"]) @ g
    together = o2b.play(loss, x0, GRADS, L.PerBlock(learners), record=itself, comparator=u)
    alone = {k: o2b.play(jnp.dot, x0[k], GRADS, each, record=itself, comparator=u[k]) for k, each in learners.items()}
    for name, game in alone.items():
        np.testing.assert_allclose(together.values[name], game.values, atol=1e-6)
    np.testing.assert_allclose(together.bound, sum(game.bound for game in alone.values()), rtol=1e-4)
    with pytest.raises(ValueError, match="not laid out like the point"):
        o2b.play(jnp.dot, np.zeros(3), GRADS, L.PerBlock(learners))

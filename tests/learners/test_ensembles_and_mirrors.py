import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import softmax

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


U = np.array([0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    ("mirror_map", "to_primal", "divergence", "dual_order"),
    [(L.PNorm(2), itself, U @ U / 2, 2), (Entropy(), lambda dual: softmax(dual, 1), U @ np.log(3 * U), np.inf)],
    ids=["2", "entropy"],
)
def test_mirror_descent_holds_the_familiar_learners(mirror_map, to_primal, divergence, dual_order):
    game = o2b.play(jnp.dot, np.zeros(3), GRADS, L.MirrorDescent(0.3, mirror_map), record=itself, comparator=U)
    np.testing.assert_allclose(game.values, to_primal(-0.3 * (np.cumsum(GRADS, axis=0) - GRADS)), atol=1e-5)
    bounds = divergence / 0.3 + 0.15 * np.cumsum(np.linalg.norm(GRADS, dual_order, axis=1) ** 2)
    np.testing.assert_allclose(game.bound, bounds, rtol=1e-4)


def test_an_entry_that_underflowed_under_the_entropy_comes_back():
    losses = np.repeat(np.eye(2), [150, 600], axis=0)
    game = o2b.play(jnp.dot, np.full(2, 0.5), losses, L.MirrorDescent(1.0, Entropy()), record=itself)
    np.testing.assert_allclose(game.values, softmax(losses - np.cumsum(losses, axis=0), 1), atol=1e-4)


@pytest.mark.slow
def test_a_mirror_map_of_ones_own_conforms():
    check_learner(L.MirrorDescent(0.1, Entropy()), np.array([0.2, 0.3, 0.5]), rounds=100, skip="far_start")


@pytest.mark.slow
def test_metagrad_has_logarithmic_regret_on_curved_losses_and_is_not_told_so():
    targets = np.random.default_rng(0).choice([-0.3, 0.7], size=(100_000, 2))
    best, rounds = targets.mean(axis=0), np.arange(1, len(targets) + 1)
    meta = o2b.play(squared, np.zeros(2), targets, L.MetaGrad(Ball(1.0), 2.0, experts=6), comparator=best)
    # Here G = D = d = 2. Curvature takes V/2G² off the linearised regret, which cancels ηV for the expert with η = 1/8.
    # What is left is the cost of finding that expert, and its Newton bound with γ = ½, ε = 1 and gradients up to 2ηG.
    newton = best @ best / 4 + 2 * np.log(1 + rounds / 8)
    assert np.all(meta.regret <= 8 * (np.log(6) + newton))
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
    # With D = 2, this is the bound of gradient descent. Ader has that of its best expert, plus AdaHedge's.
    largest = 1 + np.linalg.norm(targets, axis=1).max()
    descent = lambda rate: (2 + 2 * length) / rate + rate * 4000 * largest**2 / 2
    hedge = 2 * largest * (np.sqrt(4000 * np.log(12)) + 2)
    assert game.bound[-1] <= (
        descent(2 / 2.0 ** np.arange(12)).min() + hedge if type(learner) is L.Ader else descent(0.05)
    )


def test_ader_claims_nothing_outside_its_domain():
    path, targets = moving_targets(0, 40)
    path[2000] = 5
    game = o2b.play(squared, np.zeros(2), targets, L.Ader(Ball(1.0), 2.0), comparator=path)
    assert np.isinf(game.bound).tolist() == [False] * 2000 + [True] * 2000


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

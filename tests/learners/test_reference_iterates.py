"""Each learner beside its published update, written as a float64 recursion over the whole history.

A recursion gets the gradients so far, one a row, and the iterates at which they came. It returns the next iterate.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm
from scipy.special import softmax

from o2bjax import learners as L
from o2bjax.domains import Ball, Box

BALL, BOX = Ball(1.0), Box()
# No gradient is longer than 1, and their drift takes the iterates to the edge of the domains.
GRADS = np.random.default_rng(0).uniform(-0.7, 0.4, (12, 2))


def ball(x, radius=1.0):
    return x * min(1, radius / max(norm(x), 1e-300))


def box(x):
    return np.clip(x, -1, 1)


def played(recursion, grads, start=0.0):
    """The iterates x_1, …, x_{T+1}."""
    iterates = [start + 0 * grads[0]]
    for t in range(1, len(grads) + 1):
        iterates.append(recursion(grads[:t], np.array(iterates)))
    return np.array(iterates)


def per_coordinate(recursion):
    return lambda g, x: np.concatenate([recursion(g[:, [i]], x[:, [i]]) for i in range(g.shape[1])])


def wealth(g, x):
    return 1 - np.sum(g * x)


def kt(g, x):
    return -g.sum(0) * wealth(g, x) / (len(g) + 1)


def ons_betting(g, x):
    fraction, curvature = 0, 1
    for each in g:
        z = each / (1 - each * fraction)
        curvature += z**2
        fraction = np.clip(fraction - 2 / (2 - np.log(3)) * z / curvature, -0.5, 0.5)
    return fraction * wealth(g, x)


def free_grad(g, x, first_bound=1.0, bound=1.0):
    s, q = norm(g.sum(0)), first_bound**2 + norm(g) ** 2
    size = first_bound**2 * (2 * q + bound * s) / (2 * (q + bound * s) ** 2 * q**0.5)
    return -g.sum(0) * size * np.exp(s**2 / (2 * q + 2 * bound * s))


def scinol(g, x):
    s = np.sqrt(1 + norm(g) ** 2)
    return np.clip(-g.sum(0) / s, -1, 1) * wealth(g, x) / (2 * s)


def proximal(once):
    def recursion(g, x):
        roots, k = np.sqrt(np.cumsum(g**2, axis=0)), 1 if once else len(g) + 1
        z = np.sum(g - np.diff(roots, axis=0, prepend=0) / 0.7 * x, axis=0)
        return -np.sign(z) * np.maximum(abs(z) - 0.1 * k, 0) / ((0.5 + roots[-1]) / 0.7 + 0.2 * k)

    return recursion


def ada_hedge(g, x):
    gap = x[0] @ g[0] - g[0].min()
    for grad, shares in zip(g[1:], x[1:], strict=True):
        rate = np.log(len(shares)) / gap
        gap += shares @ grad + np.log(shares @ np.exp(-rate * grad)) / rate
    return softmax(-np.log(x.shape[1]) / gap * g.sum(0)) if gap else x[0]


def newton(gamma, epsilon, project=lambda x: x):
    return lambda g, x: project(x[-1] - np.linalg.solve(epsilon * np.eye(g.shape[1]) + g.T @ g, g[-1]) / gamma)


def optimistic(rate, follows_the_leader):
    """The hint is the last gradient, and `rate` is a function of the sum of its squared errors."""

    def recursion(g, x):
        rates = rate(np.append(0, np.cumsum(norm(np.diff(g, axis=0, prepend=0), axis=1) ** 2)))
        if follows_the_leader:
            return ball(-rates[-1] * (g.sum(0) + g[-1]))
        anchor = played(lambda g, w: ball(w[-1] - rates[len(g) - 1] * g[-1]), g)[-1]
        return ball(anchor - rates[-1] * g[-1])

    return recursion


def distance_over_gradients(power):
    def recursion(g, x):
        r = np.maximum.accumulate(np.maximum(norm(x, axis=1), 0.01))
        return x[-1] - r[-1] ** power * g[-1] / norm(r[:, None] ** (power - 1) * g)

    return recursion


def discounted(g, x):
    g = 0.95 ** np.arange(len(g))[::-1, None] * g
    return ball(-g.sum(0) / norm(g))


def magnitude_direction(g, x):
    directions = played(lambda g, d: ball(d[-1] - 2**0.5 * g[-1] / norm(g)), g)
    return played(ons_betting, np.sum(g * directions[:-1], axis=1, keepdims=True))[-1] * directions[-1]


def constrained(inner, radii):
    """`inner` gets the gradients less their outward push. Round t, from 0, plays in a ball of radius `radii[t]`."""

    def recursion(g, x):
        fed, points = [], [0 * g[0]]
        for grad, at in zip(g, x, strict=True):
            normal = (points[-1] - at) / max(norm(points[-1] - at), 1e-9)
            fed.append(grad - min(grad @ normal, 0) * normal)
            points.append(inner(np.array(fed), np.array(points)))
        return ball(points[-1], radii[len(g)])

    return recursion


def clipped(radii):
    def recursion(g, x):
        inner = constrained(lambda g, x: free_grad(g, x, BOUNDS[0], BOUNDS[len(g)]), radii)
        return inner(np.array([ball(grad, bound) for grad, bound in zip(g, BOUNDS, strict=False)]), x)

    return recursion


def ader(g, x):
    experts = np.stack([played(lambda g, w, rate=rate: ball(w[-1] - rate * g[-1]), g) for rate in (4, 2, 1)], axis=1)
    losses = np.einsum("td,tkd->tk", g, experts[:-1])[1:]  # In the first round the experts all play the start.
    return (played(ada_hedge, losses, 1 / 3)[-1] if len(losses) else np.full(3, 1 / 3)) @ experts[-1]


def meta_grad(g, x):
    """In one dimension, where the projection of a Newton step is a clip."""
    rates, experts, losses = np.array([1 / 4, 1 / 8, 1 / 16]), np.zeros(3), np.zeros(3)
    curvatures = np.ones(3)
    for (grad,), (at,) in zip(g, x, strict=True):
        scaled = rates * grad * (experts - at)
        slopes, losses = rates * grad * (1 + 2 * scaled), losses + scaled + scaled**2
        curvatures = curvatures + slopes**2
        experts = box(experts - 2 * slopes / curvatures)
    return softmax(np.log(rates) - losses) @ experts[:, None]


BOUNDS = np.maximum.accumulate(np.append(0.3, norm(GRADS, axis=1)))
GROWING_RADII = np.sqrt(np.append(0, np.cumsum(norm(GRADS, axis=1) / BOUNDS[1:])))
PROXIMAL = L.FTRLProximal(step_size=0.7, smoothing=0.5, l1=0.1, l2=0.2)
fixed, adaptive = lambda errors: 0.3 + 0 * errors, lambda errors: 2 / np.sqrt(1 + errors)

ROWS = {
    "OGD": (L.OGD(0.05), lambda g, x: x[-1] - 0.05 * g[-1]),
    "OGD schedule": (L.OGD(lambda n: (n + 1) ** -0.5, BALL), lambda g, x: ball(x[-1] - g[-1] / len(g) ** 0.5)),
    "strongly convex": (L.StronglyConvexOGD(0.7, BALL), lambda g, x: ball(x[-1] - g[-1] / (0.7 * len(g)))),
    "strongly convex, weighted": (L.StronglyConvexOGD(0.7), lambda g, x: x[-1] - 2 * g[-1] / (0.7 * (len(g) + 1))),
    "AdaGradNorm": (L.AdaGradNorm(domain=BALL), lambda g, x: ball(x[-1] - 2**0.5 * g[-1] / norm(g))),
    "AdaGrad": (L.AdaGrad(domain=BOX), lambda g, x: box(x[-1] - 2**0.5 * g[-1] / norm(g, axis=0))),
    "FTRL schedule": (L.FTRL(lambda n: (n + 1) ** -0.5), lambda g, x: -g.sum(0) / (len(g) + 1) ** 0.5),
    "FTRL": (L.FTRL(), lambda g, x: -g.sum(0) / np.sqrt(1 + norm(g) ** 2)),
    "FTRLProximal once": (PROXIMAL.replace(penalize_once=True), proximal(once=True)),
    "FTRLProximal": (PROXIMAL, proximal(once=False)),
    "ScaleFreeFTRL": (L.ScaleFreeFTRL(), lambda g, x: -g.sum(0) / norm(g)),
    "ScaleFreeFTRL ball": (L.ScaleFreeFTRL(domain=BALL), lambda g, x: ball(-g.sum(0) / norm(g))),
    "DiscountedFTRL": (L.DiscountedFTRL(domain=BALL, discount=0.95), discounted),
    "EG, simplex": (L.ExponentiatedGradient(lambda n: 1 / (n + 1)), lambda g, x: softmax(-g.sum(0) / (len(g) + 1))),
    "AdaHedge, simplex": (L.AdaHedge(), ada_hedge),
    "OnlineNewtonStep": (L.OnlineNewtonStep(2.0), newton(0.5, 1)),
    "OnlineNewtonStep, scalar": (L.OnlineNewtonStep(domain=BALL), newton(0.25, 4, box)),
    "OptimisticOGD": (L.OptimisticOGD(0.3, BALL), optimistic(fixed, False)),
    "OptimisticFTRL": (L.OptimisticFTRL(0.3, BALL), optimistic(fixed, True)),
    "OptimisticOGD adaptive": (L.OptimisticOGD(domain=BALL, initial_error=1.0), optimistic(adaptive, False)),
    "OptimisticFTRL adaptive": (L.OptimisticFTRL(domain=BALL, initial_error=1.0), optimistic(adaptive, True)),
    "KT": (L.KT(), kt),
    "KT per coordinate": (L.KT(per_coordinate=True), per_coordinate(kt)),
    "COCOB": (L.COCOB(), per_coordinate(lambda g, x: -np.tanh(g.sum(0) / (2 + abs(g).sum())) * wealth(g, x))),
    "ONSBetting": (L.ONSBetting(), per_coordinate(ons_betting)),
    "FreeGrad": (L.FreeGrad(), free_grad),
    "FreeGrad per coordinate": (L.FreeGrad(per_coordinate=True), per_coordinate(free_grad)),
    "ScInOL2": (L.ScInOL2(), per_coordinate(scinol)),
    "DoG": (L.DoG(initial_distance=0.01), distance_over_gradients(1)),
    "DoWG": (L.DoWG(initial_distance=0.01), distance_over_gradients(2)),
    "MagnitudeDirection": (L.MagnitudeDirection(), magnitude_direction),
    "Sum": (L.Sum(L.KT(), L.FreeGrad()), lambda g, x: played(kt, g)[-1] + free_grad(g, x)),
    "Constrained": (L.Constrained(L.KT(), Ball(0.2)), constrained(kt, np.full(13, 0.2))),
    "Clipped ball": (L.Clipped(L.Constrained(L.FreeGrad(), Ball(0.05)), 0.3), clipped(np.full(13, 0.05))),
    "Clipped growing ball": (L.Clipped(L.FreeGrad(), 0.3, growing_ball=True), clipped(GROWING_RADII)),
    "Ader": (L.Ader(BALL, experts=3), ader),
    "MetaGrad, scalar": (L.MetaGrad(BOX, experts=3), meta_grad),
}


@pytest.mark.parametrize("name", ROWS)
def test_reference_iterates(name):
    (learner, recursion), grads = ROWS[name], GRADS[:, :1] if "scalar" in name else GRADS
    weights = np.arange(1.0, len(grads) + 1) ** ("weighted" in name)
    expected = played(recursion, grads, 0.5 if "simplex" in name else 0.0)

    def step(state, round_):
        state = learner.hint(learner.update(state, *round_), round_[0])
        return state, learner.iterate(state)

    found = jax.jit(lambda x0: jax.lax.scan(step, learner.init(x0), (grads, weights))[1])(jnp.asarray(expected[0]))
    np.testing.assert_allclose(found, expected[1:], rtol=1e-4, atol=1e-5 * np.abs(expected).max())

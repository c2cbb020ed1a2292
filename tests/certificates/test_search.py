"""A seeded search for a bound that is below the truth.

A seed draws what shapes the program: the learner, conversion, weights, domain, dtype and sampling. Each program then
runs many drawn problems, whose optimum is known by construction and whose true gap is computed in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax import weights as W
from o2bjax.certificates import Fault, FromRegret, HighProbability, LowerModel
from o2bjax.domains import Ball, Box, L1Ball, Simplex

WIDTH, ROWS, PROBLEMS = 3, 4, 60
DOMAINS = [
    lambda center, size: Ball(size, center),
    lambda center, size: Box(center - size, center + size),
    lambda center, size: L1Ball(size + abs(center)),
    lambda center, size: Simplex(),
]
LEARNERS = [
    lambda rate, domain: L.OGD(rate, domain),
    lambda rate, domain: L.AdaGradNorm(domain=domain),
    lambda rate, domain: L.FTRL(rate, domain),
    lambda rate, domain: L.FTRL(domain=domain),
    lambda rate, domain: L.ScaleFreeFTRL(rate, domain),
    lambda rate, domain: L.StronglyConvexOGD(1 / rate, domain),
    lambda rate, domain: L.OptimisticOGD(domain=domain),
    lambda rate, domain: L.OptimisticFTRL(rate, domain),
    lambda rate, domain: L.DoG(domain),
    lambda rate, domain: L.Constrained(L.AdaGrad(rate), domain),
    lambda rate, domain: L.Constrained(L.KT(), domain),
    lambda rate, domain: L.Constrained(L.COCOB(), domain),
    lambda rate, domain: L.Constrained(L.MagnitudeDirection(), domain),
    lambda rate, domain: L.Clipped(L.Constrained(L.FreeGrad(), domain)),
]
CONVERSIONS = [
    o2b.classic,
    o2b.anytime,
    o2b.schedule_free,
    lambda learner, weights: o2b.classic(learner, weights, average_only=True),
    lambda learner, weights: o2b.linear_decay(learner, 1500, weights),
    lambda learner, weights: o2b.accelerated(learner) if learner.takes_hints else o2b.anytime(learner, weights),
]
WEIGHTS = [
    W.Uniform(),
    W.Uniform(),
    W.Polynomial(1),
    W.Polynomial(-0.5),
    W.Polynomial(10),
    W.PolynomialDecay(2),
    W.Suffix(1500),
]


def seeds(quick, slow):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(slow)]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def loss(x, row, xp=jnp):
    """Its mean over the rows is least at `optimum`, where its linear part pushes straight out of the domain."""
    z, s = x - row["optimum"], x - row["start"]
    curved = row["kinked"] * abs(z) + row["one_sided"] * xp.maximum(z, 0) + row["quadratic"] * z * z / 2
    # This term is 0 everywhere, but automatic differentiation gives it a slope at the start.
    nothing = row["treacherous"] * (xp.maximum(s, 0) + xp.maximum(-s, 0) - abs(s))
    return (curved + row["linear"] * z + nothing).sum() + row["offset"]


def draw_problem(rng, make_domain, dtype):
    size, scale = 10 ** rng.uniform(-2, 3), 10.0 ** pick(rng, [-12, -3, 0, 0, 0, 3, 12])
    domain = make_domain(*np.array([size * pick(rng, [0, 0, 1, 30, 1e4]), size], dtype).tolist())
    middle = getattr(domain, "center", None) or (getattr(domain, "lower", 0) + getattr(domain, "upper", 0)) / 2
    size = float(np.sqrt(2)) if isinstance(domain, Simplex) else getattr(domain, "radius", size)
    with jax.enable_x64(True):
        domain = jax.tree.map(lambda number: float(dtype(number)), domain)
        target, start = middle + size * rng.normal(size=(2, WIDTH)) * pick(rng, [0.1, 1])
        optimum, start = (np.asarray(project(domain, point)) for point in (target, start))
    start = pick(rng, [start, start, optimum]).astype(dtype)
    on = lambda chance: scale * (rng.random() < chance)
    noise = on(0.5) * rng.normal(size=(ROWS // 2, WIDTH))
    rows = {name: on(0.5) * rng.random((ROWS, WIDTH)) for name in ("kinked", "one_sided", "quadratic")}
    rows |= {"linear": on(0.7) * (optimum - target) / size + np.concatenate([noise, -noise])}
    rows |= {"optimum": np.tile(optimum, (ROWS, 1)), "start": np.tile(start, (ROWS, 1))}
    rows |= {"treacherous": np.full((ROWS, WIDTH), on(0.2)), "offset": np.full(ROWS, on(0.3) * 100)}
    rows["quadratic"] /= size
    rate = size / scale * 10 ** rng.uniform(-6, 0)
    return domain, start, jax.tree.map(lambda leaf: leaf.astype(dtype), rows), optimum, rate, 20 * scale


project = jax.jit(lambda domain, point: domain.project(point))


def objective(x, rows):
    rows = [{name: leaf[i].astype(np.longdouble) for name, leaf in rows.items()} for i in range(ROWS)]
    return np.mean([loss(np.asarray(x, np.longdouble), row, np) for row in rows])


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_no_certificate_is_below_the_true_gap(seed):
    rng = np.random.default_rng(seed)
    make_learner, make_domain = LEARNERS[seed % len(LEARNERS)], DOMAINS[seed % len(DOMAINS)]
    convert, weights, dtype = pick(rng, CONVERSIONS), pick(rng, WEIGHTS), pick(rng, [np.float32] * 3 + [np.float64])
    sampling, batch_size = [("sequential", ROWS), ("shuffle", 3), ("iid", 1)][seed % 3]
    finite = 0
    for _ in range(PROBLEMS):
        domain, start, rows, optimum, rate, largest_gradient = draw_problem(rng, make_domain, dtype)
        certificates = {
            "sequential": [FromRegret(), LowerModel()],
            "shuffle": [LowerModel()],
            "iid": [HighProbability(largest_gradient, 1e-6, horizon=6000)],
        }[sampling]
        with jax.enable_x64(dtype is np.float64):
            result = o2b.minimize(
                loss,
                start,
                rows,
                convert(make_learner(rate, domain), weights),
                steps=pick(rng, [1, 2, 30, 1500, 6000]),
                key=jax.random.key(seed),
                sampling=sampling,
                batch_size=batch_size,
                regret=optimum.astype(dtype),
                certificate=certificates,
            )
        result = jax.device_get(result)
        truth = objective(result.x, rows) - objective(optimum, rows)
        for certificate in result.certificate:
            assert certificate.gap >= truth or not (result.ok or np.isfinite(certificate.gap))
            assert certificate.fault != Fault.NOT_CONVEX or rows["treacherous"].any()
            assert np.isfinite(certificate.gap) == (certificate.reason is None)
            finite += np.isfinite(certificate.gap)
        assert result.regret.bound is None or not result.regret.bound < result.regret.bounded
    assert finite > PROBLEMS / 8


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_no_certificate_is_below_the_true_gap_under_a_penalty(seed):
    """The penalty's slope at the optimum is taken off the loss's, so the optimum stays where it was."""
    rng = np.random.default_rng(seed)
    make_learner, make_domain, convert = LEARNERS[seed], DOMAINS[(seed + 1) % len(DOMAINS)], pick(rng, CONVERSIONS)
    sampling, batch_size = [("sequential", ROWS), ("shuffle", 3), ("iid", 1)][seed % 3]
    for _ in range(PROBLEMS):
        domain, start, rows, optimum, rate, largest = draw_problem(rng, make_domain, np.float32)
        l1 = largest / 20 * rng.random()
        l2 = l1 / max(np.abs(optimum).max(), 1) * pick(rng, [0, 1])
        rows["linear"] -= (l1 * np.sign(optimum) + l2 * optimum).astype(np.float32)
        certificates = {"sequential": [FromRegret(), LowerModel()], "shuffle": [LowerModel()]}
        options = {"sampling": sampling, "batch_size": batch_size, "variance_reduction": seed % 2 == 1}
        result = o2b.minimize(
            loss,
            start,
            rows,
            convert(make_learner(rate, domain), W.Uniform()),
            steps=pick(rng, [1, 30, 1500]),
            key=jax.random.key(seed),
            penalty=o2b.penalties.ElasticNet(l1, l2),
            regret=optimum.astype(np.float32),
            certificate=certificates.get(sampling, [HighProbability(2 * largest, 1e-6, horizon=1500)]),
            **options,
        )
        answer, lowest = (
            objective(x, rows) + l1 * np.abs(x).sum() + l2 * x @ x / 2 for x in (np.float64(result.x), optimum)
        )
        for certificate in result.certificate:
            assert float(certificate.gap) >= answer - lowest
            assert int(certificate.fault) != Fault.NOT_CONVEX or rows["treacherous"].any()
        assert result.regret.bound is None or not result.regret.bound < result.regret.bounded


@pytest.mark.parametrize("seed", seeds(1, 14))
def test_no_regret_bound_is_below_the_float64_regret(seed):
    rng = np.random.default_rng(seed)
    make_learner, make_domain = LEARNERS[seed % len(LEARNERS)], pick(rng, DOMAINS)
    for _ in range(PROBLEMS):
        domain, start, _, optimum, rate, scale = draw_problem(rng, make_domain, np.float32)
        learner, u = make_learner(rate, domain), (optimum * pick(rng, [1, 1, 3])).astype(np.float32)
        grads = (scale * (rng.normal(size=(2000, WIDTH)) * rng.random() + rng.normal(size=WIDTH))).astype(np.float32)
        game = jax.device_get(o2b.play(jnp.vdot, start, grads, learner, comparator=u, record=jnp.asarray))
        if game.bound is None:
            assert not learner.has_regret_bound
            continue
        is_plain = type(learner).bounded_regret is L.Learner.bounded_regret
        regret = np.cumsum(np.sum(grads * (game.values.astype(float) - u), axis=1)) if is_plain else game.bounded
        assert np.all((game.bound >= regret) | np.isinf(game.bound))

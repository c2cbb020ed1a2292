"""Certificates cover the true gap as often as they claim. Optima come from SciPy or in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import o2bjax as o2b
from o2bjax.certificates import FromRegret, HighProbability, LowerModel

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
X /= np.linalg.norm(X, axis=1, keepdims=True)
Y = np.sign(X[:, 0] + 0.5 * rng.normal(size=60))
BOX, LOGISTIC = o2b.domains.Box(-1.0, 1.0), o2b.losses.Logistic()
METHOD = o2b.schedule_free(o2b.learners.AdaGradNorm(domain=BOX), o2b.weights.Polynomial(1))


def true_gaps(points, ridge=0.0, bounds=((-1, 1),) * 4):
    value = lambda x: np.logaddexp(0, -Y * (x @ X.T)).mean(axis=-1) + ridge / 2 * (x**2).sum(axis=-1)
    return value(np.asarray(points, float)) - scipy.optimize.minimize(value, np.zeros(4), bounds=bounds, tol=1e-13).fun


def sweep(certificate, loss=LOGISTIC, method=METHOD, **options):
    options = {"steps": 2000, "seeds": 100, "record": jnp.asarray, "record_at": 8} | options
    return o2b.sweep(loss, np.full(4, 0.5, np.float32), (X, Y), method, certificate=certificate, **options)


@pytest.mark.slow
def test_independent_samples():
    runs = sweep([FromRegret(), LowerModel(), HighProbability(1.0, horizon=2000)])
    gaps, (regret, model, likely) = true_gaps(runs.history.values), runs.history.certificate
    assert [regret.holds, model.holds, likely.holds] == ["in expectation", "in expectation", "with probability"]
    weights = np.arange(1.0, 2001)
    theorem = 2**0.5 * 4 * np.linalg.norm(weights) / weights.sum()  # √2 D G √Σα² / Σα
    for estimate in (regret, model):
        assert np.all(runs.band(estimate.gap - gaps).high >= 0) and estimate.gap[:, -1].mean() <= theorem
    assert (likely.gap >= gaps).all(axis=1).mean() >= 0.95
    # The empirical Bernstein term, if every round had the largest swing, α G D.
    bets = 0.5 ** np.arange(1, 17)
    noise = np.min((np.log(16 / 0.05) + (-np.log1p(-bets) - bets) * np.sum((weights / 2000) ** 2)) / bets)
    assert likely.gap[:, -1].max() <= theorem + noise * 4 * 2000 / weights.sum()


@pytest.mark.slow
def test_high_probability_covers_where_the_regret_alone_does_not():
    # A noisy linear loss, with the player held at the worst point: the true gap is 0.2.
    held = o2b.classic(o2b.learners.OGD(1e-12, BOX))
    slopes = np.repeat([1.0, -1.0], [11, 9])
    options = {"steps": 3000, "seeds": 1000, "record_at": 40, "certificate": (FromRegret(), HighProbability(1.0, 0.1))}
    regret, likely = o2b.sweep(jnp.multiply, 1.0, slopes, held, **options).history.certificate
    assert 0.4 < (regret.gap[:, -1] >= 0.2).mean() < 0.6
    assert (likely.gap >= 0.2).all(axis=1).mean() >= 0.9
    broken = o2b.sweep(jnp.multiply, 1.0, 3 * slopes, held, **options).certificate[1]
    assert np.all(broken.gap == np.inf)


@pytest.mark.parametrize(
    ("sampling", "batch_size"),
    [("shuffle", 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("shuffle", 7), ("sequential", 6)])],
)
def test_the_lower_model_always_holds_for_passes_even_in_mid_epoch(sampling, batch_size):
    runs = sweep(LowerModel(), sampling=sampling, batch_size=batch_size, seeds=20)
    assert runs.certificate.holds == "always"
    assert np.all(runs.history.certificate.gap >= true_gaps(runs.history.values))
    assert np.isfinite(runs.history.certificate.gap).all()


@pytest.mark.slow
@pytest.mark.parametrize("mu", [0.0, 0.1])
def test_the_lower_model_is_that_of_a_float64_recursion(mu):
    x, points, tangents = np.full(4, 0.5), [], []
    for t in range(600):
        features, label, epoch = X[t % 60], Y[t % 60], t // 60 + 1
        grad = mu * x - label * features / (1 + np.exp(label * features @ x))
        value = np.logaddexp(0, -label * features @ x) + mu / 2 * x @ x
        points.append(x)
        tangents.append(epoch * np.array([1, value - grad @ x + mu / 2 * x @ x, *(grad - mu * x)]))
        x = np.clip(x - 0.1 * grad, -1, 1)
    (weight, height, *slope), answer = np.sum(tangents, axis=0), np.mean(points, axis=0)
    slope = np.array(slope) / weight
    lowest = np.clip(-slope / mu, -1, 1) if mu else -np.sign(slope)
    value = np.logaddexp(0, -Y * (X @ answer)).mean() + mu / 2 * answer @ answer
    expected = value - (height / weight + slope @ lowest + mu / 2 * lowest @ lowest)

    loss, method = lambda x, example: LOGISTIC(x, example) + mu / 2 * x @ x, o2b.classic(o2b.learners.OGD(0.1, BOX))
    options = {"steps": 600, "sampling": "sequential", "certificate": LowerModel(mu or None)}
    found = o2b.minimize(loss, np.full(4, 0.5), (X, Y), method, **options).certificate.gap
    assert expected <= found <= expected + 200 * np.finfo(np.float32).eps


@pytest.mark.slow
def test_strong_convexity_replaces_a_domain():
    loss = lambda x, example: LOGISTIC(x, example) + 0.05 * x @ x
    method = o2b.classic(o2b.learners.StronglyConvexOGD(0.1), o2b.weights.Polynomial(1))
    runs = sweep(LowerModel(0.1), loss, method, sampling="shuffle")
    assert np.all(runs.history.certificate.gap >= true_gaps(runs.history.values, 0.1, None))
    assert np.isfinite(runs.history.certificate.gap).all()


def test_exact_gradients_make_every_certificate_certain():
    runs = sweep({"regret": FromRegret(), "model": LowerModel()}, sampling="sequential", batch_size=60, seeds=1)
    for certificate in runs.history.certificate.values():
        assert certificate.holds == "always"
        assert np.all(certificate.gap >= true_gaps(runs.history.values))
        assert certificate.gap[0, -1] <= 2**0.5 * 4 * np.sqrt(4 / (3 * 2000))  # √2 D G √Σα² / Σα


@pytest.mark.parametrize(
    ("certificate", "options", "named"),
    [
        (FromRegret(), {"sampling": "shuffle"}, "independent samples"),
        (HighProbability(1.0, horizon=9), {"sampling": "sequential"}, "independent samples"),
        (HighProbability(1.0), {}, "horizon"),
        (FromRegret(), {"method": o2b.classic(o2b.learners.OGD(0.1))}, "unbounded"),
        (LowerModel(), {"method": o2b.classic(o2b.learners.OGD(0.1))}, "unbounded"),
    ],
)
def test_what_the_theory_does_not_cover_is_refused(certificate, options, named):
    with pytest.raises(ValueError, match=named):
        sweep(certificate, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"sampling": "iid"},
        {"batch_size": 2},
        {"certificate": LowerModel(0.5)},
        {"certificate": None},
        {"key": jax.random.key(1)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_resuming_cannot_change_what_a_certificate_relies_on(change):
    options = {"steps": 30, "key": jax.random.key(0), "sampling": "shuffle", "certificate": LowerModel(0.1)}
    problem = lambda x, row: (x - row) ** 2, 0.0, Y, METHOD
    first = o2b.minimize(*problem, **options)
    assert o2b.minimize(*problem, **options, resume=first).certificate.holds == "always"
    with pytest.raises(ValueError, match="certificate"):
        o2b.minimize(*problem, **options | change, resume=first)


def test_resuming_notices_another_exponent_or_large_captured_array():
    def run(power, table, resume=None):
        loss = lambda x, row: (x - row - table[0]) ** power
        return o2b.minimize(
            loss, 0.0, Y, METHOD, steps=9, key=jax.random.key(0), certificate=FromRegret(), resume=resume
        )

    first = run(2, jnp.zeros(20_000))
    assert run(2, jnp.zeros(20_000), first).step == 18
    for change in (4, jnp.zeros(20_000)), (2, jnp.ones(20_000)):
        with pytest.raises(ValueError, match="the same loss"):
            run(*change, first)

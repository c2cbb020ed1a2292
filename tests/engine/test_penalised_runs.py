import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import ElasticNet as PeerNet

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.certificates import FromRegret, HighProbability, LowerModel, Monitor
from o2bjax.domains import Ball, Box
from o2bjax.penalties import L1, L2, ElasticNet, GroupL1

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(100, 8)).astype(np.float32)
Y = (X @ [1, -2, 0.5, 0, 0, 0, 0, 0] + 0.5 * GENERATOR.normal(size=100)).astype(np.float32)
X0, KEY = np.zeros(8, np.float32), jax.random.key(0)


def loss(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def objective(w, l1, l2=0.0):
    w = np.float64(w)
    return np.mean((X @ w - Y) ** 2) / 2 + l1 * np.abs(w).sum() + l2 * w @ w / 2


def best(l1, l2=0.0):
    return PeerNet(l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=False, tol=1e-12).fit(np.float64(X), Y).coef_


def test_gradient_descent_takes_proximal_steps():
    x = np.ones(8)
    for row, target in zip(X[:50], Y[:50], strict=True):
        moved = x - 0.05 * (row @ x - target) * row
        x = np.sign(moved) * np.maximum(np.abs(moved) - 0.05 * 0.3, 0) / (1 + 0.05 * 100)
    method, options = o2b.classic(L.OGD(0.05)), {"steps": 50, "sampling": "sequential", "penalty": ElasticNet(0.3, 100)}
    np.testing.assert_allclose(o2b.minimize(loss, X0 + 1, (X, Y), method, **options).state.learner.x, x, atol=1e-6)


METHODS = {
    "OGD": o2b.classic(L.OGD(0.01)),
    "AdaGrad, Schedule-Free": o2b.schedule_free(L.AdaGrad(0.5)),
    "KT": o2b.classic(L.KT(gradient_bound=10.0)),
    "AdaGradNorm, anytime": o2b.anytime(L.AdaGradNorm(domain=Ball(3.0))),
    "Adam, linear decay": o2b.linear_decay(o2b.from_optax(optax.adam(0.003)), 50_000),
    "COCOB": o2b.classic(L.COCOB(gradient_bound=10.0)),
    "non-convex": o2b.non_convex(L.OGD(1e-4, Ball(0.003)), block=1000),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(METHODS)])
def test_any_method_finds_the_lasso_and_its_zeros(name):
    x = o2b.minimize(loss, X0 + 0.3, (X, Y), METHODS[name], steps=50_000, key=KEY, penalty=L1(0.2)).x
    assert (x == 0).tolist() == (best(0.2) == 0).tolist() == [False] * 3 + [True] * 5
    assert objective(x, 0.2) - objective(best(0.2), 0.2) < 0.005


@pytest.mark.slow
def test_groups_vanish_together_and_other_leaves_are_left_alone():
    def with_bias(model, example):
        return loss(model["w"].ravel(), (example[0], example[1] + 0.01 - model["b"]))

    start, penalty = {"w": np.zeros((4, 2), np.float32), "b": 0.0}, {"w": GroupL1(0.3, axis=1), "b": None}
    x = o2b.minimize(with_bias, start, (X, Y), METHODS["OGD"], steps=50_000, key=KEY, penalty=penalty).x
    exact = o2b.solve(with_bias, start, (X, Y), penalty=penalty, rtol=1e-6).x
    assert (x["w"] == 0).tolist() == (exact["w"] == 0).tolist() == [[False] * 2] * 2 + [[True] * 2] * 2
    assert x["b"] != 0 and abs(x["b"] - exact["b"]) < 0.02


@pytest.mark.parametrize("convert", [o2b.classic, pytest.param(o2b.anytime, marks=pytest.mark.slow)])
def test_regret_and_certificates_include_the_penalty(convert):
    method, u = convert(L.OGD(0.2, Box(-3.0, 3.0))), best(0.2, 0.1)
    run = o2b.minimize(
        loss,
        X0 + 2,
        (X, Y),
        method,
        steps=3000,
        batch_size=100,
        sampling="sequential",
        penalty=ElasticNet(0.2, 0.1),
        record=lambda x: x,
        record_at=8,
        regret=u,
        certificate=[FromRegret(), LowerModel()],
    )
    truth = np.array([objective(x, 0.2, 0.1) for x in run.history.values]) - objective(u, 0.2, 0.1)
    regret = run.history.regret
    assert np.all(regret.linearised / regret.total_weight >= truth) and np.all(regret.bounded <= regret.bound)
    for certificate in run.history.certificate:
        assert np.all(truth <= certificate.gap) and certificate.gap[-1] < 0.2


@pytest.mark.slow
def test_an_l2_penalty_lets_the_lower_model_do_without_a_domain():
    options = {"steps": 50_000, "key": KEY, "sampling": "shuffle", "certificate": LowerModel()}
    run = o2b.minimize(loss, X0, (X, Y), o2b.classic(L.OGD(0.002)), penalty=ElasticNet(0.2, 0.5), **options)
    assert objective(run.x, 0.2, 0.5) - objective(best(0.2, 0.5), 0.2, 0.5) <= run.certificate.gap < 0.02
    with pytest.raises(ValueError, match="add an L2 penalty"):
        o2b.minimize(loss, X0, (X, Y), o2b.classic(L.OGD(0.002)), penalty=L1(0.2), **options)


@pytest.mark.slow
@pytest.mark.parametrize("reduces", [False, True])
def test_the_certificate_with_high_probability_covers_a_penalty(reduces):
    def absolute(w, example):
        return jnp.abs(example[0] @ w - example[1])

    method, certificate = o2b.classic(L.AdaGradNorm(domain=Ball(3.0))), HighProbability(np.linalg.norm(X, axis=1).max())
    options = {"penalty": L1(0.2), "variance_reduction": reduces, "certificate": certificate}
    runs = o2b.sweep(absolute, X0, (X, Y), method, steps=100_000, seeds=8, **options)
    values = np.abs(X @ runs.x.T - Y[:, None]).mean(axis=0) + 0.2 * np.abs(np.asarray(runs.x)).sum(axis=1)
    lowest = o2b.solve(absolute, X0, (X, Y), Ball(3.0), L1(0.2), rtol=1e-5).value
    assert np.all(values - lowest <= runs.certificate.gap) and runs.certificate.gap.max() < 0.3


def test_drive_and_sweep_give_the_run_of_minimize_and_a_checkpoint_knows_its_options(tmp_path):
    arguments, options = (loss, X0, (X, Y), METHODS["OGD"]), {"penalty": L1(0.2), "variance_reduction": True}
    whole = o2b.minimize(*arguments, steps=1234, key=KEY, **options)
    o2b.drive(*arguments, steps=555, key=KEY, checkpoint=tmp_path / "run", **options)
    assert np.array_equal(o2b.drive(*arguments, steps=1234, key=KEY, checkpoint=tmp_path / "run", **options).x, whole.x)
    np.testing.assert_allclose(o2b.sweep(*arguments, steps=1234, seeds=2, **options).x[0], whole.x, atol=1e-6)
    for name, other in ("penalty", L1(0.3)), ("variance_reduction", False):
        with pytest.raises(o2b.CheckpointError, match=f"different {name}"):
            o2b.drive(*arguments, steps=1234, key=KEY, checkpoint=tmp_path / "run", **options | {name: other})
    with pytest.raises(ValueError, match="same kind of penalty"):
        o2b.minimize(*arguments, steps=1, resume=whole, penalty=L2(0.2), variance_reduction=True)
    with pytest.raises(ValueError, match="variance_reduction must be the same"):
        o2b.minimize(*arguments, steps=1, resume=whole, penalty=L1(0.2))


def test_a_stream_has_its_zeros_too():
    batches = ((X, Y) for _ in range(200))
    assert (o2b.drive(loss, X0, batches, METHODS["OGD"], penalty=L1(0.2)).x == 0).tolist() == (best(0.2) == 0).tolist()


def test_certificates_that_cannot_include_the_penalty_are_refused():
    class Own(Monitor):
        terms = report = None

    method, options = o2b.classic(L.OGD(0.1, Ball())), {"steps": 1, "key": KEY, "penalty": L1(0.1)}
    with pytest.raises(ValueError, match="Own does not say that it covers a penalty"):
        o2b.minimize(loss, X0, (X, Y), method, certificate=Own(), **options)
    with pytest.raises(ValueError, match="arrays in memory"):
        o2b.minimize(loss, X0, lambda key: (X[0], Y[0]), method, certificate=FromRegret(), **options)

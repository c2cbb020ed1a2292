"""Derivatives through a run, in forward and reverse mode, against central differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learners.catalogue import CATALOGUE

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax import penalties as P
from o2bjax import weights as W
from o2bjax.domains import Ball, Box, CappedSimplex, L1Ball, NuclearBall, Simplex
from o2bjax.optax_adapter import as_method
from o2bjax.testing._games import _jit

STEPS, KEY = 8, jax.random.key(0)
DESCENT = L.OGD(0.2)

LEARNERS = CATALOGUE | {
    "FullMatrixAdaGrad rank 3": L.FullMatrixAdaGrad(0.5, rank=3),
    "OnlineNewtonStep free": L.OnlineNewtonStep(1.0),
    "OnlineNewtonStep ball": L.OnlineNewtonStep(2.0, Ball(0.7)),
    "OnlineNewtonStep simplex": L.OnlineNewtonStep(2.0, Simplex()),
    "ScaleFreeFTRL per coordinate": L.ScaleFreeFTRL(per_coordinate=True),
    "Prodigy unlimited": L.Prodigy(initial_step_size=0.05, growth=np.inf, max_step_size=np.inf, weight_decay=0.1),
    "MirrorDescent p = 2": L.MirrorDescent(0.3, L.PNorm(2)),
    "Constrained ball": L.Constrained(L.KT(), Ball(0.7)),
    "half-open box": L.AdaGrad(0.3, Box(-0.1, np.inf)),
    "L1Ball": L.OGD(0.2, L1Ball(1.0)),
    "CappedSimplex": L.OGD(0.2, CappedSimplex(0.22)),
    "NuclearBall": L.OGD(0.5, NuclearBall(0.9)),
    "from_optax": o2b.from_optax(optax.adam, learning_rate=0.1, b2=0.9),
}
METHODS = {name: o2b.classic(learner) for name, learner in LEARNERS.items()} | {
    "anytime": o2b.anytime(DESCENT, W.Polynomial(0.5)),
    "schedule_free": o2b.schedule_free(L.StronglyConvexOGD(2.0), jnp.sqrt, average_only=True),
    "linear_decay": o2b.linear_decay(DESCENT, STEPS, W.Polynomial(0.5)),
    "accelerated": o2b.accelerated(L.OptimisticOGD(0.05)),
    "last_iterate": o2b.last_iterate(DESCENT),
    "non_convex block": o2b.non_convex(L.OGD(0.1, Ball(0.1)), block=3),
    "non_convex discount": o2b.non_convex(L.OGD(0.1), discount=0.9, penalty=0.1),
    "schedule_free_adamw": as_method(o2b.schedule_free_adamw(0.1, warmup_steps=2.5, b2=0.9, weight_decay=0.1)),
    "schedule_free_muon": as_method(o2b.schedule_free_muon(0.1, warmup_steps=2.5, matrices={"bias": 0, "weights": 1})),
    "muon's own rate": as_method(o2b.schedule_free_muon(warmup_steps=2.5, matrices={"bias": 0, "weights": 1})),
    "schedule_free_prodigy": as_method(o2b.schedule_free_prodigy(initial_step_size=0.01, weight_decay=0.1)),
}
QUICK = {"FullMatrixAdaGrad rank 3", "schedule_free_adamw"}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def loss(x, row):
    residual = sum(jnp.sum(x[name] * row[name]) for name in x) - row["label"]
    return jnp.sqrt(1 + residual**2)


def problems():
    """A start and rows, and the same with zeros: a start of 0, an unused entry, and a first and a later empty row."""
    rng = np.random.default_rng(0)
    x0 = {"bias": rng.uniform(0.05, 0.3, (1, 2)), "weights": rng.uniform(0.05, 0.3, (3, 2))}
    rows = {name: rng.normal(size=(STEPS, *leaf.shape)) / 2 for name, leaf in x0.items()}
    sparse = {name: leaf.copy() for name, leaf in rows.items()}
    for leaf in sparse.values():
        leaf[[0, 4]] = leaf[:, 0, 1] = 0
    labels = {"label": 2 * rng.normal(size=STEPS)}
    return {
        "dense": (x0, rows | labels),
        "zero gradients": (x0, sparse | labels),
        "zero start": (jax.tree.map(np.zeros_like, x0), sparse | labels),
    }


def score(x):
    flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(x)])
    return jnp.sum(jnp.cos(jnp.arange(flat.size, dtype=float)) * flat + flat**2)


def assert_derivatives_match_differences(function, cases):
    """Each argument is scaled entry by entry, which keeps its zeros. All but the first are also shifted off them."""
    rng, first, step = np.random.default_rng(1), next(iter(cases.values())), 1e-6
    rates = jax.tree.map(lambda leaf: rng.uniform(0.5, 1, np.shape(leaf)), first)
    axes = np.eye(2 * len(first) - 1)

    def moved(amounts, arguments):
        def argument(growth, shift, tree, rates):
            def entry(leaf, rate):
                is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
                return leaf + rate * (growth * jnp.where(jnp.isfinite(leaf), leaf, 0) + shift) if is_float else leaf

            return jax.tree.map(entry, tree, rates)

        return function(*map(argument, amounts, [0, *amounts[len(first) :]], arguments, rates))

    forward = _jit(lambda at, along, arguments: jax.jvp(lambda at: moved(at, arguments), (at,), (along,)))
    reverse, zero = _jit(jax.grad(moved)), 0 * axes[0]
    for name, arguments in cases.items():
        value = lambda at, arguments=arguments: forward(at, at, arguments)[0]
        slopes = np.array([[(value(h * a) - value(zero)) / h for a in axes] for h in (step, -step, 8 * step)])
        found = np.array([[forward(zero, axis, arguments)[1] for axis in axes], reverse(zero, arguments)])
        # Off a zero there may be a kink or a jump, as in AdaGrad's first step g/|g|, and then there is no derivative.
        differences, exists = slopes[:2].mean(axis=0), np.ptp(slopes, axis=0) <= 1e-3 * np.abs(slopes[0])
        exists[: len(first)] = True
        assert np.any(differences[exists]) and np.isfinite(found).all(), name
        tolerance = 1e-6 * np.abs(differences[exists]).max() + 1e-9
        np.testing.assert_allclose(found[:, exists], [differences[exists]] * 2, 1e-4, tolerance, err_msg=name)


def run(method, x0, rows):
    def step(state, row):
        value, grad = jax.value_and_grad(loss)(method.query(state), row)
        return method.advance(state, grad, value if method.takes_value else None), None

    return method.average(jax.lax.scan(step, method.init(x0), rows)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in METHODS])
def test_derivatives_in_the_settings_the_start_and_the_data(name):
    cases = {case: (METHODS[name], *problem) for case, problem in problems().items()}
    if name == "MirrorDescent":
        del cases["zero start"]  # It has no derivative in such a start, which the next test covers.
    assert_derivatives_match_differences(lambda *arguments: score(run(*arguments)), cases)


@pytest.mark.slow
def test_a_p_norm_from_zero_has_derivatives_in_all_but_the_start():
    method, (x0, rows) = METHODS["MirrorDescent"], problems()["zero start"]
    assert np.isnan(_jit(jax.grad(lambda x0: score(run(method, x0, rows))))(x0)["weights"]).all()
    assert_derivatives_match_differences(lambda method: score(run(method, x0, rows)), {"settings": (method,)})


def through_minimize(method, x0, rows, **options):
    return o2b.minimize(loss, x0, rows, method, steps=2 * STEPS, key=KEY, **options)


def through_optax(tx, x0, rows):
    def step(carry, row):
        updates, state = tx.update(jax.grad(loss)(carry[0], row), carry[1], carry[0], value=loss(carry[0], row))
        return (optax.apply_updates(carry[0], updates), state), None

    params, state = jax.lax.scan(step, (x0, tx.init(x0)), rows)[0]
    return o2b.averaged_params(state, params)


def with_a_certificate(rate, x0, rows):
    method = o2b.classic(L.AdaGradNorm(rate, Ball(0.7)))
    result = through_minimize(method, x0, rows, regret=True, certificate=o2b.certificates.FromRegret())
    return result.x, result.regret.linearised, result.regret.bound, result.certificate.gap


def as_a_game(rate, x0, rows):
    game = lambda x, y, row: loss({"bias": x, "weights": x0["weights"]}, row) + jnp.sum(x[0] * y) - jnp.sum(y**2)
    learners = L.OptimisticOGD(rate, Ball()), L.AdaGrad(rate, Box())
    return o2b.minimax(game, x0["bias"], np.full(2, 0.3), rows, *learners, steps=STEPS, key=KEY).x


def with_an_idle_matrix(rate, x0, rows):
    tx = o2b.schedule_free_muon(rate, matrices={"bias": True, "weights": True}, lean=True)
    return through_optax(tx, x0, rows | {"bias": 0 * rows["bias"]})


CALLS = {
    "FullMatrixAdaGrad": lambda rate, *problem: through_minimize(o2b.classic(L.FullMatrixAdaGrad(rate)), *problem).x,
    "schedule_free_adamw": lambda rate, *problem: through_minimize(o2b.schedule_free_adamw(rate), *problem).x,
    "a finished optimiser": lambda rate, *problem: run(o2b.classic(o2b.from_optax(optax.adam(rate))), *problem),
    "weights in a closure": lambda rate, *problem: run(o2b.linear_decay(DESCENT, STEPS, lambda t: t**rate), *problem),
    "penalties": lambda rate, *problem: (
        through_minimize(
            o2b.classic(L.AdaGrad(rate)),
            *problem,
            penalty={"bias": P.GroupL1(rate / 4), "weights": P.ElasticNet(rate / 4, rate)},
            variance_reduction=True,
        ).x
    ),
    "a certificate": with_a_certificate,
    "play": lambda rate, x0, rows: o2b.play(loss, x0, rows, L.KT(initial_wealth=rate), comparator=x0).regret,
    "minimax": as_a_game,
    "an Optax loop": with_an_idle_matrix,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_derivatives_through_whole_calls(name):
    cases = {case: (0.2, *problem) for case, problem in problems().items()}
    assert_derivatives_match_differences(lambda *arguments: score(CALLS[name](*arguments)), cases)


@pytest.mark.parametrize("matrix", [np.eye(3, 2), np.zeros((2, 3)), np.ones((3, 3))], ids=["equal", "zero", "rank 1"])
def test_the_nuclear_projection_has_a_derivative_where_singular_values_repeat(matrix):
    def project(matrix):
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        threshold = max(0, *((np.cumsum(values) - 1) / np.arange(1, len(values) + 1)))
        return left * np.maximum(values - threshold, 0) @ right

    move = np.random.default_rng(0).normal(size=matrix.shape)
    found = jax.jit(lambda: jax.jvp(NuclearBall(1.0).project, (matrix,), (move,))[1])()
    np.testing.assert_allclose(found, (project(matrix + 1e-6 * move) - project(matrix - 1e-6 * move)) / 2e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["FullMatrixAdaGrad", "NuclearBall"])
def test_a_second_derivative_through_a_decomposition_is_refused(name):
    learner, x = LEARNERS[name], jnp.ones((2, 2))
    moved = lambda size: learner.iterate(learner.update(learner.init(x), size * x)).sum()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(moved)), 1.0)

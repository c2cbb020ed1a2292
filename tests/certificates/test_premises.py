"""Inputs outside a theorem's premises, or at the edge of float32. Each bound must be true, infinite or refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.certificates import Certificate, Fault, FromRegret, HighProbability, LowerModel, Monitor
from o2bjax.domains import Ball, Box, L1Ball, Simplex

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 5)).astype(np.float32)
DATA = X, np.sign(X[:, 0] + rng.normal(size=200)).astype(np.float32)
IN_BALL = o2b.classic(L.AdaGradNorm(domain=Ball(2.0)))
KEY = jax.random.key(0)


def distance(x, target):
    return jnp.abs(x - target).sum()


def exact(loss, x0, target, method, steps, **options):
    """A run with exact gradients, whose one row makes `target` a number and not part of the program."""
    return o2b.minimize(loss, x0, np.float32([target]), method, steps=steps, sampling="sequential", **options)


def test_a_gradient_that_is_wrong_at_a_kink_voids_the_certificate():
    def logistic(w, example):
        z = -example[1] * (example[0] @ w)
        return jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z)))

    options = {"steps": 4000, "key": KEY, "sampling": "shuffle", "certificate": LowerModel()}
    stuck = o2b.minimize(logistic, np.zeros(5), DATA, IN_BALL, **options).certificate
    assert stuck.gap == np.inf and "gradient is wrong" in stuck.reason and "kinks" in repr(stuck)
    assert o2b.minimize(logistic, np.full(5, 0.01), DATA, IN_BALL, **options).certificate.gap < np.inf


@pytest.mark.parametrize(
    ("loss", "certificate"),
    [
        (lambda x, _: -jnp.cos(3 * x) + 0.1 * x, FromRegret()),
        (lambda x, _: (x - 1) ** 2 / 2, LowerModel(strong_convexity=2.0)),
        (lambda x, _: (x - 1) * jax.lax.stop_gradient(x - 1), LowerModel()),
    ],
    ids=["not convex", "less curved than stated", "half the gradient"],
)
def test_drive_reports_a_refuted_premise_and_never_stops_on_it(loss, certificate):
    with pytest.warns(RuntimeWarning, match="claims nothing: the loss lies below one of its own tangents"):
        result = o2b.drive(loss, 1.5, None, IN_BALL, steps=300, certificate=certificate, tolerance=0.5)
    assert (result.step, result.certificate.gap, result.certificate.fault) == (300, np.inf, Fault.NOT_CONVEX)


def test_a_negative_gap_from_a_users_certificate_is_no_bound():
    class Boastful(Monitor):
        def terms(self, run, round_):
            return round_.value

        def report(self, run, totals):
            return Certificate(-totals, "always")

    certificate = exact(distance, 1.0, 0.3, IN_BALL, 3, certificate=Boastful()).certificate
    assert (certificate.gap, certificate.fault) == (np.inf, Fault.NOT_CONVEX)


def test_an_answer_that_beats_the_certificates_own_domain_is_no_fault():
    method = o2b.classic(L.OGD(0.01))
    certificate = exact(distance, 3.0, 3.0, method, 100, certificate=FromRegret(Ball(1.0))).certificate
    assert 0 <= certificate.gap < np.inf and certificate.reason is None


@pytest.mark.parametrize("monitor", [{"regret": True}, {"certificate": LowerModel()}, {}], ids=str)
def test_with_a_monitor_every_product_has_the_highest_precision(monitor):
    loss = jax.jit(lambda w, example: (example[0] @ w - example[1]) ** 2)
    run = jax.jit(lambda: o2b.minimize(loss, np.zeros(5), DATA, IN_BALL, steps=9, key=KEY, batch_size=4, **monitor))
    products = re.findall(r"dot_general.*", run.trace().lower(lowering_platforms=("tpu",)).as_text())
    assert {"HIGHEST" in product for product in products} == {bool(monitor)}


@pytest.mark.parametrize(
    ("x0", "loss"),
    [
        (jnp.ones(5, jnp.bfloat16), lambda w, row: jnp.abs(w.astype(jnp.float32) - row).sum()),
        (np.ones(5), lambda w, row: jnp.abs(w.astype(jnp.float16).astype(jnp.float32) - row).sum()),
        (np.ones(5), lambda w, row: jnp.dot(w, row, precision="bfloat16") ** 2),
    ],
    ids=["parameters", "a cast", "a product"],
)
def test_arithmetic_below_float32_is_refused(x0, loss):
    with pytest.raises(ValueError, match="needs float32 arithmetic"):
        o2b.minimize(loss, x0, X, IN_BALL, steps=9, key=KEY, certificate=FromRegret())


def test_data_below_float32_is_accepted():
    loss, rows = lambda w, row: distance(w, row.astype(jnp.float32)), X.astype(np.float16)
    found = jax.eval_shape(lambda: o2b.minimize(loss, X[0], rows, IN_BALL, steps=9, key=KEY, certificate=FromRegret()))
    assert found.certificate.holds == "in expectation"


def test_rounding_is_allowed_for_when_the_sums_cancel_or_overflow():
    def run(start, domain, power, steps):
        method = o2b.classic(L.AdaGradNorm(domain=domain), o2b.weights.Polynomial(power), average_only=True)
        result = exact(distance, start, 0.3, method, steps, certificate=FromRegret())
        assert result.certificate.gap >= abs(float(result.x) - float(np.float32(0.3)))
        return result.certificate

    assert all(np.isfinite(run(1e5, Box(-1.0, 1e5), 0, steps).gap) for steps in (10, 1000, 100_000))
    faults = [run(1.0, Box(), 10, steps).fault for steps in (100, *range(3950, 3970))]
    assert faults == [Fault.NONE] + [Fault.OVERFLOW] * 20


def test_the_bound_pays_for_steps_that_rounding_swallowed():
    regret = exact(distance, 1000.0, 1001.0, o2b.classic(L.OGD(2e-5)), 100_000, regret=1001.0).regret
    assert 100_000 == regret.linearised <= regret.bound < 101_000


def test_a_false_formula_gives_an_infinite_bound():
    class Boastful(L.OGD):
        def regret_bound(self, state, totals, x0, comparator):
            return 0.01 * super().regret_bound(state, totals, x0, comparator)

    assert exact(distance, 0.0, 1.0, o2b.classic(Boastful(0.1)), 100, regret=1.0).regret.bound == np.inf


@pytest.mark.parametrize("learner", [L.AdaGrad(domain=Box()), L.FTRLProximal()], ids=lambda each: type(each).__name__)
def test_a_root_of_squares_keeps_growing_in_float32(learner):
    """The state is that after 10⁸ gradients of size 1, each of which adds less than half a unit in the last place."""
    state = learner.init(jnp.zeros(()))._replace(root=jnp.float32(1e4))
    state = jax.lax.fori_loop(0, 200_000, lambda _, state: learner.update(state, jnp.ones(())), state)
    assert state.root - 1e4 == pytest.approx(np.sqrt(1e8 + 2e5) - 1e4, rel=0.03)


@pytest.mark.slow
def test_adagrad_stays_within_its_formula_for_thirty_million_steps():
    regret = exact(distance, 0.0, 0.3, o2b.classic(L.AdaGrad(domain=Box())), 30_000_000, regret=0.3).regret
    assert regret.linearised <= 2**1.5 * np.sqrt(3e7) == pytest.approx(float(regret.bound), rel=0.01)


def test_a_schedule_that_rises_slowly_has_no_bound():
    method = o2b.classic(L.FTRL(optax.linear_schedule(1e-6, 2e-6, 2_000_000)))
    assert exact(distance, 0.0, 1.0, method, 1000, regret=1.0).regret.bound == np.inf


def test_a_schedule_that_turns_negative_fails_the_run():
    method = o2b.classic(L.OGD(lambda count: 0.01 * (50 - count), Box()))
    assert exact(distance, 0.0, 1.0, method, 51).ok
    with pytest.raises(FloatingPointError, match=r"step 52: .* turns negative"):
        o2b.drive(distance, 0.0, np.float32([1.0]), method, steps=100, sampling="sequential")


def test_a_comparator_outside_the_domain_has_no_bound():
    bounds = [exact(distance, np.zeros(1), 3.0, IN_BALL, 100, regret=[u]).regret.bound for u in (2.0, 2.01)]
    assert np.isfinite(bounds).tolist() == [True, False]


@pytest.mark.parametrize("comparator", [X[0][:, None], X[0][:1], {"w": X[0]}], ids=["column", "short", "dict"])
def test_a_comparator_of_another_shape_is_refused(comparator):
    with pytest.raises(ValueError, match=r"regret must be shaped like the point, \(5,\)"):
        o2b.minimize(distance, X[1], X, IN_BALL, steps=9, key=KEY, regret=comparator)
    with pytest.raises(ValueError, match="comparator must be shaped like the point"):
        o2b.play(distance, X[1], X, IN_BALL.learner, comparator=comparator)


@pytest.mark.parametrize("certificate", [FromRegret, LowerModel])
@pytest.mark.parametrize("domain", [2.0, Ball])
def test_a_domain_that_is_not_one_is_refused(certificate, domain):
    with pytest.raises(TypeError, match="domain must be a set from"):
        certificate(domain=domain)


def test_a_penalty_that_the_certificate_cannot_see_is_refused():
    grid = [o2b.classic(L.Constrained(L.FTRLProximal(l1=l1), Box())) for l1 in (0.0, 0.5)]
    with pytest.raises(ValueError, match="penalty of its own"):
        o2b.sweep(distance, X[0], X, grid, steps=9, seeds=1, certificate=LowerModel())


@pytest.mark.parametrize(
    ("inner", "outer", "encloses"),
    [
        (Simplex(), Box(0.0, 0.3), False),
        (Box(0.0, 1.0), Simplex(), True),
        (Box(np.float32([0, 0, 0.1, 0]), 1.0), Simplex(), False),
        (Ball(2.0), Box(), True),
        (Ball(1.9), Box(), False),
        (Ball(2.0, np.float32([0.5, -0.5, 0.5, -0.5])), Ball(1.1), False),
        (L1Ball(1.9), Ball(1.0), False),
        (Box(-1.0, np.inf), Box(0.0, np.inf), True),
        (Box(), Box(0.0, np.inf), False),
    ],
)
def test_one_domain_encloses_another(inner, outer, encloses):
    assert inner.encloses(outer, np.zeros(4)) == encloses


def test_an_inner_domain_that_does_not_enclose_the_outer_is_refused():
    learner, x0 = L.Constrained(L.AdaGradNorm(domain=Simplex()), Box(0.0, 0.3)), np.zeros(4)
    for call in (
        lambda: learner.init(x0),
        lambda: o2b.play(distance, x0, X[:, :4], learner),
        lambda: jax.jit(
            lambda x0: o2b.minimize(distance, x0, X[:, :4], o2b.classic(L.Clipped(learner)), steps=1, key=KEY)
        )(x0),
        lambda: jax.jit(o2b.as_optax(o2b.classic(learner)).init)(x0),
    ):
        with pytest.raises(ValueError, match="does not enclose"):
            call()


def test_a_run_that_is_resumed_on_other_data_claims_nothing():
    first = exact(distance, 1.0, 0.3, IN_BALL, 50, certificate=LowerModel())
    faults = [
        exact(distance, None, c, IN_BALL, 50, certificate=LowerModel(), resume=first).certificate.fault
        for c in (0.3, 0.4)
    ]
    assert faults == [Fault.NONE, Fault.OBJECTIVE_CHANGED]


def test_every_infinite_gap_has_a_reason():
    def reason(rows, steps):
        options = {"steps": steps, "key": KEY, "certificate": HighProbability(1.0)}
        return o2b.minimize(jnp.multiply, 0.0, np.float32(rows), IN_BALL, **options).certificate.reason

    assert reason([1, -1], 50) is None
    assert "no round" in reason([1, -1], 0)
    assert "above gradient_bound" in reason([1, -2], 50)
    assert "NaN" in reason([1, np.nan], 50)


class Fickle(Monitor):
    """Its gap is negative after three steps, which refutes the loss, and looks sound at every other step."""

    def terms(self, run, round_):
        return round_.value

    def report(self, run, totals):
        return Certificate(jnp.where(run.step == 3, -1.0, 1 / run.step), "always")


def test_a_refutation_outlasts_its_reading():
    certificates = [Fickle(), FromRegret()]
    first = exact(distance, 1.0, 0.3, IN_BALL, 4, certificate=certificates, record_at=[2, 3, 4])
    assert first.history.certificate[0].gap.tolist() == [0.5, np.inf, np.inf]
    fickle, sound = exact(distance, 1.0, 0.3, IN_BALL, 4, certificate=certificates, resume=first).certificate
    assert (fickle.gap, fickle.fault, sound.fault) == (np.inf, Fault.NOT_CONVEX, Fault.NONE)


def test_a_refutation_outlasts_a_checkpoint(tmp_path):
    options = {"certificate": Fickle(), "tolerance": 0.1, "checkpoint": tmp_path / "run"}
    for steps in 6, 40:
        with pytest.warns(RuntimeWarning, match="claims nothing"):
            result = o2b.drive(lambda x, _: x**2, 1.0, None, IN_BALL, steps=steps, **options)
        assert (result.step, result.certificate.gap) == (steps, np.inf)


OFFSET_MATRIX = np.float32(1000 + np.array([[1, -1], [-1, 1]]))
# Each is convex with the minimum 0 on the box, and comes with its value in float64.
CANCELLING = {
    "an offset": (lambda x, _: (jnp.abs(x).sum() + 1e4) - 1e4, lambda x: np.abs(x).sum()),
    "a matrix": (lambda x, _: x @ OFFSET_MATRIX @ x, lambda x: x @ OFFSET_MATRIX @ x),
    "a square": (lambda x, _: jnp.sum((x - 300) ** 2 - 300**2 + 600 * x), lambda x: x @ x),
    "a product": (
        lambda x, _: x @ OFFSET_MATRIX @ np.float32([0.25, -0.25]) + 1,
        lambda x: (x[0] - x[1]) / 2 + 1,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CANCELLING)
def test_large_terms_that_cancel_leave_a_finite_and_true_gap(name):
    (loss, truth), method = CANCELLING[name], o2b.classic(L.AdaGradNorm(domain=Box()))
    for x0 in np.array([0.5, -0.5]), np.zeros(2), *np.random.default_rng(0).uniform(-1, 1, (5, 2)):
        for steps in 1, 30, 3000:
            result = o2b.minimize(loss, x0, None, method, steps=steps, certificate=[FromRegret(), LowerModel()])
            assert all(truth(np.float64(result.x)) <= each.gap < np.inf for each in result.certificate)


@pytest.mark.slow
def test_a_real_bend_is_found_beside_large_terms():
    loss = lambda x, _: (1e4 - x @ x) - 1e4
    assert o2b.minimize(loss, np.ones(2), None, IN_BALL, steps=9, certificate=LowerModel()).certificate.gap == np.inf


@pytest.mark.slow
def test_measuring_a_loss_passes_through_whatever_a_gradient_does():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, slope: (2 * x * slope,))

    def loss(x, row):
        # The loop has no derivative in the row, and needs none.
        target = jax.lax.while_loop(lambda at: at.sum() < 3, lambda at: at + 1, row) / 10
        looped = jax.lax.scan(lambda total, entry: (total + square(entry), None), 0.0, x - target)[0]
        branched = jax.lax.cond(row[0] > 0, jax.nn.logsumexp, jnp.max, x)
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return looped + branched + jax.checkpoint(jax.nn.softplus)(x @ noise) + jnp.sort(x)[-1]

    options = {"steps": 200, "sampling": "sequential", "certificate": LowerModel()}
    assert o2b.minimize(loss, X[0], X, IN_BALL, **options).certificate.reason is None

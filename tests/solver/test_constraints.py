"""Constraints, `Convex` penalties and unbounded domains, against CVXPY's minima and duals."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from solver.problems import ZEROS, X, Y, absolute, assert_proved, least_absolute, slow, squared

import o2bjax as o2b
from o2bjax.constraints import AtMost, Equal, MeanAtMost
from o2bjax.domains import Domain, PositiveSemidefinite, Product, Simplex
from o2bjax.penalties import L1, L2, Convex
from o2bjax.tracing import as_terms, has_constant_derivative, has_curvature


def times(matrix, w):
    return matrix @ w


def minimum(objective, constraints=()):
    import cvxpy as cp

    return cp.Problem(cp.Minimize(objective), list(constraints)).solve(solver="CLARABEL")


@slow
@pytest.mark.parametrize("loss", [squared, absolute], ids=["smooth", "kinked"])
def test_random_problems_have_the_minima_and_duals_of_cvxpy_or_are_infeasible_as_there(loss):
    import cvxpy as cp

    outcomes = set()
    for seed in range(24):
        rng, w = np.random.default_rng(seed), cp.Variable(6)
        scales = 10 ** (rng.uniform(-2, 2, 6) * (seed % 2))
        rows, limits, equations = X * scales, rng.normal(size=(20, 6)) * scales, rng.normal(size=(2, 6)) * scales
        bounds, values, radius = rng.uniform(0.3, 2, 20), rng.normal(size=2), rng.uniform(0.5, 2)
        theirs = [limits @ w <= bounds, equations @ w == values, cp.mean(cp.abs(rows @ w)) <= radius]
        residuals = rows @ w - Y
        least = minimum(cp.mean(cp.square(residuals) / 2 if loss is squared else cp.abs(residuals)), theirs)
        ours = [
            AtMost(Partial(times, limits), bounds),
            Equal(Partial(times, equations), values),
            MeanAtMost(lambda w, example: jnp.abs(example[0] @ w), radius),
        ]
        with warnings.catch_warnings(action="ignore"):
            found = o2b.solve(loss, 10 * rng.normal(size=6) / scales, (rows, Y), constraints=ours, rtol=1e-6)
        outcomes.add(least < np.inf)
        if least == np.inf:
            assert "feasible" in found.reason and found.gap == np.inf and found.epochs <= 20, seed
            continue
        assert_proved(found, least, 1e-6, slack=1e-6 * least)
        excesses = [
            *(limits @ found.x - bounds),
            *abs(equations @ found.x - values),
            abs(rows @ found.x).mean() - radius,
        ]
        assert found.violation == pytest.approx(max(excesses), abs=1e-12) and found.violation <= 2e-6
        for multiplier, constraint in zip(found.multipliers, theirs, strict=True):
            np.testing.assert_allclose(multiplier, constraint.dual_value, rtol=0.02, atol=0.01, err_msg=str(seed))
    assert outcomes == {True, False}


@slow
def test_thousands_of_curved_rows_and_a_sum_of_kinks_beside_a_domain_and_a_penalty():
    import cvxpy as cp

    rows, w = np.random.default_rng(0).normal(size=(2000, 6)), cp.Variable(6, nonneg=True)
    theirs = [cp.square(rows @ w) <= 3.0, cp.norm1(w - 1 / 6) <= 0.5, cp.sum(w) == 1]
    least = minimum(cp.mean(cp.abs(X @ w - Y)) + 0.05 * cp.sum_squares(w), theirs)
    ours = [AtMost(lambda w: (rows @ w) ** 2, 3.0), AtMost(lambda w: jnp.abs(w - 1 / 6).sum(), 0.5)]
    solution = o2b.solve(absolute, np.eye(6)[0], (X, Y), Simplex(), L2(0.1), constraints=ours)
    assert_proved(solution, least, slack=1e-6)
    assert solution.multipliers[0].shape == (2000,) and isinstance(solution.multipliers[1], float)


@slow
def test_a_small_bound_on_rows_of_its_own_is_really_met():
    import cvxpy as cp

    returns, w = 1e-3 * X + 1e-4 * np.arange(6), cp.Variable(6)
    gains = returns.mean(axis=0)
    least = 1e-4 * minimum(-1e4 * gains @ w, [cp.mean(cp.square(1e3 * returns @ w)) <= 2, cp.sum(w) == 1])
    constraints = [MeanAtMost(lambda w, day: (day @ w) ** 2, 2e-6, data=returns), Equal(jnp.sum, 1)]
    assert_proved(
        o2b.solve(lambda w, _: -gains @ w, ZEROS, None, constraints=constraints), least, slack=1e-4 * abs(least)
    )


@slow
def test_the_way_to_feasibility_may_leave_the_domain_of_the_loss():
    costs = np.geomspace(0.1, 10, 6)
    solution = o2b.solve(lambda w, _: -jnp.log(w).sum(), ZEROS + 1, None, constraints=[AtMost(lambda w: costs @ w, 1)])
    assert_proved(solution, np.log(6 * costs).sum(), slack=1e-5)
    assert solution.multipliers[0] == pytest.approx(6, rel=0.05)


@slow
def test_a_budget_alone_under_vmap_and_grad():
    def least_squares(budget):
        return o2b.solve(squared, ZEROS, (X, Y), constraints=[Equal(jnp.sum, budget)], rtol=1e-6)

    system = np.block([[X.T @ X / len(X), np.ones((6, 1))], [np.ones(6), 0]])
    exact = [np.linalg.solve(system, np.append(X.T @ Y / len(X), budget)) for budget in (1, 2)]
    with jax.enable_x64():
        mapped = jax.vmap(lambda budget: jax.jvp(least_squares, (budget,), (1.0,)))
        found, change = jax.jit(mapped)(np.array([1.0, 2.0]))
        assert "callback" not in jax.export.export(jax.jit(least_squares), platforms=["cuda"])(1.0).mlir_module()
    assert np.all(found.converged) and np.all(np.asarray(found.violation) <= 2e-6)
    np.testing.assert_allclose(np.column_stack([found.x, found.multipliers[0]]), exact, atol=1e-3)
    np.testing.assert_allclose(change.value, -np.array(exact)[:, -1], rtol=1e-3)
    np.testing.assert_allclose(change.x[0], (exact[1] - exact[0])[:-1], atol=1e-4)


@slow
def test_certify_judges_a_feasible_point_and_warns_of_any_other(tmp_path):
    import cvxpy as cp

    w = cp.Variable(6)
    least = minimum(cp.mean(cp.square(X @ w - Y)) / 2, [cp.mean(cp.square(X @ w)) <= 1])
    np.save(tmp_path / "X.npy", X)
    data, limit = (np.load(tmp_path / "X.npy", mmap_mode="r"), Y), [MeanAtMost(lambda w, e: (e[0] @ w) ** 2, 1)]
    proof = o2b.certify(squared, ZEROS, data, constraints=limit)
    assert proof.floor - 1e-7 <= proof.value - least <= proof.gap <= 1.5 * proof.floor and proof.violation == 0
    free = np.linalg.lstsq(X, Y)[0]
    with pytest.warns(RuntimeWarning, match="violat"):
        proof = o2b.certify(squared, free, data, constraints=limit)
    assert proof.floor <= proof.value - least + 1e-7 < 0
    assert proof.violation == pytest.approx(np.mean((X @ free) ** 2) - 1)


@slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraints": [Equal(jnp.sum, 0), AtMost(lambda w: 9 - w @ w, 0)]}, r"constraints\[1\].*not convex"),
        ({"constraints": [Equal(lambda w: jnp.abs(w).sum(), 1)]}, r"constraints\[0\].*not affine"),
        ({"penalty": Convex(lambda w: jnp.log1p(w**2).sum())}, "penalty.*not convex"),
    ],
    ids=["AtMost", "Equal", "Convex"],
)
def test_a_function_that_is_not_convex_is_named(options, words):
    with pytest.warns(RuntimeWarning, match=words):
        assert o2b.solve(squared, ZEROS + 0.1, (X, Y), **options).gap == np.inf


@slow
def test_total_variation_on_one_leaf_beside_a_lasso_on_another():
    import cvxpy as cp

    rng, steps, w = np.random.default_rng(0), cp.Variable(60), cp.Variable(6)
    days = np.arange(300) // 5
    y = Y + 3 * (days > 20) - 2 * (days > 45) + rng.normal(size=300)
    least = minimum(cp.mean(cp.square(X @ w + steps[days] - y)) + 0.1 * cp.tv(steps) + 0.3 * cp.norm1(w))
    solution = o2b.solve(
        lambda x, row: (row[0] @ x["w"] + x["steps"][row[1]] - row[2]) ** 2,
        {"w": ZEROS, "steps": np.zeros(60)},
        (X, days, y),
        penalty={"w": L1(0.3), "steps": Convex(lambda steps: 0.1 * jnp.abs(jnp.diff(steps)).sum())},
    )
    assert_proved(solution, least, slack=1e-7)
    assert solution.epochs <= 30


@slow
def test_the_nearest_correlation_matrix():
    import cvxpy as cp

    target, matrix = np.sign(np.corrcoef(np.random.default_rng(1).normal(size=(6, 4)))), cp.Variable((6, 6), PSD=True)
    least = minimum(cp.sum_squares(matrix - target), [cp.diag(matrix) == 1])
    solution = o2b.solve(
        lambda x, _: jnp.sum((x["matrix"] - target) ** 2) + x["free"] ** 2,
        {"matrix": np.zeros((6, 6)), "free": 1.0},
        None,
        Product({"matrix": PositiveSemidefinite(), "free": None}),
        constraints=[Equal(lambda x: jnp.diag(x["matrix"]), 1)],
    )
    assert_proved(solution, least, slack=1e-5)
    assert least > 0.1 and np.linalg.eigvalsh(solution.x["matrix"]).min() > -1e-12


class Slab(Domain):
    """The points whose sum is between 1 and `most`."""

    most: float
    bounded = False

    def project(self, x):
        return x + (jnp.clip(x.sum(), 1, self.most) - x.sum()) / x.size

    def diameter(self, like):
        return jnp.inf

    def extreme_point(self, direction):
        return jnp.inf * direction


@slow
def test_an_unbounded_domain_of_ones_own_is_proved_even_with_no_interior():
    for most in 1.0, 5.0:
        assert_proved(o2b.solve(absolute, ZEROS, (X, Y), Slab(most)), least_absolute(X, Y, total=1))


def test_the_projection_on_the_cone_meets_moreaus_conditions_and_has_a_derivative_at_the_identity():
    matrices, cone = np.random.default_rng(0).normal(size=(20, 4, 4)).astype(np.float32), PositiveSemidefinite()
    nearest = np.asarray(cone.project(matrices))
    rest = (matrices + matrices.mT) / 2 - nearest
    assert np.linalg.eigvalsh(nearest).min() > -1e-5 and np.linalg.eigvalsh(rest).max() < 1e-5
    np.testing.assert_allclose((nearest * rest).sum(axis=(1, 2)), 0, atol=1e-4)
    assert cone.support(-jnp.eye(2)) == 0 and cone.support(jnp.eye(2)) == np.inf
    for point in np.eye(4, dtype=np.float32), matrices[0]:
        expected = (cone.project(point + 1e-2 * matrices[1]) - cone.project(point - 1e-2 * matrices[1])) / 2e-2
        np.testing.assert_allclose(jax.jvp(cone.project, (point,), (matrices[1],))[1], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("function", "is_affine", "is_curved", "terms"),
    [
        (lambda w: jnp.diff(w).mean() + 1, True, False, 1),
        (lambda w: w @ w, False, True, 1),
        (lambda w: jnp.arange(5.0) @ jnp.abs(jnp.diff(w)) / 3 + jnp.maximum(w, 0).sum() - w[0], False, False, 12),
        (lambda w: jnp.sum(jnp.maximum(w, 0) + jnp.log1p(jnp.exp(-jnp.abs(w)))), False, True, 1),
        (lambda w: jnp.abs(w).max(), False, False, 1),
    ],
)
def test_the_structure_of_a_function_is_read_from_its_code(function, is_affine, is_curved, terms):
    w = jnp.asarray(X[0], np.float32)
    assert (has_constant_derivative(function, w), has_curvature(function, w)) == (is_affine, is_curved)
    found = as_terms(function, w)(w)
    assert len(found) == terms and float(found.sum()) == pytest.approx(float(function(w)), rel=1e-5)


def solved(**options):
    return o2b.solve(squared, ZEROS, (X, Y), **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: AtMost(X, 1), TypeError, "must be a function"),
        (lambda: AtMost(jnp.sum, np.nan), ValueError, "bound"),
        (lambda: Equal(jnp.sum, np.inf), ValueError, "finite"),
        (lambda: solved(constraints=[Simplex()]), TypeError, "domain="),
        (lambda: solved(constraints=[AtMost(lambda w: w, np.ones((6, 1)))]), ValueError, r"shape \(6,\).*\(6, 1\)"),
        (lambda: solved(constraints=[AtMost(lambda w: w <= 1, 0)]), TypeError, "comparison"),
        (lambda: solved(constraints=[MeanAtMost(squared, 1, data=iter([]))]), TypeError, "every row"),
        (lambda: solved(penalty=Convex(jnp.abs)), TypeError, "one number"),
        (lambda: solved(domain=PositiveSemidefinite()), ValueError, "square"),
        (
            lambda: o2b.minimize(
                squared,
                ZEROS,
                (X, Y),
                o2b.classic(o2b.learners.OGD(1)),
                steps=1,
                key=jax.random.key(0),
                penalty=Convex(jnp.sum),
            ),
            TypeError,
            "add it to the loss",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@slow
def test_a_constraint_with_small_values_must_hold_in_its_own_units():
    returns = np.random.default_rng(0).normal(size=(500, 5)) * 1e-3 + 1e-4 * np.arange(5)
    covariance = np.cov(returns.T)
    least = 1 / np.linalg.inv(covariance).sum()

    def portfolio(limit, **options):
        risk = AtMost(lambda w: w @ covariance @ w, limit)
        return o2b.solve(lambda w, r: -r @ w, np.full(5, 0.2), returns, Simplex(), constraints=[risk], **options)

    with pytest.warns(RuntimeWarning, match="infeasible"):
        assert not portfolio(0.9 * least).converged
    for epochs in 2, 3, 4, 1000:
        with warnings.catch_warnings(action="ignore"):
            found = portfolio(1.5 * least, max_epochs=epochs)
        assert not found.converged or found.x @ covariance @ found.x <= 1.5 * least * (1 + 1e-4)
    assert found.converged


@slow
def test_an_equation_holds_to_the_rounding_of_a_float32_answer_and_scales_do_not_fake_infeasibility():
    options = {"constraints": [Equal(jnp.sum, 0.0), AtMost(lambda w: w[0], 1e6)]}
    assert o2b.solve(squared, jnp.zeros(6), (X, 1000 * Y), **options).converged
    options = {"constraints": [Equal(jnp.sum, 1.0), AtMost(lambda w: w[0], 0.5)]}
    with warnings.catch_warnings(action="ignore"):
        found = o2b.solve(squared, np.zeros(2), (X[:, :2] * [1, 1e9], Y), **options)
    assert "infeasible" not in (found.reason or "")


@slow
def test_a_cost_with_a_bid_and_an_ask_is_convex_and_a_count_is_not():
    import cvxpy as cp

    w, cost = cp.Variable(6), Convex(lambda w: (0.3 * jnp.maximum(w, 0) + 0.1 * jnp.minimum(w, 0)).sum())
    least = minimum(cp.mean(cp.square(X @ w - Y)) / 2 + cp.sum(cp.maximum(0.3 * w, 0.1 * w)))
    assert_proved(o2b.solve(squared, ZEROS, (X, Y), penalty=cost), least, slack=1e-7)
    with pytest.warns(RuntimeWarning, match=r"constraints\[0\].*not convex"):
        o2b.solve(squared, ZEROS + 1, (X, Y), constraints=[AtMost(lambda w: jnp.where(w != 0, 1.0, 0.0).sum(), 2)])

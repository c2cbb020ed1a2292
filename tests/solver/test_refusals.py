"""Problems that have no proof, and arguments that make no sense, get a message."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental import sparse
from solver.problems import (
    ZEROS,
    X,
    Y,
    absolute,
    assert_proved,
    least_absolute,
    least_squares,
    logistic,
    smooth_minimum,
    squared,
)

import o2bjax as o2b

slow = pytest.mark.slow  # These are not `exhaustive`, since a refusal can depend on how the optimiser rounds.


def with_minimax_concave_penalty(w, _):
    rows, size = X[:, :1] + 0.3 * X[:, 1:3], jnp.minimum(jnp.abs(w), 1.5)
    return jnp.mean((rows @ w - 2 * rows[:, 1]) ** 2) / 2 + jnp.sum(size - size**2 / 3)


NOT_CONVEX = {
    "another well": (lambda w, _: (w * w - 1) ** 2 + 0.3 * w, 1.0, None),
    "levels off": (lambda w, example: jnp.log1p(squared(w, example)), ZEROS, (X, Y)),
    "wrong gradient": (lambda w, example: squared(w, example) + jax.lax.stop_gradient(w.sum()), ZEROS, (X, Y)),
    "a flat start": (lambda w, row: 1 - jnp.maximum(1 - ((w - row) / 4.685) ** 2, 0) ** 3, 0.0, 100 + Y),
    "a concave part with no rows": (with_minimax_concave_penalty, np.zeros(2), None),
}
NO_MINIMUM = {
    "linear": lambda w, example: example[0] @ w,
    "along a kink": lambda w, example: jnp.abs(w[0] - w[1] - example[1]) - 0.01 * w[0],
    "faint": lambda w, example: (w[0] - example[1]) ** 2 + 1e-9 * w[1],
    "faint and mixed": lambda w, example: (w[0] + w[1] - example[1]) ** 2 + 1e-7 * w[1],
}


@pytest.mark.parametrize("name", NOT_CONVEX)
@slow
def test_a_loss_that_is_not_convex_gets_no_bound(name):
    with pytest.warns(RuntimeWarning, match="not convex"):
        proof = o2b.certify(*NOT_CONVEX[name])
    with pytest.warns(RuntimeWarning, match="not convex"):
        solution = o2b.solve(*NOT_CONVEX[name])
    assert proof.gap == solution.gap == solution.history.gaps.min() == np.inf and not solution.converged


@pytest.mark.parametrize("name", NO_MINIMUM)
@slow
def test_a_problem_with_no_minimum(name):
    with pytest.warns(RuntimeWarning, match="no minimum"):
        solution = o2b.solve(NO_MINIMUM[name], ZEROS, (X, Y))
    assert solution.gap == np.inf and solution.epochs < 200


def test_running_out_of_epochs_warns_with_a_true_gap():
    with pytest.warns(RuntimeWarning, match=r"stopped at a gap of \d.*ran out of epochs"):
        solution = o2b.solve(absolute, ZEROS, (X, Y), rtol=1e-9, max_epochs=4)
    assert not solution.converged and solution.epochs <= 4
    assert solution.value - least_absolute(X, Y) <= solution.gap < 1


@slow
def test_a_minimum_of_zero_needs_atol_unless_it_is_met_exactly():
    exact = X, X @ np.arange(6.0)
    with pytest.warns(RuntimeWarning, match="pass atol"):
        assert o2b.solve(squared, ZEROS, exact).value < 1e-15
    assert o2b.solve(squared, ZEROS, exact, atol=1e-9).converged
    separated = o2b.solve(lambda w, example: jnp.maximum(1 - jnp.sign(example[1]) * (example[0] @ w), 0), ZEROS, exact)
    assert separated.converged and separated.value == separated.gap == 0


@slow
def test_certify_does_not_suggest_an_argument_that_it_lacks():
    reason = o2b.certify(squared, np.arange(6.0), (X, X @ np.arange(6.0))).reason
    assert "rounding" in reason and "atol" not in reason


@slow
def test_a_float32_start_is_named_when_its_rounding_may_be_in_the_way():
    with pytest.warns(RuntimeWarning, match="a float64 x0 may do better"):
        solution = o2b.solve(absolute, np.float32(ZEROS), (X, Y), rtol=1e-10)
    assert solution.value - least_absolute(X, Y) <= solution.gap


@pytest.mark.filterwarnings("ignore:solve stopped")
@pytest.mark.parametrize(("rows", "targets"), [(1e-200, 1), (1e200, 1), (1, 1e-200), (1, 1e200), (1e200, 1e200)])
@slow
def test_extreme_scales_get_a_true_gap(rows, targets):
    solution = o2b.solve(absolute, ZEROS, (np.tile(rows * X, (20, 1)), np.tile(targets * Y, 20)))
    assert solution.value - solution.gap <= targets * least_absolute(X, Y) * (1 + 1e-9)


@pytest.mark.parametrize("copies", [1, 20], ids=["all sampled", "partly sampled"])
@slow
def test_gradients_whose_squares_overflow_get_a_warning_and_no_crash(copies):
    def poisson(w, example):
        return jnp.exp(example[0] @ w) - jnp.abs(example[1]) * (example[0] @ w)

    start, data = np.full(6, 400 / X.sum(axis=1).max()), (np.tile(X, (copies, 1)), np.tile(Y, copies))
    with pytest.warns(RuntimeWarning, match="solve stopped"):
        assert o2b.solve(poisson, start, data, max_epochs=10).gap == np.inf


@slow
def test_a_domain_of_one_point():
    solution = o2b.solve(absolute, ZEROS, (X, Y), o2b.domains.Box(1.0, 1.0))
    assert solution.converged and solution.x.tolist() == [1.0] * 6


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": (X, np.where(np.arange(300) == 7, np.nan, Y))}, FloatingPointError, r"data\[1\] holds NaN"),
        ({"x0": ZEROS + np.nan}, FloatingPointError, "start holds NaN"),
        pytest.param(
            {"loss": lambda w, example: jnp.log(w[0] - 1)}, FloatingPointError, "at the start", marks=pytest.mark.slow
        ),
        ({"loss": lambda w, example: w}, TypeError, "one number"),
        ({"loss": lambda w, example: w.astype(jnp.bfloat16).sum()}, ValueError, "float32 arithmetic or better"),
        ({"data": lambda key: key}, TypeError, "needs every row"),
        ({"data": iter([(X, Y)])}, TypeError, "needs every row"),
        ({"data": (X, Y[1:])}, ValueError, "same number of rows"),
        ({"data": (X, np.ma.masked_less(Y, 0))}, ValueError, "masked"),
        ({"data": (sparse.BCOO.fromdense(X), Y)}, TypeError, r"Make it dense with \.todense"),
        ({"data": pd.DataFrame({"a": Y}), "loss": lambda w, row: w[0] - row["a"]}, TypeError, "columns by name"),
        ({"sample_weight": Y}, ValueError, "sample_weight must be finite and at least 0"),
        ({"sample_weight": np.ones(3)}, ValueError, "one number for each of the 300 rows"),
        ({"data": (X.astype(object), Y)}, TypeError, r"data\[0\] must hold numbers"),
        ({"rtol": -1}, ValueError, "rtol must be"),
        ({"rtol": 0}, ValueError, "both be 0"),
        ({"max_epochs": 0}, ValueError, "max_epochs must be"),
        ({"domain": "simplex"}, TypeError, "domain must be"),
        ({"data": X, "domain": Y}, TypeError, r"data=\(X, y\)"),
        ({"domain": {"w": o2b.domains.Ball()}}, TypeError, "use Product"),
        ({"loss": lambda w, features, label: w.sum()}, TypeError, r"called as loss\(x, example\)"),
        ({"penalty": 0.1}, TypeError, "penalty must come from"),
        ({"method": o2b.learners.KT()}, TypeError, "inside a conversion"),
        pytest.param(
            {"loss": squared, "method": o2b.classic(o2b.learners.OGD(1e6))},
            FloatingPointError,
            "method met a NaN",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        o2b.solve(**{"loss": absolute, "x0": ZEROS, "data": (X, Y)} | changes)


def hard_tables():
    """Tables whose slopes hide near the rounding, each with a loss and a value that some point is known to have."""
    generator = np.random.default_rng(0)
    for name, times, degree in (
        ("timestamps", 1.7e9 + generator.uniform(0, 6e5, 300), 2),
        ("years", 2000.0 + np.arange(300) % 25, 4),
    ):
        scaled = (times - times.mean()) / times.std()
        targets = scaled**degree + 0.1 * generator.normal(size=300)
        yield pytest.param(
            squared,
            np.vander(times, degree + 1),
            targets,
            least_squares(np.vander(scaled, degree + 1), targets),
            id=name,
        )
    wild, labels = X.copy(), np.append(1.0, Y[1:])
    wild[0, 0] = 1e13
    others = smooth_minimum(lambda w: np.logaddexp(0, -np.sign(Y[1:]) * (X[1:] @ w)).mean(), ZEROS)
    yield pytest.param(logistic, wild, labels, others, id="a wild cell")


@pytest.mark.filterwarnings("ignore:solve stopped")
@pytest.mark.parametrize(("loss", "rows", "targets", "reachable"), list(hard_tables()))
@slow
def test_a_slope_near_the_rounding_is_not_taken_for_zero(loss, rows, targets, reachable):
    solution = o2b.solve(loss, np.zeros(rows.shape[1]), (rows, targets))
    assert solution.value - solution.gap <= reachable + 1e-6


@slow
def test_a_gradient_that_is_wrong_just_before_overflow_refutes_nothing():
    def textbook(w, example):
        return jnp.log(1 + jnp.exp(-jnp.sign(example[1]) * (example[0] @ w)))

    for seed in range(10):
        assert o2b.solve(textbook, ZEROS, (np.random.default_rng(seed).normal(size=X.shape) + X, Y)).converged is True


@slow
def test_a_loss_that_is_nan_on_the_faces_of_its_domain():
    costs = np.array([[1.0, 20, 50]])
    solution = o2b.solve(lambda w, cost: w @ (jnp.log(w) + cost), np.ones(3) / 3, costs, o2b.domains.Simplex())
    assert solution.converged and 0 <= solution.value + np.log(np.exp(-costs).sum()) <= solution.gap


def test_a_solution_in_place_of_its_point_is_named():
    with pytest.raises(TypeError, match=r"not a Solution; pass its \.x"):
        o2b.certify(absolute, o2b.solve(absolute, ZEROS, (X, Y)), (X, Y))


@pytest.mark.filterwarnings("ignore:solve stopped")
@slow
def test_a_real_slope_beside_a_steep_kink_is_not_taken_for_rounding():
    solution = o2b.solve(lambda x, _: jnp.abs(x[0] / 1e6 - 1) + 1e9 * jnp.abs(x[0] - x[1]), np.zeros(2), None)
    assert solution.value - solution.gap <= 0


@pytest.mark.filterwarnings("ignore:solve stopped")
@pytest.mark.parametrize("loss", [squared, o2b.losses.Squared()], ids=["general", "linear"])
@pytest.mark.parametrize("constant", [1.0, 2.0])
@slow
def test_a_time_and_its_square_get_the_minimum_or_advice(loss, constant):
    seconds = np.arange(600.0)
    targets = ((seconds - 300) / 150) ** 2 + 0.1 * np.random.default_rng(0).normal(size=600)
    solution = o2b.solve(loss, np.zeros(3), (np.vander(1.7e9 + seconds, 3) * [[1, 1, constant]], targets))
    assert solution.value - solution.gap <= 1.1 * least_squares(np.vander(seconds, 3), targets)
    assert solution.converged or "entre" in solution.reason


@slow
def test_indicators_that_are_exactly_collinear_stay_proved():
    rows = np.column_stack([X[:, :2], np.eye(3)[np.arange(300) % 3], np.ones(300)])
    for loss in squared, o2b.losses.Squared():
        assert_proved(o2b.solve(loss, ZEROS, (rows, Y)), least_squares(rows, Y))


@slow
def test_a_huge_loss():
    solution = o2b.solve(lambda x, row: 1e200 * (x - row) ** 2, 0.0, Y)
    assert_proved(solution, 1e200 * Y.var(), slack=1e190)


@slow
def test_too_many_free_dimensions_get_the_best_point_and_the_remedy():
    rows = np.random.default_rng(0).normal(size=(1500, 1100))
    with pytest.warns(RuntimeWarning, match="past 1,024 dimensions.*L2 penalty"):
        solution = o2b.solve(squared, np.zeros(1100), (rows, np.tile(Y, 5)), max_epochs=60)
    assert solution.gap == np.inf and solution.value < 1.01 * least_squares(rows, np.tile(Y, 5))

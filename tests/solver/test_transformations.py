"""`solve` and `certify` under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from solver.problems import ZEROS, X, Y, absolute, least_absolute, least_squares, slow, squared

import o2bjax as o2b
from o2bjax.domains import Box, Simplex
from o2bjax.penalties import L1, L2

WINDOWS = X.reshape(3, 100, 6), Y.reshape(3, 100)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def test_float64_must_be_on():
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(lambda x0: o2b.solve(absolute, x0, (X, Y)).x)(ZEROS)


def test_a_progress_bar_needs_the_host():
    with pytest.raises(TypeError, match="progress=True needs the host"):
        jax.jit(lambda x0: o2b.solve(absolute, x0, (X, Y), progress=True).x)(ZEROS)


@pytest.mark.parametrize("order", ["in turn", pytest.param("side by side", marks=pytest.mark.slow)])
def test_mapped_solves_are_each_proved_and_one_bad_window_sinks_no_other(order, monkeypatch):
    if order == "side by side":
        monkeypatch.setattr(jax.custom_batching, "sequential_vmap", lambda function: function)
    labels = np.where(np.arange(300) == 250, np.nan, Y).reshape(3, 100)
    found = jax.jit(jax.vmap(lambda *rows: o2b.solve(absolute, ZEROS, rows, Simplex())))(WINDOWS[0], labels)
    excess = (
        np.array(found.value[:2]) - [least_absolute(*rows, lower=0, total=1) for rows in zip(*WINDOWS, strict=True)][:2]
    )
    assert np.all((excess >= -1e-9) & (excess <= found.gap[:2])) and found.converged.tolist() == [True, True, False]
    assert found.reason[0] is None and "NaN" in found.reason[2] and found.gap[2] == np.inf


@slow
def test_mapped_proofs_hold_the_truth():
    points = np.random.default_rng(0).normal(size=(3, 6))
    proofs = jax.vmap(lambda x: o2b.certify(absolute, x, (X, Y)))(points)
    truths = np.abs(X @ points.T - Y[:, None]).mean(axis=0) - least_absolute(X, Y)
    assert np.all((proofs.floor <= truths) & (truths <= proofs.gap) & (proofs.gap <= 1.5 * truths))


def test_the_derivatives_of_a_ridge_regression_in_its_strength_and_weights():
    def closed_form(strength, weights):
        shares = weights / weights.sum()
        x = jnp.linalg.solve(X.T * shares[None] @ X + strength * jnp.eye(6), X.T @ (shares * Y))
        return jnp.append(x, shares @ (X @ x - Y) ** 2 / 2 + strength * x @ x / 2)

    def solved(strength, weights):
        solution = o2b.solve(squared, ZEROS, (X, Y), penalty=L2(strength), rtol=1e-10, sample_weight=weights)
        return jnp.append(solution.x, solution.value)

    ours, theirs = (jax.jit(jax.jacrev(each, (0, 1)))(0.3, 1 + np.abs(Y)) for each in (solved, closed_form))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@slow
def test_at_kinks_the_minimum_has_its_derivative_and_the_minimiser_has_nan():
    def solved(strength, upper):
        solution = o2b.solve(absolute, ZEROS, (X, Y), Box(-5.0, upper), L1(strength), rtol=1e-9)
        return solution.value, solution.x

    of_value, of_x = jax.jacfwd(solved, (0, 1))(0.1, 0.4)
    minima = [least_absolute(X, Y, 0.1 + a, -5, 0.4 + b) for a, b in 1e-5 * np.array([[1, 0], [0, 1], [0, 0]])]
    np.testing.assert_allclose(of_value, (np.array(minima[:2]) - minima[2]) / 1e-5, rtol=1e-2)
    assert np.isnan(of_x[0]).all()


@slow
def test_the_derivative_of_a_lasso_on_a_box_in_a_number_that_the_loss_captures():
    def minimiser(shift):
        def loss(w, example):
            return squared(w, (example[0], example[1] + shift * example[0][4]))

        return o2b.solve(loss, ZEROS, (X, Y), Box(-1.0, 5.0), L1(0.2), rtol=1e-11).x

    compiled = jax.jit(lambda shift: jax.jvp(minimiser, (shift,), (1.0,)))
    np.testing.assert_allclose(compiled(0.0)[1], (compiled(0.01)[0] - compiled(-0.01)[0]) / 0.02, atol=2e-3)


def test_it_lowers_for_cuda_with_no_callback():
    rows = jax.ShapeDtypeStruct((4, 100_000, 6), float), jax.ShapeDtypeStruct((4, 100_000), float)
    solves = jax.jit(jax.vmap(lambda *rows: o2b.solve(squared, ZEROS, rows, Simplex(), L1(0.1))))
    text = solves.trace(*rows).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text and "lapack" not in text and "while" in text


@slow
def test_a_librarys_loss_under_jit_takes_sparse_rows():
    from scipy.sparse import csr_array

    rows = X * (np.abs(X) > 1)
    solution = jax.jit(lambda a: o2b.solve(o2b.losses.Squared(), ZEROS, (csr_array(rows), Y), penalty=L2(a)))(0.1)
    assert 0 <= solution.value - least_squares(rows, Y, 0.1) <= solution.gap <= 1e-3 * solution.value


@slow
@pytest.mark.parametrize("is_smooth", [False, True])
def test_derivatives_in_a_factor_of_a_constraint_agree_with_differences(is_smooth):
    def solved(factor):
        limit = o2b.constraints.AtMost(lambda w: factor * (w @ w if is_smooth else jnp.abs(w).sum()), 2.0)
        found = o2b.solve(squared, ZEROS, (X, Y), constraints=[limit], rtol=1e-10)
        return jnp.stack([found.value, found.multipliers[0]])

    both = jax.jit(lambda factor: jax.jvp(solved, (factor,), (1.0,)))
    found, differences = np.asarray(both(1.0)[1]), np.asarray(both(1.01)[0] - both(0.99)[0]) / 0.02
    np.testing.assert_allclose(found[0], differences[0], rtol=1e-3)
    assert found[1] == pytest.approx(differences[1], rel=0.02) or (np.isnan(found[1]) and not is_smooth)


@slow
def test_merged_cuts_give_no_wrong_derivative():
    import cvxpy as cp

    rng = np.random.default_rng(0)
    rows, y, shift, w = rng.normal(size=(100, 1100)), 30 * rng.normal(size=100), rng.normal(size=100), cp.Variable(1100)
    errors = cp.Variable(100)
    fit = rows @ w - y == errors
    cp.Problem(cp.Minimize(cp.mean(cp.abs(errors)) + 0.01 * cp.sum_squares(w) / 2), [fit]).solve(solver="CLARABEL")

    def least(t):
        return o2b.solve(absolute, np.zeros(1100), (rows, y + t * shift), penalty=L2(0.01), rtol=1e-7).value

    found = float(jax.grad(least)(0.0))
    assert np.isnan(found) or found == pytest.approx(-fit.dual_value @ shift, rel=0.05)

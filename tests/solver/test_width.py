"""Problems with too many unknowns for a matrix, against SciPy, scikit-learn and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize, nnls
from sklearn.linear_model import Lasso
from solver.problems import assert_proved, least_squares, squared

import o2bjax as o2b
from o2bjax.constraints import Equal
from o2bjax.domains import Box
from o2bjax.penalties import L1, L2

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def table(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * np.geomspace(0.3, 3, columns)
    return X, X[:, -20:] @ rng.normal(size=20) + rng.normal(size=rows)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_hundred_free_intercepts_are_proved(is_streamed, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.permutation(3000) % 100
    X = 0.3 * rng.normal(size=(100, 12))[y] + rng.normal(size=(3000, 12))

    def loss(x, example):
        return -jax.nn.log_softmax(example[0] @ x["w"] + x["b"])[example[1]]

    def objective(flat):
        x = {"w": flat[100:].reshape(12, 100), "b": flat[:100]}
        return jax.vmap(loss, (None, 0))(x, (X, y)).mean() + 5e-4 * flat[100:] @ flat[100:]

    with jax.enable_x64():
        least = minimize(
            jax.jit(jax.value_and_grad(objective)), np.zeros(1300), jac=True, method="L-BFGS-B", tol=1e-13
        ).fun
    np.save(tmp_path / "X.npy", X)
    monkeypatch.setattr("o2bjax.solver.problem._host_rows._WINDOW_BYTES", 2000 * 8 * 13)
    data = np.load(tmp_path / "X.npy", mmap_mode="r" if is_streamed else None), y
    solution = o2b.solve(loss, {"w": np.zeros((12, 100)), "b": np.zeros(100)}, data, penalty={"w": L2(1e-3), "b": None})
    assert_proved(solution, least)
    assert solution.epochs < 100


def test_a_lasso_is_proved_with_exact_zeros():
    for seed in range(4):
        X, y = table(400, 1100, seed)
        w = Lasso(0.2, fit_intercept=False, tol=1e-12).fit(X, y).coef_
        solution = o2b.solve(squared, np.zeros(1100), (X, y), penalty=L1(0.2))
        assert_proved(solution, np.mean((X @ w - y) ** 2) / 2 + 0.2 * np.abs(w).sum())
        assert np.count_nonzero(solution.x) <= 1.2 * np.count_nonzero(w)


def test_coordinates_with_one_bound_are_proved():
    X, y = table(1000, 300)
    assert_proved(o2b.solve(squared, np.zeros(300), (X, y), Box(0.0, np.inf)), nnls(X, y)[1] ** 2 / 2000)


def test_a_smooth_objective_with_no_rows_takes_tens_of_passes_with_a_proof_or_without():
    for size in 300, 3000:
        curvatures = np.geomspace(1, 30, size)

        def objective(x, _, curvatures=curvatures):
            return curvatures @ (x - 1) ** 2 + 1

        if size == 300:
            assert_proved(solution := o2b.solve(objective, np.zeros(size), None), 1)
        else:
            with pytest.warns(RuntimeWarning, match="L2 penalty"):
                solution = o2b.solve(objective, np.zeros(size), None)
        assert solution.value <= 1.001 and solution.epochs < 100


def test_an_equation_in_many_dimensions():
    variances = np.geomspace(1, 3, 1500)
    solution = o2b.solve(
        lambda w, _: variances @ w**2, np.zeros(1500), None, Box(0, 0.01), constraints=[Equal(jnp.sum, 1)]
    )
    assert_proved(solution, 1 / np.sum(1 / variances), slack=1e-8)
    assert solution.multipliers[0] == pytest.approx(-2 * solution.value, rel=0.05)


def test_a_second_model_takes_over_where_the_first_stalls_also_under_grad():
    X, y = table(400, 140)
    X[:, :70] = X[:, 70:] + 1e-4 * X[:, :70]

    def value(shift):
        solution = o2b.solve(squared, np.zeros(140), (X, y + shift))
        return solution.value, solution

    with jax.enable_x64():
        slope, solution = jax.grad(value, has_aux=True)(0.0)
    assert_proved(jax.tree.map(np.asarray, solution), least_squares(X, y))
    assert float(slope) == pytest.approx(np.mean(y - X @ np.linalg.lstsq(X, y)[0]), abs=5e-3)
    epochs = np.asarray(solution.history.epochs)
    np.testing.assert_array_equal(epochs[~np.isnan(epochs)], np.arange(int(solution.epochs)) + 1)


def test_memory_grows_linearly():
    def bytes_at(size):
        def solved(columns, y):
            return o2b.solve(lambda w, e: (w[e[0]] - e[1]) ** 2, np.zeros(size), (columns, y), penalty=L2(0.1)).value

        with jax.enable_x64():
            return (
                jax.jit(solved).lower(np.zeros(100, int), np.zeros(100)).compile().memory_analysis().temp_size_in_bytes
            )

    assert bytes_at(200_000) <= 10.5 * bytes_at(20_000)

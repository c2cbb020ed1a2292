"""`solve` beside CVXPY and L-BFGS on the same losses, from ten thousand to ten million rows."""

import multiprocessing
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, race

import o2bjax as o2b

COLUMNS, RTOL = 20, 1e-3
ROWS = [10**4, 10**5, 10**6, 10**7]
MOST_CVXPY_ROWS = 10**5  # With ten times as many, it takes minutes and gigabytes.
MOST_GRADIENTS = 200


def logistic(w, example):
    return jnp.logaddexp(0, -jnp.sign(example[1]) * (example[0] @ w))


def quantile(w, example):
    residual = example[1] - example[0] @ w
    return jnp.maximum(0.9 * residual, -0.1 * residual)


PROBLEMS = {
    "logistic, standardised": (logistic, False),
    "quantile, raw": (quantile, True),
}


def table(rows, is_raw):
    """Correlated columns and an intercept, with heavy-tailed noise. It is filled in place, to leave no peak behind."""
    generator = np.random.default_rng(0)
    mixing, truth = generator.normal(size=(COLUMNS, COLUMNS)), generator.normal(size=COLUMNS)
    mixing /= np.linalg.norm(mixing, axis=0)
    scales = np.geomspace(0.01, 1e4, COLUMNS) if is_raw else 1.0
    X, y = np.empty((rows, COLUMNS)), np.empty(rows)
    for first in range(0, rows, ROWS[0]):
        part = generator.normal(size=(ROWS[0], COLUMNS)) @ mixing
        part[:, 0] = 1
        X[first : first + ROWS[0]] = part * scales
        y[first : first + ROWS[0]] = part @ truth + generator.standard_t(3, ROWS[0])
    return X, y


def cvxpy_minimum(loss, X, y):
    import cvxpy as cp

    scores = X @ cp.Variable(COLUMNS)
    losses = (
        cp.logistic(-cp.multiply(np.sign(y), scores))
        if loss is logistic
        else 0.5 * cp.abs(y - scores) + 0.4 * (y - scores)
    )
    return cp.Problem(cp.Minimize(cp.mean(losses))).solve(solver="CLARABEL")


def lbfgs_seconds(loss, data, target):
    """The time until SciPy's L-BFGS first meets `target`, which it would not know, or None if it does not."""
    from scipy.optimize import minimize

    with jax.enable_x64():
        data = jax.device_put(data)
        evaluate = jax.jit(jax.value_and_grad(lambda w, data: jax.vmap(loss, (None, 0))(w, data).mean()))
        jax.block_until_ready(evaluate(np.zeros(COLUMNS), data))

        def stop_at_target(intermediate_result):
            if intermediate_result.fun <= target:
                raise StopIteration

        def run():
            options = {"maxfun": MOST_GRADIENTS, "ftol": 0, "gtol": 0}
            return minimize(
                lambda w: jax.device_get(evaluate(w, data)),
                np.zeros(COLUMNS),
                jac=True,
                method="L-BFGS-B",
                callback=stop_at_target,
                options=options,
            )

        return race({"L-BFGS": run}, repeats=3)["L-BFGS"] if run().fun <= target else None


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def one_line(name, rows):
    loss, is_raw = PROBLEMS[name]
    data = table(rows, is_raw)
    before, began = peak_megabytes(), time.perf_counter()
    solution = o2b.solve(loss, np.zeros(COLUMNS), data, rtol=RTOL)
    first_call, memory = time.perf_counter() - began, peak_megabytes() - before
    assert solution.converged
    ours = race({"solve": lambda: o2b.solve(loss, np.zeros(COLUMNS), data, rtol=RTOL)}, repeats=3)["solve"]
    lbfgs = lbfgs_seconds(loss, data, (1 + RTOL) * solution.value)
    cvxpy = "–"
    if rows <= MOST_CVXPY_ROWS:
        cvxpy_minimum(loss, data[0][:100], data[1][:100])
        began = time.perf_counter()
        minimum = cvxpy_minimum(loss, *data)
        cvxpy = f"{(time.perf_counter() - began) / ours:.0f}"
        assert solution.value - minimum <= solution.gap + 1e-7 * minimum
    ratio = "does not get there" if lbfgs is None else f"{lbfgs / ours:.2f}"
    return [
        name,
        f"{rows:,}",
        f"{ours:.2f}",
        f"{first_call:.1f}",
        f"{solution.epochs:.1f}",
        f"{memory:.0f}",
        cvxpy,
        ratio,
    ]


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        lines = pool.starmap(one_line, [(name, rows) for name in PROBLEMS for rows in ROWS], chunksize=1)
    header = [
        "problem",
        "rows",
        "`solve`, s",
        "first call, s",
        "epochs",
        "added MB",
        "CVXPY ÷ `solve`",
        "L-BFGS ÷ `solve`",
    ]
    publish("solve", header, lines)

"""Many small solves under `vmap`, beside CVXPY and statsmodels, and a linear problem beside the estimator."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import statsmodels.api as sm
from common import publish, race

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier

GENERATOR = np.random.default_rng(0)


def shortfall(x, day):
    return x["level"] + 20 * jnp.maximum(-day @ x["shares"] - x["level"], 0)


def logistic(w, example):
    return jnp.logaddexp(0, -example[1] * (example[0] @ w))


def backtest():
    returns = GENERATOR.standard_t(4, (5000, 1)) + GENERATOR.standard_t(4, (5000, 36)) * np.linspace(1, 2, 36)
    windows = np.stack([returns[day : day + 1000] for day in range(0, 4000, 125)])
    domain = o2b.domains.Product({"shares": o2b.domains.CappedSimplex(0.1), "level": None})
    start = {"shares": np.full(36, 1 / 36), "level": 0.0}
    ours = jax.jit(jax.vmap(lambda days: o2b.solve(shortfall, start, days, domain)))

    shares, level, window = cp.Variable(36, nonneg=True), cp.Variable(), cp.Parameter(windows[0].shape)
    risk = level + 20 * cp.mean(cp.pos(-window @ shares - level))
    program = cp.Problem(cp.Minimize(risk), [cp.sum(shares) == 1, shares <= 0.1])

    def solve_window(days):
        window.value = days
        return program.solve(solver="HIGHS")  # It is faster here than CVXPY's default, Clarabel.

    def theirs():
        return np.array([solve_window(days) for days in windows])

    found = ours(windows)
    assert found.converged.all() and np.all(found.value - theirs() <= found.gap + 1e-6)
    return lambda: jax.block_until_ready(ours(windows)), theirs


def classes():
    X = sm.add_constant(GENERATOR.normal(size=(1600, 11)) * np.geomspace(0.01, 100, 11))
    return X, np.sign(X[:, 1:] @ np.geomspace(50, 0.005, 11) + GENERATOR.logistic(size=1600))


def bootstrap():
    (X, y), weights = classes(), GENERATOR.exponential(size=(200, 1600))
    ours = jax.jit(jax.vmap(lambda weight: o2b.solve(logistic, np.zeros(12), (X, y), sample_weight=weight).x))

    def theirs():
        return np.array([sm.GLM(y > 0, X, sm.families.Binomial(), var_weights=each).fit().params for each in weights])

    expected = theirs()
    assert np.all(np.abs(ours(weights) - expected) <= 0.1 * expected.std(axis=0))
    return lambda: ours(weights).block_until_ready(), theirs


def one_call():
    X, y = classes()
    return lambda: o2b.solve(logistic, np.zeros(12), (X, y)), lambda: sm.GLM(y > 0, X, sm.families.Binomial()).fit()


def sparse_hinge():
    X = scipy.sparse.random_array((50_000, 20_000), density=0.002, format="csr", rng=GENERATOR)
    y = np.sign(X @ GENERATOR.normal(size=20_000) + GENERATOR.logistic(size=50_000))
    estimator, penalty = O2BClassifier(fit_intercept=False, random_state=0), o2b.penalties.L2(1e-4)
    return lambda: o2b.solve(o2b.losses.Hinge(), np.zeros(20_000), (X, y), penalty=penalty), lambda: estimator.fit(X, y)


JOBS = {
    "expected shortfall of 36 capped assets, on 32 windows of 1,000 days": (backtest, "CVXPY"),
    "200 bootstraps of a logistic regression, 1,600 × 12": (bootstrap, "statsmodels"),
    "one plain call on that table": (one_call, "statsmodels"),
    "`losses.Hinge()` on sparse rows, 50,000 × 20,000": (sparse_hinge, "`O2BClassifier`"),
}

if __name__ == "__main__":
    lines = []
    for name, (make, peer) in JOBS.items():
        with jax.enable_x64():
            seconds = race(dict(zip(["ours", "theirs"], make(), strict=True)), repeats=5)
        lines.append([name, f"{1e3 * seconds['ours']:,.0f}", peer, f"{seconds['theirs'] / seconds['ours']:.1f}"])
    publish("many_solves", ["job", "`solve`, ms", "peer", "peer ÷ `solve`"], lines)

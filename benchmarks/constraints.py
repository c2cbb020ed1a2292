"""`solve` under constraints and `Convex` penalties beside CVXPY, and `uncertainty` beside statsmodels."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from common import publish, race
from scipy import sparse

import o2bjax as o2b
from o2bjax.constraints import AtMost, Equal, MeanAtMost
from o2bjax.domains import CappedSimplex, PositiveSemidefinite, Product, Simplex

GENERATOR = np.random.default_rng(0)
RETURNS = 0.05 + GENERATOR.standard_t(4, (5000, 1)) + GENERATOR.standard_t(4, (5000, 40)) * np.linspace(1, 2, 40)


# Each job gives the arguments of `solve`, its options, and a function that builds CVXPY's objective and constraints.
def mandate():
    held, sectors, w, level = (
        np.full(40, 1 / 40),
        np.eye(5).repeat(8, axis=1),
        cp.Variable(40, nonneg=True),
        cp.Variable(),
    )

    def shortfall(x, day):
        return x["level"] + 20 * jnp.maximum(-day @ x["w"] - x["level"], 0)

    rules = [AtMost(lambda x: sectors @ x["w"], 0.3), AtMost(lambda x: jnp.abs(x["w"] - held).sum(), 0.5)]
    arguments = shortfall, {"w": held, "level": 0.0}, RETURNS, Product({"w": CappedSimplex(0.08), "level": None})
    theirs = [cp.sum(w) == 1, w <= 0.08, sectors @ w <= 0.3, cp.norm1(w - held) <= 0.5]
    return arguments, {"constraints": rules}, lambda: (level + 20 * cp.mean(cp.pos(-RETURNS @ w - level)), theirs)


def capped_loss():
    gains, w = RETURNS.mean(axis=0), cp.Variable(40)
    rules = [Equal(jnp.sum, 1), MeanAtMost(lambda w, day: jnp.maximum(-day @ w, 0), 0.6, data=RETURNS)]
    arguments = lambda w, _: -gains @ w, np.zeros(40), None
    return (
        arguments,
        {"constraints": rules},
        lambda: (-gains @ w, [cp.sum(w) == 1, cp.mean(cp.pos(-RETURNS @ w)) <= 0.6]),
    )


def monotone_median():
    bins, steps = GENERATOR.integers(40, size=50_000), cp.Variable(40)
    y, indicators = np.sqrt(bins) + 3 * GENERATOR.standard_t(3, len(bins)), sparse.eye_array(40, format="csr")[bins]
    arguments = lambda steps, row: jnp.abs(steps[row[0]] - row[1]), np.zeros(40), (bins, y)
    options = {"constraints": [AtMost(lambda steps: -jnp.diff(steps), 0)]}
    return arguments, options, lambda: (cp.mean(cp.abs(indicators @ steps - y)), [cp.diff(steps) >= 0])


def many_rows():
    limits, w = GENERATOR.normal(size=(5000, 40)), cp.Variable(40)
    y = RETURNS[:, :10].sum(axis=1) + GENERATOR.normal(size=len(RETURNS))
    arguments = lambda w, row: (row[0] @ w - row[1]) ** 2, np.zeros(40), (RETURNS, y)
    options = {"constraints": [AtMost(lambda w: limits @ w, 5)]}
    return arguments, options, lambda: (cp.sum_squares(RETURNS @ w - y) / len(y), [limits @ w <= 5])


def many_assets():
    exposures, w = GENERATOR.normal(size=(600, 8)), cp.Variable(600, nonneg=True)
    covariance = 1 + 0.1 * exposures @ exposures.T + np.diag(GENERATOR.uniform(1, 6, 600))
    arguments = lambda w, _: w @ covariance @ w, np.full(600, 1 / 600), None, Simplex()
    options, theirs = {"constraints": [Equal(lambda w: w @ exposures, 0.1)]}, [cp.sum(w) == 1, w @ exposures == 0.1]
    return arguments, options, lambda: (cp.quad_form(w, cp.psd_wrap(covariance)), theirs)


def correlations():
    pairs, matrix = np.round(np.corrcoef(GENERATOR.normal(size=(12, 6)))), cp.Variable((12, 12), PSD=True)
    arguments = lambda x, _: jnp.sum((x - pairs) ** 2), np.eye(12), None, PositiveSemidefinite()
    return (
        arguments,
        {"constraints": [Equal(jnp.diag, 1)]},
        lambda: (cp.sum_squares(matrix - pairs), [cp.diag(matrix) == 1]),
    )


def total_variation():
    signal, x = GENERATOR.normal(size=5).repeat(40) + GENERATOR.normal(size=200), cp.Variable(200)
    arguments = lambda x, _: jnp.sum((x - signal) ** 2), np.zeros(200), None
    options = {"penalty": o2b.penalties.Convex(lambda x: 4 * jnp.abs(jnp.diff(x)).sum())}
    return arguments, options, lambda: (cp.sum_squares(x - signal) + 4 * cp.tv(x), [])


JOBS = {
    "expected shortfall with caps, sectors and turnover, 5,000 × 40": mandate,
    "most return for a mean loss, long and short, 5,000 × 40": capped_loss,
    "a rising median of 40 steps, 50,000 rows": monotone_median,
    "least squares under 5,000 inequalities, 5,000 × 40": many_rows,
    "least variance of 600 assets at given exposures": many_assets,
    "the nearest correlation matrix, 12 × 12": correlations,
    "total variation of 200 points": total_variation,
}


def against_cvxpy(make):
    arguments, options, program = make()

    def ours():
        return o2b.solve(*arguments, rtol=1e-3, **options)

    def theirs():
        objective, constraints = program()
        return cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")

    solution, minimum = ours(), theirs()
    assert solution.converged and solution.value - minimum <= solution.gap + 1e-6 * abs(minimum)
    return ours, theirs


def clustered_errors():
    X, firms = sm.add_constant(GENERATOR.normal(size=(200_000, 19))), GENERATOR.integers(500, size=200_000)
    y = GENERATOR.poisson(np.exp(0.3 * X[:, 1] + 0.2 * GENERATOR.normal(size=500)[firms]))

    def poisson(w, row):
        return jnp.exp(row[0] @ w) - row[1] * (row[0] @ w)

    def ours():
        return o2b.uncertainty(poisson, o2b.solve(poisson, np.zeros(20), (X, y)).x, (X, y), firms).standard_errors

    def theirs():
        return sm.GLM(y, X, sm.families.Poisson()).fit(cov_type="cluster", cov_kwds={"groups": firms}).bse

    np.testing.assert_allclose(ours(), theirs(), rtol=0.01)
    return ours, theirs


def line(name, peer, runs):
    seconds = race(dict(zip(["ours", "theirs"], runs, strict=True)), repeats=3)
    return [name, f"{seconds['ours']:.2f}", peer, f"{seconds['theirs'] / seconds['ours']:.2g}"]


if __name__ == "__main__":
    lines = [line(name, "CVXPY", against_cvxpy(make)) for name, make in JOBS.items()]
    lines.append(line("a Poisson fit with clustered errors, 200,000 × 20", "statsmodels", clustered_errors()))
    publish("constraints", ["job", "o2bjax, s", "peer", "peer ÷ o2bjax"], lines)

"""Seeded random problems, from plain to ill-scaled and nearly collinear. No gap may be false."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from solver.problems import ZEROS, absolute, logistic, squared

import o2bjax as o2b
from o2bjax.domains import Ball, Box, CappedSimplex, L1Ball
from o2bjax.penalties import L1, L2, ElasticNet, GroupL1

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
SEEDS = 48

# Each has the general form, the library's loss that equals it, and CVXPY's form.
LOSSES = {
    "absolute": (absolute, o2b.losses.EpsilonInsensitive(0.0), lambda cp, s, y: cp.abs(s - y)),
    "squared": (squared, o2b.losses.Squared(), lambda cp, s, y: cp.square(s - y) / 2),
    "logistic": (logistic, o2b.losses.Logistic(), lambda cp, s, y: cp.logistic(-cp.multiply(y, s))),
}
SETTINGS = {
    "free": ({}, lambda cp, w: (0, [])),
    "elastic net": (
        {"penalty": ElasticNet(0.03, 0.01)},
        lambda cp, w: (0.03 * cp.norm1(w) + 0.005 * cp.sum_squares(w), []),
    ),
    "ball": ({"domain": Ball(0.7), "penalty": L1(0.01)}, lambda cp, w: (0.01 * cp.norm1(w), [cp.norm2(w) <= 0.7])),
    "l1 ball": (
        {"domain": L1Ball(1.5), "penalty": L2(0.1)},
        lambda cp, w: (0.05 * cp.sum_squares(w), [cp.norm1(w) <= 1.5]),
    ),
    "caps": ({"domain": CappedSimplex(0.4)}, lambda cp, w: (0, [w >= 0, w <= 0.4, cp.sum(w) == 1])),
    "group": ({"domain": Box(0.0, np.inf), "penalty": GroupL1(0.1)}, lambda cp, w: (0.1 * cp.norm2(w), [w >= 0])),
}


def table(seed):
    generator = np.random.default_rng(seed)
    rows = generator.standard_t(3, size=(200, 6))
    targets = rows @ generator.normal(size=6) + 2 * generator.standard_t(3, size=200)
    if seed % 2:
        rows[:, 0] = rows[:, 1] + 10 ** generator.uniform(-9, -2) * rows[:, 0]
    return rows * 10 ** (generator.uniform(-3, 5, (1, 6)) * (seed % 4 > 1)), targets


def reached_by_cvxpy(loss, setting, rows, targets):
    """The objective at a point of the domain. It is an upper bound on the minimum, however well CVXPY has done."""
    import cvxpy as cp

    options, program = SETTINGS[setting]
    # CVXPY is given orthonormal columns where it can be, so that it finds the minimum in spite of the scaling.
    basis = np.linalg.inv(np.linalg.qr(rows, mode="r")) if setting == "free" else np.eye(6)
    z = cp.Variable(6)
    penalty, constraints = program(cp, z)
    objective = cp.mean(LOSSES[loss][2](cp, rows @ basis @ z, targets)) + penalty
    try:
        cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")
    except cp.SolverError:
        return np.inf
    with jax.enable_x64():
        z.value = np.asarray(options.get("domain", Box()).project(z.value))
    return objective.value


# Each case compiles a solver, so the domains take the losses in turn.
CASES = [*itertools.product(LOSSES, ["free", "elastic net"]), *zip(itertools.cycle(LOSSES), list(SETTINGS)[2:])]


@pytest.mark.parametrize(("loss", "setting"), CASES)
def test_no_gap_is_false(loss, setting):
    options = SETTINGS[setting][0]
    for seed in range(SEEDS):
        rows, targets = table(seed)
        targets = np.sign(targets) if loss == "logistic" else targets
        with warnings.catch_warnings(action="ignore"):
            reached = reached_by_cvxpy(loss, setting, rows, targets)
            for form in LOSSES[loss][: 1 if "domain" in options else 2]:
                solution = o2b.solve(form, ZEROS, (rows, targets), rtol=[1e-3, 1e-5, 1e-3][seed % 3], **options)
                assert solution.value - solution.gap <= reached * (1 + 1e-7), seed
                # Only nearly collinear columns that nothing confines may go without a proof.
                assert solution.converged or (setting == "free" and seed % 2), seed


@pytest.mark.parametrize(
    "shape", [lambda r: jnp.log1p(r**2), lambda r: jnp.minimum(jnp.abs(r), 5), lambda r: jnp.abs(r) ** 0.9]
)
def test_no_loss_that_is_not_convex_gets_a_bound(shape):
    for seed in range(SEEDS):
        with pytest.warns(RuntimeWarning, match="not convex"):
            assert o2b.solve(lambda w, example: shape(example[0] @ w - example[1]), ZEROS, table(seed)).gap == np.inf

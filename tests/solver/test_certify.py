import jax
import jax.numpy as jnp
import numpy as np
import pytest
from solver.problems import ZEROS, X, Y, absolute, least_absolute, least_squares, slow, smooth_minimum, squared

import o2bjax as o2b
from o2bjax.domains import Simplex
from o2bjax.penalties import L2
from o2bjax.solver._run import arithmetic
from o2bjax.solver.bundle._bound import lower_bound
from o2bjax.solver.bundle._state import Cuts, Mixture, Plane
from o2bjax.solver.problem import Shapes, Space


@pytest.mark.parametrize("distance", [10.0, 0.1, 1e-3])
@slow
def test_the_interval_is_tight_near_and_far(distance):
    best = np.linalg.solve(X.T @ X / 300 + 0.1 * np.eye(6), X.T @ Y / 300)
    point = best + distance * np.arange(6) / 6
    truth = np.mean((X @ point - Y) ** 2) / 2 + 0.05 * point @ point - least_squares(X, Y, 0.1)
    proof = o2b.certify(squared, point, (X, Y), penalty=L2(0.1))
    assert proof.floor <= truth <= proof.gap <= 1.5 * proof.floor + 1e-8 and proof.reason is None
    assert np.linalg.norm(proof.x - best) < np.linalg.norm(point - best)


@slow
def test_the_minimiser_itself():
    proof = o2b.certify(squared, np.linalg.lstsq(X, Y)[0], (X, Y))
    assert proof.floor == 0 and 0 < proof.gap < 1e-8 and proof.slope < 1e-10


@slow
def test_the_answer_of_a_run_in_float32_may_be_a_rounding_outside_its_domain():
    method = o2b.classic(o2b.learners.AdaHedge())
    x = o2b.minimize(absolute, jnp.full(6, 1 / 6), (X, Y), method, steps=900, sampling="sequential").x
    truth = np.abs(X @ np.float64(x) - Y).mean() - least_absolute(X, Y, lower=0, total=1)
    proof = o2b.certify(absolute, x, (X, Y), Simplex())
    assert proof.floor <= truth <= proof.gap <= 1.51 * truth and proof.x.dtype == jnp.float32


def test_a_point_outside_the_domain_is_refused():
    with pytest.raises(ValueError, match="x lies outside Simplex"):
        o2b.certify(absolute, ZEROS, (X, Y), Simplex())
    with pytest.raises(ValueError, match="x lies outside Box"):
        o2b.certify(lambda w, _: w.sum(), np.array([1e6, -9]), None, o2b.domains.Box(0, np.inf))


@pytest.mark.parametrize("domain", [o2b.domains.Unconstrained(), Simplex()])
def test_senseless_weights_loosen_the_bound_and_cannot_falsify_it(domain):
    generator, penalty = np.random.default_rng(0), o2b.penalties.ElasticNet(0.1, 0.1)
    points, blocks = generator.normal(size=(3, 300, 6)), np.ones((3, 300))
    residuals = (points * X).sum(axis=-1) - Y
    cuts = Cuts(points, residuals**2 / 600, residuals[..., None] * X / 300, 0 * blocks, blocks)

    @jax.jit
    def bound(point, weights, norm_slope):
        space, centre = Space(Shapes.of(ZEROS), domain, penalty), np.full(6, 1 / 6)
        weights /= weights.sum(axis=0)
        plane = Plane(jnp.sum(weights * cuts.heights(centre)), jnp.tensordot(weights, cuts.slopes), ZEROS)
        return lower_bound(space, plane, Mixture(point, None, None, norm_slope, 0, Plane(0, 0, 0), 0, 0), centre, 0.0)

    with arithmetic():
        draws = [
            (generator.normal(0, size, 6), generator.exponential(size, (3, 300)), generator.normal(0, size, 6))
            for size in np.geomspace(1e-3, 1e3, 30)
        ]
        bounds = [float(bound(*draw).value) for draw in draws]
    inside = [{"type": "eq", "fun": lambda w: w.sum() - 1}, {"type": "ineq", "fun": lambda w: w}] * domain.bounded
    reached = smooth_minimum(
        lambda w: np.mean((X @ w - Y) ** 2) / 2 + 0.1 * np.abs(w).sum() + 0.05 * w @ w, ZEROS + 0.1, constraints=inside
    )
    assert np.isfinite(bounds).all() and max(bounds) <= reached

import jax.numpy as jnp
import numpy as np
import pytest
from solver.problems import ZEROS, X, Y, absolute, least_absolute, least_squares, squared

import o2bjax as o2b
from o2bjax.domains import Simplex
from o2bjax.penalties import L2
from o2bjax.solver._bound import lower_bound
from o2bjax.solver._search import Goal
from o2bjax.solver._solve import _arithmetic, _begin
from o2bjax.solver.inner import Mixture


@pytest.mark.parametrize("distance", [10.0, 0.1, 1e-3])
def test_the_interval_is_tight_near_and_far(distance):
    best = np.linalg.solve(X.T @ X / 300 + 0.1 * np.eye(6), X.T @ Y / 300)
    point = best + distance * np.arange(6) / 6
    truth = np.mean((X @ point - Y) ** 2) / 2 + 0.05 * point @ point - least_squares(X, Y, 0.1)
    proof = o2b.certify(squared, point, (X, Y), penalty=L2(0.1))
    assert proof.floor <= truth <= proof.gap <= 1.5 * proof.floor + 1e-8 and proof.reason is None
    assert np.linalg.norm(proof.x - best) < np.linalg.norm(point - best)


def test_the_minimiser_itself():
    proof = o2b.certify(squared, np.linalg.lstsq(X, Y)[0], (X, Y))
    assert proof.floor == 0 and 0 < proof.gap < 1e-8 and proof.slope < 1e-10


def test_the_answer_of_a_run_in_float32_may_be_a_rounding_outside_its_domain():
    method = o2b.classic(o2b.learners.AdaHedge())
    x = o2b.minimize(absolute, jnp.full(6, 1 / 6), (X, Y), method, steps=900, sampling="sequential").x
    truth = np.abs(X @ np.float64(x) - Y).mean() - least_absolute(X, Y, lower=0, total=1)
    proof = o2b.certify(absolute, x, (X, Y), Simplex())
    assert proof.floor <= truth <= proof.gap <= 1.51 * truth and proof.x.dtype == jnp.float32


def test_a_point_outside_the_domain_is_refused():
    with pytest.raises(ValueError, match="x lies outside Simplex"):
        o2b.certify(absolute, ZEROS, (X, Y), Simplex())


@pytest.mark.parametrize("domain", [None, Simplex()])
def test_senseless_weights_loosen_the_bound_and_cannot_falsify_it(domain):
    generator, bounds = np.random.default_rng(0), []
    with _arithmetic():
        search = _begin(squared, ZEROS, (X, Y), domain, o2b.penalties.ElasticNet(0.1, 0.1), Goal(1e-3, 0, 9), id)
        search.begin()
        for _ in range(3):
            search.probe(search.space.project(generator.normal(size=6)))
        for size in np.geomspace(1e-3, 1e3, 30):
            mixture = Mixture(
                size * generator.normal(size=6),
                generator.exponential(size, search.bundle.sizes.shape),
                size * generator.normal(size=6),
            )
            bounds.append(lower_bound(search.space, search.bundle, mixture, search.centre, 1e-16).value)
    lowest = o2b.solve(squared, ZEROS, (X, Y), domain, o2b.penalties.ElasticNet(0.1, 0.1), rtol=1e-8).value
    assert np.isfinite(bounds).all() and max(bounds) <= lowest

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import o2bjax as o2b
from o2bjax.domains import Ball, Box, CappedSimplex, L1Ball, NuclearBall, Product, Simplex

_, UNRAVEL = ravel_pytree({"b": jnp.zeros(()), "w": jnp.zeros((2, 2))})
# Each domain with its membership test and its diameter, on the flat vector (b, w).
CASES = {
    "ball": (Ball(2.0, center=1.0), lambda v: np.linalg.norm(v - 1) - 2, 4),
    "box": (Box({"b": 0.0, "w": -1.0}, 2.0), lambda v: max(-v[0], -1 - v.min(), v.max() - 2), 40**0.5),
    "l1": (L1Ball(1.5), lambda v: abs(v).sum() - 1.5, 3),
    "simplex": (Simplex(), lambda v: max(-v.min(), abs(v.sum() - 1)), 2**0.5),
    "product": (
        Product({"b": Box(), "w": Ball(2.0)}),
        lambda v: max(abs(v[0]) - 1, np.linalg.norm(v[1:]) - 2),
        20**0.5,
    ),
    "capped": (CappedSimplex(0.3), lambda v: max(-v.min(), v.max() - 0.3, abs(v.sum() - 1)), 0.26**0.5),
    "rows": (
        Product({"b": Box(), "w": Simplex(axis=1)}),
        lambda v: max(abs(v[0]) - 1, -v[1:].min(), *abs(v[1:].reshape(2, 2).sum(axis=1) - 1)),
        8**0.5,
    ),
    "columns": (
        Product({"b": Box(), "w": Ball(2.0, center=1.0, axis=0)}),
        lambda v: max(abs(v[0]) - 1, *np.linalg.norm(v[1:].reshape(2, 2) - 1, axis=0) - 2),
        6,
    ),
    "l1 rows": (
        Product({"b": Box(), "w": L1Ball(0.5, axis=-1)}),
        lambda v: max(abs(v[0]) - 1, *abs(v[1:]).reshape(2, 2).sum(axis=1) - 0.5),
        6**0.5,
    ),
    "nuclear": (
        Product({"b": Box(), "w": NuclearBall(1.5)}),
        lambda v: max(abs(v[0]) - 1, np.linalg.norm(v[1:].reshape(2, 2), "nuc") - 1.5),
        13**0.5,
    ),
}


@jax.jit
def probe(domain, vector):
    x = UNRAVEL(vector)
    nearest = ravel_pytree(domain.project(x))[0]
    return (
        nearest,
        ravel_pytree(domain.extreme_point(x))[0],
        domain.support(x),
        domain.support(UNRAVEL(vector - nearest)),
    )


@pytest.mark.parametrize("name", CASES)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([0.1, 1, 30]))
def test_projection_and_support_meet_their_definitions(name, seed, size):
    domain, violation, _ = CASES[name]
    x, other = size * np.random.default_rng(seed).normal(size=(2, 5)).astype(np.float32)
    nearest, extreme, support, normal_support = map(np.asarray, probe(domain, x))
    member = np.asarray(probe(domain, other)[0])
    assert max(violation(nearest), violation(extreme)) < 1e-5
    assert x @ member <= support + 1e-5 * size
    # A point is the projection exactly when no member lies further along the normal.
    assert normal_support <= (x - nearest) @ nearest + 1e-5 * (1 + size)


@pytest.mark.parametrize("name", CASES)
def test_diameter_and_pickling(name):
    domain, _, diameter = CASES[name]
    assert pickle.loads(pickle.dumps(domain)).diameter(UNRAVEL(jnp.zeros(5))) == pytest.approx(diameter)


@pytest.mark.parametrize("domain", [Ball(), L1Ball(), Simplex()], ids=repr)
def test_huge_points_project_without_overflow(domain):
    np.testing.assert_allclose(domain.project(jnp.array([1e20, 0])), [1, 0])
    np.testing.assert_allclose(jax.jit(lambda: domain.project(jnp.array([1e20, 0])))(), [1, 0])


@pytest.mark.parametrize(
    ("cap", "x", "nearest"),
    [
        (0.5, [1e20, 0, 0, -1e20], [0.5, 0.25, 0.25, 0]),
        (0.25, [3, 1, 2, 0], [0.25] * 4),
        (1.0, [3, 1, 2, 0], [1, 0, 0, 0]),
        (1 / 3, [5, 5, 5, 0], [1 / 3] * 3 + [0]),
    ],
)
def test_the_capped_simplex_at_its_edges(cap, x, nearest):
    np.testing.assert_allclose(jax.jit(CappedSimplex.project)(CappedSimplex(cap), np.float32(x)), nearest, atol=1e-6)


@pytest.mark.parametrize(
    "domain",
    [Simplex(axis=1), Ball(0.5, np.ones((3, 4)), axis=0), L1Ball(axis=1), CappedSimplex(0.4, 1), NuclearBall()],
)
@pytest.mark.slow
def test_solve_finds_the_projection_on_the_new_domains(domain):
    target = np.random.default_rng(0).normal(size=(3, 4))
    solution = o2b.solve(lambda x, _: jnp.sum((x - target) ** 2), np.zeros((3, 4)), None, domain, rtol=1e-4)
    least = np.sum((np.asarray(domain.project(target)) - target) ** 2)
    assert solution.converged and -1e-5 <= solution.value - least <= solution.gap + 1e-5


def run_on(domain, x0):
    return o2b.minimize(lambda x, _: jnp.sum(x), x0, None, o2b.classic(o2b.learners.OGD(0.1, domain)), steps=1)


def test_a_constant_zero_projects_to_zero_under_jit():
    np.testing.assert_array_equal(jax.jit(lambda: Ball().project(np.zeros(40, np.float32)))(), 0)


@pytest.mark.parametrize(("radius", "length"), [(1e-3, 1e36), (1e3, 1e-37)])
def test_a_balls_support_survives_a_direction_of_any_length(radius, length):
    for support in Ball.support, jax.jit(Ball.support):
        np.testing.assert_allclose(support(Ball(radius), jnp.array([length, 0.0])), radius * length, rtol=1e-5)


@pytest.mark.parametrize("kind", [np.array, tuple, list])
def test_a_box_takes_its_ends_as_any_kind_of_sequence(kind):
    np.testing.assert_array_equal(Box([0, 5], kind([1, 6])).project(jnp.array([3.0, 3.0])), [1, 5])


def test_a_free_part_stays_free():
    domain = Product({"w": Ball(1.0), "b": None})
    projected = domain.project({"w": jnp.array([3.0, 4.0]), "b": jnp.array(7.0)})
    np.testing.assert_allclose(ravel_pytree(projected)[0], [7, 0.6, 0.8])
    assert not domain.bounded
    assert not jax.jit(lambda box: box.bounded)(Box(0, np.inf))


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Ball(-1.0), "radius"),
        (lambda: L1Ball(np.nan), "radius"),
        (lambda: Simplex(axis="rows"), "axis"),
        (lambda: run_on(Simplex(axis=1), np.ones(3)), "needs that axis"),
        (lambda: run_on(CappedSimplex(0.3), np.ones(3)), "empty"),
        (lambda: run_on(NuclearBall(), np.ones(3)), "matrices"),
        (lambda: Ball("2"), "radius"),
        (lambda: Box(1.0, np.array([2.0, 0.0])), "empty"),
        (lambda: Box([0.0, 7.0], np.array([1.0, 6.0])), "empty"),
        (lambda: run_on(Box(np.zeros(2), 1.0), np.ones(3)), "Box: lower must be a number or match"),
        (lambda: run_on(Ball(center=np.zeros(2)), np.ones(3)), "Ball: center must be a number or match"),
        (lambda: Product({"w": 2.0}), "domains"),
        (lambda: run_on(Product({"w": Ball()}), {"w": np.ones(2), "b": 0.0}), "for each part of the point"),
        (lambda: o2b.learners.OGD(-0.1), "step_size"),
        (lambda: o2b.schedule_free(o2b.learners.OGD(0.1), interpolation=2), "interpolation"),
        (lambda: o2b.weights.Polynomial(50), "power"),
        (lambda: o2b.weights.Suffix(10, 0), "fraction"),
        (lambda: o2b.classic(o2b.learners.OGD), "learner"),
    ],
)
def test_senseless_settings_are_named(build, named):
    with pytest.raises((ValueError, TypeError), match=named):
        build()


def test_a_product_adds_the_supports_of_its_parts_also_where_one_is_a_cone():
    domain = Product({"cone": o2b.domains.PositiveSemidefinite(), "ball": Ball(2.0)})
    assert domain.support({"cone": -jnp.eye(2), "ball": jnp.array([3.0, 4.0])}) == pytest.approx(10)
    assert domain.support({"cone": jnp.array([[1.0, 1.0], [1.0, -1.0]]), "ball": jnp.zeros(2)}) == jnp.inf

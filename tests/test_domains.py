import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import o2bjax as o2b
from o2bjax.domains import Ball, Box, L1Ball, Product, Simplex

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


def test_a_constant_zero_projects_to_zero_under_jit():
    np.testing.assert_array_equal(jax.jit(lambda: Ball().project(np.zeros(40, np.float32)))(), 0)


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
        (lambda: Ball("2"), "radius"),
        (lambda: Box(1.0, np.array([2.0, 0.0])), "empty"),
        (lambda: Product({"w": 2.0}), "domains"),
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

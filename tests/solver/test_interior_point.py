import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from solver.problems import smooth_minimum

from o2bjax.solver._run import arithmetic
from o2bjax.solver.bundle._subproblem import Part, Subproblem, Target
from o2bjax.solver.interior import Cones, Excesses, Kinks, Maxima


@jax.jit
def minimiser(heights, slopes, linear, normals, tails):
    below_one = Part(Kinks(jnp.zeros(3), jnp.full(3, np.inf)), -jnp.ones(3), normals)
    discs = Part(Cones(2), jnp.tile(jnp.array([1.0, 0.3, 0]), (2, 1)), jnp.pad(-tails, [(0, 0), (1, 0), (0, 0)]))
    cuts = Part(Maxima(heights.size), heights, slopes)
    budget = Part(Excesses(jnp.full(1, 0.5), (3, 4, 1)), heights[::-1, :, None], -slopes[:, :, None])
    problem = Subproblem(
        [cuts, budget, below_one, discs], jnp.eye(5), linear, jnp.eye(5), 0.0, lambda *_: 0.0, lambda _: True, False
    )
    return problem.solve(Target(jnp.array(False), 1e-6))[0]


@given(st.integers(0, 10**6))
def test_it_agrees_with_sequential_quadratic_programming(seed):
    shapes, generator = [(3, 4), (3, 4, 5), (5,), (3, 5), (2, 2, 5)], np.random.default_rng(seed)
    heights, slopes, linear, normals, tails = (generator.normal(size=shape) for shape in shapes)
    with arithmetic():
        found = np.asarray(minimiser(heights, slopes, linear, normals, tails))

    def room(v):
        z, tops, others, excess = v[:5], v[5:9], v[9:13], v[13]
        in_discs = 1 - np.sum(([0.3, 0] - tails @ z) ** 2, axis=1)
        in_budget = np.append(others - heights[::-1] + slopes @ z, [excess, excess - others.sum()])
        return np.concatenate([(tops - heights - slopes @ z).ravel(), in_budget, 1 - normals @ z, in_discs])

    peer = smooth_minimum(
        lambda v: v[:5] @ (v[:5] / 2 + linear) + v[5:9].sum() + v[13] / 2,
        np.zeros(14),
        constraints={"type": "ineq", "fun": room},
    )
    excess = max((heights[::-1] - slopes @ found).max(axis=0).sum(), 0)
    assert abs(found @ (found / 2 + linear) + excess / 2 + (heights + slopes @ found).max(axis=0).sum() - peer) < 1e-4

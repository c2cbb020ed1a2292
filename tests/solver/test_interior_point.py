import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from solver.problems import smooth_minimum

from o2bjax.solver.inner._cones import Cones
from o2bjax.solver.inner._interior_point import InteriorPoint
from o2bjax.solver.inner._maxima import Maxima


@given(st.integers(0, 10**6))
def test_it_agrees_with_sequential_quadratic_programming(seed):
    generator = np.random.default_rng(seed)
    heights, slopes = generator.normal(size=(4, 3)), generator.normal(size=(4, 3, 5))
    linear, normals, tails = (
        3 * generator.normal(size=5),
        generator.normal(size=(3, 1, 5)),
        generator.normal(size=(2, 2, 5)),
    )
    cuts = Maxima(heights, slopes)
    discs = Cones(np.pad(tails, [(0, 0), (1, 0), (0, 0)]), np.tile([1.0, 0.3, 0], (2, 1)))
    method = InteriorPoint(np.eye(5), linear, [cuts, Cones(normals, np.ones((3, 1))), discs], np.zeros(5))
    assert any(method.is_within(1e-8) for _ in method.steps())

    def room(v):
        z, tops = v[:5], v[5:]
        in_discs = 1 - np.sum(([0.3, 0] - tails @ z) ** 2, axis=1)
        return np.concatenate([(tops[:, None] - heights - slopes @ z).ravel(), 1 - normals[:, 0] @ z, in_discs])

    peer = smooth_minimum(
        lambda v: v[:5] @ (v[:5] / 2 + linear) + v[5:].sum(), np.zeros(9), constraints={"type": "ineq", "fun": room}
    )
    assert abs(method.z @ (method.z / 2 + linear) + cuts.value(method.z) - peer) < 1e-4

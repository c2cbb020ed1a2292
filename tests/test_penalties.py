import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from o2bjax.penalties import L1, L2, ElasticNet, GroupL1, as_penalty

POINT = {"b": np.float32([3, -4]), "w": np.float32([[3, 4], [0, 0], [-1, 0]])}
VALUES = [
    (L1(0.5), 7.5),
    (L2(2.0), 51),
    (ElasticNet(0.5, 2.0), 58.5),
    (GroupL1(1.0), 5 + 26**0.5),
    (L1({"b": 0.0, "w": np.float32([[1], [1], [10]])}), 17),
    (as_penalty({"b": None, "w": GroupL1(np.float32([1, 1, 10]), axis=1)}), 15),
    (as_penalty({"b": L2(2.0), "w": GroupL1(1.0, axis=-2)}), 29 + 10**0.5),
]


@pytest.mark.parametrize(("penalty", "value"), VALUES)
def test_value(penalty, value):
    assert float(penalty.value(POINT)) == pytest.approx(value)


@jax.jit
def shortfalls(penalty, x, grad, step, others):
    """How far the prox is from the lowest of some other points, and the planes from lying below the penalty."""

    def inner(a, b):
        return sum(jnp.sum(p * q) for p, q in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))

    def envelope(u):
        move = jax.tree.map(jnp.subtract, u, x)
        return penalty.value(u) + inner(move, move) / (2 * step)

    def at(offset):
        u, found = jax.tree.map(jnp.add, prox, offset), [envelope(prox) - envelope(jax.tree.map(jnp.add, prox, offset))]
        for plane in penalty.minorant(x, grad), penalty.minorant(x, grad, step):
            height = penalty.value(plane.point) + inner(plane.slope, jax.tree.map(jnp.subtract, u, plane.point))
            found += [height - penalty.value(u), abs(penalty.value(u) - height - penalty.height_above(plane, u))]
        return jnp.stack(found)

    prox, landed = penalty.prox(x, step), penalty.minorant(x, grad, step)
    missed = jax.tree.map(lambda x, g, s, p: abs(x - step * (g + s) - p).max(), x, grad, landed.slope, landed.point)
    return jnp.append(jax.vmap(at)(others), jnp.stack(jax.tree.leaves(missed)))


@pytest.mark.parametrize("penalty", [penalty for penalty, _ in VALUES[2:]])
@given(st.integers(0, 10**6), st.floats(0.01, 10))
def test_the_prox_is_the_minimiser_and_the_planes_lie_below(penalty, seed, step):
    generator = np.random.default_rng(seed)

    def drawn(*leading):
        return {k: np.float32(np.round(generator.normal(size=leading + v.shape))) for k, v in POINT.items()}

    others = jax.tree.map(lambda leaf: leaf * np.float32(10 ** generator.uniform(-2, 0)), drawn(20))
    assert shortfalls(penalty, drawn(), drawn(), step, others).max() < 1e-4


@pytest.mark.parametrize("x", [0.0, 1.0])
def test_a_smooth_penalty_has_the_same_derivatives_at_zero_as_elsewhere(x):
    assert jax.grad(L2(1.0).prox)(x) == 0.5
    assert jax.grad(lambda x: L2(1.0).minorant(x, 0.0, 1.0).slope)(x) == 0.5


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: L1(-1), ValueError, "at least 0"),
        (lambda: ElasticNet(0.1, np.nan), ValueError, "l2 must be"),
        (lambda: GroupL1(1.0, axis="rows"), TypeError, "axis must be"),
        (lambda: GroupL1(1.0, axis=True), TypeError, "axis must be"),
        (lambda: GroupL1(1.0, axis=1).value(POINT), ValueError, r"shape \(2,\) has no axis 1"),
        (lambda: L1(np.ones(3)).value(POINT), ValueError, "match the shapes"),
        (lambda: as_penalty({"w": L1(1.0)}).value(POINT), ValueError, "for each part of the point"),
        (lambda: as_penalty(L1), TypeError, "must come from o2bjax.penalties"),
    ],
)
def test_senseless_penalties_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()

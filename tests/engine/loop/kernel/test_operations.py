"""Single operations and random losses in a kernel, beside XLA's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.loop.kernel.problems import assert_agree
from jax import lax

from o2bjax.engine.loop import scan

pytestmark = pytest.mark.usefixtures("gpu")


def assert_as_in_xla(function, *arrays):
    """The arguments are part of the state, so that the kernel has them in registers, dealt over its lanes."""

    def step(carry, _):
        return jax.tree.map(jnp.copy, carry[0]), function(*carry[0])

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.debug_key_reuse(False):
        expected = jax.jit(function)(*arrays)
        carry = arrays, jax.tree.map(jnp.zeros_like, expected)
        found = jax.jit(lambda carry: scan(step, carry, jnp.array(0), jnp.array(1), draw=lambda t: t, loop="kernel"))
        assert_agree(found(carry)[1], expected)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def indexing(x, m, i):
    return [
        *(x[i], m[i[0]], m[:, i[1:3]], m[i[:3], i[3:]], x.at[i].get(mode="fill", fill_value=7.0)),
        *(lax.dynamic_slice(x, (start,), (5,), allow_negative_indices=False) for start in i[2:]),
        lax.dynamic_update_slice(m, m[:2, :3] + 1, (i[0], i[4])),
        *(x.at[i].add(1.0), x.at[i[:2]].set(x[:2]), x.at[i].max(0.0, mode="clip"), m.at[i[0]].mul(2.0)),
        jax.grad(lambda m: jnp.take_along_axis(m, i[:3, None], 1).sum() + (m[:, i] ** 2).sum())(m),
    ]


def test_indices_are_clamped_or_dropped_as_in_xla():
    assert_as_in_xla(indexing, normal(13), normal(3, 13), np.array([1, 5, -2, 99, -99, 5]))


def moving(x, m):
    return [
        *(x[::-1], x[3:-2:2], jnp.roll(x, 5), jnp.diff(x), jnp.tile(x, 2), m.T, m.ravel(), m.reshape(len(x), 3)),
        *(jnp.concatenate([x[:0], x, m[0, :4]]), jnp.stack([x, -x], 1), *jnp.split(x, [2, 9]), *jnp.unstack(m)),
        *(lax.pad(m, 9.0, [(1, 0, 0), (-2, 3, 1)]), lax.reshape(m, (m.size,), (1, 0)), jnp.arange(len(x)) * x),
    ]


def reducing(x, m):
    spoilt = x.at[7].set(jnp.nan)
    return [
        *(m.sum(0), m.sum(1), m.max(), m.min(1), (1 + m / 9).prod(1), (x > 0).all(), (m > 1).any(0), x[:0].sum()),
        *(m.argmax(1), m.argmin(0), spoilt.argmax(), spoilt.max(), jnp.sign(x).argmax(), (x > 0).sum()),
        *(x.cumsum(), lax.cummax(m, 1, reverse=True), m @ x, m.T @ m[:, 0], m @ m.T, jnp.einsum("ij,ij->i", m, m)),
        jnp.tile(x, 40).sum(),
    ]


def branching(x, m):
    halved = lax.while_loop(lambda v: jnp.abs(v).max() > 0.01, lambda v: v[::-1] / 2, x)
    never_ends = lambda: lax.while_loop(lambda v: v == v, lambda v: v + 1, x[0])
    return [
        *(halved, lax.cond(x @ x < 0, never_ends, lambda: x[1]), lax.switch((x > 0).sum(), [jnp.sin, jnp.cos], x)),
        *lax.scan(lambda total, row: (total + row * x, total.sum()), x, m, reverse=True),
        jax.jit(lambda x: x * normal(len(x)))(x),
        lax.fori_loop(0, 500, lambda i, v: 0.99 * v + 0.01, x[:3]),
        lax.scan(lambda total, row: (total / 2 + row, None), x, m, reverse=True)[0],
        (jnp.sort(x), x)[1],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("width", [11, 67])
@pytest.mark.parametrize("function", [moving, reducing, branching])
def test_operations_on_arrays(function, width):
    assert_as_in_xla(function, normal(width), normal(3, width))


@pytest.mark.slow
def test_arithmetic_at_its_edges():
    def arithmetic(x, n):
        unary = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor is_finite
        lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
        pairs = "add div ge max min mul ne rem sub".split()  # noqa: SIM905
        shifts = "shift_left", "shift_right_arithmetic", "shift_right_logical", "bitwise_xor"
        u = n.astype(jnp.uint32)
        return [
            *(getattr(lax, name)(x) for name in unary.split()),
            *(getattr(lax, name)(x, jnp.roll(x, 3)) for name in (*pairs, "pow", "atan2")),
            *(getattr(lax, name)(jnp.repeat(m, 7), jnp.tile(m, 7)) for name in (*pairs, *shifts) for m in (n, u)),
            *(x**-3, x**5, jnp.round(x), lax.clamp(-1.0, x, 1.0), (x * 1e9).astype(int), x.astype(jnp.uint8)),
            *(lax.clz(n), lax.clz(n.astype(jnp.int8)), -n, abs(n), ~n, ~(n > 0), jnp.sign(n), x.view(jnp.int32)),
        ]

    floats = np.float32([0, -1, 0.5, 2.5, -3.7, np.inf, -np.inf, np.nan, 0.3])
    assert_as_in_xla(arithmetic, floats, np.int32([0, -1, 5, -7, 33, 2**31 - 1, -(2**31)]))


@pytest.mark.slow
def test_random_numbers_are_those_of_jax():
    def draws(seed):
        first, second = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(seed), 5))
        return jax.random.bits(first, (2, 9)), jax.random.normal(second, (9,)), jax.random.randint(first, (9,), 0, 50)

    assert_as_in_xla(draws, np.uint32([7, 2**32 - 3]))


LAYERS = [
    lambda v, m: jnp.tanh(v) * m[0],
    lambda v, m: v - v.mean() + jnp.roll(m[1], 1),
    lambda v, m: jax.nn.softmax(v + m[2]),
    lambda v, m: (m @ v) @ m / len(v),
    lambda v, m: jnp.maximum(v, m.min(0)) / (1 + jnp.linalg.norm(v + 1)),
    lambda v, m: v.at[0].set(v[-1]) + jax.nn.softplus(v[::-1]),
    lambda v, m: jnp.where(v == v.max(), v, v**2 / 9),
    lambda v, m: jnp.append(jnp.diff(v), jax.nn.logsumexp(v)),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_random_losses_and_their_gradients(seed):
    random = np.random.default_rng(seed)
    width, layers = int(np.exp(random.uniform(0.7, 6))), random.choice(LAYERS, 4)

    def loss(v, m):
        for layer in layers:
            v = layer(v, m)
        return v @ m[0]

    assert_as_in_xla(jax.value_and_grad(loss), normal(width), normal(3, width))


@pytest.mark.slow
def test_runs_of_one_warp_may_stop_at_different_steps():
    def run(stop):
        step = lambda x, t: x + x.sum() / 99 + t.astype(x.dtype)
        return lambda loop: scan(step, normal(7), 0 * stop, stop, draw=lambda t: t, loop=loop)

    assert_agree(*(jax.vmap(lambda stop, loop=loop: run(stop)(loop))(jnp.arange(9)) for loop in ("kernel", "cpu")))

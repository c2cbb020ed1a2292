"""A program is known by what it computes, and not by the identity of its functions."""

import functools
import gc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import o2bjax as o2b
from o2bjax.domains import Ball, Box, Domain
from o2bjax.learners import OGD
from o2bjax.linear_model import O2BRegressor
from o2bjax.tracing import _jit, code_of

slow = pytest.mark.slow
now = SimpleNamespace(target=1.0)
KEY, HALVING = jax.random.key(0), o2b.last_iterate(OGD(0.25))


def to_target(x, _):
    return (x - now.target) ** 2


def to_row(x, row):
    return (x - row) ** 2


class Model:
    def loss(self, x, _):
        return to_target(x, _)


class Floor(Domain):
    bounded = False

    def project(self, x):
        return jnp.maximum(x, now.target)

    def diameter(self, like):
        return jnp.inf

    def extreme_point(self, direction):
        return jnp.where(direction > 0, jnp.inf, now.target)


class Jump(o2b.learners.Learner):
    def init(self, x0):
        return x0

    def iterate(self, state):
        return state

    def update(self, state, grad, weight=1.0):
        return 0 * state + now.target


class Scaled(o2b.weights.Weights):
    """Uniform weights, in a unit that changes with the pivot."""

    def __call__(self, step):
        return jnp.ones(jnp.shape(step))

    def in_units(self, step, pivot):
        return now.target ** -jnp.log2(pivot.astype(float))

    def unit_ratio(self, old, new):
        return now.target ** jnp.log2(old.astype(float) / new.astype(float))


@jax.custom_jvp
def with_own_slope(x):
    return x


with_own_slope.defjvp(lambda x, tangent: (x[0], -now.target * tangent[0]))
schedule, descent = (lambda count: now.target), (lambda x, _: -x)
late_weights = lambda t: jnp.where(t > 1, now.target - 1, 1.0)
jumping = optax.stateless(lambda grad, x: now.target - x)
tally = o2b.BatchLoss(lambda x, batch, key, state: (x, 0 * state + now.target, None), 0.0)
MODEL = Model()


def run(loss=to_target, method=HALVING, data=None, steps=40, **options):
    return o2b.minimize(loss, 0.0, data, method, steps=steps, key=KEY, **options)


def game():
    learner = OGD(0.25, Box(-9, 9))
    return o2b.minimax(lambda x, y, _: to_target(x, _) - y**2, 0.0, 0.0, None, learner, learner, steps=4000).x


def streamed():
    method = o2b.classic(OGD(lambda count: 0.1 * (now.target > 2)))
    moved = O2BRegressor(method=method).partial_fit([[1.0], [2.0], [4.0]], [1.0, 3.0, 2.0]).coef_.any()
    return 5.0 if moved else 1.0


# Each of these comes to `now.target`.
CALLS = {
    "loss": lambda: run().x,
    "schedule": lambda: run(descent, o2b.last_iterate(OGD(schedule)), steps=1).x,
    "bound method": lambda: run(MODEL.loss).x,
    "Partial": lambda: run(jax.tree_util.Partial(lambda scale, x, _: scale * to_target(x, _), 1.0)).x,
    "wrapped": lambda: run(functools.wraps(optax.l2_loss)(lambda x, _: to_target(x, _))).x,
    "derivative": lambda: run(lambda x, _: with_own_slope(x), steps=4).x,
    "sampler": lambda: run(to_row, data=lambda key: now.target).x,
    "record": lambda: run(descent, record=lambda x: now.target).history.values[-1],
    "weights": lambda: 1 / (1 - run(descent, o2b.classic(OGD(1.0), late_weights, average_only=True), steps=2).x),
    "unit of weights": lambda: run(descent, o2b.classic(OGD(1.0), Scaled()), steps=2049).x / 1024 * now.target,
    "learner": lambda: run(descent, o2b.last_iterate(Jump())).x,
    "domain": lambda: run(lambda x, _: x, o2b.last_iterate(OGD(1.0, Floor()))).x,
    "optimiser": lambda: run(descent, o2b.last_iterate(o2b.from_optax(optax.MultiSteps(jumping, 1)))).x,
    "batch loss": lambda: run(tally).loss_state,
    "refresh_statistics": lambda: o2b.refresh_statistics(tally, 0.0, 0.0, np.ones(3), batch_size=2),
    "sweep": lambda: o2b.sweep(to_target, 0.0, None, HALVING, steps=40, seeds=32).x,
    "side by side": lambda: o2b.sweep(to_target, 0.0, None, HALVING, steps=40, seeds=2, loop="accelerator").x,
    "drive": lambda: o2b.drive(to_target, 0.0, None, HALVING, steps=40).x,
    "compare": lambda: o2b.compare(to_target, 0.0, None, {"a": HALVING}, steps=40, seeds=2).results["a"].x,
    "play": lambda: o2b.play(to_target, 0.0, np.zeros(40), HALVING.learner).state.x,
    "adversary": lambda: o2b.play(to_row, 0.0, lambda *_: (None, now.target), HALVING.learner, rounds=40).state.x,
    "minimax": game,
    "solve": lambda: o2b.solve(lambda x, _: 1 + to_target(x, _), 0.0, None, rtol=1e-8).x,
    "solve's domain": lambda: o2b.solve(lambda x, _: 1 + x**2, 9.0, None, Floor(), rtol=1e-6).x,
    "grad": lambda: jax.grad(lambda x0: x0 * run().x)(1.0),
    "partial_fit": streamed,
}


@pytest.mark.parametrize("name", ["loss", "schedule", *(pytest.param(name, marks=slow) for name in list(CALLS)[2:])])
def test_a_changed_global_is_noticed_and_an_unchanged_one_compiles_nothing(name, compilations, monkeypatch):
    for target in 1.0, 5.0:
        monkeypatch.setattr(now, "target", target)
        np.testing.assert_allclose(CALLS[name](), target, rtol=2e-3)
    compilations.clear()
    CALLS[name]()
    assert name == "partial_fit" or not compilations


@slow
def test_a_certificate_is_of_the_loss_as_it_is_now_and_a_checkpoint_is_not_resumed(tmp_path, monkeypatch):
    method = o2b.classic(OGD(0.05, Ball(9.0)))
    options = {"steps": 2000, "certificate": o2b.certificates.FromRegret()}
    certified = functools.partial(o2b.drive, lambda x, _: jnp.abs(x - now.target), 0.0, None, method, **options)
    certified(checkpoint=tmp_path / "run")
    monkeypatch.setattr(now, "target", 5.0)
    result = certified()
    assert abs(result.x - 5) <= result.certificate.gap < 1
    with pytest.raises(o2b.CheckpointError, match="different loss"):
        certified(checkpoint=tmp_path / "run")
    monkeypatch.setattr(now, "target", 1.0)
    with pytest.raises(ValueError, match="the same loss"):
        certified(resume=result)


def test_captured_arrays_and_callbacks_are_told_apart():
    def code(function):
        return code_of([(lambda function, x: function(x), function, 1.0)])

    def calling(function):
        return code(lambda x: jax.pure_callback(function, x, x))

    small, large = np.zeros(3), jnp.zeros(100_000)
    before = code(lambda x: x + small)
    assert before == code(lambda x: x + small.copy())
    small[1] = 1
    assert before != code(lambda x: x + small)
    assert code(lambda x: x + large) == code(lambda x: x + large) != code(lambda x, other=large + 1: x + other)
    assert code(lambda x: {"a": x}) != code(lambda x: {"b": x})
    assert calling(np.sin) == calling(np.sin) != calling(np.cos)


@slow
def test_an_array_that_was_changed_in_place_does_not_spoil_the_program_of_an_equal_one():
    def final(target):
        return jax.jit(lambda x0: o2b.minimize(lambda x, _: jnp.sum((x - target) ** 2), x0, None, HALVING, steps=40).x)

    first = np.full(2, 2, np.float32)
    final(first)(np.zeros(2))
    first *= 5
    np.testing.assert_allclose(final(np.full(2, 2, np.float32))(np.zeros(2)), 2)


@slow
def test_a_captured_tracer_is_never_reused():
    def final(target):
        now.target = target
        return run().x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(now, "target", 1.0)
        assert [float(jax.jit(lambda t: final(t))(target)) for target in (2.0, 3.0)] == pytest.approx([2, 3])
        assert jax.grad(final)(4.0) == pytest.approx(1)


@slow
def test_neither_functions_nor_old_programs_are_kept(monkeypatch):
    def programs_after(target):
        loss = lambda x, _: (x - target) ** 2
        assert float(run(loss).x) == pytest.approx(target)
        loss = weakref.ref(loss)
        gc.collect()
        assert loss() is None
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(_jit, "_kept", functools.lru_cache(4)(_jit._jitted))
    counts = [programs_after(target) for target in (2.0, 3.0, 4.0, 5.0)]
    assert counts[1] >= counts[3]


@pytest.mark.parametrize(
    "method",
    [
        o2b.non_convex(OGD(0.1), discount=0.99),
        pytest.param(o2b.classic(o2b.from_optax(optax.noisy_sgd(0.1, key=0))), marks=slow),
    ],
    ids=["non_convex", "noisy_sgd"],
)
def test_seeds_vary_a_methods_own_noise(method):
    with jax.debug_key_reuse(False):  # The checker cannot follow a key in a loop's state.
        runs = o2b.sweep(to_target, 0.0, None, method, steps=20, seeds=4)
        alone = o2b.minimize(to_target, 0.0, None, method, steps=20, key=jax.random.key(3))
    assert len(set(runs.x.tolist())) == 4 and runs.x[3] == pytest.approx(float(alone.x), rel=1e-5)

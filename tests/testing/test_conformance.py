import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from learners.catalogue import BOX, CATALOGUE, inverse_root

from o2bjax import learners as L
from o2bjax.domains import Box, Domain
from o2bjax.testing import check_learner
from o2bjax.testing._checks import _CHECKS


def slow_unless_quick(names):
    """Each learner takes seconds to compile, so the quick tests take only a few."""
    quick = "OGD", "FTRL", "AdaGrad", "KT"
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def only(*names):
    return {"skip": set(_CHECKS) - set(names)}


def test_the_catalogue_has_every_learner():
    assert {type(learner).__name__ for learner in CATALOGUE.values()} == set(L.__all__) - {
        "Learner",
        "Largest",
        "MirrorMap",
        "PNorm",
    }


@pytest.mark.parametrize("name", slow_unless_quick(CATALOGUE))
def test_built_in_learner_conforms(name):
    check_learner(CATALOGUE[name], rounds=150)


@pytest.mark.parametrize(
    "name",
    slow_unless_quick(["FTRL", "KT", "COCOB", "ONSBetting", "FreeGrad", "ScInOL2", "Clipped", "Clipped growing ball"]),
)
def test_bound_survives_gradients_above_the_stated_bound(name):
    check_learner(CATALOGUE[name], rounds=60, gradient_norm=30.0, **only("finite", "regret"))


@pytest.mark.parametrize("name", slow_unless_quick(["KT", "COCOB", "ONSBetting", "FreeGrad", "ScInOL2"]))
def test_bound_survives_a_low_cap(name):
    check_learner(CATALOGUE[name].replace(max_wealth=3.0), rounds=100, **only("regret"))


@pytest.mark.slow
def test_bound_survives_a_low_cap_that_grows_or_limits_steps():
    clipped = L.Clipped(L.Constrained(L.FreeGrad(max_wealth=0.5), BOX), 1e-5)
    for learner in clipped, L.DoG(max_distance=1e-5):
        check_learner(learner, rounds=100, **only("regret"))


class State(NamedTuple):
    x: jax.Array
    squares: jax.Array


class Descent(L.Learner):
    """What a user might write: arrays only, and no step count."""

    step_size: float = 0.1

    def init(self, x0):
        return State(jnp.array(x0, jnp.float32), jnp.zeros(()))

    def iterate(self, state):
        return state.x

    def update(self, state, grad, weight=1.0):
        return State(state.x - self.step_size * weight * grad, state.squares + jnp.sum((weight * grad) ** 2))

    def regret_bound(self, state, totals, x0, comparator):
        return jnp.sum((comparator - x0) ** 2) / (2 * self.step_size) + self.step_size * state.squares / 2


X0 = jnp.array([3.0, -2.0])


def test_a_users_learner_conforms():
    check_learner(Descent(), X0, rounds=50)


def test_a_coordinatewise_learner_may_follow_a_schedule():
    check_learner(L.OGD(inverse_root), rounds=16, **only("coordinatewise"))


class Named(Descent):
    label: str = "mine"


class Unpicklable(Descent):
    schedule: object = dataclasses.field(default_factory=lambda: lambda t: t)


class Branching(Descent):
    def __post_init__(self):
        if self.step_size <= 0:
            raise ValueError("step_size must be positive")


class Narrow(Descent):
    def init(self, x0):
        return State(jnp.array(x0), jnp.zeros(()))


class Aliasing(Descent):
    def init(self, x0):
        return State(jnp.asarray(x0, jnp.float32), jnp.zeros(()))


class Stashing(Descent):
    """Keeps a number outside its fields, where a stack of learners loses it."""

    def __post_init__(self):
        object.__setattr__(self, "boost", 2.0)

    def update(self, state, grad, weight=1.0):
        return super().update(state, grad, weight * getattr(self, "boost", 1.0))


class Faulty(Descent):
    """Has the fault that its numbers switch on, so that all of them share one compilation."""

    forgets: float = 0.0
    decay: float = 0.0
    explodes: float = 0.0
    coupling: float = 0.0
    boast: float = 0.0
    domain: Domain = Box(-1e30, 1e30)

    @property
    def coordinatewise(self):
        return True

    def init(self, x0):
        return super().init((1 - self.forgets) * x0)

    def update(self, state, grad, weight=1.0):
        state = super().update(state, grad + self.decay * state.x + self.coupling * grad[::-1], weight)
        return state._replace(squares=state.squares * (1 + self.explodes))

    def regret_bound(self, state, totals, x0, comparator):
        return (1 - self.boast) * super().regret_bound(state, totals, x0, comparator)


class Guarded(L.AdaGradNorm):
    """Adds a constant to its root, and forgets it in its bound."""

    def update(self, state, grad, weight=1.0):
        root = state.root.add_in_quadrature(weight * jnp.linalg.norm(grad))
        x = self.domain.project(state.x - 4 * weight * grad / (root.value + 1e-7))
        return state._replace(step=state.step + 1, x=x, root=root)


class Capped(Descent):
    """Keeps its iterate finite by a cap that its bound does not know of."""

    def update(self, state, grad, weight=1.0):
        state = super().update(state, grad, weight)
        return state._replace(x=jnp.clip(state.x, -1e5, 1e5))


class Fading(L.AdaGrad):
    """Stands still on a zero gradient, but forgets a little in that round, which a sparse update would skip."""

    def update(self, state, grad, weight=1.0):
        return super().update(state._replace(root=0.99 * state.root), grad, weight)


class Concealing(L.OGD):
    def update(self, state, grad, weight=1.0):
        return super().update(state, jnp.nan_to_num(grad, posinf=0.0), weight)


@pytest.mark.parametrize(
    ("learner", "check"),
    [
        (Named(), "pytree"),
        (Unpicklable(), "pickling"),
        (Branching(), "traced_settings"),
        (Narrow(), "dtypes"),
        (Aliasing(), "donation"),
        (Stashing(), "jit_and_vmap"),
        (Faulty(forgets=1.0), "start"),
        (Faulty(decay=0.01), "zero_gradients"),
        (Faulty(explodes=1e6), "finite"),
        (Faulty(domain=Box(-3.0, 3.0)), "domain"),
        (Faulty(coupling=0.1), "coordinatewise"),
        (Fading(), "coordinatewise"),
        (Faulty(boast=0.02), "regret"),
        (Capped(), "far_start"),
        (Guarded(domain=BOX), "tiny_gradients"),
        (Concealing(0.1), "failure"),
    ],
)
def test_a_broken_learner_is_caught(learner, check):
    with pytest.raises(AssertionError, match=f"{type(learner).__name__} fails the check '{check}'"):
        check_learner(learner, X0, rounds=30)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="pickle"):
        check_learner(Descent(), skip=["pickle"])
    with pytest.raises(TypeError, match="instance"):
        check_learner(L.KT)
    with pytest.raises(ValueError, match="rounds"):
        check_learner(Descent(), rounds=3)

"""A part that returns a point of another shape is refused, where arithmetic would have broadcast it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import o2bjax as o2b
from o2bjax import learners as L

X0, TARGET = np.zeros(3, np.float32), np.float32([1, 2, 3])


def loss(x, _):
    return jnp.sum((x - TARGET) ** 2)


class Pooled(L.OGD):
    def iterate(self, state):
        return state.x.mean()


class Shrinking(L.OGD):
    def update(self, state, grad, weight=1.0):
        return state._replace(x=(state.x - grad).mean())


class Plain(o2b.Method):
    def init(self, x0):
        return jnp.array(x0)

    def query(self, state):
        return state

    def update(self, state, grad):
        return state - grad

    def average(self, state):
        return state


class PooledQuery(Plain):
    def query(self, state):
        return state.mean()


class PooledAverage(Plain):
    def average(self, state):
        return state[:1]


class PooledUpdate(Plain):
    def update(self, state, grad):
        return (state - grad).mean()


DPSGD = optax.contrib.dpsgd(0.1, 1, 0, 0)
LEARNERS = {
    "dpsgd": o2b.from_optax(DPSGD),
    "an iterate": Pooled(0.1),
    "an update": Shrinking(0.1),
    "in a sum": L.Sum(L.KT(), Pooled(0.1)),
    "as a direction": L.MagnitudeDirection(direction=Pooled(0.1, o2b.domains.Ball())),
}
METHODS = {name: o2b.classic(learner) for name, learner in LEARNERS.items()} | {
    "last_iterate": o2b.last_iterate(Shrinking(0.1)),
    "non_convex": o2b.non_convex(Pooled(0.1), discount=0.9),
    "a chain": optax.chain(DPSGD, o2b.schedule_free_adamw()),
    **{kind.__name__: kind(L.OGD(0.1)) for kind in (PooledQuery, PooledAverage, PooledUpdate)},
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method(name):
    with pytest.raises(ValueError, match="must be shaped like the point"):
        o2b.minimize(loss, X0, None, METHODS[name], steps=5)
    tx = METHODS[name] if name == "a chain" else o2b.as_optax(METHODS[name])
    with pytest.raises(ValueError, match="must be shaped like the point"):
        jax.eval_shape(lambda: tx.update(TARGET, tx.init(X0), X0))


@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_in_a_game(name):
    with pytest.raises(ValueError, match="must be shaped like the point"):
        o2b.play(loss, X0, np.zeros(5), LEARNERS[name])
    with pytest.raises(ValueError, match="must be shaped like the point"):
        o2b.minimax(lambda x, y, _: loss(x, y), X0, X0, None, LEARNERS[name], L.OGD(0.1), steps=5)

"""Small calls that together run all of the user's code in a program. Their traces identify the program."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._settings import PyTree
from o2bjax.certificates import Round, Snapshot, Tangent, is_monitor
from o2bjax.conversions import Conversion, Method, as_keyword
from o2bjax.domains import Domain
from o2bjax.engine._batch_loss import BatchLoss
from o2bjax.engine._objective import example_loss
from o2bjax.engine._program import Program
from o2bjax.engine.data import Sampler
from o2bjax.learners import Learner, StepSize, checked_update, step_size_at
from o2bjax.optax_adapter import OptaxLearner
from o2bjax.oracles import Minibatch, Oracle
from o2bjax.penalties import Penalty
from o2bjax.tracing import Call, is_users_class, traced, users_code
from o2bjax.weights import Weights

_COUNT = np.zeros((), int)


def like_point(x: PyTree, axes: int = 0) -> PyTree:
    """The shapes and float dtypes of the point `x`, without its first `axes` axes."""

    def like(leaf: Any) -> Any:
        dtype = jnp.result_type(leaf)
        dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
        return jax.ShapeDtypeStruct(np.shape(leaf)[axes:], dtype)

    return jax.tree.map(like, x)


def like_row(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), arrays)


def _use_batch_loss(loss: BatchLoss, x: PyTree, batch: PyTree, key: Array) -> Any:
    return loss.evaluate(x, batch, key, loss.state)


def use_domain(domain: Domain, x: PyTree) -> Any:
    x = nx.widen(x)
    extent = (domain.diameter(x), domain.extreme_point(x), domain.support(x)) if domain.bounded else None
    return domain.project(x), domain.contains(x), extent, domain.sides(x) if domain.separable else None


def use_penalty(penalty: Penalty, x: PyTree) -> Any:
    x = nx.widen(x)
    return penalty.value(x), penalty.prox(x), penalty.minorant(x, x), penalty.strong_convexity(x)


def _use_learner(learner: Learner, x: PyTree, weight: Array) -> Any:
    x = nx.widen(x)
    state, weight = learner.init(x), weight.astype(nx.wide_dtype(x))
    hinted = learner.hint(state, x) if learner.takes_hints else None
    extras = hinted, learner.step_length(state, x, weight), learner.moved_gradient(x, x, x)
    return checked_update(learner, state, x, weight, weight), learner.iterate(state), extras


def _use_optimiser(learner: OptaxLearner, x: PyTree) -> Any:
    x = nx.widen(x)
    with nx.promoting():
        return learner.optax_update(x, learner.optimiser.init(x), x, 1.0)


def _totals_of_one(terms: PyTree) -> PyTree:
    return _tally.totals(_tally.add(_tally.empty(jax.eval_shape(lambda: terms)), terms))


def _use_bounds(learner: Learner, x: PyTree, weight: Array) -> Any:
    x = nx.widen(x)
    state, weight = learner.init(x), weight.astype(nx.wide_dtype(x))
    with nx.promoting():
        terms = learner.bound_terms(state, x, weight, x)
        totals = _totals_of_one(terms)
        bound = learner.regret_bound(state, totals, x, x) if learner.has_regret_bound else None
        dynamic = learner.dynamic_regret_bound(state, totals, x, x, weight)
        return bound, dynamic, learner.bounded_regret(weight, state, totals, x, x)


def _use_weights(weights: Weights, count: Array) -> Any:
    own = (weights.in_units(count, count), weights.unit_ratio(count, count)) if is_users_class(weights) else None
    return weights(count), own


def _use_method(method: Method, x: PyTree) -> Any:
    state = method.init(x)
    advanced = method.advance(state, x, **as_keyword(nx.sum_all(x) if method.takes_value else None))
    # A built-in conversion's `settle` runs none of the user's code that the other calls miss.
    advanced = advanced if isinstance(method, Conversion) else method.settle(advanced)
    return advanced, method.query(state), method.average(state), method.theorem_weight(state), method.feedback(state, x)


def learner_calls(learner: Learner, x: PyTree, is_monitored: bool) -> list[Call]:
    found = list(users_code(learner))
    if all(declared in (StepSize, StepSize | None) for _, declared in found):
        return [(step_size_at, schedule, _COUNT) for schedule, _ in found]  # Schedules trace far quicker alone.
    if isinstance(learner, OptaxLearner):
        return [(_use_optimiser, learner, x), (use_domain, learner.feasible_set, x)]
    measured = [(_use_bounds, learner, x, 1.0), (use_domain, learner.feasible_set, x)]
    return [(_use_learner, learner, x, 1.0), *(measured if is_monitored else [])]


def method_calls(method: Method, x: PyTree, is_monitored: bool) -> list[Call]:
    calls = learner_calls(method.learner, x, is_monitored)
    others = [value for name, value in vars(method).items() if name != "learner"]
    calls += [(_use_weights, each, _COUNT) for each in others if isinstance(each, Weights)]
    if is_users_class(method) or any(users_code([each for each in others if not isinstance(each, Weights)])):
        calls.append((_use_method, method, x))
    return calls


def _use_oracle(oracle: Oracle, x: PyTree, examples: PyTree, key: Array, step: Array) -> Any:
    """Runs the oracle on a dummy loss. That loss uses every argument, so a change to any of them shows in the trace."""
    size = next((len(leaf) for leaf in jax.tree.leaves(examples)), 1)

    def loss(x: PyTree, example: PyTree) -> Any:
        with nx.promoting():
            return nx.dot(x, x) * sum(jnp.sum(leaf).astype(float) for leaf in jax.tree.leaves([1, example]))

    batch = Minibatch(lambda x: jnp.sin(loss(x, examples)), loss, examples, size, step)
    return oracle.estimate(batch, x, oracle.draw(key, x), oracle.init(x))


def _use_record_state(record_state: Any, method: Method, x: PyTree) -> Any:
    return record_state(method.init(x))


def _use_certificates(program: Program, method: Method, x: PyTree, key: Array) -> Any:
    """Runs the user's own certificates on a dummy round."""
    objective, value = program.objective(jax.random.key_data(key)), nx.sum_all(x)
    run = Snapshot(method, objective, nx.widen(x), method.init(x), nx.zero_count())
    plane = None if program.penalty is None else program.penalty.minorant(x, x)
    round_ = Round(x, value, x, Tangent(value, value, x), x, plane)
    own = [monitor for monitor in jax.tree.leaves(program.monitors[1], is_monitor) if any(users_code(monitor))]
    with nx.promoting():
        pairs = [(monitor, monitor.terms(run, round_)) for monitor in own]
        return [each.report(run, _totals_of_one(terms)) for each, terms in pairs]


def program_calls(program: Program, method: Method, x: PyTree) -> dict[str, list[Call]]:
    """The calls for each argument of `minimize` that may hold code. `x` has the shapes of a point."""
    source, loss, key = program.source, program.loss, _like_key(program.key_type)
    calls = {"method": method_calls(method, x, program.is_monitored)}
    if isinstance(source, Sampler):
        calls["data"] = [(operator.call, source.sample, key)]
        example = traced(*calls["data"][0])[1]
    else:
        example = like_row(getattr(source, "arrays", None))
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((source.batch_size, *leaf.shape), leaf.dtype), example)
    if isinstance(loss, BatchLoss):
        calls["loss"] = [(_use_batch_loss, loss, x, batch, key)]
    else:
        calls["loss"] = [(example_loss, loss, x, example)]
    states = [loss.state] if isinstance(loss, BatchLoss) and loss.state is not None else []
    calls["record"] = [(operator.call, program.record, x, *states)]
    calls["penalty"] = [(use_penalty, program.penalty, x)]
    if program.oracle is not None:
        calls["oracle"] = [(_use_oracle, program.oracle, x, batch, key, _COUNT)]
    if program.record_state is not None:
        calls["record_state"] = [(_use_record_state, program.record_state, method, x)]
    if any(users_code(program.monitors[1])):
        calls["certificate"] = [(_use_certificates, program.replace(code=None), method, x, key)]
    return calls


@functools.cache
def _like_key(key_type: Any) -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=key_type))

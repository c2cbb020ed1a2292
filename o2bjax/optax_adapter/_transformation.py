"""A method as an Optax transformation, and the way back to its average."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like
from o2bjax._settings import PyTree, is_traced
from o2bjax.conversions import Conversion, Interpolated, Method, as_keyword, require_points_like
from o2bjax.domains import Unconstrained
from o2bjax.optax_adapter._boxes import box_like, unbox, unbox_groups
from o2bjax.optax_adapter._compact import CompactState


class MethodState(NamedTuple):
    """Arrays in NamedTuples and nothing else, so that whatever stores or maps an Optax state takes this one."""

    inner: Any
    average: PyTree
    """`method.average(inner)`, or None where it is the plain mean that `inner` already holds."""


class Optimiser(optax.GradientTransformationExtraArgs):
    """An Optax optimiser that carries the equivalent `Method`, so that `minimize` can run it directly."""

    method: Method

    @classmethod
    def of(cls, method: Method, init: Callable[..., Any], update: Callable[..., Any]) -> "Optimiser":
        optimiser = cls(init, update)
        optimiser.method = method
        return optimiser


def as_optax(method: Method) -> optax.GradientTransformationExtraArgs:
    """Makes a method an Optax optimiser, with the trajectory that `minimize` would give it.

    `params` hold the query point, and `averaged_params` reads the answer. The state keeps its own copy of the
    point in float32 or wider, and each update is `next query − params` in the dtypes of `params`. So rounding
    never builds up. It starts from the `params` of the first update, and sets them from then on, so put it last in a
    chain. For a learner that takes the loss's value, call `update(grads, state, params, value=loss)`.

    Weights may be loaded after `init`, unless the conversion is your own. A NaN gradient makes the average
    NaN, which `optax.apply_if_finite` prevents. Under `jit` with automatic sharding, give `init` its `out_shardings`.

    `optax.tree.map_params` does not work with learners that measure distances, or with per-coordinate bettors.

    Args:
        method: A learner inside a conversion. If it has a domain, start from `domain.project(params)`;
            otherwise the first gradient is taken outside it, and the first update moves `params` inside.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, o2bjax as o2b
        >>> tx, params = o2b.as_optax(o2b.schedule_free(o2b.learners.OGD(0.5))), jnp.zeros(())
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(100):
        ...     updates, state = update(jax.grad(lambda x: (x - 2) ** 2)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> round(float(o2b.averaged_params(state, params)), 1)
        2.0
    """
    if not isinstance(method, Method):
        raise TypeError(f"as_optax needs a learner inside a conversion, such as schedule_free(learner); got {method!r}")

    def with_dtypes(inner: Any, dtypes: PyTree) -> Any:
        # The stored state leaves these scalars out, because Optax and Flax would try to shard them like parameters.
        return inner._replace(dtypes=dtypes) if isinstance(method, Conversion) else inner

    def pack(inner: Any) -> MethodState:
        return MethodState(with_dtypes(inner, None), None if _is_plain_mean(method) else method.average(inner))

    def init(params: PyTree) -> MethodState:
        method.learner.check_start(unbox(params))
        return jax.tree.map(jnp.copy, unbox_groups(pack(method.init(params))))  # A buffer can be donated only once.

    def update(
        grads: PyTree, state: MethodState, params: PyTree = None, *, value: Any = None, **_: Any
    ) -> tuple[PyTree, MethodState]:
        point = unbox(trained_part(params, grads))
        require_shaped_like("grad", unbox(grads), point)
        stored = with_dtypes(unbox(state.inner), nx.float_dtypes(point))
        if isinstance(method, Conversion):
            stored = _fresh_at_first(stored.step, functools.partial(method.restarted, stored, point), stored)
        inner = method.update(stored, unbox(grads), **as_keyword(value if method.takes_value else None))
        require_points_like(method, inner, point)
        return box_like(_move(point, method.query(inner)), grads), box_like(pack(inner), state)

    return Optimiser.of(method, init, update)


def as_compact_optax(method: Interpolated, is_lean: bool) -> Optimiser:
    """`as_optax` of `schedule_free(OGD(...))`, with one copy of the parameters fewer, or two if `is_lean`."""

    def init(params: PyTree) -> CompactState:
        return jax.tree.map(jnp.copy, CompactState.of(method, method.init(params), is_lean))

    def update(grads: PyTree, state: CompactState, params: PyTree = None, **_: Any) -> tuple[PyTree, CompactState]:
        point = unbox(trained_part(params, grads))
        stored = _fresh_at_first(
            state.inner.step, lambda: CompactState.of(method, method.init(point), is_lean), unbox(state)
        )
        inner = method.update_keeping_anchor(stored.unfolded(point), unbox(grads))
        compact = CompactState.of(method, inner, is_lean)
        return box_like(_move(point, method.query(inner)), grads), box_like(compact, state)

    return Optimiser.of(method, init, update)


def _fresh_at_first(step: Array, fresh: Callable[[], PyTree], state: PyTree) -> PyTree:
    """`fresh()` before the first update and `state` after it, since weights are often loaded after `init`."""
    if not is_traced(step):
        return state if step else fresh()
    # Selecting makes a CPU copy the state, and branching makes an accelerator wait for the host.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(step == 0, fresh, lambda: state),
        default=lambda: jax.tree.map(functools.partial(jnp.where, step == 0), fresh(), state),
    )


def _move(params: PyTree, query: PyTree) -> PyTree:
    return nx.cast_like(nx.subtract(query, params), nx.float_dtypes(params))


def averaged_params(opt_state: optax.OptState, params: PyTree) -> PyTree:
    """The parameters to evaluate and to ship: the average kept by `as_optax`, shaped and typed like `params`.

    It changes nothing, so there is no mode to switch back before training goes on.

    With `lean=True` the average is read off `params`, so pass the latest ones. Any change to them moves the average.

    Args:
        opt_state: The optimiser's state, however deeply wrapped. From Flax NNX, `optimizer.opt_state`.
        params: The current parameters. From Flax NNX, `nnx.state(model, nnx.Param)`; an Equinox model may be
            passed whole. Leaves that are frozen, or trained by another optimiser, come back as they are.

    Examples:
        >>> import jax.numpy as jnp, optax, o2bjax as o2b
        >>> tx, params = o2b.as_optax(o2b.classic(o2b.learners.OGD(1.0))), jnp.zeros(())
        >>> state = tx.init(params)
        >>> for grad in -2.0, -2.0:
        ...     updates, state = tx.update(jnp.array(grad), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params), float(o2b.averaged_params(state, params))
        (4.0, 1.0)
    """
    if not holds_average(opt_state):
        raise ValueError(
            "opt_state holds no average: it goes before params, it must come from an optimiser built with o2bjax, and "
            "a checkpoint must be restored into the structure that its `init` returns"
        )
    if _is_masked_later(opt_state):
        raise ValueError(
            "a masked transformation, such as optax.freeze, follows the o2bjax optimiser in a chain, so the average "
            "has moved leaves that are frozen. Use optax.selective_transform(tx, freeze_mask=mask) instead."
        )
    current = _by_name(unbox(params))
    averages: dict[str, Array] = {}
    for state in unbox(_method_states(opt_state)):
        for name, average in _read(state, current).items():
            if name in averages:
                raise ValueError(f"opt_state holds two averages of params{name}; pass the part that has one")
            averages[name] = jnp.asarray(average, jnp.result_type(current[name]))
    return box_like([averages.get(name, leaf) for name, leaf in current.items()], params)


def trained_part(params: PyTree, grads: PyTree) -> PyTree:
    """`params` with None wherever `grads` has it, as Equinox's gradients do for all but arrays."""
    if params is None:
        raise ValueError("an o2bjax optimiser needs the parameters: call update(grads, opt_state, params)")
    return jax.tree.map(lambda g, p: None if g is None else p, grads, params, is_leaf=lambda g: g is None)


def holds_average(opt_state: optax.OptState) -> bool:
    return bool(_method_states(opt_state))


def _method_states(opt_state: optax.OptState) -> list[MethodState | CompactState]:
    return list(filter(_is_method_state, jax.tree.leaves(opt_state, _is_method_state)))


def _is_method_state(node: Any) -> bool:
    return isinstance(node, MethodState | CompactState)


def _is_masked_later(node: Any) -> bool:
    """Whether some chain has an unmasked o2bjax optimiser and, after it, a mask with no state, as `optax.freeze` is."""

    def outermost(tree: Any, wanted: Any) -> list[Any]:
        """The states of the `wanted` types, without looking inside any mask."""
        nodes = jax.tree.leaves(tree, lambda each: _is_method_state(each) or isinstance(each, optax.MaskedState))
        return [each for each in nodes if isinstance(each, wanted)]

    if _is_method_state(node) or jax.tree_util.all_leaves([node]):
        return False
    children = jax.tree.leaves(node, lambda each: each is not node)
    if type(node) is tuple:  # The state of a chain is a plain tuple.
        for place, child in enumerate(children):
            masks = outermost(children[place + 1 :], optax.MaskedState)
            if outermost(child, MethodState | CompactState) and any(not jax.tree.leaves(mask) for mask in masks):
                return True
    return any(map(_is_masked_later, children))


def _is_plain_mean(method: Method) -> bool:
    """Whether the answer can be read from the state without the method, and so needs no copy of its own."""
    return type(method).average is Interpolated.average and isinstance(method.learner.feasible_set, Unconstrained)


def _read(state: MethodState | CompactState, current: dict[str, Array]) -> dict[str, Array]:
    """The average of each leaf that `state` trains, by name."""
    if isinstance(state, CompactState):
        return _by_name(state.average(_like(state.inner.learner.x, current)))
    if state.average is not None:
        _like(state.average, current)  # This checks that the state belongs to these parameters.
        return _by_name(state.average)
    # Until a round has had weight, the iterate, the query point and the average are one.
    return _by_name(state.inner.average.mean(_like(state.inner.average.anchor, current)))


def _like(trained: PyTree, current: dict[str, Array]) -> PyTree:
    """Those of the `current` parameters that `trained` has, in its structure."""
    kept = _by_name(trained)
    for name, leaf in kept.items():
        if name not in current or jnp.shape(current[name]) != leaf.shape:
            raise ValueError(f"opt_state was made for other parameters: no params{name} has the shape {leaf.shape}")
    return box_like([current[name] for name in kept], trained)


def _by_name(tree: PyTree) -> dict[str, Array]:
    """Leaves by their path, which masks and None leaves do not change."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

"""Online-to-non-convex conversion: the learner plays steps, and gradients are taken a random way along them."""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._inputs import require_seed
from o2bjax._numerics import PERIOD
from o2bjax._random import KeyStream
from o2bjax._settings import PyTree, Scalar, is_traced, require_count, static
from o2bjax.conversions._average import Average
from o2bjax.conversions._base import Conversion, Feedback, Method
from o2bjax.domains import Domain, Unconstrained
from o2bjax.learners import OGD, Learner, checked_init, checked_update, step_size_at

Output: TypeAlias = Literal["latest", "random"]


class NonConvexState(NamedTuple):
    step: Array
    learner: Any
    position: PyTree
    """The compensated sum of the start and the steps, which are often too small for float32 to add plainly."""
    average: Average
    chosen: PyTree
    """The average at a uniformly chosen end of a block, if that is the output."""
    key_data: Array
    draws: Array
    """Two uniform numbers for each step of this period. Drawing them ahead keeps the generator out of the step."""
    dtypes: PyTree


class NonConvex(Conversion):
    """What the block form and the exponentiated form share. The second has blocks of one step, and no restarts.

    Attributes:
        block: The number of steps in a block.
        key_data: The raw data of a threefry key.
        output: Which block's average is the answer.
    """

    block: int | Array
    key_data: Array
    output: Output = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_traced(self.block):
            self._set("block", require_count("non_convex: block", self.block))
        if self.output not in get_args(Output):
            raise ValueError(f"non_convex: output must be one of {get_args(Output)}, got {self.output!r}")

    @property
    def _title(self) -> str:
        return "non_convex"

    def init(self, x0: PyTree) -> NonConvexState:
        x, step, key_data = nx.widen(x0), nx.zero_count(), jnp.array(self.key_data)
        return NonConvexState(
            step,
            checked_init(self.learner, nx.zeros_like(x)),
            _tally.add(_tally.empty(x), x),
            Average.empty(x),
            nx.widen(x) if self.output == "random" else None,
            key_data,
            _draws(key_data, step),
            nx.float_dtypes(x0),
        )

    def restarted(self, state: NonConvexState, x0: PyTree) -> NonConvexState:
        return self.init(x0)._replace(key_data=state.key_data, draws=state.draws)

    def query(self, state: NonConvexState) -> PyTree:
        return nx.cast_like(self._wide_query(state), state.dtypes)

    def average(self, state: NonConvexState) -> PyTree:
        answer = state.average.mean(_tally.totals(state.position))
        if self.output == "random":
            answer = nx.select(state.step >= self.block, state.chosen, answer)
        return nx.cast_like(answer, state.dtypes)

    @property
    def feasible_set(self) -> Domain:
        """All of space, since the learner's domain limits the steps and not the points."""
        return Unconstrained()

    def _fraction(self, state: NonConvexState) -> Array:
        """The gradient is taken this many times the learner's step from the position."""
        return _draws_now(state)[0]

    def _wide_query(self, state: NonConvexState) -> PyTree:
        return nx.add_scaled(_tally.totals(state.position), self._fraction(state), self.learner.iterate(state.learner))

    def _prepare(self, state: NonConvexState) -> tuple[PyTree, Average]:
        """The move that this round makes, and the average that its query joins."""
        fresh = Average.empty(_tally.totals(state.position))
        return self.learner.iterate(state.learner), nx.select(state.step % self.block == 0, fresh, state.average)

    def _learn(self, state: NonConvexState, grad: PyTree, value: Scalar | None) -> Any:
        learned = checked_update(self.learner, *self.feedback(state, grad), value)
        return nx.select((state.step + 1) % self.block == 0, self.learner.init(nx.zeros_like(grad)), learned)

    def feedback(self, state: NonConvexState, grad: PyTree) -> Feedback:
        return Feedback(state.learner, grad, 1.0)

    @property
    def weights_reach_learner(self) -> bool:
        return False

    def advance(self, state: NonConvexState, grad: PyTree, value: Scalar | None = None) -> NonConvexState:
        move, average = self._prepare(state)
        # Adding 0 × grad makes the position NaN after a non-finite gradient, which a restart would hide.
        position = _tally.add(state.position, nx.add_scaled(nx.widen(move), 0.0, grad))
        average, step, chosen = average.add(self._wide_query(state), 1.0), state.step + 1, state.chosen
        if self.output == "random":
            # Block k replaces the choice with probability 1/k, which leaves all blocks equally likely.
            replaces = (step % self.block == 0) & (_draws_now(state)[1] * (step // self.block).astype(jnp.float32) < 1)
            chosen = nx.select(replaces, average.mean(chosen), chosen)
        learner = self._learn(state, grad, value)
        return state._replace(step=step, learner=learner, position=position, average=average, chosen=chosen)

    def recentring(self, state: NonConvexState) -> Partial:
        return Partial(_recentred)


class Exponentiated(NonConvex):
    """Steps of exponentially distributed length, and a moving average in place of blocks.

    Attributes:
        discount: What each step multiplies the earlier weights of the average by.
    """

    discount: Scalar

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("discount", lambda beta: (beta > 0) & (beta < 1), "between 0 and 1")

    def _fraction(self, state: NonConvexState) -> Array:
        return -jnp.log1p(-super()._fraction(state))

    def _prepare(self, state: NonConvexState) -> tuple[PyTree, Average]:
        move = nx.scale(self._fraction(state), self.learner.iterate(state.learner))
        return move, state.average.recentre(self.discount)

    def _learn(self, state: NonConvexState, grad: PyTree, value: Scalar | None) -> Any:
        return checked_update(self.learner, *self.feedback(state, grad), value)


class DiscountedOGD(OGD):
    """`OGD` on discounted losses with the penalty `(penalty/2) |x|²`, which is momentum."""

    discount: Scalar = 0.9
    penalty: Scalar = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("penalty")

    def update(self, state: Any, grad: PyTree, weight: Scalar = 1.0) -> Any:
        shrink = self.discount / (1 + step_size_at(self.step_size, state.step) * self.penalty)
        shrunk = nx.cast_like(nx.scale(shrink, state.x), state.x)
        return super().update(state._replace(x=shrunk), grad, shrink * weight)

    @property
    def coordinatewise(self) -> bool:
        """False, since the point shrinks in a round with a zero gradient too."""
        return False

    @property
    def has_regret_bound(self) -> bool:
        """False, since the discount voids the bound of `OGD`."""
        return False


def _recentred(state: NonConvexState) -> NonConvexState:
    return state._replace(average=state.average.recentre(), draws=_draws(state.key_data, state.step))


def _draws(key_data: Array, step: Array) -> Array:
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, step // PERIOD), (PERIOD, 2), jnp.float32)


def _draws_now(state: NonConvexState) -> Array:
    return jax.lax.dynamic_index_in_dim(state.draws, state.step % PERIOD, keepdims=False)


def reseeded(state: PyTree, key_data: Array, key_type: Any) -> PyTree:
    """A method's first state, with each random key in it varied by the run's key. Seed 0 leaves them as they are."""

    def varied(own: Array) -> Array:
        keys = jax.random.wrap_key_data(key_data, impl=key_type), jax.random.key(0, impl=key_type)
        words, neutral = (jax.random.bits(KeyStream.STATE.of(key), own.shape, own.dtype) for key in keys)
        return own ^ words ^ neutral

    def visit(node: Any) -> Any:
        if isinstance(node, NonConvexState):
            own, learner = varied(node.key_data), reseeded(node.learner, key_data, key_type)
            return node._replace(learner=learner, key_data=own, draws=_draws(own, node.step))
        if nx.is_key(node):
            return jax.random.wrap_key_data(varied(jax.random.key_data(node)), impl=jax.random.key_impl(node))
        return node

    return jax.tree.map(visit, state, is_leaf=lambda node: isinstance(node, NonConvexState))


def _own_key_data(key: Array | int) -> Array:
    """A threefry key drawn from `key`, so that it is independent of a run that is given the same key."""
    if jnp.issubdtype(jnp.result_type(key), jnp.integer) and jnp.ndim(key) == 0:
        key = jax.random.key(key if is_traced(key) or key < 0 else require_seed("non_convex: key", key))
    try:
        return jax.random.bits(KeyStream.NON_CONVEX.of(key), (2,), jnp.uint32)
    except (TypeError, ValueError):
        raise TypeError(f"non_convex: key must be one JAX random key or a whole number, got {key!r}") from None


def non_convex(
    learner: Learner,
    *,
    block: int | Array | None = None,
    discount: Scalar | None = None,
    penalty: Scalar | None = None,
    output: Output = "latest",
    key: Array | int = 0,
) -> Method:
    """Online-to-non-convex conversion, for Lipschitz objectives that need be neither convex nor smooth.

    The learner starts at 0 and plays the *step*, so its domain limits the steps and not the points. The aim is a
    point near which the gradients average to almost 0. No certificate applies. Give `block` or `discount`.

    The block form (Cutkosky, Mehta and Orabona 2023) takes each gradient a uniformly random way along the step,
    and restarts the learner and the average after every block of T steps. Let `E|g|² ≤ G²`, with noise of
    variance σ². After K blocks of `OGD(δ/(G T^1.5), Ball(δ/T))`, a random block lies within δ of its average,
    and the mean gradient over it has an expected norm of at most `(F(x0) − inf F)/(δK) + (G + σ)/√T`.

    The exponentiated form (Zhang and Cutkosky 2024) scales each step by an Exp(1) number, takes the gradient at
    its end, and keeps a moving average. `OGD(η)` is run on the discounted losses, which gives the momentum
    `Δ ← discount × (Δ − η g)/(1 + η × penalty)`. Any other learner is run as it is and should do its own
    discounting, as `DiscountedFTRL` does.

    Args:
        learner: Plays the steps. The block form needs a bounded domain.
        block: T, for the block form.
        discount: The factor of the moving average, between 0 and 1, for the exponentiated form.
        penalty: The weight of the squared length of the step, for the exponentiated form with `OGD`.
        output: `"latest"` answers with the present average, which is usually best. `"random"` answers with that
            of a uniformly chosen finished block (or step), which is what the guarantees speak of.
        key: A JAX key or a seed, for the method's own random numbers. The key of a run varies them
            further, so the seeds of a `sweep` differ.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.non_convex(o2b.learners.OGD(0.01), discount=0.9)
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    if (block is None) == (discount is None):
        raise ValueError("non_convex needs either block= (the block form) or discount= (the exponentiated form)")
    if discount is not None and type(learner) is OGD:
        learner = DiscountedOGD(learner.step_size, learner.domain, discount, 0.0 if penalty is None else penalty)
    elif penalty is not None:
        raise ValueError("non_convex: penalty applies only to OGD in the exponentiated form, which discount= selects")
    if block is None:
        return Exponentiated(learner, 1, _own_key_data(key), output, discount)  # type: ignore[arg-type]
    method = NonConvex(learner, block, _own_key_data(key), output)
    if not learner.feasible_set.bounded:
        raise ValueError("non_convex: the block form needs bounded steps; give the learner a domain, Ball(δ/block)")
    return method

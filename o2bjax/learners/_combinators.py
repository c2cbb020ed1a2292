"""Learners built from other learners, with bounds built from theirs."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, is_traced, static
from o2bjax._tally import Largest
from o2bjax.domains import Ball, Domain, Unconstrained
from o2bjax.learners._adagrad import AdaGradNorm
from o2bjax.learners._base import Learner, checked_init, checked_update
from o2bjax.learners._betting import ONSBetting
from o2bjax.learners._blocks import divided

_PROJECTION_ROUNDINGS = 32  # Rounding alone may move a projected point by this many machine epsilons of its norm.


class _Combinator(Learner):
    @property
    @abc.abstractmethod
    def _parts(self) -> dict[str, Learner]:
        """The inner learners, by field name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._parts:
            self._require_type(name, Learner, "an o2bjax.learners.Learner, such as FreeGrad()")

    def _require_unconstrained(self, *names: str) -> None:
        for name in names:
            if not isinstance(self._parts[name].feasible_set, Unconstrained):
                kind = type(self).__name__
                raise ValueError(
                    f"{kind}: {name} must learn on all of space, but stays in {self._parts[name].feasible_set}. "
                    f"To stay in a domain, use Constrained({kind}(...), domain)."
                )

    @property
    def _accepts_growing_bound(self) -> bool:
        return all(part._accepts_growing_bound for part in self._parts.values())

    @property
    def has_penalty(self) -> bool:
        return any(part.has_penalty for part in self._parts.values())

    def check_start(self, x0: PyTree) -> None:
        for part in self._parts.values():
            part.check_start(x0)

    @property
    def has_regret_bound(self) -> bool:
        return all(part._bounds_linearised_regret for part in self._parts.values())

    def regret_bound(self, state: Any, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        return self._combined_bound(state, totals, x0, nx.widen(comparator))

    @abc.abstractmethod
    def _combined_bound(self, state: Any, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        """`regret_bound`, once every part is known to bound its linearised regret."""


class SumState(NamedTuple):
    step: Array
    first: Any
    second: Any


class Sum(_Combinator):
    """Adds two learners' moves from the start (Cutkosky 2019): play `x0 + (a − x0) + (b − x0)`.

    Both get every gradient. The bound is the better learner's plus the other's bound against the start. For a
    bettor that is only its initial wealth, so a sum of bettors is as good as the best of them.

    Attributes:
        first: Plays a. It must have no domain.
        second: Plays b. It must have no domain.
    """

    first: Learner
    second: Learner

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_unconstrained("first", "second")

    @property
    def _parts(self) -> dict[str, Learner]:
        return {"first": self.first, "second": self.second}

    def init(self, x0: PyTree) -> SumState:
        return SumState(nx.zero_count(), checked_init(self.first, x0), checked_init(self.second, nx.zeros_like(x0)))

    def iterate(self, state: SumState) -> PyTree:
        return nx.add_scaled(nx.widen(self.first.iterate(state.first)), 1, self.second.iterate(state.second))

    def update(self, state: SumState, grad: PyTree, weight: Scalar = 1.0) -> SumState:
        first, second = self.first.update(state.first, grad, weight), self.second.update(state.second, grad, weight)
        return SumState(state.step + 1, first, second)

    def hint(self, state: SumState, guess: PyTree) -> SumState:
        return SumState(state.step, self.first.hint(state.first, guess), self.second.hint(state.second, guess))

    def _with_bound(self, state: SumState, bound: Array) -> SumState:
        first, second = self.first._with_bound(state.first, bound), self.second._with_bound(state.second, bound)
        return SumState(state.step, first, second)

    @property
    def coordinatewise(self) -> bool:
        return self.first.coordinatewise and self.second.coordinatewise

    def bound_terms(self, state: SumState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        first = self.first.bound_terms(state.first, grad, weight, x0)
        return first, self.second.bound_terms(state.second, grad, weight, nx.zeros_like(x0))

    def _combined_bound(self, state: SumState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        def split(first_part: PyTree, second_part: PyTree) -> Array:
            first = self.first.regret_bound(state.first, totals[0], x0, first_part)
            return first + self.second.regret_bound(state.second, totals[1], nx.zeros_like(x0), second_part)

        return jnp.minimum(split(comparator, nx.zeros_like(x0)), split(x0, nx.subtract(comparator, x0)))


class MagnitudeDirectionState(NamedTuple):
    step: Array
    start: PyTree
    magnitude: Any
    direction: Any


class MagnitudeDirection(_Combinator):
    """Learns how far to go and which way separately (Cutkosky and Orabona 2018): play `x0 + m d`.

    With `r = |u − x0|`, the bound is the magnitude's against r plus r times the direction's.

    Attributes:
        magnitude: Plays the number m and gets `⟨g, d⟩`. It must have no domain.
        direction: Plays d and gets g. Its domain must be a ball around 0, normally of radius 1.
    """

    magnitude: Learner = ONSBetting()
    direction: Learner = AdaGradNorm(domain=Ball())

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_unconstrained("magnitude")
        ball = self.direction.feasible_set
        if not isinstance(ball, Ball) or ball.center is not None or ball.axis is not None:
            raise ValueError(
                f"MagnitudeDirection: direction must stay in a Ball with no center or axis, not in {ball}. "
                "Give it domain=Ball(), or use Constrained(direction, Ball())."
            )

    @property
    def _parts(self) -> dict[str, Learner]:
        return {"magnitude": self.magnitude, "direction": self.direction}

    def check_start(self, x0: PyTree) -> None:
        self.magnitude.check_start(0.0)
        self.direction.check_start(x0)

    def init(self, x0: PyTree) -> MagnitudeDirectionState:
        magnitude = checked_init(self.magnitude, jnp.zeros((), nx.wide_dtype(x0)))
        direction = checked_init(self.direction, nx.zeros_like(x0))
        return MagnitudeDirectionState(nx.zero_count(), nx.widen(x0), magnitude, direction)

    def iterate(self, state: MagnitudeDirectionState) -> PyTree:
        length = self.magnitude.iterate(state.magnitude)
        return nx.add_scaled(state.start, length, self.direction.iterate(state.direction))

    def _along(self, state: MagnitudeDirectionState, grad: PyTree) -> Array:
        return nx.dot(grad, self.direction.iterate(state.direction))

    def _radius(self, state: MagnitudeDirectionState) -> Array:
        return self.direction.feasible_set.diameter(state.start) / 2

    def update(self, state: MagnitudeDirectionState, grad: PyTree, weight: Scalar = 1.0) -> MagnitudeDirectionState:
        magnitude = self.magnitude.update(state.magnitude, self._along(state, grad), weight)
        direction = self.direction.update(state.direction, grad, weight)
        return MagnitudeDirectionState(state.step + 1, state.start, magnitude, direction)

    def hint(self, state: MagnitudeDirectionState, guess: PyTree) -> MagnitudeDirectionState:
        state = state._replace(direction=self.direction.hint(state.direction, guess))
        return state._replace(magnitude=self.magnitude.hint(state.magnitude, self._along(state, guess)))

    def _with_bound(self, state: MagnitudeDirectionState, bound: Array) -> MagnitudeDirectionState:
        magnitude = self.magnitude._with_bound(state.magnitude, bound * self._radius(state))
        return state._replace(magnitude=magnitude, direction=self.direction._with_bound(state.direction, bound))

    def bound_terms(self, state: MagnitudeDirectionState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        along = self._along(state, grad)
        magnitude = self.magnitude.bound_terms(state.magnitude, along, weight, jnp.zeros_like(along))
        return magnitude, self.direction.bound_terms(state.direction, grad, weight, nx.zeros_like(x0))

    def _combined_bound(self, state: MagnitudeDirectionState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        u = nx.subtract(comparator, x0)
        length = nx.norm(u) / self._radius(state)
        direction = self.direction.regret_bound(state.direction, totals[1], nx.zeros_like(x0), divided(u, length))
        magnitude = self.magnitude.regret_bound(state.magnitude, totals[0], jnp.zeros_like(length), length)
        return magnitude + jnp.where(length == 0, 0, length * direction)


def _rounding_at(point: PyTree) -> Array:
    """A distance that projecting a point near `point` may produce by rounding alone."""
    length = jnp.sqrt(jax.lax.stop_gradient(nx.dot(point, point)))
    return _PROJECTION_ROUNDINGS * jnp.finfo(nx.wide_dtype(point)).eps * length


def _without_outward_push(grad: PyTree, proposed: PyTree, played: PyTree) -> PyTree:
    """`grad` less any part that would drive `proposed` further from its projection `played`."""
    outward = nx.subtract(proposed, played)
    distance = nx.norm(outward)
    normal = divided(outward, jnp.where(distance > _rounding_at(played), distance, 0))
    return nx.add_scaled(nx.widen(grad), -jnp.minimum(nx.dot(grad, normal), 0), normal)


class ConstrainedState(NamedTuple):
    step: Array
    inner: Any


class Constrained(_Combinator):
    """Keeps any learner in a domain, and keeps its bound (Cutkosky and Orabona 2018; Cutkosky 2020).

    It plays `x = Π(z)` for the learner's point z. With n the unit vector along `z − x`, the learner gets
    `g − min(⟨g, n⟩, 0) n`, which is g without the part that pushes z further out. On a box each coordinate is
    treated alone. This never lengthens a gradient, nor on a box any of its entries.

    Attributes:
        learner: It may have a domain of its own, which must enclose `domain`.
        domain: The set to stay in.
    """

    learner: Learner
    domain: Domain

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_domain()

    @property
    def _parts(self) -> dict[str, Learner]:
        return {"learner": self.learner}

    def check_start(self, x0: PyTree) -> None:
        super().check_start(x0)
        self.domain.check_start(x0)
        inner = self.learner.feasible_set
        if (
            not isinstance(inner, Unconstrained)
            and not is_traced((inner, self.domain))
            and not inner.encloses(self.domain, x0)
        ):
            raise ValueError(
                f"Constrained: the learner stays in {inner}, which does not enclose {self.domain}, so it "
                "cannot reach every point of that set. Give it a larger domain, or none."
            )

    def init(self, x0: PyTree) -> ConstrainedState:
        self.check_start(x0)
        return ConstrainedState(nx.zero_count(), checked_init(self.learner, self.domain.project(nx.widen(x0))))

    def iterate(self, state: ConstrainedState) -> PyTree:
        return self.domain.project(self.learner.iterate(state.inner))

    def _inner_gradient(self, state: ConstrainedState, grad: PyTree) -> PyTree:
        proposed, played = self.learner.iterate(state.inner), self.iterate(state)
        if self.domain.separable:
            return jax.tree.map(lambda g, z, x: jnp.where(g * jnp.sign(z - x) < 0, 0, g), grad, proposed, played)
        return _without_outward_push(grad, proposed, played)

    @property
    def takes_value(self) -> bool:
        return super().takes_value and self.learner.takes_value

    def update(
        self, state: ConstrainedState, grad: PyTree, weight: Scalar = 1.0, value: Scalar | None = None
    ) -> ConstrainedState:
        inner = checked_update(self.learner, state.inner, self._inner_gradient(state, grad), weight, value)
        return ConstrainedState(state.step + 1, inner)

    def hint(self, state: ConstrainedState, guess: PyTree) -> ConstrainedState:
        return state._replace(inner=self.learner.hint(state.inner, guess))

    def _with_bound(self, state: ConstrainedState, bound: Array) -> ConstrainedState:
        return state._replace(inner=self.learner._with_bound(state.inner, bound))

    def bound_terms(self, state: ConstrainedState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        displaced = jnp.where(state.step == 0, nx.norm(nx.subtract(self.learner.iterate(state.inner), x0)), 0)
        return self.learner.bound_terms(state.inner, self._inner_gradient(state, grad), weight, x0), displaced

    def _combined_bound(self, state: ConstrainedState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        inner_totals, displaced = totals
        bound = self.learner.regret_bound(state.inner, inner_totals, x0, comparator)
        if isinstance(self.learner.feasible_set, Unconstrained):
            return bound
        # `check_start` cannot see traced domains, so what the bound needs of the two is checked again.
        is_covered = self.learner.feasible_set.contains(comparator) & (displaced <= _rounding_at(x0))
        return jnp.where(is_covered, bound, jnp.inf)


class GrowingBall(NamedTuple):
    center: PyTree
    squared_radius: nx.CompensatedSum


class ClippedState(NamedTuple):
    step: Array
    inner: Any
    largest: Array
    """The largest norm of a weighted gradient so far, or the first guess if that is larger."""
    ball: GrowingBall | None


class Clipped(_Combinator):
    """Removes the need to know a gradient bound (Cutkosky 2019).

    The learner is told h before the round and gets `g min(1, h/|g|)`. Then `h ← max(h, |g|)`.
    The bound is the learner's plus `(h − h_1) max|x_t − u|`. On all of space that maximum is measured and not
    guaranteed, unless `growing_ball` is set.

    Attributes:
        learner: One that accepts a growing bound: `FreeGrad`, alone or inside other combinators.
        gradient_bound: h_1, a first guess. Too small a guess costs a logarithm, and too large a one a factor.
        growing_ball: Stay within `√B` of the start, where `B = Σ|g|/h` is at most T. With `r = |u − x0|`, the
            price of clipping is then at most `h (√B + 2r + r³)`.
    """

    learner: Learner
    gradient_bound: Scalar = 1.0
    growing_ball: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("gradient_bound")
        self._require_type("growing_ball", bool, "True or False")
        if not self.learner._accepts_growing_bound:
            raise ValueError(
                f"Clipped: the learner must accept a growing gradient bound, and {self.learner} is built around "
                "a fixed one. Use Clipped(FreeGrad())."
            )

    @property
    def _parts(self) -> dict[str, Learner]:
        return {"learner": self.learner}

    @property
    def feasible_set(self) -> Domain:
        return self.learner.feasible_set

    def init(self, x0: PyTree) -> ClippedState:
        largest = jnp.array(self.gradient_bound, nx.wide_dtype(x0))
        inner, ball = self.learner._with_bound(self.learner.init(x0), largest), None
        if self.growing_ball:
            ball = GrowingBall(nx.widen(self.learner.iterate(inner)), nx.CompensatedSum.zero(dtype=largest.dtype))
        return ClippedState(nx.zero_count(), inner, largest, ball)

    def iterate(self, state: ClippedState) -> PyTree:
        proposed = self.learner.iterate(state.inner)
        if state.ball is None:
            return proposed
        offset = nx.subtract(proposed, state.ball.center)
        distance, radius = nx.norm(offset), nx.sqrt(state.ball.squared_radius.value)
        return nx.add_scaled(state.ball.center, jnp.where(distance > radius, nx.divide(radius, distance), 1), offset)

    def _inner_gradient(self, state: ClippedState, grad: PyTree, length: Array) -> PyTree:
        clipped = divided(nx.widen(grad), jnp.maximum(length / state.largest, 1))
        if state.ball is None:
            return clipped
        return _without_outward_push(clipped, self.learner.iterate(state.inner), self.iterate(state))

    def update(self, state: ClippedState, grad: PyTree, weight: Scalar = 1.0) -> ClippedState:
        length, ball = weight * nx.norm(grad), state.ball
        largest = jnp.maximum(state.largest, length).astype(state.largest.dtype)
        inner = self.learner.update(state.inner, self._inner_gradient(state, grad, length), weight)
        if ball is not None:
            ball = ball._replace(squared_radius=ball.squared_radius.add(length / largest))
        return ClippedState(state.step + 1, self.learner._with_bound(inner, largest), largest, ball)

    def hint(self, state: ClippedState, guess: PyTree) -> ClippedState:
        return state._replace(inner=self.learner.hint(state.inner, guess))

    def bound_terms(self, state: ClippedState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        clipped = self._inner_gradient(state, grad, weight * nx.norm(grad))
        farthest = Largest(nx.norm(nx.subtract(self.iterate(state), x0)))
        return self.learner.bound_terms(state.inner, clipped, weight, x0), farthest

    def _combined_bound(self, state: ClippedState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        (inner_totals, farthest), distance = totals, nx.norm(nx.subtract(comparator, x0))
        bound = self.learner.regret_bound(state.inner, inner_totals, x0, comparator)
        if state.ball is not None:
            return bound + state.largest * (nx.sqrt(state.ball.squared_radius.value) + 2 * distance + distance**3)
        reach = jnp.minimum(farthest + distance, self.feasible_set.diameter(x0))
        return bound + (state.largest - self.gradient_bound) * reach

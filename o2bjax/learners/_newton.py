"""The online Newton step, whose regret on exp-concave losses is logarithmic."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain, Simplex, Unconstrained
from o2bjax.learners._base import Learner

_LARGEST_DIMENSION = 1 << 13  # The d × d factor then takes 256 MiB in float32.
_PROJECTION_ROUNDS = 32  # This limits the time of a projection. The bound pays for any error that is left.
_PROJECTION_LENGTHS = 6  # Each round tries this many lengths of its step, each a quarter of the last.
_PROJECTION_ROUNDINGS = 4  # An error within this many machine epsilons of its terms cannot be reduced.


class NewtonState(NamedTuple):
    step: Array
    x: PyTree
    factor: Array
    """B with `B Bᵀ = ε H⁻¹`. Unlike an updated inverse, that product cannot lose definiteness."""
    log_determinant: nx.CompensatedSum
    """ln det(H/ε)."""
    projection_error: Array
    """By how much `x` misses the optimality condition of the last projection."""


class OnlineNewtonStep(Learner):
    """The online Newton step (Hazan, Agarwal and Kale 2007): `x ← Π_H(x − H⁻¹g/γ)`, with `H = εI + Σ g gᵀ`.

    The bound is `γε|u − x0|²/2 + ln det(H/ε)/(2γ)`, which grows as `d ln T`. It controls `Σ (r − γr²/2)` for
    `r = ⟨g, x − u⟩`. That is at least the true regret if the weighted losses are κ-exp-concave and
    `γ ≤ ½ min(κ, 1/(GD))`. The argument needs gradients taken at the iterates, so the logarithmic rate holds
    in `classic` and does not survive `anytime` or `schedule_free`.

    This is not the portfolio algorithm of the same name, which is `PortfolioNewtonStep`.

    Memory is d², and d is limited to 8,192. The projection in the norm of H is iterative, and the bound includes
    any error that it leaves.

    Attributes:
        step_size: 1/γ. The default is the formula above, which needs a domain of diameter D.
        domain: The set to stay in; all of space by default.
        gradient_bound: G, for the default step size. With larger gradients the bound still holds, but what it
            controls may be less than the true regret.
        exp_concavity: κ, for the default step size.
        regularization: ε. The default is `1/(γD)²`, or 1 on an unbounded domain.
    """

    step_size: Scalar | None = None
    domain: Domain | None = None
    gradient_bound: Scalar = 1.0
    exp_concavity: Scalar = 1.0
    regularization: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("gradient_bound", "exp_concavity")
        self._require_positive(*(name for name in ("step_size", "regularization") if getattr(self, name) is not None))
        if self.step_size is None and not self.feasible_set.bounded:
            raise ValueError("OnlineNewtonStep: give a step_size, or a bounded domain to derive one from")

    def _constants(self, like: PyTree) -> tuple[Array, Array]:
        """γ and ε."""
        diameter = self.feasible_set.diameter(like)
        if self.step_size is None:
            gamma = 0.5 / jnp.maximum(1 / self.exp_concavity, self.gradient_bound * diameter)
        else:
            gamma = 1 / jnp.asarray(self.step_size)
        if self.regularization is not None:
            return gamma, jnp.asarray(self.regularization)
        usable = jnp.isfinite(diameter) & (diameter > 0)
        return gamma, jnp.where(usable, gamma * jnp.where(usable, diameter, 1), 1) ** -2

    def init(self, x0: PyTree) -> NewtonState:
        x = self.feasible_set.project(nx.widen(x0))
        size, dtype = nx.flat(x).size, nx.wide_dtype(x)
        if size > _LARGEST_DIMENSION:
            raise ValueError(
                f"OnlineNewtonStep keeps a d × d matrix and takes at most d = {_LARGEST_DIMENSION}, got {size}. "
                "Use a first-order learner, such as AdaGrad."
            )
        return NewtonState(
            nx.zero_count(), x, jnp.eye(size, dtype=dtype), nx.CompensatedSum.zero(dtype=dtype), jnp.zeros(size, dtype)
        )

    def iterate(self, state: NewtonState) -> PyTree:
        return state.x

    def update(self, state: NewtonState, grad: PyTree, weight: Scalar = 1.0) -> NewtonState:
        (gamma, epsilon), (x, unravel) = self._constants(state.x), ravel_pytree(state.x)
        factor, image, length = _with_gradient(state.factor, weight * nx.flat(grad) / jnp.sqrt(epsilon))
        stretch = nx.hypot(1.0, length)
        log_determinant = state.log_determinant.add(2 * jnp.log1p(length * (length / (1 + stretch))))
        # This is x − H⁻¹g/γ, with the new H.
        target = (x - image / (stretch * gamma * jnp.sqrt(epsilon))).astype(x.dtype)

        error = state.projection_error
        if not isinstance(self.feasible_set, Unconstrained):
            # Scaling the norm does not change the projection, and a determinant of 1 avoids overflow and underflow.
            balanced = factor * jnp.exp(log_determinant.value / (2 * x.size))
            target, error = _project_in_norm(lambda v: nx.flat(self.feasible_set.project(unravel(v))), balanced, target)
        return NewtonState(state.step + 1, unravel(target), factor, log_determinant, error)

    def bound_terms(self, state: NewtonState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        g, offset = weight * nx.flat(grad), nx.flat(nx.subtract(state.x, x0))
        residual = state.projection_error
        if not isinstance(self.feasible_set, Unconstrained):
            residual = jnp.linalg.solve(state.factor.T, jnp.linalg.solve(state.factor, residual))
        return {"squares": square_terms(g, offset), "projection": (nx.dot(residual, offset), residual)}

    def regret_bound(self, state: NewtonState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        (gamma, epsilon), u = self._constants(x0), nx.flat(nx.subtract(comparator, x0))
        at_start, slope = totals["projection"]
        inexactness = jnp.maximum(at_start - nx.dot(slope, u), 0)
        return gamma * epsilon * (nx.dot(u, u) / 2 + inexactness) + state.log_determinant.value / (2 * gamma)

    def bounded_regret(
        self, regret: Array, state: NewtonState, totals: PyTree, x0: PyTree, comparator: PyTree
    ) -> Array:
        (gamma, _), u = self._constants(x0), nx.flat(nx.subtract(comparator, x0))
        return regret - gamma / 2 * sum_of_squares(totals["squares"], u)


class PortfolioNewtonState(NamedTuple):
    step: Array
    x: PyTree
    factor: Array
    """B with `B Bᵀ = (I + Σ e eᵀ)⁻¹`, where `e = ∇ − 1`."""
    total: Array
    """`Σ e`."""
    start: Array


class PortfolioNewtonStep(Learner):
    """The portfolio algorithm of Agarwal, Hazan, Kale and Schapire (2006), for the loss `−log⟨x, relatives⟩`.

    With ∇ the gradient of each period's log-return, `A = I + Σ ∇∇ᵀ` and `b = (1 + 1/β) Σ ∇`, it plays `δ A⁻¹b`,
    projected on the simplex in the norm of A. `OnlineNewtonStep` takes a step from its last point, and always toward
    the assets that have gained. This one solves afresh from all the periods, and follows the gains only if
    `δ (1 + 1/β) > 1`. At the defaults, which are those of the paper's experiments, it leans *against* them. So it
    does well where prices revert, and it has no regret bound. The paper starts from equal weights. From any other
    start, the identity in A pulls toward that start.

    Attributes:
        beta: β.
        delta: δ.
        mixing: The share of equal weights that is mixed into each portfolio after the first.
    """

    beta: Scalar = 1.0
    delta: Scalar = 0.125
    mixing: Scalar = 0.0

    def __post_init__(self) -> None:
        self._require_positive("beta", "delta")
        self._require("mixing", lambda share: (share >= 0) & (share <= 1), "from 0 to 1")

    @property
    def feasible_set(self) -> Domain:
        return Simplex()

    def init(self, x0: PyTree) -> PortfolioNewtonState:
        first = OnlineNewtonStep(domain=Simplex()).init(x0)
        start = nx.flat(first.x)
        return PortfolioNewtonState(first.step, first.x, first.factor, jnp.zeros_like(start), start)

    def iterate(self, state: PortfolioNewtonState) -> PyTree:
        return state.x

    def update(self, state: PortfolioNewtonState, grad: PyTree, weight: Scalar = 1.0) -> PortfolioNewtonState:
        (x, unravel), grad = ravel_pytree(state.x), nx.flat(grad)
        # ∇ is close to the all-ones vector, which is constant on the simplex. Subtracting it saves float32's digits.
        excess = nx.cast_like(weight * (nx.dot(grad, x) - grad), x)
        factor, total = _with_gradient(state.factor, excess)[0], state.total + excess
        pull = nx.add_scaled(state.start - 1 / x.size, self.delta * (1 + 1 / self.beta) - 1, total)
        x = _project_in_norm(Simplex().project, factor, nx.matmul(factor, nx.matmul(pull, factor)))[0]
        x = unravel(nx.add_scaled(x, self.mixing, 1 / x.size - x))
        return PortfolioNewtonState(state.step + 1, x, factor, total, state.start)


def _with_gradient(factor: Array, grad: Array) -> tuple[Array, Array, Array]:
    """Potter's square-root update for `H ← H + g gᵀ`, where `factor` is B with `B Bᵀ = H⁻¹`.

    It shrinks B along the whitened gradient `w = Bᵀg`, and also returns `B w/√(1 + |w|²)` and |w|.
    """
    whitened = nx.matmul(grad, factor)
    stretch = nx.hypot(1.0, length := nx.norm(whitened))
    image = nx.matmul(factor, whitened) * (1 / stretch)
    return (factor - jnp.outer(image, whitened) * (1 / (1 + stretch))).astype(factor.dtype), image, length


def square_terms(g: Array, offset: Array) -> tuple[Array, Array, Array]:
    """One round's `⟨g, offset − u⟩²` as a quadratic in u, which can be added up before u is known."""
    loss = nx.dot(g, offset)
    return loss * loss, loss * g, jnp.outer(g, g)


def sum_of_squares(totals: tuple[Array, Array, Array], u: Array) -> Array:
    """`Σ ⟨g, offset − u⟩²`, from the totals of `square_terms`."""
    constant, linear, quadratic = totals
    return constant + nx.dot(nx.matmul(quadratic, u) - 2 * linear, u)


def _project_in_norm(project: Callable[[Array], Array], factor: Array, target: Array) -> tuple[Array, Array]:
    """The feasible point nearest to `target` in the norm of `(factor factorᵀ)⁻¹`, and its optimality error.

    A point w stands for the feasible point Π(w) and the normal w − Π(w) there, which turns optimality into one
    equation (Robinson 1992). Damped Newton steps solve it with the Euclidean Π alone, so for every domain.
    """

    def solve() -> tuple[Array, Array]:
        metric = nx.matmul(factor, factor.T)
        step_lengths = 0.25 ** jnp.arange(_PROJECTION_LENGTHS, dtype=target.dtype)

        def error(w: Array) -> Array:
            feasible = project(w)
            return feasible - target + nx.matmul(metric, w - feasible)

        def refine(w: Array) -> tuple[Array, Array]:
            candidates = w[None] - jnp.outer(step_lengths, jnp.linalg.solve(jax.jacfwd(error)(w), error(w)))
            errors = jnp.square(jax.vmap(error)(candidates)).sum(axis=1)
            best = candidates[jnp.argmin(errors)]
            terms = jnp.abs(target).max() + nx.matmul(jnp.abs(metric), jnp.abs(w)).max()
            rounding = _PROJECTION_ROUNDINGS * jnp.finfo(w.dtype).eps * terms
            # If the system is singular the point stays, and the regret bound accounts for the remaining error.
            return jnp.where(jnp.isfinite(errors.min()), best, w), errors.min() > w.size * rounding**2

        # Reverse mode needs a fixed number of iterations, so those after convergence do nothing.
        def turn(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return jax.lax.cond(carry[1], refine, lambda w: (w, carry[1]), carry[0])

        w, _ = jax.lax.fori_loop(0, _PROJECTION_ROUNDS, turn, (target, is_outside))
        return project(w), error(w)

    is_outside = jnp.any(project(target) != target)
    return jax.lax.cond(is_outside, solve, lambda: (target, jnp.zeros_like(target)))

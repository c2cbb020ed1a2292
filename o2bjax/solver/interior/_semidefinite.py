"""Semidefinite constraints, with the direction of Helmberg, Rendl, Vanderbei and Wolkowicz (1996)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from o2bjax.solver.interior._mehrotra import Pairs, Term


class Semidefinite(Term):
    """The constraints that each symmetric matrix of a stack has no negative eigenvalue."""

    def __init__(self, count: int) -> None:
        """`count` is the number of eigenvalues."""
        self.count = count

    def start(self, arguments: Array, barrier: Array, margin: Array) -> Pairs:
        """Pairs whose products are `barrier`. `margin` is how far the arguments are likely to move."""
        slack = arguments + jnp.eye(arguments.shape[-1]) * margin * arguments.shape[-1] ** 0.5
        return Pairs(slack, barrier * _inverse(slack))

    def slopes(self, pairs: Pairs) -> Array:
        return -pairs.dual

    def curvature(self, pairs: Pairs, rows: Array) -> Array:
        left, right = _inverse_root(pairs.slack), jnp.linalg.cholesky(pairs.dual)
        scaled = jnp.einsum("sij,sjkd,skl->sild", left, rows, right).reshape(-1, rows.shape[-1])
        return scaled.T @ scaled

    def aim(
        self, pairs: Pairs, arguments: Array, barrier: Array, predictor: Pairs
    ) -> tuple[Array, Callable[[Array], Pairs]]:
        inverse, residual = _inverse(pairs.slack), arguments - pairs.slack
        # A step that only refines must keep the multiplier exactly, which a product with the inverse would not.
        is_kept = jnp.all(predictor.slack == -pairs.slack)
        second_order = jnp.where(is_kept, -predictor.dual, inverse @ predictor.slack @ predictor.dual)
        aimed = barrier * inverse - _symmetric(inverse @ residual @ pairs.dual + second_order)

        def follow(movement: Array) -> Pairs:
            return Pairs(residual + movement, aimed - pairs.dual - _symmetric(inverse @ movement @ pairs.dual))

        return -aimed, follow

    def outward(self, pairs: Pairs, step: Pairs) -> Array:
        roots = _inverse_root(jnp.concatenate(pairs))
        return -jnp.linalg.eigvalsh(roots @ jnp.concatenate(step) @ roots.mT).min()


def _symmetric(matrices: Array) -> Array:
    return (matrices + matrices.mT) / 2


def _inverse_root(matrices: Array) -> Array:
    identities = jnp.broadcast_to(jnp.eye(matrices.shape[-1]), matrices.shape)
    return solve_triangular(jnp.linalg.cholesky(matrices), identities, lower=True)


def _inverse(matrices: Array) -> Array:
    root = _inverse_root(matrices)
    return _symmetric(root.mT @ root)

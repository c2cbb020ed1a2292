"""Second-order cone constraints, with the scaling of Nesterov and Todd (1997)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from o2bjax.solver.interior._mehrotra import Pairs, Term

_INSIDE = 1e-6  # The first slack is inside its cone by this share, so that rounding cannot put it on the boundary.


class Cones(Term):
    """The constraints that each row (head, tail) of the arguments has `head ≥ |tail|`."""

    def __init__(self, count: int) -> None:
        self.count = count

    def start(self, arguments: Array, barrier: Array, margin: Array) -> Pairs:
        """Pairs whose products are `barrier`. `margin` is how far the arguments are likely to move."""
        slack = arguments.at[:, :1].max(_tail_length(arguments) * (1 + _INSIDE) + margin.max(axis=1, keepdims=True))
        return Pairs(slack, barrier * _reflected(slack) / _size(slack) ** 2)

    def slopes(self, pairs: Pairs) -> Array:
        return -pairs.dual

    def curvature(self, pairs: Pairs, rows: Array) -> Array:
        axis, stretch = _scaling(pairs)
        scaled = (_boosted(_reflected(axis)[..., None], rows) / stretch[..., None]).reshape(-1, rows.shape[-1])
        return scaled.T @ scaled

    def aim(
        self, pairs: Pairs, arguments: Array, barrier: Array, predictor: Pairs
    ) -> tuple[Array, Callable[[Array], Pairs]]:
        axis, stretch = _scaling(pairs)

        def unscaled(vectors: Array) -> Array:
            return _boosted(_reflected(axis), vectors) / stretch

        point, residual = unscaled(pairs.slack), arguments - pairs.slack
        second_order = _product(unscaled(predictor.slack), _boosted(axis, predictor.dual) * stretch)
        wanted = (-_product(point, point) - second_order).at[:, 0].add(barrier)
        change = unscaled(_quotient(wanted, point) - unscaled(residual))
        return -pairs.dual - change, lambda movement: Pairs(residual + movement, change - unscaled(unscaled(movement)))

    def outward(self, pairs: Pairs, step: Pairs) -> Array:
        points, steps = jnp.concatenate(pairs), jnp.concatenate(step)
        relative = _boosted(_reflected(points) / _size(points), steps) / _size(points)
        return jnp.max(_tail_length(relative) - relative[:, :1])


def _scaling(pairs: Pairs) -> tuple[Array, Array]:
    """The Nesterov-Todd scaling: the rotation and the factor that map the slack and the multiplier to one point."""
    slack, dual = (each / _size(each) for each in pairs)
    return (slack + _reflected(dual)) / jnp.sqrt(2 + 2 * _dots(slack, dual)), jnp.sqrt(
        _size(pairs.slack) / _size(pairs.dual)
    )


def _dots(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=1, keepdims=True)


def _tail_length(a: Array) -> Array:
    return jnp.sqrt(_dots(a[:, 1:], a[:, 1:]))


def _reflected(a: Array) -> Array:
    return jnp.where(jnp.arange(a.shape[1]) > 0, -a, a)


def _size(a: Array) -> Array:
    return jnp.sqrt((a[:, :1] - _tail_length(a)) * (a[:, :1] + _tail_length(a)))


def _boosted(axis: Array, a: Array) -> Array:
    """`a` under the hyperbolic rotation that takes (1, 0) to `axis`."""
    along = _dots(axis[:, 1:], a[:, 1:])
    tail = a[:, 1:] + (a[:, :1] + along / (1 + axis[:, :1])) * axis[:, 1:]
    return jnp.concatenate([axis[:, :1] * a[:, :1] + along, tail], axis=1)


def _product(a: Array, b: Array) -> Array:
    """The Jordan product."""
    return jnp.concatenate([_dots(a, b), a[:, :1] * b[:, 1:] + b[:, :1] * a[:, 1:]], axis=1)


def _quotient(c: Array, a: Array) -> Array:
    """The b whose `_product` with `a` is `c`."""
    head = _dots(_reflected(a), c) / _size(a) ** 2
    return jnp.concatenate([head, (c[:, 1:] - head * a[:, 1:]) / a[:, :1]], axis=1)

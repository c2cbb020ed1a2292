"""One step of Mehrotra's (1992) predictor-corrector method, for a quadratic plus terms of linear arguments.

The caller owns the unknowns and Newton's equations, so it can solve those in the way that suits its problem.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from o2bjax import _numerics as nx

Values: TypeAlias = Any  # These are NumPy or JAX arrays.

_TO_THE_BOUNDARY = 0.99  # A step goes this share of the way, so that slacks and multipliers stay positive.
_LEAST_PREDICTOR = 0.1  # The corrector's second-order term is dropped if the predictor step is shorter than this.


class Pairs(NamedTuple):
    """A term's slacks and multipliers, whose products vanish at the optimum, or a step of them."""

    slack: Values
    dual: Values

    def moved(self, length: Values, step: "Pairs") -> "Pairs":
        return Pairs(self.slack + length * step.slack, self.dual + length * step.dual)


class Term(abc.ABC):
    """A convex function of some arguments, written with inequalities.

    Attributes:
        weights: The weight of each pair in the objective.
        count: The complementarity if every product of a slack and its multiplier were 1.
    """

    weights: Values = 1.0
    count: Values

    def slopes(self, pairs: Pairs) -> Values:
        """The derivatives in the arguments, as the multipliers estimate them."""
        return pairs.dual

    def regularised(self, damping: Values) -> "Term":
        """The term with curvatures below `1/damping`, if it can limit them. That moves no solution."""
        return self

    @abc.abstractmethod
    def aim(
        self, pairs: Pairs, arguments: Values, barrier: Values, predictor: Pairs
    ) -> tuple[Values, Callable[[Values], Pairs]]:
        """Linearises the term's optimality conditions for a Newton step.

        It returns the slopes after a step that leaves the arguments fixed, and a function from a change of the
        arguments to the step of the pairs.
        """

    def outward(self, pairs: Pairs, step: Pairs) -> Values:
        """The inverse of the longest multiple of `step` that keeps the pairs positive."""
        return -nx.namespace(pairs.slack).minimum(step.slack / pairs.slack, step.dual / pairs.dual).min()

    @abc.abstractmethod
    def curvature(self, pairs: Pairs, rows: Values) -> Values:
        """The term's part of the Newton matrix, if its arguments move by `rows @ step`."""


def complementarity(terms: Sequence[Term], pairs: Sequence[Pairs]) -> Values:
    """How far the objective can be above its minimum, once the equations hold."""
    return sum((term.weights * each.slack * each.dual).sum() for term, each in zip(terms, pairs, strict=True))


def mehrotra_step(
    terms: Sequence[Term],
    pairs: Sequence[Pairs],
    arguments: Sequence[Values],
    newton: Callable[[list[Values]], tuple[Values, Sequence[Values]]],
    unknowns: Values,
    least_complementarity: Values = 0.0,
    only_refines: Values = False,
) -> tuple[Values, list[Pairs], Values]:
    """Returns the new unknowns, the new pairs, and the share of a whole step that was taken.

    Args:
        terms: The terms.
        pairs: Their slacks and multipliers.
        arguments: Their arguments at `unknowns`.
        newton: From the terms' slopes, it gives the step of the unknowns and the move of each term's arguments.
        unknowns: The present point.
        least_complementarity: The lowest complementarity to aim for, so that later steps reduce the residuals instead.
        only_refines: Whether to keep the complementarity and only remove the residuals, as in iterative refinement.
    """
    xp, now, count = nx.namespace(unknowns), complementarity(terms, pairs), sum(term.count for term in terms)

    def moved(length: Values, steps: Sequence[Pairs]) -> list[Pairs]:
        return [each.moved(length, step) for each, step in zip(pairs, steps, strict=True)]

    def direction(_: Any, earlier: tuple[Values, ...]) -> tuple[Values, ...]:
        """Computes the predictor on the first call, and the corrector from it on the second."""
        _, predictors, room = earlier
        length = xp.minimum(room, 1)
        centring = xp.minimum(complementarity(terms, moved(length, predictors)) / now, 1) ** 3 * (room > 0)
        barrier, trust = xp.maximum(centring * now, least_complementarity) / count, room > _LEAST_PREDICTOR
        predictors = [each._replace(dual=trust * each.dual) for each in predictors]
        if only_refines is not False:
            unchanged = 0 * barrier, [Pairs(-each.slack, each.dual) for each in pairs]
            barrier, predictors = nx.select(only_refines, unchanged, (barrier, predictors))
        aims = [
            term.aim(each, argument, barrier, predictor)
            for term, each, argument, predictor in zip(terms, pairs, arguments, predictors, strict=True)
        ]
        step, movements = newton([slopes for slopes, _ in aims])
        steps = [follow(movement) for (_, follow), movement in zip(aims, movements, strict=True)]
        outward = (term.outward(*each) for term, *each in zip(terms, pairs, steps, strict=True))
        return step, steps, 1 / functools.reduce(xp.maximum, outward, _TO_THE_BOUNDARY)

    none = unknowns, [Pairs(*map(xp.zeros_like, each)) for each in pairs], xp.zeros(())
    # A loop makes XLA compile the direction once.
    step, steps, room = direction(1, direction(0, none)) if xp is np else jax.lax.fori_loop(0, 2, direction, none)
    length = xp.minimum(_TO_THE_BOUNDARY * room, 1)
    return unknowns + length * step, moved(length, steps), length

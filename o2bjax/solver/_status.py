"""How a search ended, and what to tell the user about it."""

import enum

_PLACES = 100  # A status about `constraints[i]` is encoded as `status + _PLACES * i`.


class Status(enum.IntEnum):
    """How a search ended. A status of `NOT_CONVEX` or higher means that no bound holds."""

    RUNNING = -1
    CONVERGED = 0
    ROUNDING = 1
    OUT_OF_EPOCHS = 2
    STALLED = 3
    TOO_WIDE = 4
    VIOLATED = 5
    NOT_CONVEX = 10
    NO_MINIMUM = 11
    COLLINEAR = 12
    FLAT = 13
    NOT_FINITE = 14
    DIVERGED = 15
    INFEASIBLE = 16
    PENALTY_NOT_CONVEX = 17
    CONSTRAINT_NOT_CONVEX = 18
    NOT_AFFINE = 19


REASONS = {
    Status.ROUNDING: (
        "rounding allows no smaller gap. If the minimum is near 0, {near_zero}. Centre any columns far from 0"
    ),
    Status.OUT_OF_EPOCHS: "it ran out of epochs after {epochs:.0f}. Raise max_epochs, or accept a wider gap",
    Status.STALLED: (
        "further passes have stopped helping. The minimum may not be attained, which a small L2 penalty settles, or "
        "rounding may hide it, as it does with wild values, a wild start or columns far from 0, which you can centre"
        "{in_float64}"
    ),
    Status.TOO_WIDE: (
        "past 1,024 dimensions, a proof needs an L2 penalty or a bounded domain on all but a few coordinates. Pass one "
        "as penalty= or domain=. For a linear model, one of o2bjax.losses needs neither"
    ),
    Status.VIOLATED: (
        "the point violates the constraints, so it may be below their minimum. The gap bounds only how far it is above"
    ),
    Status.NOT_CONVEX: (
        "the loss of some rows lies below one of its own tangents, so it is not convex or its gradient is wrong, "
        "and there is no bound"
    ),
    Status.NO_MINIMUM: (
        "the objective keeps falling as the point grows without limit, so it seems to have no minimum. Add a penalty "
        "or a domain. If the minimum really is that far away, centre and rescale the data or start nearer"
    ),
    Status.COLLINEAR: (
        "the objective still falls along a direction whose slope is lost in rounding, as it does between nearly "
        "collinear columns. Centre and rescale the columns, and take any powers after that"
    ),
    Status.FLAT: (
        "the loss is flat at every point that was tried, near and far, so it is constant or not convex, and there is "
        "no bound. Start nearer to the data"
    ),
    Status.NOT_FINITE: "the loss, a constraint or a gradient is NaN or infinite at the start, or a weight is negative",
    Status.DIVERGED: "method met a NaN or an infinity",
    Status.INFEASIBLE: (
        "the problem is infeasible: no point of the domain is feasible. The constraints that contradict each other are "
        "those with large multipliers. Loosen one of them"
    ),
    Status.PENALTY_NOT_CONVEX: (
        "the Convex penalty lies below one of its own tangents, so it is not convex or its gradient is wrong, "
        "and there is no bound"
    ),
    Status.CONSTRAINT_NOT_CONVEX: (
        "the function of constraints[{place}] lies below one of its own tangents, so it is not convex or its gradient "
        "is wrong, and there is no bound"
    ),
    Status.NOT_AFFINE: (
        "constraints[{place}] is an Equal whose function is not affine, so there is no bound. If the function is "
        "convex, AtMost may give the same answer"
    ),
}


def naming(status: Status, place: int) -> int:
    """Encodes a status that concerns `constraints[place]`."""
    return status + _PLACES * place


def reason_for(number: int, **details: object) -> str | None:
    place, status = divmod(number, _PLACES)
    reason = REASONS.get(Status(status))
    return reason and reason.format(place=place, **details)

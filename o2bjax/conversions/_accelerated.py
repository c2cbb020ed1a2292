"""Acceleration: anytime conversion of an optimistic learner, with the last gradient as its hint."""

from o2bjax._settings import static
from o2bjax.conversions._base import Method
from o2bjax.conversions._interpolated import Hint, Interpolated
from o2bjax.learners import Learner
from o2bjax.weights import Polynomial


class Accelerated(Interpolated):
    """Tells the learner, before each round, to expect the last gradient with the coming round's weight."""

    hint: Hint = static(default=True)


def accelerated(learner: Learner) -> Method:
    """Accelerated conversion (Cutkosky 2019; Joulani, Raj, György and Szepesvári 2020).

    It is `anytime` with `α_t = t` and the hint `α_t g_{t−1}`. For a convex, L-smooth objective whose gradients
    have variance σ², the expected gap falls as `L/T² + σ/√T`. A constant step size must be at most `1/(8L)`
    for that; the adaptive one needs a bounded domain, but neither L nor σ.

    Args:
        learner: One that uses hints, such as `OptimisticOGD` or `OptimisticFTRL`.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.accelerated(o2b.learners.OptimisticOGD(1 / 16))
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=100).x), 1)
        2.0
    """
    return Accelerated(learner, Polynomial(1), 1.0)

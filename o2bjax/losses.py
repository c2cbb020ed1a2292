"""Convex losses of a linear model's score, each with its derivative and its conjugate.

An instance is a loss for `minimize`: it takes `(x, (features, label))` and scores with `⟨x, features⟩`.
Classification losses take the labels −1 and 1, or 0 and 1. Any other is refused, or makes the loss NaN where a run
cannot read it beforehand. The elementwise methods also take NumPy arrays and then stay in NumPy, which is how
certificates get float64.
"""

import abc
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings, is_traced, static

__all__ = [
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Multinomial",
    "Quantile",
    "Squared",
    "SquaredHinge",
    "Tweedie",
]

Values: TypeAlias = Any  # These are NumPy or JAX arrays.

_FURTHEST = 100  # The bisection in `damped_derivative` moves a score by at most this many times its scale.
_ROOT_STEPS = 60  # Newton's method in `Tweedie._score_at` needs fewer steps than this, even where it is slow.
_SHOWN_LABELS = 5
_TINY = 1e-30  # This keeps a logarithm and a quotient finite when a probability, or its change, is 0.
_OPEN_UNIT_INTERVAL = 1e-30, 1 - 1e-7  # A probability in this range has finite log-odds in float32.


def _sign(label: Values) -> Values:
    """+1 for the label 1, −1 for the labels 0 and −1, and NaN for any other."""
    if isinstance(label, np.ndarray) and label.dtype == np.float64 and label.ndim:
        sign = label - (label == 0)
        sign[abs(sign) != 1] = np.nan  # NumPy's `where` is several times slower.
        return sign
    xp = nx.namespace(label)
    with nx.promoting():
        label = xp.asarray(label, xp.result_type(label, np.float32))
    return xp.where(label > 0, 1, -1).astype(label.dtype) + xp.where(label * label == abs(label), 0 * label, np.nan)


def require_labels(loss: Any, data: PyTree) -> None:
    """Refuses `(features, labels)` with other labels than a classification loss takes, if they can be read."""
    labels = data[1] if isinstance(data, tuple | list) and len(data) == 2 else None
    if not (isinstance(loss, Loss) and loss.takes_signs and hasattr(labels, "dtype")) or is_traced(labels):
        return
    if not getattr(labels, "is_fully_addressable", True):
        return
    labels = np.asarray(labels)
    positive, zero, negative = (np.count_nonzero(labels == label) for label in (1, 0, -1))
    if positive + max(zero, negative) + np.count_nonzero(labels != labels) < labels.size:
        found = np.unique(labels).tolist()
        raise ValueError(
            f"{type(loss).__name__} takes the labels -1 and 1, or 0 and 1, but data[1] holds "
            f"{', '.join(map(str, found[:_SHOWN_LABELS]))}{', …' * (len(found) > _SHOWN_LABELS)}. "
            "Say which class is positive, as in labels == 2."
        )


class Loss(Settings, abc.ABC):
    """A convex function φ(score, label) of the score.

    Write a subclass with `jax.numpy`. The estimators evaluate it in float64, and refuse an `offset` with it.
    """

    # The linear solver reads these to choose its method.
    takes_signs: ClassVar[bool] = False  # The labels are −1 and 1.
    is_coupled: ClassVar[bool] = False  # A row has a score for each class, and one loss for them all.
    is_of_residual: ClassVar[bool] = False  # It depends only on the score less a real label.
    is_robust: ClassVar[bool] = False  # It depends only on that residual, and its slope is bounded.
    has_log_link: ClassVar[bool] = False  # The score is the logarithm of the mean.
    is_smooth: ClassVar[bool] = False  # It has a `curvature`, and no straight part that would mislead Newton's method.
    is_piecewise: ClassVar[bool] = False  # It is a `Piecewise`.

    @property
    def is_built_in(self) -> bool:
        """Whether its conjugate and the traits above can be trusted. A user's subclass may have overridden a method."""
        return type(self).__module__.startswith("o2bjax.")

    def __call__(self, x: PyTree, example: tuple[PyTree, Values]) -> jax.Array:
        """The loss of the linear model `x` on one `(features, label)` pair."""
        features, label = example
        with nx.promoting():  # Labels may be integers, or narrower than the point.
            return self.value(nx.dot(x, features), label)

    @abc.abstractmethod
    def value(self, score: Values, label: Values) -> Values:
        """φ, elementwise."""

    @abc.abstractmethod
    def derivative(self, score: Values, label: Values) -> Values:
        """A subgradient of φ in the score."""

    @abc.abstractmethod
    def conjugate(self, slope: Values, label: Values) -> Values:
        """`sup_score slope × score − φ(score)`, which is infinite outside `slope_range`."""

    @abc.abstractmethod
    def slope_range(self, label: Values) -> tuple[Values, Values]:
        """The least and the greatest derivative that φ has."""

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """The q that is a subgradient of φ at `score − damping × (q − previous)`: a proximal step on the conjugate.

        This is the derivative of a smoothed φ. It equals `derivative` once `previous` does, and settles
        on a fractional slope where the score sits on a kink. By default it is found by bisection.
        """
        xp, plain = nx.namespace(score, label), self.derivative(score, label)
        # The derivative of an exponential loss can overflow, so the bracket is clipped to a finite width.
        furthest = _FURTHEST * (1 + abs(score) + abs(label)) / (damping + xp.finfo(plain.dtype).tiny ** 0.5)
        near, far = previous + 0 * score, xp.clip(plain, previous - furthest, previous + furthest)

        def halve(_: Any, ends: tuple[Values, Values]) -> tuple[Values, Values]:
            middle = (ends[0] + ends[1]) / 2
            is_short = (self.derivative(score - damping * (middle - previous), label) > middle) == (plain > previous)
            return xp.where(is_short, middle, ends[0]), xp.where(is_short, ends[1], middle)

        halvings = xp.finfo(far.dtype).nmant
        if xp is jnp:
            return jax.lax.fori_loop(0, halvings, halve, (near, far))[1]
        for number in range(halvings):
            near, far = halve(number, (near, far))
        return far

    def curvature(self, score: Values, label: Values, slope: Values) -> Values:
        """The second derivative in the score, given the first. A loss of your own needs none."""
        raise NotImplementedError

    def _inside(self, slope: Values, label: Values, conjugate: Values) -> Values:
        """`conjugate` where the slope is in `slope_range`, and infinity elsewhere."""
        lowest, highest = self.slope_range(label)
        return nx.namespace(conjugate).where((slope >= lowest) & (slope <= highest), conjugate, np.inf)


class Piecewise(Loss):
    """`max q (score − target) − dead_zone |q| − smoothing q²/2` over the slopes q in `slope_range`."""

    is_piecewise = True
    smoothing: ClassVar[float] = 0.0

    def pieces(self, label: Values) -> list[tuple[Values, Values, Values]]:
        """The loss as a sum of terms with no dead zone, each given by its target and its least and greatest slope."""
        return [(self._target(label), *self.slope_range(label))]

    def distance_to_kink(self, score: Values, label: Values) -> Values:
        """How far the score is from where the loss stops being straight. It is negative on a curved part."""
        return abs(abs(score - self._target(label)) - self._dead_zone)

    def curvature(self, score: Values, label: Values, slope: Values) -> Values:
        lowest, highest = self.slope_range(label)
        return ((slope > lowest) & (slope < highest)) * (self.smoothing and 1 / self.smoothing)

    @property
    def _dead_zone(self) -> Scalar:
        return 0.0

    def _target(self, label: Values) -> Values:
        return label

    def _beyond_dead_zone(self, residual: Values) -> Values:
        return residual

    def value(self, score: Values, label: Values) -> Values:
        if not self.smoothing and nx.namespace(score, label) is np:
            residual, (lowest, highest) = self._beyond_dead_zone(score - self._target(label)), self.slope_range(label)
            return np.maximum(lowest * residual, highest * residual)  # NumPy's `where` is several times slower.
        slope = self.derivative(score, label)  # This q attains the maximum, so `jax.grad` gives it back.
        return slope * (self._beyond_dead_zone(score - self._target(label)) - self.smoothing * slope / 2)

    def derivative(self, score: Values, label: Values) -> Values:
        if self.smoothing:
            return self.damped_derivative(score, label, 0.0, 0.0)
        xp, (lowest, highest) = nx.namespace(score, label), self.slope_range(label)
        residual = self._beyond_dead_zone(score - self._target(label))
        return xp.where(residual > 0, highest, xp.where(residual < 0, lowest, 0 * residual))

    def conjugate(self, slope: Values, label: Values) -> Values:
        inside = slope * self._target(label) + self._dead_zone * abs(slope) + self.smoothing * slope**2 / 2
        return self._inside(slope, label, inside)

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        residual = self._beyond_dead_zone(score - self._target(label) + damping * previous)
        return nx.namespace(residual).clip(residual / (self.smoothing + damping), *self.slope_range(label))


def _against_label(label: Values, steepest: float) -> tuple[Values, Values]:
    """The range of slopes that have the opposite sign to the label, and at most this size."""
    xp, sign = nx.namespace(label), _sign(label)
    if xp is np and steepest == 1:
        return np.minimum(-sign, 0), np.maximum(-sign, 0)
    return xp.where(sign > 0, -steepest, 0 * sign), xp.where(sign > 0, 0 * sign, steepest)


class Hinge(Piecewise):
    """`max(1 − label × score, 0)`."""

    takes_signs = True

    def _target(self, label: Values) -> Values:
        return _sign(label)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, 1.0)


class SquaredHinge(Hinge):
    """`max(1 − label × score, 0)²`."""

    smoothing = 0.5

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, np.inf)

    def distance_to_kink(self, score: Values, label: Values) -> Values:
        return _sign(label) * score - 1


class Squared(Piecewise):
    """`(score − label)²/2`."""

    is_of_residual = is_smooth = True
    smoothing = 1.0

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -np.inf, np.inf


class Huber(Piecewise):
    """The squared loss for residuals up to `epsilon`, continued linearly (Huber 1964)."""

    epsilon: Scalar = 0.1
    is_of_residual = is_robust = True
    smoothing = 1.0

    def __post_init__(self) -> None:
        self._require_positive("epsilon")

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -self.epsilon, self.epsilon

    def distance_to_kink(self, score: Values, label: Values) -> Values:
        return abs(score - label) - self.epsilon


class EpsilonInsensitive(Piecewise):
    """`max(|score − label| − epsilon, 0)`."""

    epsilon: Scalar = 0.1
    is_of_residual = is_robust = True

    def __post_init__(self) -> None:
        self._require_non_negative("epsilon")

    @property
    def _dead_zone(self) -> Scalar:
        return self.epsilon

    def _beyond_dead_zone(self, residual: Values) -> Values:
        return residual - nx.namespace(residual).clip(residual, -self.epsilon, self.epsilon)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -1.0, 1.0

    def pieces(self, label: Values) -> list[tuple[Values, Values, Values]]:
        return [(label + self.epsilon, 0.0, 1.0), (label - self.epsilon, -1.0, 0.0)]


class Quantile(Piecewise):
    """The pinball loss, whose minimiser is the labels' `quantile`."""

    quantile: Scalar = 0.5
    is_of_residual = is_robust = True

    def __post_init__(self) -> None:
        self._require("quantile", lambda q: (q > 0) & (q < 1), "between 0 and 1")

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -self.quantile, 1 - self.quantile


class Logistic(Loss):
    """`log(1 + exp(−label × score))`."""

    takes_signs = is_smooth = True

    def value(self, score: Values, label: Values) -> Values:
        error = -_sign(label) * score
        if nx.namespace(error) is jnp:
            return jnp.logaddexp(0, error)
        return np.maximum(error, 0) + np.log1p(np.exp(-abs(error)))  # NumPy's `logaddexp` is several times slower.

    def derivative(self, score: Values, label: Values) -> Values:
        sign = _sign(label)
        if nx.namespace(score, label) is jnp:
            return -sign * jax.nn.sigmoid(-sign * score)
        with np.errstate(over="ignore"):
            return -sign / (1 + np.exp(sign * score))

    def curvature(self, score: Values, label: Values, slope: Values) -> Values:
        return abs(slope) - slope**2

    def conjugate(self, slope: Values, label: Values) -> Values:
        xp = nx.namespace(slope, label)
        p_log_p = sum(p * xp.log(xp.where(p > 0, p, 1)) for p in (abs(slope), 1 - abs(slope)))
        return self._inside(slope, label, p_log_p)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, 1.0)

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """Approximates q by one Newton step. It starts where the curvature is largest, so it cannot overshoot."""
        xp, sign, slope = nx.namespace(score, label), _sign(label), self.derivative(score, label)
        low, high = xp.minimum(abs(slope), abs(previous)), xp.maximum(abs(slope), abs(previous))
        p = xp.clip(xp.clip(0.5, low, high), *_OPEN_UNIT_INTERVAL)
        curvature = p * (1 - p)
        tangent = p - curvature * (sign * score + xp.log(p / (1 - p)))
        return -sign * xp.clip(abs(previous) + (tangent - abs(previous)) / (1 + damping * curvature), low, high)


class Tweedie(Loss):
    """Half the Tweedie deviance of the mean `exp(score)`, as in scikit-learn's `TweedieRegressor` (Jørgensen 1987).

    Attributes:
        power: 1 gives the Poisson loss, for counts, and 2 the Gamma loss, for positive amounts. Between them lie
            amounts that are often exactly 0. Other powers are not convex in the score.
    """

    power: float = static(default=1.5)
    has_log_link = is_smooth = True

    def __post_init__(self) -> None:
        if not 1 <= self.power <= 2:
            raise ValueError(f"Tweedie: power must be from 1 to 2, where the loss is convex, got {self.power}")

    def _terms(self, score: Values, label: Values) -> tuple[Values, Values]:
        """The rising and the falling part of the derivative."""
        xp = nx.namespace(score, label)
        return xp.exp((2 - self.power) * score), label * xp.exp((1 - self.power) * xp.where(label > 0, score, 0))

    def value(self, score: Values, label: Values) -> Values:
        xp, rise, fall = nx.namespace(score, label), 2 - self.power, 1 - self.power
        # Measuring from the label's logarithm avoids the cancellation of large terms.
        positive = xp.where(label > 0, label, 1)
        error = score - xp.log(positive)
        rising, falling = (xp.expm1(rate * error) / rate if rate else error for rate in (rise, fall))
        at_zero = xp.exp(rise * score) / rise if rise else np.inf
        return xp.where(label > 0, positive**rise * (rising - falling), xp.where(label == 0, at_zero, np.nan))

    def derivative(self, score: Values, label: Values) -> Values:
        rising, falling = self._terms(score, label)
        return rising - falling

    def curvature(self, score: Values, label: Values, slope: Values = None) -> Values:
        rising, falling = self._terms(score, label)
        return (2 - self.power) * rising + (self.power - 1) * falling

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        lowest = -label if self.power == 1 else nx.namespace(label).where(label > 0, -np.inf, 0 * label)
        return lowest, 1.0 if self.power == 2 else np.inf

    def conjugate(self, slope: Values, label: Values) -> Values:
        xp, rise = nx.namespace(slope, label), 2 - self.power

        def times_log(factor: Values, of: Values) -> Values:
            return factor * xp.log(xp.where(of > 0, of, 1))

        # Where the mean is near the label, plain logarithms would cancel and leave a bound that is too high.
        positive = xp.where(label > 0, label, 1)
        if self.power == 1:
            mean, is_near = slope + label, abs(slope) < label / 2
            near = times_log(slope, mean) + label * xp.log1p(xp.where(is_near, slope, 0) / positive)
            inside = xp.where(is_near, near, times_log(mean, mean) - times_log(label, label)) - slope
        elif self.power == 2:
            inside = times_log(slope, label) + (1 - slope) * xp.log1p(-xp.where(slope < 1, slope, 0)) + slope
        else:
            score = xp.log(positive) + self._score_at(slope / positive**rise)
            inside = xp.where(
                label > 0, slope * score - self.value(score, positive), (times_log(slope, slope) - slope) / rise
            )
        return self._inside(slope, label, inside)

    def _score_at(self, slope: Values) -> Values:
        """The score at which the derivative for the label 1 is `slope`.

        It solves `u = log(|slope| + exp(−c u))` for the logarithm u of the larger term. Newton's method cannot
        overshoot there, because the equation is concave and the start is below the root.
        """
        xp, rise, fall = nx.namespace(slope), 2 - self.power, self.power - 1
        ratio = xp.where(slope > 0, fall / rise, rise / fall)
        log_size = xp.log(xp.maximum(abs(slope), xp.finfo(slope.dtype).tiny))
        u = xp.maximum(log_size, 0)
        for _ in range(_ROOT_STEPS):
            total = xp.logaddexp(log_size, -ratio * u)
            step = (total - u) / (1 + ratio * xp.exp(-ratio * u - total))
            u = u + step
            if xp is np and not np.any(step > np.finfo(u.dtype).eps ** 0.75 * u):
                break
        return xp.where(slope > 0, u / rise, -u / fall)


def _special() -> Any:
    import scipy.special  # Importing o2bjax must not load SciPy.

    return scipy.special


class Multinomial(Loss):
    """Softmax cross-entropy. The point is a matrix with a column for each class.

    A label is a class's number, counted from 0, or a one-hot vector. Any other number makes the loss NaN. The
    elementwise methods take one-hot labels, with the classes on the last axis. Values keep that axis, with length 1.
    """

    is_coupled = is_smooth = True

    def __call__(self, x: PyTree, example: tuple[PyTree, Values]) -> jax.Array:
        features, label = example
        if jnp.ndim(x) != 2:
            raise ValueError(f"Multinomial needs a point of the shape (features, classes), got {jnp.shape(x)}")
        with nx.promoting():
            if not jnp.ndim(label):
                is_class = label == jnp.arange(x.shape[1])
                label = jnp.where(is_class.any(), is_class.astype(x.dtype), np.nan)
            return self.value(jnp.matmul(features, x), label)[0]  # type: ignore[no-any-return]

    def value(self, score: Values, label: Values) -> Values:
        log_softmax = jax.nn.log_softmax if isinstance(score, jax.Array) else _special().log_softmax
        return -(label * log_softmax(score, axis=-1)).sum(axis=-1, keepdims=True)

    def derivative(self, score: Values, label: Values) -> Values:
        softmax = jax.nn.softmax if isinstance(score, jax.Array) else _special().softmax
        return softmax(score, axis=-1) - label

    def curvature(self, score: Values, label: Values, slope: Values) -> Values:
        """The diagonal of the Hessian."""
        return (slope + label) * (1 - slope - label)

    def conjugate(self, slope: Values, label: Values) -> Values:
        """The negative entropy of `slope + label`, which the caller keeps summing to 1."""
        return -_special().entr(slope + label).sum(axis=-1, keepdims=True)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -label, 1 - label

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """Goes part of the way from `previous` to the derivative: the share `1/(1 + damping × curvature)`, or more.

        The curvature is an upper bound along the whole segment, so that share does not overshoot.
        """
        change = self.derivative(score, label) - previous
        before = previous + label
        # Along the segment, each class's curvature p(1 − p) is largest at the probability that is nearest to ½.
        p = jnp.clip(0.5, before + jnp.minimum(change, 0), before + jnp.maximum(change, 0))
        curvature = 2 * (p * (1 - p)).max(axis=-1, keepdims=True)
        # A probability cannot fall below 0, so its change understates a score that is far too low. Its logarithm does
        # not, and so the share is raised by what the logarithms of the falling probabilities show.
        log_fall = jnp.log(jnp.maximum(p, _TINY)) - jax.nn.log_softmax(score)
        weighted_fall = (jnp.maximum(-change, 0) * log_fall).sum(axis=-1, keepdims=True)
        boost = jnp.maximum(curvature * weighted_fall / ((change**2).sum(axis=-1, keepdims=True) + _TINY), 1)
        return previous + change * jnp.minimum(boost / (1 + damping * curvature), 1)

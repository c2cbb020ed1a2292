"""Runs a user's loss in float64, and checks what the certificate takes from it."""

from typing import Any

import jax
import numpy as np

from o2bjax.losses import Loss, Values
from o2bjax.solver.linear.problem._arrays import cpu

_LABELS = 64  # The check takes this many quantiles of the targets.
_SCORES = np.array([0.0, 0.03, 0.3, 1.0, 3.0])  # It takes scores this far to either side of 0 and of each target.
_SLACK = 1e-9  # A mismatch below this share of the terms is put down to rounding.


def certifiable(loss: Loss) -> Loss:
    """A loss of the library as it is, and any other wrapped so that it runs in float64 and can be checked."""
    return loss if loss.is_built_in else OwnLoss(loss)


class OwnLoss(Loss):
    """A loss from outside the library. It may be written with `jax.numpy`, which would round NumPy's float64."""

    loss: Loss
    is_built_in = False

    def _call(self, name: str, *arguments: Values) -> Any:
        if any(isinstance(argument, jax.Array) for argument in arguments):
            return getattr(self.loss, name)(*arguments)
        with jax.enable_x64(True), jax.default_device(cpu()):
            return jax.tree.map(lambda answer: np.asarray(answer, np.float64), getattr(self.loss, name)(*arguments))

    def value(self, score: Values, label: Values) -> Values:
        return self._call("value", score, label)

    def derivative(self, score: Values, label: Values) -> Values:
        return self._call("derivative", score, label)

    def conjugate(self, slope: Values, label: Values) -> Values:
        lowest, highest = self.slope_range(label)
        return np.where((slope >= lowest) & (slope <= highest), self._call("conjugate", slope, label), np.inf)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return self._call("slope_range", label)  # type: ignore[no-any-return]

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        return self._call("damped_derivative", score, label, previous, damping)

    def check(self, targets: np.ndarray) -> None:
        """Raises `ValueError` unless Fenchel and Young's inequality holds, with equality at the derivative."""
        labels = np.quantile(targets, np.linspace(0, 1, _LABELS), method="nearest")[:, None]
        around = np.concatenate([_SCORES, -_SCORES])
        scores = np.hstack([0 * labels + around, labels + around])
        labels = labels + 0 * scores
        values, slopes = self.value(scores, labels), self.derivative(scores, labels)
        conjugates, (lowest, highest) = self.conjugate(slopes, labels), self.slope_range(labels)
        # `excess[label, i, j]` is `φ(score_i) + φ*(slope_j) − score_i × slope_j`. It is never negative, and 0 if i = j.
        terms = values[:, :, None], conjugates[:, None, :], -scores[:, :, None] * slopes[:, None, :]
        is_defined = np.isfinite(values) & np.isfinite(slopes)
        slack = _SLACK * (sum(map(np.abs, terms)) + np.abs(values[:, : len(around)]).max(axis=1)[:, None, None])
        excess, name = sum(terms), type(self.loss).__name__
        is_loose = ~(np.abs(excess) <= slack).diagonal(axis1=1, axis2=2) | np.isinf(conjugates)
        faults = {
            "value or derivative is not finite": ~is_defined & (scores == 0),
            "derivative is outside slope_range": is_defined & ((slopes < lowest) | (slopes > highest)),
            "value + conjugate(derivative) is not score × derivative": is_defined & is_loose,
            "value lies below one of its tangents, so it is not convex": (excess < -slack).any(axis=2),
        }
        for fault, is_found in faults.items():
            if is_found.any():
                place = f"the score {scores[is_found][0]:g} and the label {labels[is_found][0]:g}"
                raise ValueError(f"{name} cannot be certified: at {place}, its {fault}")

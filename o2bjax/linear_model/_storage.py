"""What `o2bjax.models` needs from an estimator, beyond its public attributes."""

from typing import TypeAlias

import numpy as np

from o2bjax.linear_model._classifier import Classifier
from o2bjax.linear_model._online import Experience
from o2bjax.linear_model._regressor import Regressor
from o2bjax.losses import Tweedie

Estimator: TypeAlias = Classifier | Regressor


def has_several_targets(estimator: Estimator) -> bool:
    """Whether it predicts more than one label or number for a row."""
    return estimator._is_multilabel if isinstance(estimator, Classifier) else estimator.coef_.ndim > 1


def experience_tensors(estimator: Estimator) -> dict[str, np.ndarray]:
    """What `partial_fit` needs in order to go on from a `fit`, under the names that a model file gives it."""
    experience = getattr(estimator, "_experience", None)
    fields = {} if experience is None else experience._asdict()
    return {f"experience.{name}": np.atleast_1d(value) for name, value in fields.items() if value is not None}


def restore_experience(estimator: Estimator, tensors: dict[str, np.ndarray]) -> None:
    """Undoes `experience_tensors`."""
    if "experience.rows" in tensors:
        rows, columns, score, slope, centres = (tensors.get(f"experience.{name}") for name in Experience._fields)
        estimator._experience = Experience(rows.item(), columns, score.item(), slope.item(), centres)  # type: ignore[arg-type, union-attr]


def unscale(estimator: Estimator, scales: np.ndarray) -> None:
    """Makes an estimator that was fitted on `X / scales` take `X` itself."""
    estimator.coef_ = estimator.coef_ / scales
    if hasattr(estimator, "coef_path_"):
        estimator.coef_path_ = estimator.coef_path_ / scales
    experience = estimator._experience
    estimator._experience = experience._replace(
        column_scales=experience.column_scales * np.append(scales, 1),
        centres=experience.centres * scales,  # type: ignore[operator]
    )


def log_link_power(estimator: Estimator) -> float | None:
    """The power of its Tweedie deviance, or None if it has another loss."""
    loss = estimator._loss() if isinstance(estimator, Regressor) else None
    return float(loss.power) if isinstance(loss, Tweedie) else None


def expect_many_rows(estimator: Estimator) -> None:
    """Makes its `partial_fit` use the learner and the step size that suit a large file."""
    estimator._expects_many_rows = True

"""What every estimator does: check the input, fit a penalty, and keep the model."""

import abc
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from o2bjax.conversions import Method
from o2bjax.domains import Unconstrained
from o2bjax.linear_model import _parameters as allowed
from o2bjax.linear_model._online import Experience
from o2bjax.losses import Loss
from o2bjax.penalties import LeafPenalty
from o2bjax.solver.linear import Check, Fit, fit, is_separated
from o2bjax.solver.linear.problem import LinearProblem, Matrix, OwnLoss, TrainingSet, as_csr

ArrayLike = Any

_SEPARATED = (
    "Perfect separation: a plane separates some rows of one class from all the others, so without a penalty the "
    "coefficients have no best value and their sizes mean nothing. Give a small alpha."
)
_NO_PROOF = (
    "Without a penalty there was no proof, and the model may be far from the best if columns are nearly collinear. "
    "Give a small alpha, or centre the columns before taking their powers or products."
)


class Examples(NamedTuple):
    """Checked input.

    Attributes:
        labels: A matrix. For a classifier it holds class indices; for a regressor, the targets and then the offsets.
    """

    X: Matrix
    labels: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples._make(each[rows] for each in self)

    def weighted(self) -> "Examples":
        """The examples without the rows of weight 0."""
        return self if self.weights.all() else self.take(self.weights > 0)


def _checked_weights(sample_weight: ArrayLike, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(
        given, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have one number for each of the {rows} rows, not shape {weights.shape}")
    return weights  # type: ignore[no-any-return]


class LinearModel(BaseEstimator, abc.ABC):
    """The part of an estimator that does not depend on its task."""

    _choices: ClassVar[allowed.Choices] = {
        "penalty": [allowed.PENALTY, allowed.NONE],
        "l1_ratio": [allowed.number("from 0 to 1", lambda ratio: 0 <= ratio <= 1), allowed.NONE],
        "fit_intercept": [allowed.BOOLEAN],
        "max_iter": [allowed.whole_number(1)],
        "tol": [allowed.NON_NEGATIVE, allowed.NONE],
        "random_state": [allowed.SEED, allowed.instance_of(np.random.RandomState), allowed.NONE],
        "verbose": [allowed.whole_number(0), allowed.BOOLEAN],
        "method": [allowed.instance_of(Method), allowed.NONE],
    }

    loss: str | Loss
    penalty: str | None
    l1_ratio: float | None
    fit_intercept: bool
    max_iter: int
    tol: float | None
    random_state: Any
    verbose: int
    method: Method | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self)

    @abc.abstractmethod
    def _unpenalised(self, X: Matrix, labels: np.ndarray, weights: np.ndarray) -> LinearProblem:
        """The problem without its penalty."""

    @abc.abstractmethod
    def _fit(self, examples: Examples) -> list[Warning]:
        """Sets the fitted attributes, and returns what the user should be warned of."""

    def _fit_warnings(self, problem: LinearProblem, result: Fit) -> list[Warning]:
        """The warnings to issue about a finished fit."""
        if is_separated(problem, result.model, result.slopes):
            return [ConvergenceWarning(_SEPARATED)]
        if self.tol is None or result.converged:
            return []
        epochs, _, gap = result.history[-1]
        remedies = "Raise max_iter, alpha or tol." if epochs == self.max_iter else "Raise alpha or tol."
        remedies = _NO_PROOF if result.is_near else remedies
        reached = f"the certified gap is {gap:.3g}, above the {result.target:.3g} that tol={self.tol:g} asks for"
        return [ConvergenceWarning(f"After {epochs} epochs {reached}. {remedies}")]

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[list[Warning]]:
        """Restores the attributes if the block raises. Otherwise issues the warnings added to the yielded list."""
        before, to_warn = dict(vars(self)), list[Warning]()
        try:
            with np.errstate(all="ignore"):
                yield to_warn
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        for warning in to_warn:
            warnings.warn(warning, stacklevel=4)

    def _validate(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, reset: bool) -> tuple[Any, ...]:
        allowed.check_parameters(self, self._choices)
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError('l1_ratio must be set when penalty is "elasticnet"')
        if self.method is not None and type(self.method.learner.feasible_set) is not Unconstrained:
            raise ValueError("method runs in preconditioned variables, so its learner cannot have a domain")
        options = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "order": "C", "multi_output": True}
        X, y = validate_data(self, X, y, reset=reset, **options)
        y = y.toarray() if scipy.sparse.issparse(y) else y
        if y.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected. It is taken as one."
            warnings.warn(message, DataConversionWarning, stacklevel=4)
            y = y[:, 0]
        return as_csr(X) if scipy.sparse.issparse(X) else X, y, _checked_weights(sample_weight, len(y))

    def _penalty(self, alpha: float) -> LeafPenalty:
        share = {"l1": 1.0, "elasticnet": self.l1_ratio}.get(self.penalty or "") or 0.0
        return LeafPenalty(float(alpha) * share, float(alpha) * (1 - share)) if self.penalty else LeafPenalty(0.0, 0.0)

    def _training_set(self, examples: Examples) -> TrainingSet:
        if not examples.weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        prefers_dense = self.tol is None or self.method is not None
        rows = TrainingSet(*examples.weighted(), self._unpenalised, self.fit_intercept, prefers_dense)
        if isinstance(rows.problem.loss, OwnLoss):
            rows.problem.loss.check(rows.problem.targets)
        return rows

    def _solve(self, problem: LinearProblem, start: np.ndarray | None, reports: bool = True) -> Fit:
        # An integer seed is used directly, because building a RandomState costs more than a small fit on a path.
        state = self.random_state
        seed = int(state) if isinstance(state, int | np.integer) else check_random_state(state).randint(1 << 31)
        tol, report = self.tol, self._report if reports else lambda _: None
        tolerance = None if tol is None else lambda bracket: tol * bracket.trimmed_objective()
        return fit(
            problem, start, max_epochs=self.max_iter, tolerance=tolerance, method=self.method, seed=seed, report=report
        )

    def _keep(self, rows: TrainingSet, result: Fit) -> None:
        self._set_model(rows.restored(result.model))
        self._set_history(result.history)
        problem = rows.problem
        self._experience = Experience(
            len(problem.targets), rows.column_scales, problem.score_scale, problem.slope_scale, rows.centres
        )

    def _model(self) -> np.ndarray:
        coef = np.atleast_2d(self.coef_)
        return np.vstack([coef.T, np.broadcast_to(getattr(self, "intercept_", 0.0), len(coef))], dtype=np.float64)

    def _set_model(self, model: np.ndarray) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(model[:-1].T), model[-1].copy()

    def _set_history(self, history: list[Check]) -> None:
        self.history_ = dict(zip(Check._fields, map(np.array, zip(*history, strict=True)), strict=True))
        self.n_iter_, self.objective_, self.gap_ = history[-1]

    def _report(self, check: Check) -> None:
        if self.verbose:
            print(f"epoch {check.epoch}: objective {check.objective:.6g}, gap {check.gap:.2e}", flush=True)

    def _scores(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self._product(validate_data(self, X, accept_sparse="csr", reset=False))

    def _product(self, X: Matrix) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_  # type: ignore[no-any-return]

    def plot_history(self, ax: Any = None) -> Any:
        """Plots the objective and the certified gap against the epochs, and returns the Matplotlib axes."""
        import matplotlib.pyplot as plt

        check_is_fitted(self)
        ax = ax or plt.subplots(layout="constrained")[1]
        ax.semilogy("epoch", "objective", "o-", data=self.history_, label="objective")
        ax.semilogy("epoch", "gap", "s--", data=self.history_, label="certified gap")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.set_xlabel("epoch")
        ax.legend()
        return ax

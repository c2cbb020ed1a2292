"""A linear model as an experiment."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from o2bjax import _numerics as nx
from o2bjax import losses
from o2bjax._settings import PyTree, Settings
from o2bjax.domains import Domain, Unconstrained
from o2bjax.experiments.config import ConfigError, ProblemConfig, Variables, build
from o2bjax.experiments.problems._base import ExperimentProblem, Reference, solve_closely
from o2bjax.experiments.problems._data import ProblemData, Task, dense, labelled_rows, row_norms
from o2bjax.penalties import L2, ElasticNet, GroupL1, Penalty

_TINY_L2 = 1e-6  # The L2 strength used to find a minimiser of smaller norm, and the most by which that may raise F.
_WIDEST_FACTORED = 2000  # With more features, computing the null space of the data would cost too much.
_RANK_TOLERANCE = 1e-13  # An eigenvalue of the scaled Gram matrix below this share of the trace is treated as 0.


class _Penalised(Settings):
    loss: Any
    l2: PyTree

    def __call__(self, x: Array, example: PyTree) -> Array:
        squares = self.l2 * nx.dot(x, x) if np.ndim(self.l2) == 0 else nx.dot(self.l2 * x, x)
        return self.loss(x, example) + squares / 2


def _task_of(loss: Any) -> Task:
    if not isinstance(loss, losses.Loss):
        return "numbers"
    return "classes" if loss.is_coupled else "two classes" if loss.takes_signs else "numbers"


def _margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each row's own class is ahead of every other."""
    if labels.ndim == 1:
        return labels * scores
    return (labels * scores).sum(axis=1) - np.where(labels, -np.inf, scores).max(axis=1)


def _contains(domain: Domain, best: Reference) -> bool:
    with jax.enable_x64(True):
        return best.attained and best.accuracy is not None and np.array_equal(domain.project(np.array(best.x)), best.x)


class LinearExperiment(ExperimentProblem):
    """The mean loss of a linear model, plus penalties that spare the intercept.

    The point has a row for each feature, the intercept last, and under the multinomial loss a column for each class.
    """

    def __init__(self, config: ProblemConfig, vary: dict[str, list[float]]) -> None:
        self._bare_loss = loss = build(losses.Loss, config.loss, {}, "problem.loss")
        self._task, self._l2 = _task_of(loss), config.l2
        table, self._test = labelled_rows(config, self._task)
        super().__init__(table)
        if self._test is not None:
            self.notes += [f"{self._test.name}: {note}" for note in self._test.notes if note not in table.notes]
        features, labels = table[:2]
        self.x0 = np.zeros((self.width, *labels.shape[1:]), np.float32)
        self.data = jnp.asarray(dense(features, np.float32)), jnp.asarray(labels.astype(np.float32))
        self.test_data = self._test and (dense(self._test.features), self._test.labels)

        is_penalised = np.ones(self.x0.shape)
        is_penalised[-1] = not config.intercept
        l2 = config.l2 * is_penalised if config.intercept and config.l2 else config.l2
        self._config, self._is_penalised = config, is_penalised
        self.penalty = self._built_penalty({name: values[0] for name, values in vary.items()})
        self.loss, self._l2_strengths = loss, l2
        self._require_usable_loss(config.loss["name"])
        if config.l2:
            self.loss, self.strong_convexity = _Penalised(self.loss, l2), np.min(l2)

        parts = [f"{type(loss).__name__} loss" if isinstance(loss, losses.Loss) else config.loss["name"]]
        parts += [f"L2 {config.l2:g}"] * bool(config.l2)
        parts += [f"{type(self.penalty).__name__} penalty"] * bool(self.penalty)
        self.description = f"{', '.join(parts)}{',' * (len(parts) > 1)} on {table.name}"
        self.row_norm = float(row_norms(features).max())
        if not config.l2 and self.penalty is None and isinstance(loss, losses.Loss):
            # The multinomial slopes are the difference of two probability vectors, whose norm is at most √2.
            steepest = 2**0.5 if self._task == "classes" else max(np.abs(end).max() for end in loss.slope_range(labels))
            self.gradient_bound = self.row_norm * float(steepest)

    def at(self, setting: dict[str, float]) -> "LinearExperiment":
        if not self.varied:
            return self
        other = copy.copy(self)
        other.penalty = other._built_penalty(setting)
        other._setting = " at " + ", ".join(f"{name}={setting[name]!r}" for name in self.varied)
        vars(other).pop("_optimum", None)
        return other

    def _built_penalty(self, setting: dict[str, float]) -> Penalty | None:
        """Builds the penalty at this setting, and records in `varied` which of the varied names it mentions."""
        config, is_penalised = self._config, self._is_penalised
        if config.penalty is None:
            return None

        def read(name: str) -> float:
            self.varied = tuple(dict.fromkeys([*self.varied, name]))
            return setting[name]

        variables: dict[str, Any] = {name: functools.partial(read, name) for name in setting}
        variables |= {"N": lambda: self.rows, "d": lambda: self.width}
        penalty = build(Penalty, config.penalty, variables, "problem.penalty")
        try:
            penalty.value(self.x0)
        except ValueError as error:
            raise ConfigError(f"problem.penalty: {error}") from None
        if not config.intercept:
            return penalty
        if isinstance(penalty, GroupL1):
            if self.x0.ndim != 2 or penalty.axis not in (1, -1):
                raise ConfigError("problem.penalty: to spare the intercept, GroupL1 needs classes and axis = 1")
            is_penalised = is_penalised[:, 0]
        return jax.tree.map(lambda strength: strength * is_penalised, penalty)

    def _require_usable_loss(self, name: str) -> None:
        try:
            shape = jax.eval_shape(self.loss, self.x0, (self.data[0][0], self.data[1][0])).shape
        except (AttributeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"problem.loss: {name} must work as loss(x, (features, label)), but: {cause}") from None
        if shape:
            raise ConfigError(f"problem.loss: {name} must return one number for a row, but its shape is {shape}")

    def _mean_loss(self, x: np.ndarray, table: ProblemData) -> float:
        if isinstance(self._bare_loss, losses.Loss):
            return float(self._bare_loss.value(table.features @ x, table.labels).mean())
        with jax.enable_x64(True):
            return float(jax.vmap(self._bare_loss, (None, 0))(x, (dense(table.features), table.labels)).mean())

    def objective(self, x: np.ndarray) -> float:
        with jax.enable_x64(True):
            of_penalty = 0.0 if self.penalty is None else float(self.penalty.value(x))
        return self._mean_loss(x, self.table) + float(np.vdot(self._l2_strengths * x, x)) / 2 + of_penalty

    def scores(self, x: np.ndarray) -> dict[str, float]:
        scores = self._prediction_metrics(self.table, x)
        if self._test is not None:
            tested = {"loss": self._mean_loss(x, self._test)} | self._prediction_metrics(self._test, x)
            scores |= {f"test_{name}": value for name, value in tested.items()}
        return scores

    def _prediction_metrics(self, table: ProblemData, x: np.ndarray) -> dict[str, float]:
        if not isinstance(self._bare_loss, losses.Loss):
            return {}  # Nothing says how a user's own function predicts.
        scores = table.features @ x
        if self._task != "numbers":
            chosen, true = (each > 0 if each.ndim == 1 else each.argmax(axis=1) for each in (scores, table.labels))
            return {"accuracy": float(np.mean(chosen == true))}
        predictions = np.exp(scores) if self._bare_loss.has_log_link else scores
        return {"rmse": float(np.sqrt(np.mean((predictions - table.labels) ** 2)))}

    def _solve(self, domain: Domain) -> Reference:
        features, labels, loss = *self.table[:2], self._bare_loss
        is_free = isinstance(domain, Unconstrained) and not self._l2 and self.penalty is None
        if not isinstance(loss, losses.Loss) or (isinstance(self.penalty, GroupL1) and self._l2):
            best = solve_closely(self.loss, self.x0, (dense(features), labels), domain, self.penalty)
        elif loss.is_built_in and not isinstance(domain, Unconstrained) and _contains(domain, free := self._optimum):
            # The minimiser over all of space needs no compilation, and it is often the one over the domain too.
            return self._reference(domain, np.array(free.x), free.optimum - (free.accuracy or 0.0))
        else:
            best = solve_closely(loss, self.x0, (features, labels), domain, self._whole_penalty())
        if not (is_free and isinstance(loss, losses.Loss)):
            return self._reference(domain, best.x, best.value - best.gap)
        reference = self._reference(domain, self._with_small_norm(best.x), best.value - best.gap)
        can_vanish = loss.is_built_in and loss.is_smooth and self._task != "numbers"
        if can_vanish and np.all(_margins(features @ np.array(reference.x), labels) > 0):
            return reference._replace(optimum=0.0, accuracy=reference.optimum, attained=False)
        return reference

    @functools.cached_property
    def _optimum(self) -> Reference:
        """The unconstrained reference. It is stored in `references` only if a run has asked for it."""
        return self.reference(Unconstrained()) if self.is_solved(Unconstrained()) else self._solve(Unconstrained())

    def _whole_penalty(self) -> Penalty | None:
        """The penalty plus the L2 term, which the stochastic runs include in their loss instead."""
        if not self._l2:
            return self.penalty
        with jax.enable_x64(True):
            l1, l2, _ = (self.penalty or L2(0.0)).on_leaves(self.x0.astype(float))[0]
        return ElasticNet(np.asarray(l1), np.asarray(l2) + self._l2_strengths)

    def _with_small_norm(self, x: np.ndarray) -> np.ndarray:
        """An unpenalised minimiser of small norm, found from `x`, since the regret bounds grow with the norm."""
        features, labels = self.table[:2]
        if not self._bare_loss.is_smooth:
            # On nearly separable data a minimiser can have so large a norm that the bounds would be vacuous.
            near = solve_closely(self._bare_loss, self.x0, (features, labels), Unconstrained(), L2(_TINY_L2)).x
            is_better = (
                self.objective(near) < self.objective(x) + _TINY_L2 and np.linalg.norm(near) < np.linalg.norm(x) / 2
            )
            x = near if is_better else x
        if self.width > _WIDEST_FACTORED:
            return x
        gram = dense(features.T @ features)
        sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
        null_space = np.linalg.qr(vectors[:, values < _RANK_TOLERANCE * self.width] / sizes[:, None])[0]
        return x - null_space @ (null_space.T @ x)

    def check_domain(self, domain: Domain) -> None:
        """Any domain will do."""

    @functools.cached_property
    def _curvature(self) -> float:
        """The largest eigenvalue of the rows' second moment."""
        features = self.table.features
        if min(features.shape) < 3:
            return np.linalg.norm(dense(features), 2) ** 2 / self.rows
        return sparse.linalg.svds(features, k=1, return_singular_vectors=False, rng=0)[0] ** 2 / self.rows

    def variables(self) -> Variables:
        return {
            "D": lambda: self.row_norm,
            "L": lambda: self._curvature,
            "R": lambda: self.reference(Unconstrained()).norm,
            "l2": lambda: self._l2,
        }

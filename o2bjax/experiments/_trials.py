"""One method at one horizon: built from the config, run for every seed, and measured."""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import Monitor, Regret
from o2bjax.conversions import Method, NonConvex
from o2bjax.domains import Domain
from o2bjax.driver import UpgradeWarning, drive
from o2bjax.engine import SweepResult, minimize
from o2bjax.experiments.config import ROUND, Config, ConfigError, MethodConfig, Variables, build, build_method
from o2bjax.experiments.problems import ExperimentProblem
from o2bjax.learners import OGD, StronglyConvexOGD
from o2bjax.weights import Uniform


class Point(NamedTuple):
    """A row of `curve.csv`. Measures are means over the seeds, and None where they do not apply or a seed diverged."""

    method: str
    varied: float | None
    horizon: int
    seeds: int
    diverged: int
    gap: float | None = None
    gap_low: float | None = None
    gap_high: float | None = None
    regret: float | None = None
    bound: float | None = None
    certificate: float | None = None
    certificate_holds: str | None = None


class _MeanLoss(Settings):
    """The objective itself, for exact gradients."""

    loss: Any
    data: PyTree

    def __call__(self, x: jax.Array, example: None) -> jax.Array:
        return jax.vmap(self.loss, (None, 0))(x, self.data).mean()


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one row of the curve is measured on.

    Attributes:
        varied: The value of the config's varied number, if this method mentions it.
    """

    config: MethodConfig
    varied: float | None
    horizon: int
    seeds: int
    method: Method
    certificate: Monitor | None

    @property
    def domain(self) -> Domain:
        return self.method.feasible_set

    def arguments(self, problem: ExperimentProblem, comparator: np.ndarray) -> dict[str, Any]:
        """Those that `minimize` and `drive` share."""
        rows: dict[str, Any]
        if self.config.sampling == "exact":
            rows = {"loss": _MeanLoss(problem.loss, problem.data), "data": None}
        else:
            rows = {"loss": problem.loss, "data": problem.data, "sampling": self.config.sampling}
        return rows | {
            "x0": problem.x0,
            "method": self.method,
            "batch_size": self.config.batch_size,
            "regret": None if isinstance(self.method, NonConvex) else comparator,
            "certificate": self.certificate,
        }


def formula_variables(problem: ExperimentProblem, horizon: int) -> Variables:
    return {"T": lambda: horizon, "N": lambda: problem.rows, "d": lambda: problem.width, **problem.variables()}


def plan_trials(config: Config, problem: ExperimentProblem) -> list[Trial]:
    """Every trial of the experiment. Whatever is wrong with a method shows here, before anything runs."""
    trials: list[Trial] = []
    for number, method in enumerate(config.methods, 1):
        place = f"methods[{number}]"
        trials += _trials_of(method, place, config, problem)
        try:
            _rehearse(trials[-1], problem)
        except (OverflowError, TypeError, ValueError) as error:
            raise ConfigError(f"{place}: {error}") from None
    if config.vary and all(trial.varied is None for trial in trials):
        raise ConfigError(f"vary: no method's formula mentions {next(iter(config.vary))!r}")
    return trials


def _trials_of(method: MethodConfig, place: str, config: Config, problem: ExperimentProblem) -> Iterator[Trial]:
    name, values = next(iter(config.vary.items()), (None, [1.0]))
    if name in (ROUND, *formula_variables(problem, 1)):
        raise ConfigError(f"vary: formulas already have a variable {name!r}; choose another name")
    seeds = config.seeds if method.sampling in ("iid", "shuffle") else 1
    for value in sorted(set(values)):
        unread = [value]

        def read(value: float = value, unread: list[float] = unread) -> float:
            unread.clear()
            return value

        for horizon in config.horizon_list():
            variables = {**formula_variables(problem, horizon), **({name: read} if name else {})}
            built = build_method(method, variables, place)
            certificate = method.certificate and build(Monitor, method.certificate, variables, f"{place}.certificate")
            yield Trial(method, None if unread else value, horizon, seeds, built, certificate or None)
        if unread:
            return


def _rehearse(trial: Trial, problem: ExperimentProblem) -> None:
    problem.check_domain(trial.domain)
    if trial.config.batch_size > problem.rows:
        raise ValueError(f"batch_size is {trial.config.batch_size:,}, but the data has only {problem.rows:,} rows")
    jax.eval_shape(lambda: minimize(**trial.arguments(problem, problem.x0), steps=0, key=jax.random.key(0)))


def run_trial(trial: Trial, problem: ExperimentProblem, checkpoint: Path, bar: Any) -> tuple[Point, list[float] | None]:
    """The trial's measures, and its first seed's answer unless a seed diverged."""
    arguments = trial.arguments(problem, np.array(problem.reference(trial.domain).x, np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Divergence goes in the report.
        warnings.simplefilter("ignore", UpgradeWarning)  # The folder has had a note of its own.
        runs = drive(**arguments, steps=trial.horizon, seeds=trial.seeds, checkpoint=checkpoint, progress=bar)
    point = Point(trial.config.name, trial.varied, trial.horizon, trial.seeds, int(np.sum(~np.asarray(runs.ok))))
    if point.diverged:
        return point, None
    return _measured(point, runs, trial, problem), np.asarray(runs.x)[0].tolist()


def _measured(point: Point, runs: SweepResult, trial: Trial, problem: ExperimentProblem) -> Point:
    reference = problem.reference(trial.domain)

    def mean(values: Any) -> float:
        return problem.scale * np.mean(np.asarray(values, np.float64))

    gaps = np.array([problem.objective(x) for x in np.asarray(runs.x, np.float64)]) - reference.optimum
    measures: dict[str, Any] = dict(zip(("gap", "gap_low", "gap_high"), runs.band(gaps), strict=True))
    if runs.regret is not None:
        regret = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), runs.regret)
        if _uses_curvature(trial.method, problem) and regret.bounded is not None:
            regret = regret._replace(linearised=regret.bounded)
        with np.errstate(all="ignore"):
            measures["regret"] = mean(regret.linearised / regret.total_weight)
            measures["bound"] = mean(_regret_bound(trial, problem, regret, reference.norm) / regret.total_weight)
    if runs.certificate is not None:
        measures["certificate"] = mean(runs.certificate.gap)
        confidence = runs.certificate.confidence
        level = "" if confidence is None else f" {np.mean(np.asarray(confidence)):g}"
        point = point._replace(certificate_holds=runs.certificate.holds + level)
    measures = {key: float(value) for key, value in measures.items() if np.isfinite(value)}
    return point._replace(**measures)


def _uses_curvature(method: Method, problem: ExperimentProblem) -> bool:
    """Whether the regret less the curvature that the learner assumes still bounds the gap."""
    learner = method.learner
    return isinstance(learner, StronglyConvexOGD) and bool(learner.strong_convexity <= problem.strong_convexity)


def _regret_bound(trial: Trial, problem: ExperimentProblem, regret: Regret, distance: float) -> Any:
    """What bounds Σα times the expected gap, or NaN where the theory gives nothing."""
    method, learner = trial.method, trial.method.learner
    if regret.bound is None or regret.bounded is None or trial.config.sampling not in ("iid", "exact"):
        return np.nan
    if not np.allclose(regret.bounded, regret.linearised, rtol=1e-4, atol=0):
        return np.nan  # the learner bounds something other than the theorem's regret
    is_textbook = type(learner) is OGD and learner.domain is None and isinstance(vars(method)["weights"], Uniform)
    if is_textbook and np.isfinite(problem.gradient_bound):
        # The worst case is known before the run. For the hinge loss and η = 1/(D√T) it is D(|x*|² + 1)√T/2.
        step_size = vars(learner)["step_size"]
        return distance**2 / (2 * step_size) + step_size * problem.gradient_bound**2 * trial.horizon / 2
    # A learner that was told too small a gradient bound can exceed its own.
    return regret.bound if np.all(regret.linearised <= regret.bound * (1 + 1e-3)) else np.nan

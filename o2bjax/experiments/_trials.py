"""One method at one horizon: built from the config, run for every seed, and measured."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import Monitor, Regret
from o2bjax.comparison import columns_of
from o2bjax.conversions import Method, NonConvex
from o2bjax.domains import Domain
from o2bjax.driver import UpgradeWarning, drive
from o2bjax.engine import SweepResult, minimize
from o2bjax.experiments._hooks import StateReader, normal_start
from o2bjax.experiments.config import (
    ROUND,
    Config,
    ConfigError,
    MethodConfig,
    Variables,
    build,
    build_method,
    build_number,
)
from o2bjax.experiments.problems import ExperimentProblem
from o2bjax.learners import OGD, StronglyConvexOGD
from o2bjax.oracles import Oracle
from o2bjax.weights import Uniform

_SAME_REGRET = 1e-4  # Two float32 sums of one regret differ by less than this share.
_BOUND_SLACK = 1e-3  # Rounding can put a regret this share above a bound that holds.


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


class Measurements(NamedTuple):
    """What a trial found.

    Attributes:
        answer: That of the first seed, unless a seed diverged.
        by_seed: Each metric for each seed, and None where that seed diverged.
    """

    point: Point
    answer: list[Any] | None
    by_seed: dict[str, list[float | None]]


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
        setting: The values of those varied names that this method or the penalty mentions.
        start: A function of a key, or None for the problem's own start.
    """

    config: MethodConfig
    setting: dict[str, float]
    horizon: int
    seeds: int
    method: Method
    certificate: Monitor | None
    batch_size: int
    oracle: Oracle | None
    start: Any

    @property
    def domain(self) -> Domain:
        return self.method.feasible_set

    def arguments(self, problem: ExperimentProblem, comparator: np.ndarray) -> dict[str, Any]:
        """The keyword arguments that `minimize` and `drive` share."""
        rows: dict[str, Any]
        if self.config.sampling == "exact":
            rows = {"loss": _MeanLoss(problem.loss, problem.data), "data": None}
        else:
            rows = {"loss": problem.loss, "data": problem.data, "sampling": self.config.sampling}
        if (path := self.config.record_state) is not None:
            rows |= {"record_state": getattr(path, "target", None) or StateReader(self.method, path), "record_at": 1}
        return rows | {
            "x0": problem.x0 if self.start is None else self.start,
            "oracle": self.oracle,
            "interval": self.config.interval,
            "variance_reduction": self.config.variance_reduction,
            "method": self.method,
            "batch_size": self.batch_size,
            "loop": self.config.loop,
            "penalty": problem.penalty,
            "regret": comparator if _has_regret(self.method, problem.x0) else None,
            "certificate": self.certificate,
        }


def _has_regret(method: Method, x0: np.ndarray) -> bool:
    """Whether regret can be measured: the learner's iterates are points of the problem, and its feedback is known."""
    if isinstance(method, NonConvex):
        return False
    return jax.eval_shape(lambda x: method.feedback(method.init(x), x), x0) is not None


def _has_own_noise(method: Method, x0: np.ndarray) -> bool:
    try:
        leaves = jax.tree.leaves(jax.eval_shape(method.init, x0))
    except (TypeError, ValueError):
        return False  # `_dry_run` reports this error, with its place in the config.
    return isinstance(method, NonConvex) or any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves)


def _is_covered_by_theorem(method: Method, x0: np.ndarray) -> bool:
    """Whether regret bounds the gap of the method's answer. It does not under `last_iterate`."""
    return jax.eval_shape(lambda x: method.theorem_weight(method.init(x)), x0) is not None


def formula_variables(problem: ExperimentProblem, horizon: int) -> Variables:
    return {"T": lambda: horizon, "N": lambda: problem.rows, "d": lambda: problem.width, **problem.variables()}


def plan_trials(config: Config, problem: ExperimentProblem) -> list[Trial]:
    """Every trial of the experiment. Whatever is wrong with a method shows here, before anything runs."""
    if taken := config.vary.keys() & {ROUND, *formula_variables(problem, 1)}:
        raise ConfigError(f"vary: formulas already have a variable {min(taken)!r}; choose another name")
    trials: list[Trial] = []
    for number, method in enumerate(config.methods, 1):
        place = f"methods[{number}]"
        trials += _trials_of(method, place, config, problem)
        try:
            _dry_run(trials[-1], problem)
        except (OverflowError, TypeError, ValueError) as error:
            raise ConfigError(f"{place}: {error}") from None
    if unused := config.vary.keys() - {name for trial in trials for name in trial.setting}:
        raise ConfigError(f"vary: no method's formula mentions {min(unused)!r}")
    metrics = ["gap", "objective", *problem.scores(problem.x0)]
    if config.metric not in metrics:
        raise ConfigError(f"metric: this problem has no {config.metric!r}. Choose from {', '.join(metrics)}.")
    return trials


def _trials_of(method: MethodConfig, place: str, config: Config, problem: ExperimentProblem) -> Iterator[Trial]:
    grids, mentioned = {name: sorted(set(values)) for name, values in config.vary.items()}, set(problem.varied)

    def place_of(key: str) -> str:
        return f"{method.section_of(key, place)}.{key}"

    def trials(setting: dict[str, float]) -> Iterator[Trial]:
        def read(name: str) -> float:
            mentioned.add(name)
            return setting[name]

        varied = {name: functools.partial(read, name) for name in setting}
        sizes = {"N": lambda: problem.rows, "d": lambda: problem.width}
        size = max(round(build_number(method.batch_size, sizes | varied, place_of("batch_size"))), 1)
        if size > problem.rows:
            cause = f"batch_size is {size:,}, but the data has only {problem.rows:,} rows"
            raise ConfigError(f"{method.section_of('batch_size', place)}: {cause}")
        for horizon in config.horizons_of(method, problem.rows, size):
            variables: Any = {**formula_variables(problem.at(setting), horizon), **varied}
            built = build_method(method, variables, place)
            certificate, oracle = (
                getattr(method, key) and build(family, getattr(method, key), variables, place_of(key))
                for key, family in (("certificate", Monitor), ("oracle", Oracle))
            )
            start = getattr(method.start, "target", None)
            if method.start is not None and start is None:
                spread = build_number(method.start, variables, place_of("start"))
                start = jax.tree_util.Partial(normal_start, problem.x0, spread, built.feasible_set)
            seeds = config.seeds if method.is_random or _has_own_noise(built, problem.x0) else 1
            yield Trial(method, setting, horizon, seeds, built, certificate, size, oracle, start)

    # Building one trial shows which of the varied names this method mentions.
    next(trials({name: values[0] for name, values in grids.items()}))
    names = [name for name in grids if name in mentioned]
    for values in itertools.product(*(grids[name] for name in names)):
        yield from trials(dict(zip(names, values, strict=True)))


def _dry_run(trial: Trial, problem: ExperimentProblem) -> None:
    """Traces the run without executing it, so that its errors are raised before anything runs."""
    problem.check_domain(trial.domain)
    arguments = trial.arguments(problem.at(trial.setting), problem.x0)
    found = jax.eval_shape(lambda: minimize(**arguments, steps=trial.horizon, key=jax.random.key(0)))
    if found.history is not None:
        columns_of(jax.tree.map(lambda leaf: np.zeros((1, 1, *leaf.shape)), found.history.states), "state", "state.")


def run_trial(trial: Trial, problem: ExperimentProblem, checkpoint: Path, bar: Any) -> Measurements:
    problem = problem.at(trial.setting)
    reference = problem.reference(trial.domain)
    arguments = trial.arguments(problem, np.array(reference.x, np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Divergence goes in the report.
        warnings.simplefilter("ignore", UpgradeWarning)  # The folder has had a note of its own.
        runs = drive(**arguments, steps=trial.horizon, seeds=trial.seeds, checkpoint=checkpoint, progress=bar)
    ok, answers = np.asarray(runs.ok), np.asarray(runs.x, np.float64)
    with np.errstate(all="ignore"):
        scores = [{"objective": problem.objective(x)} | problem.scores(x) for x in answers]
        metrics = {name: np.array([each[name] for each in scores]) for name in scores[0]}
        metrics = {"gap": metrics["objective"] - reference.optimum} | metrics | _guarantees(runs, trial, problem)
        metrics |= _optional_metrics(runs, np.array(reference.x))
    by_seed = {name: finite_or_none(np.where(ok, values, np.nan)) for name, values in metrics.items()}

    varied = next(iter(trial.setting.values()), None)
    point = Point(trial.config.name, varied, trial.horizon, trial.seeds, diverged=int(sum(~ok)))
    if point.diverged:
        return Measurements(point, None, by_seed)
    means: dict[str, Any] = dict(zip(("gap", "gap_low", "gap_high"), runs.band(metrics["gap"]), strict=True))
    means |= {name: metrics[name].mean() for name in metrics.keys() & {"regret", "bound", "certificate"}}
    point = point._replace(**{name: finite_or_none(mean) for name, mean in means.items()})
    if runs.certificate is not None:
        confidence = runs.certificate.confidence
        level = "" if confidence is None else f" {np.mean(np.asarray(confidence)):g}"
        point = point._replace(certificate_holds=runs.certificate.holds + level)
    return Measurements(point, np.asarray(runs.x)[0].tolist(), by_seed)


def _optional_metrics(runs: SweepResult, minimiser: np.ndarray) -> dict[str, np.ndarray]:
    """Each seed's recorded state, and the coverage and width of its confidence interval."""
    found = {}
    if runs.history is not None:
        states = jax.tree.map(lambda leaf: np.asarray(leaf, float)[None], runs.history.states)
        found = {name: values[0, :, -1] for name, values in columns_of(states, "state", "state.").items()}
    if runs.interval is not None:
        low, high = (np.asarray(end, float).reshape(len(runs.ok), -1) for end in runs.interval)
        found["coverage"] = ((low <= minimiser.ravel()) & (minimiser.ravel() <= high)).mean(axis=1)
        found["interval_width"] = (high - low).mean(axis=1)
    return found


def finite_or_none(values: Any) -> Any:
    """Converts to Python numbers, with None for NaN and infinity, which strict JSON cannot hold."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _guarantees(runs: SweepResult, trial: Trial, problem: ExperimentProblem) -> dict[str, np.ndarray]:
    """Each seed's regret, bound and certificate, where it has them, in the units of the gap."""
    found = {}
    if runs.regret is not None:
        regret = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), runs.regret)
        if _uses_curvature(trial.method, problem) and regret.bounded is not None and trial.oracle is None:
            regret = regret._replace(linearised=regret.bounded)
        bound = _regret_bound(trial, problem, regret, problem.reference(trial.domain).norm)
        found = {"regret": regret.linearised / regret.total_weight, "bound": bound / regret.total_weight}
    if runs.certificate is not None:
        found["certificate"] = np.asarray(runs.certificate.gap, np.float64)
    return {name: problem.scale * values for name, values in found.items() if np.isfinite(values).any()}


def _uses_curvature(method: Method, problem: ExperimentProblem) -> bool:
    """Whether the problem is as strongly convex as the learner assumes, so that its sharper regret bounds the gap."""
    learner = method.learner
    return isinstance(learner, StronglyConvexOGD) and bool(learner.strong_convexity <= problem.strong_convexity)


def _regret_bound(trial: Trial, problem: ExperimentProblem, regret: Regret, distance: float) -> Any:
    """A bound on the total weight Σα times the expected gap, or NaN where no theorem applies."""
    method, learner = trial.method, trial.method.learner
    if regret.bound is None or regret.bounded is None or trial.config.sampling not in ("iid", "exact"):
        return np.nan
    if trial.oracle is not None or not _is_covered_by_theorem(method, problem.x0):
        return np.nan
    if not np.allclose(regret.bounded, regret.linearised, rtol=_SAME_REGRET, atol=0):
        return np.nan  # The learner bounds something other than the theorem's regret.
    is_textbook = type(learner) is OGD and learner.domain is None and isinstance(vars(method).get("weights"), Uniform)
    if (
        is_textbook
        and trial.start is None
        and not trial.config.variance_reduction
        and np.isfinite(problem.gradient_bound)
    ):
        # The worst case is known before the run. For the hinge loss and η = 1/(D√T) it is D(|x*|² + 1)√T/2.
        step_size = vars(learner)["step_size"]
        return distance**2 / (2 * step_size) + step_size * problem.gradient_bound**2 * trial.horizon / 2
    # The learner's regret bound can fail if it was given too small a gradient bound, and is then not shown.
    return regret.bound if np.all(regret.linearised <= regret.bound * (1 + _BOUND_SLACK)) else np.nan

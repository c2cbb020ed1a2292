"""An experiment from its config to its files."""

import contextlib
import hashlib
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from tqdm import tqdm

from o2bjax._files import write_atomically
from o2bjax.comparison import figure_bytes, frame_bytes
from o2bjax.driver import digest
from o2bjax.experiments import output
from o2bjax.experiments._trials import Trial, plan_trials, run_trial
from o2bjax.experiments._wealth import log_wealth
from o2bjax.experiments.config import Config, imported_sources
from o2bjax.experiments.output import Curve, Folder, Report
from o2bjax.experiments.problems import ExperimentProblem, PortfolioProblem, load_problem, name_of

_UPGRADED = (
    "was begun with other library versions or on another device, so the last digits may differ from a fresh run's"
)
_REMEDY = "Try a smaller step size, a domain, or standardize = true."
_NO_SEEDS = "was begun by a release that kept only means. For seeds.csv and best.csv, choose another --out."


class _OnOneDataSet(NamedTuple):
    """The experiment on one data set."""

    config: Config
    problem: ExperimentProblem
    identity: dict[str, str]


def run_experiment(config: Config, name: str, out: Path | None) -> None:
    """Runs what is left of the experiment, prints its tables and writes its files.

    Args:
        config: The experiment.
        name: What the default folder's name starts with.
        out: The folder, or None for one under `results` that is named after the config and the data.

    Raises:
        FloatingPointError: On some data set, every method diverged at its last horizon. The files are still written.
    """
    parts = [_load(each) for each in config.for_each_data_set()]
    if len(parts) == 1:
        path = out or output.default_path(name, parts[0].identity)
        paths = [path]
    else:
        path = out or output.default_path(name, output.joint_identity([part.identity for part in parts]))
        paths = [path / each for each in _distinct([part.problem.table.name for part in parts])]
        output.require_own_overview(path, paths)
    with contextlib.ExitStack() as stack:
        for each in dict.fromkeys([path, *paths]):
            stack.enter_context(output.claimed(each))
        # Every folder is opened and every method built first, so that a mistake shows before anything runs.
        folders = [_open(each, part) for each, part in zip(paths, parts, strict=True)]
        plans = [plan_trials(part.config, part.problem) for part in parts]
        reports = {
            folder.path.name: _run_and_report(folder, part, plan)
            for folder, part, plan in zip(folders, parts, plans, strict=True)
        }
        if len(parts) > 1:
            files = {
                "best.csv": frame_bytes(output.overview(reports).reset_index()),
                f"convergence.{config.figure}": figure_bytes(_plots().overview(reports), config.figure),
            }
            _publish(output.overview_text(reports), files, path)
    _report_divergence(reports)


def _load(config: Config) -> _OnOneDataSet:
    problem = load_problem(config.problem, config.vary)
    print(f"{problem.description}: {problem.rows:,} rows, {problem.width:,} features", flush=True)
    for note in problem.notes:
        print(f"note: {note}", file=sys.stderr)
    # The data is identified by its contents and not by its path, so its file may move.
    settings = config.deciding_settings() | {"data": digest(problem.data)}
    if problem.test_data is not None:
        settings["test data"] = digest(problem.test_data)
    if sources := imported_sources([vars(part) for part in (config.problem, *config.methods, *config.players)]):
        settings["imported code"] = hashlib.sha256(b"".join(sources)).hexdigest()
    return _OnOneDataSet(config, problem, output.identity_of(settings))


def _distinct(names: list[str]) -> list[str]:
    """Folder names for the data sets, which are numbered if any two would collide."""
    stems = [name.partition(".")[0] or "data" for name in names]
    is_clear = len({stem.casefold() for stem in stems}) == len(stems)
    return stems if is_clear else [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]


def _open(path: Path, part: _OnOneDataSet) -> Folder:
    folder = Folder(path, part.identity)
    if folder.was_upgraded:
        print(f"note: {path} {_UPGRADED}", file=sys.stderr)
    if not all(folder.by_seed):
        print(f"note: {path} {_NO_SEEDS}", file=sys.stderr)
    part.problem.references = folder.references  # A resumed run must use exactly the same optima.
    return folder


def _plots() -> ModuleType:
    return importlib.import_module("o2bjax.experiments.output.plots")


def _run_and_report(folder: Folder, part: _OnOneDataSet, trials: list[Trial]) -> Report:
    config, problem, _ = part
    wealth = log_wealth(config, problem) if isinstance(problem, PortfolioProblem) else {}
    _finish_trials(trials, problem, folder)
    plots, curves = _plots(), []
    for method in config.methods:
        own = [row for row in zip(trials, folder.points, folder.by_seed, strict=True) if row[0].config is method]
        own_trials, points, by_seed = map(list, zip(*own, strict=True))
        domain, settings = name_of(own_trials[-1].domain), [trial.setting for trial in own_trials]
        curves.append(Curve(method.name, domain, points, folder.answers[method.name], settings, by_seed))
    report = Report(config, problem, curves, wealth)
    figures = {"convergence": plots.convergence(report)} | ({"wealth": plots.wealth(report)} if wealth else {})
    files = report.tables() | {"summary.json": output.json_bytes(report.summary())}
    files |= {f"{name}.{config.figure}": figure_bytes(figure, config.figure) for name, figure in figures.items()}
    _publish(output.report_text(report), files, folder.path)
    return report


def _publish(text: str, files: dict[str, bytes], path: Path) -> None:
    for name, content in files.items():
        write_atomically(path / name, content)
    print(f"\n{text}\n\nWrote {', '.join(files)} to {path}", flush=True)


def _finish_trials(trials: list[Trial], problem: ExperimentProblem, folder: Folder) -> None:
    folder.save()
    done = len(folder.points)
    if done < len(trials) and (done or folder.checkpoint.exists()):
        print(f"Carrying on from {folder.path}", file=sys.stderr)
    total, initial = (sum(trial.horizon for trial in part) for part in (trials, trials[:done]))
    bar = tqdm(total=total, initial=initial, unit="step", unit_scale=True, leave=False, mininterval=0.25)
    with bar, ThreadPoolExecutor(1) as pool:
        for trial in trials[done:]:
            if not (own := problem.at(trial.setting)).is_solved(trial.domain):
                bar.set_description("Solving for x*")
                own.reference(trial.domain)
                folder.save()
        # Matplotlib takes a second to import, so it is imported while XLA compiles. It starts after the solvers,
        # because searching for BLAS on one thread while another loads a shared library can deadlock.
        pool.submit(_plots)
        for trial in trials[done:]:
            bar.set_description(f"{trial.config.name}, T = {trial.horizon:,}", refresh=False)
            folder.add(run_trial(trial, problem, folder.checkpoint, bar))


def _report_divergence(reports: dict[str, Report]) -> None:
    hopeless = []
    for data, report in reports.items():
        names = ", ".join(curve.name for curve in report.curves if any(point.diverged for point in curve.points))
        message = f"runs of {names}{f' on {data}' * (len(reports) > 1)} diverged to NaN or infinity."
        last = [point for curve in report.curves for point in curve.points if point.horizon == curve.points[-1].horizon]
        if all(point.diverged for point in last):
            hopeless.append(message)
        elif names:
            print(f"warning: {message} {_REMEDY}", file=sys.stderr)
    if hopeless:
        raise FloatingPointError(" ".join([*hopeless, _REMEDY]))

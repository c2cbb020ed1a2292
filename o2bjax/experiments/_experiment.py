"""An experiment from its config to its files."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from o2bjax.driver import digest
from o2bjax.experiments._trials import Trial, plan_trials, run_trial
from o2bjax.experiments._wealth import log_wealth
from o2bjax.experiments.config import Config
from o2bjax.experiments.output import Curve, Folder, Report, claimed, default_path, identity_of, json_bytes
from o2bjax.experiments.problems import ExperimentProblem, PortfolioProblem, load_problem

_UPGRADED = (
    "was begun with other library versions or on another device, so the last digits may differ from a fresh run's"
)


def run_experiment(config: Config, name: str, out: Path | None) -> None:
    """Runs what is left of the experiment, prints its table and writes its files.

    Args:
        config: The experiment.
        name: What the default folder's name starts with.
        out: The folder, or None for one under `results` that is named after the config and the data.

    Raises:
        FloatingPointError: No method reached the last horizon without diverging. The files are still written.
    """
    problem = load_problem(config.problem)
    print(f"{problem.description}: {problem.rows:,} rows, {problem.width:,} features", flush=True)
    for note in problem.table.notes:
        print(f"note: {note}", file=sys.stderr)
    identity = _identity(config, problem)
    path = out or default_path(name, identity)
    with claimed(path):
        _fill(Folder(path, identity), config, problem)


def _fill(folder: Folder, config: Config, problem: ExperimentProblem) -> None:
    if folder.was_upgraded:
        print(f"note: {folder.path} {_UPGRADED}", file=sys.stderr)
    problem.references = folder.references  # A resumed run must measure against the same bits.
    trials = plan_trials(config, problem)
    wealth = log_wealth(config, problem) if isinstance(problem, PortfolioProblem) else {}
    with ThreadPoolExecutor(1) as pool:
        # Matplotlib takes a second to load, which can be spent while XLA compiles.
        loading = pool.submit(importlib.import_module, "o2bjax.experiments.output.plots")
        _finish_trials(trials, problem, folder)
    plots = loading.result()

    domains = {trial.config.name: problem.reference(trial.domain).domain for trial in trials}
    curves = [
        Curve(method, domain, [point for point in folder.points if point.method == method], folder.answers[method])
        for method, domain in domains.items()
    ]
    report = Report(config, problem, curves, wealth)
    files = {"curve.csv": report.curve_csv(), "convergence.png": plots.convergence_png(report)}
    if wealth:
        files |= {"wealth.csv": report.wealth_csv(), "wealth.png": plots.wealth_png(report)}
    files["summary.json"] = json_bytes(report.summary())
    for file, content in files.items():
        folder.write(file, content)
    print(f"{report.text()}\n\nWrote {', '.join(files)} to {folder.path}")
    _report_divergence(report)


def _identity(config: Config, problem: ExperimentProblem) -> dict[str, str]:
    """What decides the numbers. The data counts by its contents, so its file may move."""
    settings = config.model_dump(exclude={"title": True, "slopes": True, "problem": {"data", *config.problem.reading}})
    return identity_of(settings | {"data": digest(problem.data)})


def _finish_trials(trials: list[Trial], problem: ExperimentProblem, folder: Folder) -> None:
    folder.save()
    done = len(folder.points)
    if done < len(trials) and (done or folder.checkpoint.exists()):
        print(f"Carrying on from {folder.path}", file=sys.stderr)
    total, initial = (sum(trial.horizon for trial in part) for part in (trials, trials[:done]))
    with tqdm(total=total, initial=initial, unit="step", unit_scale=True, leave=False, mininterval=0.25) as bar:
        for trial in trials[done:]:
            if not problem.is_solved(trial.domain):
                bar.set_description("Solving for x*")
                problem.reference(trial.domain)
                folder.save()
            bar.set_description(f"{trial.config.name}, T = {trial.horizon:,}", refresh=False)
            folder.add(*run_trial(trial, problem, folder.checkpoint, bar))


def _report_divergence(report: Report) -> None:
    names = ", ".join(curve.name for curve in report.curves if any(point.diverged for point in curve.points))
    message = f"runs of {names} diverged to NaN or infinity. Try a smaller step size, a domain, or standardize = true."
    if all(point.diverged for point in report.points if point.horizon == report.config.steps):
        raise FloatingPointError(message)
    if names:
        print(f"warning: {message}", file=sys.stderr)

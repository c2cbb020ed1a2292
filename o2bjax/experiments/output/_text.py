"""An experiment's results as they are printed."""

from typing import Any

import numpy as np

from o2bjax.experiments.output._report import Curve, Report
from o2bjax.experiments.problems import Reference

_MOST_HOLDINGS = 10  # A wide portfolio would otherwise fill the screen.
_LEAST_HOLDING = 0.001  # A smaller share would be printed as about 0%.
_SHOWN = "test_", "coverage", "interval_"  # Scores with these prefixes are printed; the others go only to the files.
_ON_EDGE = "* This is the least or the greatest value in [vary]; a wider grid may do better."


def report_text(report: Report) -> str:
    sections = ["\n".join(map(_describe, report.problem.references.values()))]
    sections += [_table(report, curve) for curve in report.curves]
    if report.has_seeds and (len(report.curves) > 1 or report.config.vary):
        sections.append(overview_text({"": report}))
    if report.wealth:
        rows = [[name, f"{values[-1]:.4f}", f"{np.exp(values[-1]):.4g}"] for name, values in report.wealth.items()]
        sections += [_holdings(report, curve) for curve in report.curves]
        sections.append(_aligned([["", "log-wealth", "wealth"], *rows]))
    return "\n\n".join(filter(None, sections))


def overview_text(reports: dict[str, Report]) -> str:
    """Each method at its best setting, for each named data set."""
    metric = next(iter(reports.values())).metric
    number = _number if metric == "gap" else "{:.4g}".format
    rows = [["data", "method", "best setting", f"mean {metric}", "less the best", "95% interval, paired by seed"]]
    is_on_edge = False
    for name, report in reports.items():
        for place, best in enumerate(report.best().itertuples()):
            is_on_edge |= best.on_edge
            mean = number(best.mean) if np.isfinite(best.mean) else "diverged"
            difference = number(best.difference) if place and np.isfinite(best.difference) else ""
            has_interval = place and np.isfinite(best.difference_low)
            interval = f"{number(best.difference_low)} to {number(best.difference_high)}" if has_interval else ""
            rows.append([name * (not place), best.Index, best.setting + "*" * best.on_edge, mean, difference, interval])
    return "\n".join(["The methods at their last horizon, the best first", _aligned(rows), *[_ON_EDGE] * is_on_edge])


def _holdings(report: Report, curve: Curve) -> str:
    if curve.answer is None:
        return ""
    held = sorted(zip(curve.answer, report.problem.table.columns, strict=True), reverse=True)
    shares = ", ".join(f"{name} {share:.1%}" for share, name in held[:_MOST_HOLDINGS] if share >= _LEAST_HOLDING)
    return f"{curve.name} found the log-wealth {-report.problem.objective(np.array(curve.answer)):.6f}: {shares}"


def _table(report: Report, curve: Curve) -> str:
    last = curve.points[-1]
    remarks = [f"{last.seeds:,} seed{'s' * (last.seeds > 1)}"]
    if len({each.domain for each in report.curves}) > 1 or (
        len(report.problem.references) > 1 and not report.problem.varied
    ):
        remarks.append(f"x* on {curve.domain}")
    if report.config.slopes and curve.slope is not None:
        remarks.append(f"slope {curve.slope:.2f}")
    if holds := next(filter(None, (point.certificate_holds for point in curve.points)), None):
        remarks.append(f"the certificate holds {holds}")
    shown = [name for name in curve.scores()[-1] if name == report.metric or name.startswith(_SHOWN)]
    rows = [[*curve.settings[0], "horizon", "mean gap", "95% interval", "regret/Σα", "bound", "certificate", *shown]]
    for point, setting, scores in zip(curve.points, curve.settings, curve.scores(), strict=True):
        interval = "" if point.gap_low is None else f"{_number(point.gap_low)} to {_number(point.gap_high)}"
        outcome = (
            ["diverged", f"{point.diverged} of {point.seeds}"] if point.diverged else [_number(point.gap), interval]
        )
        rows.append(
            [f"{value:g}" for value in setting.values()]
            + [f"{point.horizon:,}", *outcome, *map(_number, (point.regret, point.bound, point.certificate))]
            + ["" if scores.get(name) is None else f"{scores[name]:.4g}" for name in shown]
        )
    return f"{curve.name} ({'; '.join(remarks)})\n" + _aligned(rows)


def _describe(reference: Reference) -> str:
    where = f" on {reference.domain}".removeprefix(" on Unconstrained")
    if not reference.attained:
        return (
            f"The classes are separable, so F has no minimiser. Gaps are measured from its infimum, 0, and regret "
            f"against a point with F = {reference.accuracy:.1e} and norm {reference.norm:.4g} ({reference.solver})."
        )
    accuracy = "" if reference.accuracy is None else f", duality gap {reference.accuracy:.0e}"
    return f"F(x*) = {reference.optimum:.7g} and |x*| = {reference.norm:.4g}{where} ({reference.solver}{accuracy})"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2e}"


def _aligned(rows: list[Any]) -> str:
    """A table under its first row, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.rjust(max(map(len, column)) + 2) for cell in column] for column in columns]
    return "\n".join("".join(row).rstrip() for row in zip(*padded, strict=True))

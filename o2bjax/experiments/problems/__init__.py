"""What an experiment minimises, and the reference solvers that its gaps are measured against."""

from o2bjax.experiments.config import ProblemConfig
from o2bjax.experiments.problems._base import ExperimentProblem, Reference, name_of
from o2bjax.experiments.problems._linear import LinearExperiment
from o2bjax.experiments.problems._portfolio import PortfolioProblem

__all__ = ["ExperimentProblem", "PortfolioProblem", "Reference", "load_problem", "name_of"]


def load_problem(config: ProblemConfig, vary: dict[str, list[float]] | None = None) -> ExperimentProblem:
    return PortfolioProblem(config) if config.kind == "portfolio" else LinearExperiment(config, vary or {})

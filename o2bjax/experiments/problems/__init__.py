"""What an experiment minimises, and the reference solvers that its gaps are measured against."""

from o2bjax.experiments.problems._problems import ExperimentProblem, PortfolioProblem, Reference, load_problem

__all__ = ["ExperimentProblem", "PortfolioProblem", "Reference", "load_problem"]

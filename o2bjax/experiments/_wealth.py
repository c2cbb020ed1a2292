"""Online portfolio selection: learners that trade through the periods in order, beside three benchmarks."""

import numpy as np

from o2bjax.domains import Simplex
from o2bjax.engine import play
from o2bjax.experiments._trials import formula_variables
from o2bjax.experiments.config import Config, ConfigError, build
from o2bjax.experiments.problems import PortfolioProblem
from o2bjax.learners import Learner

BENCHMARKS = "Best constant portfolio", "Best single asset", "Equal weights"


def log_wealth(config: Config, problem: PortfolioProblem) -> dict[str, np.ndarray]:
    """The log-wealth after each period, by name. It is NaN from where a player diverges."""
    portfolios = {}
    for number, player in enumerate(config.players, 1):
        place = f"players[{number}]"
        if player.name in BENCHMARKS:
            raise ConfigError(f"{place}: {player.name!r} is the name of a benchmark; choose another")
        learner = build(Learner, player.learner, formula_variables(problem, problem.rows), f"{place}.learner")
        try:
            problem.check_domain(learner.feasible_set)
            portfolios[player.name] = play(problem.loss, problem.x0, problem.data, learner, record=_itself).values
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{place}: {error}") from None
    best_asset = np.arange(problem.width) == np.log(problem.table.features).sum(axis=0).argmax()
    portfolios |= dict(zip(BENCHMARKS, (problem.reference(Simplex()).x, best_asset, problem.x0), strict=True))
    return {name: problem.log_growth(np.asarray(held, np.float64)).cumsum() for name, held in portfolios.items()}


def _itself(portfolio: np.ndarray) -> np.ndarray:
    return portfolio

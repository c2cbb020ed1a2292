"""`o2bjax fit`."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

from o2bjax.cli._reading import INFERRED, ReadingFlags

Loss = Literal["log_loss", "hinge", "squared_hinge", "squared_error", "huber", "epsilon_insensitive", "quantile"]


def fit(
    file: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    out: Annotated[Path, tyro.conf.arg(metavar="MODEL")],
    test: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None,
    task: tyro.conf.DisallowNone[Literal["classification", "regression"] | None] = None,
    loss: tyro.conf.DisallowNone[Loss | None] = None,
    penalty: Literal["l2", "l1", "elasticnet", "none"] = "l2",
    alpha: float = 1e-4,
    l1_ratio: float = 0.15,
    epsilon: float = 0.1,
    quantile: float = 0.5,
    balanced: bool = False,
    intercept: bool = True,
    max_iter: int = 1000,
    tol: float = 1e-3,
    seed: int = 0,
    reading: ReadingFlags = INFERRED,
) -> None:
    """Train a linear model on a LIBSVM file or a table, and certify its accuracy.

    Args:
        file: The training data.
        out: The model file to write.
        test: A labelled file to score the model on.
        task: By default it follows from the loss, or else from the labels.
        loss: By default log_loss for classification and squared_error for regression.
        penalty: The penalty on the coefficients.
        alpha: The penalty's strength.
        l1_ratio: The share of L1 in elasticnet.
        epsilon: The width of huber and epsilon_insensitive.
        quantile: The quantile that the quantile loss predicts.
        balanced: Weight the classes so that each counts the same.
        intercept: Whether to fit an intercept.
        max_iter: The most epochs to run.
        tol: Stop at a certified gap of this share of the objective.
        seed: Seeds the order of the rows.
    """
    if quantile != 0.5 and loss != "quantile":
        raise ValueError("--quantile needs --loss quantile")
    if epsilon != 0.1 and loss not in ("huber", "epsilon_insensitive"):
        raise ValueError("--epsilon needs --loss huber or epsilon_insensitive")
    if l1_ratio != 0.15 and penalty != "elasticnet":
        raise ValueError("--l1-ratio needs --penalty elasticnet")
    from o2bjax.models import fit_file

    settings = {
        "penalty": None if penalty == "none" else penalty,
        "alpha": alpha,
        "l1_ratio": l1_ratio,
        "fit_intercept": intercept,
        "max_iter": max_iter,
        "tol": tol,
        "random_state": seed,
    }
    regression = {"epsilon": epsilon, "quantile": quantile}
    fit_file(file, out, test, reading.options(), task, loss, balanced, settings, regression)

"""`o2bjax fit`."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, get_args

import tyro

from o2bjax.cli._reading import INFERRED, NO_ROLES, ReadingFlags, RoleFlags

_Regression = Literal["squared_error", "huber", "epsilon_insensitive", "quantile", "poisson", "gamma", "tweedie"]
Loss = Literal["log_loss", "hinge", "squared_hinge", _Regression]
_Switch = tyro.conf.FlagCreatePairsOff[bool]


def fit(
    file: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    out: Annotated[Path, tyro.conf.arg(metavar="MODEL")],
    test: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None,
    task: tyro.conf.DisallowNone[Literal["classification", "regression"] | None] = None,
    loss: tyro.conf.DisallowNone[Loss | None] = None,
    penalty: tyro.conf.DisallowNone[Literal["l2", "l1", "elasticnet", "none"] | None] = None,
    alpha: Annotated[float | Literal["auto"] | None, tyro.conf.arg(metavar="FLOAT|auto")] = None,
    standardize: _Switch = False,
    holdout: Annotated[float | None, tyro.conf.arg(metavar="SHARE")] = None,
    stream: _Switch = False,
    l1_ratio: float = 0.15,
    epsilon: float = 0.1,
    quantile: float = 0.5,
    power: float = 1.5,
    balanced: bool = False,
    intercept: bool = True,
    max_iter: int = 1000,
    tol: float = 1e-3,
    seed: int = 0,
    weight: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None,
    offset: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None,
    hash_bits: int = 18,
    reading: ReadingFlags = INFERRED,
    roles: RoleFlags = NO_ROLES,
) -> None:
    """Train a linear model on a LIBSVM file or a table, and certify its accuracy.

    Args:
        file: The training data.
        out: The model file to write.
        test: A labelled file to score the model on. It is read whole, even with --stream.
        task: By default it follows from the loss, or else from the labels.
        loss: By default log_loss for classification and squared_error for regression.
        penalty: The penalty on the coefficients. By default l2, or none for a stream without --alpha.
        alpha: The penalty's strength, 0.0001 by default, or auto to choose it by cross-validation.
        standardize: Make the penalty independent of the columns' units.
        holdout: The share of the rows on which to score a model of the others, such as 0.2.
        stream: Learn in one pass and in constant memory, with hashed categories and no certificate.
        l1_ratio: The share of L1 in elasticnet.
        epsilon: The width of huber and epsilon_insensitive.
        quantile: The quantile that the quantile loss predicts.
        power: The power of tweedie, from 1 to 2.
        balanced: Weight the classes so that each counts the same.
        intercept: Whether to fit an intercept.
        max_iter: The most epochs to run.
        tol: Stop at a certified gap of this share of the objective.
        seed: Seeds the order of the rows, the folds and the holdout.
        weight: The column of the rows' weights.
        offset: The column with a known part of each score; under a count loss, the logarithm of the exposure.
        hash_bits: Hashed words, and a stream's categories or indices, share 2 to this power of features.
    """
    if quantile != 0.5 and loss != "quantile":
        raise ValueError("--quantile needs --loss quantile")
    if epsilon != 0.1 and loss not in ("huber", "epsilon_insensitive"):
        raise ValueError("--epsilon needs --loss huber or epsilon_insensitive")
    if l1_ratio != 0.15 and penalty != "elasticnet":
        raise ValueError("--l1-ratio needs --penalty elasticnet")
    if power != 1.5 and loss != "tweedie":
        raise ValueError("--power needs --loss tweedie")
    if stream and (max_iter, tol) != (1000, 1e-3):
        raise ValueError("--stream makes one pass, and so takes no --max-iter or --tol")
    from o2bjax.models import fit_file

    penalty = penalty or ("none" if stream and alpha is None else "l2")
    settings = {
        "penalty": None if penalty == "none" else penalty,
        "alpha": 1e-4 if alpha is None else alpha,
        "l1_ratio": l1_ratio,
        "fit_intercept": intercept,
        "class_weight": "balanced" if balanced else None,
        "max_iter": max_iter,
        "tol": tol,
        "random_state": seed,
        "verbose": int(not stream),
    }
    settings |= {"epsilon": epsilon, "quantile": quantile, "power": power} if loss in get_args(_Regression) else {}
    options = reading.options() | roles.options() | {"weight": weight, "offset": offset, "hash_bits": hash_bits}
    training = {"task": task, "loss": loss, "settings": settings, "standardize": standardize, "holdout": holdout}
    with _terminated_as_interrupted() if stream else contextlib.nullcontext():
        fit_file(file, out, test, options, stream, **training)


@contextlib.contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    """Lets a stream save its model when a scheduler ends it."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)

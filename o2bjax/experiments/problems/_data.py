"""The rows of an experiment: a user's file, or one of the data sets that work offline."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from o2bjax.experiments.config import ProblemConfig

MAX_CELLS = 2**27
"""The most rows × features. The loop takes dense rows, and these fill half a gigabyte in float32."""

_LARGEST_VALUE = 1e18  # its square still fits float32


class ProblemData(NamedTuple):
    """Float64 features, dense or CSR, with what to call them and what to tell the user about them."""

    features: Any
    labels: Any
    name: str
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()


def dense(features: Any, dtype: Any = np.float64) -> np.ndarray:
    return features.astype(dtype).toarray() if sparse.issparse(features) else np.asarray(features, dtype)


def labelled_rows(config: ProblemConfig, classify: bool) -> ProblemData:
    """Rows whose labels are ±1 if `classify`, and numbers otherwise."""
    if config.data is None:
        table = _diabetes() if config.dataset == "diabetes" else _spectrum()
        if classify:
            table = table._replace(labels=np.where(table.labels > np.median(table.labels), 1.0, -1.0))
    else:
        table = _read(config, labelled=True)[0]
        if classify or table.labels.dtype.kind not in "iuf":
            table = _with_signs(table, config.data)
    features = _standardized(dense(table.features)) if config.standardize else table.features
    if (largest := max(abs(features).max(), abs(table.labels).max())) > _LARGEST_VALUE:
        raise ValueError(f"{config.data}: {largest:g} is too large for float32 (limit {_LARGEST_VALUE:g}); rescale it")
    return table._replace(features=features, labels=table.labels.astype(float))


def price_relatives(config: ProblemConfig) -> ProblemData:
    """One row a period and one column an asset. Each cell is the closing price over the one before."""
    if config.data is None:
        return _market()
    table, schema = _read(config, labelled=False)
    if text := [column.name for column in schema.columns if column.kind == "text"]:
        raise ValueError(f"{config.data}: column {text[0]!r} holds text, but price relatives are numbers; remove it")
    relatives, names = dense(table.features), schema.feature_names
    if len(names) < 2:
        raise ValueError(f"{config.data}: a portfolio needs at least two columns of price relatives")
    explanation = "A price relative is a price over the one before: positive, and near 1"
    for name, column in zip(names, relatives.T, strict=True):
        if column.min() <= 0:
            place = f"column {name!r} has {column.min():g} in data row {column.argmin() + 1}"
            raise ValueError(f"{config.data}: {place}. {explanation}.")
        if not 0.5 <= np.median(column) <= 2:
            raise ValueError(f"{config.data}: column {name!r} has the median {np.median(column):g}. {explanation}.")
    return table._replace(features=relatives, columns=tuple(names))


def _read(config: ProblemConfig, labelled: bool) -> tuple[ProblemData, Any]:
    from o2bjax.datasets import read

    path = Path(str(config.data))
    dataset = read(path, labelled=labelled, **config.reading)
    rows, width = dataset.X.shape
    if not 0 < rows * width <= MAX_CELLS:
        raise ValueError(
            f"{path}: {rows:,} rows of {width:,} features make {rows * width:,} cells, and run takes from 1 to "
            f"{MAX_CELLS:,} because it holds them dense. o2bjax fit keeps rows sparse."
        )
    return ProblemData(dataset.X, dataset.y, path.name, dataset.notes), dataset.schema


def _with_signs(table: ProblemData, path: str) -> ProblemData:
    classes = np.unique(table.labels).tolist()
    if len(classes) != 2:
        shown = ", ".join(map(repr, classes[:4])) + (", …" if len(classes) > 4 else "")
        raise ValueError(
            f"{path}: this needs two classes, but the labels have {len(classes):,} ({shown}). "
            'Choose another column with --label or, for numbers, a config with loss = "Squared".'
        )
    notes = () if classes == [-1, 1] else (f"The label {classes[0]!r} counts as -1 and {classes[1]!r} as +1.",)
    return table._replace(labels=np.where(table.labels == classes[1], 1.0, -1.0), notes=table.notes + notes)


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)


def _diabetes() -> ProblemData:
    from sklearn.datasets import load_diabetes

    features, progression = load_diabetes(return_X_y=True, scaled=False)
    return ProblemData(_standardized(features), _standardized(progression), "diabetes")


def _spectrum() -> ProblemData:
    """Noiseless rows whose curvatures fill ten decades evenly, so that no method outruns its worst-case rate."""
    features = linalg.hadamard(32) * np.geomspace(1, 1e-5, 32)
    return ProblemData(features, features.sum(axis=1), "a synthetic spectrum")


def _market() -> ProblemData:
    """Assets that all end at the same price, so that only rebalancing can pay."""
    volatility = np.linspace(0.01, 0.05, 8)
    noise = np.random.RandomState(0).standard_normal((2500, 8))
    relatives = np.exp(2e-4 + volatility * (noise - noise.mean(axis=0)))
    return ProblemData(relatives, None, "a synthetic market", columns=tuple("ABCDEFGH"))

"""The rows of an experiment: a user's files, or one of the data sets that work offline."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import linalg, sparse

from o2bjax.experiments.config import ProblemConfig

MAX_CELLS = 2**27
"""The most rows × features. The loop takes dense rows, and these fill half a gigabyte in float32."""

_LARGEST_VALUE = 1e18  # The square of this still fits float32.
_CLASSES_SHOWN = 4  # A message that listed every label of a regression would fill the screen.
_USUAL_RELATIVES = 0.5, 2  # A column whose median is outside these holds prices or returns, not price relatives.

Task = Literal["two classes", "classes", "numbers"]


class ProblemData(NamedTuple):
    """Float64 features, dense or CSR, with what to call them and what to tell the user about them."""

    features: Any
    labels: Any
    name: str
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()


def dense(features: Any, dtype: Any = np.float64) -> np.ndarray:
    return features.astype(dtype).toarray() if sparse.issparse(features) else np.asarray(features, dtype)


def row_norms(features: Any) -> np.ndarray:
    return (sparse.linalg.norm if sparse.issparse(features) else np.linalg.norm)(features, axis=1)


def labelled_rows(config: ProblemConfig, task: Task) -> tuple[ProblemData, ProblemData | None]:
    """The training rows and any test rows. Two classes become ±1, and `"classes"` one-hot rows."""
    if not config.data:
        tables = [_bundled(config.dataset[0], task)]
    else:
        train, schema = _read(config.data[0], **config.reading)
        tables = [train, *(_read(path, schema=schema, **config.reading)[0] for path in config.test)]
    for table in tables:
        if table.labels is None:
            raise ValueError(f"{table.name}: a test file needs a label in every row")
    if task != "numbers" or tables[0].labels.dtype.kind not in "iuf":
        classes = _classes(tables[0], task)
        tables = [_encoded(table, classes, task) for table in tables]
    tables = [_transformed(table, tables[0].features, config) for table in tables]
    return tables[0], tables[1] if config.test else None


def _transformed(table: ProblemData, training_features: Any, config: ProblemConfig) -> ProblemData:
    features = table.features
    if config.standardize:
        features = _standardized(dense(features), dense(training_features))
    if (largest := max(abs(features).max(), abs(table.labels).max())) > _LARGEST_VALUE:
        raise ValueError(f"{table.name}: {largest:g} is too large for float32 (limit {_LARGEST_VALUE:g}); rescale it")
    if config.normalize:
        norms = row_norms(features)
        features = sparse.diags(1 / np.where(norms > 0, norms, 1)) @ features
    if config.intercept:
        parts = [features, np.ones((len(table.labels), 1))]
        features = sparse.hstack(parts, "csr") if sparse.issparse(features) else np.hstack(parts)
    return table._replace(features=features, labels=table.labels.astype(float))


def price_relatives(config: ProblemConfig) -> ProblemData:
    """One row a period and one column an asset. Each cell is the closing price over the one before."""
    if not config.data:
        return _market()
    path = config.data[0]
    table, schema = _read(path, labelled=False, **config.reading | {"dates": "text"})  # A date only names its row.
    if text := [column.name for column in schema.columns if column.kind in ("text", "words")]:
        raise ValueError(f"{path}: column {text[0]!r} holds text, but price relatives are numbers; use --drop")
    relatives, names = dense(table.features), schema.feature_names
    if len(names) < 2:
        raise ValueError(f"{path}: a portfolio needs at least two columns of price relatives")
    explanation = "A price relative is a price over the one before: positive, and near 1"
    for name, column in zip(names, relatives.T, strict=True):
        if column.min() <= 0:
            place = f"column {name!r} has {column.min():g} in data row {column.argmin() + 1}"
            raise ValueError(f"{path}: {place}. {explanation}.")
        if not _USUAL_RELATIVES[0] <= np.median(column) <= _USUAL_RELATIVES[1]:
            raise ValueError(f"{path}: column {name!r} has the median {np.median(column):g}. {explanation}.")
    return table._replace(features=relatives, columns=tuple(names))


def _read(path: str, **options: Any) -> tuple[ProblemData, Any]:
    from o2bjax.datasets import read

    dataset = read(path, **options)
    rows, width = dataset.X.shape
    if not 0 < rows * width <= MAX_CELLS:
        raise ValueError(
            f"{path}: {rows:,} rows of {width:,} features make {rows * width:,} cells, and run takes from 1 to "
            f"{MAX_CELLS:,} because it holds them dense. o2bjax fit keeps rows sparse."
        )
    return ProblemData(dataset.X, dataset.y, Path(path).name, dataset.notes), dataset.schema


def _classes(table: ProblemData, task: Task) -> list[Any]:
    classes, rows = np.unique(table.labels).tolist(), len(table.labels)
    shown = ", ".join(map(repr, classes[:_CLASSES_SHOWN])) + (", …" if len(classes) > _CLASSES_SHOWN else "")
    found = f"the labels have {len(classes):,} ({shown}). Choose another column with --label"
    if task != "classes" and len(classes) != 2:
        raise ValueError(
            f'{table.name}: this needs two classes, but {found}, or a config with loss = "Multinomial" for more '
            'classes or "Squared" for numbers.'
        )
    if len(classes) < 2 or any(isinstance(label, float) and not label.is_integer() for label in classes[2:]):
        raise ValueError(f"{table.name}: the multinomial loss needs two or more classes, but {found}.")
    if len(classes) * rows > MAX_CELLS:
        raise ValueError(f"{table.name}: rows × classes may be at most {MAX_CELLS:,}, but {found}.")
    return classes


def _encoded(table: ProblemData, classes: list[Any], task: Task) -> ProblemData:
    if unknown := sorted(set(table.labels.tolist()) - set(classes)):
        raise ValueError(f"{table.name}: the label {unknown[0]!r} is not among those of the training file")
    if task == "classes":
        return table._replace(labels=table.labels[:, None] == np.array(classes))
    notes = () if classes == [-1, 1] else (f"The label {classes[0]!r} counts as -1 and {classes[1]!r} as +1.",)
    return table._replace(labels=np.where(table.labels == classes[1], 1.0, -1.0), notes=table.notes + notes)


def _standardized(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`values` in the units in which the columns of `like` have mean 0 and variance 1."""
    return (values - like.mean(axis=0)) / np.where(np.ptp(like, axis=0) > 0, like.std(axis=0), np.inf)


def _bundled(name: str, task: Task) -> ProblemData:
    if name not in ("diabetes", "spectrum"):
        from sklearn import datasets

        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        return ProblemData(features, labels, name)
    table = _diabetes() if name == "diabetes" else _spectrum()
    signs = np.where(table.labels > np.median(table.labels), 1.0, -1.0)
    return table if task == "numbers" else table._replace(labels=signs)


def _diabetes() -> ProblemData:
    from sklearn.datasets import load_diabetes

    features, progression = load_diabetes(return_X_y=True, scaled=False)
    return ProblemData(_standardized(features, features), _standardized(progression, progression), "diabetes")


def _spectrum() -> ProblemData:
    """Noiseless least squares with eigenvalues log-spaced over ten decades, so that worst-case rates are visible."""
    features = linalg.hadamard(32) * np.geomspace(1, 1e-5, 32)
    return ProblemData(features, features.sum(axis=1), "a synthetic spectrum")


def _market() -> ProblemData:
    """Assets that all end at the same price, so that only rebalancing can pay."""
    volatility = np.linspace(0.01, 0.05, 8)
    noise = np.random.RandomState(0).standard_normal((2500, 8))
    relatives = np.exp(2e-4 + volatility * (noise - noise.mean(axis=0)))
    return ProblemData(relatives, None, "a synthetic market", columns=tuple("ABCDEFGH"))

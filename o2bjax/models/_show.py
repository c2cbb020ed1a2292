"""A model in words, for `o2bjax show`."""

import math

import numpy as np

from o2bjax.datasets import Column, Schema, listed, spelt_time
from o2bjax.linear_model import log_link_power
from o2bjax.models._file import settings_of
from o2bjax.models._model import Model

_MOST_COLUMNS = 100  # A wider table's other columns are only counted.
_ROLES = {"label": "the label", "unused": "left out", "weight": "the weight", "offset": "the offset"}
# Each of these settings is shown only if the first name in its tuple has one of the values that follow.
_ONLY_WITH = {
    "epsilon": ("loss", "huber", "epsilon_insensitive"),
    "quantile": ("loss", "quantile"),
    "power": ("loss", "tweedie"),
    "l1_ratio": ("penalty", "elasticnet"),
    "alpha": ("penalty", "l1", "l2", "elasticnet"),
}


def certificate(model: Model) -> str:
    estimator = model.estimator
    if math.isinf(estimator.gap_):
        return "No certificate: the model was streamed, in one pass."
    units = ", on standardised columns" * model.standardized
    return f"Objective {estimator.objective_:.6g} ({estimator.loss}{units}), certified gap {estimator.gap_:.3g}"


def describe(model: Model, top: int) -> str:
    """The settings, the certificate, the scores, the columns and the `top` coefficients with the largest effects."""
    if top < 0:
        raise ValueError(f"--top must be 0 or more, not {top}")
    classes = getattr(model.estimator, "classes_", None)
    task = "Regression" if classes is None else f"Classes: {listed(model.schema.spell(classes.tolist()))}"
    sections = [
        [task, _settings(model), certificate(model), *map(str, model.scores)],
        _columns(model.schema),
        _coefficients(model, top),
    ]
    # A name from a file must not be able to move the terminal's cursor.
    lines = (line if line.isprintable() else repr(line)[1:-1] for section in sections for line in [*section, ""])
    return "\n".join(lines).rstrip()


def _settings(model: Model) -> str:
    settings = settings_of(model.estimator)
    idle = {name for name, (other, *values) in _ONLY_WITH.items() if settings[other] not in values}
    names = sorted(settings.keys() - idle - {"verbose", "warm_start"}, key=lambda name: (name != "loss", name))
    shown = {name: f"{each:.4g}" if isinstance(each := settings[name], float) else each for name in names}
    return "Settings: " + ", ".join(f"{name}={value}" for name, value in shown.items())


def _meaning(column: Column) -> str:
    if column.kind == "text":
        return f"{len(column.categories):,} categories: {listed(column.categories)}"
    if column.kind == "date":
        with_parts = f", with its {' and '.join(column.parts)}" * bool(column.parts)
        zone = f" in {column.zone}" * bool(column.zone)
        return f"date, in {column.unit} since {spelt_time(column.origin, column.unit, column.zone)}{zone}{with_parts}"
    others = {"number": f"number, mean {column.fill:.6g}", "words": "hashed words", "hashed": "hashed categories"}
    return (_ROLES | others)[column.kind]


def _aligned(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [f"  {name:{width}}  {text}" for name, text in rows]


def _columns(schema: Schema) -> list[str]:
    if schema.format == "libsvm":
        return [f"LIBSVM indices {schema.index_base} to {schema.index_base + schema.width - 1:,}"]
    names = "separator", "decimal", "encoding"
    dialect = "".join(f"; {name} {value!r}" for name in names if (value := getattr(schema, name)))
    rows = [(column.name, _meaning(column)) for column in schema.columns[:_MOST_COLUMNS]]
    more = [f"  and {len(schema.columns) - len(rows):,} more"] * (len(schema.columns) > len(rows))
    return [f"Columns ({schema.width:,} features{dialect})", *_aligned(rows), *more]


def _coefficients(model: Model, top: int) -> list[str]:
    estimator, schema = model.estimator, model.schema
    coef = np.atleast_2d(estimator.coef_)
    classes = schema.spell(np.asarray(getattr(estimator, "classes_", [])).tolist())
    outputs, places = np.nonzero(coef)
    effects = np.abs(coef[outputs, places]) * (1 if model.spreads is None else model.spreads[places])
    largest = np.argsort(-effects, kind="stable")[:top]
    towards = [f"  for {name}" for name in classes] if len(coef) > 1 else [""]
    names = schema.names_at(places[largest].tolist())
    rows = [
        (
            name,
            f"{coef[output, place]: .6g}{towards[output]}" + f"  (effect {effect:.3g})" * (model.spreads is not None),
        )
        for name, output, place, effect in zip(names, outputs[largest], places[largest], effects[largest], strict=True)
    ]
    intercepts = zip(np.atleast_1d(estimator.intercept_)[:top], towards, strict=False)
    rows += [("(intercept)", f"{value: .6g}{toward}") for value, toward in intercepts]
    scale = "; on a log scale" * bool(log_link_power(estimator))
    reading = f"; positive favours {classes[1]}" if len(classes) == 2 else scale
    order = "Ranked by effect: the coefficient's size × the standard deviation of its column"
    if model.spreads is None:
        order = "Ranked by size, which depends on the units. To rank them by effect, fit the model again."
    heading = f"Largest coefficients ({len(places):,} are not 0{reading}), each per unit of its column"
    return [heading, *_aligned(rows), order]

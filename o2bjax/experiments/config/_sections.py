"""What a config may hold."""

import collections
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
import pydantic
from pydantic import BaseModel, Field

from o2bjax.engine.loop import Loop
from o2bjax.experiments.config._spelling import suggestion

MAX_STEPS = 2**31 - 1  # The loop counts its steps in int32.
MAX_SEEDS = 100_000  # Every seed's measures are kept in `progress.json`.
MAX_HORIZONS = 1000  # Each horizon is a run of its own.
MAX_L2 = 1e38  # The loop runs in float32.
MAX_SETTINGS = 10_000  # Several varied names multiply, and each combination is built before the first one runs.

_SLACK = 1e-6  # Subtracted before epochs are rounded up to steps, so that rounding error adds no step.
_READING = {
    "label",
    "header",
    "decimal",
    "separator",
    "encoding",
    "dates",
    "categorical",
    "drop",
    "text",
    "numeric",
    "exact_text",
}
_PORTFOLIO_KEYS = {"kind", "data"} | (_READING - {"label", "categorical", "text", "dates"})
# These keys count toward a folder's identity only when they are set, so that version 1 folders still match.
_LATER_PROBLEM_KEYS = {"intercept", "normalize", "penalty"}
_LATER_METHOD_KEYS = {"oracle", "start", "record_state", "interval", "variance_reduction"}


class ConfigError(ValueError):
    """A config cannot be run. The message names the place and the cause."""


def _as_table(part: Any) -> Any:
    table = {"name": part} if isinstance(part, str) else part
    if not isinstance(table, dict) or not isinstance(table.get("name"), str):
        raise ValueError(
            'must be a name, or a table with a name and settings, in the form { name = "...", setting = 2 }'
        )
    return table


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # TOML reads 1e6 as a float.


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_column(value: Any) -> Any:
    if type(value) not in (str, int):
        raise ValueError(f"must be a column's name or position, got {value!r}")
    return value


def _one_or_several(names: list[Any]) -> Any:
    return names[0] if len(names) == 1 else names or None


Part: TypeAlias = Annotated[dict[str, Any], pydantic.BeforeValidator(_as_table)]
"""A learner, domain, conversion, weights, loss, penalty, oracle or certificate: its name and its settings."""
Count: TypeAlias = Annotated[int, Field(ge=1, le=MAX_STEPS), pydantic.BeforeValidator(_whole)]
# Text is left as it is, since checking it would turn an imported name into a plain string.
_OR_TEXT = pydantic.WrapValidator(lambda value, check: value if isinstance(value, str) else check(value))
_AS_GIVEN = pydantic.PlainSerializer(lambda value: value)
Column: TypeAlias = Annotated[str | int, pydantic.BeforeValidator(_as_column)]
_ANY_CASE = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_LISTED, _UNLISTED = pydantic.BeforeValidator(_as_list), pydantic.PlainSerializer(_one_or_several)
Bundled: TypeAlias = Annotated[Literal["diabetes", "spectrum", "iris", "wine", "digits", "breast_cancer"], _ANY_CASE]


class _Section(BaseModel, strict=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := [key for key in table if key not in cls.model_fields]):
            raise ValueError(" ".join(f"unknown key {key!r}. {cls._advice(key)}" for key in unknown))
        return table

    @classmethod
    def _advice(cls, key: str) -> str:
        if cls is Config and key in MethodConfig.model_fields.keys() - {"name"}:
            return "It belongs under [defaults] or [[methods]]."
        return suggestion(key, cls.model_fields)


class ProblemConfig(_Section):
    kind: Annotated[Literal["linear", "portfolio"], _ANY_CASE] = "linear"
    data: Annotated[list[str], _LISTED, _UNLISTED] = []
    test: Annotated[list[str], _LISTED, _UNLISTED] = []
    dataset: Annotated[list[Bundled], Field(min_length=1), _LISTED, _UNLISTED] = ["diabetes"]
    loss: Part = {"name": "Hinge"}
    l2: Annotated[float, Field(ge=0, le=MAX_L2)] = 0.0
    penalty: Part | None = None
    intercept: bool = False
    standardize: bool = False
    normalize: bool = False
    label: Column | None = None
    header: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str | None = None
    dates: str | None = None
    categorical: list[Column] = []
    drop: list[Column] = []
    text: list[Column] = []
    numeric: list[Column] = []
    exact_text: bool = False

    @pydantic.model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.kind == "portfolio" and (idle := changed - _PORTFOLIO_KEYS):
            raise ValueError(f"a portfolio takes no {' or '.join(sorted(idle))}")
        if not self.data and (idle := changed & {"test", *_READING}):
            raise ValueError(f"{' and '.join(sorted(idle))} can only go with a file; name one with --data")
        if self.test and len(self.test) != len(self.data):
            raise ValueError(
                f"each data file needs its own test file, but there are {len(self.data)} and {len(self.test)}"
            )
        if repeated := _repeated(self.data or self.dataset):
            raise ValueError(f"{repeated!r} is named twice")
        return self

    @property
    def reading(self) -> dict[str, Any]:
        """The options for `o2bjax.datasets.read`."""
        return self.model_dump(include=_READING)

    def for_each_data_set(self) -> list[Self]:
        if not self.data:
            return [self.model_copy(update={"dataset": [name]}) for name in self.dataset]
        places = [slice(place, place + 1) for place in range(len(self.data))]
        return [self.model_copy(update={"data": self.data[at], "test": self.test[at]}) for at in places]


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in collections.Counter(names).items() if count > 1), None)


class PlayerConfig(_Section):
    name: str = ""
    learner: Part

    @pydantic.model_validator(mode="after")
    def _name_after_learner(self) -> Self:
        self.name = " ".join(self.name.split()) or self.learner["name"]
        return self


class MethodConfig(PlayerConfig):
    conversion: Part = {"name": "classic"}
    weights: Part | None = None
    certificate: Part | None = None
    sampling: Annotated[Literal["iid", "shuffle", "sequential", "exact"], _ANY_CASE] = "iid"
    batch_size: Annotated[Count, _OR_TEXT, _AS_GIVEN] = 1
    oracle: Part | None = None
    start: Annotated[float | None, Field(gt=0), _OR_TEXT, _AS_GIVEN] = None
    record_state: Annotated[str | None, _OR_TEXT] = None
    interval: Annotated[float, Field(gt=0, lt=1)] | None = None
    variance_reduction: bool = False
    loop: Annotated[Loop, _ANY_CASE] = "auto"
    _inherited: frozenset[str] = frozenset()

    @property
    def is_random(self) -> bool:
        """Whether its seeds may give different runs."""
        return self.sampling in ("iid", "shuffle") or self.oracle is not None or self.start is not None

    def mark_inherited(self, keys: Iterable[str]) -> None:
        """Records that these keys came from `[defaults]`."""
        self._inherited = frozenset(keys)

    def section_of(self, key: str, place: str) -> str:
        """Where a message should say that `key` was written: under `[defaults]`, or at this method's `place`."""
        return "defaults" if key in self._inherited else place

    @pydantic.model_validator(mode="after")
    def _refuse_idle_batch_size(self) -> Self:
        if self.sampling == "exact" and self.batch_size != 1:
            raise ValueError('sampling = "exact" uses every row in each step, so it takes no batch_size')
        return self


class Config(_Section):
    version: int = 1
    title: str = ""
    steps: Count = 100_000
    epochs: Annotated[float, Field(gt=0, le=MAX_STEPS)] | None = None
    seeds: Annotated[Count, Field(le=MAX_SEEDS)] = 100
    horizons: Annotated[Count, Field(le=MAX_HORIZONS)] = 7
    first_horizon: Count = 100
    slopes: bool = False
    metric: Annotated[str, _ANY_CASE] = "gap"
    figure: Annotated[Literal["png", "pdf", "svg"], _ANY_CASE] = "png"
    vary: dict[str, Annotated[list[float], Field(min_length=1)]] = {}
    problem: ProblemConfig = ProblemConfig()
    methods: Annotated[list[MethodConfig], Field(min_length=1)] = [
        MethodConfig(learner={"name": "OGD", "step_size": "1 / (D * sqrt(T))"})
    ]
    players: list[PlayerConfig] = []

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for key, entries in ("methods", self.methods), ("players", self.players):
            if repeated := _repeated(entry.name for entry in entries):
                raise ValueError(f"two {key} are called {repeated!r}; give each its own name")
        if self.players and self.problem.kind != "portfolio":
            raise ValueError('players need kind = "portfolio" under [problem]')
        if {"steps", "epochs"} <= self.model_fields_set:
            raise ValueError("steps and epochs both give the length of a run; keep one")
        if len(self.vary) > 1 and (count := math.prod(map(len, self.vary.values()))) > MAX_SETTINGS:
            raise ValueError(f"vary: its lists make {count:,} combinations, and the limit is {MAX_SETTINGS:,}")
        return self

    def for_each_data_set(self) -> list[Self]:
        return [self.model_copy(update={"problem": problem}) for problem in self.problem.for_each_data_set()]

    def horizons_of(self, method: MethodConfig, rows: int, batch_size: int) -> list[int]:
        """Log-spaced horizons up to the run's length. A short run starts earlier, so that it still makes a curve."""
        steps = self.steps
        if self.epochs is not None:
            steps = math.ceil(self.epochs * (1 if method.sampling == "exact" else rows / batch_size) - _SLACK)
        if steps > MAX_STEPS:
            raise ConfigError(f"epochs: they take {steps:,} steps on {rows:,} rows, and the limit is {MAX_STEPS:,}")
        steps = max(steps, 1)
        first = self.first_horizon if self.first_horizon < steps else 1
        return sorted({round(horizon) for horizon in np.geomspace(steps, first, self.horizons).tolist()})

    def deciding_settings(self) -> dict[str, Any]:
        """The settings that affect the results, without those for locating the data, choosing a loop or display."""
        unused = _LATER_PROBLEM_KEYS - self.problem.model_dump(exclude_defaults=True).keys()
        shown: dict[str, Any] = dict.fromkeys(("version", "title", "slopes", "metric", "figure"), True)
        shown["methods"] = {"__all__": {"loop"}}
        settings = self.model_dump(exclude=shown | {"problem": {"data", "test", *_READING, *unused}})
        for method in settings["methods"]:
            for key in _LATER_METHOD_KEYS:
                if not method[key]:
                    del method[key]
        return {key: value for key, value in settings.items() if value is not None}

"""The config file. Its defaults are the hinge-loss example."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
import pydantic
from pydantic import BaseModel, Field

from o2bjax.experiments.config._spelling import suggestion

VERSION = 1
MAX_STEPS = 2**31 - 1
MAX_SEEDS = 100_000
MAX_BYTES = 1 << 20  # A longer file is data that was passed as a config by mistake.
MAX_DEPTH = 20  # Building parts that are nested more deeply could exhaust Python's stack.


class ConfigError(ValueError):
    """A config cannot be run. The message names the place and the cause."""


def _as_table(part: Any) -> Any:
    table = {"name": part} if isinstance(part, str) else part
    if not isinstance(table, dict) or not isinstance(table.get("name"), str):
        raise ValueError('must be a name, or a table with a name and settings, such as { name = "Ball", radius = 2 }')
    return table


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # TOML reads 1e6 as a float


Part: TypeAlias = Annotated[dict[str, Any], pydantic.BeforeValidator(_as_table)]
"""A learner, domain, conversion, weights, loss or certificate: its name and its settings."""
Count: TypeAlias = Annotated[int, Field(ge=1, le=MAX_STEPS), pydantic.BeforeValidator(_whole)]
Positive: TypeAlias = Annotated[float, Field(gt=0)]
_ANY_CASE = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Section(BaseModel, strict=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := [key for key in table if key not in cls.model_fields]):
            raise ValueError(" ".join(f"unknown key {key!r}. {suggestion(key, cls.model_fields)}" for key in unknown))
        return table


class ProblemConfig(_Section):
    kind: Annotated[Literal["linear", "portfolio"], _ANY_CASE] = "linear"
    data: str | None = None
    dataset: Annotated[Literal["diabetes", "spectrum"], _ANY_CASE] = "diabetes"
    loss: Part = {"name": "Hinge"}
    l2: Annotated[float, Field(ge=0, le=1e38)] = 0.0
    standardize: bool = False
    label: str | int | None = None
    header: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    categorical: list[str | int] = []

    @pydantic.model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.kind == "portfolio" and (idle := changed - {"kind", "data", "header", "decimal", "separator"}):
            raise ValueError(f"a portfolio takes no {' or '.join(sorted(idle))}")
        if self.data is None and (idle := changed & self.reading.keys()):
            raise ValueError(f"{' and '.join(sorted(idle))} can only describe a file; name one with --data")
        return self

    @property
    def reading(self) -> dict[str, Any]:
        """The options for `o2bjax.datasets.read`."""
        return self.model_dump(include={"label", "header", "decimal", "separator", "categorical"})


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
    batch_size: Count = 1

    @pydantic.model_validator(mode="after")
    def _refuse_idle_batch_size(self) -> Self:
        if self.sampling == "exact" and self.batch_size != 1:
            raise ValueError('sampling = "exact" uses every row in each step, so it takes no batch_size')
        return self


class Config(_Section):
    version: int = VERSION
    title: str = ""
    steps: Count = 100_000
    seeds: Annotated[Count, Field(le=MAX_SEEDS)] = 100
    horizons: Annotated[Count, Field(le=1000)] = 7
    first_horizon: Count = 100
    slopes: bool = False
    vary: Annotated[dict[str, Annotated[list[Positive], Field(min_length=1)]], Field(max_length=1)] = {}
    problem: ProblemConfig = ProblemConfig()
    methods: Annotated[list[MethodConfig], Field(min_length=1)] = [
        MethodConfig(learner={"name": "OGD", "step_size": "1 / (D * sqrt(T))"})
    ]
    players: list[PlayerConfig] = []

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for key, entries in ("methods", self.methods), ("players", self.players):
            names = [entry.name for entry in entries]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {key} are called {repeated[0]!r}; give each its own name")
        if self.players and self.problem.kind != "portfolio":
            raise ValueError('players need kind = "portfolio" under [problem]')
        return self

    def horizon_list(self) -> list[int]:
        """Log-spaced horizons that end at `steps`. A short run starts earlier, so that it still makes a curve."""
        first = self.first_horizon if self.first_horizon < self.steps else 1
        return sorted({round(horizon) for horizon in np.geomspace(self.steps, first, self.horizons).tolist()})


def load_config(
    path: Path | None,
    *,
    steps: int | None = None,
    seeds: int | None = None,
    data: Path | None = None,
    reading: dict[str, Any] | None = None,
) -> Config:
    """Reads a config, or takes the default, and lays the command line's options over it."""
    table = {} if path is None else _read(path)
    table |= {key: value for key, value in {"steps": steps, "seeds": seeds}.items() if value is not None}
    if isinstance(problem := table.setdefault("problem", {}), dict):
        problem |= {key: list(value) if isinstance(value, tuple) else value for key, value in (reading or {}).items()}
        if data is not None:
            problem["data"] = str(data)
        elif path is not None and isinstance(problem.get("data"), str):
            problem["data"] = str(path.parent / Path(problem["data"]).expanduser())
    try:
        return Config.model_validate(table)
    except pydantic.ValidationError as error:
        complaints = "\n  ".join(map(_complaint, error.errors()))
        raise ConfigError(complaints if path is None else f"{path}: {complaints}") from None


def _read(path: Path) -> dict[str, Any]:
    too_deep = ConfigError(f"{path} nests its tables and lists more than {MAX_DEPTH} deep")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is longer than a config may be, {MAX_BYTES:,} bytes. A data file goes after --data.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = "" if path.suffix.lower() == ".toml" else " A data file goes after --data."
        raise ConfigError(f"{path} is not a TOML config: {error}.{hint}") from None
    if _nests_deeper(table, MAX_DEPTH):
        raise too_deep
    if not table:
        raise ConfigError(f"{path} holds no settings")
    if isinstance(version := table.get("version"), int) and version != VERSION:
        raise ConfigError(f"{path} has version {version}, and this o2bjax reads version {VERSION}")
    return table


def _nests_deeper(value: Any, depth: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _nests_deeper(each, depth - 1) for each in inside)


def _complaint(error: Any) -> str:
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        message = "is missing"
    elif error["type"] == "model_type":
        message = f"should be a table, got {error['input']!r}"
    elif error["type"] == "list_type" and place in ("methods", "players"):
        message = f"start each with [[{place}]], in double brackets"
    else:
        message = f"{error['msg'].removeprefix('Input ')}, got {error['input']!r}"
    return f"{place}: {message}" if place else message

"""Reads a config file, and applies the command line's options as overrides."""

import tomllib
from pathlib import Path
from typing import Any

import pydantic

from o2bjax.experiments.config._imports import with_imports
from o2bjax.experiments.config._sections import Config, ConfigError, MethodConfig
from o2bjax.experiments.config._spelling import suggestion

VERSION = 4
MAX_BYTES = 1 << 20  # A longer file is data that was passed as a config by mistake.
MAX_DEPTH = 20  # Building parts that are nested more deeply could exhaust Python's stack.

_RULES = {
    "missing": "is missing",
    "too_short": "must not be empty",
    "greater_than": "must be above {gt:,.10g}",
    "greater_than_equal": "must be at least {ge:,.10g}",
    "less_than_equal": "must be at most {le:,.10g}",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "finite_number": "must be finite",
    "bool_type": "must be true or false",
    "string_type": "must be text in quotes",
    "list_type": "must be a list in square brackets",
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "literal_error": "must be {expected}",
}
_LONGEST_QUOTE = 80  # A whole table that was put in the wrong place would bury the message.

# The step is ten times the safe one, so that its noise shows in the last iterate, and the average removes it.
_EXAMPLE = [
    {"name": name, "conversion": conversion, "learner": {"name": "OGD", "step_size": "10 / (D * sqrt(T))"}}
    for name, conversion in (("OGD", "classic"), ("OGD without averaging", "last_iterate"))
]


def load_config(
    path: Path | None, *, problem: dict[str, Any] | None = None, allow_imports: bool = False, **options: Any
) -> Config:
    """Reads a config, or takes the default example.

    Args:
        path: The TOML file.
        problem: Keys that replace those under `[problem]`.
        allow_imports: Whether a name of the form `module:name` may be imported.
        **options: Keys that replace those at the top, unless they are None.
    """
    table: dict[str, Any] = {"methods": _EXAMPLE} if path is None else _read(path)
    given = {key: value for key, value in options.items() if value is not None}
    if given.keys() & {"steps", "epochs"}:
        table = {key: value for key, value in table.items() if key not in ("steps", "epochs")}
    table |= given
    inherited: list[set[str]] = []
    try:
        if path is not None:
            inherited = _apply_defaults(table)
            table = with_imports(table, path.parent, allow_imports)
        if isinstance(section := table.setdefault("problem", {}), dict):
            _locate_files(section, path, problem or {})
        config = Config.model_validate(table)
        for method, keys in zip(config.methods, inherited, strict=False):
            method.mark_inherited(keys)
        return config
    except pydantic.ValidationError as error:
        # A fault under [defaults] is found once for each method.
        complaints = "\n  ".join(dict.fromkeys(_complaint(each, inherited) for each in error.errors()))
    except ConfigError as error:
        complaints = str(error)
    raise ConfigError(complaints if path is None else f"{path}: {complaints}")


def _apply_defaults(table: dict[str, Any]) -> list[set[str]]:
    """Moves the keys of `[defaults]` into each method that lacks them, and returns those that each method got."""
    defaults, methods = table.pop("defaults", {}), table.get("methods", [{}])
    if not isinstance(defaults, dict):
        raise ConfigError("defaults: must be one table, which starts with [defaults]")
    if unknown := [key for key in defaults if key not in MethodConfig.model_fields]:
        raise ConfigError(f"defaults: unknown key {unknown[0]!r}. {suggestion(unknown[0], MethodConfig.model_fields)}")
    if not defaults or not isinstance(methods, list):
        return []
    table["methods"] = [defaults | method if isinstance(method, dict) else method for method in methods]
    return [defaults.keys() - method.keys() if isinstance(method, dict) else set() for method in methods]


def _locate_files(section: dict[str, Any], path: Path | None, given: dict[str, Any]) -> None:
    """Resolves file names against the config's folder, and then applies the `given` overrides, in place."""
    for key in section.keys() & {"data", "test"}:
        names = [section[key]] if isinstance(section[key], str) else section[key]
        if path is not None and isinstance(names, list) and all(isinstance(name, str) for name in names):
            section[key] = [str(path.parent / Path(name).expanduser()) for name in names]
    if "data" in given:
        section.pop("test", None)  # The config's test files belong to the data that is being replaced.
    section |= {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}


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
    if isinstance(version := table.get("version"), int) and not 1 <= version <= VERSION:
        raise ConfigError(f"{path} has version {version}, and this o2bjax reads up to {VERSION}")
    return table


def _nests_deeper(value: Any, depth: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _nests_deeper(each, depth - 1) for each in inside)


def _complaint(error: Any, inherited: list[set[str]]) -> str:
    """One of pydantic's errors in the config's own terms. `inherited` has each method's keys from `[defaults]`."""
    parts = error["loc"]
    if inherited and len(parts) > 2 and parts[0] == "methods" and parts[2] in inherited[parts[1]]:
        parts = "defaults", *parts[2:]
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    elif error["type"] == "list_type" and place in ("methods", "players"):
        message = f"start each with [[{place}]], in double brackets"
    else:
        message = _RULES.get(error["type"], "cannot have this value").format(**error.get("ctx", {}))
        if error["type"] not in ("missing", "too_short"):
            given = error["input"]
            message += f", got {str(given).lower() if isinstance(given, bool) else repr(given)[:_LONGEST_QUOTE]}"
    return f"{place}: {message}" if place else message

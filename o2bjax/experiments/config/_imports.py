"""Names of the form `module:name`. Importing runs code, so it happens only here and only with permission.

A loss is a `Loss` or a convex function `loss(x, (features, label))`. `start` is a function of a key, and `record_state`
one of the state. Any other part is a class or a function that makes it from the table's other keys. The module's bytes
are part of a results folder's identity.
"""

import importlib
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from o2bjax.experiments.config._sections import ConfigError

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class Imported(str):
    """A name as the config wrote it, with the object that it stands for and the bytes of that object's module."""

    target: Any
    source: bytes


def with_imports(table: dict[str, Any], folder: Path, allowed: bool) -> dict[str, Any]:
    """`table`, in which each `module:name` among the parts of a method, a player or the problem is `Imported`."""

    def resolved(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: resolved(value) for key, value in part.items()}
        return _imported(part, folder, allowed) if isinstance(part, str) and _REFERENCE.fullmatch(part) else part

    entries: list[Any] = [table.get("problem")]
    entries += [entry for key in ("methods", "players") if isinstance(table.get(key), list) for entry in table[key]]
    for entry in filter(lambda entry: isinstance(entry, dict), entries):
        parts = entry.keys() & {"loss", "penalty", "learner", "conversion", "weights", "certificate", "oracle"}
        parts |= entry.keys() & {"start", "record_state"}
        entry |= {key: resolved(entry[key]) for key in parts}
    return table


def _imported(text: str, folder: Path, allowed: bool) -> Imported:
    if not allowed:
        raise ConfigError(
            f"{text!r} would import a module, which runs its code. If you trust it, pass --allow-imports."
        )
    name = Imported(text)
    sys.path.insert(0, beside_config := str(folder.resolve()))
    try:
        importlib.invalidate_caches()
        name.target = pkgutil.resolve_name(text)
    except Exception as error:  # A user's module may raise anything.
        raise ConfigError(f"{text!r} cannot be imported: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(beside_config)
    file = getattr(sys.modules[text.partition(":")[0]], "__file__", None)
    name.source = b"" if file is None else Path(file).read_bytes()
    return name


def imported_sources(value: Any) -> list[bytes]:
    """The code behind every imported name in a config's values."""
    if isinstance(value, Imported):
        return [value.source]
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [source for each in inside for source in imported_sources(each)]

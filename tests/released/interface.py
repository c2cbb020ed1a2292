"""The names, arguments and flags that the installed release offers."""

import contextlib
import enum
import importlib
import inspect
import io
import re
from pathlib import Path

import o2bjax
from o2bjax.cli import main


def _manual():
    root = Path(o2bjax.__file__).parents[1]
    return "\n".join(page.read_text(encoding="utf-8") for page in [root / "README.md", *root.glob("docs/*.md")])


def names_in_the_manual():
    """Every dotted name that the manual mentions or imports."""
    manual = _manual()
    names = {f"o2bjax{name}" for name in re.findall(r"\bo2b(?:jax)?((?:\.[A-Za-z]\w*)+)", manual)}
    for module, imported in re.findall(r"^from (o2bjax[\w.]*) import ([\w, ]+)", manual, re.MULTILINE):
        names |= {f"{module}.{name.split()[0]}" for name in imported.split(",")}
    return sorted(names)


def _parameters(function):
    if isinstance(function, type) and issubclass(function, Exception | enum.Enum):  # Python supplies these.
        return []
    try:
        parameters = inspect.signature(function).parameters.values()
    except TypeError:
        return []
    texts = [str(each.replace(annotation=each.empty)) + "*" * (each.kind == each.KEYWORD_ONLY) for each in parameters]
    return [re.sub(r" at 0x\w+", "", text) for text in texts]


def signatures():
    """Each public name's parameters, and those of its own public members. A star marks one that is keyword-only."""
    public = {f"o2bjax.{name}": getattr(o2bjax, name) for name in o2bjax.__all__}
    for name in re.findall(r"^::: (o2bjax\.[\w.]+)$", _manual(), re.MULTILINE):
        parent, _, last = name.rpartition(".")
        value = getattr(importlib.import_module(parent), last, None) or importlib.import_module(name)
        members = {f"{name}.{member}": getattr(value, member) for member in getattr(value, "__all__", ())}
        public |= members or {name: value}
    found = {}
    for name, value in public.items():
        found[name] = _parameters(value)
        owners = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("o2bjax")]
        for member in sorted({member for owner in owners for member in vars(owner) if not member.startswith("_")}):
            is_method = inspect.isfunction(inspect.getattr_static(value, member))
            found[f"{name}.{member}"] = _parameters(getattr(value, member)) if is_method else []
    return found


def flags():
    found = {}
    for command in "run", "fit", "predict", "show":
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"--[a-z][a-z0-9-]+", text.getvalue())))
    return found

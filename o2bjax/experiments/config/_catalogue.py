"""Builds the library's objects from a config's tables, by reading the library's own exports and signatures."""

import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from o2bjax import certificates, conversions, domains, learners, losses, weights
from o2bjax.certificates import Monitor
from o2bjax.experiments.config._file import ConfigError, MethodConfig
from o2bjax.experiments.config._formula import Schedule, Variables, evaluate
from o2bjax.experiments.config._spelling import folded, suggestion

_FAMILIES: dict[type, tuple[str, Any]] = {
    learners.Learner: ("learner", learners),
    domains.Domain: ("domain", domains),
    weights.Weights: ("weights", weights),
    losses.Loss: ("loss", losses),
    Monitor: ("certificate", certificates),
    conversions.Method: ("conversion", conversions),
}
_CAPS = ".max_wealth", ".max_distance"  # For these, a number too large for float32 simply means no cap.


def catalogue(family: type) -> dict[str, Callable[..., Any]]:
    """The public classes and functions that make a `family`, by name."""

    def makes_one(maker: Any) -> bool:
        if inspect.isfunction(maker):
            made = typing.get_type_hints(maker).get("return")
            return isinstance(made, type) and issubclass(made, family)
        # A config's point is one vector, so it has no parts for a product.
        concrete = isinstance(maker, type) and not inspect.isabstract(maker) and maker is not domains.Product
        return concrete and issubclass(maker, family)

    module = _FAMILIES[family][1]
    return {name: getattr(module, name) for name in module.__all__ if makes_one(getattr(module, name))}


def build(family: type, part: Any, variables: Variables, place: str, **built: Any) -> Any:
    """The object that `part` describes.

    Args:
        family: The base class of what is wanted.
        part: A name, or a table with a name and settings.
        variables: What formulas may mention.
        place: Where the part stands in the config, for messages.
        **built: Further settings, which are objects already.
    """
    settings = dict(part) if isinstance(part, dict) else {"name": part}
    name, noun, makers = settings.pop("name", None), _FAMILIES[family][0], catalogue(family)
    if not isinstance(name, str):
        raise ConfigError(f"{place}: a {noun} is a name, or a table with a name and settings; got {part!r}")
    title = next((title for title in makers if folded(title) == folded(name)), None)
    if title is None:
        raise ConfigError(f"{place}: unknown {noun} {name!r}. {suggestion(name, makers)}")
    maker = makers[title]
    parameters, hints = inspect.signature(maker).parameters, typing.get_type_hints(maker)
    for key in [*settings, *built]:
        if key not in parameters:
            raise ConfigError(f"{place}: {title} has no setting {key!r}. {suggestion(key, parameters)}")
        if key in settings and key in built:
            raise ConfigError(f"{place}: {key} is given twice")
    if "steps" in parameters:
        settings.setdefault("steps", "T")
    shift = 0 if family is weights.Weights else 1
    arguments = {
        key: _setting(value, hints[key], variables, f"{place}.{key}", shift) for key, value in settings.items()
    }
    for key, value in arguments.items():
        _require_float32(value, f"{place}.{key}")
    arguments |= built
    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in arguments]:
        raise ConfigError(f"{place}: {title} needs {' and '.join(missing)}")
    try:
        return maker(**arguments)
    except (OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"{place}: {error}") from None


def build_method(config: MethodConfig, variables: Variables, place: str) -> conversions.Method:
    parts = {"learner": build(learners.Learner, config.learner, variables, f"{place}.learner")}
    if config.weights is not None:
        parts["weights"] = build(weights.Weights, config.weights, variables, f"{place}.weights")
    return build(conversions.Method, config.conversion, variables, f"{place}.conversion", **parts)


def _require_float32(value: Any, place: str) -> None:
    """Refuses a number that the loop, which runs in float32, would take for infinity or for 0."""
    if not isinstance(value, int | float | np.ndarray) or place.endswith(_CAPS):
        return
    smallest, largest = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    for number in np.ravel(value).tolist():
        if 0 < abs(number) < smallest or largest < abs(number) < np.inf:
            raise ConfigError(
                f"{place}: is beyond float32, whose numbers run from {smallest:.2g} to {largest:.2g} in size"
            )


def _mentioned(hint: Any) -> Iterator[Any]:
    """The types, generic forms and literal values in an annotation."""
    yield typing.get_origin(hint) or hint
    if typing.get_origin(hint) is not Callable:
        for argument in typing.get_args(hint):
            yield from _mentioned(argument)


def _setting(value: Any, hint: Any, variables: Variables, place: str, shift: int) -> Any:
    """A TOML value as what the annotation `hint` asks for."""
    kinds = list(_mentioned(hint))
    for family in _FAMILIES:
        if any(isinstance(kind, type) and issubclass(kind, family) for kind in kinds):
            return build(family, value, variables, place)
    if isinstance(value, bool) != (bool in kinds):
        raise ConfigError(f"{place}: must be {'true or false' if bool in kinds else 'a number'}, got {value!r}")
    if isinstance(value, int | float) or str in kinds or typing.Literal in kinds:
        return value
    if isinstance(value, list) and Any in kinds and all(type(item) in (int, float) for item in value):
        return np.array(value, float)
    if not isinstance(value, str):
        raise ConfigError(f"{place}: must be a number or a formula, got {value!r}")
    try:
        result = evaluate(value, variables, shift)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    if isinstance(result, Schedule) and Callable not in kinds:
        raise ConfigError(f"{place}: this setting is fixed for the run, so it cannot mention t. T is the horizon.")
    return result

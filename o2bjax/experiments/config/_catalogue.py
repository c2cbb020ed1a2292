"""Builds the library's objects from a config's tables, by reading the library's own exports and signatures."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax

from o2bjax import certificates, conversions, domains, learners, losses, oracles, penalties, weights
from o2bjax.certificates import Monitor
from o2bjax.experiments.config._formula import Schedule, Variables, evaluate
from o2bjax.experiments.config._imports import Imported
from o2bjax.experiments.config._sections import ConfigError, MethodConfig
from o2bjax.experiments.config._spelling import folded, suggestion
from o2bjax.optax_adapter import from_optax

_FAMILIES: dict[type, tuple[str, Any]] = {
    learners.Learner: ("learner", learners),
    learners.MirrorMap: ("mirror map", learners),
    domains.Domain: ("domain", domains),
    weights.Weights: ("weights", weights),
    losses.Loss: ("loss", losses),
    penalties.Penalty: ("penalty", penalties),
    oracles.Oracle: ("oracle", oracles),
    Monitor: ("certificate", certificates),
    conversions.Method: ("conversion", conversions),
}
_OF_PARTS = domains.Product, learners.PerBlock  # These need a pytree of parts, but a config's point is one array.
_PARTS_BY_KEY = {"learner": learners.Learner, "domain": domains.Domain, "weights": weights.Weights}
_CAPS = ".max_wealth", ".max_distance"  # For these, a number too large for float32 simply means no cap.


@functools.cache
def catalogue(family: type) -> dict[str, Callable[..., Any]]:
    """The public classes and functions that make a `family`, by name."""
    module = _FAMILIES[family][1]
    offered = {name: getattr(module, name) for name in module.__all__}
    return {name: maker for name, maker in offered.items() if maker not in _OF_PARTS and _makes(family, maker)}


@functools.cache
def _optax_optimisers() -> dict[str, Callable[..., Any]]:
    return {
        f"{module.__name__}.{name}": maker
        for module in (optax, optax.contrib)
        for name, maker in vars(module).items()
        if inspect.isfunction(maker) and "learning_rate" in inspect.signature(maker).parameters
    }


@functools.cache
def _hints(maker: Any) -> dict[str, Any]:
    """The annotations of `maker`, or none if they name what its module imports only for a type checker."""
    try:
        return typing.get_type_hints(maker)
    except (NameError, TypeError):
        return {}


def _makes(family: type, maker: Any) -> bool:
    made = _hints(maker).get("return") if inspect.isfunction(maker) else maker
    return isinstance(made, type) and issubclass(made, family) and not inspect.isabstract(maker)


def _find(family: type, name: str, place: str) -> tuple[str, Any]:
    """The canonical spelling of `name`, and the class or function that it names."""
    if isinstance(name, Imported):
        return name, name.target
    is_optax = family is learners.Learner and folded(name).startswith("optax")
    makers = _optax_optimisers() if is_optax else catalogue(family)
    for title, maker in makers.items():
        if folded(title) == folded(name):
            return title, maker
    if family is learners.Learner and f"optax.{name.lower()}" in _optax_optimisers():
        raise ConfigError(f"{place}: unknown learner {name!r}. Did you mean 'optax.{name.lower()}'?")
    raise ConfigError(f"{place}: unknown {_FAMILIES[family][0]} {name!r}. {suggestion(name, makers)}")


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
    name, noun = settings.pop("name", None), _FAMILIES[family][0]
    if not isinstance(name, str):
        raise ConfigError(f"{place}: a {noun} is a name, or a table with a name and settings; got {part!r}")
    title, maker = _find(family, name, place)
    is_loss_function = family is losses.Loss and callable(maker) and not isinstance(maker, type)
    if is_loss_function or isinstance(maker, family):
        if settings or built:
            raise ConfigError(f"{place}: {title} is ready as it is, and takes no {' or '.join([*settings, *built])}")
        return maker
    if not callable(maker):
        raise ConfigError(f"{place}: {title} is neither a {noun} nor a class or function that makes one")
    make = maker
    if title in _optax_optimisers():
        domain = None
        if "domain" in settings:
            domain = build(domains.Domain, settings.pop("domain"), variables, f"{place}.domain")
        make = functools.partial(from_optax, maker, domain)
    shift = 0 if family is weights.Weights else 1  # Weights count their rounds from 1, and schedules from 0.
    arguments = _arguments(maker, title, settings, built, variables, place, shift)
    try:
        made = make(**arguments)
        if family is learners.Learner and isinstance(made, optax.GradientTransformation):
            made = from_optax(made)
    except (OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"{place}: {error}") from None
    if not isinstance(made, family):
        raise ConfigError(f"{place}: {title} must make a {noun}, but it made a {type(made).__name__}")
    return made


def _arguments(
    maker: Any,
    title: str,
    settings: dict[str, Any],
    built: dict[str, Any],
    variables: Variables,
    place: str,
    shift: int,
) -> dict[str, Any]:
    """The config's `settings` as arguments of `maker`, with the `built` ones."""
    declared = inspect.signature(maker).parameters.values()
    parameters = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for key in [*settings, *built]:
        if key not in parameters:
            raise ConfigError(f"{place}: {title} has no setting {key!r}. {suggestion(key, parameters)}")
        if key in settings and key in built:
            raise ConfigError(f"{place}: {key} is given twice")
    if "steps" in parameters:
        settings.setdefault("steps", "T")
    arguments = dict(built)
    for key, value in settings.items():
        is_ours = maker.__module__.startswith("o2bjax.")
        hint = _hints(maker)[key] if is_ours else _guessed_hint(maker, parameters[key], value)
        arguments[key] = _setting(value, hint, variables, f"{place}.{key}", shift)
        _require_float32(arguments[key], f"{place}.{key}")
    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in arguments]:
        raise ConfigError(f"{place}: {title} needs {' and '.join(missing)}")
    return arguments


def _guessed_hint(maker: Any, parameter: inspect.Parameter, value: Any) -> Any:
    """A stand-in for the annotation in other people's code, which may be missing or too broad to use."""
    for kind in (*_mentioned(_hints(maker).get(parameter.name)), _PARTS_BY_KEY.get(parameter.name)):
        if kind in _FAMILIES:
            return kind
    if isinstance(parameter.default, bool | str):
        return type(parameter.default)
    if isinstance(value, bool) and not isinstance(parameter.default, int | float) and parameter.name != "learning_rate":
        return bool
    return Any | Callable if parameter.name in ("learning_rate", "step_size") else Any


def build_number(value: Any, variables: Variables, place: str) -> float:
    """A positive number, or the value of a formula for one."""
    number = _setting(value, float, variables, place, 0)
    if not 0 < number < np.inf:
        raise ConfigError(f"{place}: must be positive and finite, got {number!r}")
    return float(number)


def build_method(config: MethodConfig, variables: Variables, place: str) -> conversions.Method:
    def part(family: type, key: str, **built: Any) -> Any:
        return build(family, getattr(config, key), variables, f"{config.section_of(key, place)}.{key}", **built)

    parts = {"learner": part(learners.Learner, "learner")}
    if config.weights is not None:
        parts["weights"] = part(weights.Weights, "weights")
    return part(conversions.Method, "conversion", **parts)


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
    if isinstance(value, Imported):
        return value.target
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

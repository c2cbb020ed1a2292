"""What the estimators' arguments may be. scikit-learn keeps its own checks of this kind private."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Choice(NamedTuple):
    """One kind of value that an argument may take."""

    description: str
    allows: Callable[[Any], bool]


Choices: TypeAlias = Mapping[str, Sequence[Choice]]


def named(*names: str) -> Choice:
    return Choice(", ".join(map(repr, names)), lambda value: isinstance(value, str) and value in names)


def instance_of(kind: type) -> Choice:
    return Choice(f"a {kind.__name__}", lambda value: isinstance(value, kind))


def number(description: str, allows: Callable[[Any], bool]) -> Choice:
    return Choice(f"a number {description}", lambda value: isinstance(value, Real) and allows(value))


def whole_number(least: int) -> Choice:
    return Choice(
        f"a whole number of {least} or more", lambda value: isinstance(value, Integral) and int(value) >= least
    )


NONE = Choice("None", lambda value: value is None)
BOOLEAN = Choice("a bool", lambda value: isinstance(value, bool | np.bool_))
NON_NEGATIVE = number("of 0 or more", lambda value: 0 <= value < math.inf)
SEED = Choice("a whole number from 0 to 2³² − 1", lambda value: isinstance(value, Integral) and 0 <= int(value) < 2**32)
PENALTY = named("l2", "l1", "elasticnet")


def check_parameters(estimator: Any, choices: Choices) -> None:
    for name, options in choices.items():
        value = getattr(estimator, name)
        if not any(option.allows(value) for option in options):
            allowed = " or ".join(option.description for option in options)
            raise ValueError(f"The {name!r} parameter of {type(estimator).__name__} must be {allowed}. Got {value!r}.")

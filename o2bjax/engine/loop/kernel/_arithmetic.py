"""The C expression of each element-wise primitive, with XLA's results where C leaves them undefined."""

import numpy as np

from o2bjax.engine.loop.kernel._writer import Value

_MATH_FUNCTIONS = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log1p
log2 sin sinh sqrt tan tanh""".split()  # noqa: SIM905
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}

_ANY = {name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()} | {
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
# `$f` is the suffix of a single-precision function, `$bits` the width of the type, and `$type` its name.
_FLOATS = (
    _ANY
    | {name: name + "$f({0})" for name in _MATH_FUNCTIONS}
    | {
        "abs": "fabs$f({0})",
        "add": "{0} + {1}",
        "atan2": "atan2$f({0}, {1})",
        "div": "{0} / {1}",
        "erf_inv": "erfinv$f({0})",
        "is_finite": "{0} - {0} == 0",
        "logistic": "1 / (1 + exp$f(-{0}))",
        "max": "{0} != {0} || {1} != {1} ? {0} + {1} : fmax$f({0}, {1})",
        "min": "{0} != {0} || {1} != {1} ? {0} + {1} : fmin$f({0}, {1})",
        "mul": "{0} * {1}",
        "neg": "-{0}",
        "nextafter": "nextafter$f({0}, {1})",
        "one_minus_square": "(1 + {0}) * (1 - {0})",
        "pow": "pow$f({0}, ($type){1})",
        "rem": "fmod$f({0}, {1})",
        "round_away": "round$f({0})",
        "round_to_even": "rint$f({0})",
        "rsqrt": "1 / sqrt$f({0})",
        "sub": "{0} - {1}",
    }
)
# Signed overflow is undefined in C, so integers are added and multiplied without their sign.
_UNSIGNED = _ANY | {
    "abs": "{0} < 0 ? -(uint64){0} : {0}",
    "add": "(uint64){0} + (uint64){1}",
    "clz": "__clzll((uint$bits){0}) - 64 + $bits",
    "div": "{1} == 0 ? -1 : {0} / {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "mul": "(uint64){0} * (uint64){1}",
    "neg": "-(uint64){0}",
    "not": "~{0}",
    "rem": "{1} == 0 ? {0} : {0} % {1}",
    "shift_left": "(uint$bits){1} < $bits ? (uint64){0} << {1} : 0",
    "shift_right_arithmetic": "(int$bits){0} >> ((uint$bits){1} < $bits ? {1} : $bits - 1)",
    "shift_right_logical": "(uint$bits){1} < $bits ? (uint$bits){0} >> {1} : 0",
    "sub": "(uint64){0} - (uint64){1}",
}
_SIGNED = _UNSIGNED | {
    "div": "{1} == 0 ? -1 : {1} == -1 ? ($type)-(uint64){0} : {0} / {1}",
    "rem": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
}
_BY_KIND = {"f": _FLOATS, "u": _UNSIGNED, "i": _SIGNED, "b": _UNSIGNED | {"not": "!{0}"}}
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}

ELEMENTWISE = frozenset(_FLOATS | _SIGNED)


def compute(name: str, *operands: Value) -> Value:
    """The primitive `name` on numbers, in the type of the first."""
    dtype = operands[0].dtype
    template = _BY_KIND[dtype.kind][name].replace("$f", "f" * (dtype == np.float32))
    template = template.replace("$bits", str(8 * dtype.itemsize)).replace("$type", dtype.name)
    return operands[0].writer.emit(template, np.dtype(bool) if name in _PREDICATES else dtype, *operands)


def convert(value: Value, dtype: np.dtype) -> Value:
    """A float saturates where it does not fit in an integer, and NaN becomes 0."""
    writer = value.writer
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return value if value.dtype == dtype else writer.emit("{}", dtype, value)
    ends = (writer.literal(end, dtype) for end in _range(dtype))
    return writer.emit(
        f"{{0}} != {{0}} ? 0 : {{0}} <= {{1}} ? {{1}} : {{0}} >= {{2}} ? {{2}} : ({dtype}){{0}}", dtype, value, *ends
    )


def integer_power(value: Value, exponent: int) -> Value:
    if exponent < 1:
        one = value.writer.literal(1, value.dtype)
        return compute("div", one, integer_power(value, -exponent)) if exponent else one
    if exponent == 1:
        return value
    even = integer_power(compute("mul", value, value), exponent // 2)
    return compute("mul", even, value) if exponent % 2 else even


def identity_element(name: str, dtype: np.dtype) -> float:
    """The number that leaves any other unchanged under the primitive `name`."""
    if name not in ("max", "min"):
        return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1}[name]
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1) if dtype.kind == "b" else _range(dtype)
    return ends[name == "min"]


def _range(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max

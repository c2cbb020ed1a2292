"""What a kernel does for each primitive that computes. A rule takes the lanes, the operands and the parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from o2bjax.engine.loop.kernel._arithmetic import ELEMENTWISE, compute, convert, identity_element, integer_power
from o2bjax.engine.loop.kernel._indexing import INDEXING, Entry, scatter
from o2bjax.engine.loop.kernel._tensors import Lanes, Shape, Tensor
from o2bjax.engine.loop.kernel._writer import INDEX, Index, NotExpressible, Value, less, ravel

_KEY = np.dtype(np.uint64)
_UNCHANGED = "copy", "device_put", "name", "optimization_barrier", "random_clone", "stage", "stop_gradient"


def elementwise(function: Callable[..., Value]) -> Callable[..., Entry]:
    """The rule that applies `function` to the operands' entries and the parameters. An axis of length 1 broadcasts."""

    def rule(lanes: Lanes, *operands: Tensor, **params: Any) -> Entry:
        def entry(*index: Index) -> Value:
            places = ((0 if length == 1 else at for at, length in zip(index, x.shape, strict=False)) for x in operands)
            return function(*(x.at(*place) for x, place in zip(operands, places, strict=True)), **params)

        return entry

    return rule


def _primitive(name: str) -> Callable[..., Entry]:
    def function(*values: Value, out_dtype: np.dtype | None = None, **_: Any) -> Value:
        return compute(name, *(values if out_dtype is None else (convert(value, out_dtype) for value in values)))

    return elementwise(function)


def select_case(which: Value, *cases: Value, **_: Any) -> Value:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = which.writer.emit(f"{{}} >= {number} ? {{}} : {{}}", case.dtype, which, case, result)
    return result


def _bitcast(value: Value, new_dtype: np.dtype, **_: Any) -> Value:
    if new_dtype.itemsize != value.dtype.itemsize:
        raise NotExpressible("bitcast_convert_type between types of different widths")
    return value.writer.emit(f"bit_cast<{new_dtype}>({{}})", new_dtype, value)


def _round(value: Value, rounding_method: Any, **_: Any) -> Value:
    return compute("round_away" if rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO else "round_to_even", value)


def _reduced(lanes: Lanes, name: str, like: Tensor, axes: Sequence[int], term: Entry, dtype: np.dtype) -> Tensor:
    """Reduces `term(*index)`, whose indices are those of `like`, along `axes`."""
    kept = [axis for axis in range(len(like.shape)) if axis not in axes]
    places = np.argsort([*kept, *axes]).tolist()
    shapes = (tuple(like.shape[axis] for axis in part) for part in (kept, axes))
    last = places[-1] if places else None
    return lanes.reduce(name, dtype, *shapes, lambda a, b: term(*((a + b)[at] for at in places)), contiguous=last)  # type: ignore[call-arg,misc,arg-type]


def _reduce(name: str, lanes: Lanes, x: Tensor, axes: Shape, **_: Any) -> Entry:
    return _reduced(lanes, name, x, axes, x.at, x.dtype).at


def _first_extreme(name: str, lanes: Lanes, x: Tensor, axes: Shape, index_dtype: np.dtype, **_: Any) -> Entry:
    (axis,), extreme = axes, _reduce(name, lanes, x, axes)

    def position_if_extreme(*index: Index) -> Value:
        operands = x.at(*index), extreme(*index[:axis], *index[axis + 1 :]), index[axis], x.shape[axis]
        return lanes.writer.emit("{0} == {1} || {0} != {0} ? {2} : {3}", index_dtype, *operands)

    return _reduced(lanes, "min", x, axes, position_if_extreme, index_dtype).at


def _cumulative(name: str, lanes: Lanes, x: Tensor, axis: int, reverse: bool, **_: Any) -> Entry:
    identity = lanes.writer.literal(identity_element(name, x.dtype), x.dtype)

    def term(index: list[Index], other: list[Index]) -> Value:
        is_later = less(other[0], index[axis]) if reverse else less(index[axis], other[0])
        return lanes.writer.select(is_later, identity, x.at(*index[:axis], other[0], *index[axis + 1 :]))

    return lanes.reduce(name, x.dtype, x.shape, (x.shape[axis],), term).at


def _dot(lanes: Lanes, *operands: Tensor, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Entry:
    """Products are never rounded to a narrower type, whatever precision is asked for."""
    (contracted, batched), first = dimension_numbers, operands[0]
    dtype = np.dtype(preferred_element_type or first.dtype)
    # The axes are numbered as in the result, with the contracted ones after them.
    kept, numbers = [first.shape[axis] for axis in batched[0]], []
    for x, own_contracted, own_batched in zip(operands, contracted, batched, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*own_contracted, *own_batched)]
        numbers.append({axis: number for number, axis in [*enumerate(own_batched), *enumerate(free, len(kept))]})
        kept += [x.shape[axis] for axis in free]
    for own_numbers, own_contracted in zip(numbers, contracted, strict=True):
        own_numbers.update({axis: number for number, axis in enumerate(own_contracted, len(kept))})
    axes = [[each[axis] for axis in sorted(each)] for each in numbers]

    def product(*index: Index) -> Value:
        entries = (x.at(*(index[number] for number in own)) for x, own in zip(operands, axes, strict=True))
        return compute("mul", *(convert(entry, dtype) for entry in entries))

    if not contracted[0]:
        return product
    reduced = tuple(first.shape[axis] for axis in contracted[0])
    return lanes.reduce("add", dtype, tuple(kept), reduced, lambda a, b: product(*a, *b), max(axes, key=len)[-1]).at


def _threefry(lanes: Lanes, keys: Tensor, shape: Shape, bit_width: int = 64, **_: Any) -> Entry:
    """`split` and `bits`: each entry is the Threefry hash of its place in the result, under the key."""
    rank = len(keys.shape)

    def entry(*index: Index) -> Value:
        words = lanes.writer.emit("threefry({}, {})", _KEY, keys.at(*index[:rank]), ravel(index[rank:], shape))
        return words if bit_width == 64 else lanes.writer.emit("{0} >> 32 ^ {0}", np.dtype(f"uint{bit_width}"), words)

    return entry


def _wrap_key(lanes: Lanes, words: Tensor, **_: Any) -> Entry:
    return lambda *index: lanes.writer.emit("(uint64){} << 32 | {}", _KEY, words.at(*index, 0), words.at(*index, 1))


def _unwrap_key(lanes: Lanes, keys: Tensor, **_: Any) -> Entry:
    word = np.dtype(np.uint32)
    return lambda *index: lanes.writer.emit("{} >> (32 - 32 * {})", word, keys.at(*index[:-1]), index[-1])


def _iota(lanes: Lanes, dimension: int, dtype: np.dtype, **_: Any) -> Entry:
    return lambda *index: lanes.writer.emit("{}", dtype, index[dimension])


def _scatter(name: str | None, lanes: Lanes, *operands: Tensor, **params: Any) -> Entry:
    if name is None and params.get("update_jaxpr") is not None:
        raise NotExpressible("the step's scatter of a function, as in x.at[i].apply(f)")
    return scatter(lanes, name, *operands, **params)  # type: ignore[misc]


def _without_lanes(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda lanes, *operands, **params: rule(*operands, **params)


_COMBINED_BY = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
ARITHMETIC: dict[str, Callable[..., Any]] = {name: _primitive(name) for name in ELEMENTWISE} | {
    "add_any": _primitive("add"),
    "bitcast_convert_type": elementwise(_bitcast),
    "clamp": elementwise(lambda low, x, high: compute("min", compute("max", x, low), high)),
    "convert_element_type": elementwise(lambda x, new_dtype, **_: convert(x, new_dtype)),
    "integer_pow": elementwise(lambda x, y, **_: integer_power(x, y)),
    "random_fold_in": elementwise(lambda key, data: key.writer.emit("threefry({}, (uint32){})", _KEY, key, data)),
    "round": elementwise(_round),
    "select_n": elementwise(select_case),
    "square": elementwise(lambda x, **_: integer_power(x, 2)),
}
RULES: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    **{name: _without_lanes(rule) for name, rule in INDEXING.items()},
    **dict.fromkeys(_UNCHANGED, lambda lanes, *operands, **_: [x.at for x in operands]),
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in ("and", "or", "xor")},
    **{f"reduce_{name}": functools.partial(_reduce, by) for name, by in _COMBINED_BY.items()},
    **{f"cum{name}": functools.partial(_cumulative, by) for name, by in _COMBINED_BY.items()},
    **{f"arg{name}": functools.partial(_first_extreme, name) for name in ("max", "min")},
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "sub", "mul", "max", "min")},
    "scatter": functools.partial(_scatter, None),
    "dot_general": _dot,
    "iota": _iota,
    "platform_index": lambda lanes, **_: lambda: lanes.writer.literal(0, INDEX),
    "random_bits": _threefry,
    "random_split": _threefry,
    "random_unwrap": _unwrap_key,
    "random_wrap": _wrap_key,
}

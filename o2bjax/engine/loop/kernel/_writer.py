"""Writes CUDA C, eliminating common subexpressions and hoisting loop invariants."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

INDEX = np.dtype(np.int32)
PREFETCHED = 1
"""The depth of the scope that knows the step's number and not the state, so that its loads can be made a step early."""
_MOST_STATEMENTS = 30_000  # NVRTC would take minutes over a longer kernel, and its values would not fit in registers.
_FOLDS: dict[str, Any] = {
    "{} + {}": np.add,
    "{} * {}": np.multiply,
    "{} / {}": np.floor_divide,
    "{} % {}": np.remainder,
    "{} < {}": np.less,
    "{} == {}": np.equal,
    "min({}, {})": np.minimum,
    "max({}, {})": np.maximum,
}


class NotExpressible(ValueError):
    """The step has an operation that a kernel cannot hold."""

    def __init__(self, what: str) -> None:
        super().__init__(f'loop="kernel" cannot express {what}. Use loop="auto", which runs any step.')


class TooLarge(Exception):
    """The step or its state is more than the threads of one run can hold."""


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def c_dtype(dtype: Any) -> np.dtype:
    """The dtype in which a kernel holds `dtype`. Its name is also that of the C type."""
    if str(dtype) == "key<fry>" and jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        return np.dtype(np.uint64)
    if not isinstance(dtype, np.dtype) or (dtype.kind not in "biu" and dtype not in (np.float32, np.float64)):
        raise NotExpressible(f"values of the type {dtype}")
    return dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One number in each thread. Its operators do index arithmetic, with constant folding.

    Attributes:
        depth: The depth of the outermost scope in which it can be computed.
        varies: Whether the lanes of a run may hold different numbers.
        by_lane: The number in each lane, for an index that depends on the lane alone.
    """

    writer: "Writer"
    code: str
    dtype: np.dtype
    depth: int = 0
    varies: bool = False
    by_lane: np.ndarray | None = None

    def __add__(self, other: "Index") -> "Index":
        return self if other == 0 else _fold("{} + {}", self, other)

    def __mul__(self, other: "Index") -> "Index":
        return 0 if other == 0 else self if other == 1 else _fold("{} * {}", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, other: int) -> "Index":
        """Only for an index that is not negative, like `%`, since C rounds towards zero."""
        return self if other == 1 else _fold("{} / {}", self, other)

    def __mod__(self, other: int) -> "Index":
        return 0 if other == 1 else _fold("{} % {}", self, other)


Index: TypeAlias = int | Value


def _code(operand: Index) -> str:
    return operand.code if isinstance(operand, Value) else str(operand)


def _fold(template: str, *operands: Index) -> Index:
    known = [each.by_lane if isinstance(each, Value) else each for each in operands]
    writer = next((each.writer for each in operands if isinstance(each, Value)), None)
    by_lane = None if any(each is None for each in known) else np.asarray(_FOLDS[template](*known), INDEX)
    if by_lane is not None and np.all(by_lane == by_lane.flat[0]):
        return int(by_lane.flat[0])
    assert writer is not None
    return writer.emit(template, INDEX, *operands, by_lane=by_lane)


less = functools.partial(_fold, "{} < {}")
equal = functools.partial(_fold, "{} == {}")


def clamp(index: Index, highest: int) -> Index:
    return _fold("min({}, {})", _fold("max({}, {})", index, 0), highest) if highest else 0


def varies(index: Index) -> bool:
    return isinstance(index, Value) and index.varies


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    flat: Index = 0
    for position, length in zip(index, shape, strict=True):
        flat = flat * length + position
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    index = []
    for length in reversed(shape[1:]):
        index.append(flat % length)
        flat = flat // length
    return [flat, *reversed(index)][: len(shape)]


class Writer:
    """The statements of a kernel. An expression must be safe to evaluate anywhere, since it may be hoisted.

    Attributes:
        lane: The thread's place among those of its run.
        prefetched: The loads in the scope `PREFETCHED`, by the statements that make them.
    """

    def __init__(self, lanes: int) -> None:
        self._scopes: list[tuple[list[str], dict[Any, Value]]] = [([], {})]
        self._numbers = itertools.count()
        self.lane: Index = 0
        self.prefetched: dict[str, Value] = {}
        if lanes > 1:
            self.lane = self.emit("threadIdx.x % LANES", INDEX, by_lane=np.arange(lanes, dtype=INDEX), varies=True)

    @property
    def lines(self) -> list[str]:
        """The statements of the innermost open scope."""
        return self._scopes[-1][0]

    def _name(self) -> str:
        if (number := next(self._numbers)) > _MOST_STATEMENTS:
            raise TooLarge
        return f"v{number}"

    def literal(self, number: Any, dtype: np.dtype) -> Value:
        # A bit pattern gives every float exactly, including the infinities and NaN.
        bits = np.asarray(number).astype(dtype).view(f"u{dtype.itemsize}")
        code = f"bit_cast<{dtype}>((uint{8 * dtype.itemsize}){int(bits):#x}ull)"
        return Value(self, code if dtype.kind == "f" else f"(({dtype}){int(bits):#x}ull)", dtype)

    def emit(
        self,
        template: str,
        dtype: np.dtype,
        *operands: Index,
        varies: bool | None = None,
        by_lane: np.ndarray | None = None,
        kind: str = "arithmetic",
    ) -> Value:
        """The value of `template` with the operands filled in. `kind` may also be "load", "shuffle" or "array"."""
        values = [each for each in operands if isinstance(each, Value)]
        depth = max((value.depth for value in values), default=0)
        if depth == PREFETCHED and kind == "shuffle":
            depth += 1  # The prefetch repeats that scope's statements, and the compiler keeps even an unused shuffle.
        lines, known = self._scopes[depth]
        code = template.format(*map(_code, operands))
        key = (code, dtype) if by_lane is None else by_lane.tobytes()
        if key not in known:
            varies = any(value.varies for value in values) if varies is None else varies
            known[key] = value = Value(self, self._name(), dtype, depth, varies, by_lane)
            assignment = f"[] = {{{code}}}" if kind == "array" else f" = ({dtype})({code})"
            lines.append(f"const {dtype} {value.code}{assignment};")
            if depth == PREFETCHED and kind == "load":
                self.prefetched[lines[-1]] = value
        return known[key]

    def select(self, condition: Index, chosen: Value, otherwise: Value) -> Value:
        if not isinstance(condition, Value):
            return chosen if condition else otherwise
        return self.emit("{} ? {} : {}", chosen.dtype, condition, chosen, otherwise)

    def pick(self, values: Sequence[Value] | Value, place: Index) -> Value:
        """An entry of a list or of a C array. Indexing a list at run time moves it from registers to local memory."""
        if not isinstance(values, Value):
            if not isinstance(place, Value):
                return values[place]
            values = self.emit(", ".join(["{}"] * len(values)), values[0].dtype, *values, kind="array")
        return self.emit("{}[{}]", values.dtype, values, place)

    def declare(self, dtype: np.dtype, varies: bool, suffix: str) -> Value:
        """A variable of the innermost scope. Within a loop that changes it, read it through `snapshot`."""
        variable = Value(self, self._name(), dtype, len(self._scopes) - 1, varies)
        self.lines.append(f"{dtype} {variable.code}{suffix};")
        return variable

    def snapshot(self, variable: Value) -> Value:
        return self.declare(variable.dtype, variable.varies, f" = {variable.code}")

    def assign(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        self.lines.extend(f"{variable.code} = {value.code};" for variable, value in zip(variables, values, strict=True))

    def store(self, array: str, place: Index, value: Value) -> None:
        self.lines.append(f"{array}[{_code(place)}] = {value.code};")

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[str]]:
        """Opens a scope, and gives the list that gathers its statements."""
        self._scopes.append(([], {}))
        yield self.lines
        self._scopes.pop()

    @contextlib.contextmanager
    def loop(self, turns: int | None) -> Iterator[Index]:
        """Repeats what is written within, for ever if `turns` is None, and gives the number of the turn."""
        if turns == 1:
            yield 0
            return
        turn = Value(self, self._name(), INDEX, len(self._scopes))
        with self.scope() as body:
            yield turn
        counting = ";;" if turns is None else f"int32 {turn.code} = 0; {turn.code} < {turns}; ++{turn.code}"
        self.lines.extend(block(f"for ({counting})", body))


def block(header: str, body: Sequence[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"  {line}" for line in body), "}"]

"""Turns the jaxpr of a step into the statements of a kernel that repeats it, with the state in registers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from o2bjax.engine.loop.kernel._indexing import INDEXING
from o2bjax.engine.loop.kernel._rules import ARITHMETIC, RULES, elementwise, select_case
from o2bjax.engine.loop.kernel._tensors import Lanes, Tensor, count_lanes
from o2bjax.engine.loop.kernel._writer import (
    INDEX,
    PREFETCHED,
    Index,
    NotExpressible,
    TooLarge,
    Value,
    block,
    c_dtype,
    is_key,
    ravel,
)
from o2bjax.tracing import CALLS, equations, inner_jaxprs, needed_equations, walk

_CALLS = CALLS | {"remat2"}
_KNOWN = {*RULES, *_CALLS, "cond", "scan", "while"}
_LONGEST_UNROLLED = 64  # A scan that stacks its outputs is unrolled, and a longer one would be slow to compile.
_MOST_PREFETCHED_BYTES = 160  # A larger example would push a thread's state out of its registers.


class Kernel(NamedTuple):
    """The statements for one run. They read the arrays `in0`, `in1`, … and write `out0`, `out1`, …

    Attributes:
        lanes: The number of threads that share a run.
        has_while: Whether a step has a loop whose length may differ between runs.
    """

    statements: str
    lanes: int
    has_while: bool

    def __repr__(self) -> str:
        return f"Kernel(lanes={self.lanes})"


def generate(jaxpr: Any, changing: Sequence[int]) -> tuple[Kernel, list[Any]]:
    """The kernel that runs `carry = jaxpr(i, *carry)` for i from `low` to `high`, and the arrays that it adds.

    Its inputs are `low`, `high`, the carry, what `jaxpr` has captured, and those arrays. Its outputs are the leaves
    of the carry whose places are in `changing`.
    """
    if unknown := _unknown_primitives(jaxpr):
        raise NotExpressible(f"the step's {' or '.join(unknown)}")
    try:
        translation = _Translation([jaxpr.outvars[place].aval for place in changing])
        return translation.kernel(jaxpr, changing), translation.constants
    except (TooLarge, RecursionError):
        largest = max((each for each in equations(jaxpr) if not inner_jaxprs(each)), key=_work)
        shapes = " and ".join(str(variable.aval.shape) for variable in largest.invars)
        raise NotExpressible(f"a step as large as this one, with a {largest.primitive.name} of {shapes}") from None


def _work(equation: Any) -> tuple[bool, int]:
    variables = equation.outvars if equation.primitive.name in INDEXING else equation.invars
    return equation.primitive.name == "dot_general", sum(variable.aval.size for variable in variables)


def _branches(equation: Any) -> list[Any]:
    """The inner jaxprs. Of a `platform_dependent` it takes the GPU branch, or the CPU's if that is unsupported."""
    on_gpu = inner_jaxprs(equation, "cuda")
    if equation.params.get("branches_platforms") and any(map(_unknown_primitives, on_gpu)):
        return inner_jaxprs(equation, "cpu") or on_gpu
    return on_gpu


def _unknown_primitives(jaxpr: Any) -> list[str]:
    names = []
    for equation in needed_equations(jaxpr):
        if equation.primitive.name not in _KNOWN:
            # JAX binds many of its newer operations through one primitive, whose name would say nothing.
            inner = equation.params.get("_prim")
            names.append(equation.primitive.name if inner is None else type(inner).__name__)
        else:
            names += [name for inner in _branches(equation) for name in _unknown_primitives(inner)]
    return sorted(set(names))


class _Translation:
    def __init__(self, state: Sequence[Any]) -> None:
        self._state_shapes = {leaf.shape for leaf in state}
        self.lanes = Lanes(count_lanes(state), list(self._state_shapes))
        self.writer = self.lanes.writer
        self.constants: list[Any] = []
        self._inputs, self._has_while = 0, False
        self._conditions: list[Value] = []

    def _input(self, aval: Any) -> Tensor:
        """The next input, which stays in global memory. Random keys are passed as their raw data."""
        if is_key(aval):
            words = self._input(jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32))
            return Tensor(aval.shape, c_dtype(aval.dtype), RULES["random_wrap"](self.lanes, words))
        name, dtype, self._inputs = f"in{self._inputs}", c_dtype(aval.dtype), self._inputs + 1
        offset = " + ".join(f"{{}} * {math.prod(aval.shape[axis + 1 :])}ll" for axis in range(aval.ndim)) or "0"
        return Tensor(aval.shape, dtype, lambda *at: self.writer.emit(f"{name}[{offset}]", dtype, *at, kind="load"))

    def _lift(self, constant: Any, aval: Any) -> Tensor:
        if aval.shape or isinstance(constant, jax.Array):
            self.constants.append(constant)
            return self._input(aval)
        return Tensor((), aval.dtype, lambda: self.writer.literal(constant, c_dtype(aval.dtype)))

    def kernel(self, jaxpr: Any, changing: Sequence[int]) -> Kernel:
        writer, lanes, (counter, *leaves) = self.writer, self.lanes, (each.aval for each in jaxpr.invars)
        low, high = self._input(counter).at(), self._input(counter).at()
        carry, captured = list(map(self._input, leaves)), [self._input(each.aval) for each in jaxpr.constvars]
        state = {place: lanes.variables(carry[place]) for place in changing}
        with writer.scope() as early, writer.scope() as rest:
            for place, variables in state.items():
                carry[place] = lanes.holding(carry[place], list(map(writer.snapshot, variables)))
            step = Tensor((), counter.dtype, lambda: Value(writer, "step", counter.dtype, PREFETCHED))
            results = walk(jaxpr, [step, *carry], self._apply, constants=captured, lift=self._lift)
            for place, variables in state.items():
                writer.assign(variables, lanes.share(results[place]))
        writer.lines.extend(self._loop_over_steps(low, high, early, rest))
        for number, (place, variables) in enumerate(state.items()):
            last = lanes.holding(carry[place], variables)
            if is_key(leaves[place]):
                last = Tensor((*last.shape, 2), np.dtype(np.uint32), RULES["random_unwrap"](lanes, last))
            for index in lanes.own_indices(last.shape):
                writer.store(f"out{number}", ravel(index, last.shape), last.at(*index))
        return Kernel("\n".join(writer.lines), lanes.count, self._has_while)

    def _loop_over_steps(self, low: Value, high: Value, early: list[str], rest: list[str]) -> list[str]:
        """Loads each step's example during the step before, which hides the wait for memory."""
        loads = self.writer.prefetched
        if sum(value.dtype.itemsize for value in loads.values()) > _MOST_PREFETCHED_BYTES:
            loads = {}

        def prefetch(step: str) -> list[str]:
            # Past the last step this reads an example that is not used, since every index is clamped.
            kept = [f"next_{value.code} = {value.code};" for value in loads.values()]
            return block("", [f"const {low.dtype} step = {step};", *early, *kept])

        arrived = {line: f"const {value.dtype} {value.code} = next_{value.code};" for line, value in loads.items()}
        body = [f"const {low.dtype} step = i;", *(arrived.get(line, line) for line in early), *prefetch("i + 1"), *rest]
        declared = [f"{value.dtype} next_{value.code};" for value in loads.values()]
        loop = block(f"for (int32 i = {low.code}; i < {high.code}; ++i)", body)
        return [*declared, *prefetch(low.code), "#pragma unroll 1", *loop]

    def _call(self, jaxpr: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        return walk(jaxpr, arguments, self._apply, lift=self._lift)

    def _apply(self, equation: Any, operands: list[Tensor]) -> list[Tensor]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS or params.get("branches_platforms"):
            return self._call(_branches(equation)[0], operands[1:] if name == "cond" else operands)
        rule: Any = {"cond": self._cond, "scan": self._scan, "while": self._while}.get(name)
        entries = rule(*operands, **params) if rule else RULES[name](self.lanes, *operands, **params)
        pairs = zip(equation.outvars, entries if isinstance(entries, list) else [entries], strict=True)
        results = [Tensor(each.aval.shape, c_dtype(each.aval.dtype), entry) for each, entry in pairs]
        if name in ARITHMETIC and results[0].shape in {(), *self._state_shapes}:
            self.lanes.share(results[0])  # Emit it now, since a long lazy chain would hit the recursion limit.
        return results

    def _cond(self, which: Tensor, *operands: Tensor, branches: Sequence[Any], **_: Any) -> list[Any]:
        """Computes every branch and selects, as `vmap` does, since the runs of a warp may take different ones."""
        outcomes = []
        for number, branch in enumerate(branches):
            self._conditions.append(self.writer.emit(f"{{}} == {number}", INDEX, which.at()))
            outcomes.append(self._call(branch, operands))
            self._conditions.pop()
        return [elementwise(select_case)(self.lanes, which, *cases) for cases in zip(*outcomes, strict=True)]

    def _repeat(
        self, turns: int | None, first: Sequence[Tensor], body: Callable[[Index, list[Tensor]], Sequence[Tensor]]
    ) -> list[Any]:
        """The carry after `body(turn, carry)` has been applied `turns` times, or until it breaks."""
        writer, lanes = self.writer, self.lanes
        state = [(leaf, lanes.variables(leaf)) for leaf in first]
        with writer.loop(turns) as turn:
            carry = [lanes.holding(leaf, list(map(writer.snapshot, variables))) for leaf, variables in state]
            for (_, variables), result in zip(state, body(turn, carry), strict=True):
                writer.assign(variables, lanes.share(result))
        return [lanes.holding(leaf, variables).at for leaf, variables in state]

    def _while(
        self, *operands: Tensor, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int, **_: Any
    ) -> list[Any]:
        fixed, self._has_while = cond_nconsts + body_nconsts, True

        def body(turn: Index, carry: list[Tensor]) -> list[Tensor]:
            (goes_on,) = self._call(cond_jaxpr, [*operands[:cond_nconsts], *carry])
            # In a branch that is not taken, the loop might never end.
            conditions = " && ".join(each.code for each in (goes_on.at(), *self._conditions))
            self.writer.lines.append(f"if (!({conditions})) break;")
            return self._call(body_jaxpr, [*operands[cond_nconsts:fixed], *carry])

        return self._repeat(None, operands[fixed:], body)

    def _scan(self, *operands: Tensor, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Any]:
        if "ft_in" in params:
            fixed, carried, _ = (len(list(part)) for part in params["ft_in"].update(operands).unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]

        def body(turn: Index, carry: Sequence[Tensor]) -> list[Tensor]:
            row = length - 1 - turn if reverse else turn
            slices = [Tensor(x.shape[1:], x.dtype, functools.partial(x.at, row)) for x in operands[fixed + carried :]]
            return self._call(jaxpr, [*operands[:fixed], *carry, *slices])

        carry, rows = list(operands[fixed : fixed + carried]), []
        if length and len(jaxpr.outvars) == carried:
            return self._repeat(length, carry, body)
        if not 0 < length <= _LONGEST_UNROLLED:
            raise NotExpressible(
                f"a scan that keeps the outputs of {length:,} turns, as one that is differentiated does"
            )
        for turn in range(length):
            results = body(turn, carry)
            carry = [self.lanes.holding(leaf, self.lanes.share(leaf)) for leaf in results[:carried]]
            rows.append(results[carried:])
        columns = zip(*(rows[::-1] if reverse else rows), strict=True)
        return [*(leaf.at for leaf in carry), *(INDEXING["stack"](*column, axis=0) for column in columns)]

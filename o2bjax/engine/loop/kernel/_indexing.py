"""The primitives that move entries: each rule says which entry of an operand is at an index of the result."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.lax import GatherScatterMode

from o2bjax.engine.loop.kernel._arithmetic import compute
from o2bjax.engine.loop.kernel._tensors import Lanes, Shape, Tensor
from o2bjax.engine.loop.kernel._writer import INDEX, Index, Value, clamp, equal, less, ravel, unravel

Entry: TypeAlias = Callable[..., Value]


def _broadcast(x: Tensor, broadcast_dimensions: Shape, **_: Any) -> Entry:
    axes = list(zip(broadcast_dimensions, x.shape, strict=True))
    return lambda *index: x.at(*(0 if length == 1 else index[axis] for axis, length in axes))


def _transpose(x: Tensor, permutation: Shape, **_: Any) -> Entry:
    return lambda *index: x.at(*(index[axis] for axis in np.argsort(permutation)))


def _reshape(x: Tensor, shape: Shape, order: Shape | None = None) -> Entry:
    if order is not None:
        x = Tensor([x.shape[axis] for axis in order], x.dtype, _transpose(x, order))
    old, new = ([axis for axis, length in enumerate(each) if length != 1] for each in (x.shape, shape))
    if [x.shape[axis] for axis in old] != [shape[axis] for axis in new]:
        return lambda *index: x.at(*unravel(ravel(index, shape), x.shape))
    # Unchanged indices let a lane recognise its own entries, and so read them without a shuffle.
    moved = dict(zip(old, new, strict=True))
    return lambda *index: x.at(*(index[moved[axis]] if axis in moved else 0 for axis in range(len(x.shape))))


def _window(x: Tensor, starts: Sequence[Index], strides: Shape | None = None) -> Entry:
    steps = strides or (1,) * len(starts)
    return lambda *index: x.at(*(at * step + start for at, step, start in zip(index, steps, starts, strict=True)))


def _split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Entry]:
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    return [_window(x, [start * (each == axis) for each in range(len(x.shape))]) for start in starts]


def _unstack(x: Tensor, axis: int) -> list[Entry]:
    return [lambda *index, at=at: x.at(*index[:axis], at, *index[axis:]) for at in range(x.shape[axis])]


def _choose(cases: Sequence[tuple[Index, Callable[[], Value]]], otherwise: Callable[[], Value]) -> Value:
    """The value of the first case whose condition holds. No code is written for a case that is statically false."""
    for place, (condition, case) in enumerate(cases):
        if isinstance(condition, Value):
            return condition.writer.select(condition, case(), _choose(cases[place + 1 :], otherwise))
        if condition:
            return case()
    return otherwise()


def _concatenate(*parts: Tensor, dimension: int, **_: Any) -> Entry:
    parts = tuple(part for part in parts if part.shape[dimension])
    ends = np.cumsum([part.shape[dimension] for part in parts]).tolist()

    def entry(*index: Index) -> Value:
        def of(part: Tensor, end: int) -> Value:
            length = part.shape[dimension]
            position = clamp(index[dimension] - (end - length), length - 1)
            return part.at(*index[:dimension], position, *index[dimension + 1 :])

        pairs = zip(parts, ends, strict=True)
        cases = [(less(index[dimension], end), functools.partial(of, part, end)) for part, end in pairs]
        return _choose(cases[:-1], cases[-1][1])

    return entry


def _stack(*parts: Tensor, axis: int, **_: Any) -> Entry:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return _concatenate(*(Tensor(shape, part.dtype, _reshape(part, shape)) for part in parts), dimension=axis)


def _within(offsets: Sequence[Index], shape: Sequence[int]) -> tuple[Index, list[Index]]:
    """Whether `offsets` is an index of `shape`, and the nearest one that is."""
    if 0 in shape:
        return 0, []
    nearest = [clamp(offset, length - 1) for offset, length in zip(offsets, shape, strict=True)]
    return math.prod(map(equal, nearest, offsets)), nearest  # type: ignore[arg-type]


def _pad(x: Tensor, fill: Tensor, padding_config: Sequence[Shape], **_: Any) -> Entry:
    lows, strides = [int(low) for low, _, _ in padding_config], [int(gap) + 1 for _, _, gap in padding_config]
    spans = [max((length - 1) * stride + 1, 0) for length, stride in zip(x.shape, strides, strict=True)]

    def entry(*index: Index) -> Value:
        is_inside, offsets = _within([at - low for at, low in zip(index, lows, strict=True)], spans)
        for offset, stride in zip(offsets, strides, strict=False):
            is_inside = is_inside * equal(offset % stride, 0)
        positions = (offset // stride for offset, stride in zip(offsets, strides, strict=True))
        return _choose([(is_inside, lambda: x.at(*positions))], fill.at)

    return entry


def _clamped_start(start: Value, highest: int) -> Index:
    """XLA moves a window that would leave its array back inside."""
    template = f"{{0}} < 0 ? 0 : {{0}} > {highest} ? {highest} : {{0}}"
    return start.writer.emit(template, INDEX, start) if highest else 0


def _fits(start: Value, highest: int) -> Index:
    return start.writer.emit(f"{{0}} >= 0 && {{0}} <= {highest}", INDEX, start)


def _starts(starts: Sequence[Tensor], shape: Shape, window: Shape) -> list[Index]:
    return [_clamped_start(each.at(), length - size) for each, length, size in zip(starts, shape, window, strict=True)]


def _dynamic_update_slice(x: Tensor, update: Tensor, *starts: Tensor, **_: Any) -> Entry:
    corner = _starts(starts, x.shape, update.shape)

    def entry(*index: Index) -> Value:
        is_inside, offsets = _within([at - start for at, start in zip(index, corner, strict=True)], update.shape)
        return _choose([(is_inside, lambda: update.at(*offsets))], lambda: x.at(*index))

    return entry


def _corner(
    indices: Tensor, batch: Sequence[Index], axes: Shape, shape: Shape, window: Sequence[int], is_clamped: bool
) -> tuple[Index, list[Index]]:
    """For one window of a gather or a scatter: whether it is used and not dropped, and its start on each axis."""
    counts: Index = 1
    corner: list[Index] = [0] * len(shape)
    for column, axis in enumerate(axes):
        start, highest = indices.at(*batch, column), shape[axis] - window[axis]
        corner[axis], counts = _clamped_start(start, highest), 1 if is_clamped else counts * _fits(start, highest)
    return counts, corner


def _gather(x: Tensor, indices: Tensor, dimension_numbers: Any, slice_sizes: Shape, mode: Any, **params: Any) -> Entry:
    dims = dimension_numbers
    without_offset = {*dims.collapsed_slice_dims, *dims.operand_batching_dims}
    windowed = [axis for axis in range(len(x.shape)) if axis not in without_offset]
    is_clamped = mode in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS)

    def entry(*index: Index) -> Value:
        batch = [position for axis, position in enumerate(index) if axis not in dims.offset_dims]
        counts, place = _corner(indices, batch, dims.start_index_map, x.shape, slice_sizes, is_clamped)
        for axis, source_axis in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
            place[axis] = batch[source_axis]
        for axis, source_axis in zip(windowed, dims.offset_dims, strict=True):
            place[axis] = place[axis] + index[source_axis]
        value = x.at(*place)
        return value.writer.select(counts, value, value.writer.literal(params["fill_value"] or 0, x.dtype))

    return entry


def scatter(
    lanes: Lanes,
    name: str | None,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Entry:
    """Each entry of the result looks through the updates for those that reach it. No `name` means to overwrite."""
    dims, writer = dimension_numbers, lanes.writer
    without_offset = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    windowed = [axis for axis in range(len(x.shape)) if axis not in without_offset]
    offset_axes = dict(zip(dims.update_window_dims, windowed, strict=True))
    sizes = {axis: updates.shape[update_axis] for update_axis, axis in offset_axes.items()}
    window = [sizes.get(axis, 1) for axis in range(len(x.shape))]
    batched = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    searched = tuple(1 if axis in batched else length for axis, length in enumerate(indices.shape[:-1]))

    def update(index: Sequence[Index], which: Sequence[Index]) -> tuple[Index, Value]:
        batch = [index[batched[axis]] if axis in batched else position for axis, position in enumerate(which)]
        is_clamped = mode == GatherScatterMode.CLIP
        counts, corner = _corner(indices, batch, dims.scatter_dims_to_operand_dims, x.shape, window, is_clamped)
        offsets = [0 if axis in batched.values() else at - corner[axis] for axis, at in enumerate(index)]
        is_inside, nearest = _within(offsets, window)
        rest = iter(batch)
        place = (
            nearest[offset_axes[axis]] if axis in offset_axes else next(rest) for axis in range(len(updates.shape))
        )
        return counts * is_inside, updates.at(*place)

    if 0 in updates.shape:
        return x.at
    if name == "add" and math.prod(searched) > 1:
        zero = writer.literal(0, x.dtype)
        sums = lanes.reduce("add", x.dtype, x.shape, searched, lambda *at: writer.select(*update(*at), zero))
        return lambda *index: compute("add", x.at(*index), sums.at(*index))

    def entry(*index: Index) -> Value:
        value = x.at(*index)
        for which in itertools.product(*map(range, searched)):
            reaches, new = update(index, which)
            value = writer.select(reaches, compute(name, value, new) if name else new, value)
        return value

    return entry


def _reverse(x: Tensor, dimensions: Shape, **_: Any) -> Entry:
    return lambda *index: x.at(*(x.shape[axis] - 1 - at if axis in dimensions else at for axis, at in enumerate(index)))


def _squeeze(x: Tensor, dimensions: Shape, **_: Any) -> Entry:
    return _reshape(x, tuple(length for axis, length in enumerate(x.shape) if axis not in dimensions))


def _tile(x: Tensor, **_: Any) -> Entry:
    return lambda *index: x.at(*(at % length for at, length in zip(index, x.shape, strict=True)))


INDEXING: dict[str, Callable[..., Entry | list[Entry]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": lambda x, *starts, slice_sizes, **_: _window(x, _starts(starts, x.shape, slice_sizes)),
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: _reshape(x, new_sizes, dimensions),
    "rev": _reverse,
    "slice": lambda x, start_indices, strides, **_: _window(x, start_indices, strides),
    "split": lambda x, axis, sizes, **_: _split(x, axis, sizes),
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": lambda x, axis, **_: _unstack(x, axis),
}
"""Each rule takes a primitive's operands and parameters."""

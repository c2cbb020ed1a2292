"""Arrays inside a kernel: how their entries are distributed over a run's threads (lanes), read and reduced."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from o2bjax.engine.loop.kernel._arithmetic import compute, identity_element
from o2bjax.engine.loop.kernel._writer import Index, TooLarge, Value, Writer, clamp, equal, less, ravel, unravel, varies

Shape: TypeAlias = tuple[int, ...]

WARP = 32
_MOST_LANES = 256  # A thread block of this size can still give each thread all of its 255 registers.
_ENTRIES_A_LANE = 4  # Every lane repeats the step's scalar work, so each should have a few entries to work on too.
_STATE_REGISTERS = 64  # The rest of a thread's registers go to the example, the next one, and the step's own values.
_MOST_STATE_REGISTERS = 1024  # More state would spill to local memory, and be no faster than XLA's loop.
_LONGEST_COPIED = 16  # Every lane has its own copy of a leaf this short, which spares it the shuffles.
_MOST_UNROLLED = 32  # A reduction with more terms in each lane than this gets a loop over the axes that allow one.
_MOST_RESULTS = 4096  # Each thread keeps the results of such a loop in its local memory.


class Tensor:
    """An array whose entries are written into the kernel when they are first read, as `tensor.at(*index)`."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, entry: Callable[..., Value]) -> None:
        self.shape, self.dtype, self.at = tuple(shape), dtype, functools.cache(entry)


def _split_axis(shape: Shape, lanes: int) -> int | None:
    longest = max(shape, default=0)
    is_distributed = lanes > 1 and longest > min(lanes // 2, _LONGEST_COPIED)
    return len(shape) - 1 - shape[::-1].index(longest) if is_distributed else None


def _slots(shape: Shape, axis: int | None, lanes: int) -> Shape:
    """The shape of one lane's share."""
    return tuple(-(-length // lanes) if each == axis else length for each, length in enumerate(shape))


def count_lanes(state: Sequence[Any]) -> int:
    """How many threads share a run with these leaves. It is the same in any sweep, so a run always rounds alike."""

    def registers(lanes: int) -> int:
        """A lane's registers for the state, less those for its scalars, which more lanes would not reduce."""
        shares = [(_slots(leaf.shape, _split_axis(leaf.shape, lanes), lanes), leaf.dtype) for leaf in state]
        return sum(math.prod(slots) * -(-dtype.itemsize // 4) for slots, dtype in shares if slots)

    longest, lanes = max((length for leaf in state for length in leaf.shape), default=1), 1
    while lanes < min(longest, _MOST_LANES) and (
        lanes < min(longest / _ENTRIES_A_LANE, WARP) or registers(lanes) > _STATE_REGISTERS
    ):
        lanes *= 2
    if registers(lanes) > _MOST_STATE_REGISTERS:
        raise TooLarge
    return lanes


class Lanes:
    """The threads of one run. The longest axis of each leaf of the state is distributed over them cyclically.

    Position `lane + count × slot` is in the register `slot` of `lane`. Lanes past the end repeat the last position.
    """

    def __init__(self, count: int, state: Sequence[Shape]) -> None:
        self.count, self.writer = count, Writer(count)
        axes = [(length, axis == _split_axis(shape, count)) for shape in state for axis, length in enumerate(shape)]
        self._state_axes = set(axes)

    def axis_of(self, shape: Shape) -> int | None:
        """The axis to distribute: the longest whose length is that of a distributed axis of the state."""
        distributed = [(length, axis) for axis, length in enumerate(shape) if (length, True) in self._state_axes]
        return max(distributed)[1] if distributed else None

    def _position(self, slot: Index, length: int) -> Index:
        return clamp(self.writer.lane + slot * self.count, length - 1)

    def _index(self, slot: Sequence[Index], shape: Shape, axis: int | None) -> list[Index]:
        return [self._position(each, shape[axis]) if place == axis else each for place, each in enumerate(slot)]

    def own_indices(self, shape: Shape) -> Iterator[list[Index]]:
        """The indices of a lane's share of an array."""
        axis = self.axis_of(shape)
        return (self._index(slot, shape, axis) for slot in np.ndindex(_slots(shape, axis, self.count)))

    def share(self, tensor: Tensor) -> list[Value]:
        return [tensor.at(*index) for index in self.own_indices(tensor.shape)]

    def variables(self, tensor: Tensor) -> list[Value]:
        """Registers that start as a lane's share of `tensor`, and can be assigned to."""
        is_distributed = self.axis_of(tensor.shape) is not None
        return [self.writer.declare(tensor.dtype, is_distributed, f" = {value.code}") for value in self.share(tensor)]

    def holding(self, like: Tensor, share: Sequence[Value]) -> Tensor:
        """The array of which each lane has this share."""
        return self._stored(like.shape, like.dtype, self.axis_of(like.shape), share)

    def _stored(self, shape: Shape, dtype: np.dtype, axis: int | None, share: Sequence[Value] | Value) -> Tensor:
        writer, slots = self.writer, _slots(shape, axis, self.count)
        if axis is None:
            return Tensor(shape, dtype, lambda *index: writer.pick(share, ravel(index, shape)))
        own = {self._position(slot, shape[axis]): slot for slot in range(slots[axis])}

        def entry(*index: Index) -> Value:
            position = index[axis]
            slot = own[position] if position in own else position // self.count
            wanted = ravel([*index[:axis], slot, *index[axis + 1 :]], slots)
            if position in own:
                return writer.pick(share, wanted)
            owner = position % self.count
            if not varies(wanted):
                return self._from_lane(writer.pick(share, wanted), owner)
            # A shuffle reads the same register in every lane, so each register that some lane wants needs its own.
            assert isinstance(wanted, Value)
            candidates = range(math.prod(slots)) if wanted.by_lane is None else np.unique(wanted.by_lane).tolist()
            value, *others = (self._from_lane(writer.pick(share, each), owner) for each in candidates)
            for candidate, other in zip(candidates[1:], others, strict=True):
                value = writer.select(equal(wanted, candidate), other, value)
            return value

        return Tensor(shape, dtype, entry)

    def _from_lane(self, value: Value, lane: Index) -> Value:
        if not value.varies or lane is self.writer.lane:
            return value
        return self.writer.emit("from_lane({}, {})", value.dtype, value, lane, varies=varies(lane), kind="shuffle")

    def _across_lanes(self, name: str, value: Value) -> Value:
        """A butterfly reduction. The primitives commute, so all the lanes end with the same bits."""
        for level in range(self.count.bit_length() - 1):
            partner = self.writer.emit("from_partner({}, {})", value.dtype, value, 1 << level, kind="shuffle")
            value = compute(name, value, partner)
        return self.writer.emit("{}", value.dtype, value, varies=False)

    def reduce(
        self,
        name: str,
        dtype: np.dtype,
        kept: Shape,
        reduced: Shape,
        term: Callable[[list[Index], list[Index]], Value],
        contiguous: int | None = None,
    ) -> Tensor:
        """Combines `term(kept index, reduced index)` over the reduced indices by the primitive `name`.

        The results are computed eagerly, since two orders of summation would give one entry two values. `contiguous`
        is the axis of `kept + reduced` that is last in memory. Of equally long axes, it is the one to distribute.
        """
        writer, shape = self.writer, kept + reduced
        identity = writer.literal(identity_element(name, dtype), dtype)
        if 0 in shape:
            return Tensor(kept, dtype, lambda *index: identity)
        axis = self._axis_to_distribute(shape, len(kept), contiguous)
        slots, is_across = _slots(shape, axis, self.count), axis is not None and axis >= len(kept)
        # Registers cannot be indexed at run time, so an axis that matches one of the state's is unrolled.
        is_long = math.prod(slots) > _MOST_UNROLLED
        looped = [is_long and (length, each == axis) not in self._state_axes for each, length in enumerate(shape)]
        turns = [count if is_looped else 1 for count, is_looped in zip(slots, looped, strict=True)]
        outer, inner = turns[: len(kept)], turns[len(kept) :]

        def unrolled(first: int, turn: list[Index]) -> list[tuple[Index, ...]]:
            choices = ([each] if looped[at] else range(slots[at]) for at, each in enumerate(turn, first))
            return list(itertools.product(*choices))

        def masked(slot: tuple[Index, ...]) -> Value:
            index = self._index(slot, shape, axis)
            value = term(index[: len(kept)], index[len(kept) :])
            if axis is None or not is_across:
                return value
            return writer.select(less(writer.lane + slot[axis] * self.count, shape[axis]), value, identity)

        def subtotal(place: tuple[Index, ...], turn: Index) -> Value:
            return _pairwise(name, [masked(place + rest) for rest in unrolled(len(kept), unravel(turn, inner))])

        def totals(places: list[tuple[Index, ...]]) -> list[Value]:
            if math.prod(inner) == 1:
                found = [subtotal(place, 0) for place in places]
            else:
                found = [writer.declare(dtype, axis is not None, f" = {identity.code}") for _ in places]
                with writer.loop(math.prod(inner)) as turn:
                    pairs = zip(found, places, strict=True)
                    writer.assign(
                        found, [compute(name, writer.snapshot(so_far), subtotal(at, turn)) for so_far, at in pairs]
                    )
            return [self._across_lanes(name, total) for total in found] if is_across else found

        distributed, count = None if is_across else axis, math.prod(slots[: len(kept)])
        if math.prod(outer) == 1:
            return self._stored(kept, dtype, distributed, totals(unrolled(0, [0] * len(kept))))
        if count > _MOST_RESULTS:
            raise TooLarge
        results = writer.declare(dtype, distributed is not None, f"[{count}]")
        with writer.loop(math.prod(outer)) as turn:
            places = unrolled(0, unravel(turn, outer))
            for place, total in zip(places, totals(places), strict=True):
                writer.store(results.code, ravel(place, slots[: len(kept)]), total)
        return self._stored(kept, dtype, distributed, results)

    def _axis_to_distribute(self, shape: Shape, kept: int, contiguous: int | None) -> int | None:
        """An axis as long as a distributed axis of the state, or else a reduced axis that is long enough to split."""
        like_state = [axis for axis, length in enumerate(shape) if (length, True) in self._state_axes]
        long = [axis for axis in range(kept, len(shape)) if shape[axis] > max(self.count, _LONGEST_COPIED)]
        choices = like_state or long if self.count > 1 else []
        return max(choices, key=lambda axis: (shape[axis], axis == contiguous), default=None)


def _pairwise(name: str, values: list[Value]) -> Value:
    half = len(values) // 2
    return compute(name, _pairwise(name, values[:half]), _pairwise(name, values[half:])) if half else values[0]

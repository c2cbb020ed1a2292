"""How large the solver's parts are for a given problem, and which problems are too large."""

from typing import NamedTuple

from o2bjax.solver.inner import open_coordinates
from o2bjax.solver.problem import RowTable, Space

_MOST_DIMENSIONS = 1024  # Past this, cuts alone cost too much: their memory grows as d² and their time as d³.
_QUICK_DIMENSIONS = 512  # Past this, a penalty or a domain that can do the cuts' work is much quicker.
_MOST_OPEN = 64  # In many dimensions, this many coordinates, such as intercepts, may go without either.

# With a matrix, the slopes of the cuts must cancel along every coordinate, which takes several cuts for each.
_BLOCKS_A_DIMENSION = 8  # It is halved past half of `_QUICK_DIMENSIONS`, where the inner problems cost the most.
_CUTS_A_DIMENSION = 6  # On a table with few rows, each block keeps more cuts to make up this number.
_LEAST_BLOCKS, _LEAST_CUTS = 256, 10  # This many cost little, and save passes in few dimensions.
_SAMPLE_ROWS, _SAMPLE_ROWS_A_DIMENSION = 4096, 16  # A sample needs both numbers of rows to estimate a covariance.

# Without a matrix, each cut is a long vector, and an inner problem grows with the square of their number.
_WIDE_BLOCKS, _WIDE_CUTS, _WIDE_CUTS_A_BLOCK = 16, 160, 40
_WIDE_SAMPLE_ENTRIES = 1 << 22  # This bounds the memory of the sample's gradients.
_LEAST_WIDE_SAMPLE_ROWS = 16  # Fewer rows would say too little about the coordinates' scales.


class Sizing(NamedTuple):
    """The sizes of the parts.

    Attributes:
        is_wide: Whether there are too many dimensions to keep a matrix.
        blocks: How many blocks to deal the rows into. It takes several for each dimension to cancel every slope.
        proof_cuts: The cuts that a block keeps for a proof.
        sample_rows: The rows on which the metric is measured.
    """

    is_wide: bool
    blocks: int
    proof_cuts: int
    sample_rows: int

    @classmethod
    def of(cls, space: Space, table: RowTable) -> "Sizing":
        size, is_open = space.size, open_coordinates(space)
        can_be_wide = is_open.sum() <= _MOST_OPEN and space.is_unrestricted[is_open].all()
        if size > _QUICK_DIMENSIONS and can_be_wide:
            blocks = min(_WIDE_BLOCKS, table.count)
            rows = max(min(_WIDE_SAMPLE_ENTRIES // size, _SAMPLE_ROWS), _LEAST_WIDE_SAMPLE_ROWS)
            return cls(True, blocks, min(_WIDE_CUTS // blocks, _WIDE_CUTS_A_BLOCK), rows)
        if size > _MOST_DIMENSIONS:
            raise ValueError(
                f"the loss alone gives a proof in up to {_MOST_DIMENSIONS:,} dimensions, and x has {size:,}. "
                f"Past that, all but {_MOST_OPEN} coordinates need an L2 penalty, given as penalty= and not inside the "
                "loss, or a bounded domain; the others must have no bound and no penalty."
            )
        wanted_blocks = _BLOCKS_A_DIMENSION * size // (1 if size <= _QUICK_DIMENSIONS // 2 else 2)
        blocks = min(max(wanted_blocks, _LEAST_BLOCKS), table.count)
        cuts = max(_LEAST_CUTS, _CUTS_A_DIMENSION * size // blocks + 2)
        return cls(False, blocks, cuts, max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_DIMENSION * size))

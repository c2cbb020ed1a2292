"""How large the solver's parts are for a given problem, and which problems are too large."""

from typing import NamedTuple

import numpy as np

from o2bjax.solver.inner import open_coordinates
from o2bjax.solver.problem import RowTable, Space

MOST_DIMENSIONS = 1024
"""Up to here, the cuts alone can bound the minimum. Their memory grows as d² and their time as d³."""

_QUICK_DIMENSIONS = 512  # Past this, a penalty or a domain that can do the cuts' work is much quicker.
_MOST_OPEN = 64  # In many dimensions, this many coordinates, such as intercepts, may go without either.


class Sizing(NamedTuple):
    """The sizes of the parts.

    Attributes:
        is_wide: Whether there are too many dimensions to keep a matrix.
        blocks: How many blocks to deal the rows into. It takes several for each dimension to cancel every slope.
        proof_cuts: The cuts that a block keeps for a proof.
        descent_cuts: Those that it keeps before.
        sample_rows: The rows on which the metric is measured.
    """

    is_wide: bool
    blocks: int
    proof_cuts: int
    descent_cuts: int
    sample_rows: int

    @classmethod
    def of(cls, space: Space, table: RowTable) -> "Sizing":
        size, is_open = space.size, open_coordinates(space)
        is_held = np.isfinite(space.lower) | np.isfinite(space.upper) | space.is_coupled | (space.l1 > 0)
        can_be_wide = is_open.sum() <= _MOST_OPEN and not np.any(is_open & is_held)
        if size > _QUICK_DIMENSIONS and can_be_wide:
            blocks = min(16, table.count)
            return cls(True, blocks, min(160 // blocks, 40), 4, max(min((1 << 22) // size, 4096), 16))
        if size > MOST_DIMENSIONS:
            raise ValueError(
                f"the loss alone gives a proof in up to {MOST_DIMENSIONS:,} dimensions, and x has {size:,}. "
                f"Past that, all but {_MOST_OPEN} coordinates need an L2 penalty, given as penalty= and not inside the "
                "loss, or a bounded domain; the others must have no bound and no penalty."
            )
        blocks = min(max((8 if size <= _QUICK_DIMENSIONS // 2 else 4) * size, 256), table.count)
        return cls(False, blocks, max(10, 6 * size // blocks + 2), 4, max(4096, 16 * size))

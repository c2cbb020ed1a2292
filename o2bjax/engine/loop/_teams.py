"""Groups a sweep's runs into teams. One CPU core makes a team's runs at once, one in each SIMD lane."""

from typing import NamedTuple

import jax
import numpy as np

from o2bjax._settings import PyTree

_SIZES = 16, 8  # These fill the vector registers exactly.
_MOST_IDLE = 1 / 3  # With more of the lanes or cores idle than this, making the runs in turn is as fast.


class Teams(NamedTuple):
    """The runs that are made together.

    Attributes:
        members: A row of run numbers for each team. A team that is short repeats one of its runs.
        share_a_seed: Whether each team has one seed, and so draws and reads its rows just once.
    """

    members: np.ndarray
    share_a_seed: bool

    def deal(self, each: PyTree, shape: tuple[int, ...]) -> PyTree:
        """Replaces the leading axes `shape` by those of the teams and their members."""
        places = np.unravel_index(self.members, shape)
        return jax.tree.map(lambda leaf: leaf[places], jax.device_get(each))

    def collect(self, results: PyTree, shape: tuple[int, ...]) -> PyTree:
        """Undoes `deal`."""
        first_seats = np.unique(self.members, return_index=True)[1].reshape(shape)
        places = np.unravel_index(first_seats, self.members.shape)
        return jax.device_put(jax.tree.map(lambda leaf: leaf[places], jax.device_get(results)))


def form_teams(settings: int, seeds: int, workers: int) -> Teams | None:
    """The fastest teams that keep the `workers` busy, or None if there are too few runs."""
    runs = np.arange(settings * seeds).reshape(settings, seeds)
    for share_a_seed, pools in (True, runs.T), (False, runs.reshape(1, -1)):
        for size in _SIZES:
            members = np.pad(pools, ((0, 0), (0, -pools.shape[1] % size)), "edge").reshape(-1, size)
            seats = size * (len(members) + -len(members) % workers)
            if runs.size >= (1 - _MOST_IDLE) * seats:
                return Teams(members, share_a_seed)
    return None

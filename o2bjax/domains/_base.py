"""What every domain offers."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings
from o2bjax.tracing import users_code

MEMBERSHIP_ROUNDING = 1e-5  # A point that was rounded or projected may lie outside by this share of its norm.
_MOST_AXES = 1 << 10  # `encloses` tests at most this many axes, since testing all would take quadratic time.
_FAR = 1e15  # A move this long stands for an infinite one, and its square still fits float32.


class Domain(Settings, abc.ABC):
    """A closed convex set."""

    @property
    def bounded(self) -> bool:
        """Whether the set has a finite diameter."""
        return True

    @property
    def separable(self) -> bool:
        """Whether the set is a product of intervals, so that each coordinate is constrained alone."""
        return False

    @abc.abstractmethod
    def project(self, x: PyTree) -> PyTree:
        """The point of the set that is nearest to `x` in the Euclidean norm."""

    @abc.abstractmethod
    def diameter(self, like: PyTree) -> Array:
        """The largest distance between two points of the set that are shaped like `like`."""

    @abc.abstractmethod
    def extreme_point(self, direction: PyTree) -> PyTree:
        """A point `u` of the set that maximises `⟨direction, u⟩`. It is infinite if there is none."""

    def check_start(self, x0: PyTree) -> None:
        """Raises `ValueError` if the set has no points that are shaped like `x0`, whose values may be traced."""

    def support(self, direction: PyTree) -> Array:
        """The largest value of `⟨direction, u⟩` over the set."""
        return nx.dot(direction, self.extreme_point(direction))

    def contains(self, x: PyTree) -> Array:
        """Whether `x` is in the set, as far as float32 can tell."""
        x = nx.widen(x)
        return nx.norm(nx.subtract(self.project(x), x)) <= MEMBERSHIP_ROUNDING * nx.norm(x)

    def encloses(self, other: "Domain", like: PyTree) -> bool:
        """Whether the set holds `other`, for points shaped like `like`. It tests extreme points, on the host."""
        with jax.core.eval_context():
            # A user's domain may read a global, so what was compiled for it before cannot be trusted.
            encloses = _encloses if any(users_code((self, other))) else _compiled_encloses
            return bool(encloses(self, other, jax.tree.map(lambda leaf: np.zeros(jnp.shape(leaf), np.float32), like)))

    def sides(self, like: PyTree) -> PyTree:
        """The length of each coordinate's interval, for a separable set."""
        raise TypeError(f"{type(self).__name__} is not a product of intervals")

    def _spread(self, name: str, x: PyTree) -> PyTree:
        """The setting `name`, with one value for each entry of `x`."""
        try:
            return nx.broadcast_like(getattr(self, name), x)
        except ValueError:
            found, wanted = jax.tree.map(np.shape, (getattr(self, name), x))
            raise ValueError(
                f"{self._title}: {name} must be a number or match the point's shapes {wanted}, got {found}"
            ) from None


def _encloses(large: Domain, small: Domain, like: PyTree) -> Array:
    """Tests the extreme points of `small` along the axes, along the diagonal, and away from the middle of `large`."""
    zeros, unravel = ravel_pytree(like)

    def farthest(domain: Domain, direction: Array) -> PyTree:
        if domain.bounded:
            return domain.extreme_point(unravel(direction))
        return domain.project(unravel(_FAR * direction))

    def holds_both_ends(direction: Array) -> Array:
        return large.contains(farthest(small, direction)) & large.contains(farthest(small, -direction))

    def middle(domain: Domain) -> Array:
        return sum(ravel_pytree(farthest(domain, zeros + sign))[0] for sign in (-1, 1)) / 2  # type: ignore[return-value]

    away = middle(small) - middle(large)
    axes = np.linspace(0, zeros.size - 1, min(zeros.size, _MOST_AXES)).astype(int)
    along_axes = jax.lax.map(lambda axis: holds_both_ends(zeros.at[axis].set(1)), axes)
    others = jnp.stack([zeros + 1, jnp.where(away == 0, _FAR**-1, away), jnp.where(away < 0, -1, zeros + 1)])
    return along_axes.all() & jax.lax.map(holds_both_ends, others).all()


_compiled_encloses = jax.jit(_encloses)

"""`uncertainty`: how far a minimiser would move on another sample of rows."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, is_traced
from o2bjax.engine import LossFunction
from o2bjax.engine.data import ShardedData
from o2bjax.solver._arguments import Arguments, is_transformed
from o2bjax.solver._run import arithmetic
from o2bjax.solver._sandwich import sandwich
from o2bjax.solver.problem import Table, where_not_finite

_FAR = 2.0  # It warns if the point is more than this many standard errors from the minimiser.
_NAMED = 12  # A message names at most this many coordinates.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncertainty:
    """The sampling error of a minimiser. It is a pytree.

    Attributes:
        standard_errors: Shaped like the point. They are infinite for the coordinates that are not identified.
        covariance: A matrix over the entries of the point, in the order of `jax.flatten_util.ravel_pytree`.
    """

    standard_errors: PyTree
    covariance: Any


def uncertainty(
    loss: LossFunction, x: PyTree, data: PyTree, clusters: Any = None, sample_weight: Any = None
) -> Uncertainty:
    """Robust standard errors for the minimiser of any mean loss, which may have kinks.

    They are the sandwich estimate, so the loss need not be the true likelihood. With `jax_enable_x64` it works under
    `jit` and `vmap`.

    It holds the table on the device, and a matrix of d² numbers for d unknowns. A loss with kinks takes some tens of
    passes for each unknown.

    Args:
        loss: As in `solve`.
        x: Its minimiser, with no penalty, domain or constraint.
        data: The examples.
        clusters: A label for each row. Rows with the same label may depend on each other. As in statsmodels, the
            covariance is then multiplied by `G/(G − 1) × (n − 1)/(n − d)`, for G clusters and n rows.
        sample_weight: The weights that the minimiser was found with. They are sampling weights, whose scale does not
            matter, and not counts of repeated rows.

    Returns:
        An `Uncertainty`. Outside a transformation, a `RuntimeWarning` names any coordinates that are not identified
        or rest on too few rows, and says if `x` is far from the minimiser.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> rows = np.array([1.0, 3.0, 1.0, 3.0])
        >>> round(float(o2b.uncertainty(lambda x, row: (x - row) ** 2, 2.0, rows).standard_errors), 6)
        0.5
    """
    is_plain = not is_transformed("uncertainty")
    with arithmetic():
        arguments = Arguments.checked(loss, x, data, None, None, (), sample_weight, False).with_dense_rows()
        if arguments.rows <= len(arguments.start):
            raise ValueError(
                f"standard errors need more rows than unknowns, but there are {arguments.rows * (data is not None)} "
                f"rows and {len(arguments.start)} unknowns"
            )
        table = Table.of(arguments.data, arguments.rows, arguments.weights)
        numbers, count = (None, 0) if clusters is None else _numbered(clusters, arguments, table.count)
        found = sandwich(arguments.problem(), table, arguments.start, numbers, count)
        xp: Any = np if is_plain else jnp
        covariance, is_identified, is_rare, step, is_finite = map(xp.asarray, found)
        unknown = xp.where(xp.eye(len(step), dtype=bool), np.inf, np.nan)
        covariance = xp.where(is_identified & is_identified[:, None], covariance, unknown)
        errors = xp.sqrt(covariance.diagonal())
        if is_plain:
            is_far = np.abs(step) - _FAR * errors > _rounding(arguments)
            _report(arguments, is_finite, is_identified, is_rare & is_identified, is_far)
        return Uncertainty(arguments.as_given(errors), covariance)


def _numbered(clusters: Any, arguments: Arguments, length: int) -> tuple[Any, int]:
    """The cluster labels as integers, padded to `length`, and an upper bound on the number of clusters."""
    if isinstance(arguments.data, ShardedData):
        raise TypeError("clusters cannot be matched to the rows of shard_rows. Pass the plain arrays as data.")
    if np.shape(clusters) != (arguments.rows,):
        raise ValueError(
            f"clusters must have one label for each of the {arguments.rows} rows, not shape {np.shape(clusters)}"
        )
    if is_traced(clusters):
        numbers = jnp.unique(clusters, return_inverse=True, size=arguments.rows)[1]
        return jnp.pad(numbers, (0, length - arguments.rows)), arguments.rows
    import pandas as pd

    numbers, labels = pd.factorize(clusters if hasattr(clusters, "factorize") else np.asarray(clusters))
    if numbers.min() < 0:
        raise ValueError(f"clusters has no label for row {numbers.argmin()}. Drop such rows, or give them one.")
    if len(labels) < 2:
        raise ValueError("clusters has only one label, and standard errors need several")
    return np.pad(numbers, (0, length - arguments.rows)), nx.round_up(len(labels))


def _rounding(arguments: Arguments) -> float:
    """How far the point may be off even if the rows fit it exactly, so that its standard errors are 0."""
    return float(np.finfo(np.float32).eps * np.abs(arguments.start).max())


def _report(arguments: Arguments, is_finite: Any, is_identified: Any, is_rare: Any, is_far: Any) -> None:
    def names(is_named: np.ndarray) -> str:
        leaves = jax.tree.leaves_with_path(arguments.loss.shapes.unflatten(is_named))
        found = [
            "x" + jax.tree_util.keystr(path) + (str(place) if place else "")
            for path, leaf in leaves
            for place in np.argwhere(leaf).tolist()
        ]
        return ", ".join(found[:_NAMED]) + f" and {len(found) - _NAMED} more" * (len(found) > _NAMED)

    if not is_finite:
        culprit = where_not_finite(arguments.data) or "the loss or its gradient at x"
        raise FloatingPointError(f"{culprit} holds NaN or infinite values")
    if not is_identified.all():
        warnings.warn(
            f"The Hessian is singular, and these coordinates are not identified: {names(~is_identified)}. Their "
            "standard errors are infinite. Drop a column that the others determine, and centre any far from 0.",
            RuntimeWarning,
            stacklevel=3,
        )
    if is_rare.any():
        warnings.warn(
            f"Too few rows determine {names(is_rare)} for a loss with kinks, so their standard errors are likely to be "
            "too small. Merge any rare categories.",
            RuntimeWarning,
            stacklevel=3,
        )
    if is_far.any():
        warnings.warn(
            f"The minimiser of this loss seems to be over {_FAR:g} standard errors away along {names(is_far)}, so "
            "intervals around x would mislead. Solve with a smaller rtol, and with no penalty, domain or constraint.",
            RuntimeWarning,
            stacklevel=3,
        )

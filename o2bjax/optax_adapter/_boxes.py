"""Flax NNX wraps each parameter in a `Variable`, which `init` sees and `update` may or may not."""

import sys
from typing import Any

import jax

from o2bjax._settings import PyTree


def _is_box(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # There are no boxes unless the user has imported it.
    return nnx is not None and isinstance(node, nnx.Variable)


def unbox(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.get_value() if _is_box(node) else node, tree, is_leaf=_is_box)


def unbox_groups(tree: PyTree) -> PyTree:
    """Unwraps each `Variable` in which a learner has put several arrays, since NNX cannot update such a one.

    The others stay, since their metadata tells NNX how to shard the state.
    """
    return jax.tree.map(lambda node: unbox(node) if len(jax.tree.leaves(node)) > 1 else node, tree, is_leaf=_is_box)


def box_like(tree: PyTree, template: PyTree) -> PyTree:
    """The leaves of `tree`, which may be a plain list, in the structure of `template` with its boxes."""
    return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(tree))

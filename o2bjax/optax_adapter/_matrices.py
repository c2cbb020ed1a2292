"""Finds a network's hidden matrices, and which of their axes are inputs, outputs and stacked layers."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from optax.contrib import MuonDimensionNumbers

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.optax_adapter._boxes import unbox

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]

# Vectors are known by name, because they have two axes in stacked layers and in attention's biases.
# The b of a low-rank adapter is its second factor, and no bias.
_VECTOR = re.compile(r"(.*_)?((?<!lora_)b|g|bias(es)?|gains?|scales?|offset|gamma|beta|token|cls)(_.*|\d*)")
_NOT_HIDDEN = re.compile(r".*(embed|norm).*|(.*_)?(emb|wte|wpe|ln|pos|position)s?(_.*|\d*)")
_HEAD = re.compile(r"(.*_)?(head|logits|classifier|readout)(_.*|\d*)")
_WEIGHT = re.compile(r"kernel|weights?|w|table")  # These names say nothing of what a layer is for.


class _Parameter(NamedTuple):
    """A leaf with the names on the way to it, in lower case, and the containers that hold it, outermost first."""

    shape: tuple[int, ...]
    names: tuple[str, ...]
    containers: tuple[Any, ...]

    @property
    def layer_names(self) -> tuple[str, ...]:
        """What the parameter is called, and its layer too if that name, like "kernel", says nothing."""
        if self.names and _WEIGHT.fullmatch(self.names[-1]):
            return *self.names[-2:], type(self.containers[-1]).__name__.lower()
        return self.names[-1:]

    def relative(self, levels_up: int, *names: str) -> tuple[int, ...]:
        """The shape of the parameter at `names` in the container `levels_up` above this one, or () if it has none."""
        node = self.containers[-levels_up] if len(self.containers) >= levels_up else None
        for name in names:
            node = dict(_children(node)).get(name)
        return getattr(node, "shape", ())


def _children(node: Any) -> list[tuple[str, Any]]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(path, simple=True).lower(), child) for path, child in children if path]


def _parameters(node: Any, names: tuple[str, ...] = (), containers: tuple[Any, ...] = ()) -> Iterator[_Parameter]:
    if jax.tree_util.all_leaves([node]):
        yield _Parameter(jnp.shape(node), names, containers)
    for name, child in _children(node):
        # Positions in a list, and the boxes in which Flax Linen keeps a sharding, name nothing.
        if name.isdigit() or hasattr(node, "unbox"):
            yield from _parameters(child, names, containers)
        else:
            # Haiku and flattened dicts join a whole path into one key.
            yield from _parameters(child, (*names, *name.split("/")), (*containers, node))


def _is_hidden(parameter: _Parameter) -> bool:
    names = parameter.layer_names
    if sum(size > 1 for size in parameter.shape) < 2 or (names and _VECTOR.fullmatch(parameter.names[-1])):
        return False
    return not any(_NOT_HIDDEN.fullmatch(name) or _HEAD.fullmatch(name) for name in names)


def _axes(parameter: _Parameter) -> MuonDimensionNumbers:
    """The inputs' axes and the outputs'. The axes before both count layers, each of which is a matrix of its own."""
    shape, rank = parameter.shape, len(parameter.shape)
    is_convolution = any("conv" in name for name in parameter.layer_names)
    if parameter.names[-1:] == ("weight",):
        # Equinox puts the outputs first.
        spatial = getattr(parameter.containers[-1], "num_spatial_dims", 2 if is_convolution else 0)
        stacked = max(rank - 2 - spatial, 0)
        return MuonDimensionNumbers(tuple(range(stacked + 1, rank)), (stacked,))
    query, out = parameter.relative(2, "query", "kernel"), parameter.relative(2, "out", "kernel")
    outputs = 1
    if rank > 2 and len(query) == len(out) == rank and query[-2:] == out[-3:-1]:
        # Flax's attention splits the outputs of its first three kernels by heads, and the inputs of its last.
        stacked, outputs = rank - 3, 1 if parameter.names[-2] == "out" else 2
    elif (bias := parameter.relative(1, "bias")) and bias == (*shape[: len(bias) - 1], shape[-1]):
        # A bias has the axes of the stacked layers, and then the outputs.
        stacked = min(len(bias) - 1, rank - 2)
    else:
        # With nothing else to go by, four axes are those of a convolution over images.
        stacked = max(rank - 4, 0) if is_convolution or rank > 3 else rank - 2
    return MuonDimensionNumbers(tuple(range(stacked, rank - outputs)), tuple(range(rank - outputs, rank)))


def matrix_axes(params: PyTree, mask: Mask) -> list[MuonDimensionNumbers | None]:
    """For each leaf, its axes if it is to be orthogonalised. Without a mask, the hidden matrices are."""
    parameters = list(_parameters(unbox(params)))
    if mask is None:
        return [_axes(each) if _is_hidden(each) else None for each in parameters]
    # An Equinox model of booleans can be called too, but its leaves cannot.
    mask = mask(params) if callable(mask) and all(map(callable, jax.tree.leaves(mask))) else mask
    try:
        pairs = nx.paired(unbox(mask), unbox(params), lambda node: isinstance(node, MuonDimensionNumbers))
    except ValueError as error:
        raise ValueError(f"matrices must be booleans in the structure of the parameters: {error}") from None
    choices = [choice for choice, part in pairs for _ in jax.tree.leaves(part)]
    return [_chosen_axes(*pair) for pair in zip(choices, parameters, strict=True)]


def _chosen_axes(choice: Any, parameter: _Parameter) -> MuonDimensionNumbers | None:
    if choice and len(parameter.shape) < 2:
        name = "/".join(parameter.names) or "a parameter"
        raise ValueError(f"matrices marks {name}, which has the shape {parameter.shape} and so is no matrix")
    if isinstance(choice, MuonDimensionNumbers):
        return choice
    return _axes(parameter) if choice else None


def sides_of(shape: tuple[int, ...], axes: MuonDimensionNumbers) -> list[int]:
    """A matrix's numbers of inputs and of outputs."""
    return [math.prod(shape[axis] for axis in jax.tree.leaves(side)) for side in axes]

"""The preconditioners that the ready-made optimisers apply to a gradient before Schedule-Free SGD gets it."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like
from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax.conversions import Interpolated, Method
from o2bjax.learners import StepSize, step_size_at
from o2bjax.optax_adapter._boxes import box_like, unbox
from o2bjax.optax_adapter._matrices import Mask, matrix_axes, sides_of
from o2bjax.optax_adapter._roots import with_finite_roots
from o2bjax.optax_adapter._transformation import trained_part
from o2bjax.weights import Weights

_ADAM_STEP_RMS = 0.2  # The typical size of an entry of AdamW's direction (Liu et al. 2025).
# A rate that suits the matrices would wipe out a head or pretrained embeddings, so a leaf with smaller entries than
# this takes steps in proportion to them. The least share lets one that starts at zero move.
_FULL_STEP_RMS, _LEAST_STEP_SHARE = 0.5, 0.1
# With this many inputs, a square matrix's step has this many times the default rate as its spectral norm.
_BASE_INPUTS, _SPECTRAL_GAIN = 64, 1.75


class Direction(Settings, abc.ABC):
    """An Optax transformation whose numbers are leaves. It runs in float32 or wider, and sees the query point."""

    @abc.abstractmethod
    def transformation(self, params: PyTree) -> optax.GradientTransformation:
        """The transformation for parameters that are shaped like `params`."""

    def init(self, params: PyTree) -> optax.OptState:
        # In bfloat16 a moving average with the decay 0.999 would never decay.
        return self.transformation(params).init(nx.widen(params))

    def update(self, grads: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        params = nx.widen(trained_part(params, grads))
        require_shaped_like("grad", unbox(grads), unbox(params))
        with nx.promoting():
            return with_finite_roots(self.transformation(params).update, nx.cast_like(grads, params), state, params)


class Normalised(Direction):
    """Divides each entry by its root mean square, and adds weight decay to the leaves in `mask`."""

    b2: Scalar
    eps: Scalar
    weight_decay: Scalar
    mask: Mask = static()

    def transformation(self, params: PyTree) -> optax.GradientTransformation:
        return optax.chain(_divide_by_rms(self.b2, self.eps), optax.add_decayed_weights(self.weight_decay, self.mask))


class Orthogonalised(Direction):
    """Muon (Jordan et al. 2024) for the hidden matrices, and an Adam-like step for the rest.

    Weight decay goes to the leaves in `mask`, or by default to those matrices. A matrix's direction has entries of the
    size of AdamW's, unless `is_spectral` gives it a spectral norm that suits its shape.
    """

    momentum: Scalar
    b2: Scalar
    eps: Scalar
    weight_decay: Scalar
    matrices: Mask = static()
    mask: Mask = static(default=None)
    is_spectral: bool = static(default=False)

    def transformation(self, params: PyTree) -> optax.GradientTransformation:
        axes = matrix_axes(params, self.matrices)
        chosen = [each for each in axes if each is not None]

        def scaled(orthogonal: PyTree, _: PyTree) -> PyTree:
            scale = _spectral if self.is_spectral else _like_adam
            return box_like(list(map(scale, jax.tree.leaves(orthogonal), chosen)), orthogonal)

        def axes_of(matrices: PyTree) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(matrices), chosen)

        muon = optax.chain(
            _sharded_by_compiler(optax.contrib.scale_by_muon(beta=self.momentum, weight_dimension_numbers=axes_of)),
            optax.stateless(scaled),
            optax.add_decayed_weights(self.weight_decay if self.mask is None else 0.0),
        )
        labels = ["other" if each is None else "matrices" for each in axes]
        other = optax.chain(_divide_by_rms(self.b2, self.eps), optax.stateless_with_tree_map(_in_proportion))
        both = optax.partition({"matrices": muon, "other": other}, lambda tree: box_like(labels, tree))
        if self.mask is None:
            return both

        def update(grads: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
            # The decay's state is empty and is not kept, so a stored state can be resumed with any mask.
            (direction, state), decay = (
                both.update(grads, state, params),
                optax.add_decayed_weights(self.weight_decay, self.mask),
            )
            return decay.update(direction, decay.init(params), params)[0], state

        return optax.GradientTransformation(both.init, update)


def _like_adam(orthogonal: Array, axes: MuonDimensionNumbers) -> Any:
    return _ADAM_STEP_RMS * max(sides_of(orthogonal.shape, axes)) ** 0.5 * orthogonal


def _spectral(orthogonal: Array, axes: MuonDimensionNumbers) -> Any:
    """Muon's own scaling, with equal steps for all the outputs (Li et al. 2025), and shorter ones for many inputs.

    A matrix with more inputs has a noisier update. The power was chosen on the models of benchmarks/networks.py.
    """
    (inputs, outputs), (of_inputs, of_outputs) = sides_of(orthogonal.shape, axes), map(jax.tree.leaves, axes)
    squares = jnp.square(orthogonal).sum(of_inputs, keepdims=True)
    equalised = nx.divide(orthogonal, nx.sqrt(squares)) * nx.sqrt(squares.mean(of_outputs, keepdims=True))
    return _SPECTRAL_GAIN * max(outputs / inputs, 1) ** 0.5 * (_BASE_INPUTS / inputs) ** 0.25 * equalised


def _sharded_by_compiler(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """`tx`, with its results sharded like its inputs. Explicit sharding would refuse a product over a split axis."""

    def update(grads: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, (grads, state))
        meshes = [each.mesh for each in jax.tree.leaves(shardings) if any(each.spec)]
        if not meshes:
            return tx.update(grads, state)
        specs = jax.tree.map(lambda each: each.spec, shardings)
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(tx.update, out_sharding=specs)(grads, state)  # type: ignore[no-any-return]

    return optax.GradientTransformation(tx.init, update)


def _divide_by_rms(b2: Scalar, eps: Scalar) -> optax.GradientTransformation:
    """Adam's direction without its momentum."""
    return optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)


def _in_proportion(direction: Array, leaf: Any) -> Array:
    size = nx.sqrt(jnp.sum(leaf * leaf) / max(leaf.size, 1))
    return jnp.clip(size / _FULL_STEP_RMS, _LEAST_STEP_SHARE, 1) * direction


class DirectedState(NamedTuple):
    direction: optax.OptState
    conversion: Any


class Directed(Method):
    """Schedule-Free conversion whose learner gets a direction in place of each gradient. It has no regret bound."""

    weights: Weights
    interpolation: Scalar
    direction: Direction

    def __repr__(self) -> str:
        name = "schedule_free_muon" if isinstance(self.direction, Orthogonalised) else "schedule_free_adamw"
        return f"{name}({self.learner!r}, b1={self.interpolation!r}, {self.direction!r})"

    @property
    def conversion(self) -> Interpolated:
        return Interpolated(self.learner, self.weights, self.interpolation, average_only=True)

    def init(self, x0: PyTree) -> DirectedState:
        return DirectedState(self.direction.init(x0), self.conversion.init(x0))

    def query(self, state: DirectedState) -> PyTree:
        return self.conversion.query(state.conversion)

    def average(self, state: DirectedState) -> PyTree:
        return self.conversion.average(state.conversion)

    def advance(self, state: DirectedState, grad: PyTree, value: Scalar | None = None) -> DirectedState:
        direction, direction_state = self.direction.update(grad, state.direction, self.query(state))
        return DirectedState(direction_state, self.conversion.advance(state.conversion, direction))

    def settle(self, state: DirectedState) -> DirectedState:
        return state._replace(conversion=self.conversion.settle(state.conversion))

    def update(self, state: DirectedState, grad: PyTree) -> DirectedState:
        return self.settle(self.advance(state, grad))


def _warmed(update_number: ArrayLike, warmup_steps: Scalar) -> Array:
    """The warm-up's factor in an update, counted from 1."""
    return jnp.minimum(jnp.asarray(update_number, float) / jnp.maximum(jnp.asarray(warmup_steps, float), 1.0), 1)


class WarmedRate(Settings):
    """The schedule that gives update k the rate `rate × min(1, k/warmup_steps)`."""

    rate: StepSize
    warmup_steps: Scalar

    def __call__(self, count: Array) -> Array:
        return step_size_at(self.rate, count) * _warmed(count + 1, self.warmup_steps)


class WarmedWeights(Weights):
    """Weights each iterate by the square of the warm-up's factor in the update that made it."""

    warmup_steps: Scalar

    def __call__(self, step: ArrayLike) -> Array:
        return _warmed(jnp.asarray(step) - 1, self.warmup_steps) ** 2

"""What the networks of networks.py share: the form of a task, and layers in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Task(NamedTuple):
    load: Callable  # () -> training examples, held-out examples; each is (inputs, labels).
    init: Callable  # NumPy generator -> parameters, BatchNorm's statistics or None
    apply: Callable  # (parameters, inputs, statistics, key) -> outputs, statistics. Without a key it evaluates.
    batch_size: int
    steps: int
    first_rate: float  # The search for the best learning rate starts here.
    criterion: Callable = optax.softmax_cross_entropy_with_integer_labels

    def loss(self, params, batch, key, statistics):
        outputs, statistics = self.apply(params, batch[0], statistics, key)
        return self.criterion(outputs, batch[1]).mean(), statistics, {}


def normal(random, shape, deviation):
    return jnp.asarray(random.normal(0, deviation, shape).astype(np.float32))


def dense_layers(random, deviation=None, **shapes):
    """Kernels and biases by name. The kernels' deviation is by default one over the root of their inputs."""
    return {
        name: {"kernel": normal(random, shape, deviation or np.prod(shape[:-1]) ** -0.5), "bias": jnp.zeros(shape[-1])}
        for name, shape in shapes.items()
    }


def dense(layer, x):
    return (x.reshape(-1, x.shape[-1]) @ layer["kernel"] + layer["bias"]).reshape(*x.shape[:-1], -1)


def gain_and_bias(width):
    return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}


def layer_norm(layer, x):
    return jax.nn.standardize(x, epsilon=1e-6) * layer["scale"] + layer["bias"]


def attend(q, k, v, heads, visible=True):
    q, k, v = (each.reshape(*each.shape[:2], heads, -1).swapaxes(1, 2) for each in (q, k, v))
    shares = jax.nn.softmax(jnp.where(visible, q @ k.mT / q.shape[-1] ** 0.5, -1e9))
    return (shares @ v).swapaxes(1, 2).reshape(len(q), q.shape[2], -1)


def init_block(random, width, deviation=None):
    shapes = {"qkv": (width, 3 * width), "merge": (width, width), "expand": (width, 4 * width)}
    layers = dense_layers(random, deviation, **shapes, contract=(4 * width, width))
    return layers | {"first_norm": gain_and_bias(width), "second_norm": gain_and_bias(width)}


def block(layers, x, heads, visible=True):
    """A pre-norm transformer block."""
    q, k, v = jnp.split(dense(layers["qkv"], layer_norm(layers["first_norm"], x)), 3, axis=-1)
    x += dense(layers["merge"], attend(q, k, v, heads, visible))
    return x + dense(layers["contract"], jax.nn.gelu(dense(layers["expand"], layer_norm(layers["second_norm"], x))))

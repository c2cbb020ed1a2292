"""Fashion-MNIST and the two models of networks.py, in plain JAX."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

VALIDATION_ROWS = 10_000
WIDTH, HEADS = 32, 2  # of the attention model


def load(folder):
    """The training, validation and test splits, each as standardised pixels and labels."""

    def read(name, header_bytes):
        return np.frombuffer(gzip.decompress((Path(folder) / name).read_bytes()), np.uint8, offset=header_bytes)

    def split(prefix):
        pixels = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(np.float32)
        return pixels, read(f"{prefix}-labels-idx1-ubyte.gz", 8).astype(np.int32)

    pixels, labels = split("train")
    splits = {
        "train": (pixels[:-VALIDATION_ROWS], labels[:-VALIDATION_ROWS]),
        "validation": (pixels[-VALIDATION_ROWS:], labels[-VALIDATION_ROWS:]),
        "test": split("t10k"),
    }
    mean, deviation = splits["train"][0].mean(), splits["train"][0].std()
    return {name: (jnp.asarray((x - mean) / deviation), jnp.asarray(y)) for name, (x, y) in splits.items()}


class Model(NamedTuple):
    init: Callable  # NumPy generator -> parameters
    apply: Callable  # (parameters, pixels) -> logits
    epochs: int


def dense_layers(random, **shapes):
    return {
        name: {"kernel": normal(random, shape, shape[0] ** -0.5), "bias": jnp.zeros(shape[1])}
        for name, shape in shapes.items()
    }


def normal(random, shape, deviation):
    return jnp.asarray(random.normal(0, deviation, shape).astype(np.float32))


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def init_mlp(random):
    return dense_layers(random, first=(784, 128), second=(128, 128), head=(128, 10))


def mlp(params, pixels):
    hidden = jax.nn.relu(dense(params["first"], pixels))
    return dense(params["head"], jax.nn.relu(dense(params["second"], hidden)))


def init_attention(random):
    layers = dense_layers(
        random,
        embed=(49, WIDTH),
        qkv=(WIDTH, 3 * WIDTH),
        merge=(WIDTH, WIDTH),
        expand=(WIDTH, 2 * WIDTH),
        contract=(2 * WIDTH, WIDTH),
        head=(WIDTH, 10),
    )
    return layers | {"position": normal(random, (16, WIDTH), 0.5)}


def attention(params, pixels):
    """One pre-norm transformer block on sixteen 7 × 7 patches, then the mean over patches."""
    patches = pixels.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
    x = (dense(params["embed"], patches) + params["position"]).reshape(-1, WIDTH)
    q, k, v = dense(params["qkv"], normalise(x)).reshape(-1, 16, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
    shares = jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5)
    x += dense(params["merge"], (shares @ v).swapaxes(1, 2).reshape(x.shape))
    x += dense(params["contract"], jax.nn.relu(dense(params["expand"], normalise(x))))
    return dense(params["head"], normalise(x.reshape(-1, 16, WIDTH).mean(axis=1)))


def normalise(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


MODELS = {"MLP": Model(init_mlp, mlp, epochs=5), "Attention": Model(init_attention, attention, epochs=3)}

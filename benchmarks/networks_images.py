"""Three networks that classify Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from Debian's dataset-fashion-mnist."""

import functools
import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from networks_layers import Task, block, dense, dense_layers, gain_and_bias, init_block, layer_norm, normal

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CHANNELS = 16, 32, 32


@functools.cache
def load():
    def read(name, header_bytes):
        return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header_bytes)

    def split(prefix):
        pixels = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype(np.float32)
        return pixels, read(f"{prefix}-labels-idx1-ubyte.gz", 8).astype(np.int32)

    splits = split("train"), split("t10k")
    mean, deviation = splits[0][0].mean(), splits[0][0].std()
    return tuple((jnp.asarray((pixels - mean) / deviation), jnp.asarray(labels)) for pixels, labels in splits)


def init_mlp(random):
    return dense_layers(random, first=(784, 128), second=(128, 128), head=(128, 10)), None


def mlp(params, pixels, statistics, key):
    hidden = jax.nn.relu(dense(params["first"], pixels))
    return dense(params["head"], jax.nn.relu(dense(params["second"], hidden))), statistics


def init_convolutional(random):
    layers = [
        {"kernel": normal(random, (3, 3, inputs, outputs), (9 * inputs) ** -0.5)} | gain_and_bias(outputs)
        for inputs, outputs in zip((1, *CHANNELS), CHANNELS, strict=False)
    ]
    statistics = [(jnp.zeros(outputs), jnp.ones(outputs)) for outputs in CHANNELS]
    return {"convolutions": layers} | dense_layers(random, head=(16 * CHANNELS[-1], 10)), statistics


def convolve(kernel, x):
    """A 3 × 3 convolution with stride 2, as a matrix product, which XLA's CPU back end runs far faster in a loop."""
    padded, size = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape[1]
    shifted = [padded[:, down : down + size : 2, across : across + size : 2] for down, across in np.ndindex(3, 3)]
    return dense({"kernel": kernel.reshape(-1, kernel.shape[-1]), "bias": 0}, jnp.concatenate(shifted, axis=-1))


def convolutional(params, pixels, statistics, key):
    """Three strided convolutions with BatchNorm, then dropout and a linear layer."""
    x, updated = pixels.reshape(-1, 28, 28, 1), []
    for layer, running in zip(params["convolutions"], statistics, strict=True):
        x = convolve(layer["kernel"], x)
        mean, variance = running if key is None else (x.mean((0, 1, 2)), x.var((0, 1, 2)))
        updated.append((0.9 * running[0] + 0.1 * mean, 0.9 * running[1] + 0.1 * variance))
        x = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + 1e-5) * layer["scale"] + layer["bias"])
    x = x.reshape(len(x), -1)
    if key is not None:
        x = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)
    return dense(params["head"], x), updated


def init_patches(random, width=32):
    params = dense_layers(random, patch_embedding=(49, width), head=(width, 10))
    params |= {"position_embedding": normal(random, (16, width), 0.5), "norm": gain_and_bias(width)}
    return params | {"block": init_block(random, width)}, None


def patches(params, pixels, statistics, key):
    """One transformer block on sixteen 7 × 7 patches, then the mean over the patches."""
    x = dense(params["patch_embedding"], pixels.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49))
    x = block(params["block"], x + params["position_embedding"], heads=2)
    return dense(params["head"], layer_norm(params["norm"], x.mean(axis=1))), statistics


MLP = Task(load, init_mlp, mlp, batch_size=128, steps=1200, first_rate=0.004)
CONVOLUTIONAL = Task(load, init_convolutional, convolutional, batch_size=32, steps=1200, first_rate=0.016)
PATCHES = Task(load, init_patches, patches, batch_size=32, steps=1200, first_rate=0.008)

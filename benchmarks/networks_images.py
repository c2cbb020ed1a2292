"""Five networks on Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from Debian's dataset-fashion-mnist."""

import functools
import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from networks_layers import Task, block, dense, dense_layers, gain_and_bias, init_block, layer_norm, normal
from safetensors.numpy import load_file

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CHANNELS = 16, 32, 32
PRETRAINED, BLOCKS = "timm/resnet18.a1_in1k", ("layer1.0", "layer1.1", "layer2.0")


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


def windows(x, side, stride):
    padded, size = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0))), x.shape[1]
    return [padded[:, i : i + size : stride, j : j + size : stride] for i, j in np.ndindex(side, side)]


def convolve(layer, x, running, key, stride=2):
    """A convolution and BatchNorm, with its new statistics. In a loop, XLA's CPU back end needs a matrix product."""
    kernel = layer["kernel"]
    x = jnp.concatenate(windows(x, len(kernel), stride), axis=-1)
    x = dense({"kernel": kernel.reshape(-1, kernel.shape[-1]), "bias": 0}, x)
    mean, variance = running if key is None else (x.mean((0, 1, 2)), x.var((0, 1, 2)))
    running = 0.9 * running[0] + 0.1 * mean, 0.9 * running[1] + 0.1 * variance
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * layer["scale"] + layer["bias"], running


def convolutional(params, pixels, statistics, key):
    """Three strided convolutions with BatchNorm, then dropout and a linear layer."""
    x, updated = pixels.reshape(-1, 28, 28, 1), []
    for layer, running in zip(params["convolutions"], statistics, strict=True):
        x, running = convolve(layer, x, running, key)
        x, updated = jax.nn.relu(x), [*updated, running]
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


def init_resnet(random):
    """The stem and the first three blocks of ResNet-18 (He et al. 2016; Wightman et al. 2021), and a new head."""
    stored = load_file(hf_hub_download(PRETRAINED, "model.safetensors"))
    stored["conv1.weight"] = stored["conv1.weight"].sum(axis=1, keepdims=True)  # The pictures are grey.
    norms = {"conv1": "bn1", "layer2.0.downsample.0": "layer2.0.downsample.1"}
    norms |= {f"{name}.conv{number}": f"{name}.bn{number}" for name in BLOCKS for number in (1, 2)}
    params, statistics = dense_layers(random, 0.02, head=(128, 10)), {}
    for name, norm in norms.items():
        params[name] = {"kernel": stored[f"{name}.weight"].transpose(2, 3, 1, 0)}
        params[name] |= {"scale": stored[f"{norm}.weight"], "bias": stored[f"{norm}.bias"]}
        statistics[name] = stored[f"{norm}.running_mean"], stored[f"{norm}.running_var"]
    return jax.device_put((params, statistics))


def resnet(params, pixels, statistics, key):
    updated = {}

    def layer(name, x, stride):
        x, updated[name] = convolve(params[name], x, statistics[name], key, stride)
        return x

    x = functools.reduce(jnp.maximum, windows(jax.nn.relu(layer("conv1", pixels.reshape(-1, 28, 28, 1), 2)), 3, 2))
    for name, stride in zip(BLOCKS, (1, 1, 2), strict=True):
        change = layer(f"{name}.conv2", jax.nn.relu(layer(f"{name}.conv1", x, stride)), 1)
        x = jax.nn.relu(change + (x if stride == 1 else layer(f"{name}.downsample.0", x, stride)))
    return dense(params["head"], x.mean(axis=(1, 2))), updated


def load_pixels():
    return tuple((pixels, pixels) for pixels, _ in load())


def init_autoencoder(random):
    return dense_layers(random, first=(784, 128), code=(128, 16), third=(16, 128), head=(128, 784)), None


def autoencoder(params, pixels, statistics, key):
    code = dense(params["code"], jax.nn.gelu(dense(params["first"], pixels)))
    return dense(params["head"], jax.nn.gelu(dense(params["third"], code))), statistics


MLP = Task(load, init_mlp, mlp, batch_size=128, steps=1200, first_rate=0.004)
CONVOLUTIONAL = Task(load, init_convolutional, convolutional, batch_size=32, steps=1200, first_rate=0.016)
PATCHES = Task(load, init_patches, patches, batch_size=32, steps=1200, first_rate=0.008)
RESNET = Task(load, init_resnet, resnet, batch_size=16, steps=200, first_rate=0.008)
AUTOENCODER = Task(load_pixels, init_autoencoder, autoencoder, 64, 1200, 0.004, optax.squared_error)

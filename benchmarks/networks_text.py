"""Four language models, and a pretrained encoder to fine-tune, on WordNet (Miller 1995) from Debian's wordnet-base."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from networks_layers import Task, attend, block, dense, dense_layers, gain_and_bias, init_block, layer_norm, normal
from safetensors.numpy import load_file

FOLDER = Path("/usr/share/wordnet")
CONTEXT, SYMBOLS, HELD_OUT = 32, 128, 1000
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_LAYERS, ENCODER_HEADS, TOKENS, CATEGORIES, GLOSSES = 2, 12, 12, 45, 4000


def entries(part_of_speech):
    """Each sense's category and gloss, in a fixed random order."""
    lines = [line for line in (FOLDER / f"data.{part_of_speech}").read_text().splitlines() if line[0] != " "]
    lines = [lines[index] for index in np.random.default_rng(0).permutation(len(lines))]
    return [int(line.split()[1]) for line in lines], [line.partition("|")[2].strip() for line in lines]


def split(inputs, labels):
    return tuple((jnp.asarray(inputs[rows]), jnp.asarray(labels[rows])) for rows in np.s_[HELD_OUT:, :HELD_OUT])


@functools.cache
def load_bytes(part_of_speech):
    text = np.frombuffer("\n".join(entries(part_of_speech)[1]).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    windows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return split(windows[:, :-1], windows[:, 1:])


def init_language_model(random, width, depth, deviation):
    return {
        "token_embedding": normal(random, (SYMBOLS, width), deviation or 1.0),
        "position_embedding": normal(random, (CONTEXT, width), deviation or 1.0),
        "blocks": [init_block(random, width, deviation) for _ in range(depth)],
        "norm": gain_and_bias(width),
    } | dense_layers(random, deviation, head=(width, SYMBOLS)), None


def language_model(params, symbols, statistics, key):
    x = params["token_embedding"][symbols] + params["position_embedding"]
    for layers in params["blocks"]:
        x = block(layers, x, heads=2, visible=jnp.tri(CONTEXT, dtype=bool))
    return dense(params["head"], layer_norm(params["norm"], x)), statistics


@functools.cache
def load_glosses():
    """The first tokens of the verbs' glosses with their categories, and the words that those tokens stand for."""
    listed = Path(hf_hub_download(PRETRAINED, "vocab.txt")).read_text(encoding="utf-8").splitlines()
    numbers = {word: number for number, word in enumerate(listed)}

    def encoded(gloss):
        known = [word for word in re.findall(r"[a-z]+|\S", gloss.lower()) if word in numbers]
        return [numbers[word] for word in ["[CLS]", *known[: TOKENS - 2], "[SEP]", *["[PAD]"] * TOKENS][:TOKENS]]

    categories, glosses = entries("verb")
    words, tokens = np.unique([encoded(gloss) for gloss in glosses[:GLOSSES]], return_inverse=True)
    return split(tokens, np.array(categories[:GLOSSES])), words


def init_encoder(random):
    """MiniLM's first layers (Wang et al. 2020), its embeddings of the words that occur, and a new head."""
    stored = load_file(hf_hub_download(PRETRAINED, "model.safetensors"))

    def layer(name):
        weight_name = "scale" if "LayerNorm" in name else "kernel"
        return {weight_name: jnp.asarray(stored[f"{name}.weight"].T), "bias": jnp.asarray(stored[f"{name}.bias"])}

    names = {part: f"attention.self.{part}" for part in ("query", "key", "value")}
    names |= {"merge": "attention.output.dense", "first_norm": "attention.output.LayerNorm"}
    names |= {"expand": "intermediate.dense", "contract": "output.dense", "second_norm": "output.LayerNorm"}
    positions = stored["embeddings.position_embeddings.weight"][:TOKENS]
    return {
        "word_embedding": jnp.asarray(stored["embeddings.word_embeddings.weight"][load_glosses()[1]]),
        "position_embedding": jnp.asarray(positions + stored["embeddings.token_type_embeddings.weight"][0]),
        "norm": layer("embeddings.LayerNorm"),
        "blocks": [
            {part: layer(f"encoder.layer.{depth}.{name}") for part, name in names.items()}
            for depth in range(ENCODER_LAYERS)
        ],
    } | dense_layers(random, 0.02, head=(positions.shape[1], CATEGORIES)), None


def encoder(params, tokens, statistics, key):
    x, is_word = layer_norm(params["norm"], params["word_embedding"][tokens] + params["position_embedding"]), tokens > 0
    for layers in params["blocks"]:
        q, k, v = (dense(layers[part], x) for part in ("query", "key", "value"))
        attended = attend(q, k, v, ENCODER_HEADS, is_word[:, None, None])
        x = layer_norm(layers["first_norm"], x + dense(layers["merge"], attended))
        x = layer_norm(layers["second_norm"], x + dense(layers["contract"], jax.nn.gelu(dense(layers["expand"], x))))
    return dense(params["head"], x.mean(axis=1, where=is_word[..., None])), statistics


def language_task(part_of_speech, first_rate, steps=1200, **sizes):
    load, init = functools.partial(load_bytes, part_of_speech), functools.partial(init_language_model, **sizes)
    return Task(load, init, language_model, batch_size=12, steps=steps, first_rate=first_rate)


SMALL_LANGUAGE_MODEL = language_task("verb", 0.032, width=32, depth=2, deviation=None)
LARGER_LANGUAGE_MODEL = language_task("adj", 0.004, width=64, depth=3, deviation=0.02)
LONG_RUN = language_task("noun", 0.008, steps=12_000, width=32, depth=2, deviation=0.02)
LARGE = language_task("noun", 0.002, steps=1000, width=384, depth=6, deviation=0.02)._replace(batch_size=128)
FINE_TUNING = Task(lambda: load_glosses()[0], init_encoder, encoder, batch_size=16, steps=120, first_rate=0.001)

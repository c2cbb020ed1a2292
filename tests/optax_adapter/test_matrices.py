import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from optax.contrib import MuonDimensionNumbers

import o2bjax as o2b
from o2bjax.optax_adapter._matrices import matrix_axes


def matrices(params, mask=None):
    """The number of layers, inputs and outputs of each leaf that is orthogonalised."""
    found = {}
    for (path, leaf), axes in zip(jax.tree.leaves_with_path(params), matrix_axes(params, mask), strict=True):
        if axes is not None:
            inputs, outputs = (int(np.prod(np.take(leaf.shape, side))) for side in axes)
            found[jax.tree_util.keystr(path, simple=True, separator="/")] = (
                leaf.size // inputs // outputs,
                inputs,
                outputs,
            )
    return found


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, qkv_features=6, name="attention")(nn.LayerNorm()(x))
        x = nn.Dense(8, use_bias=False)(nn.Dense(12)(x))
        return nn.Conv(8, (5,))(x), None


class Linen(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens):
        stacked = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers)
        x = nn.Embed(20, 8)(tokens) + self.param("pos_embedding", nn.initializers.zeros, (1, 4, 8))
        x, _ = (stacked if self.layers > 1 else Block)(name="block")(x, None)
        return nn.Dense(20, name="lm_head")(nn.Conv(7, (3, 3), use_bias=False, name="stem")(x[None]))


@pytest.mark.parametrize("layers", [1, 3])
def test_flax_models(layers):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.debug_key_reuse(False):
        params = jax.eval_shape(Linen(layers).init, jax.random.key(0), np.zeros((1, 4), int))["params"]
    expected = {f"attention/{name}": (8, 6) for name in ("query", "key", "value")} | {"attention/out": (6, 8)}
    expected |= {"Dense_0": (12, 8), "Dense_1": (8, 12), "Conv_0": (40, 8)}
    expected = {f"block/{name}/kernel": (layers, *sides) for name, sides in expected.items()}
    assert matrices(params) == expected | {"stem/kernel": (1, 72, 7)}


def test_equinox_models():
    def build(key):
        return {
            "tokens": eqx.nn.Embedding(20, 8, key=key),
            "image": eqx.nn.Conv2d(2, 7, 3, key=key),
            "sound": eqx.nn.Conv1d(2, 7, 5, key=key),
            "layers": eqx.filter_vmap(lambda key: [eqx.nn.Linear(8, 6, key=key), eqx.nn.LayerNorm(6)])(
                jax.random.split(key, 3)
            ),
            "head": eqx.nn.Linear(8, 20, key=key),
        }

    with jax.debug_key_reuse(False), jax.numpy_rank_promotion("allow"):
        model = jax.eval_shape(build, jax.random.key(0))
    assert matrices(model) == {"image/weight": (1, 18, 7), "sound/weight": (1, 10, 7), "layers/0/weight": (3, 8, 6)}


PLAIN = {"wte": np.ones((9, 4)), "blocks": {"w": np.ones((2, 4, 3)), "b": np.ones((2, 3)), "gains": [np.ones((2, 3))]}}


def test_plain_trees_and_masks():
    assert matrices(PLAIN) == {"blocks/w": (2, 4, 3)}
    assert matrices([(np.ones((4, 3)), np.ones(3)), (np.ones((3, 1)), np.ones(1))]) == {"0/0": (1, 4, 3)}
    assert matrices(PLAIN, lambda _: {"wte": True, "blocks": False}) == {"wte": (1, 9, 4)}
    chosen = {"wte": False, "blocks": {"w": MuonDimensionNumbers(0, (1, 2)), "b": False, "gains": False}}
    assert matrices(PLAIN, chosen) == {"blocks/w": (1, 2, 12)}


def test_both_factors_of_a_low_rank_adapter_are_matrices():
    params = {"lora_a": np.ones((8, 2)), "lora_B": np.ones((2, 8)), "q_b": np.ones((3, 8))}
    assert matrices(params) == {"lora_B": (1, 2, 8), "lora_a": (1, 8, 2)}


def test_a_key_that_holds_a_path_is_read_name_by_name():
    layers = "net/multi_head_attention/query", "net/embedder/linear", "net/logits"
    params = {layer: {"w": np.ones((4, 3))} for layer in layers} | {"net/stack/bias": np.ones((2, 3))}
    assert list(matrices(params)) == ["net/embedder/linear/w", "net/multi_head_attention/query/w"]


@pytest.mark.parametrize(("mask", "cause"), [(True, "bias, which has the shape"), ({"other": True}, "structure")])
def test_a_senseless_mask_is_named(mask, cause):
    with pytest.raises(ValueError, match=cause):
        o2b.schedule_free_muon(matrices=mask).init({"bias": np.ones(3)})


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, {"first": False, "second": True, "bias": True}])
def test_the_mask_says_which_leaves_decay(mask):
    params = {
        "first": np.ones((2, 3), np.float32),
        "second": np.ones((3, 2), np.float32),
        "bias": np.ones(2, np.float32),
    }
    tx = o2b.schedule_free_muon(0.1, warmup_steps=0, b1=1e-6, weight_decay=0.5, mask=mask)
    state = o2b.schedule_free_muon().init(params)
    updates = jax.jit(tx.update)(jax.tree.map(np.zeros_like, params), state, params)[0]
    for name, decays in (mask or {"first": True, "second": True, "bias": False}).items():
        np.testing.assert_allclose(updates[name], -0.05 * decays, atol=1e-6)

"""Times one update of each ready-made optimiser on a transformer's parameters, beside its counterpart in Optax."""

import functools

import jax
import numpy as np
import optax
from common import publish, race
from networks_layers import init_block, normal

import o2bjax as o2b

WIDTH, DEPTH, WORDS = 256, 4, 4096


def hidden(params):
    numbers = optax.contrib.MuonDimensionNumbers()
    return jax.tree.map_with_path(lambda path, _: numbers if "kernel" in jax.tree_util.keystr(path) else None, params)


PAIRS = [
    ("`schedule_free_adamw(lean=True)`", o2b.schedule_free_adamw(lean=True), "Schedule-Free AdamW"),
    ("`schedule_free_adamw()`", o2b.schedule_free_adamw(), "Schedule-Free AdamW"),
    ("`schedule_free_prodigy()`", o2b.schedule_free_prodigy(), "Schedule-Free Prodigy"),
    ("`schedule_free_prodigy()`", o2b.schedule_free_prodigy(), "Prodigy"),
    ("`schedule_free_muon()`", o2b.schedule_free_muon(), "Muon"),
]
COUNTERPARTS = {
    "Schedule-Free AdamW": optax.contrib.schedule_free_adamw(),
    "Schedule-Free Prodigy": optax.contrib.schedule_free(optax.contrib.prodigy(betas=(0.0, 0.999)), 1.0),
    "Prodigy": optax.contrib.prodigy(),
    "Muon": optax.contrib.muon(0.02, consistent_rms=0.2, muon_weight_dimension_numbers=hidden),
}


class Updater:
    """A compiled update with donated buffers, as most training loops have it."""

    def __init__(self, tx):
        random = np.random.default_rng(0)
        params = {
            "embedding": normal(random, (WORDS, WIDTH), 1),
            "blocks": [init_block(random, WIDTH) for _ in range(DEPTH)],
        }
        self.grads = jax.tree.map(lambda leaf: normal(random, leaf.shape, 0.01), params)
        self.carry = params, jax.jit(tx.init)(params)

        @functools.partial(jax.jit, donate_argnums=0)
        def update(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        self.update = update.lower(self.carry, self.grads).compile()
        self.state_copies = optax.tree.size(self.carry[1]) / optax.tree.size(params)
        self.temporary_copies = self.update.memory_analysis().temp_size_in_bytes / (4 * optax.tree.size(params))

    def __call__(self):
        self.carry = self.update(self.carry, self.grads)
        return self.carry


if __name__ == "__main__":
    rows = []
    for name, tx, counterpart in PAIRS:
        ours, theirs = Updater(tx), Updater(COUNTERPARTS[counterpart])
        seconds = race({"ours": ours, "theirs": theirs}, 31)
        memory = [f"{each.state_copies:.0f} + {each.temporary_copies:.1f}" for each in (ours, theirs)]
        rows.append(
            [name, counterpart, f"{1000 * seconds['ours']:.1f}", f"{seconds['ours'] / seconds['theirs']:.2f}", *memory]
        )
    publish(
        "updates", ["Optimiser", "Optax's", "ms", "Time ÷ Optax's", "Copies: state + temporary", "Optax's copies"], rows
    )

"""Every learner inside the classic conversion, as one program. Run as a script, it continues saved states."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

from o2bjax.testing._games import _jit

ROWS = 200


@_jit
def advance(methods, states, grads, count):
    """The states after `count` more of the `ROWS` gradients, which repeat, and their iterates and averages."""

    def run(method, state):
        state = jax.lax.fori_loop(0, count, lambda _, s: method.update(s, grads[s.step % ROWS], value=1.0), state)
        return state, method.learner.iterate(state.learner), method.average(state)

    results = {name: run(methods[name], states[name]) for name in methods}
    return tuple({name: result[part] for name, result in results.items()} for part in range(3))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(jax.tree.map(np.asarray, advance(*pickle.loads(path.read_bytes())))))

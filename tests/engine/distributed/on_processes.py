"""One of two processes. Arguments: its number, the coordinator's port on the loopback interface, and a folder."""

import pickle
import sys
from pathlib import Path

import jax

import o2bjax as o2b  # must not start the back end

if __name__ == "__main__":
    number, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", Path(sys.argv[3])
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    from driver.problem import DATA
    from engine.distributed.cases import BATCHED, MANY, SWEEP, solved

    own_rows = o2b.shard_rows([column[:70] if number == 0 else column[70:] for column in DATA])
    found = {"solved": solved(o2b.shard_rows([column[:9000] if number == 0 else column[9000:] for column in MANY]))}
    for name, arguments in {"sweep": SWEEP, "sharded": BATCHED | {"data": own_rows}}.items():
        # Only the second process asks to stop.
        found[f"{name} stopped"] = o2b.drive(**arguments, checkpoint=folder / name, callbacks=lambda _: number == 1)
        found[name] = o2b.drive(**arguments, checkpoint=folder / name)
    (folder / f"{number}.pickle").write_bytes(pickle.dumps(jax.device_get(found)))

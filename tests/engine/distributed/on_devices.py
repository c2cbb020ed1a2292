"""Runs on four CPU devices, and pickles what it found to the path that it is given."""

import pickle
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from driver.problem import DATA, PLAIN, X0, method
from engine.distributed.cases import CERTIFIED, FULL, MANY, NETWORK, SWEEP, solved
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import o2bjax as o2b
from o2bjax.engine.loop import _spread


def with_program(arguments, data):
    """The result of `minimize` under `jit`, and the text of its compiled program."""
    compiled = jax.jit(lambda data: o2b.minimize(**arguments | {"data": data})).lower(data).compile()
    return jax.device_get(compiled(data)), compiled.as_text()


def split(mesh):
    return jax.device_put(DATA[0][:100], NamedSharding(mesh, PartitionSpec("rows"))), DATA[1][:100]


if __name__ == "__main__":
    assert jax.device_count() == 4
    found = {"sweep": o2b.sweep(**SWEEP)}
    with jax.default_device(jax.devices()[3]), mock.patch.object(_spread, "_over_devices", None):
        found["on the last device"] = o2b.sweep(**SWEEP)
    found["places"] = {device.id for device in found["on the last device"].x.devices()}
    found["uneven"], found["uneven program"] = with_program(CERTIFIED, o2b.shard_rows(CERTIFIED["data"]))
    found["full batch"], found["full batch program"] = with_program(FULL, o2b.shard_rows(DATA))
    found["network"] = o2b.minimize(**NETWORK | {"data": o2b.shard_rows(DATA)})
    found["side by side"] = o2b.sweep(**SWEEP, loop="accelerator")
    auto = jax.make_mesh((2, 2), ("other", "rows"), (AxisType.Auto,) * 2)
    found["auto"] = o2b.minimize(**PLAIN | {"data": split(auto), "steps": 50})
    found["hidden"], found["hidden program"] = with_program(PLAIN | {"steps": 50}, split(auto))
    found["solved"], found["solved on a mesh"] = solved(o2b.shard_rows(MANY)), solved(split(auto))
    with jax.set_mesh(explicit := jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))):
        arguments = PLAIN | {"x0": jnp.asarray(X0), "method": method(), "steps": 50, "batch_size": 6}
        found["explicit"], found["explicit program"] = with_program(arguments, split(explicit))
        found["explicit row"] = o2b.minimize(**arguments | {"data": split(explicit), "batch_size": 1})
        found["explicit network"] = with_program(
            arguments | {"loss": NETWORK["loss"], "batch_size": 8}, split(explicit)
        )[0]
    Path(sys.argv[1]).write_bytes(pickle.dumps(jax.device_get(found)))

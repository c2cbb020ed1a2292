import math
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from driver.problem import PLAIN, ROWS, X, Y, assert_same_bits
from engine.distributed.cases import CERTIFIED, MANY, NETWORK, SWEEP, solved

import o2bjax as o2b
from o2bjax.engine.data._indices import independent_rows

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow  # Each fixture starts new processes, which compile everything again.


def launch(script, *processes):
    """Each of `processes` is a number of devices, followed by the script's arguments."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    children = [
        subprocess.Popen([sys.executable, HERE / script, *rest], env=environment | {"JAX_NUM_CPU_DEVICES": devices})
        for devices, *rest in processes
    ]
    try:
        assert [child.wait(timeout=240) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()


@pytest.fixture(scope="module")
def on_devices(tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "found.pickle"
    launch("on_devices.py", ["4", path])
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module")
def on_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    # The first process has one device and the second has two.
    launch("on_processes.py", *([str(number + 1), str(number), str(port), folder] for number in range(2)))
    return [pickle.loads((folder / f"{number}.pickle").read_bytes()) for number in range(2)]


def averaged_descent(batches):
    """The problem's method in float64, on the given rows."""
    w, played = np.zeros(5), []
    for rows in batches:
        played.append(w)
        w = w + 0.05 * (Y[rows] / (1 + np.exp(Y[rows] * (X[rows] @ w)))) @ X[rows] / len(rows)
        w = w / max(1, np.linalg.norm(w) / 2)
    return np.mean(played, axis=0)


def drawn(batch_size, rows):
    """The rows of the first 50 steps on one device."""
    return np.asarray(jax.jit(independent_rows, static_argnums=(2, 3))(PLAIN["key"], np.arange(50), batch_size, rows))


def assert_is_the_sweep_of_one_device(found):
    """Several devices get another compiled program, which may round differently."""
    chex.assert_trees_all_close(found, o2b.sweep(**SWEEP), rtol=1e-4, atol=1e-4)


def test_a_sweep_on_four_devices_has_the_results_of_one(on_devices):
    assert_is_the_sweep_of_one_device(on_devices["sweep"])


def test_a_sweep_goes_to_the_default_device(on_devices):
    assert on_devices["places"] == {3}
    assert_same_bits(on_devices["on the last device"], o2b.sweep(**SWEEP))


def test_an_accelerators_sweep_and_a_batch_loss_on_four_devices_have_the_results_of_one(on_devices):
    assert_is_the_sweep_of_one_device(on_devices["side by side"])
    chex.assert_trees_all_close(on_devices["network"], o2b.minimize(**NETWORK), atol=1e-5)
    changes = {"data": (X[:100], Y[:100]), "batch_size": 8}
    chex.assert_trees_all_close(on_devices["explicit network"], o2b.minimize(**NETWORK | changes), atol=1e-5)


def test_rows_that_do_not_divide_evenly_give_the_results_of_one_device(on_devices):
    chex.assert_trees_all_close(on_devices["uneven"], o2b.minimize(**CERTIFIED), rtol=1e-4, atol=1e-4)


def test_a_full_batch_ignores_the_padding(on_devices):
    np.testing.assert_allclose(on_devices["full batch"].x, averaged_descent([np.arange(ROWS)] * 50), atol=1e-6)


@pytest.mark.parametrize(("axes", "batch_size"), [("auto", 1), ("hidden", 1), ("explicit", 6), ("explicit row", 1)])
def test_arrays_that_the_user_sharded(on_devices, axes, batch_size):
    np.testing.assert_allclose(on_devices[axes].x, averaged_descent(drawn(batch_size, 100)), atol=1e-6)


@pytest.mark.parametrize(("name", "shard"), [("uneven", 1036), ("full batch", 26), ("hidden", 50), ("explicit", 25)])
def test_no_device_ever_holds_all_the_rows(on_devices, name, shard):
    program = on_devices[f"{name} program"]
    assert "all-reduce" in program
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", program)}
    assert max(math.prod(shape[:-1]) for shape in shapes if shape[-1] == 5) == shard


def test_two_processes_share_a_sweep(on_processes):
    for found in on_processes:
        assert_is_the_sweep_of_one_device(found["sweep"])


def test_two_processes_with_their_own_rows_make_one_run(on_processes):
    assert_same_bits(on_processes[0]["sharded"], on_processes[1]["sharded"])
    np.testing.assert_allclose(on_processes[0]["sharded"].x, averaged_descent(drawn(7, ROWS)), atol=1e-6)


def test_one_process_stops_both(on_processes):
    assert {int(found[name].step.max()) for found in on_processes for name in ("sweep stopped", "sharded stopped")} == {
        1
    }


def test_solve_takes_rows_that_are_split_among_devices_or_processes(on_devices, on_processes):
    first, second = (found["solved"] for found in on_processes)
    assert np.array_equal(first.x, second.x) and first.gap == second.gap
    for ours, data in (first, MANY), (on_devices["solved"], MANY), (on_devices["solved on a mesh"], (X[:100], Y[:100])):
        theirs = solved(data)
        assert ours.converged and -theirs.gap <= ours.value - theirs.value <= ours.gap

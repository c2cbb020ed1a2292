import jax
import numpy as np
import pytest
from driver.problem import DATA, loss, method

import o2bjax as o2b

WIDE = np.tile(DATA[0], 10), DATA[1]  # wide enough for the CPU to want its hint


@jax.jit
def one_run(x0, data):
    return o2b.minimize(loss, x0, data, method(), steps=5000, key=jax.random.key(0)).x


@jax.jit
def many_runs(x0, data):
    return o2b.sweep(loss, x0, data, [method(0.1), method(0.2)], steps=5000, seeds=3).x


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("function", [one_run, many_runs], ids=["minimize", "sweep"])
def test_the_cpu_hint_reaches_only_the_cpu(function, platform):
    program = jax.export.export(function, platforms=[platform])(np.zeros(50, np.float32), WIDE).mlir_module()
    assert "stablehlo.while" in program
    assert ("xla_cpu_small_call" in program) == (platform == "cpu" and jax.__version_info__ < (0, 12))

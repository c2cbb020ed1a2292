"""What NVRTC makes of the kernels, what XLA is handed, and what is refused. None of it needs a GPU."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from engine.loop.kernel.problems import logistic, table
from jax.interpreters import mlir

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.domains import Ball, CappedSimplex
from o2bjax.engine.loop.kernel import _launch
from o2bjax.tracing import equations

needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs NVRTC only on Linux")
SGD = o2b.classic(L.OGD(0.1))


def traced(method=SGD, width=13, dtype=np.float32, loss=logistic, x0=None, **options):
    x0, options = (
        np.zeros(width, dtype) if x0 is None else x0,
        {"steps": 5000, "seeds": 100, "loop": "kernel"} | options,
    )
    return jax.jit(lambda data: o2b.sweep(loss, x0, data, method, **options).x).trace(table(width, dtype))


def source_of(program):
    (launch,) = (each for each in equations(program.jaxpr) if each.primitive is _launch.kernel_p)
    return _launch.cuda_source([variable.aval for variable in launch.invars], **launch.params)[0]


@needs_nvrtc
def test_xla_gets_one_kernel_whose_runs_fill_the_grid():
    squares = lambda w, example: (example[0] @ w - example[1]) ** 2
    with mlir.make_ir_context():
        text = traced(loss=squares).lower(lowering_platforms=("cuda",)).as_text()
        (call,) = re.findall(r"@__gpu\$xla.gpu.ptx\((.*?)\).*?backend_config = (\".*?\").* -> (.*)", text)
        config = mlir.ir.Attribute.parse(mlir.ir.Attribute.parse(call[1]).value)
        ptx, threads = config["kernel_data"].value, config["grid_x"].value * config["block_x"].value
        assert f".entry {config['name'].value}(" in ptx
    assert 100 * 4 <= threads < 100 * 4 + 64  # Four lanes share each run of 13 parameters.
    assert len(re.findall(r"\.param \.u64", ptx)) == call[0].count("%") + call[2].count("tensor<")
    # The assembler may contract only those operations that name no rounding.
    assert "add.rn.f32" in ptx and not re.search(r"fma\.|(add|sub|mul)\.f32|\.approx|\.ftz", ptx)

    misses = _launch.portable_ptx.cache_info().misses
    traced(o2b.classic(L.OGD(0.2)), loss=squares, steps=9000).lower(lowering_platforms=("cuda",))
    assert _launch.portable_ptx.cache_info().misses == misses


ADAM = o2b.schedule_free(o2b.from_optax(optax.adam, learning_rate=0.01))
ON_A_BALL = o2b.schedule_free(L.AdaGradNorm(domain=Ball(3.0)))
USUAL = {
    "narrow": {"width": 13},
    "wide": {"width": 784},
    "a batch": {"width": 123, "batch_size": 8},
    "a long batch": {"width": 784, "batch_size": 128},
    "Adam": {"method": ADAM, "width": 1000},
    "Adam in float64": {"method": ADAM, "width": 1000, "dtype": np.float64},
    "betting": {"method": o2b.anytime(L.KT(gradient_bound=40.0)), "width": 784},
    "regret": {"method": ON_A_BALL, "width": 123, "regret": True},
    "wide regret": {"method": ON_A_BALL, "width": 1000, "regret": True},
    "a penalty": {"width": 500, "penalty": o2b.penalties.L1(0.1)},
}


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("name", USUAL)
def test_the_usual_cases_spill_no_registers(name):
    with jax.enable_x64(USUAL[name].get("dtype") is np.float64):
        source = source_of(traced(**USUAL[name]))
    for card in "sm_80", "sm_90":
        _, log = _launch.compile_cuda(source, f"--gpu-architecture={card}", "--ptxas-options=-v", "--no-cache")
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def network(layers, example):
    return logistic(layers[1], (jnp.tanh(example[0] @ layers[0]), example[1]))


def printing(w, example):
    jax.debug.print("{}", w)
    return logistic(w, example)


REFUSED = {
    "sort": {"method": o2b.classic(L.OGD(0.1, CappedSimplex(0.5)))},
    "svd": {"method": o2b.classic(L.FullMatrixAdaGrad())},
    "dot_general": {"loss": network, "width": 784, "x0": (np.zeros((784, 512)), np.zeros(512))},
    "bfloat16": {"loss": lambda w, example: logistic(w.astype(jnp.bfloat16).astype(w.dtype), example)},
    "apply": {"loss": lambda w, example: w @ example[0].at[jnp.array([0, 2])].apply(jnp.exp)},
    "scan": {"loss": lambda w, example: jax.lax.fori_loop(0, 999, lambda _, v: jnp.tanh(v), w).sum()},
    "separate arrays": {"loss": lambda w, example: sum(w) * example[1], "x0": [0.0] * 250},
    "debug_": {"loss": printing},
}


@pytest.mark.parametrize("name", ["sort", *(pytest.param(name, marks=pytest.mark.slow) for name in list(REFUSED)[1:])])
def test_a_step_that_it_cannot_express_is_refused_by_name_and_gets_the_strides_by_default(name):
    with pytest.raises(ValueError, match=f'cannot express .*{name}.*loop="auto"'):
        traced(**REFUSED[name])
    assert "o2bjax_kernel" not in str(traced(**REFUSED[name], loop="auto").jaxpr)


def test_it_says_what_is_missing(monkeypatch):
    program = traced(width=2)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU, and this run is on a TPU"):
        program.lower(lowering_platforms=("tpu",))
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[cuda]"')):
        program.lower(lowering_platforms=("cuda",))

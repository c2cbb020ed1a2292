"""Lets a CPU run `loop="kernel"`: g++ compiles the source that NVRTC would get, and its threads are emulated."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.interpreters import mlir

from o2bjax.engine.loop.kernel import _launch

HEADER = Path(__file__).with_suffix(".hpp")
SOURCES = []
"""The source of every kernel that has been lowered for the emulator."""


@functools.cache
def compiled(source, types):
    arguments = ", ".join(f"({name}*)arrays[{place}]" for place, name in enumerate(types))
    launcher = f"""
    static void** arrays;
    extern "C" int launch(void** given, int blocks, int threads) {{
      arrays = given;
      return emulate([] {{ o2bjax_steps({arguments}); }}, blocks, threads);
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-include", HEADER, "-x", "c++"
        subprocess.run(
            ["g++", *flags, "-", "-o", f"{folder}/kernel.so"], input=(source + launcher).encode(), check=True
        )
        return ctypes.PyDLL(f"{folder}/kernel.so").launch  # Keeping the interpreter's lock guards the static variables.


def as_bytes(array):
    """A callback's thread does not see `jax.enable_x64`, and would narrow any wider type."""
    return array.astype(np.uint8) if array.dtype == bool else jax.lax.bitcast_convert_type(array, np.uint8)


def on_host(*inputs, **params):
    source, blocks, threads = _launch.cuda_source(inputs, **params)
    SOURCES.append(source)
    results = [inputs[place] for place in params["updated"]]
    launch = compiled(source, tuple(str(array.dtype) for array in (*inputs, *results)))
    shapes = [jax.eval_shape(as_bytes, result) for result in results]

    def call(*arrays):
        arrays = [*map(np.array, arrays), *(np.full(each.shape, 0xAB, np.uint8) for each in shapes)]
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        assert not launch(pointers, blocks, threads), "the threads of a run fell out of step"
        return arrays[-len(shapes) :]

    outputs = jax.pure_callback(call, shapes, *map(as_bytes, inputs))
    pairs = zip(outputs, results, strict=True)
    return [raw != 0 if like.dtype == bool else jax.lax.bitcast_convert_type(raw, like.dtype) for raw, like in pairs]


@contextlib.contextmanager
def emulated():
    mlir.register_lowering(_launch.kernel_p, mlir.lower_fun(on_host), platform="cpu")
    yield
    mlir.register_lowering(_launch.kernel_p, _launch._refuse_platform, platform="cpu")

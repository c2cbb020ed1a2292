"""Compiles a generated kernel with NVRTC and launches it from a JAX program, with the runs of `vmap` on its grid."""

import functools
import importlib.resources
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching, mlir

from o2bjax._settings import PyTree
from o2bjax.engine.loop.kernel._generate import Kernel, generate
from o2bjax.engine.loop.kernel._tensors import WARP
from o2bjax.engine.loop.kernel._writer import NotExpressible, block, is_key
from o2bjax.tracing import can_walk_jaxprs

_ENTRY = "o2bjax_steps"
_SMALLEST_BLOCK = 64  # Small thread blocks spread a few runs over many multiprocessors.
_KEPT_KERNELS = 64  # A process reuses this many compiled kernels, which bounds their memory.
# Fused multiply-add is off, since it would break compensated sums and let one expression round in two ways.
NVRTC_OPTIONS = "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"
_OLDEST_CARD = "compute_75"  # The driver compiles this PTX for whichever newer card it has.
_MOST_PARAMETERS = 1024  # XLA passes a kernel no more arrays than this.
_OLDEST_PTX = "8.1"  # NVRTC stamps its own version, which an older driver would refuse whatever the instructions.


def in_gpu_kernel(jaxpr: Any, carry: PyTree, low: Array, high: Array, captured: list[Array]) -> PyTree:
    """`fori_loop` of the step `jaxpr(i, *carry)`, whose captured arrays are `captured`, as one kernel."""
    if not can_walk_jaxprs():
        raise NotExpressible(f"any step under jax {jax.__version__}, which this o2bjax was not written for")
    leaves, structure = jax.tree.flatten(carry)
    pairs = zip(jaxpr.invars[1:], jaxpr.outvars, strict=True)
    changing = [place for place, (old, new) in enumerate(pairs) if old is not new and new.aval.size]
    kernel, constants = generate(jaxpr, changing)
    arrays = map(jnp.asarray, (low, high, *leaves, *captured, *constants))
    inputs = [jax.random.key_data(each) if is_key(each) else each for each in arrays]
    if (count := len(inputs) + len(changing)) > _MOST_PARAMETERS:
        raise NotExpressible(
            f"a step on {count:,} separate arrays. Join the small leaves of the point into larger ones"
        )
    outputs = kernel_p.bind(*inputs, kernel=kernel, updated=tuple(2 + place for place in changing), axes=0)
    for place, output in zip(changing, outputs, strict=True):
        leaves[place] = jax.random.wrap_key_data(output, impl="threefry2x32") if is_key(leaves[place]) else output
    return jax.tree.unflatten(structure, leaves)


kernel_p = jax.extend.core.Primitive("o2bjax_kernel")
"""A launch. Every operand has `axes` leading axes for the runs, of length 1 where they share it. The results are the
new values of the operands whose places are in `updated`."""
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *inputs, updated, **_: [inputs[place] for place in updated])
kernel_p.def_impl(lambda *inputs, **params: jax.jit(functools.partial(kernel_p.bind, **params))(*inputs))


def _batched(inputs: Sequence[Array], mapped: Sequence[int | None], *, axes: int, **params: Any) -> tuple[Any, Any]:
    inputs = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(inputs, mapped, strict=True)]
    runs = max(map(len, inputs))
    for place in params["updated"]:
        inputs[place] = jnp.broadcast_to(inputs[place], (runs, *inputs[place].shape[1:]))
    outputs = kernel_p.bind(*inputs, axes=axes + 1, **params)
    return outputs, [0] * len(outputs)


batching.primitive_batchers[kernel_p] = _batched


def cuda_source(inputs: Sequence[Any], kernel: Kernel, updated: Sequence[int], axes: int) -> tuple[str, int, int]:
    """The whole source for these inputs, the number of thread blocks, and the threads in each."""
    lanes, grid = kernel.lanes, inputs[updated[0]].shape[:axes]
    threads, runs = max(lanes, _SMALLEST_BLOCK), math.prod(grid)
    # The runs of a warp shuffle together, unless one may leave a loop before another.
    in_step = lanes >= WARP or not (kernel.has_while or inputs[0].size > 1 or inputs[1].size > 1)
    mask = "0xffffffffu" if in_step else f"({(1 << lanes) - 1}u << (threadIdx.x % {WARP} / LANES * LANES))"
    arrays = {f"in{place}": x for place, x in enumerate(inputs)}
    arrays |= {f"out{number}": inputs[place] for number, place in enumerate(updated)}
    parameters, pointers = [], []
    for name, x in arrays.items():
        pointer = f"{'const ' * name.startswith('in')}{x.dtype}* __restrict__"
        offsets = (
            f" + run / {math.prod(grid[axis + 1 :])} % {length} * {math.prod(x.shape[axis + 1 :])}"
            for axis, length in enumerate(x.shape[:axes])
            if length > 1
        )
        parameters.append(f"{pointer} all_{name}")
        pointers.append(f"{pointer} {name} = all_{name}{''.join(offsets)};")
    # Spare threads repeat the last run, and lanes with the same entry all write it, so nothing needs a guard.
    run = f"const int64 run = min((blockIdx.x * {threads}ll + threadIdx.x) / LANES, {runs - 1}ll);"
    header = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {_ENTRY}({", ".join(parameters)})'
    prelude = importlib.resources.files(__package__).joinpath("prelude.cuh").read_text()
    body = block(header, [run, *pointers, *kernel.statements.splitlines()])
    source = "\n".join([f"#define LANES {lanes}", f"#define MASK {mask}", prelude, *body])
    return source, -(-runs * lanes // threads), threads


def compile_cuda(source: str, *options: str) -> tuple[str, str]:
    """The PTX of `source`, and the compiler's log."""
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"steps.cu", 0, [], [])
    except (ImportError, RuntimeError) as error:  # The bindings look for the library at their first call.
        raise ImportError('loop="kernel" needs NVRTC. Install it with: pip install ".[cuda]"') from error
    try:
        flags = [option.encode() for option in (*NVRTC_OPTIONS, *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f'NVRTC refused the kernel, which is a fault of o2bjax. Use loop="auto".\n{log.decode()}'
            )
        ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.decode().rstrip("\0"), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.lru_cache(_KEPT_KERNELS)
def portable_ptx(source: str) -> str:
    ptx, _ = compile_cuda(source, f"--gpu-architecture={_OLDEST_CARD}")
    return re.sub(r"^\.version .*", f".version {_OLDEST_PTX}", ptx, count=1, flags=re.MULTILINE)


def _launch(*inputs: Array, kernel: Kernel, updated: Sequence[int], axes: int) -> Sequence[Array]:
    """XLA launches the PTX in a custom call of this name, with the inputs and then the outputs as its parameters."""
    source, blocks, threads = cuda_source(inputs, kernel, updated, axes)
    escaped = re.sub(r'["\\\n\t]', lambda match: f"\\{ord(match[0]):02X}", portable_ptx(source))
    config = (
        f'{{name = "{_ENTRY}", kernel_type = "ptx", kernel_data = "{escaped}", grid_x = {blocks}, grid_y = 1, '
        f"grid_z = 1, block_x = {threads}, block_y = 1, block_z = 1, shared_mem_bytes = 0}}"
    )
    shapes = [jax.ShapeDtypeStruct(inputs[place].shape, inputs[place].dtype) for place in updated]
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", shapes, custom_call_api_version=2, legacy_backend_config=config)(
        *inputs
    )


def _refuse_platform(context: Any, *_: Any, **__: Any) -> Any:
    platforms = " or ".join(context.module_context.platforms)
    raise ValueError(f'loop="kernel" needs an NVIDIA GPU, and this run is on a {platforms.upper()}. Use loop="auto".')


mlir.register_lowering(kernel_p, mlir.lower_fun(_launch, multiple_results=True), platform="cuda")
mlir.register_lowering(kernel_p, _refuse_platform)

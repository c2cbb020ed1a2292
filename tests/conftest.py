import gc
import os

import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# JAX's own checks turn a silent broadcast, a mixed dtype or a reused key into an error.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_debug_key_reuse", True)

# Quick and exhaustive tests mostly compile programs that run for milliseconds, so LLVM is told not to optimise.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]


def pytest_configure(config):
    """Keeps compiled programs between tests and between runs. Most slow tests compile as a user's programs do."""
    if config.option.markexpr in ("not slow", "slow and exhaustive"):
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
    gc.set_threshold(100_000, 50, 50)  # Tracing makes many small objects, and the default collects far too often.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True)
def unoptimised_solver(request, monkeypatch):
    """The solver names its own level of optimisation, which would override that of the exhaustive tests."""
    if request.config.option.markexpr == "slow and exhaustive":
        monkeypatch.setattr("o2bjax.solver._run._QUICK_COMPILATION", {})


@pytest.fixture
def compilations():
    """A list that gains the name of every program compiled during the test."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)

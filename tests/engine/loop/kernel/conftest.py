import jax
import pytest
from engine.loop.kernel import emulator


@pytest.fixture
def gpu():
    """Lets `loop="kernel"` run: on the GPU if there is one, and otherwise in the emulator."""
    if jax.default_backend() == "gpu":
        yield
    else:
        with emulator.emulated():
            yield

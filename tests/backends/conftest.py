import jax
import pytest

from jaxquant.backends import Dispatcher, Target


@pytest.fixture(params=["xla", "interpret:gpu", "interpret:tpu"])
def choice(request):
    if request.param == "interpret:gpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU kernels need jax 0.11.2")
    return request.param


@pytest.fixture
def call(choice, capfd):
    """Makes one backend call as a lowering rule would, and insists that a kernel made it."""

    def make(name, c, *args, kernel=True, tiles=None):
        backend = Dispatcher(choice, Target("cpu"), tiles)
        with jax.enable_x64(True):
            result = jax.device_get(jax.jit(lambda: getattr(backend, name)(c, *args))())
        assert (name in backend.used) == (kernel and choice != "xla")
        # Some versions of the interpreters report a race only by printing it.
        assert "RACE DETECTED" not in "".join(capfd.readouterr())
        return result

    return make

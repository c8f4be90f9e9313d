import jax
import pytest

from jaxquant.backends import Target, select
from jaxquant.backends.xla.products import XlaProducts
from tests.backends.programs import CHOICES


@pytest.fixture(params=CHOICES)
def choice(request):
    return request.param


@pytest.fixture(autouse=True)
def needs_gpu_kernels(request):
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if given.get("choice") == "interpret:gpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU kernels need jax 0.11.2")


@pytest.fixture
def call(choice, capfd):
    """Makes one backend call as a lowering rule would, and insists that a kernel made it."""

    def make(name, *args, tiles=()):
        products = XlaProducts(Target("cpu"))
        for backend in select.candidates(choice, Target("cpu")):
            products = backend.tiled(tiles).kernels(Target("cpu"))
        with jax.enable_x64(True):
            method = name if callable(name) else getattr(type(products), name)
            traced = jax.jit(lambda: method(products, *args)).trace()
            result = jax.device_get(traced.lower().compile()())
        assert ("callback" in str(traced.jaxpr)) == (choice != "xla")
        # Some versions of the interpreters report a race only by printing it.
        assert "RACE DETECTED" not in "".join(capfd.readouterr())
        return result

    return make

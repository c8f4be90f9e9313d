"""Settings that the tests and the docstring examples share."""

import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

from tests.partners import partners_of

# What `tune` found on this machine must not decide what the tests run.
_CACHE = tempfile.TemporaryDirectory()
os.environ["JAXQUANT_CACHE"] = os.path.join(_CACHE.name, "cache")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes many objects, and JAX's caches keep them, so frequent collections are mostly wasted.
gc.set_threshold(50_000, 20, 20)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if isinstance(item, pytest.DoctestItem):
        partners_of("".join(example.source for example in item.dtest.examples))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test data beside the repository."""
    folder = Path(__file__).resolve().parent.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the outside test data in ../shared")
    return folder

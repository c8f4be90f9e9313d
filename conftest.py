"""Settings that the tests and the docstring examples share."""

import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

from tests import device
from tests.partners import partners_of

# What `tune` found on this machine must not decide what the tests run.
_CACHE = tempfile.TemporaryDirectory()
os.environ["JAXQUANT_CACHE"] = os.path.join(_CACHE.name, "cache")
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


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="store_true",
        help="run the numerical tests and the differential test on the default GPU or TPU",
    )


def pytest_configure(config):
    device.configure(config.getoption("--device"))


def pytest_report_header(config):
    if config.getoption("--device"):
        return f"device: {jax.devices()[0].device_kind}, jax {jax.__version__}"


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--device") and collection_path.is_file():
        return None if device.FILES.search(collection_path.as_posix()) else True


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        kept = [x for x in items if device.FILES.search(x.path.as_posix()) and device.suits(x)]
        config.hook.pytest_deselected(items=[x for x in items if x not in kept])
        items[:] = kept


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

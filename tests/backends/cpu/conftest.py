import contextlib

import jax
import pytest

from jaxquant.backends.base import Declined
from jaxquant.backends.cpu import compiler
from tests.backends.cpu import hosts


@pytest.fixture(autouse=True)
def needs_kernels():
    if isinstance(found := compiler.host_isas(), Declined):
        pytest.skip(found.reason)


@pytest.fixture
def run_on():
    """`hosts.running_on`, for the rest of a test."""

    def choose(name, host=None):
        if name not in hosts.instruction_sets():
            pytest.skip(f"this machine has no {name}, nor {', '.join(hosts.TOOLS)} to emulate Arm")
        stack.enter_context(hosts.running_on(name, host))

    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        yield choose
    jax.clear_caches()

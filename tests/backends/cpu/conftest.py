import dataclasses

import jax
import pytest

from jaxquant.backends.base import Declined
from jaxquant.backends.cpu import compiler, launch
from jaxquant.backends.cpu.isa import ISAS
from tests.backends.cpu import hosts


@pytest.fixture(autouse=True)
def needs_kernels():
    if isinstance(found := compiler.host_isas(), Declined):
        pytest.skip(found.reason)


@pytest.fixture
def run_on(monkeypatch):
    """Makes kernels for an instruction set, and runs them wherever they can be."""

    def choose(name, host=None):
        own = {isa.name: isa for isa in compiler.host_isas()}
        if "avx512vnni" in own and "avxvnni" not in own:
            # The same instructions in AVX-512's encoding.
            features = own["avx512vnni"].features
            own["avxvnni"] = dataclasses.replace(ISAS["avxvnni"], features=features)
        if name not in own:
            if ISAS[name].architecture != "aarch64":
                pytest.skip(f"this machine has no {name}")
            if not hosts.has_emulator():
                pytest.skip(f"needs {', '.join(hosts.TOOLS)}")
            host = hosts.emulated
        monkeypatch.setattr(compiler, "chosen_isa", lambda: own.get(name, ISAS[name]))
        if host:
            monkeypatch.setattr(launch, "custom_call", hosts.through(host))

    jax.clear_caches()
    yield choose
    jax.clear_caches()

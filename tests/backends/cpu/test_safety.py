"""No kernel touches memory outside its buffers. One that does ends this process."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxquant.backends.cpu import compiler
from tests.backends import attention
from tests.backends.cpu import cases, hosts


def products(count, seed):
    rng = np.random.default_rng(seed)
    specs = rng.permutation(cases.EXACT + cases.BLOCKED + cases.FLOATS)
    for spec in map(str, np.resize(specs, count)):
        sizes = [int(rng.choice([1, 16, 64, *rng.integers(1, most, 5)])) for most in (30, 300, 80)]
        result, x, w = cases.check(spec, *sizes)
        np.testing.assert_array_equal(result, cases.on("cpu", spec)(w, x), f"{spec} {sizes}")


def test_random_shapes_between_guard_pages(run_on):
    run_on(compiler.host_isas()[0].name, hosts.guarded)
    products(4, seed=0)
    attention.check(
        attention.Attention(sizes=(1, 1, 75, 2, 2, 40, 24), cache="int3", extras=("bias",))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avx512vnni", "avx2", "dotprod"])
def test_every_kernel_between_guard_pages(run_on, name):
    if name not in [isa.name for isa in compiler.host_isas()]:
        pytest.skip(f"this machine has no {name}")
    run_on(name, hosts.guarded)
    products(20 if name == compiler.host_isas()[0].name else 6, seed=len(name))
    for convolution in cases.CONVOLUTIONS:
        cases.check_convolution(convolution)
    for convolution in "plain", "dilated":
        cases.check_static_convolution(convolution)
    for spec in "w=s4/32:scale(f16),a=int8", "w=uint4/64":  # Short rows, and a part of a group.
        cases.check(spec, 1, 160, 19)
    cases.check("w=q8_0,a=int8/32", 5, 128, 19)  # Its scales are read in whole spans.
    for m in (2, 14):
        cases.check_siblings("w=s4/32:scale(f16),a=int8", m)
    cases.check("int8", 15, 70, 19)  # Its last tile has rows that were never arranged.
    cases.check_ozaki("ozaki", np.float64, 17, 131, 19)
    for seed in range(len(name), len(name) + 4):
        attention.check(attention.draw(seed))


@pytest.mark.slow
def test_the_guard_pages_catch_a_short_buffer():
    script = """
import numpy as np
from jaxquant.backends.cpu import launch
from tests.backends.cpu import cases, hosts
launch.custom_call = hosts.through(lambda k, i, o, n: hosts.guarded(k, [i[0][:-1], *i[1:]], o, n))
cases.check("int8", 3, 40, 5)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGSEGV

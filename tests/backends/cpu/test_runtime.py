"""The kernels among JAX's other features, and where they cannot run."""

import concurrent.futures
import ctypes
import os
import queue
import shutil
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.backends.cpu import compiler, ffi, launch, lookahead
from jaxquant.backends.cpu.ir import I32, routine
from tests.backends.cpu.cases import dense, on
from tests.formats.common import normal, same_bits

X, W = normal(40, 256), normal(256, 512, seed=1)


@pytest.fixture(scope="module")
def expected():
    return on("xla", "int8")(W, X)


def test_auto_takes_the_kernels_and_the_listing_says_so():
    [site] = jq.contractions(dense, "int8", W, X)
    assert site.backend == "cpu"
    assert "jaxquant_kernel" in on("auto", "int8").lower(W, X).as_text()


def test_auto_leaves_a_tiny_product_to_xla():
    [site] = jq.contractions(dense, "int8", W[:8, :8], X[:8, :8])
    assert (site.backend, site.note) == ("xla", None)


def test_what_no_kernel_takes_is_listed_or_refused():
    [site] = jq.contractions(dense, "w=vq", W, X)
    assert site.backend == "xla" and "no scalar format" in site.note
    with pytest.raises(ValueError, match="no scalar format of up to 8 bits"):
        on("cpu", "w=vq")(W, X)


def test_a_sum_that_could_wrap_is_left_to_xla():
    x = jnp.ones((1, 2**17 + 8))
    assert jq.contractions(jnp.inner, "int8", x, x)[0].backend == "xla"


def test_an_exported_function_calls_no_kernel(expected):
    exported = jax.export.export(jax.jit(on("auto", "int8")))(W, X)
    assert "jaxquant_kernel" not in exported.mlir_module()
    assert same_bits(exported.call(W, X), expected)


def test_sharded_and_mapped(expected):
    mesh, fn = Mesh(jax.devices()[:4], ("rows",)), on("auto", "int8")
    assert same_bits(fn(W, jax.device_put(X, NamedSharding(mesh, P("rows")))), expected)
    each = jax.shard_map(dense, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    assert same_bits(on("cpu", "int8", each)(W, X), expected)
    assert same_bits(jax.vmap(on("cpu", "int8"), (None, 0))(W, X), expected)


def test_more_threads_than_boards_call_at_once(expected):
    fn = on("cpu", "int8")

    def run(index):
        w, x = jax.device_put((W, X), jax.devices()[index % len(jax.devices())])
        return all(same_bits(fn(w, x), expected) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        assert all(pool.map(run, range(20)))


def constant(number):
    """A function with a kernel of its own, which writes this number."""

    @routine
    def write(f):
        f.buffer("out").store(f.constant(number, I32))

    phase, out = launch.Phase(write(compiler.chosen_isa()), 1), jax.ShapeDtypeStruct((), I32)
    return jax.jit(lambda: launch.launch([phase], {"out": out}, 0)["out"])


def test_a_program_compiles_before_its_kernel_and_then_waits_for_it(monkeypatch):
    assert constant(1)() == 1
    allowed, compile = threading.Event(), compiler.machine_code
    monkeypatch.setattr(compiler, "machine_code", lambda *r: allowed.wait(60) and compile(*r))
    program = constant(2).lower().compile()
    threading.Timer(0.05, allowed.set).start()
    assert program() == 2 and constant(1)() == 1


def test_a_kernel_compiles_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert constant(4)() == 4


def test_a_kernel_that_does_not_compile_is_an_error(monkeypatch):
    assert constant(1)() == 1
    printed = queue.Queue()
    monkeypatch.setattr(threading, "excepthook", printed.put)
    monkeypatch.setattr(compiler, "machine_code", lambda *_: 1 / 0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="kernel failed to compile"):
        constant(3)().block_until_ready()
    assert printed.get(timeout=60).exc_type is ZeroDivisionError


def test_fetching_ahead_follows_the_last_order_and_reads_nothing():
    def call(writer, *numbers):
        address = compiler.address(writer(compiler.chosen_isa()))
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numbers))(address)(*numbers)

    @routine
    def locate(f):
        f.buffer("found").store(f.declare(*lookahead._STATE))

    first, second, state = 2**12, 2**13, ctypes.c_int64()  # Nothing is mapped there.
    for address in first, second, first:
        call(lookahead._note, address, 2**30)
    call(lookahead.fetch)
    call(locate, ctypes.addressof(state))
    assert ctypes.c_int64.from_address(state.value + lookahead._CURSOR).value == second


def test_the_setting_names_an_instruction_set_of_this_machine(monkeypatch):
    monkeypatch.setenv(compiler.SETTING, compiler.host_isas()[-1].name)
    assert compiler.chosen_isa() == compiler.host_isas()[-1]
    monkeypatch.setenv(compiler.SETTING, "mmx")
    with pytest.raises(ValueError, match="JAXQUANT_CPU_ISA is 'mmx'"):
        compiler.chosen_isa()


def test_an_unknown_version_of_the_ffi_is_declined(monkeypatch, tmp_path):
    (tmp_path / "h").write_text("#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 0\n")
    monkeypatch.setattr(ffi, "header", lambda: tmp_path / "h")
    assert "version 1.0 of XLA's FFI" in ffi.minor_version.__wrapped__().reason


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_structs_are_those_of_the_header():
    lines = [f'#include "{ffi.header()}"', "#include <cstddef>"]
    structs = [x for x in vars(ffi).values() if isinstance(x, type(ctypes.Structure))]
    for struct in (*structs, *ffi.CALLS.values()):
        for name, kind in struct._fields_:
            if not name.startswith("_"):
                offset = getattr(struct, name).offset
                lines.append(f"static_assert(offsetof({struct.__name__}, {name}) == {offset});")
                if kind is not ffi.Attrs:
                    size = ctypes.sizeof(kind)
                    lines.append(f"static_assert(sizeof({struct.__name__}::{name}) == {size});")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


_SCRIPT = """
import os, sys
{first}
import jax, jax.numpy as jnp, jaxquant as jq
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
x = jnp.ones((64, 512))
hits.clear()
result = jq.with_precision("int8")(jnp.inner)(x, x)
print(any(hits), float(result.max()), jq.contractions(jnp.inner, "int8", x, x))
"""


def run_script(first, **settings):
    command = [sys.executable, "-c", _SCRIPT.format(first=first)]
    return subprocess.check_output(command, text=True, env=os.environ | settings, timeout=200)


@pytest.mark.slow
def test_without_llvmlite_everything_runs_on_xla():
    output = run_script("sys.modules['llvmlite'] = None")
    assert " 512.0 " in output and "need the package llvmlite" in output


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_and_the_persistent_cache(tmp_path):
    first = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    cold, warm = (run_script(first, **settings) for _ in range(2))
    assert cold.startswith("False 512.0") and warm.startswith("True 512.0") and " cpu " in warm


@pytest.mark.parametrize(
    ("listed", "names"), [("fp asimd asimddp i8mm", ["dotprod", "neon"]), ("fp asimd", ["neon"])]
)
def test_linux_on_arm_gets_the_dot_product_that_it_lists(monkeypatch, tmp_path, listed, names):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {listed}\n")
    llvm, read = compiler._llvm(), compiler.undetected_features
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
    monkeypatch.setattr(compiler, "undetected_features", lambda: read(cpuinfo))
    isas = compiler.host_isas.__wrapped__()
    assert [isa.name for isa in isas] == names
    assert ("+i8mm," in isas[0].tuning[1]) == ("i8mm" in listed)

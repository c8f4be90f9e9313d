"""Under "auto" no kernel is used unchecked, and the cache of verdicts can do no harm."""

import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends import Selector, Target, select
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning import cases, records, trials, trust
from jaxquant.backends.tuning.cases import Case
from jaxquant.backends.tuning.records import Verdict
from tests.backends.planted import Planted, Tunable
from tests.core.oracle import assert_product, int_matmul, normal

W, X = normal(0, 64, 48), normal(1, 1, 64)
INT8 = jq.Format.parse("int8")
CASE = Case("product", (INT8, INT8), np.dtype("float32"), 1, 48, 64)
PASSED = Verdict(None, CASE.large(Target("cpu")).size, 2.0)


def dense(w, x):
    return x @ w


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Lists one backend, treats this CPU as an accelerator, and returns its record's path."""
    monkeypatch.setenv("JAXQUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trust, "SAMPLED", ())

    def plant(backend, timed=False):
        """Unless it is really `timed`, it is twice as fast as XLA."""
        if not timed:
            monkeypatch.setattr(trials, "speedup", lambda *_: 2.0)
        monkeypatch.setattr(select, "BACKENDS", (backend, select.BACKENDS[-1]))
        return records.path_of(records.folder(default_target()), backend.name, CASE.family)

    yield plant
    jax.clear_caches()


@pytest.fixture
def checks(monkeypatch):
    """The checks that were asked for. All pass at once."""
    asked = []
    monkeypatch.setattr(trials, "check", lambda case, *_: asked.append(case.family))
    return asked


def site_in_a_new_process():
    trust._known.clear()
    return jq.contractions(dense, "int8", W, X)[0]


def test_xla_is_used_where_no_thread_can_start_for_the_check(plant, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    path = plant(Planted("wrong"))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(UserWarning, match="new thread"):
        assert site_in_a_new_process().backend == "xla"
    assert records.read(path) is None


def test_a_wrong_kernel_warns_once_and_is_never_used(plant):
    path = plant(Planted("wrong"))
    jax.clear_caches()
    with pytest.warns(UserWarning, match="wrong kernels for int8 product, 1 row.*differ") as caught:
        result = jax.jit(jq.with_precision("int8")(dense))(W, X)
        [site] = jq.contractions(dense, "int8", W[:32], X[:, :32])
    assert len(caught) == 1 and site.backend == "xla" and "not passed its check" in site.note
    assert_product(result, int_matmul(X, W, 8))
    assert records.read(path) is None


def test_a_sound_kernel_is_checked_once(plant, monkeypatch):
    plant(Planted("sound"))
    assert site_in_a_new_process().backend == "sound"
    monkeypatch.delattr(trials, "check")
    assert site_in_a_new_process().backend == "sound"


@pytest.mark.parametrize(("name", "backend"), [("sound", "sound"), ("wrong", "xla")])
def test_on_a_cpu_one_product_stands_for_every_family(plant, monkeypatch, name, backend):
    folder = plant(Planted(name)).parent
    monkeypatch.setattr(trust, "SAMPLED", ("cpu",))
    with warnings.catch_warnings(record=True, action="always") as caught:
        sites = [jq.contractions(dense, "int8", W, normal(1, m, 64))[0] for m in (1, 9, 99)]
    assert [site.backend for site in sites] == [backend] * 3
    assert len(list(folder.glob("*"))) == (name == "sound") and len(caught) == (name == "wrong")


@pytest.mark.parametrize(
    ("name", "cause"), [("raises", "no such instruction"), ("sound", "finish")]
)
def test_a_kernel_that_raises_or_hangs_fails_in_this_process_alone(plant, monkeypatch, name, cause):
    path = plant(Planted(name))
    release = threading.Event()
    if cause == "finish":
        monkeypatch.setattr(trust, "SECONDS", 0.01)
        monkeypatch.setattr(trials, "check", lambda *_: release.wait() and None)
    with pytest.warns(UserWarning, match=cause):
        assert site_in_a_new_process().backend == "xla"
    release.set()
    assert not list(path.parent.glob("*"))


def test_the_users_settings_do_not_reach_the_check(plant):
    path = plant(Planted("sound"))
    strict = {"disable_jit": True, "debug_nans": True, "debug_infs": True, "no_tracing": True}
    strict |= {"numpy_dtype_promotion": "strict", "numpy_rank_promotion": "raise"}
    strict |= {f"transfer_guard_{way}": "disallow" for way in ("host_to_device", "device_to_host")}
    before = {name: jax.config.values[f"jax_{name}"] for name in strict}
    try:
        for name, value in strict.items():  # As the environment sets them: for every thread.
            jax.config.update(f"jax_{name}", value)
        record = trust.record_for(select.BACKENDS[0], CASE, default_target())
    finally:
        for name, value in before.items():
            jax.config.update(f"jax_{name}", value)
    assert record == records.read(path) == PASSED


def test_ctrl_c_is_raised_once_the_check_has_left_its_thread(plant, monkeypatch):
    plant(Planted("sound"))
    finished = []

    def interrupted(*_):
        for _ in range(2):
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        finished.append(True)

    monkeypatch.setattr(trials, "check", interrupted)
    # A process that was started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        site_in_a_new_process()
    signal.signal(signal.SIGINT, handler)
    assert finished


ENDED = """
import resource, signal, sys
import numpy as np
import jaxquant as jq
from jaxquant.backends import select
from jaxquant.backends.tuning import trials, trust
from tests.backends.planted import Planted
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
select.BACKENDS, trust.SAMPLED = (Planted("sound"), select.BACKENDS[-1]), ()
trials.speedup = lambda *_: 2.0
trials.check = lambda *_: signal.raise_signal(int(sys.argv[1]))
jq.contractions(lambda w, x: x @ w, "int8", np.ones((64, 48), "f4"), np.ones((1, 64), "f4"))
"""


@pytest.mark.parametrize(
    ("ending", "backend"),
    [(signal.SIGTERM, "sound"), pytest.param(signal.SIGILL, "xla", marks=pytest.mark.slow)],
)
def test_a_process_that_ends_in_the_check_counts_only_if_it_crashed(plant, checks, ending, backend):
    plant(Planted("sound"))
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONFAULTHANDLER": ""}
    ended = subprocess.run([sys.executable, "-c", ENDED, str(int(ending))], env=env, check=False)
    assert ended.returncode == -ending
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert site_in_a_new_process().backend == backend
    assert ["crashed" in str(w.message) for w in caught] == [True] * (backend == "xla")


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"version": 2}',
        Verdict("bad").to_text().encode()[:-9],
        Verdict(None, 1, 0.5).to_text().replace("0.5", "0.7").encode(),
    ],
)
def test_a_damaged_record_is_checked_again(plant, checks, damage):
    path = plant(Planted("sound"))
    path.parent.mkdir(parents=True)
    path.write_bytes(damage)
    assert site_in_a_new_process().backend == "sound" and checks == [CASE.family]
    assert records.read(path) == PASSED


def test_a_cache_that_cannot_be_written_costs_one_check_a_process(plant, checks, tmp_path):
    plant(Planted("sound"))
    (tmp_path / "cache").write_text("a file, so not even root can make a folder here")
    with warnings.catch_warnings(action="error"):
        assert site_in_a_new_process().backend == "sound"
        assert jq.contractions(dense, "int8", W, X)[0].backend == "sound"
    assert len(checks) == 1


def test_readers_see_whole_records_while_many_write(tmp_path):
    path, versions = tmp_path / "a.json", [Verdict("x" * 9000 * i) for i in range(4)]
    records.write(path, versions[0])
    writers = [
        threading.Thread(target=lambda r=r: [records.write(path, r) for _ in range(30)])
        for r in versions
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert records.read(path) in versions
    assert os.listdir(tmp_path) == ["a.json"]


def test_a_kernel_for_an_absent_device_is_not_used():
    backend = Selector("auto", Target("tpu", "TPU v5 lite"))
    case = Case("product", (None, jq.Format.parse("int4/128")), np.dtype("float32"), 8, 1024, 1024)
    jax.eval_shape(lambda *x: backend.matmul(case.contraction, *x), *trials.operand_types(case))
    assert backend.name == "xla" and "no such device is present" in backend.reason


@pytest.mark.parametrize("backend", ["sound", "xla"])
def test_first_use_keeps_the_faster_and_says_so_once(plant, checks, monkeypatch, capsys, backend):
    """The loser sleeps. That is the kernel, or else what it is timed against."""
    path = plant(Planted("sound" if backend == "sound" else "slow"), timed=True)
    monkeypatch.setattr(trials, "_XLA", Planted("slow" if backend == "sound" else "sound"))
    monkeypatch.setattr(cases, "usual_size", lambda _: 128)
    monkeypatch.setattr(trials, "_ROUNDS", 1)
    monkeypatch.setattr(trials, "_MOST_COPIES", 1)
    assert site_in_a_new_process().backend == backend
    assert (records.read(path).speedup > 1) == (backend == "sound") == bool(checks)
    begun, ended = capsys.readouterr().err.splitlines()
    assert CASE.family in begun and ("the kernel is used" in ended) == (backend == "sound")
    monkeypatch.delattr(trials, "speedup")
    assert site_in_a_new_process().backend == backend and not capsys.readouterr().err


def test_a_kernel_that_is_wrong_only_at_the_size_timed_is_not_used(plant, checks, monkeypatch):
    plant(Planted("blank"), timed=True)
    monkeypatch.setattr(cases, "usual_size", lambda _: 128)
    with pytest.warns(UserWarning, match="differ from XLA's"):
        assert site_in_a_new_process().backend == "xla"


@pytest.mark.parametrize("profiler", ["works", "sees nothing", "fails"])
def test_tune_reads_a_gpus_own_clock_where_it_can(monkeypatch, profiler):
    from jax.experimental.mosaic.gpu.profiler import Cupti

    def measure(self, f, *, iterations):
        if profiler == "fails":
            raise RuntimeError("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")
        return lambda ms: (f(ms), [ms] * iterations if profiler == "works" else None)

    monkeypatch.setattr(Cupti, "measure", measure)
    times = trials.by_device({"one": functools.partial(abs, 3.0)}, Target("cuda"))
    assert (times and times["one"].median) == (0.003 if profiler == "works" else None)


@pytest.mark.parametrize(
    ("sampled", "record", "backend"),
    [
        ((), Verdict(None, 17 * W.size, 0.99), "xla"),
        (("cpu",), Verdict(None, W.size, 0.5), "xla"),
        (("cpu",), Verdict(None, W.size, 0.99), "sound"),
        (("cpu",), Verdict(None, 17 * W.size, 0.5), "sound"),
    ],
)
def test_on_a_cpu_a_timing_must_be_near_and_clear(plant, monkeypatch, sampled, record, backend):
    records.write(plant(Planted("sound")), record)
    monkeypatch.setattr(trust, "SAMPLED", sampled)
    site = site_in_a_new_process()
    assert site.backend == backend and ("of XLA's speed" in (site.note or "")) == (backend == "xla")


def test_tuned_tiles_are_used(plant):
    records.write(plant(Tunable("sound")), Verdict(None, W.size, 2.0, (1,)))
    jax.clear_caches()
    result = np.array(jq.with_precision("int8")(dense)(W, X))
    result[-1, -1] *= 2  # These tiles show themselves by halving it.
    assert_product(result, int_matmul(X, W, 8))


HOST = """
import functools, os, sys
import jax, jaxlib._jax, numpy as np
rank, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_platforms", "cpu")
gloo = jaxlib._jax.make_gloo_tcp_collectives
jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxquant as jq
from jaxquant.backends import select
from jaxquant.backends.tuning import trials, trust
from tests.backends.planted import Planted
select.BACKENDS, trust.SAMPLED = (Planted("sound"), select.BACKENDS[-1]), ()
trials.speedup = lambda *_: 2.0
trials.check = lambda *_: "it fails on this host alone" if rank else None
for rows in (1, 2, 40, 70)[: 4 - rank]:  # The last is lowered on one host only.
    w, x = np.ones((64, 99), "f4"), np.ones((rows, 64), "f4")
    print(jq.contractions(lambda w, x: x @ w, "int8", w, x)[0].backend, file=sys.stderr)
"""


@pytest.mark.slow
def test_hosts_whose_checks_differ_make_one_choice(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # gRPC would send even a loopback connection to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, str(rank), address],
            env=env | {"JAXQUANT_CACHE": str(tmp_path / str(rank))},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        lines = [host.communicate(timeout=300)[1].splitlines() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    first, second = ([line for line in own if line in ("sound", "xla")] for own in lines)
    assert len(second) == 3 and first == [*second, "sound"], lines

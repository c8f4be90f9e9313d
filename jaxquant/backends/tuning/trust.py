"""The check and the timing that `backend="auto"` runs before it first uses a family of kernels.

A pass and its timing are kept for later processes. A failure may come from this process's settings,
its memory or the machine's load, so it holds for this process alone. Only a crash is kept, since
repeating that check would end every later process too.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._util.warnings import warn
from jaxquant.backends.base import Backend, Target
from jaxquant.backends.devices import local_device
from jaxquant.backends.tuning import records, trials
from jaxquant.backends.tuning.cases import SAMPLE, Case
from jaxquant.backends.tuning.records import Verdict

# The platforms on which one small product stands for all of a backend's kernels. None is timed
# there. CPU kernels share one generator, which the differential test covers, so the check need only
# show that they run here. Checking each family would cost a short program more than kernels save.
SAMPLED = ("cpu",)
SECONDS = 180.0
_ABSENT = Verdict("no such device is present to check it on")

_lock = threading.RLock()
_known: dict[tuple[Any, ...], Verdict] = {}


def record_for(backend: Backend, case: Case, target: Target) -> Verdict:
    """The verdict on a case's family of kernels, which is checked first if it has none."""
    target = Target(target.platform, target.device_kind)
    key = target, backend.name, case.family
    with _lock:
        if (record := _known.get((records.root(), *key))) is not None:
            return record
        # Hosts whose caches differ must take the same path through here, and so agree on both.
        record = _agreed(f"{key!r}/kept", lambda: _kept(*key))
        sampled = target.platform in SAMPLED and case is not SAMPLE
        if record is None and sampled and trials.takes_sample(backend, target):
            record = _known[(records.root(), *key)] = record_for(backend, SAMPLE, target)
            return record
        record = record or _agreed(f"{key!r}/checked", lambda: _first_check(backend, case, target))
        assert record is not None
        if record.fault and record != _ABSENT:
            warn(
                f"The {backend.name} kernels for {case.family} failed their check on "
                f"{records.device_name(target)}: {record.fault}. XLA is used in their place. "
                "`python -m jaxquant tune --fresh` checks them again, and keeps the verdict."
            )
        _known[(records.root(), *key)] = record
        return record


def _kept(target: Target, backend: str, family: str) -> Verdict | None:
    with contextlib.suppress(OSError):
        if records.root().is_dir():
            return records.read(records.path_of(records.folder(target), backend, family))
    return None


def _first_check(backend: Backend, case: Case, target: Target) -> Verdict:
    if (device := local_device(target)) is None:
        return _ABSENT
    path = records.path_of(records.folder(target), backend.name, case.family)
    if log := records.crash_log(path):
        return Verdict(f"a process crashed while it was checking them, as {log} shows")
    with records.logging_crashes(path):
        record = _in_thread(device, lambda: _check(backend, case, target))
    if record.fault is None and records.read(path) is None:
        records.write(path, record)
    return record


def _check(backend: Backend, case: Case, target: Target) -> Verdict:
    """Times a kernel against XLA, and checks it if it wins. A `SAMPLED` platform only checks."""
    if target.platform in SAMPLED:
        return Verdict(trials.check(case, backend, target))
    _say(f"timing the {backend.name} kernel for {case.family} beside XLA, once for this machine")
    start, large = time.monotonic(), case.large(target)
    speedup = trials.speedup(large, backend, target)
    if speedup >= 1 and (fault := trials.check(case, backend, target)):
        return Verdict(fault)
    kept, seconds = "the kernel" if speedup >= 1 else "XLA", time.monotonic() - start
    _say(f"it has {speedup:.2f} times XLA's speed, so {kept} is used ({seconds:.0f} s)")
    return Verdict(None, large.size, speedup)


def _say(news: str) -> None:
    print(f"jaxquant: {news}", file=sys.stderr, flush=True)


def _in_thread(device: Any, check: Callable[[], Verdict]) -> Verdict:
    """Runs `check` in a fresh thread, which is inside no trace and can be abandoned if it hangs."""
    verdicts = [Verdict(f"they did not finish in {SECONDS:g} seconds")]
    done, deadline = threading.Event(), time.monotonic() + SECONDS

    def run() -> None:
        try:
            with jax.default_device(device):
                verdicts.append(check())
        except Exception as error:  # Whatever keeps a kernel from running is its verdict.
            verdicts.append(Verdict(trials.describe(error)))
        finally:
            done.set()

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
        done.wait(SECONDS)
    except RuntimeError as error:  # Python starts no thread while it exits, or past a limit.
        return Verdict(trials.describe(error))
    finally:
        # Python crashes if it exits while the thread is compiling, so Ctrl-C waits for it too.
        while thread.is_alive() and not done.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(KeyboardInterrupt):
                done.wait(deadline - time.monotonic())
    return verdicts[-1]


def _agreed(name: str, find: Callable[[], Verdict | None]) -> Verdict | None:
    """`find()`, or in a job of several hosts what the first of them found.

    No host waits for another, since only some of them may ever lower this product.
    """
    if jax.process_count() == 1:
        return find()
    try:  # JAX has no public way to its coordinator's store.
        from jax._src.distributed import global_state

        client: Any = global_state.client
        put, get = client.key_value_set, client.key_value_try_get
    except (ImportError, AttributeError):
        return Verdict("the hosts of this job have no way to agree on them")
    name = f"jaxquant/{name}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return Verdict.from_text(get(name))
    record = find()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host came first.
        put(name, record.to_text() if record else "none")
    return Verdict.from_text(get(name))

"""Times compiled programs in turns, by the device's own clock where that can be read.

A product of a few rows takes microseconds, which is about what the host takes to start it.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from jaxquant._util.timing import Timing, race
from jaxquant.backends.base import Target

# A compiled function with its arguments.
Program = functools.partial[list[Any]]
_ROUNDS = 5
# Calls are timed in bursts, so that dispatch overlaps with work.
_BURST = 4


def by_host(programs: Mapping[str, Program], target: Target) -> dict[str, Timing]:
    """The seconds of one call, as the host sees them."""
    burst = 1 if target.one_cpu else _BURST
    bursts = {name: lambda f=f: [f() for _ in range(burst)] for name, f in programs.items()}
    times = race(bursts, _ROUNDS)  # type: ignore[arg-type]
    return {name: Timing(tuple(x / burst for x in t.samples)) for name, t in times.items()}


def by_device(programs: Mapping[str, Program], target: Target) -> dict[str, Timing] | None:
    """The seconds that one call's kernels take, or None without NVIDIA's profiling library.

    A process can have only one profiler, so this is for a process of our own.
    """
    if target.platform != "cuda":
        return None
    # The library may be missing, or forbidden to this user. Then it may also see no kernels.
    with contextlib.suppress(ImportError, RuntimeError, TypeError):
        from jax.experimental.mosaic.gpu.profiler import Cupti

        def seconds(f: Program) -> float:
            _, times = Cupti(finalize=False).measure(f.func, iterations=_BURST)(*f.args)
            return sum(times) / _BURST / 1e3

        turns = [{name: seconds(f) for name, f in programs.items()} for _ in range(_ROUNDS)]
        return {name: Timing(tuple(turn[name] for turn in turns)) for name in programs}
    return None

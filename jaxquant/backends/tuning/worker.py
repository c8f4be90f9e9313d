"""A child process that holds the device, so that a kernel that hangs or crashes ends only it."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant.backends import select
from jaxquant.backends.base import Tunable
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning import records, trials
from jaxquant.backends.tuning.cases import Case, catalogue, usual_size
from jaxquant.backends.tuning.records import Tiles

_START_SECONDS = 300.0
# The exit codes of a child that SIGHUP, SIGINT, SIGKILL or SIGTERM ended, or that exited cleanly.
_FROM_OUTSIDE = (-1, -2, -9, -15, 0)


class Lost(Exception):
    """The child hung or died."""


class Stopped(Lost):
    """Something outside ended the child, which says nothing of its kernel."""


class Worker:
    """Calls this module's functions in a child, which is started when one is needed.

    The caller must not have touched the device: some can be held by only one process.
    """

    def __init__(self) -> None:
        self._child: Any = None

    def call(self, seconds: float, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`. Raises `Lost` if that takes longer than `seconds`, or ends the child."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            arguments = theirs, select.BACKENDS
            self._child = context.Process(target=_serve, args=arguments, daemon=True)
            self._child.start()
            theirs.close()
            try:
                self._receive(_START_SECONDS)
            except Lost as error:
                raise OSError(f"No process could be started on the device: {error}.") from None
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send((fn, args))
        return self._receive(seconds)

    def _receive(self, seconds: float) -> Any:
        child = self._child
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            cause = f"it did not finish in {seconds:g} seconds"
        except (EOFError, ConnectionError):
            child.join(5)
            cause = f"it ended the process with status {child.exitcode}"
        error = Stopped if child.exitcode in _FROM_OUTSIDE else Lost
        self.close()
        raise error(cause)

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None


def _serve(pipe: Any, backends: tuple[Any, ...]) -> None:
    select.BACKENDS = backends
    pipe.send(default_target())
    with contextlib.suppress(EOFError, KeyboardInterrupt), trials.plain_settings():
        while True:
            fn, args = pipe.recv()
            pipe.send(fn(*args))


def survey(size: int | None) -> dict[str, Any]:
    """The device, where its records are, its cases, and each backend's tilings for them."""
    target = default_target()
    cases = list(catalogue(size or usual_size(target), target))
    tiled = [case for case, _ in cases if case.job != "quantizer"]
    tilings = {
        each.name: {case: each.tilings(case.m) for case in tiled if isinstance(each, Tunable)}
        for each in select.candidates("auto", target)
    }
    about = f"{records.device_name(target)}, jax {jax.__version__}"
    return {"about": about, "folder": records.folder(target), "cases": cases, "tilings": tilings}


@functools.lru_cache(1)
def _trial(case: Case) -> trials.Trial:
    return trials.Trial(case, default_target(), timed=True)


def _backend(name: str, tiles: Tiles) -> Any:
    backend: Any = next(backend for backend in select.BACKENDS if backend.name == name)
    return backend.tiled(tiles) if tiles else backend


def compile_ahead(name: str, case: Case, tilings: Sequence[Tiles]) -> None:
    """Compiles these tilings side by side. `measure` reports any that fails."""
    with contextlib.suppress(Exception):
        trials.side_by_side(_trial(case).program, [_backend(name, tiles) for tiles in tilings])


def measure(name: str, case: Case, tiles: Tiles) -> trials.Outcome:
    """Checks and times one kernel."""
    backend, target = _backend(name, tiles), default_target()
    try:
        run = functools.partial(trials.run, case, backend, target)
        jax.eval_shape(run, *trials.operand_types(case))
    except trials.NoKernel as reason:
        return {"declined": str(reason)}
    except Exception as error:  # Tiles that do not fit are refused in this way.
        return {"declined" if tiles else "fault": trials.describe(error)}
    fault = trials.check(case, backend, target)
    return {"fault": fault} if fault else trials.outcome(lambda: _trial(case), backend)

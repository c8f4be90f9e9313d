"""Checks and times every kernel on this device, and keeps the choices for backend="auto".

A kernel that hangs or crashes is noted and passed over. Run it again to go on where it stopped.
"""

import argparse
import contextlib
import math
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxquant._util import tables
from jaxquant.backends.tuning import records, worker
from jaxquant.backends.tuning.cases import Case
from jaxquant.backends.tuning.records import Tiles, Verdict
from jaxquant.backends.tuning.worker import Lost, Stopped, Worker
from jaxquant.cli.check import add_case_arguments, matching

STEP_SECONDS = 120.0
# Other tiles must be this much faster than a backend's own, so that noise does not choose them.
_MARGIN = 1.02
_HEADER = ("case", "backend", "check", "ms", "× XLA", "× native", "tiles tried", "best tiles")

Results = dict[Tiles, dict[str, Any]]


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=_minutes, default=8, help="start no step after this long (default 8)"
    )
    parser.add_argument(
        "--fresh", action="store_true", help="forget all that is known of this device"
    )
    add_case_arguments(parser)


class Journal:
    """Every result so far. Each family's are kept in its record, so that a later run goes on."""

    def __init__(self, folder: Path, fresh: bool) -> None:
        self.folder, self.kept = folder, True
        self._results: dict[tuple[str, Case], Results] = {}
        if fresh:
            shutil.rmtree(folder, ignore_errors=True)

    def results(self, name: str, case: Case) -> Results:
        if (name, case) not in self._results:
            record = records.read(records.path_of(self.folder, name, case.family)) or Verdict()
            self._results[name, case] = dict(record.trials if record.size == case.size else ())
        return self._results[name, case]

    def add(self, name: str, case: Case, tiles: Tiles, result: dict[str, Any]) -> None:
        self.results(name, case)[tiles] = result
        lasting = {t: r for t, r in self.results(name, case).items() if not _is_transient(r)}
        tiles, best = _best(lasting)
        if "fault" in best or "xla" in best:
            timing = case.size, best.get("xla", 0.0), tiles
            record = Verdict(best.get("fault"), *timing, tuple(lasting.items()))
            self.kept &= records.write(records.path_of(self.folder, name, case.family), record)


def _is_transient(result: dict[str, Any]) -> bool:
    """Whether a step failed since its process was stopped from outside, or ran out of memory."""
    fault = result.get("fault", "")
    return "stopped" in result or "RESOURCE_EXHAUSTED" in fault or "MemoryError" in fault


def _best(results: Results) -> tuple[Tiles, dict[str, Any]]:
    """Tiles are compared by their speed-up over XLA, which was timed in turns with each."""
    if "xla" not in results.get((), {}):
        return (), results.get((), {})
    return max(results.items(), key=lambda r: r[1].get("xla", 0) * (1 if r[0] else _MARGIN))


def _steps(cases: list[tuple[Case, bool]], tilings: Any) -> Iterator[tuple[str, Case, list[Tiles]]]:
    """The major cases, their other tiles, the minor cases, and theirs."""
    for major, searching in (True, False), (True, True), (False, False), (False, True):
        for case in (case for case, rank in cases if rank == major):
            yield from (
                (name, case, tilings[name][case] if searching else [()]) for name in tilings
            )


def _tune(child: Worker, journal: Journal, steps: list[Any], deadline: float) -> bool:
    """Returns whether it got to the end."""
    for done, (name, case, tilings) in enumerate(steps):
        results = journal.results(name, case)
        left = [t for t in tilings if t not in results and (not t or "xla" in results[()])]
        if len(left) > 1 and time.monotonic() < deadline:
            with contextlib.suppress(Lost):
                child.call(STEP_SECONDS, worker.compile_ahead, name, case, left)
        for tiles in left:
            if time.monotonic() >= deadline:
                return False
            title = f"[{done + 1}/{len(steps)}] {name}: {case.family}"
            print(title + (f", tiles {tiles}" if tiles else ""), file=sys.stderr, flush=True)
            try:
                result = child.call(STEP_SECONDS, worker.measure, name, case, tiles)
            except Stopped as error:
                result = {"fault": str(error), "stopped": True}
            except Lost as error:
                result = {"fault": str(error)}
            if "fault" in result:
                child.close()  # A faulty kernel may have left the device unusable.
            journal.add(name, case, tiles, result)
    return True


def _row(name: str, case: Case, results: Results) -> list[Any]:
    tiles, best = _best(results)
    verdict = "ok" if "xla" in best else "FAILED" if "fault" in best else "no kernel"
    figures = [f"{best[key]:.3g}" if key in best else "" for key in ("ms", "xla", "native")]
    title = f"{case.family}, {case.m}×{case.k}×{case.n}"
    return [title, name, verdict, *figures, len(results) - 1 or "", "×".join(map(str, tiles))]


def run(args: argparse.Namespace) -> int:
    """Returns 0 if all kernels were right, 1 if any was not, and 2 if none could be run."""
    deadline, finished = time.monotonic() + 60 * args.minutes, False
    with contextlib.closing(Worker()) as child:
        found = child.call(STEP_SECONDS, worker.survey, args.size)
        cases, tilings = matching(found["cases"], args.only), found["tilings"]
        journal = Journal(found["folder"], args.fresh)
        with contextlib.suppress(KeyboardInterrupt):
            steps = [step for step in _steps(cases, tilings) if step[2]]
            finished = _tune(child, journal, steps, deadline)
    done = [
        (n, case, r) for case, _ in cases for n in tilings if () in (r := journal.results(n, case))
    ]
    clocks = sorted({each["clock"] for *_, r in done for each in r.values() if "clock" in each})
    print(f"jaxquant tune on {found['about']}" + "".join(f", by the {x}'s clock" for x in clocks))
    print(tables.as_text(_HEADER, [_row(*entry) for entry in done]))
    faults = [
        f"FAILED {name}: {case.family}{f', tiles {tiles}' if tiles else ''}: {result['fault']}"
        for name, case, results in done
        for tiles, result in results.items()
        if "fault" in result
    ]
    reasons = dict.fromkeys(
        f"No {n} kernel: {r[()]['declined']}." for n, _, r in done if "declined" in r[()]
    )
    for line in (*faults, *reasons):
        print(line)
    if not finished:
        print("Stopped before the end. Run it again to go on from here.")
    if not journal.kept:
        print(f"Nothing was kept: {records.root()} cannot be written. Set JAXQUANT_CACHE.")
    measured = any("xla" in results[()] for *_, results in done)
    if finished and not (faults or measured):
        print("No kernel was checked. jaxquant uses XLA on this device.")
        return 2
    return int(bool(faults))

"""Checks and times every kernel on this device, and keeps the choices for backend="auto".

A kernel that hangs or crashes is noted and passed over. Run it again to go on where it stopped.
"""

import argparse
import contextlib
import math
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from jaxquant._util import tables
from jaxquant.backends.tuning import records, worker
from jaxquant.backends.tuning.cases import Case
from jaxquant.backends.tuning.records import Tiles, Verdict
from jaxquant.backends.tuning.trials import Outcome
from jaxquant.backends.tuning.worker import Lost, Stopped, Worker
from jaxquant.cli.check import add_case_arguments, matching

STEP_SECONDS = 120.0
# Other tiles must be this much faster than a backend's own, so that noise does not choose them.
_MARGIN = 1.02
_HEADER = ("case", "backend", "check", "ms", "× XLA", "× native", "tiles tried", "best tiles")

Results = dict[Tiles, Outcome]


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


class _Entry:
    """One backend's `results` on one case, saved to disk so that a later run can resume."""

    def __init__(self, folder: Path, name: str, case: Case, major: bool) -> None:
        self.name, self.case, self.major, self.kept = name, case, major, True
        self._path = records.path_of(folder, name, case.family)
        record = records.read(self._path) or Verdict()
        self.results: Results = dict(record.trials if record.size == case.size else ())

    def title(self, tiles: Tiles) -> str:
        return f"{self.name}: {self.case.family}" + (f", tiles {tiles}" if tiles else "")

    def add(self, tiles: Tiles, result: Outcome) -> None:
        self.results[tiles] = result
        lasting = {t: r for t, r in self.results.items() if not _is_transient(r)}
        tiles, best = _best(lasting)
        if "fault" in best or "xla" in best:
            timing = self.case.size, best.get("xla", 0.0), tiles
            record = Verdict(best.get("fault"), *timing, tuple(lasting.items()))
            self.kept &= records.write(self._path, record)

    def row(self) -> list[Any]:
        case, (tiles, best) = self.case, _best(self.results)
        verdict = "ok" if "xla" in best else "FAILED" if "fault" in best else "no kernel"
        figures = [f"{best[key]:.3g}" if key in best else "" for key in ("ms", "xla", "native")]
        title, tried = f"{case.family}, {case.m}×{case.k}×{case.n}", len(self.results) - 1
        return [title, self.name, verdict, *figures, tried or "", "×".join(map(str, tiles))]


def _is_transient(result: Outcome) -> bool:
    """Whether a step failed since its process was stopped from outside, or ran out of memory."""
    fault = result.get("fault", "")
    return result.get("stopped", False) or "RESOURCE_EXHAUSTED" in fault or "MemoryError" in fault


def _best(results: Results) -> tuple[Tiles, Outcome]:
    """The tiles with the best speed-up over XLA (timed in turns with each), and their outcome."""
    if "xla" not in results.get((), {}):
        return (), results.get((), {})
    return max(results.items(), key=lambda r: r[1].get("xla", 0) * (1 if r[0] else _MARGIN))


def _tune(child: Worker, entries: list[_Entry], tilings: Any, deadline: float) -> bool:
    """Times major cases, then minor ones, each with default tiles first. False if cut short."""
    steps: list[tuple[_Entry, list[Tiles]]] = []
    for group in [x for x in entries if x.major], [x for x in entries if not x.major]:
        steps += [(x, [()]) for x in group]
        steps += [(x, others) for x in group if (others := tilings[x.name].get(x.case))]
    for number, (entry, wanted) in enumerate(steps, 1):
        name, case, results = entry.name, entry.case, entry.results
        left = [t for t in wanted if t not in results and (not t or "xla" in results[()])]
        if len(left) > 1 and time.monotonic() < deadline:
            with contextlib.suppress(Lost):
                child.call(STEP_SECONDS, worker.compile_ahead, name, case, left)
        for tiles in left:
            if time.monotonic() >= deadline:
                return False
            print(f"[{number}/{len(steps)}] {entry.title(tiles)}", file=sys.stderr, flush=True)
            try:
                result = child.call(STEP_SECONDS, worker.measure, name, case, tiles)
            except Lost as error:
                result = {"fault": str(error), "stopped": isinstance(error, Stopped)}
            if "fault" in result:
                child.close()  # A faulty kernel may have left the device unusable.
            entry.add(tiles, result)
    return True


def run(args: argparse.Namespace) -> int:
    """Returns 0 if all kernels were right, 1 if any was not, and 2 if none could be run."""
    deadline, finished = time.monotonic() + 60 * args.minutes, False
    with contextlib.closing(Worker()) as child:
        found = child.call(STEP_SECONDS, worker.survey, args.size)
        cases, tilings = matching(found["cases"], args.only), found["tilings"]
        if args.fresh:
            shutil.rmtree(found["folder"], ignore_errors=True)
        entries = [_Entry(found["folder"], name, *pair) for pair in cases for name in tilings]
        with contextlib.suppress(KeyboardInterrupt):
            finished = _tune(child, entries, tilings, deadline)
    done = [entry for entry in entries if () in entry.results]
    results = [(entry, *item) for entry in done for item in entry.results.items()]
    clocks = sorted({result["clock"] for *_, result in results if "clock" in result})
    print(f"jaxquant tune on {found['about']}" + "".join(f", by the {x}'s clock" for x in clocks))
    print(tables.as_text(_HEADER, [entry.row() for entry in done]))
    faults = [f"FAILED {x.title(tiles)}: {r['fault']}" for x, tiles, r in results if "fault" in r]
    declined = ((x.name, r["declined"]) for x, tiles, r in results if "declined" in r and not tiles)
    for line in (*faults, *dict.fromkeys(f"No {name} kernel: {why}." for name, why in declined)):
        print(line)
    if not finished:
        print("Stopped before the end. Run it again to go on from here.")
    if not all(entry.kept for entry in done):
        print(f"Nothing was kept: {records.root()} cannot be written. Set JAXQUANT_CACHE.")
    measured = any("xla" in entry.results[()] for entry in done)
    if finished and not (faults or measured):
        print("No kernel was checked. jaxquant uses XLA on this device.")
        return 2
    return int(bool(faults))

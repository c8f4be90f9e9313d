"""Checks and times every kernel on this device, and keeps the choices for backend="auto".

A kernel that hangs or crashes is noted and passed over. Run it again to go on where it stopped.
"""

import argparse
import contextlib
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxquant import tables
from jaxquant.backends.tuning import records, worker
from jaxquant.backends.tuning.cases import Case
from jaxquant.backends.tuning.records import Record
from jaxquant.backends.tuning.worker import Lost, Tiles, Worker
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
    """Every result so far, one JSON line each, and the records that follow from them."""

    def __init__(self, folder: Path, fresh: bool) -> None:
        self.folder, self.kept = folder, True
        self._path = folder / "tune.jsonl"
        self._results: dict[tuple[str, str, int], Results] = {}
        lines = []
        with contextlib.suppress(OSError):
            for path in folder.iterdir() if fresh else ():
                path.unlink()
            lines = self._path.read_bytes().splitlines()
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # Damaged.
                key, tiles, result = json.loads(line)
                if result.keys() & {"declined", "fault"} or result["ms"] > 0 < result["xla"]:
                    self._results.setdefault(tuple(key), {})[tuple(tiles)] = result

    def results(self, name: str, case: Case) -> Results:
        return self._results.setdefault((name, case.family, case.size), {})

    def add(self, name: str, case: Case, tiles: Tiles, result: dict[str, Any]) -> None:
        self.results(name, case)[tiles] = result
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([[name, case.family, case.size], tiles, result])}")
        except OSError:
            self.kept = False
        self.keep(name, case)

    def keep(self, name: str, case: Case) -> None:
        """Writes the family's record, if there is anything to say."""
        tiles, best = _best(self.results(name, case))
        if "fault" in best or "xla" in best:
            record = Record(best.get("fault"), case.size, best.get("xla", 0.0), tiles)
            self.kept &= records.write(records.path_of(self.folder, name, case.family), record)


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
    for name, case, _ in done:
        journal.keep(name, case)
    print(f"jaxquant tune on {found['about']}")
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

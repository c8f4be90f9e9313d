"""Timing that every benchmark shares: candidates take turns, so noise falls on all alike."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample for each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, relative to the median."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    def speedup_over(self, other: "Timing") -> float:
        """The median, over rounds, of the other's time divided by this one's."""
        return statistics.median(b / a for a, b in zip(self.samples, other.samples, strict=True))


def race(
    candidates: Mapping[str, Callable[[], Any]], rounds: int = 7, min_seconds: float = 0.02
) -> dict[str, Timing]:
    """Times each candidate once a round, after warming it up.

    A quick candidate is repeated until its sample lasts about `min_seconds`.
    """

    def sample(run: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(run())
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, run in candidates.items():
        sample(run, 1)
        repeats[name] = max(1, int(min_seconds / sample(run, 1)))
    turns = [{n: sample(run, repeats[n]) for n, run in candidates.items()} for _ in range(rounds)]
    return {name: Timing(tuple(turn[name] for turn in turns)) for name in candidates}


def environment() -> dict[str, Any]:
    """The device and the versions that a figure was measured with."""
    facts = {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    installed = {d.name.lower().replace("_", "-"): d for d in importlib.metadata.distributions()}
    for name in ("jax", "jaxquant", "qwix", "ozaki-jax", "onnxruntime", "torch"):
        if name in installed:
            facts[name] = installed[name].version
    return facts


def publish(rows: Sequence[Row], path: str | None = None) -> None:
    """Prints rows as a Markdown table, and writes them as JSON if `path` is given."""
    facts = environment()
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        print(
            "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )
    if path:
        record = {"version": 1, "environment": facts, "rows": [dict(row) for row in rows]}
        Path(path).write_text(json.dumps(record, indent=1) + "\n")

"""What every benchmark shares: racing candidates, and publishing the figures."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxquant._util.timing import Timing, race

__all__ = ["Row", "Timing", "cores", "environment", "installed", "publish", "race", "spread"]

Row = Mapping[str, Any]


def spread(timing: Timing) -> float:
    """Half the interquartile range, relative to the median."""
    if len(timing.samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(timing.samples, n=4, method="inclusive")
    return (high - low) / 2 / timing.median


@functools.cache
def _imports(module: str) -> bool:
    if not importlib.util.find_spec(module):
        return False
    try:
        importlib.import_module(module)
    except Exception as error:  # A peer that lags behind jax may raise anything.
        print(f"Left out: {module} does not import here: {error!r}", file=sys.stderr)
        return False
    return True


def installed(*modules: str) -> bool:
    """Whether all these import. One that is installed but does not import is reported once."""
    return all(map(_imports, modules))


def cores() -> int:
    """How many this process may use. XLA takes a thread for each, and so does every peer."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment() -> dict[str, Any]:
    """The device and the versions that a figure was measured with."""
    facts = {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": cores(),
        "python": platform.python_version(),
    }
    packages = {d.name.lower().replace("_", "-"): d for d in importlib.metadata.distributions()}
    peers = ("qwix", "aqtp", "ozaki-jax", "onnxruntime", "llama-cpp-python")
    for name in ("jax", "jaxquant", "llvmlite", *peers):
        if name in packages:
            facts[name] = packages[name].version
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
            "| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )
    if path:
        record = {"version": 2, "environment": facts, "rows": [dict(row) for row in rows]}
        Path(path).write_text(json.dumps(record, indent=1) + "\n")

"""The on-disk cache of each kernel family's check and timing, for each kind of device.

There is a folder for each device, jax and jaxquant, and a file for each family, which is replaced
whole. Whatever cannot be read counts as absent, and whatever cannot be written is dropped.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import hashlib
import json
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jaxquant._util import files
from jaxquant.backends.base import Target

Tiles = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The verdict and timing that are stored for one family of kernels on one device.

    Attributes:
        fault: How it failed its check, if it did.
        size: The `Case.size` at which it was timed, or 0 if it was not.
        speedup: Its speed relative to XLA's path, at that size.
        tiles: The fastest tiling, if that is not the backend's own.
        trials: Each tiling that `tune` has tried at that size, with its result.
    """

    fault: str | None = None
    size: int = 0
    speedup: float = 0.0
    tiles: Tiles = ()
    trials: tuple[tuple[Tiles, dict[str, Any]], ...] = ()

    def to_text(self) -> str:
        fields = json.dumps(dataclasses.astuple(self))
        return json.dumps({"fields": fields, "digest": _digest(fields)})

    @classmethod
    def from_text(cls, text: str) -> "Verdict | None":
        """Parses the output of `to_text`. Returns None for any other or damaged text."""
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            outer = json.loads(text)
            if outer["digest"] == _digest(outer["fields"]):
                fault, size, speedup, tiles, trials = json.loads(outer["fields"])
                trials = tuple((tuple(tiling), result) for tiling, result in trials)
                return cls(fault, size, speedup, tuple(tiles), trials)
        return None


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def root() -> Path:
    """The cache's folder, which need not exist."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxquant")
    return Path(os.environ.get("JAXQUANT_CACHE") or usual)


def device_name(target: Target) -> str:
    """The kind of device. For a CPU it is the model and core count, which JAX does not give."""
    if target.platform != "cpu":
        return target.device_kind
    name = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        models = (line for line in lines if line.startswith(("model name", "CPU part")))
        name += f" {next(models, '').partition(':')[2].strip()}"
    return f"{name}, {os.cpu_count()} cores"


@functools.cache
def _folder_name(target: Target) -> str:
    # Two checkouts may have one version number and different kernels.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    name = device_name(target)
    digest = _digest(
        name, jax.__version__, jaxlib.__version__, hashlib.sha256(b"".join(sources)).digest()
    )
    return f"{re.sub('[^a-z0-9]+', '-', name.lower())}-{digest}"


def folder(target: Target) -> Path:
    return root() / _folder_name(Target(target.platform, target.device_kind))


def path_of(folder: Path, backend: str, family: str) -> Path:
    return folder / f"{backend}-{_digest(family)}.json"


def read(path: Path) -> Verdict | None:
    try:
        return Verdict.from_text(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def write(path: Path, record: Verdict) -> bool:
    """Writes a record atomically, and returns whether that succeeded."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft:
            draft.write_text(record.to_text(), encoding="utf-8")
    except OSError:
        return False
    return True


@contextlib.contextmanager
def logging_crashes(path: Path) -> Iterator[None]:
    """Leaves a traceback beside a record if this process crashes in the block.

    A segmentation fault or an illegal instruction writes one. SIGTERM and SIGKILL, which come from
    outside, do not. A program that has enabled `faulthandler` itself keeps its own output.
    """
    log = path.with_suffix(".crash")
    with contextlib.ExitStack() as stack:
        if not faulthandler.is_enabled():
            with contextlib.suppress(OSError):
                log.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(log.open("ab"))
                stack.callback(faulthandler.disable)
                faulthandler.enable(file)
        yield
    with contextlib.suppress(OSError):
        log.unlink()


def crash_log(path: Path) -> Path | None:
    """The traceback that `logging_crashes` left beside this record, if there is one."""
    log = path.with_suffix(".crash")
    with contextlib.suppress(OSError):
        return log if log.stat().st_size else None
    return None

"""What is known of each family of kernels on a kind of device, kept on disk.

There is a folder for each device, jax and jaxquant, and a file for each family, which is replaced
whole. Whatever cannot be read counts as absent, and whatever cannot be written is dropped.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jaxquant.backends.base import Target

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Record:
    """One family's.

    Attributes:
        fault: How it failed its check, or None if it passed.
        size: The `Case.size` at which it was timed, or 0 if it was not.
        speedup: Over XLA's path, at that size.
        tiles: The fastest tiling, if that is not the backend's own.
    """

    fault: str | None = None
    size: int = 0
    speedup: float = 0.0
    tiles: tuple[int, ...] = ()

    def to_text(self) -> str:
        fields = json.dumps(dataclasses.astuple(self))
        return json.dumps({"version": _VERSION, "fields": fields, "digest": _digest(fields)})

    @classmethod
    def from_text(cls, text: str) -> "Record | None":
        """None unless `to_text` wrote it, and it is undamaged."""
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            outer = json.loads(text)
            if outer["version"] == _VERSION and outer["digest"] == _digest(outer["fields"]):
                fault, size, speedup, tiles = json.loads(outer["fields"])
                return cls(fault, size, speedup, tuple(tiles))
        return None


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def root() -> Path:
    """The cache's folder, which need not exist."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxquant")
    return Path(os.environ.get("JAXQUANT_CACHE") or usual)


def device_name(target: Target) -> str:
    """The kind of device. JAX gives all CPUs the same."""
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
    """Where this device's records are."""
    return root() / _folder_name(Target(target.platform, target.device_kind))


def path_of(folder: Path, backend: str, family: str) -> Path:
    return folder / f"{backend}-{_digest(family)}.json"


def read(path: Path) -> Record | None:
    try:
        return Record.from_text(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def write(path: Path, record: Record) -> bool:
    """Returns whether the record was kept."""
    own = path.with_suffix(f".{uuid.uuid4().hex}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        own.write_text(record.to_text(), encoding="utf-8")
        own.replace(path)
    except OSError:
        _remove(own)
        return False
    return True


@contextlib.contextmanager
def marked(path: Path) -> Iterator[None]:
    """Holds a locked marker beside a record. If this process dies, the marker stays, unlocked."""
    own = path.with_suffix(f".{uuid.uuid4().hex}.new")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):  # Windows has no `fcntl`.
            import fcntl

            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(own, "wb")), fcntl.LOCK_EX)
            stack.callback(_remove, own.rename(own.with_suffix(".running")))
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def abandoned(path: Path) -> bool:
    """Whether a process died while it held a marker for this record."""
    with contextlib.suppress(OSError, ImportError):
        import fcntl

        for marker in path.parent.glob(f"{path.stem}.*.running"):
            with contextlib.suppress(OSError), open(marker, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # An owner that finishes removes its marker before it lets go of the lock.
                if marker.exists():
                    return True
    return False

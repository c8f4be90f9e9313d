"""Reading part of a large file, and replacing files so that none is ever seen half written."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_DRAFT = ".jaxquant-draft-"


def as_bytes(x: np.ndarray) -> np.ndarray:
    """The bytes of an array, in row-major order."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


class OpenFile:
    """A file that stays open as long as this object lives, even if its path is then replaced.

    It is read and not mapped, so that what has been read does not stay in the process's memory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file, self._lock = open(os.fspath(path), "rb"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, start: int, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
        x = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(as_bytes(x).data) != x.nbytes:
                raise ValueError("the file was truncated after it was opened")
        return x


def _lock(folder: Path, held: contextlib.ExitStack) -> bool:
    """Whether the folder could be locked. The system frees a lock when its process dies."""
    try:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """An empty folder in `parent`, removed afterwards, as are any that killed processes left."""
    for old in parent.glob(_DRAFT + "*"):
        with contextlib.ExitStack() as held:
            # A writer locks its folder before it puts anything in it.
            if next(old.glob("*"), None) and _lock(old, held):
                shutil.rmtree(old, ignore_errors=True)
    with contextlib.ExitStack() as held:
        outer = Path(held.enter_context(tempfile.TemporaryDirectory(prefix=_DRAFT, dir=parent)))
        _lock(outer, held)
        (draft := outer / "draft").mkdir()
        yield draft


def settle(draft: Path, target: Path) -> None:
    """Flushes a file, and gives it the permissions of `target`, or those of any new file."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.chmod(target.stat().st_mode if target.exists() else draft.parent.stat().st_mode & 0o666)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the path to write in place of `path`, and renames it once the block has succeeded.

    Other files written beside the draft are moved too, and first.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a file. Give a file's name.")
    with draft_folder(path.parent) as folder:
        yield folder / path.name
        drafts = sorted(folder.iterdir(), key=lambda draft: draft.name == path.name)
        for draft in drafts:
            settle(draft, path.with_name(draft.name))
        for draft in drafts:
            os.replace(draft, path.with_name(draft.name))

"""Reading part of a large file, and replacing files so that none is ever seen half written.

Every write of the package goes through `replacing`, for one file, or `replacing_in`, for a set:

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with replacing(path := Path(folder, "notes")) as draft:
    ...         _ = draft.write_text("whole")
    ...     path.read_text()
    'whole'
"""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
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
    """Tries to lock a folder until `held` closes or the process dies. Returns whether it did."""
    try:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _discard(scratch: Path) -> None:
    """Removes a scratch folder, unless it holds old files that a failed swap never put back."""
    if not next(scratch.glob("old/*"), None):
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Yields a temporary folder in `parent`, first removing those that killed processes left."""
    for other in parent.glob(_DRAFT + "*"):
        with contextlib.ExitStack() as held:
            # A writer locks its folder before it puts anything in it.
            if next(other.glob("*"), None) and _lock(other, held):
                _discard(other)
    with contextlib.ExitStack() as held:
        try:
            scratch = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=parent))
        except OSError as error:  # Its own message names a folder that the user never chose.
            if error.filename:
                error.filename = os.fspath(parent)
            raise
        held.callback(_discard, scratch)
        _lock(scratch, held)
        yield scratch


def _check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a file. Give a file's name.")


def _settle(draft: Path, target: Path) -> None:
    """Syncs `draft` to disk, and gives it the permissions of `target`, or those of a new file."""
    _check_replaceable(target)
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.chmod(target.stat().st_mode if target.exists() else draft.parent.stat().st_mode & 0o666)


def _exchange(folder: Path, old: list[str], drafts: list[Path], scratch: Path) -> None:
    """Moves all old files out and then the drafts in, or else moves everything back.

    In that order, even a killed process never leaves old and new files mixed in `folder`.
    """
    (aside := scratch / "old").mkdir()
    moves = [(folder / name, aside / name) for name in sorted(old, reverse=True)]
    moves += [(draft, folder / draft.name) for draft in drafts]
    moves += [(aside, scratch / "replaced")]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                os.replace(target, source)
        raise


@contextlib.contextmanager
def replacing_in(folder: Path, stale: Callable[[str], object] | None = None) -> Iterator[Path]:
    """Gives an empty folder, whose files move to `folder` once the block has succeeded.

    If anything fails, `folder` is as it was. A new `folder` appears atomically. Old files whose
    names satisfy `stale` are removed too, even if no new file has their name.
    """
    exists = folder.exists()
    if exists and not folder.is_dir():
        raise NotADirectoryError(f"Cannot write in {folder}: it is a file. Give a folder's name.")
    with _scratch(folder if exists else folder.parent) as scratch:
        (new := scratch / "new").mkdir()
        yield new
        drafts = sorted(new.iterdir())
        for draft in drafts:
            _settle(draft, folder / draft.name)
        if not exists:
            os.replace(new, folder)
            return
        old = {name for name in os.listdir(folder) if stale(name)} if stale else set()
        names = {draft.name for draft in drafts}
        if len(old | names) == len(names) == 1:
            os.replace(drafts[0], folder / drafts[0].name)
        else:
            present = [name for name in old | names if os.path.lexists(folder / name)]
            _exchange(folder, [n for n in present if not (folder / n).is_dir()], drafts, scratch)


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str], stale: Callable[[str], object] | None = None
) -> Iterator[Path]:
    """Gives the path to write in place of `path`, and renames it once the block has succeeded.

    A link is followed. With `stale`, as in `replacing_in`, the path stands for a set of files that
    are written beside the draft, and a link is replaced like any other of them.
    """
    path = Path(path) if stale else Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    _check_replaceable(path)
    with replacing_in(path.parent, stale) as folder:
        yield folder / path.name

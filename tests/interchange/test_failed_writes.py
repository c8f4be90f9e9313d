"""Every writer fails at each of its steps in turn, over old files that must stay whole."""

import contextlib
import io
import itertools
import os
import shutil

import numpy as np
import pytest

import jaxquant as jq
from jaxquant._util import files
from jaxquant.interchange import gguf, hf, qnn


def tensors(n):
    """The last is small, so that it is still in a buffer when its file is closed."""
    sizes = {"a": 1100, "b": 1100, "c": 3}
    return {name: np.full(size, n, np.float32) for name, size in sizes.items()}


def save(folder, n):
    jq.save(folder / "m", tensors(n))


def encodings(folder, n):
    kinds = jq.QuantizationEncoding.SCALE_OFFSET, qnn.TensorType.SFIXED_POINT_8
    qnn.write(folder / "m", {"w": qnn.QuantizeParams(*kinds, scales=n)})


def gguf_in(limit):
    return lambda folder, n: gguf.write(folder / "m.gguf", tensors(n), {}, max_shard_bytes=limit)


def hf_in(limit, name="."):
    return lambda folder, n: hf.write(folder / name, tensors(n), {"n": n}, max_shard_bytes=limit)


WHOLE, TWO, THREE = np.inf, 5000, 1
# What wrote the old files, and what writes over them.
WRITERS = {
    "save": (save, save),
    "qnn": (encodings, encodings),
    "gguf": (gguf_in(WHOLE), gguf_in(WHOLE)),
    "gguf, parts over parts": (gguf_in(TWO), gguf_in(TWO)),
    "gguf, parts over more parts": (gguf_in(THREE), gguf_in(TWO)),
    "gguf, parts over a file": (gguf_in(WHOLE), gguf_in(TWO)),
    "gguf, a file over parts": (gguf_in(TWO), gguf_in(1e9)),
    "hf": (hf_in(WHOLE), hf_in(WHOLE)),
    "hf, a new folder": (save, hf_in(TWO, "new")),
    "hf, shards over shards": (hf_in(TWO), hf_in(TWO)),
    "hf, shards over a file": (hf_in(WHOLE), hf_in(TWO)),
    "hf, a file over shards": (hf_in(TWO), hf_in(WHOLE)),
}


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


class Steps:
    """Counts the calls that change the disk, and raises in place of one, or just after it."""

    def __init__(self, patch, failing, error, after=False):
        self.names, self._fault = [], (failing, error, after)
        for name in ("mkdir", "fsync", "chmod", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, self._counted(name, getattr(os, name)))
        methods = {
            name: self._counted(name, getattr(io.FileIO, name)) for name in ("write", "close")
        }
        raw, usual = type("File", (io.FileIO,), methods), io.open

        def open_(path, mode="r", buffering=-1, encoding=None, *args, **options):
            if "w" not in mode:
                return usual(path, mode, buffering, encoding, *args, **options)
            file = io.BufferedWriter(self._counted("open", raw)(path, "w"))
            return file if "b" in mode else io.TextIOWrapper(file, encoding)

        patch.setattr(io, "open", open_)

    def _counted(self, name, call):
        def step(*args, **options):
            self.names.append(name)
            failing, error, after = self._fault
            if len(self.names) - 1 != failing:
                return call(*args, **options)
            if after or name == "close":
                call(*args, **options)
            raise error

        return step


@pytest.fixture(params=WRITERS)
def case(request, tmp_path):
    """A folder of old files, a function that writes over them, and the names that it leaves."""
    (old, new), folder = WRITERS[request.param], tmp_path / "folder"
    folder.mkdir()
    old(folder, 1)
    shutil.copytree(folder, tmp_path / "old")
    (fresh := tmp_path / "fresh").mkdir()
    new(fresh, 2)
    kept = {"m"} if "new folder" in request.param else set()
    return folder, lambda: new(folder, 2), contents(fresh).keys() | kept


def test_a_failure_at_any_step_leaves_the_old_files(case, monkeypatch):
    folder, write, names = case
    before, failed = contents(folder), set()
    for failing in itertools.count():
        with monkeypatch.context() as patch:
            steps = Steps(patch, failing, OSError("planted"))
            try:
                write()
            except OSError as error:
                assert "planted" in str(error)
                failed.add(steps.names[failing])
                assert contents(folder) == before, steps.names
                continue
        # Only clearing up, once the new files are all in place, may fail with no error.
        after = {name: x for name, x in contents(folder).items() if not name.startswith(".")}
        assert after.keys() == names and after != before
        if failing >= len(steps.names):
            assert contents(folder) == after
            break
        if steps.names[failing] != "mkdir":  # That of a folder which exists.
            assert {*steps.names[failing:]} <= {"unlink", "rmdir"}
        shutil.rmtree(folder)
        shutil.copytree(folder.with_name("old"), folder)
    assert failed >= {"mkdir", "fsync", "chmod", "replace"}
    assert failed >= {"open", "write", "close"} or names == {"m"}  # safetensors writes in Rust.


@contextlib.contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_leaves_the_old_files(case):
    folder, write, _ = case
    before = contents(folder)
    largest = max(len(x or "") for x in contents(folder.with_name("fresh")).values())
    for size in {*range(0, largest, 997), *range(largest - 40, largest, 3)}:
        with pytest.raises(OSError, match="too large"), file_size_limit(size):
            write()
        assert contents(folder) == before, size


def test_an_interrupt_just_after_any_rename_restores_the_old_set(tmp_path, monkeypatch):
    write = hf_in(TWO)
    write(tmp_path, 1)
    with monkeypatch.context() as patch:
        steps = Steps(patch, None, None)
        write(tmp_path, 1)
    before, renames = contents(tmp_path), [i for i, x in enumerate(steps.names) if x == "replace"]
    assert len(renames) > 8
    for failing in renames:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            Steps(patch, failing, KeyboardInterrupt(), after=True)
            write(tmp_path, 2)
        assert contents(tmp_path) == before


def test_old_files_that_cannot_be_put_back_are_never_cleared_away(tmp_path, monkeypatch):
    def replace(source, target, usual=os.replace):
        if target.parent == tmp_path:
            raise OSError("planted")
        usual(source, target)

    (tmp_path / "a").write_text("old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="planted"):
        patch.setattr(os, "replace", replace)
        with files.replacing_in(tmp_path) as draft:
            (draft / "a").write_text("new")
            (draft / "b").write_text("new")
    save(tmp_path, 1)
    assert [path.read_text() for path in tmp_path.glob(".*/old/a")] == ["old"]

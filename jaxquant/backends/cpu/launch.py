"""Runs routines as one XLA custom call.

A call has *phases*, which run one after another. Each is a parallel loop over *units* of work: its
routine takes a range of them, `start` to `stop`, and other arguments by name. The call's target is
named by a hash of its code, and is registered while lowering, so JAX's persistent cache works.

LLVM compiles a kernel on a thread of its own, while JAX goes on lowering and XLA compiles. So the
kernel has no address yet when its target is registered. Every target is therefore one `_handler`,
which looks the kernel up when it is called.
"""

import ctypes
import dataclasses
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.backends.cpu import compiler, ffi, threads
from jaxquant.backends.cpu.ir import I32, I64, POINTER, U8, Function, Pointer, Routine, routine
from jaxquant.jaxprs.compat import vary

LINE = 64
# With fewer cycles than this for each, another thread costs more than it saves.
_CYCLES_PER_THREAD = 4_000


class Phase(NamedTuple):
    """A routine to run over `units`. Each argument is the value named `of + name`, else `name`."""

    routine: Routine
    units: int
    of: str = ""


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Uninitialized bytes, aligned to a cache line. If `own`, each thread has a separate copy."""

    size: int
    own: bool = True


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Where a routine's argument comes from: its kind, and its place among those of that kind.
_Source = tuple[str, int]
# The call's int64 attribute begins with its thread count, the scratch bytes of each thread, the
# kernel's key, the index and size of its largest result, and the unit count of each phase.
_SEATS, _SEAT_BYTES, _KEY, _LARGEST, _LARGEST_BYTES, _UNITS = range(6)
_HUGE_PAGE, _MADV_HUGEPAGE, _INTERNAL_ERROR = 2**21, 14, 13
_FAILURE = b"A jaxquant kernel failed to compile, as was printed. backend='xla' needs none.\0"

# A kernel's record holds its key, the address of the record before it, and the kernel's address,
# which is 0 while it is being compiled, and negative if that failed.
_records: dict[str, np.ndarray] = {}
_newest, _registering = np.zeros(1, np.int64), threading.Lock()


@routine
def _entry(f: Function, phase: Routine, sources: tuple[_Source, ...], scratch: int) -> None:
    frame, given = f.buffer("frame"), {name: f.size(name) for name in ("start", "stop", "seat")}
    numbers, base = ffi.numbers(frame), ffi.buffer(frame, "rets", scratch).aligned(LINE)
    own = base + given["seat"] * (numbers + 8 * _SEAT_BYTES).load(I64)
    for name, (kind, index) in zip(phase.arguments, sources, strict=True):
        if kind in ("args", "rets"):
            given[name] = ffi.buffer(frame, kind, index)
        elif kind != "range":
            number = (numbers + 8 * index).load(I64)
            given[name] = number if kind == "number" else (own if kind == "own" else base) + number
    f.call(lambda _: phase, of="", **given)


@routine
def _kernel(f: Function, entries: tuple[Routine, ...]) -> None:
    numbers = ffi.numbers(f.buffer("frame"))
    for i, entry in enumerate(entries):
        seats, units = ((numbers + 8 * at).load(I64) for at in (_SEATS, _UNITS + i))
        f.call(threads.share, work=f.address_of(entry), units=units, seats=seats)


def _ask_for_huge_pages(frame: Pointer) -> None:
    """Asks for huge pages for the largest result. XLA maps it anew each call, so pages fault."""
    f, numbers = frame.f, ffi.numbers(frame)
    index, size = ((numbers + 8 * at).load(I64) for at in (_LARGEST, _LARGEST_BYTES))
    with f.when(size >= 2 * _HUGE_PAGE):
        start = ffi.buffer(frame, "rets", index).aligned(_HUGE_PAGE)
        f.extern("madvise", I32, 0, start, size - _HUGE_PAGE, f.constant(_MADV_HUGEPAGE, I32))


@routine
def _handler(f: Function) -> Pointer:
    """Runs the kernel with the call's key, once that is compiled. Returns an error, or null."""
    frame, error = f.buffer("frame"), f.variable(f.null)
    with f.when(ffi.tell_version(frame) ^ 1):
        key = (ffi.numbers(frame) + 8 * _KEY).load(I64)
        record = f.variable(f.constant(_newest.ctypes.data, I64).address().load(POINTER))
        for _ in f.repeat(lambda: record.get().load(I64).differs(key)):
            record.set((record.get() + 8).load(POINTER))
        for _ in f.repeat(lambda: (record.get() + 16).load_atomic().equals(0)):
            f.extern("usleep", I32, 0, f.constant(200, I32))
        if sys.platform == "linux":
            _ask_for_huge_pages(frame)
        with f.when((kernel := (record.get() + 16).load(I64)) > 0):
            kernel.address().call(frame)
        with f.when(kernel < 0):
            text = f.declare("failure", f"constant {f.constant(_FAILURE, U8)}")
            code = f.constant(_INTERNAL_ERROR, I32)
            error.set(ffi.call_api(frame, "Error_Create", message=text, errc=code))
    return error.get()


def _compile(kernel: Routine, record: np.ndarray) -> None:
    try:
        record[2] = compiler.address(kernel)
    finally:
        record[2] = record[2] or -1


def custom_call(
    kernel: Routine, inputs: Sequence[Any], outputs: Sequence[Any], numbers: np.ndarray
) -> Sequence[jax.Array]:
    with _registering:
        if kernel.name not in _records:
            handler = ctypes.c_void_p(compiler.address(_handler(kernel.isa)))
            jax.ffi.register_ffi_target(kernel.name, jax.ffi.pycapsule(handler), platform="cpu")
            record = np.array([numbers[_KEY], _newest[0], 0], np.int64)
            try:
                threading.Thread(target=_compile, args=(kernel, record), daemon=False).start()
            except RuntimeError:  # Python starts no thread while it exits, or past a limit.
                _compile(kernel, record)
            _records[kernel.name], _newest[0] = record, record.ctypes.data
    return jax.ffi.ffi_call(kernel.name, outputs)(*inputs, numbers=numbers)


def launch(phases: Sequence[Phase], values: Mapping[str, Any], cycles: float) -> dict[str, Any]:
    """Runs the phases, which would take one core about `cycles`, and returns the results by name.

    Each of `values` is an integer, an array, `Scratch`, or the `ShapeDtypeStruct` of a result.
    Those that no routine asks for are left out.
    """
    seats = max(min(cores(), int(cycles // _CYCLES_PER_THREAD), max(p.units for p in phases)), 1)
    numbers = [seats, *[0] * (_UNITS - 1), *(phase.units for phase in phases)]
    inputs: list[Any] = []
    outputs: dict[str, jax.ShapeDtypeStruct] = {}
    used = {True: 0, False: 0}
    sources: dict[str, _Source] = dict.fromkeys(("start", "stop"), ("range", 0))
    shared = []
    names = [[p.of * (p.of + n in values) + n for n in p.routine.arguments] for p in phases]
    for name in dict.fromkeys(n for each in names for n in each if n not in sources):
        value = values[name]
        if isinstance(value, jax.ShapeDtypeStruct):
            sources[name], outputs[name] = ("rets", len(outputs)), value
        elif isinstance(value, Scratch):
            sources[name] = "own" if value.own else "shared", len(numbers)
            shared += [len(numbers)] * (not value.own)
            numbers.append(used[value.own])
            used[value.own] += round_up(value.size, LINE)
        elif isinstance(value, int):
            sources[name] = "number", len(numbers)
            numbers.append(value)
        else:
            sources[name] = "args", len(inputs)
            inputs.append(value)
    # The threads' own bytes come first, then the shared ones.
    numbers[_SEAT_BYTES] = used[True]
    for index in shared:
        numbers[index] += seats * used[True]
    scratch = jax.ShapeDtypeStruct((LINE + seats * used[True] + used[False],), np.uint8)
    isa = phases[0].routine.isa
    entries = tuple(
        _entry(isa, p.routine, tuple(map(sources.get, each)), len(outputs))
        for p, each in zip(phases, names, strict=True)
    )
    kernel, results = _kernel(isa, entries), [*outputs.values(), scratch]
    sizes = [x.size * x.dtype.itemsize for x in results]
    numbers[_KEY] = int(kernel.name[-15:], 16)  # The name ends in a hash.
    numbers[_LARGEST], numbers[_LARGEST_BYTES] = sizes.index(max(sizes)), max(sizes)
    # Inside a `shard_map`, all arrays are typed as varying over the same axes.
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in inputs))
    inputs = [vary(x, axes) for x in inputs]
    found = custom_call(kernel, inputs, results, np.array(numbers, np.int64))
    return {name: vary(x, axes) for name, x in zip(outputs, found, strict=False)}

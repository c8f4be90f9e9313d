"""Runs routines as one XLA custom call.

A call has *phases*, which run one after another. Each is a routine that takes a range of units,
`start` to `stop`, and whatever else it asks for by name. The call's target is named by a hash of
its code, and is registered while lowering, so JAX's persistent cache works.
"""

import ctypes
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxquant.backends.cpu import compiler, ffi, threads
from jaxquant.backends.cpu.ir import I32, I64, POINTER, Function, Pointer, Routine, routine

LINE = 64
# With fewer cycles than this for each, another thread costs more than it saves.
_CYCLES_PER_THREAD = 4_000


class Phase(NamedTuple):
    """Where a value is named with the prefix `of`, the routine gets that one."""

    routine: Routine
    units: int
    of: str = ""


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Bytes that start on a cache line and hold anything. `own` gives each thread its own."""

    size: int
    own: bool = True


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Where a routine's argument comes from: its kind, and its place among those of that kind.
_Source = tuple[str, int]
# The call's numbers begin with these, and then the units of each phase.
_SEATS, _SEAT_BYTES, _UNITS = range(3)


@routine
def _entry(f: Function, phase: Routine, sources: tuple[_Source, ...], scratch: int) -> None:
    frame, given = f.buffer("frame"), {name: f.size(name) for name in ("start", "stop", "seat")}
    numbers, base = ffi.numbers(frame), ffi.buffer(frame, "rets", scratch)
    base += base.distance_to(Pointer(f, "null", POINTER)) & (LINE - 1)
    own = base + given["seat"] * (numbers + 8 * _SEAT_BYTES).load(I64)
    for name, (kind, index) in zip(phase.arguments, sources, strict=True):
        if kind in ("args", "rets"):
            given[name] = ffi.buffer(frame, kind, index)
        elif kind != "range":
            number = (numbers + 8 * index).load(I64)
            given[name] = number if kind == "number" else (own if kind == "own" else base) + number
    f.call(lambda _: phase, of="", **given)


@routine
def _kernel(f: Function, entries: tuple[Routine, ...]) -> Pointer:
    frame, none = f.buffer("frame"), Pointer(f, "null", POINTER)
    extension = ffi.follow(frame, ffi.CallFrame, "extension_start")
    with f.when(extension.differs(none)):  # XLA is asking which version this was written for.
        metadata = ffi.follow(extension, ffi.MetadataExtension, "metadata")
        version = ffi.field(metadata, ffi.Metadata, "api_version")
        for name, number in ("major_version", ffi.MAJOR), ("minor_version", ffi.minor_version()):
            ffi.field(version, ffi.Version, name).store(f.constant(number, I32))
        ffi.field(metadata, ffi.Metadata, "traits").store(f.constant(0, I32))
    with f.when(extension.equals(none)):
        numbers = ffi.numbers(frame)
        for i, entry in enumerate(entries):
            seats, units = ((numbers + 8 * at).load(I64) for at in (_SEATS, _UNITS + i))
            f.call(threads.share, frame=frame, work=f.address_of(entry), units=units, seats=seats)
    return none


@functools.cache
def _register(name: str, address: int) -> str:
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")
    return name


def custom_call(
    kernel: Routine, inputs: Sequence[Any], outputs: Sequence[Any], numbers: np.ndarray
) -> Sequence[jax.Array]:
    name = _register(kernel.name, compiler.address(kernel))
    return jax.ffi.ffi_call(name, outputs)(*inputs, numbers=numbers)


def launch(phases: Sequence[Phase], values: Mapping[str, Any], cycles: float) -> dict[str, Any]:
    """Runs the phases, which would take one core about `cycles`, and returns the results by name.

    Each of `values` is an integer, an array, `Scratch`, or the `ShapeDtypeStruct` of a result.
    Those that no routine asks for are left out.
    """
    seats = max(min(cores(), int(cycles // _CYCLES_PER_THREAD), max(p.units for p in phases)), 1)
    numbers = [seats, 0, *(phase.units for phase in phases)]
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
    results = [*outputs.values(), scratch]
    found = custom_call(_kernel(isa, entries), _alike(inputs), results, np.array(numbers, np.int64))
    return dict(zip(outputs, _alike([*found[:-1], *inputs]), strict=False))


def _alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside a `shard_map`, types all arrays as varying over the same axes."""
    each = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(frozenset().union(*each) - axes) for axes in each]
    return [lax.pcast(x, m, to="varying") if m else x for x, m in zip(arrays, missing, strict=True)]

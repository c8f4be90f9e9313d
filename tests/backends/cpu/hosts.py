"""Runs a kernel outside XLA: between guard pages, or under an emulator of Arm."""

import contextlib
import ctypes
import dataclasses
import mmap
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxquant.backends.base import Declined
from jaxquant.backends.cpu import compiler, ffi, launch
from jaxquant.backends.cpu.isa import ISAS

TOOLS = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
FRAME_BYTES = 2**14
_BASE = 0x10000000
# It calls the kernel on the image at _BASE, and prints the image.
_START = """
.data
image: .incbin "image"
.text
.globl _start, memcpy, memset, sched_yield
_start: ldr x0, =image; bl {name}
    mov x0, #1; ldr x1, =image; ldr x2, ={size}; mov x8, #64; svc 0
    mov x0, #0; mov x8, #93; svc 0
memcpy: cbz x2, 1f; sub x2, x2, #1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy
memset: cbz x2, 1f; sub x2, x2, #1; strb w1, [x0, x2]; b memset
sched_yield:
1: ret
"""


def frame_at(base, args, rets, numbers):
    """The bytes of a call frame at this address, for buffers at those. It allows one thread."""
    image = bytearray(ctypes.sizeof(ffi.CallFrame))

    def put(data):
        image.extend(bytes(data))
        return base + len(image) - len(bytes(data))

    def pointers(items):
        return put(np.array([put(item) for item in items], np.uint64))

    frame = ffi.CallFrame()
    frame.args.args, frame.rets.rets = (
        pointers([ffi.Buffer(data=address) for address in group]) for group in (args, rets)
    )
    frame.attrs.attrs = pointers([ffi.Array(data=put(np.array([1, *numbers[1:]], np.int64)))])
    image[: ctypes.sizeof(frame)] = bytes(frame)
    return bytes(image)


def fenced(data, at_end):
    """A copy of some bytes that ends, or begins, at a page which cannot be touched."""
    pages = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, pages + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - len(data)) * at_end
    memory[start : start + len(data)] = data
    return memory[start : start + len(data)]


def guarded(kernel, inputs, outputs, numbers):
    results = []
    for at_end in (False, True):
        args, rets = ([fenced(x, at_end) for x in group] for group in (inputs, outputs))
        frame = np.zeros(FRAME_BYTES, np.uint8)
        addresses = ([x.ctypes.data for x in group] for group in (args, rets))
        image = frame_at(frame.ctypes.data, *addresses, numbers)
        frame[: len(image)] = list(image)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.address(kernel))(frame.ctypes.data)
        assert all(np.array_equal(a, b) for a, b in zip(args, inputs, strict=True))
        results = [x.copy() for x in rets]
    return results


def has_emulator():
    return all(map(shutil.which, TOOLS))


_objects = {}


def emulated(kernel, inputs, outputs, numbers):
    buffers = [*inputs, *outputs]
    starts = np.cumsum([FRAME_BYTES, *map(len, buffers)]).tolist()
    addresses = [_BASE + start for start in starts[:-1]]
    frame = frame_at(_BASE, addresses[: len(inputs)], addresses[len(inputs) :], numbers)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "image").write_bytes(frame.ljust(FRAME_BYTES, b"\0") + b"".join(buffers))
        (folder / "start.s").write_text(_START.format(name=kernel.name, size=starts[-1]))
        for routine in kernel.with_callees():
            if routine.name not in _objects:
                _objects[routine.name] = compiler.machine_code(routine)
            (folder / f"{routine.name}.o").write_bytes(_objects[routine.name])
        subprocess.run([TOOLS[1], "start.s", "-o", "start.o"], cwd=folder, check=True)
        link = [TOOLS[2], f"-Tdata={_BASE:#x}", *folder.glob("*.o"), "-o", "program"]
        subprocess.run(link, cwd=folder, check=True)
        with (folder / "after").open("wb") as after:
            subprocess.run([TOOLS[0], "./program"], cwd=folder, stdout=after, check=True)
        image = np.fromfile(folder / "after", np.uint8)
    return np.split(image, starts[:-1])[1 + len(inputs) :]


def through(host):
    """What replaces `launch.custom_call`. Results and scratch start out as NaNs."""

    def custom_call(kernel, inputs, outputs, numbers):
        sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in outputs]

        def run(*raw):
            blank = [np.full(x.shape, 255, np.uint8) for x in sizes]
            return host(kernel, [np.array(x) for x in raw], blank, numbers)

        raw = jax.pure_callback(run, sizes, *(x.reshape(-1).view(np.uint8) for x in inputs))
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(raw, outputs, strict=True)]

    return custom_call


def instruction_sets():
    """Those that can run here, by name, each with the host that it needs, if any."""
    if isinstance(isas := compiler.host_isas(), Declined):
        return {}
    found = {isa.name: (isa, None) for isa in isas}
    if "avx512vnni" in found and "avxvnni" not in found:
        # The same instructions in AVX-512's encoding.
        features = found["avx512vnni"][0].features
        found["avxvnni"] = dataclasses.replace(ISAS["avxvnni"], features=features), None
    for name, isa in ISAS.items():
        if isa.architecture == "aarch64" and has_emulator():
            found.setdefault(name, (isa, emulated))
    return found


@contextlib.contextmanager
def running_on(name, host=None):
    """Makes kernels for one of the `instruction_sets`, and runs them wherever they can be."""
    isa, needed = instruction_sets()[name]
    call = through(needed or host) if needed or host else launch.custom_call
    with (
        mock.patch.object(compiler, "chosen_isa", lambda: isa),
        mock.patch.object(launch, "custom_call", call),
    ):
        yield

"""Runs the few-row kernel's PTX on the host, with all threads of all blocks in step.

The instructions follow NVIDIA's PTX manual. Every access is checked: it must be aligned and lie
within its array, only the result may be written, and each of its entries exactly once. A word of
shared memory may be written once, and read only after a barrier. A register that a thread never
set holds a NaN. Tensor cores truncate their sums, and so does `mma` here.
It shows nothing of speed.
"""

import contextlib
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends import Target
from jaxquant.backends.pallas.gemv import call
from jaxquant.backends.pallas.gemv.kernel import assembly
from jaxquant.replace.primitive import lowering
from tests.backends import offline

A100 = Target("cuda", "NVIDIA A100-SXM4-80GB")
_JUNK = 0xFFFFFFFF
# Array i begins at (i + 1) << _APART, so no offset of 32 bits by 32 that is in error finds another.
_APART = 56


def _real(x):
    return x.astype(np.uint32).view(np.float32).astype(np.float64)


def _bits(x):
    return np.asarray(x).astype(np.float32).view(np.uint32)


def _halves(x):
    return np.stack([_real(x << 16), _real(x & 0xFFFF0000)], -1)


def _pair(x):
    """Two float64 values, each rounded once to bfloat16."""
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 8)
    halves = _bits(np.rint(x / unit) * unit) >> 16
    return halves[..., 0] | halves[..., 1] << 16


def _lop3(a, b, c, table):
    rows = (i for i in range(8) if table[0] >> i & 1)
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows]
    return functools.reduce(np.bitwise_or, terms)


def _prmt(a, b, selector):
    assert not (selector & 0x8888).any(), "the top bit of a nibble would spread a sign"
    pool = b << 32 | a
    return sum((pool >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def _mma(a, b, c):
    """Lane 4g + t has terms 2t, 2t + 1 and those 8 later: of rows g and g + 8, and of column g."""
    a0, a1, a2, a3, b0, b1 = (_halves(x).reshape(-1, 8, 8) for x in (*a, *b))
    left = np.block([[a0, a2], [a1, a3]])
    product = left @ np.concatenate([b0, b1], 2).swapaxes(1, 2)
    results = []
    for i, before in enumerate(c):
        exact = product[:, 8 * (i // 2) :][:, :8, i % 2 :: 2].ravel() + _real(before)
        bits = _bits(exact)
        results.append(bits - (np.isfinite(_real(bits)) & (np.abs(_real(bits)) > np.abs(exact))))
    return results


def _on_floats(fn):
    return lambda *operands: _bits(fn(*map(_real, operands)))


_OPERATIONS = {
    "mov.b32": lambda a: a,
    "mov.u32": lambda a: a,
    "and.b32": np.bitwise_and,
    "and.pred": np.bitwise_and,
    "shr.u32": np.right_shift,
    "shl.b32": np.left_shift,
    "add.u32": np.add,
    "sub.u32": np.subtract,
    "mul.lo.u32": np.multiply,
    "mul.hi.u32": lambda a, b: a * b >> 32,
    "min.u32": np.minimum,
    "max.u32": np.maximum,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "mad.wide.u32": lambda a, b, c: a * b + c,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "selp.b32": lambda a, b, choice: np.where(choice, a, b),
    "setp.eq.u32": np.equal,
    "setp.ne.u32": np.not_equal,
    "setp.lt.u32": np.less,
    "setp.lt.s32": lambda a, b: a.astype(np.int32) < b.astype(np.int32),
    "add.f32": _on_floats(np.add),
    "mul.f32": _on_floats(np.multiply),
    "neg.f32": _on_floats(np.negative),
    "rcp.rn.f32": _on_floats(np.reciprocal),
    "fma.rn.f32": _on_floats(lambda a, b, c: a * b + c),
    "fma.rn.bf16x2": lambda a, b, c: _pair(_halves(a) * _halves(b) + _halves(c)),
    "cvt.rn.bf16x2.f32": lambda high, low: _pair(np.stack([_real(low), _real(high)], -1)),
    "cvt.f32.f16": lambda a: _bits(a.astype(np.uint16).view(np.float16)),
    "cvt.rni.s32.f32": lambda a: np.rint(_real(a)).astype(np.int32),
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": _mma,
    **{
        f"cvt.rn.f32.{letter}{bits}": lambda a, kind=f"{kind}{bits}": _bits(a.astype(kind))
        for letter, kind in (("s", "int"), ("u", "uint"))
        for bits in (8, 16, 32)
    },
}


class _Machine:
    """Each register is a vector of uint64, with an entry for each thread of the grid."""

    def __init__(self, arrays, blocks, threads, shared_words):
        self.memories = [x.reshape(-1).view(np.uint8) for x in arrays]
        self.writes = np.zeros(len(self.memories[-1]), int)
        self.block, thread = np.divmod(np.arange(blocks * threads, dtype=np.uint64), threads)
        self.values = {"%tid.x": thread, "%ctaid.x": self.block, "parts": 0 * thread}
        self.values |= {f"${i}": 0 * thread + (i + 1 << _APART) for i in range(len(arrays))}
        self.shared = np.zeros((blocks, shared_words), np.uint64)
        self.written, self.visible = np.zeros((2, blocks, shared_words), int)

    def get(self, name):
        if name[0] == "{":
            return [self.get(part) for part in name[1:-1].split(",")]
        if name not in self.values:  # A register that was never set fails here.
            number = int(name[2:], 16) if name.startswith("0f") else int(name)
            assert -(2**31) <= number < 2**32, name
            self.values[name] = np.full_like(self.block, number % 2**32)
        return self.values[name]

    def set(self, names, results):
        for name, result in zip(names.strip("{}").split(","), results, strict=True):
            result = result.astype(np.uint64)
            self.values[name] = result if name[0] == "d" else result & 0xFFFFFFFF

    def access(self, op, operands, active):
        loads, vector = op.startswith("ld"), re.search(r"\.v(\d)", op)
        register, address = operands if loads else operands[::-1]
        at = sum(map(self.get, address[1:-1].split("+")))[active].astype(np.int64)
        size, count = int(re.search(r"\d+$", op)[0]) // 8, int(vector[1]) if vector else 1
        assert not (at % (size * count)).any(), "misaligned"
        if "shared" in op:
            memory, index = self.shared, (self.block[active], at // 4)
            assert (at < 4 * memory.shape[1]).all(), "out of bounds"
            if not loads:
                np.add.at(self.written, index, 1)
            assert (self.visible if loads else self.written)[index].tolist() == [1] * len(at), (
                "race"
            )
            indices = [index]
        else:
            [which] = set((at >> _APART).tolist()) or [len(self.memories)]
            memory, at = self.memories[which - 1], at % 2**_APART
            assert which > 0 and (at + size * count <= len(memory)).all(), "out of bounds"
            assert not len(at) or loads != (which == len(self.memories)), "the wrong array"
            if not loads:
                np.add.at(self.writes, at[:, None] + np.arange(size), 1)
            memory = memory[: len(memory) // size * size].view(f"u{size}")
            indices = [at // size + i for i in range(count)]
        if not loads:
            memory[indices[0]] = self.get(register)[active]
            return
        junk = np.full_like(self.block, _JUNK)
        results = [self.values.get(name, junk).copy() for name in register.strip("{}").split(",")]
        for result, index in zip(results, indices, strict=True):
            result[active] = memory[index]
        self.set(register, results)


def run(text, arrays, blocks, threads):
    """`$i` is the address of array i. The last is the result, which is written in place."""
    lines = [line.rstrip(";") for line in text.splitlines()[1:-1] if not line.startswith(".")]
    words = int(re.search(r"\.shared .* parts\[(\d+)\]", text)[1])
    assert 4 * words <= 48 * 1024, "more shared memory than a kernel may declare"
    machine, place = _Machine(arrays, blocks, threads, words), 0
    while place < len(lines):
        guard, op, rest = re.fullmatch(r"(?:@(\w+) )?(\S+) ?(.*)", lines[place]).groups()
        active, operands = machine.get(guard or "1") != 0, rest.split(", ")
        try:
            if op == "bra.uni":
                assert active.all() or not active.any(), "threads diverge"
                place = lines.index(f"{rest}:") if active[0] else place
            elif op.startswith(("ld.", "st.")):
                machine.access(op, operands, active)
            elif op == "bar.sync":
                machine.visible = machine.written.copy()
            elif not op.endswith(":"):
                assert not guard
                with np.errstate(all="ignore"):
                    result = _OPERATIONS[op](*map(machine.get, operands[1:]))
                machine.set(operands[0], result if isinstance(result, list) else [result])
        except AssertionError as error:
            raise AssertionError(f"{error}: {lines[place]}") from None
        place += 1
    assert (machine.writes == 1).all(), "the result is not written exactly once"


@contextlib.contextmanager
def emulating(target=A100):
    """Lowers for a GPU, whose few-row kernel runs here. Yields the list of its launches' configs.

    With no `target`, lowering is left as it is.
    """
    launches = []

    def emulated(config, arrays):
        launches.append(config)
        text, shape = assembly(config, [*arrays, "result"]), (config.batch, config.m, config.n)

        def on_host(*inputs):
            result = np.zeros(shape, config.dtype)
            inputs = [np.array(x, order="C") for x in inputs]
            run(text, [*inputs, result], math.prod(config.grid), 32 * config.tiles.warps)
            return result

        result = jax.ShapeDtypeStruct(shape, config.dtype)
        return jax.pure_callback(on_host, result, *map(jnp.asarray, arrays.values()))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(call, "run", emulated))
        stack.enter_context(offline.present((8, 0)))
        if target:
            stack.enter_context(mock.patch.object(lowering, "lowering_target", lambda *_: target))
        yield launches

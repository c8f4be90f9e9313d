"""Decodes packed codes and their scales in registers, to bfloat16 for wgmma."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from jaxquant.formats import Integer, Vectors, scales
from jaxquant.formats.elements import Element


def can_decode(element: Element) -> bool:
    whole_bytes = element in scales.FP8 or (isinstance(element, Integer) and element.bits == 8)
    return whole_bytes or (element.bits == 4 and not isinstance(element, Vectors))


def decode(element: Element, codes: jax.Array, simulated: bool) -> tuple[list[jax.Array], float]:
    """Of uint8, the levels or those of the low and the high nibbles, and their unit."""
    if element in scales.FP8:
        values = lax.bitcast_convert_type(codes, scales.FP8[element])  # type: ignore[index]
        return [values.astype(jnp.float32).astype(jnp.bfloat16)], 1
    if isinstance(element, Integer) and element.bits == 8:
        if element.signed:
            return [codes.astype(jnp.int8).astype(jnp.bfloat16)], 1
        return [(codes ^ 0x80).astype(jnp.int8).astype(jnp.bfloat16) + 128], 1
    if isinstance(element, Integer):
        return _integers_times_16(codes, element.signed), 1 / 16
    if simulated:  # The interpreter runs no assembly.
        nibbles = codes & 15, codes >> 4
        return [element.decode(x, jnp.float32).astype(jnp.bfloat16) for x in nibbles], 1  # type: ignore[union-attr]
    return list(_looked_up(codes, table_of(element))), 1


def _integers_times_16(codes: jax.Array, signed: bool) -> list[jax.Array]:
    """Masks alone, which work on two entries at once, in place of shifts and conversions."""
    words = codes.astype(jnp.uint16)

    def masked(mask: int, pattern: int) -> jax.Array:
        return lax.bitcast_convert_type((words & mask) ^ pattern, jnp.bfloat16)

    # 0x4500 + n is 2048 + 16·n, and flipping a code's sign bit adds 8 to it. 0x4300 + n is
    # 128 + n up to n = 128, which leaves room for a high nibble's top bit only by itself.
    high, top = masked(0x70, 0x4300), masked(0x80, 0x4300)
    if signed:
        return [masked(0x0F, 0x4508) - 2176, high - top]
    return [masked(0x0F, 0x4500) - 2048, high + (top - 256)]


@functools.cache
def table_of(element: Any) -> np.ndarray:
    """The 16 levels of a 4-bit element, as bfloat16."""
    with jax.ensure_compile_time_eval():
        levels = element.decode(np.arange(16, dtype=np.uint8), jnp.float32)
    return np.asarray(levels).astype(jnp.bfloat16)


def lookup_assembly(table: np.ndarray) -> str:
    """PTX from two bytes in $2 to two levels of their low nibbles in $0, and of the high in $1.

    `prmt` picks four of eight bytes by four nibbles. So each byte of the levels takes one for
    either half of the table, and one to choose between the halves.
    """
    lines = [
        ".reg .b32 codes, place, half, first, second, low, high",
        "cvt.u32.u16 codes, $2",
        "and.b32 place, codes, 0x7777",
        "shr.u32 half, codes, 1",
        "lop3.b32 half, half, 0x4444, 0x3210, 0xEA",  # (half & 0x4444) | 0x3210
    ]
    bits = table.view(np.uint16)
    for name, plane in ("low", bits & 255), ("high", bits >> 8):
        a, b, c, d = map(hex, plane.astype(np.uint8).view("<u4").tolist())
        lines += [
            f"prmt.b32 first, {a}, {b}, place",
            f"prmt.b32 second, {c}, {d}, place",
            f"prmt.b32 {name}, first, second, half",
        ]
    lines += ["prmt.b32 $0, low, high, 0x6240", "prmt.b32 $1, low, high, 0x7351"]
    return "{\n" + "".join(f"{line};\n" for line in lines) + "}"


def _looked_up(codes: jax.Array, table: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """11 operations for four codes. A tree of selections would take 76."""
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(codes.shape, np.dtype(jnp.bfloat16), layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=(result, result))
    def look_up(_: Any, x: Any) -> tuple[Any, ...]:
        half, word = (ir.IntegerType.get_signless(bits) for bits in (16, 32))
        pair, levels = ir.Type.parse("!llvm.struct<(i32, i32)>"), ir.Type.parse("vector<2xbf16>")
        planes = [np.empty(x.registers.shape, object) for _ in range(2)]
        for index, register in np.ndenumerate(x.registers):
            two = vector.extract(vector.bitcast(ir.VectorType.get([1], half), register), [], [0])
            words = llvm.inline_asm(pair, [two], lookup_assembly(table), "=r,=r,h")
            for i, plane in enumerate(planes):
                plane[index] = llvm.bitcast(levels, llvm.extractvalue(word, words, [i]))
        return tuple(
            mgpu.FragmentedArray(_registers=plane, _layout=x.layout, _is_signed=None)
            for plane in planes
        )

    return look_up(codes)


def column(ref: Any, index: jax.Array, simulated: bool) -> jax.Array:
    """`ref[:, index]`, laid out as the rows of an accumulator. Pallas has no strided load."""
    if simulated:
        return ref[:, index]
    layout = plgpu.Layout.WGMMA.reduce(1)
    reads: Any = {"write": False} if jax.__version_info__ >= (0, 12) else {}

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**reads), plgpu.Layout.WG_SPLAT(())),
        return_type=plgpu.ShapeDtypeStruct(ref.shape[:1], ref.dtype, layout=layout),
    )
    def load(_: Any, source: Any, index: Any) -> Any:
        place = arith.index_cast(ir.IndexType.get(), index.registers.item())
        zero = mgpu.c(0, ir.F32Type.get())
        rows = mgpu.FragmentedArray.splat(zero, ref.shape[:1], layout.to_mgpu())
        return rows.foreach(
            lambda _, row: memref.load(source, [*row, place]),
            create_array=True,
            is_signed=False if ref.dtype == jnp.uint8 else None,
        )

    return load(ref, index)

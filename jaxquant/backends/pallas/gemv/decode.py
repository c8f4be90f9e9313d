"""PTX that decodes a format in registers: its codes to bfloat16, and its parameters to float32.

A *word* is 32 bits of packed codes, and a *pair* is a register of two bfloat16 *levels* (unscaled
values). Decoding takes whichever codes are cheapest to put in one pair, and `order` says which.
Every level comes out times a power of two, its `unit`, which costs nothing.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.pallas.gemv.ptx import Ptx, twice
from jaxquant.formats import Codebook, Float, Format, Integer
from jaxquant.formats.elements import Element

# Truth tables of `lop3`, which computes any function of the bits of a, b and c.
_AND_XOR, _AND_OR, _NOT_AND_OR = 0x6A, 0xEA, 0xAE  # (a & b) ^ c, (a & b) | c, (~a & b) | c
NEGATIVE_ZERO = twice(-0.0)


def by_table(element: Element) -> bool:
    """Whether levels are looked up, and not computed from their bits."""
    special = isinstance(element, Float) and element.bits == 4 and element.specials != "finite"
    return special or isinstance(element, Codebook)


def order(element: Element) -> list[tuple[int, int]]:
    """The places, within a word, of the two codes of each pair."""
    half = 16 // element.bits
    return [(2 * i, 2 * i + 1) if by_table(element) else (i, i + half) for i in range(half)]


@functools.cache
def tables(element: Float | Codebook, unit: float, rounded: bool) -> np.ndarray:
    """The bytes of bfloat16 tables that add up to the levels. If `rounded`, there is only one.

    A table of 16 has all its low bytes first.
    """
    with jax.ensure_compile_time_eval():
        rest = np.array(element.decode(jnp.arange(2**element.bits), jnp.float32)) * np.float32(unit)
    planes: list[np.ndarray] = []
    while not planes or (rest.any() and not rounded and len(planes) < 3):
        planes.append(rest.astype(jnp.bfloat16))
        with np.errstate(invalid="ignore"):
            rest = np.nan_to_num(rest - planes[-1].astype(np.float32))
    pairs = np.stack(planes).view(np.uint8).reshape(len(planes), -1, 2)
    return (pairs.swapaxes(1, 2) if element.bits == 4 else pairs).reshape(len(planes), -1)


def excess(element: Integer) -> int:
    """How far the value that `integers` first builds from a code is above that code."""
    return 128 + 8 * element.signed if element.bits == 4 else -128 * (not element.signed)


def integers(p: Ptx, word: str, element: Integer, unit: float, bias: str | int) -> list[str]:
    """Decodes a word to pairs times `unit`, plus `bias`, which cancels `excess` and a zero point.

    The mantissa of bfloat16's 128 has steps of 1, so a mask makes 128 + n with no conversion.
    """
    base, one = twice(128 * unit), twice(1)
    shifted = [word] + [p("shr.u32", word, bits) for bits in range(element.bits, 16, element.bits)]
    if element.bits == 4:  # Flipping a code's sign bit adds 8 to it.
        base |= 0x00080008 * element.signed
        return [p.fma_pairs(p("lop3.b32", x, 0xF000F, base, _AND_XOR), one, bias) for x in shifted]
    # The eighth bit falls on the exponent, which must be even, and makes 256 of 128.
    assert not base & 0x80
    pairs = []
    for x in shifted:
        low = p("lop3.b32", x, 0x007F007F, base, _AND_OR)
        top = p("lop3.b32", x, 0x00800080, base, _AND_OR if element.signed else _NOT_AND_OR)
        pairs.append(p.fma_pairs(top, twice(-1), low))
    return pairs if bias == NEGATIVE_ZERO else [p.fma_pairs(x, one, bias) for x in pairs]


def floats(p: Ptx, word: str, element: Float, unit: float) -> list[str]:
    """Moves each code's fields to bfloat16's, subnormals too, and then corrects the exponent."""
    shift, placed = 7 - element.mantissa, []
    fields = ((1 << element.bits - 1) - 1 << shift) * 0x10001
    if element.bits == 4:  # One multiplication copies a nibble to its fields, and to the sign.
        for x in word, p("shr.u32", word, 8):
            for low in 0, 4:
                nibbles = p("and.b32", x, 0xF000F << low)
                copies = p("mul.lo.u32", nibbles, (1 << shift) + (1 << 12) >> low)
                placed.append(p("and.b32", copies, fields | NEGATIVE_ZERO))
    else:
        for x in p("shl.b32", word, 8), word:
            size = p("and.b32", p("shr.u32", x, 8 - shift), fields)
            placed.append(p("lop3.b32", x, NEGATIVE_ZERO, size, _AND_OR))
    if element.specials != "finite":
        # An addition carries into the sign of each byte above `last`. One NaN spoils a whole sum.
        last = {"fn": 126, "ieee": 127 - 2**element.mantissa, "fnuz": 0}[element.specials]
        above = p("add.u32", p("and.b32", word, 0x7F7F7F7F), (127 - last) * 0x01010101)
        above = above if last else p("lop3.b32", above, word, 0, _NOT_AND_OR)
        finite = p("setp.eq.u32", p("and.b32", above, 0x80808080), 0)
        placed[0] = p("selp.b32", placed[0], twice(np.nan), finite)
    factor = twice(2.0 ** (126 + element.min_exponent) * unit)
    return [p.fma_pairs(x, factor, NEGATIVE_ZERO) for x in placed]


def from_16_levels(p: Ptx, word: str, table: list[list[str]]) -> list[str]:
    """Looks up a word's 4-bit codes in registers. `prmt` picks from 8 bytes, so 16 take three."""
    place = p("and.b32", word, 0x77777777)
    side = p("lop3.b32", p("shr.u32", word, 1), 0x44444444, 0x32103210, _AND_OR)
    pairs = []
    for at, which in (place, side), (p("shr.u32", place, 16), p("shr.u32", side, 16)):
        low, high = (
            p("prmt.b32", p("prmt.b32", a, b, at), p("prmt.b32", c, d, at), which)
            for a, b, c, d in table
        )
        pairs += [p("prmt.b32", low, high, 0x5140), p("prmt.b32", low, high, 0x7362)]
    return pairs


def from_256_levels(p: Ptx, word: str, table: str, plane: int) -> list[str]:
    """Looks up a word's 8-bit codes in a table in global memory, at the address `table`."""
    codes = (p("prmt.b32", word, 0, 0x4440 + byte) for byte in range(4))
    places = (p("mad.wide.u32", code, 2, table) for code in codes)
    return p.joined([p("ld.global.nc.u16", f"[{at}+{512 * plane}]") for at in places], 2)


def _as_float(p: Ptx, bits: str, dtype: np.dtype) -> str:
    """Converts a stored parameter, in the low bits of a register, to float32."""
    if dtype == jnp.float8_e8m0fnu:  # The least is subnormal. 0·x + x makes the greatest NaN.
        value = p("max.u32", p("shl.b32", bits, 23), 1 << 22)
        return p("fma.rn.f32", value, 0.0, value)
    if dtype == jnp.float8_e4m3fn:
        half = p("mad.lo.u32", p("and.b32", bits, 0x80), 128, p("shl.b32", bits, 7))
        finite = p("setp.ne.u32", p("and.b32", bits, 0x7F), 0x7F)
        return p("mul.f32", p("cvt.f32.f16", p("selp.b32", half, 0x7E00, finite)), 256.0)
    if dtype in (jnp.float16, jnp.float8_e5m2):
        return p("cvt.f32.f16", p("shl.b32", bits, 16 - 8 * dtype.itemsize))
    if dtype in (jnp.float32, jnp.bfloat16):
        return p("shl.b32", bits, 32 - 8 * dtype.itemsize)
    return p(f"cvt.rn.f32.{'s' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}", bits)


def parameter(p: Ptx, format: Format, name: str, bits: str, dtype: np.dtype) -> dict[str, str]:
    """The float32 values that one stored parameter holds, by their names in a `Grid`."""
    if name == "scale" and format.shares_byte:
        parts = {"scale": p("and.b32", bits, 15), "offset": p("shr.u32", bits, 4)}
        return {part: _as_float(p, x, dtype) for part, x in parts.items()}
    value = _as_float(p, bits, dtype)
    return {name: p("rcp.rn.f32", value) if name == "outer" and format.divided else value}


def has_offset(format: Format) -> bool:
    """Whether `block` returns an offset. Levels with it added would not be exact in bfloat16."""
    shift = format.integer and format.integer.shift
    return bool(shift or (format.offset and format.offset.dtype != "code"))


def block(p: Ptx, format: Format, values: Mapping[str, str]) -> tuple[str, str | None, str | None]:
    """A block's scale, zero point and offset, such that `x = (code − zero)·scale + offset`."""
    scale, given = values.get("scale") or p("mov.b32", 1.0), values.get("offset")
    scale = p("mul.f32", scale, values["outer"]) if "outer" in values else scale
    kind, integer = format.offset and format.offset.dtype, format.integer
    zero, offset = (given, None) if kind == "code" else (None, given)
    if given and format.superblocks:
        offset = p("neg.f32", p("mul.f32", given, values["outer_offset"]))
    elif given and integer and kind == "s32":
        offset = p("mul.f32", p("mul.f32", given, -(2.0**-integer.point)), scale)
    if integer and integer.shift:
        offset = p("fma.rn.f32", scale, integer.shift * 2.0**-integer.point, offset or 0.0)
    return scale, zero, offset

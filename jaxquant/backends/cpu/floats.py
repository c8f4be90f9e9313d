"""Converting the float types that LLVM has no arithmetic for."""

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.cpu.ir import F32, I8, I16, U16, U32, IrValue, type_of
from jaxquant.formats import Float, scales

F16, BF16 = np.dtype(np.float16), np.dtype(jnp.bfloat16)
# Adding this leaves the nearest integer in a float32's low bits.
MAGIC = 1.5 * 2**23
FP8 = {np.dtype(dtype): element for element, dtype in scales.FP8.items()}


def half_unit(element: Float) -> float | None:
    """The factor that corrects the result of `as_halves`, or None if that cannot take this type."""
    fits = element.specials in (("ieee",) if element.exponent == 5 else ("finite", "fn"))
    return 2.0 ** (element.min_exponent + 14) if fits else None


def as_halves(codes: IrValue, element: Float) -> IrValue:
    """Moves the fields of small floats, one to a byte, into float16, which hardware converts."""
    spare, wide = 5 - element.exponent, codes.view(I8).cast(I16)
    half = wide << (8 - spare) if element.bits == 8 else (wide << (16 - element.bits)) >> spare
    # The shift that aligns the significands leaves copies of the sign, which are cleared.
    half &= 0x8000 | 0x7FFF >> spare
    if element.specials == "fn":  # Only the top code carries into the bits that were cleared.
        carry = (half + (1 << (10 - element.mantissa))) & (0x8000 >> spare)
        half |= carry if spare == 1 else carry * (2**spare - 1)
    return half.view(F16)


def convert(x: IrValue, dtype: np.dtype) -> IrValue:
    """As `astype`, to any type but fp8."""
    f, half = x.f, f"<{x.lanes} x half>" if x.lanes else "half"
    if x.dtype == dtype:
        return x
    if x.dtype in FP8:
        element = FP8[x.dtype]
        return convert(convert(as_halves(x, element), F32) * half_unit(element), dtype)
    if x.dtype == F16:
        cast = f.emit(f"bitcast {x} to {half}", F16).text
        wide = f.emit(f"fpext {half} {cast} to {type_of(F32, x.lanes)}", F32, x.lanes)
        return convert(wide, dtype)
    if x.dtype == BF16:
        return convert((x.view(U16).cast(U32) << 16).view(F32), dtype)
    if dtype == F16:
        cast = f.emit(f"fptrunc {x.cast(F32)} to {half}", F16).text
        return f.emit(f"bitcast {half} {cast} to {type_of(F16, x.lanes)}", F16, x.lanes)
    if dtype == BF16:
        bits = (x := x.cast(F32)).view(U32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return x.equals(x).where(rounded, 0x7FC0).cast(U16).view(dtype)
    return x.cast(dtype)

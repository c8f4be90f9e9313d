"""CPU kernels for the spec `exact`: cutting rows into bands of bits, and summing wide integers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.backends.cpu.ir import I8, I32, I64, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.tracing import traced
from jaxquant.multiword import Moduli, exact
from jaxquant.multiword.limbs import limb_count

Residues = Callable[[Sequence[IrValue], Moduli], Iterable[IrValue]]


def _near(f: Function, plane: Any) -> Pointer:
    """One row of a plane. Whole planes lie a power of two apart, and would share cache sets."""
    return f.buffer("near") + f.size("near_bytes") * plane


def _room(code: Moduli, length: int) -> dict[str, Any]:
    stride = round_up(length, 2 * LINE) + LINE
    return {"near": Scratch(code.count * stride), "near_bytes": stride}


@routine
def _band(f: Function, residues: Residues, code: Moduli, dtype: np.dtype, width: int) -> None:
    """A phase, whose units are rows."""
    k, zero = f.size("k"), f.constant(0, I32, f.lanes)
    for row in f.loop(f.size("stop"), start=f.size("start")):
        position = (f.buffer("positions") + 4 * row).load(I32)
        for term in f.whole_vectors(k):
            at = row * k + term
            x = (f.buffer("values") + dtype.itemsize * at).load(dtype, f.lanes)
            limbs = traced(exact.band_limbs, x, position, width=width)
            limbs += [zero] * (limb_count(code.bits) - len(limbs))
            for i, plane in enumerate(residues(limbs, code)):
                (_near(f, i) + term).store(plane)
        for j in f.loop(code.count):
            f.copy(f.buffer("planes") + (f.size("plane_bytes") * j + row * k), _near(f, j), k)


def band(
    isa: Isa, residues: Residues, code: Moduli, values: jax.Array, start: jax.Array, width: int
) -> jax.Array:
    """For real rows of at least a vector."""
    k, planes = values.shape[-1], jax.ShapeDtypeStruct((code.count, *values.shape), I8)
    given = {"values": values, "positions": start, "k": k, "plane_bytes": values.size}
    phase = Phase(_band(isa, residues, code, np.dtype(values.dtype), width), values.size // k)
    return launch([phase], given | _room(code, k) | {"planes": planes}, planes.size)["planes"]


@routine
def _accumulate(f: Function, code: Moduli) -> None:
    """A phase, whose units are the rows of the result."""
    n, held = f.size("n"), range(code.wide_digits(exact.DIGIT_BITS))
    for row in f.loop(f.size("stop"), start=f.size("start")):
        for j in f.loop(code.count):
            f.copy(_near(f, j), f.buffer("digits") + (f.size("plane_bytes") * j + row * n), n)
        for column in f.whole_vectors(n):
            at = row * n + column
            digits = [(_near(f, i) + column).load(I8, f.lanes) for i in range(code.count)]
            total = [(f.buffer(f"old{i}") + 8 * at).load(I64, f.lanes) for i in held]
            for i, x in enumerate(traced(exact.accumulated, total, digits, code=code)):
                (f.buffer(f"new{i}") + 8 * at).store(x)


def accumulate(
    isa: Isa, code: Moduli, total: Sequence[jax.Array], digits: jax.Array
) -> list[jax.Array]:
    """For rows of at least a vector."""
    size, n = total[0].size, total[0].shape[-1]
    given: dict[str, Any] = {"digits": digits, "n": n, "plane_bytes": size, **_room(code, n)}
    for i, x in enumerate(total):
        given |= {f"old{i}": x, f"new{i}": jax.ShapeDtypeStruct(x.shape, I64)}
    return list(launch([Phase(_accumulate(isa, code), size // n)], given, digits.size).values())

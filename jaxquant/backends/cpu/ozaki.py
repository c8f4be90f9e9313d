"""Ozaki's passes on a CPU: plans the calls of `ozaki_passes`, and multiplies int8 planes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Job, Quantized
from jaxquant.backends.common.ozaki import Passes, Split
from jaxquant.backends.common.products import Products
from jaxquant.backends.cpu import ozaki_passes, ozaki_small, product
from jaxquant.backends.cpu.ir import BOOL, F32, F64, I8, I32, I64, Routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.operands import FloatRows, Values, loaded
from jaxquant.backends.cpu.views import FLOATS, kind_of, view_of
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction, Shape
from jaxquant.formats import Format, Grid, Integer
from jaxquant.multiword import Moduli, OzakiConfig, guard, rows

_BYTES, _ONE = Format(Integer(8)), np.ones((1, 1, 1), F32)


def _product(
    isa: Isa, c: Contraction, lhs: jax.Array, rhs: jax.Array, epilogue: Any, scale: Any = _ONE
) -> jax.Array:
    """Multiplies int8 operands. `epilogue` finds `scale` on the rows, `1 / scale` on the weight."""
    matrices = c.matrix(lhs, 0), c.matrix(rhs, 1)
    sides = [Quantized(_BYTES, x, Grid(jnp.asarray(scale)), True) for x in matrices]
    side = product.weight_side(c, *sides)
    sides[side] = dataclasses.replace(sides[side], params=Grid(jnp.asarray(1 / scale)))
    return product.multiply(isa, [Job(c, *sides)], epilogue)[0]


@dataclasses.dataclass(frozen=True)
class ByteProducts(Products):
    """Multiplies two int8 planes, slices or residues of the operands, into int32."""

    isa: Isa

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        c = dataclasses.replace(c, dtype=I32)
        return _product(self.isa, c, lhs, rhs, ozaki_passes.unchanged)


@dataclasses.dataclass(frozen=True)
class CpuPasses(Passes):
    """Ozaki's passes as CPU kernels. XLA takes complex splits, and rows shorter than a vector."""

    isa: Isa

    def whole(
        self, lhs: jax.Array, rhs: jax.Array, second: OzakiConfig | None
    ) -> guard.Attempts | None:
        if not ozaki_small.applies(self.c, self.config, lhs.dtype, rhs.dtype):
            return None
        return ozaki_small.multiply(self.isa, self.c, self.config, second, lhs, rhs)

    def split(self, values: jax.Array, side: int) -> Split:
        isa, config, (batch, m, k) = self.isa, self.config, self.inner.shape(side)
        if values.dtype not in FLOATS or k < isa.lanes:
            return super().split(values, side)
        view, padded = view_of(self.c, values, side), round_up(k, isa.lanes)
        given, one = loaded(isa, FloatRows(view), padded), jax.ShapeDtypeStruct((), F32)
        sizes = jax.eval_shape(functools.partial(guard.magnitudes, config=config), one, one).dtype
        types = {"exponent": I32, "finite": BOOL} | dict.fromkeys(guard.Bounds._fields, F32)
        given |= {name: jax.ShapeDtypeStruct((batch, m, 1), t) for name, t in types.items()}
        given["planes"] = jax.ShapeDtypeStruct((config.code.count, batch, m, k), I8)
        given["magnitudes"] = jax.ShapeDtypeStruct((batch, m, k), sizes)
        given |= {"m": m, "k": k, "padded": padded, "plane_bytes": values.size}
        routine, units = ozaki_passes.split(isa, kind_of(view), config), -(-m // given["height"])
        found = launch([Phase(routine, batch * units)], given, config.code.count * values.size)
        bounds = guard.Bounds(*map(found.get, guard.Bounds._fields)) if config.precision else None  # type: ignore[arg-type]
        measured = rows.RowScaling(found["exponent"], found["finite"])
        return Split((found["planes"],), measured, bounds, found.get("magnitudes"))

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        code, c = self.config.code, self.inner
        if not isinstance(code, Moduli) or c.k > MAX_EXACT_TERMS:
            return super().multiply(lhs, rhs)
        moduli = np.repeat(np.array(code.moduli, F32), len(lhs[0])).reshape(-1, 1, 1)
        lhs, rhs = (x.reshape(len(moduli), -1, c.k) for x in (lhs, rhs))
        stacked = Contraction(lhs.shape, rhs.shape, c.dimension_numbers, I8)
        digits = _product(self.isa, stacked, lhs, rhs, ozaki_passes.reduced, moduli)
        return digits.reshape(-1, *c.out_shape)

    def _by_rows(self, routine: Routine, given: Values, planes: Shape) -> list[jax.Array]:
        """Launches a routine that buffers one row of each plane. `planes` is the stack's shape."""
        size, length = math.prod(planes[1:]), planes[-1]
        stride = round_up(length, 2 * LINE) + LINE
        given |= {"near": Scratch(planes[0] * stride), "near_bytes": stride}
        given |= {"length": length, "plane_bytes": size}
        return list(launch([Phase(routine, size // length)], given, planes[0] * size).values())

    def band(self, values: jax.Array, start: jax.Array, width: int) -> list[jax.Array]:
        if values.dtype not in (F32, F64) or self.c.k < self.isa.lanes:
            return super().band(values, start, width)
        planes = jax.ShapeDtypeStruct((self.config.code.count, *values.shape), I8)
        given = {"values": values, "positions": start, "planes": planes}
        routine = ozaki_passes.band(self.isa, self.config.code, np.dtype(values.dtype), width)
        return self._by_rows(routine, given, planes.shape)

    def accumulate(self, total: Sequence[jax.Array], digits: jax.Array) -> list[jax.Array]:
        if digits.shape[-1] < self.isa.lanes:
            return super().accumulate(total, digits)
        given: Values = {"digits": digits}
        for i, x in enumerate(total):
            given |= {f"old{i}": x, f"new{i}": jax.ShapeDtypeStruct(x.shape, I64)}
        routine = ozaki_passes.accumulate(self.isa, self.config.code)
        return self._by_rows(routine, given, digits.shape)

    def magnitude(self, lhs: Any, rhs: Any) -> jax.Array:
        if lhs.dtype != I8 or self.c.k > MAX_EXACT_TERMS:
            return super().magnitude(lhs, rhs)
        return _product(self.isa, dataclasses.replace(self.inner, dtype=F32), lhs, rhs, None)

    def join(self, digits: Sequence[jax.Array], lhs: Split, rhs: Split) -> jax.Array:
        config, dtype, (batch, m, n) = self.config, np.dtype(self.c.dtype), self.inner.out_shape
        if dtype.kind == "c" or dtype.itemsize < 4 or n < self.isa.lanes:
            return super().join(digits, lhs, rhs)
        given = {"m": m, "n": n, "plane_bytes": batch * m * n, "digits": digits[0]}
        given["out"] = jax.ShapeDtypeStruct(self.c.out_shape, dtype)
        if config.precision:
            given["magnitude"] = self.magnitude(lhs.magnitudes, rhs.magnitudes)
        for name, x in ("lhs", lhs), ("rhs", rhs):
            arrays, tree = jax.tree.flatten((x.rows.outward(config), x.rows.exponent, x.bounds))
            given |= {f"{name}{i}": array for i, array in enumerate(arrays)}
        types = tuple(np.dtype(x.dtype) for x in arrays)
        phase = Phase(ozaki_passes.join(self.isa, config, dtype, tree, types), batch * m)
        return launch([phase], given, config.code.digits * batch * m * n)["out"]

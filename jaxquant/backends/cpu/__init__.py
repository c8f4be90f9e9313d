"""The backend "cpu": vector kernels that are generated from a format's record, and run by XLA."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import (
    TOO_SMALL,
    Declined,
    Floats,
    Job,
    Kernel,
    Operand,
    Quantized,
    Target,
)
from jaxquant.backends.common.attention import Attention
from jaxquant.backends.cpu import (
    attention,
    compiler,
    depthwise,
    ffi,
    operands,
    ozaki_small,
    product,
)
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.ozaki import CpuPasses
from jaxquant.backends.cpu.rounding import Rounding, outside_values, rounding_for
from jaxquant.backends.cpu.views import FLOATS, view_of
from jaxquant.backends.xla import Xla
from jaxquant.contraction import Contraction
from jaxquant.formats import packing
from jaxquant.multiword import OzakiConfig

# "auto" leaves to XLA what reads fewer entries than these, counting 16 multiplications as one.
_LEAST_WORK, _LEAST_OZAKI_WORK = 2**15, 2**17


def _too_small(c: Contraction, least: int = _LEAST_WORK) -> str | None:
    (batch, m, k), n = c.matrix_shape(0), c.matrix_shape(1)[1]
    return TOO_SMALL if batch * k * (m + n + m * n / 16) < least else None


def isa_for(c: Contraction | None, target: Target) -> Isa | Declined:
    """The instruction set to use, or why no kernel can be."""
    if target.platform != "cpu":
        return Declined(f"the CPU kernels do not run on {target.platform}")
    if target.portable:
        return Declined("an exported program cannot call kernels that live in this process")
    if target.partitioned:
        return Declined(
            "a kernel cannot be split over the devices of a jit, only run inside shard_map"
        )
    if c and not c.is_concrete:
        return Declined("its shapes are symbolic")
    version = ffi.minor_version()
    return version if isinstance(version, Declined) else compiler.chosen_isa()


def _weight_side(c: Contraction, lhs: Operand, rhs: Operand) -> int:
    """It never depends on which side is prepared, so that preparing one changes no bit."""
    if lhs.format is None or rhs.format is None:
        return int(lhs.format is None)
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    windows = isinstance(lhs, Floats) and lhs.source is not None
    return int(windows or not (n < m and n <= product.ROWS_WITHOUT_PANELS))


def _quantize(isa: Isa, c: Contraction, side: int, rounding: Rounding, x: Floats) -> Quantized:
    view = view_of(c, x.values, side, x.source)
    return operands.quantize(isa, rounding, view, x, c.matrix(x.values, side))


def _quantized(isa: Isa, c: Contraction, side: int, x: Operand) -> Quantized:
    """Rounded in a step of its own, by XLA if no kernel can."""
    if isinstance(x, Quantized):
        return x
    if isinstance(rounding := rounding_for(x, c.matrix_shape(side)), Declined):
        return Xla().quantizer(c, side, x, Target("cpu")).run(x)
    return _quantize(isa, c, side, rounding, x)


def _rows(isa: Isa, c: Contraction, side: int, x: Operand) -> product.FloatRows | Quantized:
    """Floats are rounded within the product where that can be."""
    if isinstance(x, Quantized):
        return x
    view = view_of(c, x.values, side, x.source)
    if x.format is None:
        return product.FloatRows(view, None, {})
    rounding = rounding_for(x, c.matrix_shape(side))
    if isinstance(rounding, Declined) or (rounding.block or 1).bit_count() > 1:
        return _quantized(isa, c, side, x)
    outside = outside_values(rounding, c.matrix(x.values, side), x.given)
    scalars = {name for name, value in x.given.arrays().items() if np.size(value) == 1}
    alike = c.matrix_shape(side)[0] == 1 or outside.keys() <= scalars
    return product.FloatRows(view, rounding, outside, alike and not rounding.inside)


def _parts(isa: Isa, side: int, c: Contraction, *sides: Operand) -> tuple[Any, ...]:
    """What `product.plan` is told. `side` is the weight's."""
    x, w = _rows(isa, c, 1 - side, sides[1 - side]), _quantized(isa, c, side, sides[side])
    if not w.packed:
        w = dataclasses.replace(w, codes=packing.pack(w.codes, w.format.bits), packed=True)
    arithmetic = product.arithmetic_for(w.format, sides[1 - side].format, c.k)
    dtype = c.dtype if c.dtype in FLOATS else np.dtype(np.float32)
    return isa, arithmetic, c.matrix_shape(1 - side), x, w, dtype


def _multiply_all(isa: Isa, side: int, jobs: Sequence[Job]) -> list[jax.Array]:
    results = product.multiply_all(isa, [product.plan(*_parts(isa, side, *job)) for job in jobs])
    pairs = zip(jobs, results, strict=True)
    return [_in_order(job.c, result, (0, 2 - side, 1 + side)) for job, result in pairs]


def _multiply(isa: Isa, side: int, c: Contraction, *sides: Operand) -> jax.Array:
    _, _, shape, x, w, dtype = parts = _parts(isa, side, c, *sides)
    n = c.matrix_shape(side)[1]
    narrow = (
        isinstance(x, product.FloatRows) and dtype != jnp.float64 and not product.is_wide(sides)
    )
    if narrow and depthwise.applies(isa, x, w.format, shape, n):
        result = depthwise.multiply(isa, shape, x, w, dtype)
        return _in_order(c, result, (1 + side, 2 - side, 0))
    return _in_order(c, product.multiply(*parts), (0, 2 - side, 1 + side))


def _in_order(c: Contraction, result: jax.Array, groups: tuple[int, ...]) -> jax.Array:
    """Its axes are the batch (0), the lhs's rows (1) and the rhs's (2), in the order of `groups`.

    They are split first, so that XLA can cancel the transposition against the caller's.
    """
    edges = np.cumsum([0, len(c.batch(0)), len(c.free(0)), len(c.free(1))])
    axes = [axis for group in groups for axis in range(edges[group], edges[group + 1])]
    result = result.reshape([c.out_shape[axis] for axis in axes])
    return result.transpose(np.argsort(axes).tolist()).astype(c.dtype)


class Cpu:
    """A `Backend`."""

    name = "cpu"

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        if isinstance(rounding := rounding_for(x, c.matrix_shape(side)), Declined):
            return rounding
        return Kernel(functools.partial(_quantize, isa, c, side, rounding), slower=_too_small(c))

    def matmul(
        self, c: Contraction, lhs: Operand, rhs: Operand, target: Target
    ) -> Kernel | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        side = _weight_side(c, lhs, rhs)
        x, w = (lhs, rhs) if side else (rhs, lhs)
        assert w.format is not None
        if isinstance(arithmetic := product.arithmetic_for(w.format, x.format, c.k), Declined):
            return arithmetic
        if not arithmetic.exact and (c.dtype == jnp.float64 or product.is_wide((x, w))):
            return Declined("its blocks and floats are summed in float32, and these are float64")
        note = None if arithmetic.integer else "decoded to float32 in the kernel"
        rounding = isinstance(x, Floats) and x.format and rounding_for(x, c.matrix_shape(1 - side))
        finds_nans = 1 - side if isinstance(rounding, Rounding) and not rounding.inside else None
        run_all = functools.partial(_multiply_all, isa, side) if isinstance(x, Floats) else None
        run = functools.partial(_multiply, isa, side, c)
        return Kernel(run, note, _too_small(c), finds_nans, run_all)

    def attention(self, job: Attention, target: Target) -> Kernel | Declined:
        isa = isa_for(None, target)
        return isa if isinstance(isa, Declined) else attention.kernel_for(isa, job)

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> CpuPasses | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        whole = ozaki_small.applies(c, config, c.dtype)
        slower = None if whole else _too_small(c, _LEAST_OZAKI_WORK)
        return CpuPasses(c, config, target, isa, slower=slower)

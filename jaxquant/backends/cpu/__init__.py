"""The backend "cpu": vector kernels that are generated from a format's record, and run by XLA.

An operand is (batch, rows, K). An *entry* is one matrix of its batch, and a *term* is one index
along K. A *level* is a code's value before scaling, and a *grid* is a set of scales and offsets. A
kernel runs as *phases* (parallel loops), whose iterations are *units*: see `launch`.
"""

import functools

import jax
import jax.numpy as jnp

from jaxquant.backends.base import TOO_SMALL, Declined, Floats, Job, Kernel, Operand, Target
from jaxquant.backends.common.attention import Attention
from jaxquant.backends.cpu import attention, compiler, ffi, operands, ozaki_small, product
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.ozaki import ByteProducts, CpuPasses
from jaxquant.backends.cpu.rounding import Rounding, rounding_for
from jaxquant.contraction import Contraction
from jaxquant.multiword import OzakiConfig

# "auto" leaves smaller products to XLA. Work is the values read, plus 1/16 for each multiplication.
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


class Cpu:
    name = "cpu"

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        if isinstance(rounding := rounding_for(x, c.k), Declined):
            return rounding
        return Kernel(functools.partial(operands.quantized, isa, c, side), slower=_too_small(c))

    def matmul(
        self, c: Contraction, lhs: Operand, rhs: Operand, target: Target
    ) -> Kernel | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        side = product.weight_side(c, lhs, rhs)
        x, w = (lhs, rhs) if side else (rhs, lhs)
        assert w.format is not None
        if isinstance(arithmetic := product.arithmetic_for(w.format, x.format, c.k), Declined):
            return arithmetic
        if not arithmetic.exact and (c.dtype == jnp.float64 or product.is_wide((x, w))):
            return Declined("its blocks and floats are summed in float32, and these are float64")
        note = None if arithmetic.integer else "decoded to float32 in the kernel"
        rounding = isinstance(x, Floats) and x.format and rounding_for(x, c.k)
        finds_nans = 1 - side if isinstance(rounding, Rounding) and not rounding.inside else None
        run_all = functools.partial(product.multiply, isa) if isinstance(x, Floats) else None

        def run(*sides: Operand) -> jax.Array:
            return product.multiply(isa, [Job(c, *sides)])[0]

        return Kernel(run, note, _too_small(c), finds_nans, run_all)

    def attention(self, job: Attention, target: Target) -> Kernel | Declined:
        isa = isa_for(None, target)
        return isa if isinstance(isa, Declined) else attention.kernel_for(isa, job)

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> CpuPasses | Declined:
        if isinstance(isa := isa_for(c, target), Declined):
            return isa
        whole = ozaki_small.applies(c, config, c.dtype)
        slower = None if whole else _too_small(c, _LEAST_OZAKI_WORK)
        return CpuPasses(c, config, ByteProducts(target, isa), isa, slower=slower)

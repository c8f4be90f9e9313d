"""Launches the few-row kernel, as a Mosaic GPU kernel whose whole body is inline PTX."""

import functools
import math
from typing import Any

import jax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxquant.backends.pallas.gemv.config import GemvConfig
from jaxquant.backends.pallas.gemv.kernel import assembly
from jaxquant.backends.pallas.launch import Launcher


@functools.partial(jax.jit, static_argnums=0)  # So that layers of one shape are lowered once.
def run(config: GemvConfig, arrays: dict[str, jax.Array]) -> jax.Array:
    """The (batch, m, n) result, from the arrays that `assembly` names."""
    text = assembly(config, [*arrays, "result"])
    reads: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}

    @plgpu.inline_mgpu(arg_types=(*[plgpu.RefType(**reads)] * len(arrays), plgpu.RefType()))
    def inline(_: object, *refs: ir.Value) -> None:
        word = ir.IntegerType.get_signless(64)
        addresses = [llvm.ptrtoint(word, utils.memref_ptr(ref)) for ref in refs]
        kinds = "l," * len(refs) + "~{memory}"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), addresses, text, kinds, has_side_effects=True)

    def body(*refs: object) -> None:
        inline(*refs)

    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
    )
    blocks, groups = math.prod(config.grid), config.tiles.warps // 4
    options = {"num_threads": groups, "thread_name": "group", "compiler_params": params}
    result = jax.ShapeDtypeStruct((config.batch, config.m, config.n), config.dtype)
    return Launcher().on_gpu("gemv", body, blocks, [result], *arrays.values(), **options)[0]

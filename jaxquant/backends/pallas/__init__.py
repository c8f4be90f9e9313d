"""Pallas kernels, for Hopper GPUs and for TPUs.

>>> Tpu().kernels(Target("tpu", "TPU v4"))
Declined(reason='the kernels need a TPU v5e or later, not TPU v4')
"""

import dataclasses
import functools
import importlib
import itertools
import re
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxquant.backends.base import Declined, Floats, Kernel, Operand, Target
from jaxquant.backends.common.decoded import MOST_ROWS, streamed_side
from jaxquant.backends.common.int8_form import block_length
from jaxquant.backends.common.operands import Side, by_absmax, sides_of
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.routes import Route, by_blocks, by_rows, choose_route
from jaxquant.backends.pallas import weights
from jaxquant.backends.pallas.kernels import MEMORY_BOUND_ROWS, Kernels
from jaxquant.backends.pallas.multi_device import ShardedKernels, ShardedPasses
from jaxquant.backends.pallas.ozaki import KernelPasses
from jaxquant.contraction import Contraction
from jaxquant.formats import Format
from jaxquant.multiword import OzakiConfig

# With fewer terms than this, or fewer rows on both sides, a tile would be nearly all padding.
_TINY = 32
_UNTIMED = "arithmetic promises no gain over XLA here, and `tune` has not timed it"
Formats = tuple[Format | None, Format | None]


@dataclasses.dataclass(frozen=True)
class Pallas:
    """A `Backend` made of one device's kernels. Its `slower` comes from arithmetic, not timing.

    Attributes:
        insist: Whether a product takes the quantizer's kernel even where XLA's should be faster.
        interpret: Whether to simulate the device on the host.
        tiles: The fields of the device's `Tiles`, to use in place of the chosen ones.
    """

    insist: bool = False
    interpret: bool = False
    tiles: tuple[int, ...] = ()

    name: ClassVar[str]
    platform: ClassVar[str]
    package: ClassVar[str]
    # What its `device_kind` matches, in words, and the oldest jax that runs its kernels.
    kinds: ClassVar[str]
    needs: ClassVar[str]
    oldest_jax: ClassVar[tuple[int, ...]] = ()

    def kernels(self, target: Target) -> Kernels | Declined:
        """The device's kernels, or why none at all can be used for this target."""
        kind = target.device_kind
        if target.platform != self.platform and not self.interpret:
            return Declined(f"there are no kernels for {target.platform}")
        if target.partitioned and (reason := self.cannot_split(target)):
            return Declined(f"{reason}, so the kernels run only inside a shard_map of all axes")
        if kind and not self.interpret and not re.search(self.kinds, kind):
            return Declined(f"the kernels need {self.needs}, not {kind}")
        if jax.__version_info__ < self.oldest_jax:
            oldest = ".".join(map(str, self.oldest_jax))
            return Declined(f"the kernels need jax {oldest} or later, not {jax.__version__}")
        # Importing Pallas takes a while, and most programs on a CPU never need it.
        device = importlib.import_module(f"{__name__}.{self.package}")
        tiles = device.Tiles(*self.tiles) if self.tiles else None
        launch = dataclasses.replace(device.launcher(kind, self.interpret), tiles=tiles)
        simulated = dataclasses.replace(target, platform=self.platform)
        if not target.partitioned:
            return Kernels(simulated, device, launch, self.insist)
        launch = dataclasses.replace(launch, interpret=True) if self.interpret else launch
        return ShardedKernels(simulated, device, launch, self.insist)

    def cannot_split(self, target: Target) -> str | None:
        """Why the kernels cannot be split over the devices of a jit, if so."""
        if target.portable:
            return "an exported program cannot ask how to split a kernel"
        return "the mesh is unknown, or partly manual" if target.indivisible else None

    def gains(self, c: Contraction, formats: Formats, route: Route, target: Target) -> bool:
        """Whether arithmetic says that a product of the kind "weight", "rows" or "blocks" wins."""
        raise NotImplementedError

    def tiled(self, tiles: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, tiles=tiles)

    def slower(self, c: Contraction, target: Target) -> str | None:
        """Why XLA should be preferred for any kernel of this shape, if so."""
        if not target.device_kind:
            return f"no {target.platform} device is present, so its generation is unknown"
        if min(max(c.matrix_shape(0)[1], c.matrix_shape(1)[1]), c.k) < _TINY:
            return "it is too small to fill a tile"
        return None

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel | Declined:
        kernels = self.kernels(target)
        if isinstance(kernels, Declined):
            return kernels
        if by_absmax(x, c.k) is None:
            return Declined("its format is not intN or fp8 with one fitted scale to a row")
        if reason := kernels.cannot_quantize(c, x.values, side):
            return Declined(reason)
        always = dataclasses.replace(kernels, insist=True)
        slower = self.slower(c, target) or kernels.slow_to_quantize(c)
        return Kernel(lambda x: Side(c, side, x, always).quantized(), slower=slower)

    def matmul(
        self, c: Contraction, lhs: Operand, rhs: Operand, target: Target
    ) -> Kernel | Declined:
        kernels, formats = self.kernels(target), (lhs.format, rhs.format)
        if isinstance(kernels, Declined):
            return kernels
        if not c.is_concrete:
            return Declined("its shapes are symbolic")
        route, side = choose_route(c, formats), None
        if None in formats or _rows(c) <= MEMORY_BOUND_ROWS:
            side = weights.side_for(kernels, c, formats, route)
        if side is not None:
            route, note = Route("weight", weight=side), "weights are dequantized in registers"
            run = functools.partial(weights.multiply, kernels, c, side)
        elif route.kind == "dequantized" or None in formats:
            wide = jnp.float64 in (c.dtype, c.operand_dtype)
            return Declined(
                "its blocks are summed in float64"
                if wide
                else "its format has no 8-bit product, and no kernel decodes it"
            )
        else:
            # Against many rows, unpacking once is cheaper than unpacking for every tile.
            route = route._replace(kind="blocks") if route.kind == "packed" else route
            run, note = functools.partial(_multiply, kernels, c, route), None
        gains = self.gains(c, formats, route, target)
        return Kernel(run, note, self.slower(c, target) or (None if gains else _UNTIMED))

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Passes | Declined:
        kernels = self.kernels(target)
        if isinstance(kernels, Declined):
            return kernels
        if not c.is_concrete:
            return Declined("its shapes are symbolic")
        slower = self.slower(c, target)
        if isinstance(kernels, ShardedKernels):
            return ShardedPasses(c, config, kernels.target, kernels, slower=slower)
        return KernelPasses(
            c, config, kernels.target, kernels.device, kernels.launch, slower=slower
        )


def _multiply(kernels: Kernels, c: Contraction, route: Route, *operands: Operand) -> jax.Array:
    c, (lhs, rhs) = sides_of(c, operands, kernels)
    if route.kind == "rows":
        return by_rows(c, lhs.by_rows(route.carrier), rhs.by_rows(route.carrier), kernels)
    return by_blocks(c, [lhs.rounded(), rhs.rounded()], route, kernels)


def _rows(c: Contraction) -> int:
    return min(c.matrix_shape(side)[1] for side in (0, 1))


class Hopper(Pallas):
    """Mosaic GPU kernels for the H100 and its relatives."""

    name, platform, package = "gpu", "cuda", "hopper"
    kinds, needs, oldest_jax = r"\bG?H\d{2,3}", "a Hopper GPU", (0, 11, 2)

    def cannot_split(self, target: Target) -> str | None:
        simulated = "the GPU interpreter cannot be split" if self.interpret else None
        return simulated or super().cannot_split(target)

    def gains(self, c: Contraction, formats: Formats, route: Route, target: Target) -> bool:
        if route.kind == "weight":
            format, n = formats[route.weight], c.matrix_shape(route.weight)[1]
            rows = c.matrix_shape(1 - route.weight)[1]
            assert format is not None
            # A weight that TMA cannot read as it is would be copied on each call.
            size = (block_length(format, c.k, "floats") or 128) * format.bits // 8
            in_place = c.k * format.bits % 256 == 0 and n % 8 == 0 and size % 8 == 0
            # XLA reads whole bytes as fast if it can fuse them, or has one row to multiply by.
            streamed = streamed_side(c, formats, target) is not None
            copies = rows > MOST_ROWS and bool(block_length(format, c.k, "floats"))
            costly = format.bits == 4 or copies or (streamed and rows > 1)
            return rows <= MEMORY_BOUND_ROWS and in_place and costly
        if route.kind == "blocks":
            # Scaling each block of 32 or 64 keeps the kernel under half of the 8-bit peak.
            return _rows(c) > MEMORY_BOUND_ROWS and (route.length or c.k) % 128 == 0
        # The epilogue saves writing and reading 4 bytes of each result, 2.4 ps at 3.35 TB/s. At
        # 65% of the 8-bit peak, against cuBLAS's 78%, the kernel loses 0.26 fs for each term.
        return _rows(c) > MEMORY_BOUND_ROWS and c.k <= 9216

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        if rows > MEMORY_BOUND_ROWS:
            shapes = (128, 256, 0), (128, 192, 0), (128, 128, 0), (128, 128, 1), (64, 256, 1)
            return [
                (height, width, 8, band, cluster, alternate)
                for cluster, band in ((2, 8), (1, 16), (1, 8))
                for height, width, alternate in shapes
            ]
        columns = max(8, 1 << (rows - 1).bit_length())
        return list(itertools.product((64, 128, 192, 256), [columns], (4, 8)))


class Tpu(Pallas):
    """Mosaic kernels for TPUs."""

    name, platform, package = "tpu", "tpu", "tpu"
    kinds, needs = r"^TPU ?v?([5-9]|\d\d)", "a TPU v5e or later"

    def cannot_split(self, target: Target) -> str | None:
        # No check at first use could catch a runtime that fails to compile the whole program.
        untried = None if self.insist else "a TPU's runtime may lack custom partitioning"
        return untried or super().cannot_split(target)

    def slower(self, c: Contraction, target: Target) -> str | None:
        known = re.fullmatch("TPU v(5|5p|5e|5 lite|6e|6 lite)|", target.device_kind)
        return super().slower(c, target) if known else "it is not known to have an int8 unit"

    def gains(self, c: Contraction, formats: Formats, route: Route, target: Target) -> bool:
        # XLA fuses scaling into its own products, and only cannot unpack nibbles in place.
        return route.kind == "weight" and c.matrix_shape(1 - route.weight)[1] <= MEMORY_BOUND_ROWS

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        heights = (512, 1024) if rows > MEMORY_BOUND_ROWS else [MEMORY_BOUND_ROWS]
        return list(itertools.product(heights, (1024, 2048), (512, 1024, 2048)))

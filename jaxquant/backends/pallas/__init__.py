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
from jaxquant.backends.pallas.kernels import FEW_ROWS, Kernels
from jaxquant.backends.pallas.ozaki import KernelPasses
from jaxquant.backends.xla.matmul import multiply
from jaxquant.backends.xla.operands import Side, by_peak
from jaxquant.backends.xla.routes import choose_route
from jaxquant.contraction import Contraction
from jaxquant.multiword import Recipe

# With fewer terms than this, or fewer rows on both sides, a tile would be nearly all padding.
_TINY = 32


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
        if target.partitioned:
            return Declined(
                "a kernel cannot be split over the devices of a jit, only run inside shard_map"
            )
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
        return Kernels(simulated, device, launch, self.insist)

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
        if by_peak(x, c.k) is None:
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
        route, note, slower = choose_route(c, formats), None, self.slower(c, target)
        if route.kind == "dequantized":
            return Declined("its format has no 8-bit or packed 4-bit product")
        if None in formats:
            if c.operand_dtype == jnp.float64:
                return Declined("its blocks are summed in float64")
            note = "4-bit weights are dequantized while they are read"
            if c.matrix_shape(1 - route.weight)[1] > FEW_ROWS:
                slower = slower or "with this many rows, 4-bit weights are better unpacked once"
        return Kernel(functools.partial(multiply, kernels, c, route), note, slower)

    def ozaki(self, c: Contraction, recipe: Recipe, target: Target) -> KernelPasses | Declined:
        kernels = self.kernels(target)
        if isinstance(kernels, Declined):
            return kernels
        if not c.is_concrete:
            return Declined("its shapes are symbolic")
        slower = self.slower(c, target)
        return KernelPasses(
            c, recipe, kernels.target, kernels.device, kernels.launch, slower=slower
        )


class Hopper(Pallas):
    """Mosaic GPU kernels for the H100 and its relatives."""

    name, platform, package = "gpu", "cuda", "hopper"
    kinds, needs, oldest_jax = r"\bG?H\d{2,3}", "a Hopper GPU", (0, 11, 2)

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        if rows > FEW_ROWS:
            return list(itertools.product([128], (128, 192, 256), [8], (4, 8, 16)))
        columns = max(8, 1 << (rows - 1).bit_length())
        return list(itertools.product((64, 128, 192, 256), [columns], (4, 8)))


class Tpu(Pallas):
    """Mosaic kernels for TPUs."""

    name, platform, package = "tpu", "tpu", "tpu"
    kinds, needs = r"^TPU ?v?([5-9]|\d\d)", "a TPU v5e or later"

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        heights = (512, 1024) if rows > FEW_ROWS else [FEW_ROWS]
        return list(itertools.product(heights, (1024, 2048), (512, 1024, 2048)))

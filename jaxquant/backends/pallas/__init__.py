"""Pallas kernels, for NVIDIA's GPUs and for TPUs.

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
from jaxquant.backends.common import routes
from jaxquant.backends.common.decoded import Formats
from jaxquant.backends.common.int8_form import linear
from jaxquant.backends.common.operands import Side, by_absmax, sides_of
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.routes import MAX_SHIFTED_TERMS, Route
from jaxquant.backends.devices import local_device, multiprocessors
from jaxquant.backends.pallas import gemv
from jaxquant.backends.pallas.gemv import GEMV_ROWS
from jaxquant.backends.pallas.gemv.config import GemvTiles
from jaxquant.backends.pallas.kernels import MEMORY_BOUND_ROWS, Kernels
from jaxquant.backends.pallas.launch import Launcher
from jaxquant.backends.pallas.ozaki import KernelPasses
from jaxquant.contraction import Contraction
from jaxquant.multiword import OzakiConfig

# With fewer terms than this, or fewer rows on both sides, a tile would be nearly all padding.
_TINY = 32
# A weight with no more rows or terms than this would leave most of a GPU block's warps idle.
_SMALL_WEIGHT = 256
_TOO_TINY = "it is too small to fill a tile"
_IN_REGISTERS = "weights are dequantized in registers"


@dataclasses.dataclass(frozen=True)
class Pallas:
    """A `Backend` made of one device's kernels. Timing decides whether "auto" takes them.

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
    # The `device_kind`s that its package serves, as a pattern and in words.
    kinds: ClassVar[str]
    needs: ClassVar[str]

    def unavailable(self, target: Target) -> str | None:
        """Why none of its kernels can be used for this target, if so."""
        if target.platform != self.platform and not self.interpret:
            return f"there are no kernels for {target.platform}"
        if target.partitioned and (reason := self.cannot_split(target)):
            return f"{reason}, so the kernels run only inside a shard_map of all axes"
        return None

    def kernels(self, target: Target) -> Kernels | Declined:
        """The kernels of its `package`, or why they cannot be used for this target."""
        kind = target.device_kind
        if reason := self.unavailable(target):
            return Declined(reason)
        if kind and not self.interpret and not re.search(self.kinds, kind):
            return Declined(f"{self.needs}, not {kind}")
        # Importing Pallas takes a while, and most programs on a CPU never need it.
        device = importlib.import_module(f"{__name__}.{self.package}")
        tiles = device.Tiles(*self.tiles) if self.tiles else None
        launch = Launcher(None, multiprocessors(kind) if self.platform == "cuda" else 1, tiles)
        if self.interpret:  # With two cores, even small products loop over tiles and split sums.
            launch = Launcher(target.partitioned or device.interpreter(), 2, tiles)
        simulated = dataclasses.replace(target, platform=self.platform)
        return Kernels(simulated, device, launch, self.insist)

    def cannot_split(self, target: Target) -> str | None:
        """Why the kernels cannot be split over the devices of a jit, if so."""
        if target.portable:
            return "an exported program cannot ask how to split a kernel"
        return "the mesh is unknown, or partly manual" if target.indivisible else None

    def few_rows(
        self, c: Contraction, formats: Formats, route: Route, target: Target
    ) -> Kernel | Declined | None:
        """The kernel that decodes a weight in registers, if it takes this product."""
        raise NotImplementedError

    def tiled(self, tiles: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, tiles=tiles)

    def slower(self, c: Contraction, target: Target) -> str | None:
        """Why XLA should be preferred for any kernel of this shape, if so."""
        if target.portable:
            return "an exported program may run on another kind of device"
        if not target.device_kind:
            return f"no {target.platform} device is present, so its generation is unknown"
        if min(max(c.matrix_shape(0)[1], c.matrix_shape(1)[1]), c.k) < _TINY:
            return _TOO_TINY
        return None

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel | Declined:
        if isinstance(kernels := self.kernels(target), Declined):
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
        if reason := self.unavailable(target) or (not c.is_concrete and "its shapes are symbolic"):
            return Declined(reason)
        formats = lhs.format, rhs.format
        route = routes.choose_route(c, formats)
        few = None in formats or _rows(c) <= MEMORY_BOUND_ROWS
        if few and (kernel := self.few_rows(c, formats, route, target)):
            return kernel
        if isinstance(kernels := self.kernels(target), Declined):
            return kernels
        if route.kind == "dequantized" or None in formats:
            if jnp.float64 in (c.dtype, c.operand_dtype):
                return Declined("its blocks are summed in float64")
            return Declined("its format has no 8-bit product, and no kernel decodes it")
        return Kernel(functools.partial(_multiply, kernels, c, route), None, self.slower(c, target))

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Passes | Declined:
        if isinstance(kernels := self.kernels(target), Declined):
            return kernels
        if not c.is_concrete:
            return Declined("its shapes are symbolic")
        return KernelPasses(c, config, kernels, slower=self.slower(c, target))


def _multiply(kernels: Kernels, c: Contraction, route: Route, *operands: Operand) -> jax.Array:
    c, (lhs, rhs) = sides_of(c, operands, kernels)
    if route.kind == "rows":
        return routes.by_rows(c, lhs.by_rows(route.carrier), rhs.by_rows(route.carrier), kernels)
    # Against many rows, unpacking once is cheaper than unpacking for every tile.
    length, inner = route.length or c.k, kernels.inner(c)
    forms = (linear(x.rounded(), route.carrier, route.length) for x in (lhs, rhs))
    a, b = (routes.blocked(inner, x, side, length) for side, x in enumerate(forms))
    total = routes.blocked_product(inner, a, b, length, kernels.block_scaled_dot)
    return total.reshape(c.out_shape)


def _rows(c: Contraction) -> int:
    return min(c.matrix_shape(side)[1] for side in (0, 1))


class Gpu(Pallas):
    """The few-row kernel of NVIDIA's GPUs, and Mosaic GPU kernels for the H100 and its kind."""

    name, platform, package = "gpu", "cuda", "hopper"
    kinds, needs = r"\bG?H\d{2,3}", "all but a few rows by 4 or 8 bits need a Hopper GPU"

    def unavailable(self, target: Target) -> str | None:
        device = local_device(target) if target.platform == self.platform else None
        if float(getattr(device, "compute_capability", 8)) < 8:
            return f"the kernels need an A100 or a later GPU, not {target.device_kind}"
        if (reason := super().unavailable(target)) or jax.__version_info__ >= (0, 11, 2):
            return reason
        return f"the kernels need jax 0.11.2 or later, not {jax.__version__}"

    def cannot_split(self, target: Target) -> str | None:
        simulated = "the GPU interpreter cannot be split" if self.interpret else None
        return simulated or super().cannot_split(target)

    def few_rows(
        self, c: Contraction, formats: Formats, route: Route, target: Target
    ) -> Kernel | Declined | None:
        one_pass, side = _rows(c) <= GEMV_ROWS, gemv.side_for(c, formats, route)
        # Under "auto", this kernel's check, timing and tiles must not stand for Hopper's product.
        borrowed = not self.insist and (self.tiles or c.k > MAX_SHIFTED_TERMS)
        if side is None and one_pass and borrowed:
            return Declined("the few-row kernel does not take it")
        if side is not None and self.interpret and (None in formats or route.kind == "dequantized"):
            return Declined("the interpreter cannot run the few-row kernel's PTX")
        if side is None or self.interpret or (route.kind == "rows" and not one_pass):
            return None
        kind = target.device_kind
        if kind and not re.search(self.kinds, kind) and local_device(target) is None:
            # Mosaic would assume a Hopper, and LLVM would then abort the process.
            return Declined(f"Mosaic GPU compiles for {kind} only where one is present")
        tiles = GemvTiles(*self.tiles) if self.tiles and one_pass else None
        run = gemv.Gemv(c, side, formats, target, multiprocessors(kind), tiles)
        # A timing of large weights says nothing about small ones, such as attention's heads.
        small = min(c.matrix_shape(side)[1:]) <= _SMALL_WEIGHT
        return Kernel(run, _IN_REGISTERS, _TOO_TINY if small else self.slower(c, target))

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        if rows > MEMORY_BOUND_ROWS:
            shapes = (128, 256, 0), (128, 192, 0), (128, 128, 0), (128, 128, 1), (64, 256, 1)
            return [
                (height, width, 8, band, cluster, alternate)
                for cluster, band in ((2, 8), (1, 16), (1, 8))
                for height, width, alternate in shapes
            ]
        if rows > GEMV_ROWS:
            return list(itertools.product((64, 128, 192, 256), [MEMORY_BOUND_ROWS], (4, 8)))
        sizes = (1, 2), (2, 1), (2, 2), (4, 1)
        return [(height, lines, warps) for height, lines in sizes for warps in (4, 8)]


class Tpu(Pallas):
    """Mosaic kernels for TPUs."""

    name, platform, package = "tpu", "tpu", "tpu"
    kinds, needs = r"^TPU ?v?([5-9]|\d\d)", "the kernels need a TPU v5e or later"

    def cannot_split(self, target: Target) -> str | None:
        # No check at first use could catch a runtime that fails to compile the whole program.
        untried = None if self.insist else "a TPU's runtime may lack custom partitioning"
        return untried or super().cannot_split(target)

    def few_rows(
        self, c: Contraction, formats: Formats, route: Route, target: Target
    ) -> Kernel | Declined | None:
        if isinstance(kernels := self.kernels(target), Declined):
            return kernels
        if (side := kernels.device.side_for(c, formats, route)) is None:
            return None
        run = functools.partial(kernels.device.multiply, kernels, c, side)
        return Kernel(run, _IN_REGISTERS, self.slower(c, target))

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        heights = (512, 1024) if rows > MEMORY_BOUND_ROWS else [MEMORY_BOUND_ROWS]
        return list(itertools.product(heights, (1024, 2048), (512, 1024, 2048)))

"""The skeleton of every Hopper product: persistent blocks, with loads apart from arithmetic.

One block stays on each multiprocessor and walks over tiles of the result. Its last warpgroup
only issues TMA loads into a ring of shared-memory stages, running ahead into the next tile
while the others finish this one. The other warpgroups each multiply 64 rows of every tile, or
*alternate*: each takes every other tile, so that one's epilogue overlaps the other's products.
Results go out through shared memory in narrow strips.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.pallas.launch import Launcher, ceil_div, divide, loop, pad_to, round_up

GROUP_ROWS = 64  # The height of a wgmma instruction.
LINE = 128  # The widest swizzle in bytes, and so the terms of an 8-bit stage.
_SHARED_BYTES = 232448 - 1024  # What a block may have, less room for barriers.
_ALIGNMENT = 1024  # Of each buffer there.
# With two multiplying warpgroups, the loading one gives them its registers: 2·232 + 40 <= 512.
_LOADER_REGISTERS, _MULTIPLIER_REGISTERS = 40, 232


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a product is cut up.

    Attributes:
        rows: The height of a tile: 64 for each multiplying warpgroup.
        columns: Its width, a multiple of 8 up to 256.
        stages: The length of the ring. It is shortened to what shared memory holds.
        band: Tiles are taken down bands this many tiles high, so that those in flight
            together cover a square and share their operands in L2.
        cluster: This many blocks take tiles one below the other, and load their rhs together.
        alternate: Whether two warpgroups take whole tiles in turn.
    """

    rows: int
    columns: int
    stages: int = 8
    band: int = 16
    cluster: int = 1
    alternate: int = False

    @property
    def height(self) -> int:
        """The rows of one warpgroup."""
        return self.rows if self.alternate else GROUP_ROWS


class Tile(NamedTuple):
    """Where a tile lies: its batch entry, its part of a split sum, its first row and column."""

    batch: Any
    part: Any
    row: Any
    column: Any


class Stream(NamedTuple):
    """An array from which every step loads one window.

    Attributes:
        array: The whole array. Rows beyond its end load as zeros.
        shape: The shape of a window.
        window: Gives the index of a tile's window at a step.
        swizzle: The bytes of a row that wgmma reads at once, or 0 for a plain layout.
        common: Whether all blocks of a cluster load the same window.
    """

    array: jax.Array
    shape: tuple[int, ...]
    window: Callable[[Tile, Any], tuple[Any, ...]]
    swizzle: int = 0
    common: bool = False


def _shared(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int) -> Any:
    if swizzle < 32:
        return plgpu.SMEM(shape, dtype)
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))


def swizzle_for(row_bytes: int) -> int:
    """The widest that needs no padding of such rows, if any does."""
    return next((width for width in (LINE, 64, 32) if row_bytes % width == 0), LINE)


def operand(x: jax.Array, window: tuple[int, int], swizzle: int) -> jax.Array:
    """Pads (batch, rows, K) bytes as little as TMA allows: what lies beyond loads as zeros."""
    return pad_to(x, *map(max, (round_up(x.shape[1], 8), round_up(x.shape[2], swizzle)), window))


@dataclasses.dataclass(frozen=True)
class Ring:
    """A multiplying warpgroup's view of the stages of one tile, of which it has some `rows`.

    It must `acquire` and `release` every step once, in order.
    """

    rows: Any
    _buffers: Sequence[Any]
    _loaded: Any
    _freed: Any
    _first: Any
    _own: Any  # Where its barriers begin in `_loaded`.

    def _slot(self, step: Any) -> Any:
        return divide(self._first + step, self._buffers[0].shape[0])[1]

    def acquire(self, step: Any) -> list[Any]:
        """Waits for a step's loads, and returns one window for each stream."""
        slot = self._slot(step)
        plgpu.barrier_wait(self._loaded.at[self._own + slot])
        return [buffer.at[slot] for buffer in self._buffers]

    def release(self, step: Any) -> None:
        """Lets a step's windows be overwritten."""
        plgpu.barrier_arrive(self._freed.at[self._slot(step)])

    def multiply(self, start: Any, steps: Any, columns: int, dtype: DTypeLike) -> jax.Array:
        """Sums the products of the two streams over some steps, with one always in flight."""

        def scoped(total: Any) -> jax.Array:
            def advance(i: Any, _: None) -> None:
                lhs, rhs = self.acquire(start + i)
                plgpu.wgmma(total, lhs.at[self.rows], rhs.transpose((1, 0)))
                plgpu.wgmma_wait(1)
                pl.when(i > 0)(lambda: self.release(start + i - 1))

            loop(steps, advance)
            return total[...]

        result = pl.run_scoped(scoped, plgpu.ACC((self.rows.size, columns), dtype))
        self.release(start + steps - 1)
        return result


def per_row(ref: Any, shape: tuple[int, int]) -> jax.Array:
    """Loads one value for each row of an accumulator, and spreads it."""
    values = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    return lax.broadcast_in_dim(values, shape, (0,))


def per_column(ref: Any, shape: tuple[int, int]) -> jax.Array:
    """Loads one value for each column of an accumulator, and spreads it."""
    values = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(values, shape, (1,))


def zeros(columns: int, dtype: DTypeLike) -> jax.Array:
    """Zeros laid out as an accumulator."""
    return plgpu.layout_cast(jnp.zeros((GROUP_ROWS, columns), dtype), plgpu.Layout.WGMMA)


@dataclasses.dataclass(frozen=True)
class TiledProduct:
    """One launch of the skeleton.

    Attributes:
        name: The kernel's name in profiles.
        tiles: How it is cut up.
        shape: (batch, parts, M, N) of the result, where parts are those of a split sum.
        dtype: The type of the result.
        steps: The stages that one tile consumes.
        streams: What each stage holds.
        multiply: Given a warpgroup's `Ring` and `store`, sums its rows of one tile and calls
            `store(totals)`, or `store(totals, plane)` for each of several planes.
        finish: Given a strip of the totals, its place as a `Tile`, and references to `extras`,
            returns that strip of the result.
        extras: Small arrays that `finish` reads straight from device memory.
        planes: The results of each batch entry. They are stacked on the batch axis.
        alternates: Whether `multiply` can take a whole tile.
    """

    name: str
    tiles: Tiles
    shape: tuple[int, int, int, int]
    dtype: DTypeLike
    steps: int
    streams: Sequence[Stream]
    multiply: Callable[[Ring, Callable[..., None]], None]
    finish: Callable[..., jax.Array] = lambda total, _: total
    extras: Sequence[jax.Array] = ()
    planes: int = 1
    alternates: bool = False

    @property
    def _groups(self) -> int:
        return 2 if self.tiles.alternate else self.tiles.rows // GROUP_ROWS

    @property
    def _strip(self) -> int:
        columns = self.tiles.columns
        return min(columns & -columns, LINE // jnp.dtype(self.dtype).itemsize, 64)

    @property
    def _counts(self) -> tuple[int, int, int]:
        """The clusters' tiles down one result, across it, and in all."""
        batch, parts, m, n = self.shape
        down = ceil_div(m, self.tiles.rows * self.tiles.cluster)
        across = ceil_div(n, self.tiles.columns)
        return down, across, batch * parts * down * across

    def _tile(self, index: Any) -> Tile:
        down, across, _ = self._counts
        entry, index = divide(index, down * across)
        band, index = divide(index, self.tiles.band * across)
        top = band * self.tiles.band
        column, row = divide(index, jnp.minimum(self.tiles.band, down - top))
        row = (top + row) * self.tiles.cluster
        row += lax.axis_index("cluster") if self.tiles.cluster > 1 else 0
        place = row * self.tiles.rows, column * self.tiles.columns
        return Tile(*divide(entry, self.shape[1]), *place)

    def run(self, launch: Launcher) -> jax.Array:
        (batch, parts, m, n), tiles = self.shape, self.tiles
        strip_bytes = self._strip * jnp.dtype(self.dtype).itemsize
        room = _SHARED_BYTES - 2 * self._groups * tiles.height * strip_bytes
        sizes = [math.prod(s.shape) * s.array.itemsize for s in self.streams]
        stages = self.tiles.stages
        while stages and sum(round_up(stages * size, _ALIGNMENT) for size in sizes) > room:
            stages -= 1
        if stages < 2 or self.tiles.rows % GROUP_ROWS:
            raise ValueError(
                f"{self.name} cannot use {self.tiles}: rows must be a multiple of {GROUP_ROWS}, "
                "and two stages must fit in shared memory. Choose smaller tiles."
            )
        if tiles.alternate and not self.alternates:
            raise ValueError(f"{self.name} cannot use {tiles}: it has no registers to alternate.")
        blocks = min(max(launch.cores // tiles.cluster, 1), self._counts[2])
        readers: Any = {
            "num_arrivals": 1 if tiles.alternate else self._groups,
            "num_barriers": stages,
        }
        cluster: Any = {"cluster": (tiles.cluster,), "cluster_names": ("cluster",)}
        scratch = [
            [_shared((stages, *s.shape), s.array.dtype, s.swizzle) for s in self.streams],
            _shared((self._groups, 2, tiles.height, self._strip), self.dtype, strip_bytes),
            # Whoever waits on a barrier must see all its phases, so those who alternate share none.
            plgpu.Barrier(
                num_arrivals=len(self.streams), num_barriers=stages * (1 + tiles.alternate)
            ),
            plgpu.ClusterBarrier(collective_axes=("cluster",), **readers)
            if tiles.cluster > 1
            else plgpu.Barrier(**readers),
        ]

        def build(outputs: Any, interpret: Any) -> Any:
            return plgpu.kernel(
                lambda *refs: self._body(blocks, *refs),
                out_type=outputs,
                scratch_types=scratch,
                grid=(blocks,),
                grid_names=("block",),
                num_threads=self._groups + 1,
                thread_name="group",
                kernel_name=self.name,
                interpret=interpret,
                compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
                **cluster if tiles.cluster > 1 else {},
            )

        entries = self.planes * batch * parts
        padded = (entries, max(round_up(m, 8), tiles.height), round_up(n, self._strip))
        arrays = [s.array for s in self.streams]
        [result] = launch(build, [jax.ShapeDtypeStruct(padded, self.dtype)], *arrays, *self.extras)
        return result[:, :m, :n].reshape(-1, parts, m, n)

    def _body(self, blocks: int, *refs: Any) -> None:
        *inputs, result, buffers, staging, loaded, freed = refs
        sources, extras = inputs[: len(self.streams)], inputs[len(self.streams) :]
        stages = buffers[0].shape[0]
        block, group = lax.axis_index("block"), lax.axis_index("group")
        turns = divide(self._counts[2] + blocks - 1 - block, blocks)[0]
        alternate, height = self.tiles.alternate, self.tiles.height

        def load_tile(turn: Any, _: None) -> None:
            tile = self._tile(block + turn * blocks)

            own = divide(turn, 2)[1] * stages if alternate else 0

            def load_step(step: Any, _: None) -> None:
                lap, slot = divide(turn * self.steps + step, stages)
                pl.when(lap > 0)(lambda: plgpu.barrier_wait(freed.at[slot]))
                for stream, source, buffer in zip(self.streams, sources, buffers, strict=True):
                    window = source.at[stream.window(tile, step)]
                    together = "cluster" if stream.common and self.tiles.cluster > 1 else None
                    plgpu.copy_gmem_to_smem(
                        window, buffer.at[slot], loaded.at[own + slot], collective_axes=together
                    )

            loop(self.steps, load_step)

        def multiply_tile(turn: Any, _: None) -> None:
            turn, top = (2 * turn + group, 0) if alternate else (turn, group * height)
            tile = self._tile(block + turn * blocks)
            tile = tile._replace(row=tile.row + top)
            store = functools.partial(self._store, tile, extras, staging.at[group], result)
            barriers = loaded, freed, turn * self.steps, group * stages if alternate else 0
            self.multiply(Ring(pl.ds(top, height), buffers, *barriers), store)

        @pl.when(group == self._groups)
        def _() -> None:
            if self._groups == 2:
                plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            loop(turns, load_tile)
            # A barrier must not be left with a phase that nobody waited for.
            in_use = jnp.minimum(turns * self.steps, stages)
            loop(in_use, lambda slot, _: plgpu.barrier_wait(freed.at[slot]))

        @pl.when(group < self._groups)
        def _() -> None:
            if self._groups == 2:
                plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            loop(divide(turns + 1 - group, 2)[0] if alternate else turns, multiply_tile)
            plgpu.wait_smem_to_gmem(0)

    def _store(
        self, tile: Tile, extras: Any, staging: Any, result: Any, totals: jax.Array, plane: Any = 0
    ) -> None:
        """Finishes strips in turn, each while the last is still being copied out."""
        entry = (plane * self.shape[0] + tile.batch) * self.shape[1] + tile.part
        for i, start in enumerate(range(0, self.tiles.columns, self._strip)):
            strip = totals[:, start : start + self._strip]
            place = tile._replace(column=tile.column + start)
            values = self.finish(strip, place, *extras).astype(self.dtype)
            plgpu.wait_smem_to_gmem(min(i, 1), wait_read_only=True)
            staging[i % 2] = values
            plgpu.commit_smem()
            window = entry, pl.ds(place.row, self.tiles.height), pl.ds(place.column, self._strip)
            plgpu.copy_smem_to_gmem(staging.at[i % 2], result.at[window])

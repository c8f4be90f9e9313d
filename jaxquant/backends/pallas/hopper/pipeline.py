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

from jaxquant.backends.pallas.launch import (
    Epilogue,
    Launcher,
    ceil_div,
    divide,
    loop,
    pad_to,
    round_up,
    slice_pair,
)
from jaxquant.multiword import Slices

GROUP_ROWS = 64  # The height of a wgmma instruction.
LINE = 128  # The widest swizzle in bytes, and so the terms of an 8-bit stage.
_SHARED_BYTES = 232448 - 1024  # What a block may have, less room for barriers.
_ALIGNMENT = 1024  # Of each buffer in shared memory.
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


def _shared(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int) -> Any:
    if swizzle < 32:
        return plgpu.SMEM(shape, dtype)
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))


@dataclasses.dataclass(frozen=True)
class Ring:
    """A multiplying warpgroup's view of the pipeline stages, for its `rows` of one tile.

    It must `acquire` and `release` each of the `steps` once, in order.
    """

    rows: Any
    columns: int
    steps: int
    _buffers: Sequence[Any]
    _loaded: Any
    _freed: Any
    _first: Any
    _own: Any  # Where its barriers begin in `_loaded`.

    def _slot(self, step: Any) -> Any:
        return divide(self._first + step, self._buffers[0].shape[0])[1]

    def acquire(self, step: Any) -> list[Any]:
        """Waits for a step's loads, and returns the windows of both sides, and of any scales."""
        slot = self._slot(step)
        plgpu.barrier_wait(self._loaded.at[self._own + slot])
        return [buffer.at[slot] for buffer in self._buffers]

    def release(self, step: Any) -> None:
        """Lets a step's windows be overwritten."""
        plgpu.barrier_arrive(self._freed.at[self._slot(step)])

    def zeros(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((GROUP_ROWS, self.columns), dtype), plgpu.Layout.WGMMA)

    def accumulate(self, add: Callable[[Any], None]) -> jax.Array:
        """Runs `add` on a new accumulator, and returns it: int32 for int8, float32 for fp8."""

        def scoped(total: Any) -> jax.Array:
            add(total)
            return total[...]

        dtype = jnp.int32 if self._buffers[0].dtype == jnp.int8 else jnp.float32
        return pl.run_scoped(scoped, plgpu.ACC((self.rows.size, self.columns), dtype))

    def multiply(self, start: Any, steps: Any) -> jax.Array:
        """Sums the products of the two sides over some steps, with one always in flight."""

        def advance(total: Any, i: Any) -> None:
            lhs, rhs = self.acquire(start + i)
            plgpu.wgmma(total, lhs.at[self.rows], rhs.transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(i > 0)(lambda: self.release(start + i - 1))

        result = self.accumulate(lambda total: loop(steps, lambda i, _: advance(total, i)))
        self.release(start + steps - 1)
        return result


def spread(ref: Any, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads one value for each row (`axis` 0) or column of an accumulator, and spreads it."""
    values = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(values, shape, (axis,))


@dataclasses.dataclass(frozen=True)
class TiledProduct:
    """One launch of the skeleton, for `lhs` and `rhs` of shape (batch, rows, K).

    Attributes:
        name: The kernel's name in profiles.
        multiply: Given a warpgroup's `Ring` and `store`, sums its rows of one tile and calls
            `store(totals)`, or `store(totals, plane)` for each of several planes.
        end: The epilogue, which is applied to each strip of the totals.
        swizzle: The bytes of a row that wgmma reads at once.
        scales: Both sides' block scales, one for each `swizzle` terms of a row, or empty.
        code: For Ozaki I. The sides are then stacks of planes, the steps go through all products
            of those, and the result has a plane for each digit.
        parts: Into how many equal parts each sum is split.
    """

    name: str
    tiles: Tiles
    lhs: jax.Array
    rhs: jax.Array
    multiply: Callable[[Ring, Callable[..., None]], None]
    end: Epilogue
    swizzle: int = LINE
    scales: Sequence[jax.Array] = ()
    code: Slices | None = None
    parts: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch, M, N)"""
        return *self.lhs.shape[-3:-1], self.rhs.shape[-2]

    @property
    def steps(self) -> int:
        """The stages that one tile consumes."""
        lines = ceil_div(self.lhs.shape[-1], LINE)
        return lines * self.code.products if self.code else lines // self.parts

    @property
    def _groups(self) -> int:
        return 2 if self.tiles.alternate else self.tiles.rows // GROUP_ROWS

    @property
    def _strip(self) -> int:
        columns = self.tiles.columns
        return min(columns & -columns, LINE // jnp.dtype(self.end.dtype).itemsize, 64)

    @property
    def _counts(self) -> tuple[int, int, int]:
        """The counts of cluster-sized tiles down one result, across it, and in the launch."""
        batch, m, n = self.shape
        down = ceil_div(m, self.tiles.rows * self.tiles.cluster)
        across = ceil_div(n, self.tiles.columns)
        return down, across, batch * self.parts * down * across

    def _tile(self, index: Any) -> Tile:
        down, across, _ = self._counts
        entry, index = divide(index, down * across)
        band, index = divide(index, self.tiles.band * across)
        top = band * self.tiles.band
        column, row = divide(index, jnp.minimum(self.tiles.band, down - top))
        row = (top + row) * self.tiles.cluster
        row += lax.axis_index("cluster") if self.tiles.cluster > 1 else 0
        place = row * self.tiles.rows, column * self.tiles.columns
        return Tile(*divide(entry, self.parts), *place)

    def _streams(self) -> list[tuple[jax.Array, tuple[int, int], int]]:
        """Each array from which every step loads a window, and the window's shape and swizzle."""
        streams, heights = [], (self.tiles.rows, self.tiles.columns)
        for x, rows in zip((self.lhs, self.rhs), heights, strict=True):
            # It is padded as little as TMA allows: what lies beyond loads as zeros.
            least = round_up(x.shape[-2], 8), round_up(x.shape[-1], self.swizzle)
            x = pad_to(x.reshape(-1, *x.shape[-2:]), *map(max, least, (rows, LINE)))
            streams.append((x, (rows, LINE), self.swizzle))
        pieces = LINE // self.swizzle
        for x, rows in zip(self.scales, heights, strict=False):
            x = pad_to(x, round_up(x.shape[1], rows), self.parts * self.steps * pieces)
            streams.append((x.swapaxes(1, 2), (pieces, rows), 0))
        return streams

    def _window(self, stream: int, tile: Tile, step: Any) -> tuple[Any, ...]:
        """The index of the window that a tile loads from one of the `_streams` at a step."""
        side, pieces = stream % 2, LINE // self.swizzle
        rows = pl.ds(tile.column, self.tiles.columns) if side else pl.ds(tile.row, self.tiles.rows)
        if self.code:
            pair, line = divide(step, self.steps // self.code.products)
            entry = slice_pair(pair, self.code.count)[1 + side] * self.shape[0] + tile.batch
        else:
            entry, line = tile.batch, tile.part * self.steps + step
        if stream < 2:
            return entry, rows, pl.ds(line * LINE, LINE)
        return entry, pl.ds(line * pieces, pieces), rows

    def run(self, launch: Launcher) -> jax.Array:
        """Launches the kernel. The result is (planes · batch · parts, M, N)."""
        (batch, m, n), tiles, streams = self.shape, self.tiles, self._streams()
        strip_bytes = self._strip * jnp.dtype(self.end.dtype).itemsize
        room = _SHARED_BYTES - 2 * self._groups * tiles.height * strip_bytes
        sizes = [math.prod(shape) * x.itemsize for x, shape, _ in streams]
        stages = self.tiles.stages
        while stages and sum(round_up(stages * size, _ALIGNMENT) for size in sizes) > room:
            stages -= 1
        if stages < 2 or self.tiles.rows % GROUP_ROWS:
            raise ValueError(
                f"{self.name} cannot use {self.tiles}: rows must be a multiple of {GROUP_ROWS}, "
                "and two stages must fit in shared memory. Choose smaller tiles."
            )
        if tiles.alternate and (self.scales or self.code or self.lhs.dtype != jnp.int8):
            raise ValueError(f"{self.name} cannot use {tiles}: it has no registers to alternate.")
        blocks = min(max(launch.cores // tiles.cluster, 1), self._counts[2])
        readers: Any = {"num_arrivals": tiles.rows // tiles.height, "num_barriers": stages}
        options: dict[str, Any] = {"num_threads": self._groups + 1, "thread_name": "group"}
        if tiles.cluster > 1:
            options |= {"cluster": (tiles.cluster,), "cluster_names": ("cluster",)}
            readers["collective_axes"] = ("cluster",)
        options["compiler_params"] = plgpu.CompilerParams(reduction_scratch_bytes=0)
        options["scratch_types"] = [
            [_shared((stages, *shape), x.dtype, swizzle) for x, shape, swizzle in streams],
            _shared((self._groups, 2, tiles.height, self._strip), self.end.dtype, strip_bytes),
            # Whoever waits on a barrier must see all its phases, so alternating groups share none.
            plgpu.Barrier(num_arrivals=len(streams), num_barriers=stages * (1 + tiles.alternate)),
            (plgpu.ClusterBarrier if tiles.cluster > 1 else plgpu.Barrier)(**readers),
        ]
        entries = (self.code.digits if self.code else 1) * batch * self.parts
        padded = (entries, max(round_up(m, 8), tiles.height), round_up(n, self._strip))
        units = zip(self.end.vectors, (tiles.rows * tiles.cluster, tiles.columns), strict=True)
        inputs = [x for x, _, _ in streams]
        inputs += [pad_to(v, round_up(v.shape[1], unit)) for side, unit in units for v in side]
        output = jax.ShapeDtypeStruct(padded, self.end.dtype)
        body = functools.partial(self._body, blocks)
        return launch.on_gpu(self.name, body, blocks, [output], *inputs, **options)[0][:, :m, :n]

    def _body(self, blocks: int, *refs: Any) -> None:
        *inputs, result, buffers, staging, loaded, freed = refs
        sources, vectors = inputs[: len(buffers)], inputs[len(buffers) :]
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
                for i, (source, buffer) in enumerate(zip(sources, buffers, strict=True)):
                    window = source.at[self._window(i, tile, step)]
                    # All blocks of a cluster load the same window of the rhs.
                    together = "cluster" if i == 1 and self.tiles.cluster > 1 else None
                    plgpu.copy_gmem_to_smem(
                        window, buffer.at[slot], loaded.at[own + slot], collective_axes=together
                    )

            loop(self.steps, load_step)

        def multiply_tile(turn: Any, _: None) -> None:
            turn, top = (2 * turn + group, 0) if alternate else (turn, group * height)
            tile = self._tile(block + turn * blocks)
            tile = tile._replace(row=tile.row + top)
            store = functools.partial(self._store, tile, vectors, staging.at[group], result)
            barriers = loaded, freed, turn * self.steps, group * stages if alternate else 0
            ring = Ring(pl.ds(top, height), self.tiles.columns, self.steps, buffers, *barriers)
            self.multiply(ring, store)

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
        self, tile: Tile, refs: Any, staging: Any, result: Any, totals: jax.Array, plane: Any = 0
    ) -> None:
        """Applies the epilogue and stores each strip, while the one before is being copied out."""
        entry = (plane * self.shape[0] + tile.batch) * self.parts + tile.part
        rows, count = pl.ds(tile.row, self.tiles.height), len(self.end.vectors[0])
        for i, start in enumerate(range(0, self.tiles.columns, self._strip)):
            strip = totals[:, start : start + self._strip]
            columns = pl.ds(tile.column + start, self._strip)
            per_row = [spread(v.at[tile.batch, rows], strip.shape, 0) for v in refs[:count]]
            per_column = [spread(v.at[tile.batch, columns], strip.shape, 1) for v in refs[count:]]
            values = self.end.function(strip, per_row, per_column).astype(self.end.dtype)
            plgpu.wait_smem_to_gmem(min(i, 1), wait_read_only=True)
            staging[i % 2] = values
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.at[i % 2], result.at[entry, rows, columns])

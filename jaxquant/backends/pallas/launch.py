"""How a kernel is called: compiled for its device, or interpreted on the host."""

import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.jaxprs.compat import vary

# Pallas's interpreters simulate one device in memory that the whole process shares.
_ONE_INTERPRETER = threading.Lock()


class Epilogue(NamedTuple):
    """The last step of a kernel, which stores `function(values, per_row, per_column)` as `dtype`.

    `vectors` holds the per-row arrays, (batch, rows), and the per-column ones, (batch, columns).
    They reach `function` in shapes that broadcast against the values.
    """

    dtype: DTypeLike
    function: Callable[..., Any] = lambda values, *_: values
    vectors: tuple[Sequence[jax.Array], Sequence[jax.Array]] = (), ()

    def spread(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The `vectors`, reshaped to broadcast against (batch, rows, columns)."""
        return [v[:, :, None] for v in self.vectors[0]], [v[:, None, :] for v in self.vectors[1]]


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Calls kernels: compiled, or with Pallas's interpreter parameters if `interpret` has them.

    The device runs `cores` blocks at once. Any `tiles` override those that a product would choose.
    """

    interpret: Any = None
    cores: int = 1
    tiles: Any = None

    def __call__(
        self, build: Callable[..., Any], outputs: Sequence[jax.ShapeDtypeStruct], *inputs: jax.Array
    ) -> list[jax.Array]:
        """Returns `build(outputs)(*inputs)`, which may be inside a `shard_map`."""
        # Python numbers in a kernel must not become 64-bit merely because the caller allows it.
        wide = 8 in [x.dtype.itemsize for x in inputs] + [x.dtype.itemsize for x in outputs]
        varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in inputs))
        inputs = tuple(vary(x, varying) for x in inputs)
        if self.interpret in (None, True):  # True is the TPU's plain interpreter, with no callback.
            if varying and not self.interpret:
                kind: Any = {"manual_axis_type": jax.typeof(inputs[0]).manual_axis_type}
                outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, **kind) for x in outputs]
            with jax.enable_x64(wide):
                results = build(outputs)(*inputs)
        else:
            results = _on_host(lambda: build(outputs), wide, outputs, inputs)
        return [vary(x, varying) for x in results]

    def on_gpu(
        self, name: str, body: Callable[..., None], blocks: int, *arguments: Any, **options: Any
    ) -> list[jax.Array]:
        """Runs a Mosaic GPU kernel along the axis "block". `arguments` are `outputs, *inputs`."""
        kernel = importlib.import_module("jax.experimental.pallas.mosaic_gpu").kernel
        options.update(grid=(blocks,), grid_names=("block",), kernel_name=name)
        options.update({"interpret": self.interpret} if self.interpret else {})
        return self(lambda outputs: kernel(body, out_type=outputs, **options), *arguments)


def _on_host(
    kernel: Callable[[], Callable[..., Any]],
    wide: bool,
    outputs: Sequence[jax.ShapeDtypeStruct],
    inputs: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs an interpreted kernel as a program of its own.

    The interpreters have ordered effects, which a lowering rule may not introduce. Arrays cross
    as bytes, since a callback's thread would round 64-bit values to 32.
    """
    program = functools.cache(lambda: jax.jit(kernel()))
    types = [(x.dtype, x.shape) for x in inputs]

    def run(*raw: Any) -> list[np.ndarray]:
        arrays = [np.array(x).view(t).reshape(s) for x, (t, s) in zip(raw, types, strict=True)]
        with _ONE_INTERPRETER, jax.enable_x64(wide), jax.default_device(jax.devices("cpu")[0]):
            return [np.array(x).reshape(-1).view(np.uint8) for x in program()(*arrays)]

    sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in outputs]
    raw = jax.pure_callback(run, sizes, *(x.reshape(-1).view(np.uint8) for x in inputs))
    return [x.view(like.dtype).reshape(like.shape) for x, like in zip(raw, outputs, strict=True)]


def loop(count: Any, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
    """`fori_loop` from 0, with an int32 index even where 64-bit types are enabled."""
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)


def divide(index: Any, size: Any) -> tuple[Any, Any]:
    """`divmod` of non-negative int32, without the corrections for signs."""
    size = np.int32(size) if isinstance(size, int) else size
    return lax.div(index, size), lax.rem(index, size)


def slice_pair(index: Any, count: int) -> tuple[Any, Any, Any]:
    """The level, and the lhs and rhs planes (int8 slices), of Ozaki I's product number `index`."""
    level, plane = jnp.int32(0), index
    for t in range(1, count):
        # Level t begins after levels of count, count - 1, ... products, and at lhs plane t.
        start = t * count - t * (t - 1) // 2
        level = lax.select(index >= start, jnp.int32(t), level)
        plane = lax.select(index >= start, index - (start - t), plane)
    return level, plane, count - 1 + level - plane


def largest_divisor(size: int, most: int) -> int:
    return max((n for n in range(1, most + 1) if size % n == 0), default=1)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def pad_to(x: jax.Array, *sizes: int) -> jax.Array:
    """Appends zeros to the last axes of `x` until they have these sizes."""
    shape = x.shape[: x.ndim - len(sizes)] + sizes
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def even_pieces(
    x: jax.Array, scale: jax.Array, smallest: int, largest: int
) -> tuple[jax.Array, jax.Array, int]:
    """Recuts blocks into pieces whose length is a power of two from `smallest` to `largest`.

    `x` is codes of shape (batch, rows, K), and `scale` is (batch, rows, blocks). A block that is no
    whole number of pieces is padded. Returns the codes, a scale for each piece, and their length.
    """
    blocks = scale.shape[2]
    block = round_up(x.shape[2] // blocks, smallest)
    piece = min(block & -block, largest)
    x = pad_to(x.reshape(*x.shape[:2], blocks, -1), block).reshape(*x.shape[:2], -1)
    return x, jnp.repeat(scale, block // piece, axis=2), piece

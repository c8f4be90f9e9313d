"""`QArray`, the quantized array of any format, and `quantize`, which makes one."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._util.warnings import brief
from jaxquant.formats import codec, packing, ranges, shards, stochastic, transforms
from jaxquant.formats.elements import Codebook, Integer
from jaxquant.formats.format import ROW, Block, Format, aligned, reblocked
from jaxquant.formats.grid import Grid, checked, full_shape
from jaxquant.formats.layout import Layout, LayoutKey
from jaxquant.formats.prepared import Prepared

_ARRAYS = ("codes", "scale", "offset", "outer", "codebook", "balance")


def array_names(format: Format) -> tuple[str, ...]:
    """The names of a `QArray`'s children. Orbax's files list them, so the last two are optional."""
    return (*_ARRAYS, *(name for name in ("outer_offset", "order") if name in format.blocks))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray(Prepared):
    """Packed codes and their scales, standing for a float array. Make one with `quantize`.

    Arrays are stored as (..., rows, K), K being the contracted axis, and each parameter has
    exactly one entry for each of its blocks. Those that the format lacks are None.

    Attributes:
        codes: Packed along K; see `unpacked`.
        scale: As in `Grid`, like `offset`, `outer`, `codebook`, `outer_offset` and `order`.
        balance: The smoothing factors, (..., 1, K), which multiplied the columns before rounding.
        rotated: Whether they were then rotated: True for blocks of 64, or another size.
        provisional: Whether the smoothing factors were chosen without seeing the other operand.
        given: The parameters that `quantize` was given and did not fit. An update keeps them.

    Example:
        >>> q = quantize(jnp.array([[2.0, -14.0, 4.8]]), "int4")
        >>> q.unpacked().tolist(), q.scale.tolist(), q.nbytes
        ([[1, -7, 2]], [[2.0]], 6)
    """

    codes: Any
    scale: Any
    offset: Any
    outer: Any
    codebook: Any
    balance: Any
    format: Format
    layout: Layout
    dtype: np.dtype
    rotated: int = False
    provisional: bool = False
    outer_offset: Any = None
    order: Any = None
    given: tuple[str, ...] = ()

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        format: Format | str,
        grid: Grid,
        *,
        layout: Layout | None = None,
        dtype: DTypeLike = jnp.float32,
        balance: ArrayLike | None = None,
        rotated: int = False,
    ) -> Self:
        """Builds an array from unpacked codes of shape (..., rows, K) and given parameters.

        Args:
            codes: Integers as they are, floats as bit patterns, and codebooks' indices.
            format: Their format.
            grid: Every parameter of the format. An offset defaults to 0.
            layout: How the original was rearranged into (..., rows, K), if it was.
            dtype: The type of the dequantized array.
            balance: See the attribute; broadcasts to (..., 1, K).
            rotated: See the attribute.

        Example:
            >>> QArray.from_codes([[0, 255]], "uint8", Grid(0.5, 128)).dequantize().tolist()
            [[-64.0, 63.5]]
        """
        if not isinstance(grid, Grid):
            raise TypeError(
                f"grid must be a jaxquant.formats.Grid(scale, offset), but got {brief(grid)}."
            )
        format = Format.parse(format).nearest
        codes, step = _checked_codes(codes, format), format.element.dimension
        layout = layout or Layout.identity((*codes.shape[:-1], codes.shape[-1] * step))
        *lead, k = layout.storage_shape
        if codes.shape != (*lead, -(-k // step)):
            raise ValueError(f"Codes of shape {codes.shape} do not fill {layout.storage_shape}.")
        grid = checked(grid, format, layout.storage_shape)
        if missing := [name for name in format.blocks if name not in grid.arrays()]:
            raise ValueError(f"{format} needs its {' and '.join(missing)} to be given.")
        result = assemble(codes, format, grid, layout, dtype)
        if balance is not None:
            balance = jnp.broadcast_to(balance, (*lead[:-1], 1, k))
        return dataclasses.replace(result, balance=balance, rotated=rotated)  # type: ignore[return-value]

    @property
    def grid(self) -> Grid:
        """Its parameters together, as `from_codes` takes them."""
        return Grid(**{name: getattr(self, name) for name in self.format.blocks})

    @property
    def spec(self) -> str:
        """Its format's name, with the suffixes of the transforms that it was rounded under."""
        return str(self.format) + transforms.suffixes(self.balance is not None, self.rotated)

    @property
    def T(self) -> Self:
        """The array with its axes reversed. It holds the same codes and scales, with no copy."""
        back = Layout.identity(self.shape[::-1]).transpose(range(self.ndim)[::-1])
        if (layout := back.then(self.layout)) is None:
            raise ValueError(
                f"{self} is stored as {self.layout.storage_shape}, which cuts across its axes, so "
                "it has no transposed view. Transpose it inside the decorated function."
            )
        return dataclasses.replace(self, layout=layout)

    def unpacked(self) -> jax.Array:
        """One code to an entry, as (..., rows, K): what `from_codes` takes."""
        k = self.layout.storage_shape[-1]
        return packing.codes_of(jnp.asarray(self.codes), self.format.element, k)

    def dequantize(self) -> jax.Array:
        sharding = jax.typeof(self.codes).sharding
        if not any(sharding.spec):
            return _dequantize(self)
        return _dequantize_explicit(self, shards.original_sharding(self.layout, sharding))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def regroup(self, stored: tuple[int, ...]) -> Self | None:
        old, stored = self.layout.storage_shape, tuple(stored)
        if stored == old:
            return dataclasses.replace(self, layout=Layout.identity(stored))
        if len(stored) < 2 or stored[-1] != old[-1] or math.prod(stored) != math.prod(old):
            return None
        arrays = {"codes": self.codes.reshape(*stored[:-1], self.codes.shape[-1])}
        for name, block in blocks_of(self).items():
            x, rows = getattr(self, name), block[-2]
            tail = x.shape[len(old) - 1 :]
            if len(block) > 2:
                return None
            if stored[-2] != old[-2] and rows is None:
                if not stored[-2] or old[-2] % stored[-2]:
                    return None
                x = jnp.repeat(x, old[-2] // stored[-2], len(old) - 2)
            elif stored[-2] != old[-2] and rows and (old[-2] % rows or stored[-2] % rows):
                return None
            count = 1 if rows is None else -(-stored[-2] // rows)
            arrays[name] = x.reshape(*stored[:-2], count, *tail)
        return dataclasses.replace(self, layout=Layout.identity(stored), **arrays)

    def take(self, index: int | jax.Array) -> Self:
        rank, arrays = len(self.layout.storage_shape), {}
        for name, block in ({"codes": ROW} | blocks_of(self)).items():
            size = aligned(block, rank)[0]
            x, at = jnp.asarray(getattr(self, name)), 0 if size is None else index // size
            arrays[name] = jax.lax.dynamic_index_in_dim(x, at, keepdims=False)
        format = reblocked(self.format, lambda block: block[1 - rank :])
        layout = Layout.identity(self.layout.storage_shape[1:])
        return dataclasses.replace(self, format=format, layout=layout, **arrays)

    @functools.cached_property
    def _flat(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Its children, and the static part of the pytree.

        A jitted function flattens and compares its arguments on every call. Since this is cached,
        JAX does both without running Python code: it finds the same tuple object as before.
        """
        arrays = tuple(getattr(self, name) for name in array_names(self.format))
        key = LayoutKey(self.layout)
        return arrays, (self.format, key, self.dtype, self.rotated, self.provisional, self.given)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        (arrays, facts), keys = self._flat, map(jax.tree_util.GetAttrKey, array_names(self.format))
        return list(zip(keys, arrays, strict=True)), facts

    @classmethod
    def tree_unflatten(cls, facts: tuple[Any, ...], arrays: Any) -> Self:
        """Rebuilds a `QArray` without `__init__`, for speed: a KV cache is rebuilt every token."""
        q, (format, key, dtype, rotated, provisional, given) = object.__new__(cls), facts
        layout, fields = key.following(getattr(arrays[0], "shape", None)), vars(q)
        names = _ARRAYS if len(arrays) == len(_ARRAYS) else array_names(format)
        fields.update(zip(names, arrays, strict=True))
        fields.update(format=format, layout=layout, dtype=dtype, rotated=rotated)
        fields.update(provisional=provisional, given=given)
        if layout is key.layout:
            fields["_flat"] = tuple(arrays), facts
        return q

    def __repr__(self) -> str:
        sized = hasattr(self.codes, "dtype") and hasattr(self.codes, "size")
        size = f", {self.nbytes} bytes" if sized else ""
        return f"QArray({self.dtype}[{','.join(map(str, self.shape))}], {self.spec}{size})"


jax.tree_util.register_pytree_with_keys(
    QArray, QArray.tree_flatten_with_keys, QArray.tree_unflatten, operator.attrgetter("_flat")
)


def blocks_of(q: QArray) -> dict[str, Block]:
    """The block of each of `q`'s arrays but the codes. The smoothing factors span all rows."""
    return q.format.blocks | ({} if q.balance is None else {"balance": (None, 1)})


@jax.jit
def _dequantize(q: QArray) -> jax.Array:
    x = codec.decode(q.unpacked(), q.format, q.grid, q.layout.storage_shape[-1])
    x = transforms.rotate(x, q.rotated, inverse=True)
    x = x if q.balance is None else x * transforms.reciprocal(q.balance).astype(x.dtype)
    return q.layout.restore(x.astype(q.dtype)) if x.size != 0 else jnp.zeros(q.shape, q.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize_explicit(q: QArray, sharding: jax.NamedSharding) -> jax.Array:
    return shards.computed(_dequantize, sharding, q)


def _checked_codes(codes: Any, format: Format) -> jax.Array:
    element = format.element
    traced = isinstance(codes, jax.core.Tracer)
    codes = codes if traced else np.asarray(codes)
    if codes.ndim < 2 or not jnp.issubdtype(codes.dtype, jnp.integer):
        raise ValueError(
            f"Codes must be integers of shape (..., rows, K), not {codes.dtype}{codes.shape}. "
            "To round values, call quantize."
        )
    low, high = 0, (len(element.levels) if isinstance(element, Codebook) else 2**element.bits) - 1
    if isinstance(element, Integer):
        low, high = element.code_range[0] - element.narrow, element.code_range[1]
    if not traced and codes.size and not low <= int(codes.min()) <= int(codes.max()) <= high:
        raise ValueError(
            f"The codes of {format} run from {low} to {high}, but these run from {codes.min()} to "
            f"{codes.max()}."
        )
    return jnp.asarray(codes.astype(element.dtype))


def assemble(
    codes: jax.Array, format: Format, grid: Grid, layout: Layout, dtype: DTypeLike
) -> QArray:
    """Packs codes and their grid into a `QArray`, without validating either."""
    arrays: dict[str, Any] = dict.fromkeys(_ARRAYS) | {"codes": packing.pack(codes, format.bits)}
    for name, x in grid.arrays().items():
        arrays[name] = jnp.broadcast_to(x, full_shape(name, format, layout.storage_shape))
    return QArray(**arrays, format=format, layout=layout, dtype=np.dtype(dtype))


def layout_for(shape: tuple[int, ...], format: Format, axis: int | Sequence[int]) -> Layout:
    """How `quantize` rearranges an array of `shape` into (..., rows, K)."""
    rank = max(len(shape), 1)
    given = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    valid = all(isinstance(a, int | np.integer) and -rank <= a < rank for a in given)
    if not valid or len({a % rank for a in given}) < len(given):
        raise ValueError(f"axis={axis!r} does not name distinct axes of an array of {shape}.")
    inner = [a % rank for a in given] if shape else []
    others = [a for a in range(len(shape)) if a not in inner]
    rows = [shape[a] for a in others] or [1]
    blocks = format.blocks.values()
    if any(block[:-1] == (None,) for block in blocks):
        rows = rows if any(len(block) > 2 for block in blocks) else [math.prod(rows)]
    stored = (*rows, math.prod(shape[a] for a in inner))
    if any(len(block) > len(stored) for block in blocks):
        raise ValueError(f"The blocks of {format} have more axes than an array of {stored}.")
    layout = Layout.identity(shape).transpose(others + inner).reshape(stored)
    assert layout is not None
    return layout


@functools.partial(jax.jit, static_argnums=(1, 2, 4))
def _quantize(
    x: jax.Array, format: Format, layout: Layout, given: Grid, sharding: Any, key: Any = None
) -> QArray:
    def rounded(x: jax.Array, sharding: Any, given: Grid, key: Any) -> QArray:
        empty = x.size == 0
        matrix = x.reshape(layout.storage_shape) if empty else shards.arranged(x, layout, sharding)
        matrix = jax.lax.stop_gradient(matrix)
        codes, grid = codec.fit_and_encode(matrix, format, given)
        codes = codes if key is None else stochastic.encode(matrix, format, grid, key)
        q = assemble(codes, format, ranges.with_nans(grid, matrix, format, given), layout, x.dtype)
        return dataclasses.replace(q, given=tuple(given.arrays()))

    return shards.prepared_like(rounded, sharding, x, given, key)


def quantize_in(
    layout: Layout, x: jax.Array, format: Format, given: Grid, key: jax.Array | None = None
) -> QArray:
    """`quantize`, for any arrangement of `x` as (..., rows, K)."""
    given = checked(given, format, layout.storage_shape)
    return _quantize(x, format, layout, given, shards.sharding_of(x), key)


@jax.jit
def with_static(q: QArray, grid: Grid) -> QArray:
    """`q` rounded again onto static parameters, which its updates then keep."""
    return quantize_in(q.layout, q.dequantize(), q.format, grid)


def quantize(
    x: ArrayLike | Prepared,
    format: Format | str,
    axis: int | Sequence[int] = -1,
    *,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    outer: ArrayLike | None = None,
    codebook: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> QArray:
    """Rounds an array to a format. Parameters that are not given are fitted to it.

    Given parameters broadcast against the blocks of `x` with `axis` moved last. A scalar serves
    any format; a vector is read as one value per row, if the format has one block to a row.

    Args:
        x: Real floating-point values.
        format: A `Format`, or its name.
        axis: The axis to be contracted, or several, which are merged in the order given.
        scale: Static scales. Values beyond their range saturate.
        offset: Static zero points, with ONNX's sign, or float offsets.
        outer: The static outer scale of a format with two levels.
        codebook: The entries of a vector format.
        key: A JAX random key. With it, each value goes to either neighbouring level, unbiased.

    Example:
        >>> x = jnp.array([[1.0, -7.0, 2.4]])
        >>> quantize(x, "int4")
        QArray(float32[1,3], int4, 6 bytes)
        >>> quantize(x, "int4").dequantize().tolist()
        [[1.0, -7.0, 2.0]]
        >>> quantize(x, "int4", scale=0.5).dequantize().tolist()  # -7 saturates
        [[1.0, -3.5, 2.5]]
    """
    if isinstance(x, str | Format | Mapping):
        raise TypeError(
            f"quantize takes one array and then its format, but got {brief(x)} first. For a "
            "model's parameters, use quantize_weights."
        )
    format = Format.parse(format)
    if format.stochastic and key is None:
        raise TypeError(f"{format} rounds at random: pass key=, a new jax.random.key on each call.")
    format = format.nearest
    x = x.dequantize() if isinstance(x, Prepared) else jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"quantize takes real floating-point values, not {x.dtype}. Cast them, or pass "
            "ready codes to QArray.from_codes."
        )
    layout = layout_for(x.shape, format, axis)
    given = Grid(scale, offset, outer, codebook).arrays()
    for name, value in given.items():
        block = format.blocks.get(name)
        if block and block[-1] is None and np.ndim(value) == 1:
            given[name] = (value if isinstance(value, jax.Array) else np.asarray(value))[:, None]
    q = quantize_in(layout, x, format, Grid(**given), key)
    return ranges.held(q, x) if scale is None and outer is None else q

"""Trainable changes to a `QArray`, which keep its format and its size.

Each change is a float *latent*. Scales and smoothing factors are multiplied by the exponential of
theirs, and float offsets are shifted in proportion to theirs. Once a code's latent exceeds 0.5, the
code becomes its *neighbour*: the next level towards the float weight. The forward pass uses only
values that can be stored, and gradients pass straight through the rounding.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Integer, QArray, Vectors, blocks, codec, packing, scales
from jaxquant.formats import transforms as bases
from jaxquant.formats.format import whole_range
from jaxquant.formats.rounding import widen
from jaxquant.ptq.simulation import without_sharding_rules

Latents = dict[str, jax.Array]

# The most that a code's latent value starts at. Noise alone seldom takes it past a half.
_NEAR = 0.4


class Start(NamedTuple):
    """A weight before training, and its codes' packed neighbours if codes are trained."""

    q: QArray
    neighbours: Any = None


def has_fine_scales(format: Format) -> bool:
    """Whether the format's block scales are stored finely enough to move by a few percent."""
    if format.scale is None or format.scale.dtype in ("e8m0", "e4m3", "e5m2"):
        return False
    whole = whole_range(format.scale.dtype)
    return whole is None or whole[1] >= 31


def _plain(q: QArray) -> tuple[Format, Any]:
    """The format and grid (scales and offsets) of `q`, without its column permutation."""
    return dataclasses.replace(q.format, permuted=False), dataclasses.replace(q.grid, order=None)


def _neighbours(q: QArray, floats: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each code's packed neighbour, and how far towards it the float lies, capped at `_NEAR`."""
    (format, grid), codes = _plain(q), q.unpacked()
    element: Any = format.element
    w = bases.transformed(q.layout.arrange(floats), q.balance, q.rotated)
    w = w if q.order is None else codec.permute(w, q.order)
    count = len(element.levels) if hasattr(element, "levels") else 2**element.bits
    low, high = element.code_range if isinstance(element, Integer) else (0, count - 1)
    every = np.arange(low, high + 1).astype(codes.dtype)
    with jax.ensure_compile_time_eval():
        levels = np.asarray(element.decode(jnp.asarray(every), jnp.float32))
    finite = np.flatnonzero(np.isfinite(levels))
    rising, first = np.unique(levels[finite], return_index=True)
    value = codec.decode(codes, format, grid)
    up = codec.in_levels(w, format, grid)[0] > codec.in_levels(value, format, grid)[0]
    rank = jnp.asarray(np.searchsorted(rising, levels))[codes.astype(jnp.int32) - low]
    other = jnp.asarray(every[finite][first])[jnp.clip(rank + 2 * up - 1, 0, len(rising) - 1)]
    gap = jnp.abs(codec.decode(other, format, grid) - value)
    share = jnp.abs(w - value) / jnp.where(gap > 0, gap, jnp.inf)
    return packing.pack(other, format.bits), jnp.minimum(share, _NEAR).astype(jnp.float32)


@jax.jit
def _with_neighbours(q: QArray, floats: jax.Array) -> tuple[jax.Array, jax.Array]:
    return without_sharding_rules(_neighbours, (q.codes, q.codes))(q, floats)


def begin(q: QArray, floats: Any, balance: bool, rounding: bool) -> tuple[Start, Latents]:
    """Creates latents for a weight's scales and offsets, and if asked its smoothing and codes."""
    format = q.format
    names = ["outer"] * bool(format.outer) + ["balance"] * (balance and q.balance is not None)
    # Coarse scales are trained only with the codes: both move in jumps, which seldom help.
    movable = format.scale and format.scale.dtype != "e8m0" and not format.shares_byte
    if movable and (rounding or has_fine_scales(format)):
        names.append("scale")
    if format.offset and not (format.offset.is_zero_point or format.outer):
        names.append("offset")
    latents = {name: jnp.zeros_like(getattr(q, name), jnp.float32) for name in names}
    if not rounding or format.bits > 8 or isinstance(format.element, Vectors):
        return Start(q), latents
    neighbours, latents["codes"] = _with_neighbours(q, floats)
    return Start(q, neighbours), latents


def _offset_unit(q: QArray) -> jax.Array:
    low, high = q.format.element.range
    return jnp.abs(scales.read(q.scale)).mean() * (high - low) / 4


def _codes(start: Start, latents: Latents) -> tuple[jax.Array, jax.Array | None]:
    """The current codes, unpacked, and their neighbours, or None if codes are not trained."""
    codes = start.q.unpacked()
    if "codes" not in latents:
        return codes, None
    other = dataclasses.replace(start.q, codes=start.neighbours).unpacked()
    return jnp.where(latents["codes"] > 0.5, other, codes), other


def _changes(start: Start, latents: Latents) -> dict[str, jax.Array]:
    q, changes = start.q, {}
    for name, latent in latents.items():
        old = getattr(q, name)
        if name == "codes":
            new = packing.pack(_codes(start, latents)[0], q.format.bits)
        elif name == "offset":
            new = widen(old) + latent * _offset_unit(q)
        elif name == "scale" and (scale := q.format.scale):
            new, whole = scales.read(old) * jnp.exp(latent), whole_range(scale.dtype)
            new = jnp.clip(jnp.rint(new), *whole) if whole else scales.store(new, scale)
        else:
            divides = name == "balance" or q.format.divided
            new = widen(old) * jnp.exp(-latent if divides else latent)
        changes[name] = new.astype(old.dtype)
    return changes


@jax.jit
def changes(start: Start, latents: Latents) -> dict[str, jax.Array]:
    """The arrays of the `QArray` that the latent values change, by name."""
    like = {name: getattr(start.q, name) for name in latents}
    return without_sharding_rules(_changes, like)(start, latents) if latents else {}


def values(start: Start, latents: Latents) -> jax.Array:
    """Dequantizes the changed `QArray`, with a straight-through gradient for each latent."""
    fixed = lax.stop_gradient(latents)
    zero = {name: latents[name] - fixed[name] for name in latents}
    parameters = {name: x for name, x in fixed.items() if name != "codes"}
    q = dataclasses.replace(start.q, **_changes(start, parameters))  # type: ignore[arg-type]
    (format, grid), (codes, other), shape = _plain(q), _codes(start, fixed), q.layout.storage_shape
    decode = functools.partial(codec.decode, format=format, grid=grid, k=shape[-1])

    def spread(name: str) -> Any:
        return blocks.expand(zero[name], format.blocks[name], shape) if name in zero else 0

    x = scaled = decode(codes)
    if format.offset and not format.offset.is_zero_point:
        offsets = codec.offsets(format, grid, shape)
        scaled = x - blocks.expand(widen(offsets), format.offset_block or (), shape)
    x += scaled * (spread("scale") + spread("outer"))
    x += spread("offset") * _offset_unit(start.q) if "offset" in zero else 0
    x += 0 if other is None else zero["codes"] * (decode(other) - decode(q.unpacked()))
    x = x if q.order is None else codec.permute(x, jnp.argsort(q.order))
    x = bases.rotate(x, q.rotated, inverse=True)
    x = x if q.balance is None else x * (bases.reciprocal(q.balance) * (1 + zero.get("balance", 0)))
    return q.layout.restore(x.astype(q.dtype))

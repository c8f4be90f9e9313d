"""One emulated product: split, multiply, join, and with a guard, verify or fall back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.xla.tiles import stored
from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import Step
from jaxquant.multiword import Code, Scale, guard
from jaxquant.multiword.rows import Recipe
from jaxquant.schemes.ozaki.operands import Operand, Split, split

# Smaller operands stay in the cache, where transposing them again costs less than another pass.
_WORTH_STORING = 2**16


def _arrange(
    c: Contraction, inner: Contraction, operand: Operand, side: int, recipe: Recipe, backend: Any
) -> Split:
    """One side, split, in the axes of `inner`."""
    shape, contracted = inner.shape(side), inner.contracted(side)
    if operand.split is None:

        def write(words: tuple[jax.Array, ...], scale: Scale) -> jax.Array:
            return backend.ozaki_split(inner, words, side, scale, recipe.code)

        values = operand.values.transpose(c.order(side)).reshape(shape)
        target, moved = backend.target, c.order(side) != tuple(sorted(c.order(side)))
        large = c.is_concrete and values.size >= _WORTH_STORING
        if moved and large and target.platform == "cpu" and not target.partitioned:
            # Each pass would transpose it again. Flattened, it can lie in only one order.
            values = stored(values.reshape(-1)).reshape(shape)
        return split(values, contracted, recipe, write)
    planes, rows, bounds, magnitudes = operand.split
    per_row = [1 if a in contracted else size for a, size in enumerate(shape)]
    rows, bounds = jax.tree.map(lambda x: x.reshape(per_row), (rows, bounds))
    return Split(
        tuple(stack.reshape(recipe.code.count, *shape) for stack in planes),
        rows,
        bounds,
        None if magnitudes is None else magnitudes.reshape(shape),
    )


def _digits(c: Contraction, lhs: Split, rhs: Split, code: Code, backend: Any) -> list[jax.Array]:
    """The digits of the product's real part, and of its imaginary part if it has one."""
    if len(lhs.planes) != len(rhs.planes) or len(lhs.planes) == 1:
        pairs = [(a, b) for a in lhs.planes[:2] for b in rhs.planes[:2]]
        return [backend.ozaki_multiply(c, a, b, code) for a, b in pairs]
    # Karatsuba's three products cancel in integers, so they cost no accuracy.
    real, imaginary, mixed = (
        backend.ozaki_multiply(c, a, b, code).astype(jnp.int32)
        for a, b in zip(lhs.planes, rhs.planes, strict=True)
    )
    return [code.normalize(real - imaginary), code.normalize(mixed - real - imaginary)]


def _accepted(
    c: Contraction,
    sides: list[Split],
    scales: list[Scale],
    recipe: Recipe,
    dtype: np.dtype,
    backend: Any,
) -> jax.Array:
    (_, lhs_rows, lhs_bounds, lhs), (_, rhs_rows, rhs_bounds, rhs) = sides
    assert lhs is not None and rhs is not None and lhs_bounds and rhs_bounds
    if lhs.dtype == jnp.int8:
        steps = [Step(b.step, jnp.ones_like(b.step)) for b in (lhs_bounds, rhs_bounds)]
        single = dataclasses.replace(c, dtype=np.dtype(np.float32))
        magnitude = backend.scaled_dot(single, lhs, rhs, *steps)
    else:
        magnitude = lax.dot_general(lhs, rhs, c.dimension_numbers, lax.Precision.DEFAULT)

    def spread(tree: Any, side: int) -> Any:
        return jax.tree.map(lambda x: c.spread(x, side), tree)

    exponent = spread(lhs_rows.exponent, 0) + spread(rhs_rows.exponent, 1)
    scale = spread(scales[0], 0).times(spread(scales[1], 1))
    bounds = spread(lhs_bounds, 0), spread(rhs_bounds, 1)
    return guard.accepted(*bounds, magnitude, exponent, scale, recipe, dtype)


def emulate(c: Contraction, lhs: Operand, rhs: Operand, recipe: Recipe, backend: Any) -> jax.Array:
    """The emulated product, with NaN where a row is not finite or the guard refuses."""
    real = np.dtype(jnp.finfo(c.dtype).dtype)
    wide = any(jnp.finfo(x.dtype).bits == 64 for x in (c, lhs.values, rhs.values))
    word = np.dtype(np.float64 if wide and not recipe.paired else np.float32)
    words = 2 if recipe.paired and real == np.float64 else 1
    inner = c.grouped(0).grouped(1) if backend.target.partitioned else c.as_matrices()
    inner = dataclasses.replace(inner, dtype=word)

    sides = [_arrange(c, inner, x, side, recipe, backend) for side, x in enumerate((lhs, rhs))]
    scales = [side.rows.outward(recipe, word) for side in sides]
    parts = []
    for digits in _digits(inner, sides[0], sides[1], recipe.code, backend):
        high, *low = backend.ozaki_join(inner, digits, *scales, recipe.code, words)
        parts.append(sum((x.astype(real) for x in low), high.astype(real)))
    if recipe.precision:
        range_of = word if words == 2 else real
        accepted = _accepted(inner, sides, scales, recipe, range_of, backend)
        for part in parts:
            # Close to the largest float, only native knows whether it overflows.
            accepted &= jnp.abs(part) < float(jnp.finfo(range_of).max) / 2
        parts = [jnp.where(accepted, part, jnp.full_like(part, np.nan)) for part in parts]
    result = lax.complex(*parts) if len(parts) == 2 else parts[0].astype(c.dtype)
    return result.reshape(c.out_shape)


def mend(c: Contraction, lhs: jax.Array, rhs: jax.Array, emulated: jax.Array) -> jax.Array:
    """Replaces each NaN by the native result, which is computed only if there is one."""

    def fall_back(emulated: jax.Array) -> jax.Array:
        common = np.dtype(jnp.promote_types(lhs.dtype, rhs.dtype))
        native = lax.dot_general(
            lhs.astype(common),
            rhs.astype(common),
            c.dimension_numbers,
            precision=lax.Precision.HIGHEST,
            preferred_element_type=c.dtype if c.dtype.itemsize > common.itemsize else None,
        )
        return jnp.where(jnp.isnan(emulated), native.astype(c.dtype), emulated)

    # Without the barrier, XLA joins the digits twice: for the test and for the result.
    emulated = lax.optimization_barrier(emulated)
    return lax.cond(jnp.isnan(emulated).any(), fall_back, lambda emulated: emulated, emulated)

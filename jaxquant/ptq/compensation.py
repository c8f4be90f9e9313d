"""GPTQ's core: rounds a matrix so that its products with known inputs change least.

With `H = XᵀX` of the inputs and `E` the rounding error, the products' squared error is
`tr(E H Eᵀ)`. Write `H = U D Uᵀ`, with `U` unit upper triangular. That error is then
`Σⱼ Dⱼ ‖Eⱼ + Σᵢ₌₀..ⱼ₋₁ Eᵢ Uᵢⱼ‖²`, so column j is rounded after adding the inner sum to it. This is
GPTQ (Frantar et al., 2022) in a form that inverts nothing.

Where the inputs `X̃` of the quantized model have drifted from the native `X`, the weight first moves
toward the least-squares solution of `X̃ W̃ᵀ = X Wᵀ`. Rounding that is the same problem as above.
Both steps then take more damping, the fewer rows `X` has for each column.

Scales are fitted before any column is rounded. Columns can therefore go in any order, and the
result is an ordinary array of its format.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Grid, Offset, blocks, codec
from jaxquant.formats.format import ROW

# GPTQ's lazy batch: the errors of this many columns reach later columns in one matrix product.
_CHUNK = 64
_SHRINKS = np.linspace(1, 0.55, 16)
# Under the rule "mse" a scale may also grow, in steps that miss no E4M3 value.
_AROUND = 2 ** (np.arange(-5, 11) / 11)
# A power-of-two scale has only its neighbours to try, and the OCP rule already rounds down.
_POWERS = np.array([1, 2, 0.5])
# Extra damping, in units of K / (rows of X), for rounding and for the drift correction. Without it
# each layer overfits the previous one's errors, and weights shrink in every direction that
# calibration did not excite.
_PRIOR, _DRIFT_PRIOR = 0.3, 4.0
# The drift correction's least damping. Noisy inputs shrink a least-squares fit, layer after layer.
_LEAST_RIDGE = 1 / 3

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `gptq` that have these names."""

    ordered: bool
    clip: bool
    damping: float


@dataclasses.dataclass
class Inputs:
    """Statistics of the activations `X` that multiply one weight `W` of shape (batch, rows, K).

    Attributes:
        hessian: `XᵀX / unit²`, as (batch, K, K). The unit keeps the squares within range.
        drift: `W (X_native − X)ᵀ X / unit²` over each half of the inputs, as (batch, 2, rows, K).
        count: With `drift`, the rows of `X` that are not zero.
    """

    hessian: Any
    unit: float
    drift: Any = None
    count: int = 1

    def add(self, hessian: np.ndarray, unit: float) -> None:
        if unit > self.unit:
            self.hessian *= (self.unit / unit) ** 2
            self.unit = unit
        self.hessian += hessian if unit == self.unit else hessian * (unit / self.unit) ** 2


def _clipped_grid(w: jax.Array, importance: jax.Array, format: Format, given: Grid) -> Grid:
    """Searches each block's scale for the least squared error, weighing columns by `importance`."""
    grid = codec.fit(w, format, given)
    if format.scale is None or given.scale is not None:
        return grid
    own_offset = format.offset is not None and format.offset.block is None and given.offset is None
    fixed = dataclasses.replace(grid, scale=None, offset=None if own_offset else grid.offset)
    block, peak = format.scale.block, jnp.maximum(jnp.abs(w).max(), jnp.finfo(w.dtype).tiny)
    factors = _POWERS if format.scale.dtype == "e8m0" else _SHRINKS
    if format.scale.rule == "mse":
        nearest = dataclasses.replace(format.scale, rule="nearest")
        format, factors = dataclasses.replace(format, scale=nearest), _AROUND

    def attempt(best: Any, factor: jax.Array) -> tuple[Any, None]:
        new = codec.fit(w * factor, format, fixed)
        error = (codec.decode(codec.encode(w, format, new), format, new) - w) / peak
        cost = blocks.reduce(jnp.sum, jnp.square(error) * importance[None], block)
        trial = (cost, new.scale, new.offset if own_offset else None)
        return jax.tree.map(functools.partial(jnp.where, cost < best[0]), trial, best), None

    worst = jnp.full(blocks.counts(w.shape, block), jnp.inf, w.dtype)
    start = (worst, grid.scale, grid.offset if own_offset else None)
    (_, scale, offset), _ = lax.scan(attempt, start, jnp.asarray(factors, w.dtype))
    return dataclasses.replace(grid, scale=scale, offset=offset if own_offset else grid.offset)


def _by_columns(format: Format, grid: Grid, shape: tuple[int, ...]) -> tuple[Format, Any]:
    """A format for rounding one column, and a function from a column's index to its scales."""
    if format.scale is None:
        return format, lambda column: grid
    tables = {
        name: blocks.expand(values, (format.blocks[name][0], None), shape).T
        for name, values in grid.arrays().items()
    }

    def grid_of(column: jax.Array) -> Grid:
        at = {name: column // (format.blocks[name][1] or shape[1]) for name in tables}
        pick = functools.partial(lax.dynamic_index_in_dim, axis=0, keepdims=False)
        return Grid(**{name: pick(table, at[name])[:, None] for name, table in tables.items()})

    scale = dataclasses.replace(format.scale, block=ROW)
    offset = format.offset and Offset(format.offset.dtype)
    outer = format.outer and ROW
    return dataclasses.replace(format, scale=scale, offset=offset, outer=outer), grid_of


def _factor(hessian: jax.Array, damping: Any) -> jax.Array:
    """The upper Cholesky factor `U √D` of the damped Hessian. Damping grows until it exists."""
    eye = jnp.eye(len(hessian), dtype=hessian.dtype)

    def attempt(state: Any) -> Any:
        lower = lax.linalg.cholesky((hessian + state[0] * eye)[::-1, ::-1], symmetrize_input=False)
        return state[0] * 10, lower[::-1, ::-1]

    def failed(state: Any) -> jax.Array:
        return ~(jnp.diagonal(state[1]) > 0).all() & jnp.isfinite(state[0])

    first = jnp.maximum(damping, jnp.finfo(eye.dtype).eps).astype(eye.dtype)
    return lax.while_loop(failed, attempt, (first, 0 * eye))[1]


def _correction(upper: jax.Array, drift: jax.Array) -> jax.Array:
    """The (rows, K) update of the weight that offsets input drift, given `H = upper upperᵀ`.

    With few inputs for each column, most of the least-squares solution is noise. So each of its
    whitened columns is shrunk to the share on which the two halves of the inputs agree.
    """
    solve = functools.partial(lax.linalg.triangular_solve, upper, left_side=True)
    a, b = jnp.split(solve(drift.reshape(-1, len(upper)).T), 2, 1)
    peak = jnp.maximum(jnp.abs(a + b).max(), jnp.finfo(a.dtype).tiny)
    agreed, whole = (((x / peak) * (y / peak)).sum(1) for x, y in ((4 * a, b), (a + b, a + b)))
    share = jnp.clip(agreed / jnp.where(whole > 0, whole, 1), 0, 1)
    return solve((a + b) * share[:, None], transpose_a=True).T


def _in_turn(
    w: jax.Array, feedback: jax.Array, order: jax.Array, format: Format, grid_of: Any
) -> jax.Array:
    """GPTQ's loop: returns the codes of `w[j] + feedback[j] @ errors`, for each j in turn.

    Columns are along the first axis here, in `order`, and fill whole chunks.
    """

    def chunk(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, weights, columns = (
            lax.dynamic_slice_in_dim(x, start, _CHUNK) for x in (w, feedback, order)
        )
        targets = own + _matmul(weights, errors)
        within = lax.dynamic_slice_in_dim(weights, start, _CHUNK, 1)

        def column(recent: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
            grid = grid_of(columns[j])
            codes = codec.encode((targets[j] + _matmul(within[j], recent))[:, None], format, grid)
            rounded = codec.decode(codes, format, grid)[:, 0].astype(w.dtype)
            return recent.at[j].set(own[j] - rounded), codes[:, 0]

        recent, codes = lax.scan(column, jnp.zeros_like(own), jnp.arange(_CHUNK))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, 0), codes

    return lax.scan(chunk, jnp.zeros_like(w), jnp.arange(0, len(w), _CHUNK))[1].reshape(w.shape)


def compensate(
    w: jax.Array,
    hessian: jax.Array,
    drift: Any,
    count: Any,
    format: Format,
    given: Grid,
    options: Options,
) -> tuple[jax.Array, Grid]:
    """Rounds a (rows, K) `w` by GPTQ, with the statistics of `Inputs`. Returns codes and scales."""
    if format.permuted:
        order = jnp.argsort(-jnp.diagonal(hessian)) if given.order is None else given.order[0]
        order, plain = order.astype(jnp.int32), dataclasses.replace(format, permuted=False)
        given = dataclasses.replace(given, order=None)
        hessian, drift = hessian[order][:, order], None if drift is None else drift[..., order]
        codes, grid = compensate(w[:, order], hessian, drift, count, plain, given, options)
        return codes, dataclasses.replace(grid, order=order[None])
    level = jnp.diagonal(hessian).mean()
    level = jnp.where(level > 0, level, 1)
    hessian = (hessian / level).astype(w.dtype)
    order = jnp.argsort(-jnp.diagonal(hessian)) if options.ordered else jnp.arange(len(hessian))
    damping = options.damping
    if drift is not None:
        scarcity = len(hessian) / count
        ridged = _factor(hessian, damping + jnp.maximum(_DRIFT_PRIOR * scarcity, _LEAST_RIDGE))
        w = w + _correction(ridged, (drift / level).astype(w.dtype))
        damping += _PRIOR * scarcity
    back, upper = jnp.argsort(order), _factor(hessian[order][:, order], damping)
    roots = jnp.diagonal(upper)
    # What a column's rounding costs once later columns have made up for it is Dⱼ, not Hⱼⱼ.
    importance = jnp.square(roots)[back]
    grid = (
        _clipped_grid(w, importance, format, given) if options.clip else codec.fit(w, format, given)
    )
    extra = (0, -len(order) % _CHUNK)
    feedback = jnp.pad(jnp.tril(upper.T / roots[:, None], -1), extra)
    columns = jnp.pad(w.T[order], [extra, (0, 0)])
    codes = _in_turn(columns, feedback, jnp.pad(order, extra), *_by_columns(format, grid, w.shape))
    return codes[back].T, grid

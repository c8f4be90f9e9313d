"""Propagates a padding mask through a function, so that calibration ignores padded positions.

Beside each value that comes from the batch runs a boolean array of its shape, false where it
belongs to a position that is left out. Steps that move entries move it too. An entry is kept if
all entries that it is computed from are; but a sum is kept if any of its terms is, since that is
how attention and pooling look past padding.

    >>> x, keep = jnp.ones((2, 2)), jnp.array([True, False])
    >>> following(lambda x: kept(jnp.exp(x).T.ravel()), keep, (x,)).tolist()
    [True, False, True, False]
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxquant._util.warnings import brief
from jaxquant.contraction import Contraction
from jaxquant.interpreter import Product, SiteInfo, Value
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import LOOPS, branches_of, call_of, is_batched_while, loop_of, rerun
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import FORWARDING, REPLACEMENT, data_operands
from jaxquant.ptq.segments import arrays_of, program_of
from jaxquant.tracking.leaves import is_array

Mask = Callable[..., Any]


def _everything(x: Any) -> jax.Array:
    return jnp.ones_like(x, bool)


_kept_p, _only_p = core.Primitive("jaxquant_kept"), core.Primitive("jaxquant_only")
_kept_p.def_abstract_eval(lambda x: x.update(dtype=np.dtype(bool), weak_type=False))
_only_p.def_abstract_eval(lambda x, keep: x)
mlir.register_lowering(_kept_p, mlir.lower_fun(_everything, multiple_results=False))
mlir.register_lowering(_only_p, lambda ctx, x, keep: [x])


def kept(x: jax.Array) -> jax.Array:
    """The mask of `x`, true at the entries that are kept. Call it inside `following`."""
    return _kept_p.bind(x)


def _fits(keep: Any, leaf: Any) -> bool:
    if not is_array(leaf) or leaf.ndim < keep.ndim:
        return False
    return all(n in (1, m) for n, m in zip(keep.shape, leaf.shape, strict=False))


def mask_of(mask: Mask | None, batch: Sequence[Any]) -> Any:
    """Calls the user's `mask` on a batch and checks the result. None if there is no mask."""
    if mask is None:
        return None
    if not callable(mask):
        raise TypeError(
            f"mask must be a function of a batch's arguments, such as `lambda tokens: tokens != 0`"
            f", but got {brief(mask)}."
        )
    keep = mask(*batch)
    keep = keep if isinstance(keep, jax.Array) else np.asarray(keep)
    if keep.dtype != bool:
        raise TypeError(f"mask must return booleans, but returned {keep.dtype}. Compare with != 0.")
    if not any(_fits(keep, leaf) for leaf in jax.tree.leaves(batch)):
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch) if is_array(leaf)]
        raise ValueError(
            f"mask returned the shape {keep.shape}, but none of the batch's arrays begins with "
            f"those axes: they have {shapes}. Give it a size of 1 for each axis that it skips."
        )
    return keep


def by_whole_windows(info: SiteInfo, product: Product) -> Product:
    """Inside `following`, masks out each convolution window that has any masked entry."""
    if info.primitive != "conv_general_dilated":
        return product
    x = product.lhs.array
    keep = kept(x) & kept(x).all(product.contraction.contracted(0), keepdims=True)
    return Product(Value(_only_p.bind(x, keep), product.lhs.access), product.rhs, product.params)


def without_padding(info: SiteInfo, product: Product) -> Product:
    """Inside `following`, returns the product with its masked-out activations set to zero."""
    lhs, rhs = (
        value if is_weight else Value(jnp.where(kept(value.array), value.array, 0))
        for value, is_weight in zip((product.lhs, product.rhs), info.weights, strict=True)
    )
    return Product(lhs, rhs, product.params)


class _Masked(NamedTuple):
    """A value and its mask. A `keep` of None keeps every entry."""

    x: Any
    keep: Any = None

    def full(self) -> Any:
        return _everything(self.x) if self.keep is None else self.keep


def following(fn: Callable[..., Any], keep: Any, batch: Sequence[Any]) -> Any:
    """Runs `fn(*batch)` and propagates the mask `keep`, for `kept` to read. Call it in a trace.

    `keep` applies to each array of the batch that begins with its axes. None masks nothing.
    """
    if keep is None:
        return fn(*batch)
    program, result = program_of(fn, *batch)
    inputs = [_Masked(x, _spread(keep, x) if _fits(keep, x) else None) for x in arrays_of(batch)]
    return result.fill([value.x for value in _run(program, inputs)])


def _spread(leading: Any, x: Any) -> jax.Array:
    return _everything(x) & jnp.expand_dims(leading, range(leading.ndim, x.ndim))


def _run(program: Program, inputs: Sequence[_Masked]) -> list[_Masked]:
    return program.evaluate(inputs, _apply, _Masked)


def _apply(eqn: Equation, operands: list[_Masked]) -> list[_Masked]:
    name, arrays = eqn.primitive.name, [value.x for value in operands]
    if eqn.primitive is _kept_p:
        return [_Masked(operands[0].full())]
    if eqn.primitive is _only_p:
        return [_Masked(*arrays)]
    if all(value.keep is None for value in operands):
        return list(map(_Masked, compat.bind(eqn, arrays)))
    if name in LOOPS and not is_batched_while(eqn):
        return _loop(eqn, operands)
    if name == "cond":
        return _cond(eqn, operands)
    if name != "shard_map" and (body := call_of(eqn)):
        return _run(body, operands)
    if any(map(_asks, compat.programs_in(eqn))):
        raise ValueError(
            f"The mask cannot follow values into {name}, so the sites in it would see the "
            "padding. Pass batches that have no padding and no mask=, or run the model without "
            f"{name} for this call."
        )
    results = compat.bind(eqn, arrays)
    return list(map(_Masked, results, _keeps(eqn, operands, results)))


def _asks(program: Program) -> bool:
    eqns = program.jaxpr.eqns
    return any(e.primitive is _kept_p or any(map(_asks, compat.programs_in(e))) for e in eqns)


def _keeps(eqn: Equation, operands: list[_Masked], results: list[Any]) -> list[Any]:
    name, p, first = eqn.primitive.name, eqn.params, operands[0]
    data = data_operands(name)
    if data and name not in FORWARDING | {"gather", "scatter", "select_n", "convert_element_type"}:
        moved = range(len(operands))[data]
        return compat.bind(eqn, [v.full() if i in moved else v.x for i, v in enumerate(operands)])
    if name == "gather":
        keep = compat.bind(eqn, [first.full(), operands[1].x], fill_value=True)[0]
        return [keep & jnp.expand_dims(operands[1].full().all(-1), p["dimension_numbers"][0])]
    if name == "dot_general":
        c = Product(*(Value(v.x) for v in operands), p).contraction  # type: ignore[call-arg,arg-type]
        return [_of_product(c, operands, results[0])]
    if name == REPLACEMENT:
        pair = [operands[p["call"].position(side)] for side in (0, 1)]
        return [_of_product(p["call"].contraction, pair, results[0])]
    if name == "conv_general_dilated":
        dropped = [(~first.full()).astype(first.x.dtype), jnp.ones_like(operands[1].x)]
        return [compat.bind(eqn, dropped)[0] < 0.5]
    if name in ("reduce_window_max", "reduce_window_min", "reduce_window_sum"):
        sign = -1.0 if name.endswith("min") else 1.0
        return [sign * compat.bind(eqn, [jnp.where(first.keep, 0.0, sign)])[0] < 0.5]
    if name.startswith(("reduce_", "argm")) and "axes" in p:
        return [first.keep.any(p["axes"])]
    if name in FORWARDING:
        return [value.keep for value in operands]
    return [_by_leading_axes(operands, y) for y in results]


def _of_product(c: Contraction, operands: Sequence[_Masked], result: Any) -> jax.Array:
    keep = _everything(result)
    for side, value in enumerate(operands):
        if value.keep is not None:
            keep &= c.spread(value.keep.any(c.contracted(side), keepdims=True), side)
    return keep


def _by_leading_axes(operands: Sequence[_Masked], result: Any) -> Any:
    """The default mask of a result, for operations that leave the leading axes in place."""
    if not isinstance(jax.typeof(result), jax.core.ShapedArray):
        return None
    keeps = []
    for keep in (value.keep for value in operands if value.keep is not None):
        pairs = enumerate(zip(keep.shape, jnp.shape(result), strict=False))
        same = next((a for a, (n, m) in pairs if n not in (1, m)), min(keep.ndim, jnp.ndim(result)))
        keeps.append(_spread(keep.any(tuple(range(same, keep.ndim))), result))
    return functools.reduce(jnp.logical_and, keeps)


def _loop(eqn: Equation, operands: list[_Masked]) -> list[_Masked]:
    """Runs a loop. The carry keeps its initial mask, so a padded step masks no later ones."""
    loop = loop_of(eqn)
    initial, count = operands[loop.carry], loop.carried

    def masked(state: list[Any]) -> list[_Masked]:
        return [_Masked(x, value.keep) for x, value in zip(state, initial, strict=True)]

    def goes_on(state: list[Any]) -> jax.Array:
        assert loop.test is not None
        return _run(loop.test, operands[loop.test_consts] + masked(state))[0].x

    def step(state: list[Any], _: Any, entries: list[_Masked]) -> tuple[list[Any], list[_Masked]]:
        results = _run(loop.body, operands[loop.consts] + masked(state) + entries)
        return [value.x for value in results[:count]], results[count:]

    state, ys = rerun(eqn, step, [value.x for value in initial], operands[loop.xs], goes_on)
    return masked(state) + ys


def _cond(eqn: Equation, operands: list[_Masked]) -> list[_Masked]:
    def branch(body: Program) -> list[_Masked]:
        return [_Masked(v.x, v.full()) for v in _run(body, operands[1:])]

    return lax.switch(operands[0].x, [functools.partial(branch, b) for b in branches_of(eqn)])

"""How JAX transforms the primitive: its derivatives, `vmap`, and the policies of `checkpoint`.

Derivatives are straight-through: those of the exact product, in the backward precisions.
The product with a tangent already has the backward precision, so that `jvp` and `grad` agree on
which products are rounded. Each is rounded along the axis that it contracts itself.
Activations are saved for the backward pass in quantized form, where that pass would round them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.backends import Selector, Target
from jaxquant.backends.devices import lowering_target
from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.qarray import QArray, assemble
from jaxquant.interpreter import Product, Value, interpret
from jaxquant.jaxprs import compat
from jaxquant.replace.primitive.call import Call, Operands, SiteConfig, dot_p, multiply, replacing
from jaxquant.replace.primitive.lowering import scheme_settings
from jaxquant.schemes import keys

# Rounds the rhs of a backward product. Like `dot_p`, it is expanded once its target is known.
round_p = core.Primitive("jaxquant_round")
round_p.multiple_results = True
_ANYWHERE = Target("", partitioned=True, portable=True)


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    given = call.tree.unflatten(primals)
    forward, backward = _for_both_passes(call, given) or (None, None)
    operands, tree = jax.tree.flatten(given._replace(rounded=forward) if forward else given)
    result = dot_p.bind(*operands, call=dataclasses.replace(call, tree=tree))
    terms = [
        _term(call, primals, side, tangents[call.position(side)], None if side else backward)
        for side in (0, 1)
        if call.stand_ins[side] is None and type(tangents[call.position(side)]) is not ad.Zero
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _term(
    call: Call, primals: Sequence[Any], side: int, tangent: jax.Array, rounded: QArray | None
) -> jax.Array:
    """The product of one side's tangent with the other side, which may be `rounded` already."""
    given, c, config = call.tree.unflatten(primals), call.contraction, call.config.derivative(side)
    if given.static is not None and (scheme := call.config.nominal):
        tangent = scheme.mask(c, given.lhs, given.rhs, given.static, side, tangent)
    key = keys.fold(given.key, side + 1)

    def term(tangent: jax.Array, other: jax.Array, key: Any, residual: Any) -> jax.Array:
        pair = (Value(tangent), Value(other))
        product = Product(pair[side], pair[1 - side], dict(call.params))
        return multiply(product, config, key=key, residual=residual)

    # Under a checkpoint, the arguments are all that reverse mode saves.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def from_codes(tangent: jax.Array, codes: QArray, key: Any) -> jax.Array:
        return term(tangent, pulling.from_matrix(codes.dequantize(), 1), key, codes)

    other, pulling = call.array(primals, 1 - side), _pulling(c, side)
    # A weight is alive anyway, so keeping it rounded as well would only add memory.
    if call.config.weights[1 - side] or call.stand_ins[1 - side] is not None:
        return term(tangent, other, key, rounded)
    codes = _saved(other, key, pulling, _transposed(config))
    return from_codes(tangent, codes, key) if codes else term(tangent, other, key, None)


def _transposed(config: SiteConfig) -> SiteConfig:
    """The config for JAX's transposed product, which has the cotangent as its lhs."""
    return dataclasses.replace(config, weights=(False, any(config.weights)))


def _pulling(c: Contraction, side: int) -> Contraction:
    """The backward contraction that gives one side's gradient: the cotangent by the other side."""
    batch, first = len(c.batch(0)), len(c.free(0))
    rank = len(c.out_shape)
    summed = range(batch, batch + first) if side else range(batch + first, rank)
    dims = ((tuple(summed), c.free(1 - side)), (tuple(range(batch)), c.batch(1 - side)))
    return Contraction(c.out_shape, c.shape(1 - side), dims, c.dtype)


def pulled_back(
    product: Callable[..., jax.Array], side: int, like: Any, cotangent: jax.Array, other: jax.Array
) -> jax.Array:
    """The cotangent of one side of a native product, whose type is `like`."""
    linear = (lambda x: product(other, x)) if side else (lambda x: product(x, other))
    return jax.linear_transpose(linear, like)(cotangent)[0]


def transpose(cotangent: Any, *operands: Any, call: Call) -> list[Any]:
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    given, aval = call.tree.unflatten(operands), operands[call.position(side)].aval
    config = _transposed(call.config.derivative(side))

    def how(product: Product) -> jax.Array:
        expected = _pulling(call.contraction, side).dimension_numbers
        fits = product.contraction.dimension_numbers == expected
        return multiply(product, config, key=given.key, rounded=given.residual if fits else None)

    pull = functools.partial(pulled_back, call.native, side, aval)
    arrays = cotangent, call.array(operands, 1 - side)
    results[call.position(side)] = interpret(pull, arrays, {}, lambda _: how, weights=())
    return results


def batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, int]:
    """The `vmap` rule. Each entry of the batch gets what it would get alone."""
    given = call.tree.unflatten(operands)
    sides = [None if call.stand_ins[side] else axes[call.position(side)] for side in (0, 1)]
    batched = [side for side in (0, 1) if sides[side] is not None]
    # `rounded`, `residual` and `sources` only save work, so they may be dropped.
    needed = len(jax.tree.leaves(given._replace(rounded=None, residual=None, sources=None)))
    scheme = call.config.nominal
    # The new axis adds rows, unless rows share scales, or come with their own ahead of time.
    adds_rows = (
        len(batched) == sum(axis is not None for axis in axes[:needed]) > 0
        and (scheme is None or scheme.row_local)
        and (given.static is None or (len(batched) == 1 and not call.config.weights[batched[0]]))
    )
    if adds_rows:
        extras = {
            "prepared": [x if isinstance(x, Prepared) else None for x in given[:2]],
            "rounded": given.rounded if batched == [0] else None,
            "sources": tuple(None if side in batched else given.sources[side] for side in (0, 1)),
        }
        fn, arrays = jax.vmap(call.native, sides), [call.array(operands, side) for side in (0, 1)]
        return replacing(fn, arrays, call.config, static=given.static, key=given.key, **extras), 0
    return one_by_one(functools.partial(dot_p.bind, call=call), operands, axes), 0


def one_by_one(fn: Callable[..., Any], operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """Batches `fn` by a loop, so that each entry gets what it would get alone."""
    moved = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return lax.map(compat.of_some(fn, operands), moved)


def split_by_policy(
    policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: Any
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
    """Deals a replaced product to `jax.checkpoint`'s two passes, as the `dot_general` it was.

    An operand is `unknown` if it depends on a tangent, and `available` if the backward pass has it
    already. Returns the equations for the forward and the backward pass, if any; those two flags
    for the result; and the variables that the backward pass now needs saved.
    """
    pairs = zip(eqn.invars, available, strict=True)
    needed = [x for x, have in pairs if not have and not isinstance(x, core.Literal)]
    if any(unknown):
        return None, eqn, [True], [True], needed
    call, avals = eqn.params["call"], [x.aval for x in eqn.invars]
    choice = policy(lax.dot_general_p, *call.avals(avals), **dict(call.params))
    if choice is True or choice is ad_checkpoint.Saveable:
        return eqn, None, [False], [False], []
    if not isinstance(choice, ad_checkpoint.Offloadable):
        return eqn, eqn, [False], [True], needed

    def offload(*args: Any) -> tuple[Any, Any]:
        (result,) = compat.bind(eqn, args)
        return result, jax.device_put(result, _space(choice.dst))

    forward = _as_equation(offload, eqn.invars, eqn.outvars)
    saved = forward.outvars[1:]
    backward = _as_equation(lambda x: jax.device_put(x, _space(choice.src)), saved, eqn.outvars)
    return forward, backward, [False], [True], saved


def _space(memory_kind: str) -> Any:
    return jax.memory.Space.Host if memory_kind.endswith("host") else jax.memory.Space.Device


def _as_equation(fn: Callable[..., Any], inputs: Sequence[Any], leading: Sequence[Any]) -> Any:
    """One equation that applies `fn` to these variables, and whose first results are `leading`."""
    (eqn,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in inputs)).eqns
    return eqn.replace(invars=list(inputs), outvars=[*leading, *eqn.outvars[len(leading) :]])


def _round(target: Target, x: jax.Array, *key: Any, c: Contraction, config: SiteConfig) -> QArray:
    scheme: Any = config.scheme(target.platform)
    scheme = scheme.keyed(*key) if key else scheme
    return scheme.residual(c, x, Selector(config.backend if target.platform else "xla", target))


def _leaves(target: Target, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return jax.tree.leaves(_round(target, *operands, **params))


@functools.lru_cache(256)
def _result(c: Contraction, config: SiteConfig, dtype: Any) -> Any:
    x = jax.ShapeDtypeStruct(c.rhs_shape, dtype)
    return jax.eval_shape(functools.partial(_round, _ANYWHERE, c=c, config=config), x)


@round_p.def_abstract_eval
def _abstract_eval(x: Any, *key: Any, c: Contraction, config: SiteConfig) -> list[Any]:
    leaves = jax.tree.leaves(_result(c, config, x.dtype))
    return [jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves]


def lower_rounding(platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    expand = functools.partial(_leaves, lowering_target(ctx, platform), **params)
    with scheme_settings(params["config"]):
        return mlir.lower_fun(expand)(ctx, *operands)


def _batch_rounding(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_leaves, _ANYWHERE, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _no_second_derivative(primals: Any, tangents: Any, **params: Any) -> Any:
    raise NotImplementedError(
        "This gradient was traced with its activations kept as codes, so it cannot be "
        "differentiated again. Take both derivatives with no jit, scan or other staging between "
        "them and the decorated function, or use backward='native'."
    )


batching.primitive_batchers[round_p] = _batch_rounding
ad.primitive_jvps[round_p] = _no_second_derivative


def _saved(x: jax.Array, key: Any, c: Contraction, config: SiteConfig) -> QArray | None:
    """The codes of `x`, if reverse mode may save those in its place.

    `c` and `config` are those of the backward product, of which `x` is the rhs. `key` is for
    stochastic rounding.
    """
    scheme, mesh = config.nominal, jax.typeof(x).sharding.mesh
    # Merging axes into a matrix has no rule under explicit or manual sharding.
    plain = not (mesh.explicit_axes or mesh.manual_axes)
    if not (config.keeps_codes and plain and scheme and scheme.has_residual(c)):
        return None
    own_key = [keys.fold(key, 0)] if config.forward.random and key is not None else []
    leaves = round_p.bind(x, *own_key, c=c, config=config)
    return jax.tree.unflatten(jax.tree.structure(_result(c, config, x.dtype)), leaves)


def _for_both_passes(call: Call, given: Operands) -> tuple[QArray, QArray] | None:
    """The rhs rounded once, and then transposed, if it is a weight in square blocks.

    Such blocks are the same along either axis, so the input gradient can use the forward codes.
    """
    c, config, w = call.contraction, call.config, given.rhs
    passes = config.forward, config.derivative(0).forward
    format = passes[0].formats[0]
    if not format or config.weights != (False, True) or config.adapted or any(call.stand_ins):
        return None
    alike = all(p.formats[0] == format and not (p.smooth or p.rotate) for p in passes)
    square = format.blocks and all(len(b) == 2 and b[0] == b[1] for b in format.blocks.values())
    in_order = list(c.contracted(1)) == sorted(c.contracted(1))
    fits = alike and square and in_order and given.static is None
    if not fits or (q := _saved(w, given.key, c, config)) is None:
        return None
    codes, grid = jax.tree.map(lambda x: x.swapaxes(1, 2), (q.unpacked(), q.grid))
    return q, assemble(codes, format, grid, Layout.identity(codes.shape), q.dtype)

"""The primitive that stands for a replaced contraction.

It has the type of the `dot_general` that it replaces, and is expanded into a scheme's operations
only when it is lowered and its platform is known. Derivatives and batching are defined here, once
for all schemes, by transforming the native product and replacing the result again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.contraction import Contraction, Scheme, Target
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import REPLACEMENT, Product, Value, compat, interpret
from jaxquant.kernels import Dispatcher
from jaxquant.precision import NATIVE, ContractionPrecision, Rescaling
from jaxquant.schemes import for_target, scheme_for


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that a plan says about one site.

    Attributes:
        forward: The precision of the product itself.
        backward: The precisions of the gradients of an input and of a weight.
        weights: Whether the lhs and the rhs are weights.
        backend: One of `kernels.BACKENDS`.
        rescaling: Overrides the target's choice.
        site: Names the site in errors. Left empty where lowering cannot fail, so that like
            sites share one lowering.
    """

    forward: ContractionPrecision
    backward: tuple[ContractionPrecision, ContractionPrecision] = (NATIVE, NATIVE)
    weights: tuple[bool, bool] = (False, False)
    backend: str = "auto"
    rescaling: Rescaling | None = None
    site: str = ""

    def precision(self, platform: str) -> ContractionPrecision:
        return for_target(self.forward, platform, self.rescaling)

    def scheme(self, platform: str) -> Scheme | None:
        return scheme_for(self.precision(platform), self.weights)

    def derivative(self, side: int) -> "Recipe":
        """For the product that is linear in one side's tangent, and for its transpose."""
        precision = self.backward[self.weights[side]]
        weights = (self.weights[0] and side == 1, self.weights[1] and side == 0)
        return dataclasses.replace(
            self, forward=precision, backward=(precision,) * 2, weights=weights
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's one parameter.

    Attributes:
        params: Those of the `dot_general`, as pairs.
        tree: The structure of the operands: (lhs, rhs, static).
        stand_ins: For a prepared side, the type of the array that it stands for.
    """

    recipe: Recipe
    contraction: Contraction
    params: tuple[tuple[str, Any], ...]
    tree: Any
    stand_ins: tuple[Any, Any]

    def __repr__(self) -> str:
        return f"{self.recipe.forward}, {self.contraction.dimension_numbers}"

    def position(self, side: int) -> int:
        """Where a side's first array is among the primitive's operands."""
        return self.tree.children()[0].num_leaves if side else 0

    def avals(self, operands: Sequence[Any]) -> list[Any]:
        """The types of the two operands of the `dot_general`."""
        return [self.stand_ins[side] or operands[self.position(side)] for side in (0, 1)]

    def native(self, lhs: Any, rhs: Any) -> jax.Array:
        return lax.dot_general_p.bind(lhs, rhs, **dict(self.params))

    def array(self, operands: Sequence[Any], side: int) -> Any:
        """One side as a float array. A prepared side is frozen."""
        operand = self.tree.unflatten(operands)[side]
        if not isinstance(operand, Prepared):
            return operand
        matrix = jax.tree.map(lax.stop_gradient, operand).dequantize()
        return self.contraction.from_matrix(matrix, side).astype(self.stand_ins[side].dtype)


dot_p = core.Primitive(REPLACEMENT)


def describe(
    product: Product,
    recipe: Recipe,
    prepared: Sequence[Prepared | None] = (None, None),
    static: Any = None,
) -> tuple[Call, list[Any]]:
    """The parameter and the operands with which `dot_p` stands for `product`.

    Args:
        product: The native product.
        recipe: How to compute it.
        prepared: For each side, what to use in its place, of shape (batch, rows, K).
        static: The site's scales, if they were given ahead of time.
    """
    pairs = list(zip(product.arrays, prepared, strict=True))
    operands, tree = jax.tree.flatten((*(x if p is None else p for x, p in pairs), static))
    lhs, rhs = (None if p is None else jax.typeof(x) for x, p in pairs)
    call = Call(recipe, product.contraction, tuple(product.params.items()), tree, (lhs, rhs))
    return call, operands


def multiply(
    product: Product,
    recipe: Recipe,
    prepared: Sequence[Prepared | None] = (None, None),
    static: Any = None,
) -> jax.Array:
    """Computes `product` as `recipe` says. The arguments are those of `describe`."""
    if recipe.scheme("cpu") is None and recipe.backward == (NATIVE, NATIVE):
        return product.native()
    call, operands = describe(product, recipe, prepared, static)
    return dot_p.bind(*operands, call=call)


def _replacing(
    fn: Callable[..., Any], args: Sequence[Any], how: Callable[[Product], jax.Array]
) -> Any:
    """Calls `fn`, which holds one native product, with `how` computing that product."""
    return interpret(fn, args, {}, lambda found: how, weights=())


@dot_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, call: Call) -> Any:
    return lax.dot_general_p.abstract_eval(*call.avals(operands), **dict(call.params))


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: Any, call: Call) -> jax.Array:
    return dot_p.bind(*operands, call=call)


@dot_p.def_impl
def _impl(*operands: Any, call: Call) -> jax.Array:
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*operands, call=call)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """Straight-through: the derivative of the exact product, in the backward precision."""
    result, terms = dot_p.bind(*primals, call=call), []
    for side in (0, 1):
        tangent = tangents[call.position(side)]
        if call.stand_ins[side] is None and type(tangent) is not ad.Zero:
            pair = (Value(tangent), Value(call.array(primals, 1 - side)))
            product = Product(pair[side], pair[1 - side], dict(call.params))
            terms.append(multiply(product, call.recipe.derivative(side)))
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Any, *operands: Any, call: Call) -> list[Any]:
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    recipe, aval = call.recipe.derivative(side), operands[call.position(side)].aval

    def transposed(known: jax.Array, cotangent: jax.Array) -> jax.Array:
        def linear(x: jax.Array) -> jax.Array:
            return call.native(known, x) if side else call.native(x, known)

        return jax.linear_transpose(linear, aval)(cotangent)[0]

    # JAX's transposed product has the cotangent as its lhs.
    recipe = dataclasses.replace(recipe, weights=(False, any(recipe.weights)))
    args = (call.array(operands, 1 - side), cotangent)
    results[call.position(side)] = _replacing(transposed, args, lambda p: multiply(p, recipe))
    return results


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, int]:
    lhs, rhs, static = call.tree.unflatten(operands)
    sides = [None if call.stand_ins[side] else axes[call.position(side)] for side in (0, 1)]
    scheme = call.recipe.scheme("cpu")
    batched = [side for side in (0, 1) if sides[side] is not None]
    # The new axis adds rows, unless rows share scales, or come with their own ahead of time.
    adds_rows = (
        len(batched) == sum(axis is not None for axis in axes)
        and (scheme is None or scheme.row_local)
        and (static is None or (len(batched) == 1 and not call.recipe.weights[batched[0]]))
    )
    if adds_rows:
        prepared = [x if isinstance(x, Prepared) else None for x in (lhs, rhs)]
        arrays = [call.array(operands, side) for side in (0, 1)]
        how = functools.partial(multiply, recipe=call.recipe, prepared=prepared, static=static)
        return _replacing(jax.vmap(call.native, sides), arrays, how), 0

    def one(mapped: dict[int, Any]) -> jax.Array:
        return dot_p.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), call=call)

    moved = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return lax.map(one, moved), 0


def expand(call: Call, backend: Dispatcher, *operands: Any) -> jax.Array:
    """What the primitive computes on `backend`. Trace it with 64-bit types enabled."""
    c, recipe = call.contraction, call.recipe
    lhs, rhs, static = call.tree.unflatten(operands)
    scheme = recipe.scheme(backend.target.platform)
    if scheme is None:
        return lax.dot_general_p.bind(lhs, rhs, **dict(call.params) | {"out_sharding": None})
    if any(isinstance(size, int) and size == 0 for size in c.lhs_shape + c.rhs_shape):
        return jnp.zeros(c.out_shape, c.dtype)
    scheme.check(c)
    # A weight that was prepared for another platform's scheme is prepared again.
    lhs, rhs = (
        call.array(operands, side) if isinstance(x, Prepared) and not scheme.accepts(x, side) else x
        for side, x in enumerate((lhs, rhs))
    )
    result = scheme.multiply(c, lhs, rhs, backend, static)
    if recipe.backend not in ("auto", "xla") and backend.name == "xla":
        raise ValueError(
            f"backend={recipe.backend!r} was asked for, but no kernel computes {recipe.forward} "
            f"at {recipe.site}: {backend.reason}. Use backend='auto' to fall back to XLA."
        )
    return result


@contextlib.contextmanager
def _scheme_settings() -> Iterator[None]:
    """Safe only around a whole expansion, which no transformation can follow."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def rehearse(call: Call, operands: Sequence[Any], target: Target) -> str:
    """Traces the expansion, to raise its errors early and to name its backend."""
    backend = Dispatcher(call.recipe.backend, target)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, operands)]
    with _scheme_settings():
        jax.eval_shape(functools.partial(expand, call, backend), *shapes)
    return backend.name


def _lower(platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
    target = Target(platform, *compat.lowering_devices(ctx, platform))
    backend = Dispatcher(call.recipe.backend, target)
    with _scheme_settings():
        return compat.lower_unsharded(functools.partial(expand, call, backend), ctx, operands)


ad.primitive_jvps[dot_p] = _jvp
ad.primitive_transposes[dot_p] = _transpose
batching.primitive_batchers[dot_p] = _batch
mlir.register_lowering(dot_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(dot_p, functools.partial(_lower, _platform), platform=_platform)
